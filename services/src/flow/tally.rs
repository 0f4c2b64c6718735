//! A count of the items that a flow's filters could not judge.

use std::collections::BTreeMap;

use hourglass_expr::Verdict;
use hourglass_model::excerpt;
use serde::{Deserialize, Serialize};

/// The counts are by field. They name no more fields than the filters do.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct Tally {
    unreadable: BTreeMap<String, u64>,
    lacking: BTreeMap<String, u64>,
    /// Some item had all that a filter needed, so a field that others lack is not misspelled.
    has_judged: bool,
}

impl Tally {
    #[inline]
    pub(crate) fn count(&mut self, verdict: Verdict<'_>) {
        match verdict {
            Verdict::Match | Verdict::NoMatch => self.has_judged = true,
            Verdict::Unreadable(field) => add_to(&mut self.unreadable, field, 1),
            Verdict::Lacks(field) => add_to(&mut self.lacking, field, 1),
        }
    }

    pub(crate) fn add(&mut self, other: &Tally) {
        other.unreadable.iter().for_each(|(field, count)| add_to(&mut self.unreadable, field, *count));
        other.lacking.iter().for_each(|(field, count)| add_to(&mut self.lacking, field, *count));
        self.has_judged |= other.has_judged;
    }

    /// Only what there is to warn of.
    pub(crate) fn report(&self) -> Tally {
        let lacking = if self.has_judged { BTreeMap::new() } else { self.lacking.clone() };
        Tally { unreadable: self.unreadable.clone(), lacking, has_judged: false }
    }

    pub(crate) fn warnings(&self) -> Vec<String> {
        let left_out = |count: u64| {
            format!("a filter left out {count} reading{} that it could not judge", if count == 1 { "" } else { "s" })
        };
        let unreadable = self.unreadable.iter().map(|(field, count)| match field.as_str() {
            "" => format!("{}: an XPath reads only XML", left_out(*count)),
            _ => format!("{}: `{}` had the wrong type, or the payload was not JSON", left_out(*count), excerpt(field)),
        });
        let lacking = self.lacking.iter().map(|(field, count)| {
            format!(
                "{}: their producer has had no field `{}` so far; check its spelling",
                left_out(*count),
                excerpt(field)
            )
        });
        unreadable.chain(lacking).collect()
    }
}

fn add_to(counts: &mut BTreeMap<String, u64>, field: &str, count: u64) {
    match counts.get_mut(field) {
        Some(known) => *known = known.saturating_add(count),
        None => _ = counts.insert(field.to_owned(), count),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_missing_field_is_reported_only_until_some_item_has_it() {
        let mut tally = Tally::default();
        [Verdict::Lacks("alarm"), Verdict::Lacks("alarm"), Verdict::Unreadable("spo2")]
            .into_iter()
            .for_each(|it| tally.count(it));
        let warnings = tally.report().warnings();
        assert!(warnings[0].contains("1 reading that") && warnings[1].contains("2 readings"), "{warnings:?}");
        tally.count(Verdict::NoMatch);
        assert_eq!(tally.report().warnings(), warnings[..1]);
    }
}
