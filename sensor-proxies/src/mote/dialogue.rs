//! The protocol state of one attached mote, whatever protocol it speaks and however it is connected.

use std::collections::VecDeque;
use std::time::Duration;

use super::apps::Apps;
use super::contiki::Contiki;
use super::forwarder::ForwarderError;
use super::item::MoteItem;
use super::layouts::Layouts;
use super::platform::Platform;
use super::tinyos::TinyOs;
use super::units::Sensor;

/// This many bytes without a valid frame or line point to a wrong speed or protocol.
const MAX_UNREADABLE_BYTES: usize = 2048;

/// A dialogue outlives a connection, so that the counts and what is known of the motes carry over to the next.
///
/// Call [`opened`](Self::opened), [`feed`](Self::feed) with each read, and [`closed`](Self::closed). After any call,
/// [`poll`](Self::poll) until it returns `None`. Call [`advance`](Self::advance) at the [`deadline`](Self::deadline).
/// Times count from any one moment.
pub struct MoteSession {
    speaker: Speaker,
    protocol: Protocol,
    is_open: bool,
    /// The bytes since anything was understood.
    unreadable_bytes: usize,
    out: Outbox,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Protocol {
    /// TinyOS's frames, on a serial line or passed on as they are.
    Frames,
    Forwarder,
    /// Contiki's collect-view, whose shell is told to start.
    CollectView,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Event {
    Item(MoteItem),
    /// A packet of TinyOS 2.x as it came, from its dispatch byte on.
    Packet(Vec<u8>),
    /// Bytes for the device.
    Write(Vec<u8>),
    Note(String),
    Warning(String),
}

/// The number of good and bad frames, or of collect-view's lines.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Counts {
    pub good: u64,
    pub bad: u64,
}

enum Speaker {
    TinyOs(Box<TinyOs>),
    Contiki(Contiki),
}

#[derive(Default)]
pub(super) struct Outbox {
    pub(super) events: VecDeque<Event>,
    pub(super) counts: Counts,
}

impl Outbox {
    pub(super) fn items(&mut self, items: impl IntoIterator<Item = MoteItem>) {
        self.events.extend(items.into_iter().map(Event::Item));
    }
}

impl MoteSession {
    /// `sensor` and `layouts` are for TinyOS, whose values stay raw if the `platform` is not known. Collect-view is
    /// written for the Tmote Sky, so its values are converted unless the platform is another.
    pub fn new(protocol: Protocol, platform: Option<Platform>, sensor: Sensor, layouts: Layouts) -> MoteSession {
        let speaker = match protocol {
            Protocol::CollectView => Speaker::Contiki(Contiki::new(platform.is_none_or(Platform::is_telos))),
            _ => Speaker::TinyOs(Box::new(TinyOs::new(
                protocol == Protocol::Forwarder,
                Apps::new(platform, sensor, layouts),
            ))),
        };
        MoteSession { speaker, protocol, is_open: false, unreadable_bytes: 0, out: Outbox::default() }
    }

    /// The device can be written to from now on. A recording is only fed.
    pub fn opened(&mut self, now: Duration) {
        self.is_open = true;
        match &mut self.speaker {
            Speaker::TinyOs(tinyos) => tinyos.opened(&mut self.out),
            Speaker::Contiki(contiki) => contiki.start(now),
        }
    }

    /// After an error the connection is of no more use.
    pub fn feed(&mut self, now: Duration, bytes: &[u8]) -> Result<(), ForwarderError> {
        let good = self.out.counts.good;
        match &mut self.speaker {
            Speaker::TinyOs(tinyos) => tinyos.feed(now, bytes, &mut self.out)?,
            Speaker::Contiki(contiki) => contiki.feed(now, bytes, &mut self.out),
        }
        let before = self.unreadable_bytes;
        self.unreadable_bytes = if self.out.counts.good > good { 0 } else { before.saturating_add(bytes.len()) };
        if self.is_open && before < MAX_UNREADABLE_BYTES && self.unreadable_bytes >= MAX_UNREADABLE_BYTES {
            self.out.events.push_back(Event::Warning(match self.protocol {
                Protocol::CollectView => "bytes arrive, but no collect-view lines; for TinyOS, use serial@".into(),
                _ => "bytes arrive, but no TinyOS frames; check the speed, or for Contiki use contiki@".into(),
            }));
        }
        Ok(())
    }

    /// The device has gone. An unfinished frame is counted as bad.
    pub fn closed(&mut self, now: Duration) {
        self.is_open = false;
        match &mut self.speaker {
            Speaker::TinyOs(tinyos) => tinyos.closed(now, &mut self.out),
            Speaker::Contiki(contiki) => contiki.closed(&mut self.out),
        }
    }

    /// Sets the interval that the motes are to sample at. With `None` they go back to their own.
    pub fn want_interval(&mut self, now: Duration, interval: Option<Duration>) {
        match &mut self.speaker {
            Speaker::TinyOs(tinyos) => tinyos.want_interval(interval),
            Speaker::Contiki(contiki) => contiki.want_interval(now, interval),
        }
    }

    /// Whether a TinyOS mote is attached, and is done with the last packet.
    pub fn can_send(&self) -> bool {
        matches!(&self.speaker, Speaker::TinyOs(tinyos) if self.is_open && tinyos.is_link_free())
    }

    /// Passes a TinyOS tool's packet on, if it [`can_send`](Self::can_send).
    pub fn send_packet(&mut self, packet: Vec<u8>) {
        if self.can_send()
            && let Speaker::TinyOs(tinyos) = &mut self.speaker
        {
            tinyos.send(packet, &mut self.out);
        }
    }

    /// Sends whatever is due. `unix_seconds` is the time to set on a Contiki sink's clock.
    pub fn advance(&mut self, now: Duration, unix_seconds: u64) {
        match &mut self.speaker {
            _ if !self.is_open => {}
            Speaker::TinyOs(tinyos) => tinyos.advance(now, &mut self.out),
            Speaker::Contiki(contiki) => contiki.advance(now, unix_seconds, &mut self.out),
        }
    }

    pub fn deadline(&self) -> Option<Duration> {
        match &self.speaker {
            _ if !self.is_open => None,
            Speaker::TinyOs(tinyos) => tinyos.deadline(),
            Speaker::Contiki(contiki) => contiki.deadline(),
        }
    }

    pub fn poll(&mut self) -> Option<Event> {
        self.out.events.pop_front()
    }

    pub fn counts(&self) -> Counts {
        self.out.counts
    }

    /// The interval that the motes show, if they show any.
    pub fn interval(&self) -> Option<Duration> {
        match &self.speaker {
            Speaker::TinyOs(tinyos) => tinyos.interval(),
            Speaker::Contiki(_) => None,
        }
    }
}
