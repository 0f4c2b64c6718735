//! Tells circuits that a provider has lost data of which no trace is left, such as a whole producer.
//!
//! After a rollback, each surviving producer's log gets a gap, which reaches the circuits that read it. But a producer
//! that was announced after the backup, while its provider was cut off, is known nowhere. So a provider lists its last
//! rollback in the registry, and every provider watches those listings. A circuit that could have read from that
//! provider, and does not, gets a gap too. So does a circuit that is created later and asks for past items.

use std::collections::BTreeSet;

use hourglass_circuit_manager::{CircuitState, Manager};
use hourglass_model::codec::Corrupt;
use hourglass_model::entry::GapReason;
use hourglass_model::time::{Now, Time};
use hourglass_model::{CircuitId, Endpoint, ProviderName, ServiceName, Value};
use hourglass_registry::{AskId, Found, Listing, Query, Registry};
use hourglass_services::flow::Selection;
use hourglass_services::layer::{DAY, DORMANCY, Description, ManagerSetback, Offer, RecentRollback, ServiceLayer};
use hourglass_storage::{Rollback, Storage, Table};
use serde::{Deserialize, Serialize};

use crate::membership::{Directory, Membership};
use crate::peers::Peer;
use crate::settings::Role;
use crate::starts::Starts;
use crate::wire::Greeting;

const TOPIC: &str = "$rollbacks";
/// The name of the listing, and of the producer in the gaps.
const SERVICE: &str = "$unknown";
/// The key of this provider's own record. The last rollback seen of each provider is under that provider's name.
const OWN: [u8; 0] = [];

pub(crate) struct Rollbacks {
    me: ProviderName,
    is_core: bool,
    /// The registry's watch for the rollbacks of all providers.
    watch: AskId,
    starts: Starts,
    /// What this provider has found wrong with its own disk.
    warnings: Vec<String>,
}

#[derive(Serialize, Deserialize)]
struct Record {
    provider: ProviderName,
    id: String,
    is_damage: bool,
    /// False for a core that was restored and has no producer. Such a core is assumed to have had none since the backup
    /// either, except by circuits that are still waiting for their first producer.
    had_producers: bool,
    /// When the rollback was detected or learned of, in this provider's running time.
    at: Time,
    /// Only in this provider's own record, if it follows another rollback by less than a day: when the first of that
    /// series was detected.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    first_at: Option<Time>,
}

impl Rollbacks {
    /// Also records the current start. `warnings` are those from recovering the disk.
    pub(crate) fn load(
        membership: &Membership,
        warnings: Vec<String>,
        layer: &mut ServiceLayer,
        registry: &mut Registry,
        now: Time,
    ) -> Result<Rollbacks, Corrupt> {
        let own: Option<Record> = Table::Rollback.get(layer.peek_storage(), OWN)?;
        if let Some(own) = own.filter(|own| now.since(own.at) < DORMANCY) {
            layer.remember_rollback(own.as_recent());
            registry.announce(own.listing());
        }
        let selection = Selection { topic: TOPIC.parse().ok(), conditions: Vec::new() };
        let watch = registry.ask(Query { selection, ..Query::default() }, true);
        let starts = Starts::load(layer.storage(), membership.instance())?;
        Ok(Rollbacks { me: membership.name().clone(), is_core: membership.is_core(), watch, starts, warnings })
    }

    pub(crate) fn starts(&self) -> &Starts {
        &self.starts
    }

    pub(crate) fn warnings(&self) -> &[String] {
        &self.warnings
    }

    /// Remembers a peer's start. Returns whether the peer knows a start of ours that our disk has lost, in which case
    /// the caller must [`report`](Self::report) a rollback.
    #[must_use]
    pub(crate) fn compare_starts(
        &mut self,
        peer: &Peer,
        greeting: &Greeting,
        directory: &Directory,
        storage: &mut Storage,
    ) -> bool {
        if let Some(start) = greeting.start {
            Starts::note_peer(peer.key, start, storage);
        }
        // Normally only cores are believed, but the only core of a network has just its edges to tell it.
        let is_believed = peer.role == Role::Core || directory.cores().nth(1).is_none();
        let mut our_starts = greeting.your_starts.iter().flatten().flatten();
        let has_rolled_back = is_believed && our_starts.any(|start| self.starts.has_lost(*start));
        if has_rolled_back {
            let warning = format!(
                "`{}` knows of a start of this node that its data directory does not, so the disk was rolled back. \
                 Readings that it had accepted may be lost, so its consumers get a gap.",
                peer.name
            );
            tracing::warn!("{warning}");
            self.warnings.push(warning);
        }
        has_rolled_back
    }

    /// Reports a rollback of this provider. `id` is drawn at random.
    pub(crate) fn report(
        &mut self,
        rollback: Rollback,
        id: u64,
        layer: &mut ServiceLayer,
        registry: &mut Registry,
        now: Now,
    ) {
        let is_damage = rollback == Rollback::Damaged;
        let has_producers = layer.report_rollback(reason(is_damage));
        let earlier: Option<Record> = Table::Rollback.get(layer.peek_storage(), OWN).ok().flatten();
        let record = Record {
            provider: self.me.clone(),
            id: format!("{id:016x}"),
            is_damage,
            had_producers: has_producers || is_damage || !self.is_core,
            at: now.time,
            first_at: earlier.filter(|earlier| now.time.since(earlier.at) < DAY).map(|it| it.as_recent().first_at),
        };
        Table::Rollback.put(layer.storage(), OWN, &record);
        layer.remember_rollback(record.as_recent());
        registry.announce(record.listing());
        self.starts.skip_lost(now.wall, layer.storage());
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
        let record = Record {
            provider: found.provider.clone(),
            id: id.clone(),
            is_damage: is_set("damaged"),
            had_producers: is_set("had_producers"),
            at: now,
            first_at: None,
        };
        Table::Rollback.put(layer.storage(), found.provider.as_str(), &record);
        // That provider needs our assignments again. As a manager, it may also have forgotten its stages here.
        manager.on_reconnected(Some(&found.provider));
        layer.note_setback_of(&found.provider, ManagerSetback::RolledBack);
        layer.ask_again_soon(|manager| *manager == found.provider);
        for circuit in manager.circuits().filter(|circuit| manager.standing(*circuit) == Some(CircuitState::Running)) {
            // A circuit that reads from that provider already gets a gap from each of its producers there.
            if !manager.reads_at(circuit, &found.provider) {
                record.report_gap(circuit, layer, manager);
            }
        }
    }

    /// Gives a new circuit a gap for each recent loss of data that it would have read.
    pub(crate) fn on_new_circuit(&self, circuit: CircuitId, layer: &mut ServiceLayer, manager: &Manager, now: Now) {
        if let Some(begin) = manager.begin_of(circuit).filter(|begin| begin.reaches_back_to(now.wall, now.wall)) {
            let mut records: Vec<Record> = Table::Rollback.all(layer.peek_storage()).unwrap_or_default();
            // This provider's own rollback is there twice: under `OWN`, and under its name.
            records.sort_by(|one, other| one.provider.cmp(&other.provider));
            records.dedup_by(|one, other| one.provider == other.provider);
            // A provider is assumed to retain its items for a day.
            records.retain(|record| {
                now.time.since(record.at) < DAY && begin.reaches_back_to(now.wall_at(record.at), now.wall)
            });
            for record in records {
                record.report_gap(circuit, layer, manager);
            }
        }
        // This provider replaces a member whose disk was lost. The sources send what they kept for that member's
        // circuit, but the lost disk held unread lines, and producers that were announced since then kept nothing.
        if layer.has_recently_replaced_member() && manager.is_standing_from_now(circuit) {
            layer.report_circuit_gap(circuit, None, GapReason::Diverged);
        }
    }
}

impl Record {
    fn as_recent(&self) -> RecentRollback {
        RecentRollback { first_at: self.first_at.unwrap_or(self.at), at: self.at, reason: reason(self.is_damage) }
    }

    fn report_gap(&self, circuit: CircuitId, layer: &mut ServiceLayer, manager: &Manager) {
        if manager.may_have_missed(circuit, &self.provider, self.had_producers) {
            let producer = Endpoint { provider: self.provider.clone(), service: service_name() };
            layer.report_circuit_gap(circuit, Some(producer), reason(self.is_damage));
        }
    }

    fn listing(&self) -> Listing {
        let fields = [
            ("id", Value::Text(self.id.clone())),
            ("damaged", Value::Bool(self.is_damage)),
            ("had_producers", Value::Bool(self.had_producers)),
        ];
        let description = Description {
            topics: vec![TOPIC.parse().expect("it is a valid topic")],
            predicates: fields.into_iter().map(|(key, value)| (key.to_owned(), value)).collect(),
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

#[cfg(test)]
mod tests {
    use hourglass_registry::Event;

    use super::*;
    use crate::testing::{founder, layer, name, now_at};

    /// Loads the rollbacks at `now`, and returns them with the number of listings that their watch finds.
    fn load(layer: &mut ServiceLayer, now: Time) -> (Rollbacks, Registry, usize) {
        let membership = founder("core", layer.storage());
        let mut registry = Registry::new(name("core"), None, now);
        let rollbacks = Rollbacks::load(&membership, Vec::new(), layer, &mut registry, now).unwrap();
        let Some(Event::Found { ask, found }) = registry.poll() else { panic!("local listings are found at once") };
        assert!(rollbacks.is_watch(ask));
        (rollbacks, registry, found.len())
    }

    #[test]
    fn a_rollback_is_listed_again_after_a_restart_until_it_is_old() {
        let mut layer = layer("core");
        let (mut rollbacks, mut registry, listed) = load(&mut layer, Time::ZERO);
        assert_eq!(listed, 0);
        rollbacks.report(Rollback::Restored, 7, &mut layer, &mut registry, now_at(Time::ZERO));

        assert_eq!(load(&mut layer, Time::ZERO + DAY).2, 1);
        assert_eq!(load(&mut layer, Time::ZERO + DORMANCY).2, 0);
    }
}
