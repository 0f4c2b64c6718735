//! Partial aggregates by key. The argument of a DISTINCT aggregate is part of the key, so every state has a fixed size.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::collections::btree_map::Entry;

use hourglass_expr::{Scalar, Scope, Term};
use serde::{Deserialize, Serialize};

use super::fold::{blank, merge_all};
use super::interpret::Frame;
use super::rows::{Key, memory_of};
use crate::program::{Fold, Row};

/// Each state is in a `RefCell` so that it can be updated through a key that only borrows its text, which `get_mut`
/// would not allow.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(transparent)]
pub(crate) struct Cells(BTreeMap<Key<'static>, RefCell<Row>>);

impl Cells {
    /// Aggregates the current row `weight` times. Returns the bytes of memory that this added.
    #[inline]
    pub(super) fn add<'a>(
        &mut self,
        frame: &'a Frame<'a>,
        keys: &'a [Term],
        folds: &'a [(Fold, Term)],
        weight: u64,
    ) -> u64 {
        let key = Key(keys.iter().map(|term| frame.value(term)).collect());
        let fold_into = |mut state: &mut [Scalar<'static>]| {
            for (fold, argument) in folds {
                let Some((own, rest)) = std::mem::take(&mut state).split_at_mut_checked(fold.width()) else { return };
                state = rest;
                if !fold.add(own, frame.value(argument), weight) {
                    frame.note_type_mismatch(argument);
                }
            }
        };
        let known: &BTreeMap<Key<'a>, _> = &self.0;
        if let Some(state) = known.get(&key) {
            fold_into(&mut state.borrow_mut());
            return 0;
        }
        let mut state = blank(folds.iter().map(|(fold, _)| *fold));
        fold_into(&mut state);
        let bytes = memory_of(&key.0) + memory_of(&state);
        self.0.insert(Key(key.0.iter().map(Scalar::owned).collect()), state.into());
        bytes
    }

    /// Returns the bytes of memory that this added.
    pub(crate) fn merge(&mut self, folds: &[Fold], other: Cells) -> u64 {
        other.into_pairs().map(|(key, state)| self.merge_one(folds, key, state)).sum()
    }

    /// Returns the bytes of memory that this added.
    #[inline]
    pub(crate) fn merge_one(&mut self, folds: &[Fold], key: Key<'static>, state: Row) -> u64 {
        match self.0.entry(key) {
            Entry::Occupied(mut own) => {
                merge_all(folds, own.get_mut().get_mut(), &state);
                0
            }
            Entry::Vacant(place) => {
                let bytes = memory_of(&place.key().0) + memory_of(&state);
                place.insert(state.into());
                bytes
            }
        }
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub(crate) fn for_each(&self, mut visit: impl FnMut(&Row, &Row)) {
        for (key, state) in &self.0 {
            visit(&key.0, &state.borrow());
        }
    }

    /// The keys and states, in the order of the keys.
    pub(crate) fn into_pairs(self) -> impl Iterator<Item = (Key<'static>, Row)> {
        self.0.into_iter().map(|(key, state)| (key, state.into_inner()))
    }
}
