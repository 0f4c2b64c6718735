//! The TinyOS side of a dialogue: a link, the packets on it, and what their applications make of them.

use std::time::Duration;

use super::apps::{Apps, Decoded};
use super::dialogue::{Event, Outbox};
use super::forwarder::{ForwarderError, ForwarderStream, GREETING, forwarded};
use super::interval::IntervalControl;
use super::item::Object;
use super::packet::{ACTIVE_MESSAGE, OldHeaders, Packet};
use super::printf::Printed;
use super::serial::{Received, SerialLink};
use super::units::to_ticks;

pub(super) struct TinyOs {
    link: Link,
    old_headers: OldHeaders,
    apps: Apps,
    printed: Printed,
    interval_control: IntervalControl,
    /// Whether the warning that the mote does not acknowledge has been given on this connection.
    has_warned_of_no_acks: bool,
}

enum Link {
    Serial(SerialLink),
    Forwarder(ForwarderStream),
}

impl TinyOs {
    pub(super) fn new(is_forwarded: bool, apps: Apps) -> TinyOs {
        let link = if is_forwarded { Link::Forwarder(Default::default()) } else { Link::Serial(Default::default()) };

        TinyOs {
            link,
            old_headers: OldHeaders::default(),
            apps,
            printed: Printed::default(),
            interval_control: IntervalControl::default(),
            has_warned_of_no_acks: false,
        }
    }

    pub(super) fn opened(&mut self, out: &mut Outbox) {
        self.has_warned_of_no_acks = false;
        if matches!(self.link, Link::Forwarder(_)) {
            out.events.push_back(Event::Write(GREETING.to_vec()));
        }
    }

    pub(super) fn feed(&mut self, now: Duration, bytes: &[u8], out: &mut Outbox) -> Result<(), ForwarderError> {
        for byte in bytes {
            let received = match &mut self.link {
                Link::Serial(link) => link.push(*byte),
                Link::Forwarder(stream) => stream.push(*byte)?.map(Received::Packet),
            };
            match received.map(|received| self.take(now, received, out)) {
                Some(true) => out.counts.good += 1,
                Some(false) => {
                    out.counts.bad += 1;
                    out.items(self.printed.flush(now));
                }
                None => {}
            }
        }
        self.write(out);
        Ok(())
    }

    pub(super) fn closed(&mut self, now: Duration, out: &mut Outbox) {
        out.counts.bad += u64::from(match &mut self.link {
            Link::Serial(link) => link.reset(),
            Link::Forwarder(stream) => stream.reset(),
        });
        out.items(self.printed.flush(now));
    }

    pub(super) fn want_interval(&mut self, interval: Option<Duration>) {
        self.interval_control.want(interval.map(to_ticks));
    }

    pub(super) fn interval(&self) -> Option<Duration> {
        self.interval_control.current()
    }

    pub(super) fn send(&mut self, packet: Vec<u8>, out: &mut Outbox) {
        match &mut self.link {
            Link::Serial(link) => link.send(packet),
            Link::Forwarder(_) => out.events.extend(forwarded(&packet).map(Event::Write)),
        }
    }

    pub(super) fn advance(&mut self, now: Duration, out: &mut Outbox) {
        out.items(self.printed.advance(now));
        if self.is_link_free()
            && let Some(command) = self.interval_control.advance(now)
        {
            self.send(command, out);
        }
        if let Link::Serial(link) = &mut self.link
            && link.advance(now)
            && !self.has_warned_of_no_acks
        {
            self.has_warned_of_no_acks = true;
            let cause = "the attached mote does not acknowledge what is sent to it; to pass packets on, it must run \
                         BaseStation";
            out.events.push_back(Event::Warning(cause.into()));
        }
        out.events.extend(self.interval_control.remarks.drain(..));
        self.write(out);
    }

    pub(super) fn deadline(&self) -> Option<Duration> {
        let link = match &self.link {
            Link::Serial(link) if !link.is_idle() => link.deadline().or(Some(Duration::ZERO)),
            _ => self.interval_control.deadline(),
        };
        let remarks = (!self.interval_control.remarks.is_empty()).then_some(Duration::ZERO);
        [link, remarks, self.printed.deadline()].into_iter().flatten().min()
    }

    pub(super) fn is_link_free(&self) -> bool {
        !matches!(&self.link, Link::Serial(link) if !link.is_idle())
    }

    fn write(&mut self, out: &mut Outbox) {
        if let Link::Serial(link) = &mut self.link {
            out.events.extend(Some(link.take_bytes()).filter(|bytes| !bytes.is_empty()).map(Event::Write));
        }
    }

    /// False for damage, and for a packet that is not as long as it claims.
    fn take(&mut self, now: Duration, received: Received, out: &mut Outbox) -> bool {
        let packet = match &received {
            Received::Damage => None,
            Received::OldPacket(bytes) => self.old_headers.parse(bytes),
            Received::Packet(bytes) => {
                out.events.push_back(Event::Packet(bytes.clone()));
                match bytes.split_first() {
                    Some((&dispatch, rest)) if dispatch != ACTIVE_MESSAGE => {
                        let item = Object::new("unknown", ()).with("dispatch", dispatch);
                        out.items([item.with_hex("payload", rest).just_now()]);
                        return true;
                    }
                    _ => Packet::parse(bytes),
                }
            }
        };
        let Some(packet) = packet else { return false };
        match self.apps.decode(now, packet) {
            Decoded::Items(items) => {
                self.interval_control.observe_other();
                out.items(items);
            }
            Decoded::Text => out.items(self.printed.take(now, packet.source.unwrap_or(0), packet.payload)),
            Decoded::Oscilloscope(readings) => {
                self.interval_control.observe(now, &readings);
                out.items(self.apps.readings(&readings));
            }
        }
        true
    }
}
