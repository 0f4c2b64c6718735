//! Holds the provisional rows of a range that cannot complete. They are printed only if the range is abandoned, since
//! otherwise final rows would follow them.

use std::fs::File;
use std::io::{self, BufRead, BufReader, BufWriter, Seek, Write};

use hourglass_client::{Item, Line};

#[derive(Default)]
pub(super) struct StalledRows {
    /// The latest attempt, and its lines.
    held: Option<(u64, BufWriter<File>)>,
}

impl StalledRows {
    pub(super) fn hold(&mut self, attempt: u64, line: &Line) -> io::Result<()> {
        let held = match self.held.take().filter(|(own, _)| *own == attempt) {
            Some(held) => held,
            None => (attempt, BufWriter::new(tempfile::tempfile()?)),
        };
        writeln!(self.held.insert(held).1, "{}", line.raw())
    }

    pub(super) fn clear(&mut self) {
        self.held = None;
    }

    pub(super) fn take(&mut self, mut visit: impl FnMut(Item) -> io::Result<()>) -> io::Result<()> {
        let Some((_, writer)) = self.held.take() else { return Ok(()) };
        let mut file = writer.into_inner()?;
        file.rewind()?;
        BufReader::new(file).lines().try_for_each(|line| match Line::parse(line?).map_err(io::Error::other)? {
            Line::Item(item) => visit(item),
            _ => Ok(()),
        })
    }
}
