//! The Contiki side of a dialogue: lines of text, and the commands without which the shell firmware reports nothing.

use std::collections::VecDeque;
use std::time::Duration;

use super::collect_view::{self, Line};
use super::dialogue::{Event, Outbox};

/// Five times the longest report.
const MAX_LINE_BYTES: usize = 1024;
/// The shell drops what is typed while it is busy with the last command.
const PAUSE: Duration = Duration::from_secs(1);
/// Time for `netcmd` to reach the nodes, before the next one replaces it.
const FLOOD_PAUSE: Duration = Duration::from_secs(4);
const DEFAULT_SECONDS: u16 = 20;
/// `randwait` counts ticks of 1/128 s in 16 bits.
const MAX_WAIT_SECONDS: u16 = 511;

#[derive(Default)]
pub(super) struct Contiki {
    /// Whether the motes have the sensors and the power draw of a Tmote Sky.
    is_sky: bool,
    line: Vec<u8>,
    /// Decodes a saved log, which PowerShell writes in UTF-16. A device's bytes are taken as they come.
    decoder: Option<encoding_rs::Decoder>,
    is_live: bool,
    commands: VecDeque<Command>,
    due: Duration,
    /// The wanted number of seconds between reports. The next field is what the motes were last told.
    wanted: Option<u16>,
    told: Option<u16>,
}

#[derive(Clone, Copy, PartialEq)]
enum Command {
    Plain(&'static str),
    SetTime,
    /// Stops the nodes' reports if they may be running at another interval, and starts them.
    Report,
    Restart,
}

impl Contiki {
    pub(super) fn new(is_sky: bool) -> Contiki {
        Contiki { is_sky, decoder: Some(encoding_rs::UTF_8.new_decoder()), ..Contiki::default() }
    }

    pub(super) fn start(&mut self, now: Duration) {
        use Command::{Plain, Report, SetTime};
        let collect = Plain("collect | timestamp | binprint &");
        self.commands = [Plain("~K"), Plain("killall"), Plain("mac 0"), SetTime, collect, Report].into();
        self.is_live = true;
        self.decoder = None;
        self.due = self.due.max(now);
    }

    pub(super) fn feed(&mut self, now: Duration, bytes: &[u8], out: &mut Outbox) {
        let text = self.decoder.as_mut().map(|decoder| {
            let mut text =
                String::with_capacity(decoder.max_utf8_buffer_length(bytes.len()).expect("a chunk is small"));
            _ = decoder.decode_to_string(bytes, &mut text, false);
            text
        });
        for &byte in text.as_ref().map_or(bytes, String::as_bytes) {
            match byte {
                b'\n' | b'\r' => self.end_line(now, out),
                // Noise between two lines.
                0 | 0x80.. if self.line.is_empty() => {}
                _ if self.line.len() > MAX_LINE_BYTES => {}
                _ => self.line.push(byte),
            }
        }
    }

    /// Handles the last line. A recording may lack its final line end, but a device's unfinished line is damaged.
    pub(super) fn closed(&mut self, out: &mut Outbox) {
        if self.is_live {
            self.is_live = false;
            out.counts.bad += u64::from(std::mem::take(&mut self.line).first().is_some_and(u8::is_ascii_digit));
        }
        self.end_line(Duration::ZERO, out);
    }

    pub(super) fn want_interval(&mut self, now: Duration, interval: Option<Duration>) {
        let seconds = interval.map(|interval| interval.as_secs().clamp(1, u16::MAX.into()) as u16);
        let is_pending = self.commands.iter().any(|command| matches!(command, Command::Report | Command::Restart));
        let has_changed = self.wanted != seconds;
        self.wanted = seconds;
        if has_changed && !is_pending && self.told != Some(self.seconds()) {
            self.commands.push_back(Command::Report);
            self.due = self.due.max(now);
        }
    }

    pub(super) fn advance(&mut self, now: Duration, unix_seconds: u64, out: &mut Outbox) {
        let Some(command) = self.commands.pop_front_if(|_| self.due <= now) else { return };
        let seconds = self.seconds();
        self.due = now + PAUSE;
        let text = match command {
            Command::Plain(text) => text.to_owned(),
            Command::SetTime => format!("time {unix_seconds} | null"),
            Command::Report if self.told.map_or(self.wanted.is_some(), |told| told != seconds) => {
                self.commands.push_front(Command::Restart);
                self.due = now + FLOOD_PAUSE;
                "netcmd killall".to_owned()
            }
            Command::Report | Command::Restart => {
                self.told = Some(seconds);
                let wait = seconds.min(MAX_WAIT_SECONDS);
                format!("netcmd {{ repeat 0 {seconds} {{ randwait {wait} collect-view-data | send 31 }} }}")
            }
        };
        out.events.push_back(Event::Write(format!("{text}\n").into_bytes()));
    }

    pub(super) fn deadline(&self) -> Option<Duration> {
        (!self.commands.is_empty()).then_some(self.due)
    }

    fn seconds(&self) -> u16 {
        self.wanted.unwrap_or(DEFAULT_SECONDS)
    }

    fn end_line(&mut self, now: Duration, out: &mut Outbox) {
        let bytes = std::mem::take(&mut self.line);
        let line = String::from_utf8_lossy(&bytes);
        let read = if bytes.len() > MAX_LINE_BYTES { Line::Damaged } else { collect_view::read(&line, self.is_sky) };
        out.counts.bad += u64::from(matches!(read, Line::Joined(_) | Line::Damaged));
        match read {
            Line::Report(item) | Line::Joined(item) => {
                out.counts.good += 1;
                out.items([item]);
            }
            // A sink that has restarted has forgotten its commands.
            Line::Other if self.is_live && line.starts_with("Starting '") => self.start(now + PAUSE),
            Line::Other | Line::Damaged => {}
        }
    }
}
