//! Motes that run Oscilloscope behind a BaseStation, as that base station's serial line shows them.
//!
//! It keeps the firmware's habits that a host must cope with: an acknowledgement says nothing of the radio, only a
//! higher version is obeyed, a change discards the readings in hand, and motes learn settings from each other.

use std::collections::BTreeSet;
use std::f64::consts::TAU;
use std::ops::RangeInclusive;
use std::time::Duration;

use super::apps::{OSCILLOSCOPE, Oscilloscope};
use super::packet::{BROADCAST, Packet};
use super::serial::{Received, SerialLink};
use super::units::{Sensor, from_ticks, to_ticks};

const GROUP: u8 = 0x22;
/// The period of the values' drift, short enough to be seen on a plot.
const DRIFT: Duration = Duration::from_secs(120);

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Simulation {
    /// Their ids start at 1.
    pub motes: u16,
    pub interval: Duration,
    pub sensor: Sensor,
    /// The share of radio packets that a receiver misses.
    pub loss: f64,
    pub seed: u64,
}

/// Its time starts at zero.
pub struct SimulatedNetwork {
    simulation: Simulation,
    motes: Vec<Mote>,
    /// When each mote's packet will be full, with its index.
    schedule: BTreeSet<(Duration, usize)>,
    link: SerialLink,
    random: fastrand::Rng,
}

struct Mote {
    version: u16,
    interval: u16,
    count: u16,
    due: Duration,
}

impl Simulation {
    pub const MOTES: RangeInclusive<u16> = 1..=1000;
    /// The intervals that a packet can hold, rounded to values that can be typed.
    pub const INTERVALS: RangeInclusive<Duration> = Duration::from_millis(1)..=Duration::from_secs(64);
    /// The number of readings in each packet.
    pub const READINGS: usize = 10;

    /// A simulation with the stock firmware's defaults.
    pub fn of(motes: u16) -> Simulation {
        Simulation { motes, interval: from_ticks(256), sensor: Sensor::Voltage, loss: 0.0, seed: 1 }
    }
}

impl SimulatedNetwork {
    pub fn new(simulation: Simulation) -> SimulatedNetwork {
        let interval = to_ticks(simulation.interval);
        let switched_on = |id: u16| {
            let due = filling_time(interval) * u32::from(id) / u32::from(simulation.motes);
            Mote { version: 0, interval, count: 0, due }
        };
        let motes: Vec<Mote> = (1..=simulation.motes).map(switched_on).collect();
        let schedule = motes.iter().map(|mote| mote.due).zip(0..).collect();
        let random = fastrand::Rng::with_seed(simulation.seed);
        SimulatedNetwork { simulation, motes, schedule, link: SerialLink::default(), random }
    }

    /// Takes what the host wrote, and returns the base station's answer.
    pub fn feed(&mut self, now: Duration, bytes: &[u8]) -> Vec<u8> {
        for byte in bytes {
            if let Some(Received::Packet(bytes)) = self.link.push(*byte)
                && let Some(packet) = Packet::parse(&bytes).filter(|packet| packet.kind == OSCILLOSCOPE)
                && let Some(order) = Oscilloscope::parse(packet.payload)
            {
                let is_for = |index: &usize| [BROADCAST, *index as u16 + 1].contains(&packet.destination);
                for index in (0..self.motes.len()).filter(is_for) {
                    self.hear(now, index, &order);
                }
            }
        }
        self.link.take_bytes()
    }

    /// When the next packet is sent.
    pub fn deadline(&self) -> Duration {
        self.schedule.first().map_or(Duration::MAX, |(due, _)| *due)
    }

    /// Moves on to the deadline, and returns that packet's frame, or nothing if the base station missed it.
    pub fn step(&mut self) -> Vec<u8> {
        let Some((now, index)) = self.schedule.first().copied() else { return Vec::new() };
        let Mote { version, interval, count, .. } = self.motes[index];
        let taken = |age| now.saturating_sub(from_ticks(age * u32::from(interval)));
        let readings = (1..=Simulation::READINGS as u32).rev().map(|age| self.sample(index, taken(age))).collect();
        let data = Oscilloscope { version, interval, id: index as u16 + 1, count, readings };
        self.motes[index].count = count.wrapping_add(1);
        self.restart_timer(now, index);
        // Each is in range of the next, in a ring.
        self.hear(now, (index + 1) % self.motes.len(), &data);
        if self.is_heard() {
            let source = Some(data.id);
            let payload = &data.to_bytes();
            let packet = Packet { destination: BROADCAST, source, group: GROUP, kind: OSCILLOSCOPE, payload };
            self.link.tell(&packet.to_bytes());
        }
        self.link.take_bytes()
    }

    fn hear(&mut self, now: Duration, index: usize, packet: &Oscilloscope) {
        if packet.version > self.motes[index].version && self.is_heard() {
            let mote = &mut self.motes[index];
            mote.version = packet.version;
            mote.interval = packet.interval.max(1);
            self.restart_timer(now, index);
        }
    }

    fn is_heard(&mut self) -> bool {
        self.random.f64() >= self.simulation.loss
    }

    fn restart_timer(&mut self, now: Duration, index: usize) {
        let mote = &mut self.motes[index];
        self.schedule.remove(&(mote.due, index));
        mote.due = now + filling_time(mote.interval);
        self.schedule.insert((mote.due, index));
    }

    fn sample(&mut self, index: usize, time: Duration) -> u16 {
        let (middle, swing) = match self.simulation.sensor {
            Sensor::Voltage | Sensor::Raw => (3900.0, 60.0),
            Sensor::Temperature => (6200.0, 250.0),
            Sensor::Humidity => (1400.0, 200.0),
            Sensor::Light | Sensor::Solar => (250.0, 150.0),
        };
        let phase = TAU * time.div_duration_f64(DRIFT) + index as f64;
        (middle + swing * phase.sin()) as u16 + self.random.u16(..8)
    }
}

fn filling_time(interval: u16) -> Duration {
    from_ticks(u32::from(interval) * Simulation::READINGS as u32)
}
