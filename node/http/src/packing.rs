//! Decodes a body of items and packs them into batches, within the memory that the body has reserved.
//!
//! How much a table grows is known only once it is decoded. If the items outgrow the reservation, the rest are only
//! measured, and the body is decoded again under a reservation of the right size.

use std::time::SystemTime;

use hourglass_formats::{DecodeError, DecodeOptions, Decoder, Format, Reading, Spelling, Survey, Units, ZeroRuns};
use hourglass_model::items::{Items, ItemsBuilder};
use hourglass_model::{Timestamp, format_size};

use super::body::{Charge, Scanner, Upload};
use super::items::refusal;
use super::{Api, Kind, Refusal};

/// A table's rows grow as they become objects, since each repeats the header.
const MAX_GROWTH: usize = 8;
/// Other formats grow only by each item's header, or from UTF-16 to UTF-8.
const PLAIN_GROWTH: usize = 2;
/// The start of a body says little about how the rest will grow.
const SAMPLE_BYTES: usize = 1 << 20;

/// How a body is written.
pub(super) struct Layout {
    pub(super) format: Format,
    /// Empty unless the body is a table with no header.
    pub(super) columns: Vec<String>,
    pub(super) options: DecodeOptions,
}

impl Layout {
    fn decoder(&self, spelling: Spelling) -> Decoder {
        let options = DecodeOptions { now: Some(Timestamp::from(SystemTime::now())), spelling, ..self.options.clone() };
        Decoder::new(self.format, options).with_columns(&self.columns)
    }
}

pub(super) struct Packed {
    pub(super) batches: Vec<Items>,
    pub(super) charge: Charge,
    pub(super) units: Units,
    pub(super) zero_runs: ZeroRuns,
}

pub(super) async fn pack(api: &Api, upload: &Upload<'_>, layout: &Layout) -> Result<Packed, Refusal> {
    let refuse = |error: DecodeError| refusal(&error, "").at_line(error.line());
    let limits = Size { payloads: api.max_body_bytes.saturating_mul(MAX_GROWTH), packed: api.bodies.decoded_limit() };
    let repeats_names = layout.format.is_table() || matches!(layout.format, Format::Senml | Format::SenmlStream);
    let mut wanted = upload.len().saturating_mul(if repeats_names { MAX_GROWTH } else { PLAIN_GROWTH });
    let mut spelling = layout.options.spelling;
    let mut is_surveyed = false;
    let mut is_measured = false;
    loop {
        let mut charge = upload.reserve(wanted).await;
        let packer = Packer {
            decoder: layout.decoder(spelling),
            outcome: Ok(()),
            batches: Batches { builder: Some(ItemsBuilder::default()), size: Size::default(), room: charge.bytes() },
            limits,
            bytes_read: 0,
            length_to_project: (!is_measured).then_some(upload.len()),
            has_line_end: false,
        };
        let mut packer = upload.scan(packer, &charge).await?;
        let is_one_line = !packer.has_line_end && upload.len() > 0;
        let outcome = packer.finish();
        let Packer { decoder, batches, .. } = packer;
        match outcome.map(|()| batches) {
            Err(error) if error.is_ambiguity() && !is_surveyed => {
                // The rest of the body may settle it.
                let surveyor = Surveyor { survey: Survey::new(layout.decoder(spelling)), outcome: Ok(()) };
                let Surveyor { mut survey, outcome } = upload.scan(surveyor, &charge).await?;
                spelling = outcome.and_then(|()| survey.finish()).map_err(refuse)?;
                is_surveyed = true;
            }
            Err(error) => return Err(refuse(error)),
            Ok(Batches { size, .. }) if size.exceeds(limits) => {
                let limit = format_size(limits.payloads.min(limits.packed) as u64);
                return Err(Kind::TooLarge.because(format!(
                    "its items come to over {limit}, the most for one body; send less at once, or raise --max-body-size"
                )));
            }
            Ok(Batches { size, .. }) if layout.format == Format::Csv && size.packed == 0 && is_one_line => {
                return Err(Refusal::invalid(
                    "the table is one line, so it has no rows; curl's -d drops line ends, and --data-binary keeps them",
                ));
            }
            Ok(Batches { builder: Some(builder), size, .. }) => {
                charge.shrink_to(size.packed);
                return Ok(Packed {
                    batches: builder.finish(),
                    charge,
                    units: decoder.units(),
                    zero_runs: decoder.zero_runs(),
                });
            }
            // SenML's relative times are written from the present moment, so the size may differ a little next time.
            Ok(Batches { builder: None, size, .. }) => (wanted, is_measured) = (size.packed + size.packed / 8, true),
        }
    }
}

#[derive(Clone, Copy, Default)]
struct Size {
    payloads: usize,
    /// The payloads, plus the approximate overhead of each item in a batch.
    packed: usize,
}

impl Size {
    fn exceeds(self, limits: Size) -> bool {
        self.payloads > limits.payloads || self.packed > limits.packed
    }
}

struct Batches {
    /// `None` once the items are only being measured.
    builder: Option<ItemsBuilder>,
    size: Size,
    room: usize,
}

impl Batches {
    fn push(&mut self, reading: Reading<'_>) {
        self.size.payloads += reading.payload.len();
        self.size.packed += reading.payload.len() + if reading.time.is_some() { 6 } else { 2 };
        if self.size.packed > self.room {
            self.builder = None;
        } else if let Some(builder) = &mut self.builder {
            builder.push(reading.kind, reading.time, reading.payload);
        }
    }
}

struct Packer {
    decoder: Decoder,
    outcome: Result<(), DecodeError>,
    batches: Batches,
    limits: Size,
    bytes_read: usize,
    /// The body's length, unless its items have been measured already.
    length_to_project: Option<usize>,
    has_line_end: bool,
}

impl Scanner for Packer {
    fn feed(&mut self, piece: &[u8]) -> bool {
        self.outcome = self.decoder.feed(piece, &mut |reading| self.batches.push(reading));
        self.has_line_end = self.has_line_end || piece.iter().any(|byte| b"\r\n".contains(byte));
        self.bytes_read += piece.len();
        // A body that is on course to be refused should not fill its reservation first.
        if let Some(length) = self.length_to_project.filter(|_| self.bytes_read >= SAMPLE_BYTES)
            && self.batches.size.packed as f64 / self.bytes_read as f64 > self.batches.room as f64 / length as f64
        {
            self.batches.builder = None;
        }
        self.outcome.is_ok() && !self.batches.size.exceeds(self.limits)
    }
}

impl Packer {
    fn finish(&mut self) -> Result<(), DecodeError> {
        self.outcome.clone()?;
        if !self.batches.size.exceeds(self.limits) {
            self.decoder.finish(&mut |reading| self.batches.push(reading))?;
        }
        Ok(())
    }
}

struct Surveyor {
    survey: Survey,
    outcome: Result<(), DecodeError>,
}

impl Scanner for Surveyor {
    fn feed(&mut self, piece: &[u8]) -> bool {
        self.outcome = self.survey.feed(piece);
        self.outcome.is_ok()
    }
}
