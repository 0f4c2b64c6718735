//! What a regular file held when it was opened, as a decoder takes it: unpacked if it is gzip, and as CSV if it is a
//! workbook. Whatever is appended later is left, since it would not have been checked.

use std::fs::File;
use std::io::{self, BufReader, Read, Seek, SeekFrom};
use std::ops::ControlFlow;

use hourglass_connector::Failure;
use hourglass_formats::{Format, Gunzip, is_gzip, sheet_as_csv};

use super::spec::{CHUNK_BYTES, InputSpec};

/// A file of up to this size is read only once, which also suits the files of /sys that differ at each read.
const HEAD_BYTES: u64 = 1 << 20;
/// A million different texts take about a quarter of this.
const MAX_WORKBOOK_TEXT_BYTES: u64 = 256 << 20;

pub(super) struct Contents {
    head: Vec<u8>,
    file: File,
    /// The offset of the end of `head`. It differs from the length if stdin is a file that has been partly read.
    rest_start: u64,
    rest_bytes: u64,
    is_gzip: bool,
}

/// Copies a pipe into a temporary file, since a workbook is read from its end.
pub(super) fn seekable(mut input: File) -> io::Result<File> {
    if input.metadata()?.is_file() {
        return Ok(input);
    }
    let mut copy = tempfile::tempfile()?;
    io::copy(&mut input, &mut copy)?;
    copy.rewind().map(|()| copy)
}

impl Contents {
    pub fn open(mut file: File, spec: &InputSpec) -> io::Result<Contents> {
        let mut head = Vec::new();
        (&file).take(HEAD_BYTES).read_to_end(&mut head)?;
        let rest_start = file.stream_position()?;
        let is_whole = (head.len() as u64) < HEAD_BYTES;
        let rest_bytes = if is_whole { 0 } else { file.metadata()?.len().saturating_sub(rest_start) };
        let is_gzip = is_gzip(&head) && spec.format != Some(Format::Bytes);
        Ok(Contents { head, file, rest_start, rest_bytes, is_gzip })
    }

    fn reader(&self) -> io::Result<Box<dyn Read + '_>> {
        (&self.file).seek(SeekFrom::Start(self.rest_start))?;
        let bytes = self.head.chain((&self.file).take(self.rest_bytes));
        Ok(if self.is_gzip { Box::new(Gunzip::new(bytes)) } else { Box::new(bytes) })
    }

    /// The first bytes, and how many there are in all. This refuses a gzip file that is damaged or expands too far, long
    /// before decoding would.
    pub fn measure(&self) -> io::Result<(Vec<u8>, u64)> {
        let mut reader = self.reader()?;
        let mut start = Vec::new();
        (&mut reader).take(HEAD_BYTES).read_to_end(&mut start)?;
        let rest = if self.is_gzip { io::copy(&mut reader, &mut io::sink())? } else { self.rest_bytes };
        let length = start.len() as u64 + rest;
        Ok((start, length))
    }

    /// Returns the names of a workbook's other sheets.
    pub fn read_chunks(
        &self,
        spec: &InputSpec,
        format: Format,
        mut take: impl FnMut(&[u8]) -> Result<(), Failure>,
    ) -> Result<Vec<String>, Failure> {
        if format == Format::Workbook {
            return self.read_sheet(spec, take);
        }
        let mut reader = self.reader().map_err(|error| spec.unreadable(error))?;
        let mut chunk = vec![0; CHUNK_BYTES];
        let mut total = 0;
        while let length @ 1.. = reader.read(&mut chunk).map_err(|error| spec.unreadable(error))? {
            total += length as u64;
            take(&chunk[..length])?;
        }
        if !self.is_gzip && total < self.head.len() as u64 + self.rest_bytes {
            return Err(Failure::other(format!("{} was cut short while it was being read", spec.name)));
        }
        Ok(Vec::new())
    }

    fn read_sheet(
        &self,
        spec: &InputSpec,
        mut take: impl FnMut(&[u8]) -> Result<(), Failure>,
    ) -> Result<Vec<String>, Failure> {
        if self.is_gzip {
            return Err(Failure::bad_input(format!("{}: it is a workbook inside gzip; unpack it first", spec.name)));
        }
        let mut outcome = Ok(());
        let others = sheet_as_csv(
            &mut BufReader::new(&self.file),
            spec.sheet.as_deref(),
            MAX_WORKBOOK_TEXT_BYTES,
            &mut |chunk| {
                outcome = take(chunk);
                if outcome.is_ok() { ControlFlow::Continue(()) } else { ControlFlow::Break(()) }
            },
        );
        outcome.and(others.map_err(|error| Failure::bad_input(format!("{}: {error}", spec.name))))
    }
}
