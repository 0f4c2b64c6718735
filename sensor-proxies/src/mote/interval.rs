//! Brings an Oscilloscope network to a sampling interval.
//!
//! A mote obeys only a version above its own, and the only sign that it has is that version in its data. So nothing is
//! sent before a packet has shown the version, and the command is repeated until a mote shows the new one, and again
//! whenever any shows an older one.

use std::time::Duration;

use hourglass_model::backoff::Backoff;
use hourglass_model::format_duration;

use super::apps::{OSCILLOSCOPE, Oscilloscope};
use super::dialogue::Event;
use super::packet::{BROADCAST, Packet};
use super::units::from_ticks;

const FIRST_PAUSE: Duration = Duration::from_secs(1);
const LONGEST_PAUSE: Duration = Duration::from_secs(30);
/// After this many packets with an older version, and none with the new, the owner is told.
const IGNORED_PACKETS: u32 = 20;
/// The user is also warned after this many other packets. A MultihopOscilloscope root sends many before its first
/// readings.
const OTHER_PACKETS: u32 = 200;
/// After this many competing commands in answer to ours, another host is taken to insist on its interval.
const OVERRULINGS: u32 = 3;
/// For this long plus three packets' time, a version that no mote shows still counts, and so does a command that nobody
/// wants any more. After that the motes have restarted, or have all received the command.
const MEMORY: Duration = Duration::from_secs(10);

pub(super) struct IntervalControl {
    /// In ticks, like the other intervals here.
    wanted: Option<u16>,
    /// What the motes had before they were first told otherwise. They go back to it when nothing is wanted.
    original: Option<u16>,
    /// The latest packet with the highest version. A command must have the same length.
    newest: Option<Oscilloscope>,
    newest_at: Duration,
    command: Option<IntervalCommand>,
    other_packets: u32,
    overrulings: u32,
    /// The pause between commands. It grows while another host keeps overruling us, so that two proxies do not race
    /// through the versions.
    backoff: Backoff,
    last_sent: Option<Duration>,
    is_stuck: bool,
    /// Notes and warnings for the owner.
    pub(super) remarks: Vec<Event>,
}

impl Default for IntervalControl {
    fn default() -> IntervalControl {
        IntervalControl {
            wanted: None,
            original: None,
            newest: None,
            newest_at: Duration::ZERO,
            command: None,
            other_packets: 0,
            overrulings: 0,
            backoff: Backoff::new(FIRST_PAUSE, LONGEST_PAUSE),
            last_sent: None,
            is_stuck: false,
            remarks: Vec::new(),
        }
    }
}

struct IntervalCommand {
    version: u16,
    interval: u16,
    is_obeyed: bool,
    /// When it was first seen to be obeyed with nothing wanted.
    unwanted_since: Option<Duration>,
    /// Packets with an older version: since it was last sent, and in all.
    stragglers: u32,
    ignored: u32,
}

impl IntervalControl {
    pub(super) fn want(&mut self, interval: Option<u16>) {
        if self.wanted != interval {
            self.wanted = interval;
            self.backoff.reset();
            self.overrulings = 0;
            if let Some(command) = &mut self.command {
                command.unwanted_since = None;
            }
            self.decide();
        }
    }

    pub(super) fn observe(&mut self, now: Duration, packet: &Oscilloscope) {
        let is_past = |since: Duration, it: &Oscilloscope| {
            now > since + MEMORY + from_ticks(u32::from(it.interval) * it.readings.len() as u32 * 3)
        };
        if self.newest.as_ref().is_none_or(|it| packet.version >= it.version || is_past(self.newest_at, it)) {
            self.newest = Some(packet.clone());
            self.newest_at = now;
        }
        self.command.take_if(|command| command.unwanted_since.is_some_and(|since| is_past(since, packet)));
        match &mut self.command {
            Some(command) if packet.version < command.version => {
                command.stragglers = command.stragglers.saturating_add(1);
                command.ignored = command.ignored.saturating_add(1);
                if !command.is_obeyed && command.ignored == IGNORED_PACKETS && self.overrulings == 0 {
                    let cause = "the motes have not taken the new interval, which is still being sent; the attached \
                                 mote must run BaseStation, since a MultihopOscilloscope root passes nothing on";
                    self.remarks.push(Event::Warning(cause.into()));
                }
            }
            Some(command) if (packet.version, packet.interval) == (command.version, command.interval) => {
                if !command.is_obeyed {
                    command.is_obeyed = true;
                    let interval = in_words(command.interval);
                    let version = command.version;
                    self.remarks
                        .push(Event::Note(format!("the motes now sample every {interval} (version {version})")));
                }
                self.original.take_if(|_| self.wanted.is_none());
                command.unwanted_since = command.unwanted_since.or(Some(now)).filter(|_| self.wanted.is_none());
            }
            // Another host has changed the interval, and that is the one to restore later.
            Some(_) => {
                self.command = None;
                self.original = None;
                self.overrulings += u32::from(self.wanted.is_some_and(|wanted| wanted != packet.interval));
                if self.overrulings == OVERRULINGS && self.wanted != Some(packet.interval) {
                    let theirs = in_words(packet.interval);
                    let cause = format!("another host keeps setting an interval of {theirs}; the shorter one stands");
                    self.remarks.push(Event::Warning(cause));
                }
            }
            None => {}
        }
        self.decide();
    }

    pub(super) fn observe_other(&mut self) {
        if self.wanted.is_some() && self.newest.is_none() && self.other_packets <= OTHER_PACKETS {
            self.other_packets += 1;
            let cause = "only Oscilloscope's interval can be changed, and no packet has been read as Oscilloscope's";
            self.remarks.extend((self.other_packets == OTHER_PACKETS).then(|| Event::Warning(cause.into())));
        }
    }

    /// The packet to send, if one is due.
    pub(super) fn advance(&mut self, now: Duration) -> Option<Vec<u8>> {
        self.deadline().filter(|due| *due <= now)?;
        let (command, newest) = self.command.as_mut().zip(self.newest.as_ref())?;
        command.stragglers = 0;
        let is_calm = self.last_sent.is_none_or(|sent| now > sent + 2 * LONGEST_PAUSE);
        if is_calm {
            self.backoff.reset();
        }
        self.backoff.next_delay();
        self.last_sent = Some(now);
        // With a count above zero, the motes would jump to it.
        let readings = vec![0; newest.readings.len()];
        let payload = Oscilloscope { version: command.version, interval: command.interval, id: 0, count: 0, readings };
        let payload = &payload.to_bytes();
        Some(Packet { destination: BROADCAST, source: Some(0), group: 0, kind: OSCILLOSCOPE, payload }.to_bytes())
    }

    pub(super) fn deadline(&self) -> Option<Duration> {
        self.command.as_ref().filter(|command| !command.is_obeyed || command.stragglers > 0)?;
        Some(self.last_sent.map_or(Duration::ZERO, |sent| sent + self.backoff.current()))
    }

    /// The interval that the newest packets show.
    pub(super) fn current(&self) -> Option<Duration> {
        self.newest.as_ref().map(|newest| from_ticks(newest.interval.into()))
    }

    fn decide(&mut self) {
        let (Some(goal), Some(newest)) = (self.wanted.or(self.original), &self.newest) else { return };
        let standing = self.command.as_ref().map(|command| (command.version, command.interval));
        let (version, interval) = standing.unwrap_or((newest.version, newest.interval));
        let command = |version, is_obeyed| IntervalCommand {
            version,
            interval: goal,
            is_obeyed,
            unwanted_since: None,
            stragglers: 0,
            ignored: 0,
        };
        match version.checked_add(1) {
            // Motes that restart still have to be told.
            _ if interval == goal => drop(self.command.get_or_insert(command(version, true))),
            _ if self.overrulings >= OVERRULINGS && interval < goal => {}
            Some(next) => {
                self.remarks.push(Event::Note(format!("telling the motes to sample every {}", in_words(goal))));
                self.original.get_or_insert(interval);
                self.command = Some(command(next, false));
                self.is_stuck = false;
            }
            None => {
                if !self.is_stuck {
                    self.is_stuck = true;
                    let cause =
                        "cannot change the interval: the motes are at version 65535, the last; restart them all";
                    self.remarks.push(Event::Warning(cause.into()));
                }
                // Restarted motes then count as the newest.
                self.newest = None;
                self.command = None;
            }
        }
    }
}

fn in_words(ticks: u16) -> String {
    format_duration(Duration::from_millis((from_ticks(ticks.into()).as_secs_f64() * 1e3).round() as u64))
}
