//! Puts the lines that motes print back together. They span packets, whose spare room is filled with zeros.

use std::collections::BTreeMap;
use std::time::Duration;

use super::item::{MoteItem, Object, Taken};

/// A longer line is given in parts.
const MAX_LINE_BYTES: usize = 4096;
const MAX_MOTES: usize = 256;
/// A line that has not grown for this long is given as it is.
const LINE_TIMEOUT: Duration = Duration::from_secs(5);

#[derive(Default)]
pub(super) struct Printed {
    unfinished: BTreeMap<u16, Line>,
}

#[derive(Default)]
struct Line {
    bytes: Vec<u8>,
    grew: Duration,
}

impl Printed {
    pub(super) fn take(&mut self, now: Duration, mote: u16, payload: &[u8]) -> Vec<MoteItem> {
        let mut items = if self.unfinished.len() > MAX_MOTES { self.flush(now) } else { Vec::new() };
        let mut line = self.unfinished.remove(&mote).unwrap_or_default();
        for &byte in payload.iter().filter(|byte| **byte != 0) {
            let is_end = matches!(byte, b'\n' | b'\r');
            line.bytes.extend((!is_end).then_some(byte));
            line.grew = now;
            if is_end || line.bytes.len() >= MAX_LINE_BYTES {
                items.extend(std::mem::take(&mut line).item(now, mote));
            }
        }
        self.unfinished.extend((!line.bytes.is_empty()).then_some((mote, line)));
        items
    }

    /// Ends every line, as when a packet is lost: what follows may belong to another.
    pub(super) fn flush(&mut self, now: Duration) -> Vec<MoteItem> {
        std::mem::take(&mut self.unfinished).into_iter().filter_map(|(mote, line)| line.item(now, mote)).collect()
    }

    pub(super) fn advance(&mut self, now: Duration) -> Vec<MoteItem> {
        let stale = self.unfinished.extract_if(.., |_, line| line.grew + LINE_TIMEOUT <= now);
        stale.filter_map(|(mote, line)| line.item(now, mote)).collect()
    }

    pub(super) fn deadline(&self) -> Option<Duration> {
        self.unfinished.values().map(|line| line.grew + LINE_TIMEOUT).min()
    }
}

impl Line {
    fn item(self, now: Duration, mote: u16) -> Option<MoteItem> {
        let item = Object::new("printf", mote).with("text", String::from_utf8_lossy(&self.bytes));
        (!self.bytes.is_empty()).then(|| item.taken(Taken::Ago(now.saturating_sub(self.grew))))
    }
}
