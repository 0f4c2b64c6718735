//! A node that is reached over its HTTP API.

use std::ops::Range;
use std::sync::Arc;

use hourglass_client::{Circuit, Client, Error, Lines, Listing};
use hourglass_model::{Diagnostic, Diagnostics, Position, ProviderName, Timestamp};
use serde_json::json;

use crate::api::via_json;
use crate::{
    Announcement, ApiError, Batch, Cursor, Discard, ErrorKind, Limits, NodeApi, PAGE_BYTES, Page, Pages, ServiceStatus,
    Stop, timed,
};

const NUMBERED_KEY: (&str, &str) = ("numbered", "true");

pub struct RemoteNode(pub Client);

impl NodeApi for RemoteNode {
    fn interruptible(&self, stop: &Stop) -> Arc<dyn NodeApi> {
        let (client, stopper) = self.0.stoppable();
        stop.interrupt(stopper);
        Arc::new(RemoteNode(client))
    }

    fn limits(&self) -> Option<Limits> {
        let status = self.0.status().ok()?;
        let limits = status.limits?;
        Some(Limits {
            max_item_bytes: limits.item_bytes,
            max_depth: limits.depth,
            buffer_bytes: status.buffer.limit_bytes,
        })
    }

    fn announce(&self, name: &str, announcement: &Announcement) -> Result<Listing, ApiError> {
        let mut body = hourglass_client::Announcement::default();
        for topic in &announcement.topics {
            body = body.topic(topic.as_str());
        }
        for (key, value) in &announcement.predicates {
            body = body.predicate(key, json!(value));
        }
        for (key, value) in &announcement.qos {
            body = body.qos(key, json!(value));
        }
        for (field, unit) in &announcement.units {
            body = body.unit(field, unit);
        }
        if let Some(field) = &announcement.time_field {
            body = body.time_field(field);
        }
        if let Some(providers) = &announcement.allow {
            body = body.allow(providers.iter().map(ProviderName::as_str));
        }
        Ok(self.0.announce(name, &body)?.listing)
    }

    fn service(&self, name: &str) -> Result<ServiceStatus, ApiError> {
        let json = self.0.get_raw(&["services", name], &[])?;
        serde_json::from_str(&json).map_err(|error| Error::Unexpected(error.to_string()).into())
    }

    fn end_service(&self, name: &str) -> Result<(), ApiError> {
        Ok(self.0.end_service(name)?)
    }

    fn append(&self, name: &str, batch: &Batch, items: Range<usize>, key: &str) -> Result<(), ApiError> {
        let parameters = batch.query();
        let mut query = Vec::from_iter(parameters.iter().map(|(key, value)| (*key, value.as_str())));
        query.push(NUMBERED_KEY);
        self.0.post_items_with(name, batch.media_type(), &query, &batch.body(items), Some(key))?;
        Ok(())
    }

    fn append_timed(&self, name: &str, lines: &str, key: &str, uptime: f64, wall: Timestamp) -> Result<(), ApiError> {
        let media_type = timed::content_type(uptime, wall);
        self.0.post_items_with(name, &media_type, &[NUMBERED_KEY], lines.as_bytes(), Some(key))?;
        Ok(())
    }

    fn report_discard(&self, discard: Discard) -> Result<(), ApiError> {
        let mut body = hourglass_client::Discard::new(&discard.source, &discard.reason, discard.count);
        if let Some(detail) = &discard.detail {
            body = body.detail(detail);
        }
        if let Some(key) = &discard.key {
            body = body.key(key);
        }
        Ok(self.0.report_discard(&body)?)
    }

    fn circuit(&self, id: &str) -> Result<Circuit, ApiError> {
        Ok(self.0.circuit(id)?)
    }

    fn read(&self, id: &str, after: &Cursor, follow: bool) -> Result<Pages, ApiError> {
        let after = via_json(after);
        let lines = if follow { self.0.items(id, &after) } else { self.0.items_so_far(id, &after) }?;
        Ok(Box::new(RemotePages { lines, error: None }))
    }

    fn ack(&self, id: &str, through: &Cursor) -> Result<(), ApiError> {
        self.0.ack(id, &via_json(through))?;
        Ok(())
    }

    fn delete_circuit(&self, id: &str) -> Result<(), ApiError> {
        Ok(self.0.delete_circuit(id)?)
    }
}

/// Ends a page when it is full, or when the next line has not arrived yet.
struct RemotePages {
    lines: Lines,
    /// An error that is held back until the lines before it have been returned.
    error: Option<Error>,
}

impl Iterator for RemotePages {
    type Item = Result<Page, ApiError>;

    fn next(&mut self) -> Option<Self::Item> {
        let mut lines = Vec::new();
        let mut bytes = 0;
        while lines.is_empty() || (self.lines.has_buffered() && bytes < PAGE_BYTES) {
            match self.lines.next() {
                Some(Ok(line)) => {
                    bytes += line.raw().len();
                    lines.push(line);
                }
                Some(Err(error)) => self.error = Some(error),
                None => break,
            }
        }
        if lines.is_empty() {
            return self.error.take().map(|error| Err(error.into()));
        }
        Some(Ok(Page { lines, through: via_json(self.lines.reached()) }))
    }
}

impl From<Error> for ApiError {
    fn from(error: Error) -> ApiError {
        let kind = match (&error, error.status()) {
            _ if error.is_transient() => ErrorKind::Unavailable,
            (Error::Stopped, _) => ErrorKind::Stopped,
            (Error::Invalid(_), _) | (_, Some(415)) => ErrorKind::Unusable,
            (_, Some(400)) => ErrorKind::Invalid,
            (_, Some(404)) => ErrorKind::NotFound,
            (_, Some(408 | 429 | 500)) => ErrorKind::Internal,
            (_, Some(409)) => ErrorKind::Conflict,
            (_, Some(410)) => ErrorKind::Gone,
            (_, Some(413)) => ErrorKind::TooLarge,
            (_, Some(422)) => ErrorKind::KeyReused,
            (_, Some(507)) => ErrorKind::Full,
            _ => ErrorKind::Other,
        };
        ApiError { diagnostics: diagnostics_in(&error), ..ApiError::new(kind, &error) }
    }
}

fn diagnostics_in(error: &Error) -> Option<Diagnostics> {
    let Error::Problem(problem) = error else { return None };
    let convert = |diagnostic: &hourglass_client::Fault| {
        let position = Position { line: diagnostic.line.try_into().ok()?, column: diagnostic.column.try_into().ok()? };
        Some(Diagnostic { position, message: diagnostic.message.clone() })
    };
    let diagnostics = problem.faults.iter().map(convert).collect::<Option<Vec<_>>>()?;
    (!diagnostics.is_empty()).then_some(Diagnostics(diagnostics))
}
