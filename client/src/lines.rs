//! Reading a stream of lines. Only whole lines are yielded, and the position is always that of the last one, so a
//! read that is resumed from it neither repeats nor skips.

use std::fmt;
use std::io::{BufRead, BufReader, Read};

use ureq::BodyReader;

use crate::client::{Call, MAX_ANSWER_BYTES};
use crate::{Client, Error, Line};

pub(crate) const LOG_HEADER: &str = "Hourglass-Log";

/// As much as the HTTP layer reads from its socket at once.
const BUFFER_BYTES: usize = 128 << 10;

/// The lines of a circuit or of an operator's input. `next` blocks until there is one; after an error it is `None`.
pub struct Lines {
    client: Client,
    reader: Option<BufReader<BodyReader<'static>>>,
    position: Position,
}

impl Lines {
    pub(crate) fn open(client: &Client, route: &[&str], after: &Position, follow: bool) -> Result<Self, Error> {
        let offset = after.offset.map(|offset| offset.to_string());
        let mut query = Vec::from_iter(offset.as_deref().map(|offset| ("after", offset)));
        query.extend((!follow).then_some(("follow", "false")));
        let header = after.log().map(|log| (LOG_HEADER, log));
        let answer = client.send(Call { query: &query, header, held_open: follow, ..Call::new("GET", route) })?;
        let log = answer.headers().get(LOG_HEADER).and_then(|log| log.to_str().ok()).map(str::to_owned);
        let reader = BufReader::with_capacity(BUFFER_BYTES, answer.into_body().into_reader());
        Ok(Self { client: client.clone(), reader: Some(reader), position: Position { offset: after.offset, log } })
    }

    /// Just after the last line that was yielded: what to acknowledge, to commit, or to resume from.
    pub fn reached(&self) -> &Position {
        &self.position
    }

    /// Whether `next` has a line at hand. When it has none, that is the moment to flush and acknowledge.
    pub fn has_buffered(&self) -> bool {
        self.reader.as_ref().is_some_and(|reader| reader.buffer().trim_ascii_start().contains(&b'\n'))
    }

    fn read_line(&mut self) -> Result<Option<Line>, Error> {
        let Some(reader) = &mut self.reader else { return Ok(None) };
        let mut line = Vec::new();
        while line.is_empty() {
            match reader.take(MAX_ANSWER_BYTES).read_until(b'\n', &mut line) {
                Ok(0) => return Ok(None),
                Ok(_) if line.ends_with(b"\n") => line.truncate(line.trim_ascii_end().len()),
                Ok(_) => return Err(self.client.broken("the stream broke off within a line")),
                Err(error) => return Err(self.client.broken(error)),
            }
        }
        let line = Line::parse(String::from_utf8(line).map_err(|error| Error::Unexpected(error.to_string()))?)?;
        self.position.offset = Some(line.offset());
        Ok(Some(line))
    }
}

impl Iterator for Lines {
    type Item = Result<Line, Error>;

    fn next(&mut self) -> Option<Self::Item> {
        let line = self.read_line().transpose();
        if !matches!(line, Some(Ok(_))) {
            self.reader = None;
        }
        line
    }
}

impl fmt::Debug for Lines {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Lines").field("position", &self.position).finish_non_exhaustive()
    }
}

/// A place in a stream of lines. The default is wherever the last acknowledgement or commit left off.
///
/// One that comes from [`Lines::reached`] also remembers which log it was read from. If the node has since been
/// restored from a backup and never wrote that line, using it fails with 409 rather than naming another line.
/// It can be saved with serde.
#[derive(Clone, Debug, Default, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
pub struct Position {
    offset: Option<u64>,
    log: Option<String>,
}

impl Position {
    /// Just after the line with this offset, in whichever log the node has.
    pub fn after(offset: u64) -> Self {
        Self { offset: Some(offset), log: None }
    }

    /// The offset of the line before it, if that is known.
    pub fn offset(&self) -> Option<u64> {
        self.offset
    }

    pub(crate) fn log(&self) -> Option<&str> {
        self.log.as_deref()
    }
}
