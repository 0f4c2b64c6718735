//! Telling circuits that a provider has lost data of which nothing is left, such as a whole producer.
//!
//! The gap in each surviving producer's log reaches the circuits that read it. But a producer that was announced after a
//! backup, while its provider was cut off, is known nowhere. So a provider lists its last rollback in the registry, where
//! every provider watches for them, and a circuit that could have read from it and does not is given a gap too. So
//! is one that is made later, and asks for the past.

use std::collections::BTreeSet;

use hourglass_circuit_manager::{Manager, Standing};
use hourglass_model::codec::Garbled;
use hourglass_model::entry::GapReason;
use hourglass_model::time::{Now, Time};
use hourglass_model::{CircuitId, Endpoint, ProviderName, ServiceName, Value};
use hourglass_registry::{AskId, Found, Listing, Query, Registry};
use hourglass_services::flow::Selection;
use hourglass_services::layer::{DAY, DORMANCY, Description, ManagerSetback, Offer, RecentRollback, ServiceLayer};
use hourglass_storage::{Rollback, Table};
use serde::{Deserialize, Serialize};

const TOPIC: &str = "$rollbacks";
/// The name of the listing, and of the producer in the gaps.
const SERVICE: &str = "$unknown";
/// The key of this provider's own record. The others are under their providers' names, and hold the last one seen.
const OWN: [u8; 0] = [];

pub(crate) struct Rollbacks {
    me: ProviderName,
    watch: AskId,
}

#[derive(Serialize, Deserialize)]
struct Record {
    provider: ProviderName,
    id: String,
    is_damage: bool,
    /// False for a core that was restored and has no producer. It is taken to have had none since the backup either,
    /// except by the circuits that are still waiting for their first.
    had_producers: bool,
    /// When it was found or heard of, in this provider's running time.
    at: Time,
    /// For this provider's own: when the first was found, if others came less than a day before it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    first_at: Option<Time>,
}

impl Rollbacks {
    pub(crate) fn load(
        me: ProviderName,
        layer: &mut ServiceLayer,
        registry: &mut Registry,
        now: Time,
    ) -> Result<Rollbacks, Garbled> {
        let own: Option<Record> = Table::Rollback.get(layer.peek_storage(), OWN)?;
        if let Some(own) = own.filter(|own| now.since(own.at) < DORMANCY) {
            layer.remember_rollback(own.as_recent());
            registry.announce(own.listing());
        }
        let selection = Selection { topic: TOPIC.parse().ok(), conditions: Vec::new() };
        Ok(Rollbacks { me, watch: registry.ask(Query { selection, ..Query::default() }, true) })
    }

    /// Reports a rollback of this provider. `id` is drawn at random.
    pub(crate) fn report(
        &self,
        rollback: Rollback,
        id: u64,
        is_core: bool,
        layer: &mut ServiceLayer,
        registry: &mut Registry,
        now: Time,
    ) {
        let is_damage = rollback == Rollback::Damaged;
        let has_producers = layer.report_rollback(reason(is_damage));
        let had_producers = has_producers || is_damage || !is_core;
        let earlier: Option<Record> = Table::Rollback.get(layer.peek_storage(), OWN).ok().flatten();
        let first_at = earlier.filter(|earlier| now.since(earlier.at) < DAY).map(|it| it.as_recent().first_at);
        let record =
            Record { provider: self.me.clone(), id: format!("{id:016x}"), is_damage, had_producers, at: now, first_at };
        Table::Rollback.put(layer.storage(), OWN, &record);
        layer.remember_rollback(record.as_recent());
        registry.announce(record.listing());
    }

    pub(crate) fn is_watch(&self, ask: AskId) -> bool {
        ask == self.watch
    }

    pub(crate) fn on_found(&self, found: &Found, layer: &mut ServiceLayer, manager: &mut Manager, now: Time) {
        let predicates = &found.listing.offer.description.predicates;
        let Some(Value::Text(id)) = predicates.get("id") else { return };
        if last_seen(layer, &found.provider).is_some_and(|seen| seen.id == *id) {
            return;
        }
        let is_set = |key| predicates.get(key) == Some(&Value::Bool(true));
        let (is_damage, had_producers) = (is_set("damaged"), is_set("had_producers"));
        let record = Record {
            provider: found.provider.clone(),
            id: id.clone(),
            is_damage,
            had_producers,
            at: now,
            first_at: None,
        };
        Table::Rollback.put(layer.storage(), found.provider.as_str(), &record);
        // Its own stages wait for their orders, and it may have forgotten that it has stages here.
        manager.on_reconnected(Some(&found.provider));
        layer.note_setback_of(&found.provider, ManagerSetback::WentBack);
        layer.ask_again_soon(|manager| *manager == found.provider);
        for circuit in manager.circuits().filter(|circuit| manager.standing(*circuit) == Some(Standing::Running)) {
            // One that reads there gets a gap from each of those producers.
            if !manager.reads_at(circuit, &found.provider) {
                record.tell(circuit, layer, manager);
            }
        }
    }

    /// Call when a circuit has been set up. A provider is taken to retain its items for a day.
    pub(crate) fn on_new_circuit(&self, circuit: CircuitId, layer: &mut ServiceLayer, manager: &Manager, now: Now) {
        let Some(begin) = manager.begin_of(circuit).filter(|begin| begin.reaches_back_to(now.wall)) else { return };
        let mut records: Vec<Record> = Table::Rollback.all(layer.peek_storage()).unwrap_or_default();
        // This provider's own is there twice.
        records.sort_by(|one, other| one.provider.cmp(&other.provider));
        records.dedup_by(|one, other| one.provider == other.provider);
        records.retain(|record| now.time.since(record.at) < DAY && begin.reaches_back_to(now.wall_at(record.at)));
        records.iter().for_each(|record| record.tell(circuit, layer, manager));
    }
}

impl Record {
    fn as_recent(&self) -> RecentRollback {
        RecentRollback { first_at: self.first_at.unwrap_or(self.at), at: self.at, reason: reason(self.is_damage) }
    }

    fn tell(&self, circuit: CircuitId, layer: &mut ServiceLayer, manager: &Manager) {
        if manager.may_have_missed(circuit, &self.provider, self.had_producers) {
            let producer = Endpoint { provider: self.provider.clone(), service: service_name() };
            layer.report_circuit_gap(circuit, Some(producer), reason(self.is_damage));
        }
    }

    fn listing(&self) -> Listing {
        let facts = [
            ("id", Value::Text(self.id.clone())),
            ("damaged", Value::Bool(self.is_damage)),
            ("had_producers", Value::Bool(self.had_producers)),
        ];
        let description = Description {
            topics: vec![TOPIC.parse().expect("it is a valid topic")],
            predicates: facts.into_iter().map(|(key, value)| (key.to_owned(), value)).collect(),
        };
        let offer = Offer { description, allow: Some(BTreeSet::new()), ..Offer::default() };
        Listing::new(service_name(), offer)
    }
}

fn service_name() -> ServiceName {
    SERVICE.parse().expect("it is a valid name")
}

fn last_seen(layer: &ServiceLayer, provider: &ProviderName) -> Option<Record> {
    Table::Rollback.get(layer.peek_storage(), provider.as_str()).ok()?
}

fn reason(is_damage: bool) -> GapReason {
    if is_damage { GapReason::Damaged } else { GapReason::Diverged }
}
