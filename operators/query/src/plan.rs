//! A compiled query, as a circuit's manager sees it: what to run where, with the programs as bytes.

use std::time::Duration;

use bytes::Bytes;
use hourglass_hcdl::Selector;
use hourglass_model::TopicFilter;
use hourglass_model::operator::DigestSpec;
use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Plan {
    /// One for each of the root's inputs.
    pub scans: Vec<Scan>,
    /// The root's program, as it is where a consumer gets its rows, and where anything else does.
    pub root_for_consumer: Bytes,
    pub root_for_stage: Bytes,
    /// What the root does, in words.
    pub work: String,
    /// A copy of the root beside each producer would give the same rows, from less than the scans send.
    pub is_by_producer: bool,
    /// The root keeps rows and not summaries, so the nearer to its producers the better.
    pub keeps_rows: bool,
    /// Only if it is tracked: the columns that tell its groups apart. Each scan's `merge` is then a site, which must
    /// also run beside the scan.
    pub tracked_keys: Option<Vec<String>>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Scan {
    /// Its topic, and what of the query's conditions already tells producers apart.
    pub selector: Selector,
    pub digest: DigestSpec,
    /// The program that merges its digests, if they can be.
    pub merge: Option<Bytes>,
    /// How far before and after the circuit's range it must read, or a row near an end would miss what it rests on.
    pub margins: (Duration, Duration),
    /// What it does, in words.
    pub work: String,
}

impl Plan {
    pub fn topics(&self) -> impl Iterator<Item = &TopicFilter> {
        self.scans.iter().filter_map(|scan| scan.selector.topic.as_ref())
    }
}
