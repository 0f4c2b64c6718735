//! Spans of time whose rows must be marked, because they are estimated from a sample or computed from part of a window.

use serde::{Deserialize, Serialize};

use crate::program::Times;

/// Past this many spans, the oldest two are merged. That can mark too many rows, but never too few.
const MAX_SPANS: usize = 64;

#[derive(Default, Serialize, Deserialize)]
#[serde(transparent)]
pub(super) struct Spans(Vec<Times>);

impl Spans {
    pub(super) fn add(&mut self, span: Option<Times>) {
        self.0.extend(span);
        if self.0.len() > MAX_SPANS {
            let oldest = self.0.remove(0);
            self.0[0] = (oldest.0.min(self.0[0].0), oldest.1.max(self.0[0].1));
        }
    }

    pub(super) fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub(super) fn overlap(&self, (first, last): Times) -> bool {
        self.0.iter().any(|span| span.0 <= last && first <= span.1)
    }
}
