//! Where the named circuits of a lost manager had got to, so that a circuit that is made again goes on from there.

use hourglass_model::CircuitId;
use hourglass_model::time::Time;
use serde::{Deserialize, Serialize};

use crate::flow::Owner;

/// Past this many, the oldest is forgotten, and its successor begins where it asks to.
const MAX_CIRCUITS: usize = 256;

/// Of one service, the oldest first.
#[derive(Default, Serialize, Deserialize)]
pub(super) struct Predecessors(Vec<Predecessor>);

#[derive(Serialize, Deserialize)]
struct Predecessor {
    owner: Owner,
    /// The first position that was not delivered.
    from: u64,
    until: Time,
    /// The circuit that took its place, or itself if its manager was invited back. It may have several flows here.
    successor: Option<CircuitId>,
}

impl Predecessors {
    pub(super) fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub(super) fn add(&mut self, owner: &Owner, from: u64, until: Time, now: Time) {
        self.0.retain(|known| now < known.until && (known.owner != *owner || known.successor.is_none()));
        match self.0.iter_mut().find(|known| known.owner == *owner) {
            Some(known) => (known.from, known.until) = (known.from.min(from), until),
            None => {
                self.0.drain(..self.0.len().saturating_sub(MAX_CIRCUITS - 1));
                self.0.push(Predecessor { owner: owner.clone(), from, until, successor: None });
            }
        }
    }

    /// Where `circuit` goes on from, if it is the first to be made again under that manager and name.
    pub(super) fn hand_to(&mut self, circuit: CircuitId, owner: &Owner, now: Time) -> Option<u64> {
        let known = self.0.iter_mut().find(|known| known.owner == *owner && now < known.until)?;
        (*known.successor.get_or_insert(circuit) == circuit).then_some(known.from)
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;

    #[test]
    fn only_the_first_circuit_of_that_name_goes_on_and_only_in_time() {
        let owner = |name: &str| Owner { manager: "clinic".parse().unwrap(), name: Some(name.into()) };
        let (now, until) = (Time::ZERO, Time::ZERO + Duration::from_secs(60));
        let [first, second] = [1, 2].map(|byte| CircuitId::from_bytes([byte; 16]));
        let mut known = Predecessors::default();
        [7, 9].into_iter().for_each(|from| known.add(&owner("pager"), from, until, now));
        assert_eq!(known.hand_to(first, &owner("other"), now), None);
        assert_eq!([first, second, first].map(|it| known.hand_to(it, &owner("pager"), now)), [Some(7), None, Some(7)]);
        assert_eq!(known.hand_to(first, &owner("pager"), until), None);
    }
}
