//! What producers, consumers and operators on this provider ask of the layer.

use std::collections::BTreeSet;
use std::io;

use hourglass_model::entry::{Entry, GapReason, Recipients};
use hourglass_model::items::Items;
use hourglass_model::{CircuitId, LeaseTerm, ServiceName, TopicFilter};
use hourglass_storage::LogId;

use super::ServiceLayer;
use super::connection::reconnect;
use super::removal::{end_service, enforce_allow};
use crate::budget::Full;
use crate::catalog::{Offer, OwnerTag, RequestKey, Seen, Service, ServiceRole, Terms};
use crate::context::{Event, InboxId};
use crate::flow::gap_notice;
use crate::inboxes::{Lines, OffsetError, PageRequest, ReaderChange, check_offset, read_page};

/// About what the storage adds to each batch.
const BATCH_OVERHEAD: u64 = 96;

#[derive(Debug, thiserror::Error)]
pub enum AnnounceError {
    #[error(
        "`{0}` is an operator on live circuits, so it cannot become a producer; announce it with \"role\":\"operator\""
    )]
    OperatorInUse(ServiceName),
}

#[derive(Debug, thiserror::Error)]
pub enum AcceptError {
    #[error(transparent)]
    Full(#[from] Full),
    #[error("this Idempotency-Key was already used for a different body; give each body a key of its own")]
    KeyReused,
    #[error("a later Idempotency-Key of this numbered series was already accepted; number the bodies upwards")]
    KeyOvertaken,
    #[error(
        "this provider already remembers {own} idempotency keys of this producer, its share of the limit of {limit}; \
         send larger bodies, number the keys, shorten --retain or raise --max-idempotency-keys"
    )]
    TooManyKeys { own: u64, limit: u64 },
}

/// Some of the items that an operator commits.
pub struct Output {
    pub batches: Vec<Items>,
    /// `None` is every circuit that the operator is on.
    pub circuits: Option<BTreeSet<CircuitId>>,
}

#[derive(Debug, thiserror::Error)]
pub enum CommitError {
    #[error(transparent)]
    Offset(#[from] OffsetError),
    #[error(transparent)]
    Full(#[from] Full),
}

fn stored_size(batches: &[Items]) -> u64 {
    batches.iter().map(|items| items.packed_bytes() as u64 + BATCH_OVERHEAD).sum()
}

fn recipients(circuits: BTreeSet<CircuitId>) -> Recipients {
    Recipients { circuits: circuits.into_iter().collect(), input: 0 }
}

impl ServiceLayer {
    /// A service that applications and the registry may know of.
    pub fn service(&self, name: &ServiceName) -> Option<&Service> {
        self.catalog.listed(name)
    }

    /// Announces a service, or renews it. Returns whether it is new.
    pub fn announce(
        &mut self,
        name: &ServiceName,
        offer: Offer,
        term: LeaseTerm,
        time_field: Option<String>,
    ) -> Result<bool, AnnounceError> {
        if offer.role != ServiceRole::Operator && self.receivers.has_inputs(name) && self.catalog.contains(name) {
            return Err(AnnounceError::OperatorInUse(name.clone()));
        }
        let is_new = !self.catalog.contains(name);
        if self.catalog.announce(&mut self.cx, name, offer, term, time_field) {
            enforce_allow(self, name);
        }
        self.catalog.renew(&mut self.cx, name);
        self.catalog.save(&mut self.cx, name);
        Ok(is_new)
    }

    /// For a connector. Unlike [`announce`](Self::announce), it leaves an ended service ended until that is given items.
    pub fn announce_terms(&mut self, name: &ServiceName, terms: Terms, term: LeaseTerm) -> Result<(), AnnounceError> {
        let before = self.catalog.end_state(name);
        self.announce(name, terms.offer, term, terms.time_field)?;
        self.catalog.set_tag(&mut self.cx, name, terms.owner_tag, before);
        Ok(())
    }

    /// The services that connectors have tagged as their own.
    pub fn tagged_services(&self) -> impl Iterator<Item = &ServiceName> {
        self.catalog.tagged()
    }

    pub fn has_room_for_tag(&self, tag: &OwnerTag, limit: usize) -> bool {
        self.catalog.has_room_for_tag(tag, limit)
    }

    /// Renews a service's lease, and revives it if it had ended.
    pub fn renew_service(&mut self, name: &ServiceName) {
        self.catalog.renew(&mut self.cx, name);
    }

    /// What the service accepted is still delivered, and it can be found for as long as items are retained.
    pub fn end_service(&mut self, name: &ServiceName) {
        end_service(self, name);
    }

    /// Whether the service has, or holds items of, a topic that an exported view hides.
    pub fn is_hidden(&self, service: &Service) -> bool {
        self.catalog.is_hidden(service)
    }

    /// From now on only this provider's own circuits read its producers of these topics.
    pub fn hide(&mut self, topics: Vec<TopicFilter>) {
        if self.catalog.set_hidden_topics(topics) {
            for name in self.catalog.names_where(|_| true) {
                enforce_allow(self, &name);
                self.cx.emit(Event::ServiceChanged(name));
            }
        }
    }

    /// Appends all of `batches` or none to a service that exists, and returns how many items that is. They are accepted
    /// once the storage's pending commit is synced. A repeated request gets the answer that it got before.
    pub fn accept(
        &mut self,
        name: &ServiceName,
        batches: Vec<Items>,
        key: Option<RequestKey>,
    ) -> Result<u64, AcceptError> {
        self.catalog.renew(&mut self.cx, name);
        match key.map_or(Seen::No, |key| self.catalog.look_up_key(name, key)) {
            Seen::No => {}
            // The first request may be in a group that a power cut could still undo.
            Seen::Same { .. } if self.cx.storage.has_unconfirmed_group() => return Err(Full::Disk.into()),
            Seen::Same { count } => return Ok(count),
            Seen::WithAnotherBody => return Err(AcceptError::KeyReused),
            Seen::Overtaken => return Err(AcceptError::KeyOvertaken),
        }
        if batches.is_empty() {
            return Ok(0);
        }
        let limit = self.cx.policy.max_idempotency_keys as u64;
        if key.is_some_and(|key| !self.catalog.has_room_for_key(name, key, limit)) {
            return Err(AcceptError::TooManyKeys { own: self.catalog.keys_held_by(name), limit });
        }
        self.room().make_room_for(name, stored_size(&batches))?;

        let count = self.append(name, batches);
        if let Some(key) = key {
            self.catalog.remember_key(&mut self.cx, name, key, count);
        }
        Ok(count)
    }

    /// Like [`accept`](Self::accept), for several services. If one has no room then none is given anything, so that a
    /// sender with no idempotency key can try again.
    pub fn accept_together(&mut self, parts: Vec<(ServiceName, Vec<Items>)>) -> Result<u64, Full> {
        let mut others = 0;
        for (name, batches) in &parts {
            self.catalog.renew(&mut self.cx, name);
            self.room().make_room_beside(name, stored_size(batches), others)?;
            others += stored_size(batches);
        }
        Ok(parts.into_iter().map(|(name, batches)| self.append(&name, batches)).sum())
    }

    fn append(&mut self, name: &ServiceName, batches: Vec<Items>) -> u64 {
        let count = batches.iter().map(|items| u64::from(items.count())).sum();
        self.catalog.existing_mut(name).note_times(&batches, self.cx.now);
        self.outputs().append_items(name, batches, None);
        count
    }

    /// Announces the producer of `$rejected`, unless it exists.
    pub fn open_rejected(&mut self) {
        self.catalog.open_rejected(&mut self.cx);
    }

    /// Appends to `$rejected`, which only the disk can refuse.
    pub fn reject(&mut self, batches: Vec<Items>) -> Result<(), Full> {
        if self.cx.storage.is_failing() || !self.room().has_disk_for(stored_size(&batches)) {
            return Err(Full::Disk);
        }
        let name = self.catalog.open_rejected(&mut self.cx);
        self.outputs().append_items(&name, batches, None);
        self.catalog.note_rejection(self.cx.now.time);
        Ok(())
    }

    /// Brings `$rejected` under its cap, and returns how many items that dropped.
    pub fn trim_rejected(&mut self) -> u64 {
        self.catalog.trim_rejected(&mut self.cx)
    }

    /// Reads the next page of an inbox. Without `after`, it begins after the last acknowledged or committed offset.
    pub fn read(&mut self, inbox: &InboxId, after: Option<u64>, log_name: Option<&str>) -> Result<Lines, OffsetError> {
        let request = PageRequest { after, log_name };
        match inbox {
            InboxId::Circuit(circuit) => {
                let (lines, change) = self.inboxes.read(&mut self.cx, *circuit, request)?;
                self.resume_copying_from_stores(*circuit, change);
                Ok(lines)
            }
            InboxId::Operator(name) => {
                let input = self.input_of(name)?;
                let page =
                    read_page(&mut self.cx.storage, input, self.catalog[name].committed_offset(), request, false)?;
                if let Some(until) = page.damaged_until {
                    self.report_damaged_input(name, until)?;
                }
                Ok(page.lines)
            }
        }
    }

    fn resume_copying_from_stores(&mut self, circuit: CircuitId, change: ReaderChange) {
        if change == ReaderChange::None {
            return;
        }
        let from_stores = self.receivers.of_circuit(circuit).filter(|receiver| receiver.spec().ends_in_store);
        for flow in Vec::from_iter(from_stores.map(|receiver| receiver.spec().id)) {
            self.cx.note_room_freed();
            if change == ReaderChange::Returned {
                reconnect(self, flow);
            }
        }
    }

    /// Frees a consumer's lines through `offset`. Returns the highest offset that has been acknowledged.
    pub fn acknowledge(&mut self, circuit: CircuitId, offset: u64, log_name: Option<&str>) -> Result<u64, OffsetError> {
        self.inboxes.acknowledge(&mut self.cx, circuit, offset, log_name)
    }

    fn input_of(&self, operator: &ServiceName) -> Result<LogId, OffsetError> {
        self.catalog.listed(operator).and_then(Service::input).ok_or(OffsetError::NoInbox)
    }

    /// Commits an operator's input offset, its outputs and its state as one change. Returns false, and changes nothing,
    /// for a repeat, or if `after` is not the operator's last committed offset.
    pub fn commit(
        &mut self,
        name: &ServiceName,
        (after, offset): (Option<u64>, u64),
        outputs: Vec<Output>,
        state: Option<String>,
        log_name: Option<&str>,
    ) -> Result<bool, CommitError> {
        let input = self.input_of(name)?;
        check_offset(&self.cx.storage, input, offset, log_name)?;
        self.catalog.renew(&mut self.cx, name);
        let operator = &self.catalog[name];
        if operator.has_committed(offset) || after.is_some_and(|after| after != operator.committed_offset()) {
            return Ok(false);
        }
        let size = outputs.iter().map(|output| stored_size(&output.batches)).sum();
        let freed = self.cx.storage.bytes(input) - self.cx.storage.bytes_from(input, offset);
        self.room().make_room_for_commit(name, size, freed)?;

        let latency = self.cx.storage.oldest(input).map(|stamp| self.cx.now.time.since(stamp.accepted));
        self.cx.storage.trim(input, offset);
        self.cx.note_room_freed();
        let has_unaddressed = outputs.iter().any(|output| output.circuits.is_none() && !output.batches.is_empty());
        let allowed = if has_unaddressed { self.restrict_outputs(name) } else { None };
        for Output { batches, circuits } in outputs {
            self.outputs().append_items(name, batches, circuits.or_else(|| allowed.clone()).map(recipients).as_ref());
        }
        let operator = self.catalog.existing_mut(name);
        if let Some(latency) = latency {
            operator.note_commit_latency(latency);
        }
        if let Some(state) = state {
            operator.set_state(&mut self.cx, state);
        }
        operator.commit_input(&mut self.cx, offset);
        self.receivers.note_commit(&mut self.cx, name, offset);
        Ok(true)
    }

    /// Returns the circuits that may have an operator's unaddressed outputs, unless all may. Each other gets one gap.
    fn restrict_outputs(&mut self, name: &ServiceName) -> Option<BTreeSet<CircuitId>> {
        let access = self.receivers.restrict_outputs(name, self.senders.cursors().of_service(name).map(|it| it.spec()));
        if !access.newly_withheld.is_empty() {
            let gap = gap_notice(Some(self.cx.endpoint_of(name)), GapReason::NotAllowed);
            self.outputs()
                .append_notice_among_items(name, &Entry { recipients: Some(recipients(access.newly_withheld)), ..gap });
        }
        access.allowed
    }

    /// Gives a gap to every circuit that the operator is on, since nothing is left to show whose items were lost. This
    /// must happen before the operator can commit past `until`.
    fn report_damaged_input(&mut self, name: &ServiceName, until: u64) -> io::Result<()> {
        if self.catalog[name].damage_reported_until() >= until {
            return Ok(());
        }
        if self.cx.storage.is_failing() {
            return Err(io::Error::other("the operator's input is damaged, and the disk is failing"));
        }
        self.catalog.existing_mut(name).note_damage_reported(until);
        let gap = gap_notice(Some(self.cx.endpoint_of(name)), GapReason::Damaged);
        self.outputs().append_notice_among_items(name, &gap);
        Ok(())
    }
}
