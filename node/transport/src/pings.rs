//! Lets only the first of yamux's pings out.
//!
//! Yamux pings every ten seconds, with no way to turn that off, which would be a quarter of an idle link's bytes. It
//! only wants a round trip to size its window by, and sends no more while one is unanswered.

const HEADER_BYTES: usize = 12;
const DATA: u8 = 0;
const PING: u8 = 2;
const SYN: u8 = 1;

/// Follows the frames that yamux writes.
#[derive(Clone, Default)]
pub(super) struct Pings {
    left_of_frame: usize,
    has_pinged: bool,
}

impl Pings {
    /// How many of these bytes belong to a ping, and must be skipped.
    pub(super) fn bytes_to_skip(&self, bytes: &[u8]) -> Option<usize> {
        (self.has_pinged && self.header(bytes).is_some_and(is_ping)).then_some(HEADER_BYTES)
    }

    /// Records that `written` of these bytes were written.
    pub(super) fn note_written(&mut self, bytes: &[u8], written: usize) {
        if let Some(header @ &[_, kind, .., a, b, c, d]) = self.header(bytes) {
            self.has_pinged |= is_ping(header);
            let body = if kind == DATA { u32::from_be_bytes([a, b, c, d]) as usize } else { 0 };
            self.left_of_frame = HEADER_BYTES.saturating_add(body);
        }
        self.left_of_frame = self.left_of_frame.saturating_sub(written);
    }

    fn header<'a>(&self, bytes: &'a [u8]) -> Option<&'a [u8; HEADER_BYTES]> {
        bytes.first_chunk().filter(|_| self.left_of_frame == 0)
    }
}

fn is_ping(header: &[u8; HEADER_BYTES]) -> bool {
    header[1] == PING && header[3] & SYN != 0
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_later_ping_is_passed_over() {
        let [ping, pong] = [SYN, 2].map(|flag| [0, PING, 0, flag, 0, 0, 0, 0, 0, 0, 0, 7]);
        let data = [0, DATA, 0, 0, 0, 0, 0, 1, 0, 0, 0, 12];
        let mut pings = Pings::default();
        // The fourth is a body that only looks like a ping.
        for bytes in [ping, pong, data, ping] {
            assert_eq!(pings.bytes_to_skip(&bytes), None);
            pings.note_written(&bytes, 5);
            pings.note_written(&bytes[5..], 7);
        }
        assert_eq!(pings.bytes_to_skip(&ping), Some(12));
    }
}
