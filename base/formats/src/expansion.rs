//! Reads compressed input, and limits how far it may expand.

use std::io::{self, Read};

use flate2::read::MultiGzDecoder;
use hourglass_model::format_size;

/// Logs of readings shrink 5 to 50 times, and gzip can reach 1,000.
const MAX_RATIO: u64 = 250;
const FREE_BYTES: u64 = 32 << 20;

pub fn is_gzip(first_bytes: &[u8]) -> bool {
    first_bytes.starts_with(&[0x1f, 0x8b])
}

pub(crate) fn check_expansion(compressed: u64, expanded: u64) -> io::Result<()> {
    if expanded <= FREE_BYTES.saturating_add(compressed.saturating_mul(MAX_RATIO)) {
        return Ok(());
    }
    let free = format_size(FREE_BYTES);
    let cause = format!(
        "it expands past the limit of {free} and {MAX_RATIO} times its size; unpack it, and give what is inside"
    );
    Err(io::Error::new(io::ErrorKind::InvalidData, cause))
}

/// Reads what a gzip stream holds.
pub struct Gunzip<R> {
    decoder: MultiGzDecoder<Counted<R>>,
    expanded: u64,
}

struct Counted<R> {
    inner: R,
    bytes: u64,
}

impl<R: Read> Gunzip<R> {
    pub fn new(compressed: R) -> Self {
        Self { decoder: MultiGzDecoder::new(Counted { inner: compressed, bytes: 0 }), expanded: 0 }
    }
}

impl<R: Read> Read for Gunzip<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let length = self.decoder.read(buffer).map_err(|error| match error.kind() {
            io::ErrorKind::InvalidInput | io::ErrorKind::UnexpectedEof => {
                io::Error::new(io::ErrorKind::InvalidData, format!("its gzip data is damaged or cut short ({error})"))
            }
            _ => error,
        })?;
        self.expanded += length as u64;
        check_expansion(self.decoder.get_ref().bytes, self.expanded).map(|()| length)
    }
}

impl<R: Read> Read for Counted<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.inner.read(buffer).inspect(|length| self.bytes += *length as u64)
    }
}
