//! Comparing what a producer was told with what the consumer got.
//!
//! It goes by the payloads alone, each of which differs from its producer's others, and trusts no number from a node.

use std::collections::{BTreeMap, BTreeSet};
use std::iter::Sum;

use serde::Serialize;

/// One producer's payloads, each list in the order in which it happened.
#[derive(Default)]
pub(super) struct Account {
    pub(super) accepted: Vec<String>,
    pub(super) delivered: Vec<String>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize)]
pub(super) struct Ledger {
    pub(super) accepted: usize,
    pub(super) delivered: usize,
    /// Accepted, and never delivered intact.
    pub(super) lost: usize,
    pub(super) duplicated: usize,
    /// First delivered after one that was accepted later.
    pub(super) reordered: usize,
    /// Delivered, and like none that was accepted.
    pub(super) altered: usize,
}

impl Account {
    pub(super) fn ledger(&self) -> Ledger {
        let places: BTreeMap<&String, usize> = self.accepted.iter().zip(0..).collect();
        let mut ledger = Ledger { accepted: self.accepted.len(), delivered: self.delivered.len(), ..Ledger::default() };
        let mut seen = BTreeSet::new();
        for payload in &self.delivered {
            match places.get(payload) {
                None => ledger.altered += 1,
                Some(place) if !seen.insert(place) => ledger.duplicated += 1,
                Some(place) if seen.last() != Some(&place) => ledger.reordered += 1,
                Some(_) => {}
            }
        }
        Ledger { lost: ledger.accepted - seen.len(), ..ledger }
    }
}

impl Ledger {
    pub(super) fn balances(&self) -> bool {
        [self.lost, self.duplicated, self.reordered, self.altered] == [0; 4]
    }
}

impl Sum for Ledger {
    fn sum<I: Iterator<Item = Ledger>>(ledgers: I) -> Ledger {
        ledgers.fold(Ledger::default(), |sum, next| Ledger {
            accepted: sum.accepted + next.accepted,
            delivered: sum.delivered + next.delivered,
            lost: sum.lost + next.lost,
            duplicated: sum.duplicated + next.duplicated,
            reordered: sum.reordered + next.reordered,
            altered: sum.altered + next.altered,
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const WHOLE: Ledger = Ledger { accepted: 4, delivered: 4, lost: 0, duplicated: 0, reordered: 0, altered: 0 };

    /// Each letter is a payload, and `abcd` were accepted.
    fn ledger(delivered: &str) -> Ledger {
        let payloads = |letters: &str| letters.chars().map(String::from).collect();
        Account { accepted: payloads("abcd"), delivered: payloads(delivered) }.ledger()
    }

    #[test]
    fn everything_once_and_in_order_balances() {
        assert_eq!(ledger("abcd"), WHOLE);
        assert!(WHOLE.balances());
    }

    #[test]
    fn each_kind_of_fault_is_counted_and_unbalances_the_total() {
        for (delivered, expected) in [
            ("abd", Ledger { delivered: 3, lost: 1, ..WHOLE }),
            ("ab", Ledger { delivered: 2, lost: 2, ..WHOLE }),
            ("abcbcd", Ledger { delivered: 6, duplicated: 2, ..WHOLE }),
            ("acbd", Ledger { reordered: 1, ..WHOLE }),
            ("abCd", Ledger { lost: 1, altered: 1, ..WHOLE }),
            ("abcde", Ledger { delivered: 5, altered: 1, ..WHOLE }),
            ("abbd", Ledger { lost: 1, duplicated: 1, ..WHOLE }),
        ] {
            assert_eq!(ledger(delivered), expected, "{delivered}");
            assert!(![expected, WHOLE].into_iter().sum::<Ledger>().balances(), "{delivered}");
        }
    }
}
