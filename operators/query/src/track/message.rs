//! The partial result of a tracked query, from a scan or from a site. It is MessagePack, with empty fields left out.

use bytes::Bytes;
use hourglass_model::{Endpoint, codec};
use serde::{Deserialize, Serialize};

use crate::engine::{Diagnostics, UNREADABLE, is_default};
use crate::program::MAX_TIME;

/// A group's keys, and the start of a slice, which is zero without a window.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(super) struct CellId(pub(super) Bytes, pub(super) i64);

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(super) enum Presence {
    /// The producer may have readings that no report covers.
    Missing,
    Present,
    Ended,
}

#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
pub(super) struct Message {
    /// A site numbers its messages, since each builds on the one before.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(super) serial: Option<u64>,
    /// The message builds on no earlier one, so the receiver must drop what it has from this site.
    #[serde(rename = "is_afresh", skip_serializing_if = "is_default")]
    pub(super) is_reset: bool,
    /// A measure, a cell, and a scan's updates or a site's report.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub(super) items: Vec<(usize, CellId, Bytes)>,
    /// These take effect after the items have been applied.
    #[serde(rename = "words", skip_serializing_if = "Vec::is_empty")]
    pub(super) presences: Vec<(Endpoint, Presence)>,
    #[serde(rename = "notes", skip_serializing_if = "is_default")]
    pub(super) diagnostics: Diagnostics,
}

impl Message {
    pub(super) fn read(bytes: &[u8]) -> Result<Message, String> {
        let is_valid =
            |message: &Message| message.items.iter().all(|(_, id, _)| (-MAX_TIME..=MAX_TIME).contains(&id.1));
        codec::decode(bytes).ok().filter(is_valid).ok_or_else(|| UNREADABLE.to_owned())
    }
}
