//! An MQTT 3.1.1 client, which publishes at QoS 1 or reads at QoS 0.

use std::ops::Range;

use super::wire::Wire;
use super::{Consumer, IN_FLIGHT, Producer};
use crate::Outcome;
use crate::readings::Readings;

pub const PORT: u16 = 1883;
const TOPIC: &[u8] = b"\0\x08readings";
const CONNECT: u8 = 0x10;
const CONNACK: u8 = 0x20;
const PUBLISH: u8 = 0x30;
const AT_LEAST_ONCE: u8 = 0x02;
const PUBACK: u8 = 0x40;
const SUBSCRIBE: u8 = 0x82;
const SUBACK: u8 = 0x90;

pub struct Mqtt {
    wire: Wire,
    readings: Readings,
}

impl Mqtt {
    /// A clean session with no keep-alive.
    pub fn connect() -> Outcome<Mqtt> {
        let mut wire = Wire::connect(PORT)?;
        write(&mut wire, CONNECT, &[b"\0\x04MQTT\x04\x02\0\0\0\x05bench"]);
        wire.flush()?;
        match read(&mut wire, CONNACK)? {
            [_, 0] => Ok(Mqtt { wire, readings: Readings::default() }),
            other => Err(format!("the connection was refused with {other:?}").into()),
        }
    }

    pub fn subscribe() -> Outcome<Mqtt> {
        let mut client = Mqtt::connect()?;
        write(&mut client.wire, SUBSCRIBE, &[&[0, 1], TOPIC, &[0]]);
        client.wire.flush()?;
        read(&mut client.wire, SUBACK)?;
        Ok(client)
    }
}

fn write(wire: &mut Wire, kind: u8, parts: &[&[u8]]) {
    match parts.iter().map(|part| part.len()).sum::<usize>() {
        length @ ..128 => wire.out.extend([kind, length as u8]),
        length => wire.out.extend([kind, length as u8 | 0x80, (length >> 7) as u8]),
    }
    parts.iter().for_each(|part| wire.out.extend_from_slice(part));
}

fn read(wire: &mut Wire, expected: u8) -> Outcome<&[u8]> {
    let (kind, low) = wire.take(2).map(|head| (head[0], usize::from(head[1])))?;
    let length = if low < 128 { low } else { low & 127 | usize::from(wire.take(1)?[0]) << 7 };
    if kind != expected {
        return Err(format!("a packet of type {kind:#x} came in place of {expected:#x}").into());
    }
    wire.take(length)
}

impl Producer for Mqtt {
    fn publish(&mut self, numbers: Range<u64>) -> Outcome<()> {
        let id = |number: u64| ((number % 65_535) as u16 + 1).to_be_bytes();
        let mut sent = numbers.start;
        for awaited in numbers.clone() {
            if !self.wire.has_input() {
                let end = numbers.end.min(awaited + IN_FLIGHT);
                for number in std::mem::replace(&mut sent, end)..end {
                    write(&mut self.wire, PUBLISH | AT_LEAST_ONCE, &[TOPIC, &id(number), self.readings.get(number)]);
                }
                self.wire.flush()?;
            }
            if read(&mut self.wire, PUBACK)? != id(awaited) {
                return Err(format!("reading {awaited} was acknowledged out of turn").into());
            }
        }
        Ok(())
    }
}

impl Consumer for Mqtt {
    fn expect(&mut self, numbers: Range<u64>) -> Outcome<()> {
        for number in numbers {
            let packet = read(&mut self.wire, PUBLISH)?;
            self.readings.check(number, packet.strip_prefix(TOPIC).unwrap_or(packet))?;
        }
        Ok(())
    }
}
