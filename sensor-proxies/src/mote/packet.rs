//! The header of an Active Message.
//!
//! ```text
//! 2.x        00 | destination (2) | source (2) | length | group | type                    big-endian
//! 1.x Mica   destination (2) | type | group | length                                      little-endian
//! 1.x Telos  length | control (2) | sequence | PAN (2) | destination (2) | type | group   little-endian
//! ```

pub(super) const ACTIVE_MESSAGE: u8 = 0x00;
pub(super) const BROADCAST: u16 = 0xffff;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Packet<'a> {
    pub(super) destination: u16,
    /// 1.x has none.
    pub(super) source: Option<u16>,
    pub(super) group: u8,
    pub(super) kind: u8,
    pub(super) payload: &'a [u8],
}

/// Reads the packets of a 1.x mote. Nothing says which header they have, but few fit the length of both.
#[derive(Default)]
pub(super) struct OldHeaders {
    was_telos: bool,
}

impl<'a> Packet<'a> {
    /// `None` unless it is an Active Message of the length that it claims.
    pub(super) fn parse(bytes: &'a [u8]) -> Option<Packet<'a>> {
        let (&[dispatch, to_high, to_low, from_high, from_low, length, group, kind], payload) =
            bytes.split_first_chunk()?;
        let destination = u16::from_be_bytes([to_high, to_low]);
        let source = u16::from_be_bytes([from_high, from_low]);
        let packet = Packet { destination, source: Some(source), group, kind, payload };
        (dispatch == ACTIVE_MESSAGE && payload.len() == usize::from(length)).then_some(packet)
    }

    pub(super) fn is_old(&self) -> bool {
        self.source.is_none()
    }

    /// As 2.x writes it. The payload must be one that was parsed, or as short.
    pub(super) fn to_bytes(self) -> Vec<u8> {
        let destination = self.destination.to_be_bytes();
        let source = self.source.unwrap_or(0).to_be_bytes();
        let rest = [self.payload.len() as u8, self.group, self.kind];
        [&[ACTIVE_MESSAGE], &destination[..], &source, &rest, self.payload].concat()
    }
}

impl OldHeaders {
    pub(super) fn parse<'a>(&mut self, bytes: &'a [u8]) -> Option<Packet<'a>> {
        let packet = |destination, kind, group, length: u8, payload: &'a [u8]| {
            let packet = Packet { destination: u16::from_le_bytes(destination), source: None, group, kind, payload };
            (payload.len() == usize::from(length)).then_some(packet)
        };
        let mica = bytes
            .split_first_chunk()
            .and_then(|(&[low, high, kind, group, length], payload)| packet([low, high], kind, group, length, payload));
        let telos = bytes.split_first_chunk::<10>().and_then(|(&[length, .., low, high, kind, group], payload)| {
            packet([low, high], kind, group, length, payload)
        });
        if mica.is_some() != telos.is_some() {
            self.was_telos = telos.is_some();
        }
        if self.was_telos { telos } else { mica }
    }
}
