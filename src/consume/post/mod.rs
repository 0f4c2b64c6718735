//! `--post`: sends what would be printed to a URL, in batches, each until it gets a 2xx.
//!
//! A batch that is too large for the receiver is sent in parts, each under a key of its own. A named circuit's batch, and
//! the bounds of each part, are synced to disk before they are sent. After a crash the very same body goes again under
//! the same key, so a receiver that remembers keys takes each line once.

mod dead_letters;
mod record;
mod webhook;

use std::io::{self, Write};
use std::ops::Range;
use std::sync::{Arc, Mutex, PoisonError};
use std::time::{Duration, Instant};

use hourglass_client::{Circuit, Client, Discard, Error, Position, Stopper};
use hourglass_daemon::{POST_FAILS, POST_WORKS, webhook_url};
use hourglass_model::format_size;
use ureq::http::Uri;

use self::dead_letters::DeadLetters;
use self::record::{Batch, Record};
use self::webhook::{Rejection, Webhook};
use crate::arguments::state_folder;
use crate::failure::Failure;
use crate::terminal::{counted, say};

const PAUSES: (Duration, Duration) = (Duration::from_millis(200), Duration::from_secs(10));
const LONGEST_RETRY_AFTER: Duration = Duration::from_secs(300);
/// After this, a whole batch is tried again, since the receiver's limit may have been raised.
const LIMIT_MEMORY: Duration = Duration::from_secs(300);

/// Where lines are printed, until they are taken as a batch.
#[derive(Clone, Default)]
pub(super) struct Tray(Arc<Mutex<Vec<u8>>>);

impl Write for Tray {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner).write(bytes)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

#[derive(Clone)]
pub(super) struct Poster {
    webhook: Webhook,
    circuit: String,
    /// What the node's status calls it.
    title: String,
    pub(super) tray: Tray,
    record: Record,
    dead_letters: DeadLetters,
    /// Half the size of the last body that was too large, and when that was.
    limit: Option<(usize, Instant)>,
    /// Why posting fails, as the user was last told.
    failure: Option<String>,
}

pub(super) fn parse_url(text: &str) -> Result<Uri, Failure> {
    webhook_url(text).map_err(|mend| Failure::bad_input(format!("--post: {mend}")))
}

impl Poster {
    pub(super) fn new(url: Uri, circuit: &Circuit) -> Poster {
        let (webhook, path) = (Webhook::new(url), state_folder("post").map(|folder| folder.join(&circuit.id)));
        Poster {
            circuit: circuit.id.clone(),
            title: match &circuit.name {
                Some(name) => format!("webhook of `{name}`"),
                None => format!("webhook at {}", webhook.host()),
            },
            tray: Tray::default(),
            dead_letters: DeadLetters::at(path.as_ref().map(|path| path.with_extension("refused.jsonl"))),
            record: Record::at(path.filter(|_| circuit.name.is_some())),
            limit: None,
            failure: None,
            webhook,
        }
    }

    /// Sends the batch that the last run may not have got through, and gives the position after it.
    pub(super) fn resume(&mut self, client: &Client, stopper: &Stopper) -> Result<Position, Error> {
        let Some(batch) = self.unsettled(client)? else { return Ok(Position::default()) };
        match client.items_so_far(&self.circuit, &batch.through) {
            // The node was restored since, and its offsets mean other lines.
            Err(error) if matches!(error.status(), Some(400 | 409)) => Ok(Position::default()),
            Err(error) => Err(error),
            Ok(_) => {
                let (key, whole) = (self.key(&batch), 0..batch.body.len());
                let is_within = |part: &Range<usize>| !part.is_empty() && batch.body.get(part.clone()).is_some();
                let first = self.record.part(&key).filter(is_within).unwrap_or(whole);
                self.deliver(&key, &batch.body, first, client, stopper).map(|()| batch.through)
            }
        }
    }

    /// Forgets the last batch, if it has been acknowledged. It fails if any line had to be set aside.
    pub(super) fn finish(&self, client: &Client) -> Result<(), Failure> {
        let _ = self.unsettled(client);
        let Some((lines, path)) = self.dead_letters.added() else { return Ok(()) };
        let (host, lines) = (self.webhook.host(), counted(lines, "line"));
        Err(Failure::other(format!("{host} refused {lines} as too large; see {}", path.display())))
    }

    fn unsettled(&self, client: &Client) -> Result<Option<Batch>, Error> {
        let Some(batch) = self.record.batch() else { return Ok(None) };
        if batch.through.offset() > Some(client.circuit(&self.circuit)?.acked_offset) {
            return Ok(Some(batch));
        }
        self.record.remove();
        Ok(None)
    }

    /// Sends what is in the tray, which are the lines through this position.
    pub(super) fn send(&mut self, through: &Position, client: &Client, stopper: &Stopper) -> Result<(), Error> {
        let body = std::mem::take(&mut *self.tray.0.lock().unwrap_or_else(PoisonError::into_inner));
        if body.is_empty() {
            return Ok(());
        }
        let batch = Batch { through: through.clone(), body: String::from_utf8_lossy(&body).into_owned() };
        self.record.write_batch(&batch);
        self.limit.take_if(|(_, since)| since.elapsed() > LIMIT_MEMORY);
        self.deliver(&self.key(&batch), &batch.body, self.part_from(&batch.body, 0), client, stopper)
    }

    fn key(&self, Batch { through, body }: &Batch) -> String {
        format!("{}-{}-{:08x}", self.circuit, through.offset().unwrap_or(0), crc32fast::hash(body.as_bytes()))
    }

    /// Sends this part of a batch, and then the rest.
    fn deliver(
        &mut self,
        batch_key: &str,
        body: &str,
        mut part: Range<usize>,
        client: &Client,
        stopper: &Stopper,
    ) -> Result<(), Error> {
        while !part.is_empty() {
            let mut key = batch_key.to_owned();
            if part.len() < body.len() {
                self.record.write_part(batch_key, part.clone());
                key = format!("{batch_key}-{}-{}", part.start, part.end);
            }
            let is_settled = self.settle(&key, &body[part.clone()], client, stopper)?;
            if !is_settled {
                self.limit = Some((part.len() / 2, Instant::now()));
            }
            part = self.part_from(body, if is_settled { part.end } else { part.start });
        }
        Ok(())
    }

    fn part_from(&self, body: &str, start: usize) -> Range<usize> {
        start..start + whole_lines(&body[start..], self.limit.map_or(usize::MAX, |(bytes, _)| bytes))
    }

    /// Tries until the lines are delivered or set aside. Gives false if they have to be split first.
    fn settle(&mut self, key: &str, lines: &str, client: &Client, stopper: &Stopper) -> Result<bool, Error> {
        let mut pause = PAUSES.0;
        while let Err(Rejection { mut cause, is_too_large, retry_after }) = self.webhook.post(key, lines) {
            let wait = retry_after.unwrap_or_default().min(LONGEST_RETRY_AFTER);
            if is_too_large && whole_lines(lines, 0) < lines.len() {
                return stopper.sleep(wait).map(|()| false);
            }
            // With `Retry-After`, a 413 says that the limit is temporary.
            if is_too_large && retry_after.is_none() {
                match self.dead_letters.add(lines) {
                    Ok(path) => {
                        let (host, size) = (self.webhook.host(), format_size(lines.len() as u64));
                        let detail = format!("{host} refused a line of {size}, which is kept in {}", path.display());
                        self.report_refusal(key, &detail, client, stopper)?;
                        break;
                    }
                    Err(error) => cause = format!("{cause} to a single line, which cannot be set aside ({error})"),
                }
            }
            if self.failure.as_ref() != Some(&cause) {
                let host = self.webhook.host();
                say(format!("{POST_FAILS} to {host}: {cause}; lines wait in the circuit until it answers with a 2xx"));
                self.failure = Some(cause);
            }
            stopper.sleep(wait.max(pause))?;
            pause = PAUSES.1.min(pause * 2);
        }
        if self.failure.take().is_some() {
            say(POST_WORKS);
        }
        Ok(true)
    }

    fn report_refusal(&self, key: &str, detail: &str, client: &Client, stopper: &Stopper) -> Result<(), Error> {
        say(format!("warning: {detail}"));
        let discard = Discard::new(&self.title, "too large for the receiver", Some(1)).detail(detail).key(key);
        loop {
            match client.report_discard(&discard) {
                Err(error) if error.is_transient() => stopper.sleep(PAUSES.0)?,
                Err(Error::Stopped) => return Err(Error::Stopped),
                Err(error) => {
                    say(format!("warning: the node's status will not show that: {error}"));
                    return Ok(());
                }
                Ok(()) => return Ok(()),
            }
        }
    }
}

/// The length of the first lines that fit in `limit`, or of the first line if none does.
fn whole_lines(text: &str, limit: usize) -> usize {
    let is_end = |byte: &u8| *byte == b'\n';
    let Some(fitting) = text.as_bytes().get(..limit) else { return text.len() };
    let end = fitting.iter().rposition(is_end).or_else(|| text.as_bytes().iter().position(is_end));
    end.map_or(text.len(), |end| end + 1)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_part_is_whole_lines_and_at_least_one() {
        assert_eq!(
            [0, 1, 3, 4, 5, 7, 8, usize::MAX].map(|limit| whole_lines("é\n1\n22\n", limit)),
            [3, 3, 3, 3, 5, 5, 8, 8]
        );
        assert_eq!(whole_lines("", 0), 0);
    }
}
