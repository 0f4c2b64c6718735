//! A compiled query, as a circuit's manager sees it: what to run where, with the programs as bytes.

use std::time::Duration;

use bytes::Bytes;
use hourglass_hcdl::Selector;
use hourglass_model::TopicFilter;
use hourglass_model::operator::ScanSpec;
use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Plan {
    /// One for each of the root's inputs.
    pub scans: Vec<Scan>,
    /// The root's program for when a consumer reads its rows. `root_for_stage` is for when an operator or a store does.
    pub root_for_consumer: Bytes,
    pub root_for_stage: Bytes,
    /// What the root does, in words.
    pub work: String,
    /// A copy of the root beside each producer would give the same rows, and would send less than the scans do.
    pub is_by_producer: bool,
    /// The root keeps rows and not partial aggregates, so it should run close to its producers.
    pub keeps_rows: bool,
    /// For a tracked query, the columns that identify its groups. Each scan's `merge` is then a site, which must also
    /// run beside the scan.
    pub tracked_keys: Option<Vec<String>>,
    /// The result's columns that come from a GROUP BY.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub group_columns: Vec<String>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Scan {
    /// The scan's topic, and those of the query's conditions that select producers.
    pub selector: Selector,
    #[serde(rename = "digest")]
    pub spec: ScanSpec,
    /// The program that merges the scan's partial results, if they can be merged.
    pub merge: Option<Bytes>,
    /// How far before and after the circuit's range the scan must read, so that rows near the ends have all their
    /// input.
    pub margins: (Duration, Duration),
    /// What the scan does, in words.
    pub work: String,
}

impl Plan {
    pub fn topics(&self) -> impl Iterator<Item = &TopicFilter> {
        self.scans.iter().filter_map(|scan| scan.selector.topic.as_ref())
    }
}
