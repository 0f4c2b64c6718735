//! The durable description of one service. It changes seldom, so it is stored apart from the service's progress.

use std::collections::BTreeSet;
use std::ops::Range;
use std::time::Duration;

use bytes::Bytes;
use hourglass_model::lease::Lease;
use hourglass_model::time::Time;
use hourglass_model::{Endpoint, ProviderName, ServiceName};
use hourglass_storage::{LogId, Stamp};
use serde::{Deserialize, Serialize};

use super::{Description, Offer, OwnerTag};
use crate::assignment::ModuleSpec;
use crate::flow::Selection;

/// Past this many former descriptions the oldest two are merged, which can only give a circuit an item too many.
const MAX_ERAS: usize = 64;

#[derive(Clone, Debug, PartialEq)]
pub(crate) enum ServiceKind {
    /// An application's producer or operator, or a store. The registry lists it.
    Listed,
    /// A store that is kept only for the circuits that it still owes items. No new circuit finds it.
    Withdrawn,
    /// A stage that only holds items in transit.
    Buffer,
    /// A stage whose log is filled by a query engine with this program.
    Query(Bytes),
    /// A stage whose log is filled by a Wasm module.
    Module(ModuleSpec),
    /// Its log is a stage's saved state, which stays whoever has read it.
    Snapshot,
}

impl ServiceKind {
    /// Whether only the circuits that it is a stage of may read it.
    pub(crate) fn is_private(&self) -> bool {
        !matches!(self, ServiceKind::Listed | ServiceKind::Withdrawn)
    }

    /// The HCDL element that a stage of this kind is for.
    pub(crate) fn element(&self) -> &'static str {
        match self {
            ServiceKind::Module(_) => "wasm",
            ServiceKind::Query(_) => "query",
            ServiceKind::Buffer | ServiceKind::Snapshot => "buffer",
            ServiceKind::Listed | ServiceKind::Withdrawn => "store",
        }
    }
}

#[derive(Clone, Serialize, Deserialize)]
#[serde(from = "StoredRecord", into = "StoredRecord")]
pub(super) struct ServiceRecord {
    pub(super) name: ServiceName,
    pub(super) kind: ServiceKind,
    pub(super) offer: Offer,
    pub(super) time_field: Option<String>,
    pub(super) lease: Lease,
    pub(super) ended: Option<Time>,
    /// It has expired, and is kept only for members that may not have seen its listing.
    pub(super) is_overdue: bool,
    pub(super) born: Stamp,
    pub(super) log: LogId,
    /// The input log of an operator or a Wasm module.
    pub(super) input: Option<LogId>,
    /// Its former descriptions, oldest first. An item belongs to the topics that it was accepted under.
    pub(super) eras: Vec<Era>,
    pub(super) former_allow: Option<FormerAllow>,
    pub(super) retain: Option<Duration>,
    pub(super) tag: Option<OwnerTag>,
    /// For a stage that has moved here: the endpoint that its items still name, and by how many microseconds its
    /// running time is ahead of this provider's.
    pub(super) moved: Option<(Endpoint, i64)>,
}

/// An `allow` that a later announcement left out. It still covers the items that were accepted under it.
#[derive(Clone, Serialize, Deserialize)]
pub(super) struct FormerAllow {
    pub(super) until: u64,
    pub(super) allowed: BTreeSet<ProviderName>,
}

/// A description that held for the positions before `until`.
#[derive(Clone, Serialize, Deserialize)]
pub(super) struct Era {
    until: u64,
    pub(super) description: Description,
    /// It stands for several descriptions, so its predicates are ignored.
    #[serde(rename = "blurred")]
    is_merged: bool,
}

/// How a service was described at some position of its log.
pub(crate) struct EraView<'a> {
    pub(crate) description: &'a Description,
    pub(crate) until: u64,
    is_merged: bool,
}

impl EraView<'_> {
    pub(crate) fn fits(&self, selection: &Selection) -> bool {
        if self.is_merged { self.description.has_topic_of(selection) } else { self.description.fits(selection) }
    }
}

impl ServiceRecord {
    pub(super) fn era_at(&self, position: u64) -> EraView<'_> {
        match self.eras.iter().find(|era| position < era.until) {
            Some(era) => EraView { description: &era.description, until: era.until, is_merged: era.is_merged },
            None => EraView { description: &self.offer.description, until: u64::MAX, is_merged: false },
        }
    }

    /// Takes a new offer, and keeps what the old one said of the items at the positions `held`. Returns whether it differs.
    pub(super) fn replace_offer(&mut self, offer: Offer, held: Range<u64>) -> bool {
        // A new `allow` list covers all the items that are held, but leaving the list out opens only later ones.
        match (&self.offer.allow, &offer.allow) {
            (_, Some(_)) => self.former_allow = None,
            (Some(allowed), None) if !held.is_empty() => {
                self.former_allow = Some(FormerAllow { until: held.end, allowed: allowed.clone() })
            }
            (_, None) => {}
        }
        if offer.description != self.offer.description {
            self.close_era(held);
        }
        let has_changed = offer != self.offer;
        self.offer = offer;
        has_changed
    }

    fn close_era(&mut self, held: Range<u64>) {
        if self.eras.last().map_or(held.start, |era| era.until) >= held.end {
            return;
        }
        self.eras.push(Era { until: held.end, description: self.offer.description.clone(), is_merged: false });
        if self.eras.len() > MAX_ERAS {
            let oldest = self.eras.remove(0);
            let merged = &mut self.eras[0];
            merged.is_merged = true;
            merged.description.topics.extend(oldest.description.topics);
            merged.description.topics.sort();
            merged.description.topics.dedup();
        }
    }

    /// Forgets the descriptions and the `allow` of items that are gone. Returns whether there were any.
    pub(super) fn forget_before(&mut self, base: u64) -> bool {
        let era_count = self.eras.len();
        self.eras.retain(|era| era.until > base);
        self.former_allow.take_if(|former| former.until <= base).is_some() || self.eras.len() < era_count
    }
}

/// The record as format 1 lays it out, with the kind spread over five fields.
#[derive(Serialize, Deserialize)]
struct StoredRecord {
    name: ServiceName,
    offer: Offer,
    time_field: Option<String>,
    lease: Lease,
    ended: Option<Time>,
    is_overdue: bool,
    born: Stamp,
    log: LogId,
    input: Option<LogId>,
    eras: Vec<Era>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    former_allow: Option<FormerAllow>,
    #[serde(rename = "waypoint")]
    is_private: bool,
    retain: Option<Duration>,
    #[serde(rename = "claim", default, skip_serializing_if = "Option::is_none")]
    tag: Option<OwnerTag>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    program: Option<Bytes>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    module: Option<ModuleSpec>,
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    is_withdrawn: bool,
    #[serde(rename = "is_image", default, skip_serializing_if = "std::ops::Not::not")]
    is_snapshot: bool,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    moved: Option<(Endpoint, i64)>,
}

impl From<StoredRecord> for ServiceRecord {
    fn from(stored: StoredRecord) -> ServiceRecord {
        let kind = match (stored.program, stored.module) {
            (Some(program), _) => ServiceKind::Query(program),
            (_, Some(module)) => ServiceKind::Module(module),
            _ if stored.is_snapshot => ServiceKind::Snapshot,
            _ if stored.is_private => ServiceKind::Buffer,
            _ if stored.is_withdrawn => ServiceKind::Withdrawn,
            _ => ServiceKind::Listed,
        };
        ServiceRecord {
            name: stored.name,
            kind,
            offer: stored.offer,
            time_field: stored.time_field,
            lease: stored.lease,
            ended: stored.ended,
            is_overdue: stored.is_overdue,
            born: stored.born,
            log: stored.log,
            input: stored.input,
            eras: stored.eras,
            former_allow: stored.former_allow,
            retain: stored.retain,
            tag: stored.tag,
            moved: stored.moved,
        }
    }
}

impl From<ServiceRecord> for StoredRecord {
    fn from(record: ServiceRecord) -> StoredRecord {
        StoredRecord {
            name: record.name,
            offer: record.offer,
            time_field: record.time_field,
            lease: record.lease,
            ended: record.ended,
            is_overdue: record.is_overdue,
            born: record.born,
            log: record.log,
            input: record.input,
            eras: record.eras,
            former_allow: record.former_allow,
            is_private: record.kind.is_private(),
            retain: record.retain,
            tag: record.tag,
            program: if let ServiceKind::Query(program) = &record.kind { Some(program.clone()) } else { None },
            module: if let ServiceKind::Module(module) = &record.kind { Some(module.clone()) } else { None },
            is_withdrawn: record.kind == ServiceKind::Withdrawn,
            is_snapshot: record.kind == ServiceKind::Snapshot,
            moved: record.moved,
        }
    }
}
