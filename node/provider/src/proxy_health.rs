//! What the node's own producers and circuits have reported: current errors, and readings that they discarded.

use std::collections::BTreeMap;

use hourglass_model::Timestamp;
use hourglass_model::codec::Corrupt;
use hourglass_services::layer::{REJECTED_TOPIC, ServiceLayer};
use hourglass_storage::Storage;

use crate::api::Discard;
use crate::discards::Discards;

pub(crate) struct ProxyHealth {
    /// By the title of the producer or circuit. They are not saved, so a failure of the journal clears them.
    errors: BTreeMap<String, String>,
    discards: Discards,
}

impl ProxyHealth {
    pub(crate) fn load(storage: &Storage) -> Result<ProxyHealth, Corrupt> {
        Ok(ProxyHealth { errors: BTreeMap::new(), discards: Discards::load(storage)? })
    }

    pub(crate) fn set_error(&mut self, subject: String, error: Option<String>) {
        match error {
            Some(error) => self.errors.insert(subject, error),
            None => self.errors.remove(&subject),
        };
    }

    pub(crate) fn record_discard(&mut self, discard: &Discard, now: Timestamp, storage: &mut Storage) {
        self.discards.record(discard, now, storage);
    }

    /// Cuts `$rejected` down to its limit, and counts the dropped items as discarded.
    pub(crate) fn trim_rejected(&mut self, layer: &mut ServiceLayer, now: Timestamp) {
        let dropped = layer.trim_rejected();
        if dropped > 0 {
            let discard = Discard::new(REJECTED_TOPIC, "it is full, so the oldest were dropped", Some(dropped));
            self.discards.record(&discard, now, layer.storage());
        }
    }

    pub(crate) fn discards(&self) -> &Discards {
        &self.discards
    }

    pub(crate) fn warnings(&self, now: Timestamp) -> impl Iterator<Item = String> {
        self.errors.iter().map(|(subject, error)| format!("{subject}: {error}")).chain(self.discards.warnings(now))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::{WALL, storage};

    #[test]
    fn an_error_lasts_until_it_is_cleared_and_only_discards_survive_a_restart() {
        let mut storage = storage();
        let mut health = ProxyHealth::load(&storage).unwrap();
        health.set_error("a".into(), Some("no such file".into()));
        health.set_error("b".into(), Some("no such port".into()));
        health.set_error("a".into(), None);
        assert_eq!(Vec::from_iter(health.warnings(WALL)), ["b: no such port"]);

        health.record_discard(&Discard::new("a", "bad line", Some(3)), WALL, &mut storage);
        let reloaded = ProxyHealth::load(&storage).unwrap();
        assert_eq!(reloaded.discards().total(), 3);
        assert_eq!(reloaded.warnings(WALL).count(), 1);
    }
}
