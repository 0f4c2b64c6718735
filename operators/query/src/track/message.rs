//! The digest of a tracked query, from a scan or from a site. It is MessagePack, with whatever is empty left out.

use bytes::Bytes;
use hourglass_model::{Endpoint, codec};
use serde::{Deserialize, Serialize};

use crate::engine::{Notes, UNREADABLE, is_default};
use crate::program::FAR;

/// A group's keys, and the start of a slice, which is zero without a window.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(super) struct CellId(pub(super) Bytes, pub(super) i64);

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(super) enum Presence {
    /// It may have readings that no report covers.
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
    /// It builds on none: the site's receiver is to forget what it has.
    #[serde(skip_serializing_if = "is_default")]
    pub(super) is_afresh: bool,
    /// A measure, a cell, and a scan's updates or a site's report.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub(super) items: Vec<(usize, CellId, Bytes)>,
    /// They hold once the items are taken.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub(super) words: Vec<(Endpoint, Presence)>,
    #[serde(skip_serializing_if = "is_default")]
    pub(super) notes: Notes,
}

impl Message {
    pub(super) fn read(bytes: &[u8]) -> Result<Message, String> {
        let is_sane = |message: &Message| message.items.iter().all(|(_, id, _)| (-FAR..=FAR).contains(&id.1));
        codec::decode(bytes).ok().filter(is_sane).ok_or_else(|| UNREADABLE.to_owned())
    }
}
