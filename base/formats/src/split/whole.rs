//! The whole input as one item of bytes.

use hourglass_model::PayloadKind;

use super::{Sink, Split};
use crate::error::Place;
use crate::{DecodeError, check};

#[derive(Default)]
pub(crate) struct Whole(Vec<u8>);

impl Split for Whole {
    fn feed(&mut self, bytes: &[u8], sink: &mut Sink<'_>) -> Result<(), DecodeError> {
        check::size(self.0.len() + bytes.len(), sink.options).map_err(|cause| cause.on_line(1))?;
        self.0.extend_from_slice(bytes);
        Ok(())
    }

    fn finish(&mut self, sink: &mut Sink<'_>) -> Result<(), DecodeError> {
        if self.0.is_empty() {
            return Ok(());
        }
        sink.item(PayloadKind::Bytes, &self.0, 1).map_err(|error| error.within(&self.0, Place::START))
    }

    fn line(&self) -> u64 {
        1
    }
}
