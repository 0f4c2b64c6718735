//! The sink that posts a circuit's lines to a URL, in batches, each until it gets a 2xx.
//!
//! A batch that is too large for the receiver is sent in parts, each under a key of its own. A named circuit's batch, and
//! the bounds of each part, are synced to disk before they are sent. After a crash the very same body goes again under
//! the same key, so a receiver that remembers keys takes each line once.

mod dead_letters;
mod record;
mod request;

use std::ops::Range;
use std::path::Path;
use std::str::FromStr;
use std::time::{Duration, Instant};

use hourglass_client::Circuit;
use hourglass_connector::{
    ApiError, Component, Context, Cursor, Discard, ErrorKind, Failure, Health, NodeApi, Page, RangeEnd, Sink,
    SinkError, consume, counted,
};
use hourglass_model::backoff::Backoff;
use hourglass_model::format_size;
use ureq::http::Uri;

use self::dead_letters::DeadLetters;
use self::record::{Batch, Record};
use self::request::{Endpoint, Rejection};
use crate::text::{Format, TextOptions, TextSink};

const FIRST_RETRY: Duration = Duration::from_millis(200);
const LONGEST_RETRY: Duration = Duration::from_secs(10);
const LONGEST_RETRY_AFTER: Duration = Duration::from_secs(300);
/// After this long, a whole batch is tried again, since the receiver's limit may have been raised.
const SIZE_LIMIT_LIFETIME: Duration = Duration::from_secs(300);

/// An `http` or `https` URL. Neither its parse error nor its `Debug` shows it, since its path or query may be a secret.
#[derive(Clone)]
pub struct WebhookUrl(Uri);

impl FromStr for WebhookUrl {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let is_usable = |url: &Uri| {
            matches!(url.scheme_str(), Some("http" | "https")) && url.host().is_some_and(|host| !host.is_empty())
        };
        let url = text.trim().parse().ok().filter(is_usable);
        url.map(WebhookUrl).ok_or("write a URL such as https://example.org/hook, with any space in it as %20")
    }
}

impl std::fmt::Debug for WebhookUrl {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        formatter.write_str("WebhookUrl(..)")
    }
}

/// Posts a circuit's lines until it ends or a stop is requested. It fails if any line had to be set aside.
///
/// The batch in flight, and the lines that the receiver refuses, are kept in `state_folder`.
pub fn post_circuit(
    context: &Context,
    circuit: &Circuit,
    url: &WebhookUrl,
    options: TextOptions,
    state_folder: Option<&Path>,
) -> Result<(), Failure> {
    let endpoint = Endpoint::new(url.0.clone());
    let host = endpoint.host().to_owned();
    let path = state_folder.map(|folder| folder.join(&circuit.id));
    let dead_letters = DeadLetters::at(path.as_ref().map(|path| path.with_extension("refused.jsonl")));
    let record = Record::at(path.filter(|_| circuit.name.is_some()), context.reporter.clone());
    let text_options = TextOptions { format: Some(Format::Jsonl), is_terminal: false, ..options };
    let webhook = Webhook {
        context: Context { node: context.node.interruptible(&context.stop), ..context.clone() },
        circuit: circuit.id.clone(),
        title: match &circuit.name {
            Some(name) => format!("webhook of `{name}`"),
            None => format!("webhook at {host}"),
        },
        text: TextSink::new(Vec::new(), text_options, context.reporter.clone()),
        endpoint,
        record: record.clone(),
        dead_letters: dead_letters.clone(),
        size_limit: None,
        health: Health::Healthy,
    };
    let outcome = consume(context, circuit, webhook, options.has_until || options.count.is_some());

    // This removes the record of the last batch, if that has been acknowledged.
    let _ = unacked_batch(&record, &*context.node, &circuit.id);
    outcome?;
    match dead_letters.added() {
        None => Ok(()),
        Some((lines, path)) => Err(Failure::other(format!(
            "{host} refused {} as too large; see {}",
            counted(lines, "line"),
            path.display()
        ))),
    }
}

/// The recorded batch, unless the node has its acknowledgement. In that case the record is removed.
fn unacked_batch(record: &Record, node: &dyn NodeApi, circuit: &str) -> Result<Option<Batch>, ApiError> {
    let Some(batch) = record.batch() else { return Ok(None) };
    if batch.through.offset > Some(node.circuit(circuit)?.acked_offset) {
        return Ok(Some(batch));
    }
    record.remove();
    Ok(None)
}

struct Webhook {
    context: Context,
    circuit: String,
    /// The name under which the node's status lists the lines that were set aside.
    title: String,
    /// Turns a page into a body.
    text: TextSink<Vec<u8>>,
    endpoint: Endpoint,
    record: Record,
    dead_letters: DeadLetters,
    /// Half the size of the last body that was too large, and when it was refused.
    size_limit: Option<(usize, Instant)>,
    health: Health,
}

enum Posted {
    /// The lines were delivered, or set aside as dead letters.
    Done,
    /// The lines have to be split.
    TooLarge,
}

impl Sink for Webhook {
    fn resume(&mut self) -> Result<Cursor, SinkError> {
        let Some(batch) = unacked_batch(&self.record, &*self.context.node, &self.circuit)? else {
            return Ok(Cursor::default());
        };
        match self.context.node.read(&self.circuit, &batch.through, false).map(drop) {
            // The node has been restored from a backup, and its offsets stand for other lines.
            Err(error) if matches!(error.kind, ErrorKind::Invalid | ErrorKind::Conflict) => Ok(Cursor::default()),
            Err(error) => Err(error.into()),
            Ok(()) => {
                let key = self.key(&batch);
                let is_within = |part: &Range<usize>| !part.is_empty() && batch.body.get(part.clone()).is_some();
                let first = self.record.part(&key).filter(is_within).unwrap_or(0..batch.body.len());
                self.deliver(&key, &batch.body, first)?;
                Ok(batch.through)
            }
        }
    }

    fn write(&mut self, page: &Page) -> Result<Cursor, SinkError> {
        let through = self.text.write(page)?;
        let batch = Batch { through, body: self.text.take_text() };
        if !batch.body.is_empty() {
            self.record.write_batch(&batch);
            self.size_limit.take_if(|(_, since)| since.elapsed() > SIZE_LIMIT_LIFETIME);
            self.deliver(&self.key(&batch), &batch.body, self.part_from(&batch.body, 0))?;
        }
        Ok(batch.through)
    }

    fn is_full(&self) -> bool {
        self.text.is_full()
    }

    fn end_range(&mut self, end: RangeEnd) -> Result<(), SinkError> {
        match end {
            RangeEnd::Complete => self.text.end_range(end),
            // The provisional rows of an abandoned range have no offset to resume from, so they are not posted.
            RangeEnd::Abandoned => Ok(()),
        }
    }
}

impl Webhook {
    fn key(&self, Batch { through, body }: &Batch) -> String {
        format!("{}-{}-{:08x}", self.circuit, through.offset.unwrap_or(0), crc32fast::hash(body.as_bytes()))
    }

    /// Sends this part of a batch, and then the rest of the batch.
    fn deliver(&mut self, batch_key: &str, body: &str, mut part: Range<usize>) -> Result<(), ApiError> {
        while !part.is_empty() {
            let mut key = batch_key.to_owned();
            if part.len() < body.len() {
                self.record.write_part(batch_key, part.clone());
                key = format!("{batch_key}-{}-{}", part.start, part.end);
            }
            let next_start = match self.post_until_done(&key, &body[part.clone()])? {
                Posted::Done => part.end,
                Posted::TooLarge => {
                    self.size_limit = Some((part.len() / 2, Instant::now()));
                    part.start
                }
            };
            part = self.part_from(body, next_start);
        }
        Ok(())
    }

    fn part_from(&self, body: &str, start: usize) -> Range<usize> {
        start..start + whole_lines(&body[start..], self.size_limit.map_or(usize::MAX, |(bytes, _)| bytes))
    }

    fn post_until_done(&mut self, key: &str, lines: &str) -> Result<Posted, ApiError> {
        let mut backoff = Backoff::new(FIRST_RETRY, LONGEST_RETRY);
        while let Err(Rejection { mut cause, is_too_large, retry_after }) = self.endpoint.post(key, lines) {
            let host = self.endpoint.host();
            let asked_delay = retry_after.unwrap_or_default().min(LONGEST_RETRY_AFTER);
            if is_too_large && whole_lines(lines, 0) < lines.len() {
                self.context.stop.sleep(asked_delay)?;
                return Ok(Posted::TooLarge);
            }
            // A 413 with `Retry-After` means that the limit is temporary.
            if is_too_large && retry_after.is_none() {
                match self.dead_letters.add(lines) {
                    Ok(path) => {
                        let size = format_size(lines.len() as u64);
                        self.report_refusal(
                            key,
                            format!("{host} refused a line of {size}, which is kept in {}", path.display()),
                        )?;
                        break;
                    }
                    Err(error) => cause = format!("{cause} to a single line, which cannot be set aside ({error})"),
                }
            }
            self.set_health(Health::Failing(format!(
                "cannot post to {host}: {cause}; lines wait in the circuit until it answers with a 2xx"
            )));
            self.context.stop.sleep(asked_delay.max(backoff.next_delay()))?;
        }
        self.set_health(Health::Healthy);
        Ok(Posted::Done)
    }

    fn set_health(&mut self, health: Health) {
        if health != self.health {
            self.context.reporter.health(Component::Destination, health.clone());
            self.health = health;
        }
    }

    fn report_refusal(&self, key: &str, detail: String) -> Result<(), ApiError> {
        let Context { node, stop, reporter } = &self.context;
        reporter.warn(&detail);
        let discard = Discard::new(&self.title, "too large for the receiver", Some(1));
        let discard = Discard { detail: Some(detail), key: Some(key.into()), ..discard };
        while let Err(error) = node.report_discard(discard.clone()) {
            match error.kind {
                ErrorKind::Unavailable => stop.sleep(FIRST_RETRY)?,
                ErrorKind::Stopped => return Err(error),
                _ => {
                    reporter.warn(format!("the node's status will not show that: {error}"));
                    break;
                }
            }
        }
        Ok(())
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
