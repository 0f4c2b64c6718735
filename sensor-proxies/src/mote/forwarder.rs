//! The stream of a TinyOS 2.x SerialForwarder, which is the same in both directions.
//!
//! ```text
//! 55 20 | length (1 to 255) | packet | length | packet ...
//! ```

/// The handshake that each end writes as soon as it is connected.
pub const GREETING: [u8; 2] = *b"U ";

/// Cuts what the other end writes into packets.
#[derive(Default)]
pub struct ForwarderStream {
    is_greeted: bool,
    bytes: Vec<u8>,
}

/// The stream has no flags to find the next packet by, so each of these ends the connection.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum ForwarderError {
    #[error("it greets as a TinyOS 1.x forwarder, which is not supported; read the mote's port with serial@")]
    Old,
    #[error("it does not greet as a SerialForwarder; if it passes on a serial line as it is, use network@")]
    Stranger,
    #[error("it sent a packet of no bytes")]
    Empty,
}

impl ForwarderStream {
    /// Returns the packet that this byte completes.
    pub fn push(&mut self, byte: u8) -> Result<Option<Vec<u8>>, ForwarderError> {
        self.bytes.push(byte);
        match (self.is_greeted, &self.bytes[..]) {
            (false, [b'U']) => Ok(None),
            // The lower of the two versions holds, and ours is the lowest.
            (false, [b'U', (b' '..)]) => {
                *self = ForwarderStream { is_greeted: true, bytes: Vec::new() };
                Ok(None)
            }
            (false, [b'T']) => Err(ForwarderError::Old),
            (false, _) => Err(ForwarderError::Stranger),
            (true, [0]) => Err(ForwarderError::Empty),
            (true, [length, packet @ ..]) if packet.len() == usize::from(*length) => {
                Ok(Some(std::mem::take(&mut self.bytes).split_off(1)))
            }
            (true, _) => Ok(None),
        }
    }

    pub fn is_greeted(&self) -> bool {
        self.is_greeted
    }

    /// Resets the state for a new connection, and returns whether the old one ended within a packet.
    pub(super) fn reset(&mut self) -> bool {
        let ForwarderStream { is_greeted, bytes } = std::mem::take(self);
        is_greeted && !bytes.is_empty()
    }
}

/// A packet as it is written to the stream, unless it is empty or too long for that.
pub fn forwarded(packet: &[u8]) -> Option<Vec<u8>> {
    let length = u8::try_from(packet.len()).ok().filter(|length| *length > 0)?;
    Some([&[length], packet].concat())
}
