//! An application's operator commits its input position, its outputs and its state as one change.

use std::collections::BTreeSet;
use std::io;

use hourglass_model::entry::{Audience, Entry, Gap, GapReason, NoticeEvent};
use hourglass_model::items::Items;
use hourglass_model::{CircuitId, Endpoint, ServiceName};
use hourglass_storage::Table;

use super::accept::stored_size;
use super::{Event, Full, InboxId, Intake, OffsetError, Service, ServiceLayer};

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

impl ServiceLayer {
    /// Gives `false`, and changes nothing, for a repeat or if `after` is not the offset that stands.
    pub fn commit(
        &mut self,
        name: &ServiceName,
        (after, offset): (Option<u64>, u64),
        outputs: Vec<Output>,
        state: Option<String>,
        log_name: Option<&str>,
    ) -> Result<bool, CommitError> {
        let (input, _) = self.inbox(&InboxId::Operator(name.clone()))?;
        self.check_offset(input, offset, log_name)?;
        self.renew_service(name);
        let is_stale = |service: &Service| {
            service.progress.committed >= Some(offset) || after.is_some_and(|after| after != service.committed().0)
        };
        if self.services.get(name).is_none_or(is_stale) {
            return Ok(false);
        }
        let size: u64 = outputs.iter().map(|output| stored_size(&output.batches)).sum();
        let freed = self.storage.bytes(input) - self.storage.bytes_from(input, offset);
        // An operator whose input fills the buffer can only empty it by committing.
        if !self.keeps_up(name) || !self.storage.has_room(size) {
            self.make_room_for(name, size.saturating_sub(freed))?;
        } else {
            let floors = self.floors_for(name, size)?;
            self.raise_floors(floors);
        }

        let took = self.storage.oldest(input).map(|stamp| self.now.time.since(stamp.accepted));
        self.storage.trim(input, offset);
        self.receipts.room_was_made();
        let is_unaddressed = |output: &Output| output.circuits.is_none() && !output.batches.is_empty();
        let allowed = if outputs.iter().any(is_unaddressed) { self.withhold_from_others(name) } else { None };
        for Output { batches, circuits } in outputs {
            let circuits = circuits.or_else(|| allowed.clone());
            let audience = circuits.map(|circuits| Audience { circuits: circuits.into_iter().collect(), input: 0 });
            self.append_own(name, batches, audience.as_ref());
        }
        if let Some(service) = self.services.get_mut(name) {
            service.pace = took.map(|took| (service.pace.unwrap_or(took) * 7 + took) / 8).or(service.pace);
            if let Some(state) = state {
                Table::OperatorState.put(&mut self.storage, name.as_str(), &state);
                service.state = Some(state);
            }
        }
        self.note_commit(name, offset);
        Ok(true)
    }

    /// Any output may be made from any input. So while an operator has inputs with an `allow`, what it does not address
    /// is only for the circuits that all of those allow. Returns these circuits, unless they are all, and gives each other one gap.
    fn withhold_from_others(&mut self, name: &ServiceName) -> Option<BTreeSet<CircuitId>> {
        let service = self.services.get(name).filter(|service| service.has_restricted_input)?;
        let inputs = || service.intakes.iter().map(|flow| &self.intakes[flow]);
        let allows = BTreeSet::from_iter(inputs().filter_map(|intake| intake.record.readers.as_ref()));
        let (mut allowed, mut others) = (BTreeSet::new(), BTreeSet::new());
        for spec in inputs().map(Intake::spec).chain(service.feeds().map(|flow| &self.feeds[flow].spec)) {
            let is_allowed = allows.iter().all(|readers| readers.contains(&spec.owner.manager));
            if is_allowed { &mut allowed } else { &mut others }.insert(spec.id.circuit);
        }
        let (is_for_all, untold) = (others.is_empty(), &others - &service.withheld_from);
        self.services.get_mut(name).expect("it was just read").withheld_from = others;
        if !untold.is_empty() {
            let operator = Endpoint { provider: self.me.clone(), service: name.clone() };
            let gap =
                Entry::notice(Some(operator), NoticeEvent::Gap(Gap { lost: None, reason: GapReason::NotAllowed }));
            let audience = Some(Audience { circuits: untold.into_iter().collect(), input: 0 });
            self.pass_notice_on(name, &Entry { audience, ..gap });
        }
        (!is_for_all).then_some(allowed)
    }

    /// Gives a gap to every circuit that the operator is on, since nothing is left to show whose items were lost. Call it
    /// before the operator can commit past `until`.
    pub(super) fn report_damaged_input(&mut self, name: &ServiceName, until: u64) -> io::Result<()> {
        let service = self.services.get_mut(name).expect("its input was just read");
        if service.progress.damage_reported_until >= until {
            return Ok(());
        }
        if self.storage.is_failing() {
            return Err(io::Error::other("the operator's input is damaged, and the disk is failing"));
        }
        service.progress.damage_reported_until = until;
        let operator = Endpoint { provider: self.me.clone(), service: name.clone() };
        let gap = NoticeEvent::Gap(Gap { lost: None, reason: GapReason::Damaged });
        self.pass_notice_on(name, &Entry::notice(Some(operator), gap));
        Ok(())
    }

    pub(super) fn note_commit(&mut self, name: &ServiceName, offset: u64) {
        if let Some(service) = self.services.get_mut(name) {
            service.progress.committed = Some(offset);
            let drained = service.draining.extract_if(.., |_, awaited| *awaited <= offset);
            self.events.extend(drained.map(|(flow, _)| Event::FlowChanged(flow)));
        }
        self.save_service_progress(name);
    }

    /// The circuits that an operator is on, each with its name if it has one.
    pub fn circuits_of(&self, name: &ServiceName) -> impl Iterator<Item = (CircuitId, Option<&str>)> {
        let flows = self.services.get(name).into_iter().flat_map(Service::feeds);
        flows.filter_map(|flow| Some((flow.circuit, self.feeds.get(flow)?.spec.owner.name.as_deref())))
    }
}
