//! Problems found in a query's readings. They travel up with the partial results, in tracked queries too, and become
//! warnings.

use std::collections::BTreeMap;

use hourglass_expr::Field;
use hourglass_model::excerpt;
use serde::{Deserialize, Serialize};

use super::is_default;
use crate::program::RootInput;

/// Beyond this many field names, type mismatches are counted without a name.
const MAX_MISMATCH_NAMES: usize = 32;

#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub(crate) struct Diagnostics {
    /// A bit for each of the scan's first 64 fields that some item had. `None` until there has been an item.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(crate) seen: Option<u64>,
    /// How many items had a value of the wrong type, by field. The empty name stands for any other field.
    #[serde(rename = "misfits", skip_serializing_if = "BTreeMap::is_empty")]
    pub(crate) type_mismatches: BTreeMap<String, u64>,
    #[serde(skip_serializing_if = "is_default")]
    pub(crate) far_ahead: u64,
    /// The first and the last time of items that were only sampled.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(crate) sampled: Option<(i64, i64)>,
    /// The number of items that sampling dropped, and that no weighted aggregate accounts for.
    #[serde(skip_serializing_if = "is_default")]
    pub(crate) skipped: u64,
    /// The first and the last time of rows whose own windows were partial.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(crate) partial: Option<(i64, i64)>,
    /// The number of revisions of the input that the query could not apply.
    #[serde(skip_serializing_if = "is_default")]
    pub(crate) unapplied: u64,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(crate) failure: Option<String>,
}

impl Diagnostics {
    pub(crate) fn count_type_mismatches(&mut self, field: String, count: u64) {
        let has_room = self.type_mismatches.len() < MAX_MISMATCH_NAMES || self.type_mismatches.contains_key(&field);
        let total = self.type_mismatches.entry(if has_room { field } else { String::new() }).or_default();
        *total = total.saturating_add(count);
    }

    pub(crate) fn absorb(&mut self, other: Diagnostics) {
        self.seen = seen_by_either(self.seen, other.seen);
        for (field, count) in other.type_mismatches {
            self.count_type_mismatches(field, count);
        }
        self.far_ahead = self.far_ahead.saturating_add(other.far_ahead);
        if let Some(times) = other.sampled {
            widen(&mut self.sampled, times);
        }
        if let Some(times) = other.partial {
            widen(&mut self.partial, times);
        }
        self.unapplied = self.unapplied.saturating_add(other.unapplied);
        self.skipped = self.skipped.saturating_add(other.skipped);
        self.failure = self.failure.take().or(other.failure);
    }

    /// The warning texts. `type_mismatch` describes a mismatched value, and `far_ahead` says what happened to readings
    /// from the future.
    pub(crate) fn warnings(&self, input: &RootInput, type_mismatch: &str, far_ahead: &str) -> Vec<String> {
        let topic = excerpt(&input.topic);
        let readings = |count: u64| format!("{count} reading{} of `{topic}`", if count == 1 { "" } else { "s" });
        let mut warnings = Vec::new();
        for (field, bit) in input.fields.iter().zip(0..u64::BITS) {
            if matches!(field, Field::Payload(_) | Field::Predicate(_))
                && self.seen.is_some_and(|it| it >> bit & 1 == 0)
            {
                let field = excerpt(&field.to_string());
                warnings.push(format!(
                    "no reading of `{topic}` has had a field `{field}` so far, so it is NULL; check its spelling"
                ));
            }
        }
        for (field, count) in &self.type_mismatches {
            let place = if field.is_empty() { String::new() } else { format!(" in `{}`", excerpt(field)) };
            warnings.push(format!("{} had {type_mismatch}{place}, which counted as NULL", readings(*count)));
        }
        if self.far_ahead > 0 {
            let readings = readings(self.far_ahead);
            warnings.push(format!("{readings} had a time far ahead of the clock, and {far_ahead}"));
        }
        if self.unapplied > 0 {
            warnings.push(format!(
                "`{topic}` has revised its rows {} times, and this query goes by the first ones: WITHIN, a window of \
                 rows, and a UNION ALL of one table with itself cannot follow a revision",
                self.unapplied
            ));
        }
        warnings
    }
}

pub(crate) fn widen(known: &mut Option<(i64, i64)>, (first, last): (i64, i64)) {
    *known = Some(known.map_or((first, last), |known| (known.0.min(first), known.1.max(last))));
}

/// The union of two sets of seen fields.
pub(crate) fn seen_by_either(one: Option<u64>, other: Option<u64>) -> Option<u64> {
    one.into_iter().chain(other).reduce(|one, other| one | other)
}

/// Whether `seen` has any field that is not in `reported`.
pub(crate) fn has_seen_more(seen: Option<u64>, reported: Option<u64>) -> bool {
    seen_by_either(seen, reported) != reported
}
