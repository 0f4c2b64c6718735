//! Undoes a body's `Content-Encoding` as the body arrives.

use std::borrow::Cow;
use std::io::{self, Write};

use axum::http::HeaderMap;
use axum::http::header::CONTENT_ENCODING;
use flate2::write::MultiGzDecoder;
use hourglass_model::excerpt;

use crate::params::header;
use crate::{Kind, Refusal};

/// This much gzip expands to a megabyte at most, so a body is refused soon after it passes its limit.
const GZIP_PIECE_BYTES: usize = 1 << 10;

pub(super) enum Encoding {
    Identity,
    Gzip(Box<MultiGzDecoder<Vec<u8>>>),
}

fn damaged(error: io::Error) -> Refusal {
    Refusal::invalid(format!("the body is not whole gzip, as its Content-Encoding says ({error})"))
}

impl Encoding {
    pub(super) fn of(headers: &HeaderMap) -> Result<Encoding, Refusal> {
        match header(headers, CONTENT_ENCODING).map(|name| name.to_ascii_lowercase()).as_deref() {
            None | Some("identity") => Ok(Encoding::Identity),
            Some("gzip" | "x-gzip") => Ok(Encoding::Gzip(Box::new(MultiGzDecoder::new(Vec::new())))),
            Some(other) => Err(Kind::UnsupportedType.because(format!(
                "Content-Encoding `{}` is not supported; send gzip, or the body as it is",
                excerpt(other)
            ))),
        }
    }

    /// The most bytes to give to `decode` at once.
    pub(super) fn piece_bytes(&self) -> usize {
        if matches!(self, Encoding::Identity) { usize::MAX } else { GZIP_PIECE_BYTES }
    }

    pub(super) fn decode<'a>(&mut self, piece: &'a [u8]) -> Result<Cow<'a, [u8]>, Refusal> {
        let Encoding::Gzip(decoder) = self else { return Ok(piece.into()) };
        decoder.write_all(piece).map_err(damaged)?;
        Ok(std::mem::take(decoder.get_mut()).into())
    }

    /// Returns the last bytes.
    pub(super) fn finish(self) -> Result<Vec<u8>, Refusal> {
        if let Encoding::Gzip(decoder) = self { decoder.finish().map_err(damaged) } else { Ok(Vec::new()) }
    }
}
