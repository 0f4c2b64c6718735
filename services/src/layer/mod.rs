//! The service layer of one provider. It holds the owners that the crate's documentation lists, and passes each input to
//! those that it concerns.
//!
//! Its methods are grouped by who calls them:
//!
//! | File | Called for |
//! |---|---|
//! | `applications` | Producers, consumers and operators on this provider |
//! | `peers` | Links, and news of other members |
//! | `circuits` | Circuits' managers |
//! | `reports` | Status, metrics and placement |
//!
//! The other files hold the steps that involve several owners, as plain functions. Each calls only those before it in
//! this list: `upstream`, `labels`, `notices`, `removal`, `connection`, `fencing`, `delivery`, `opening`, `messages`,
//! `assigning`, `timers`.

mod applications;
mod assigning;
mod circuits;
mod connection;
mod delivery;
mod fencing;
mod labels;
mod messages;
mod notices;
mod opening;
mod peers;
mod removal;
mod reports;
mod timers;
mod upstream;

use hourglass_model::ProviderName;
use hourglass_model::ServiceName;
use hourglass_model::codec::Corrupt;
use hourglass_model::operator::Input;
use hourglass_model::time::{Now, Time};
use hourglass_storage::{LogId, Storage};

pub use self::applications::{AcceptError, AnnounceError, CommitError, Output};
pub use self::circuits::Holdings;
pub use self::reports::{Backlog, FragmentReport, Gauge};
pub use crate::assignment::{
    AttachError, Attachment, FragmentSpec, ModuleSpec, PlanBackup, StageKind, StageSpec, Transit,
};
use crate::budget::{Budget, Room};
pub use crate::budget::{BufferReport, DropCause, Full, UnreadBytes};
use crate::catalog::Catalog;
pub use crate::catalog::{
    Account, Description, Offer, OwnerTag, REJECTED_TOPIC, RequestKey, Service, ServiceRole, TagsReport, Terms,
};
use crate::context::{Context, Effect, LogOwner};
pub use crate::context::{Event, InboxId, RecentRollback};
pub use crate::flow::{FlowReport, OwedFlows};
use crate::fragments::Fragments;
pub use crate::fragments::{DORMANCY, ManagerSetback};
use crate::inboxes::Inboxes;
pub use crate::inboxes::{GapCounts, Lines, OffsetError, ReportedGap};
use crate::outputs::ServiceWriter;
pub use crate::policy::{DAY, Hosting, ModuleSenders, Policy};
use crate::receivers::Receivers;
use crate::relay::Relays;
use crate::senders::Senders;
pub use crate::stages::{HostCapacity, ModuleError, ModulePiece, ModuleRecord, StageReport, StageState};
use crate::stages::{Stage, Stages};

/// The invariants are not checked on a provider with more services and flows than this. The check visits them all, and
/// runs after every emulated turn.
const MAX_CHECKED_ENTRIES: usize = 256;

/// Each turn: [`set_clock`](Self::set_clock), any inputs, [`run_timers`](Self::run_timers), serve the peers that have
/// work, and then [`settle`](Self::settle) before flushing the storage.
pub struct ServiceLayer {
    cx: Context,
    fragments: Fragments,
    catalog: Catalog,
    inboxes: Inboxes,
    senders: Senders,
    receivers: Receivers,
    stages: Stages,
    budget: Budget,
}

impl ServiceLayer {
    pub fn load(me: ProviderName, policy: Policy, storage: Storage, now: Now) -> Result<ServiceLayer, Corrupt> {
        let mut cx = Context::new(me, policy, storage, now);
        let catalog = Catalog::load(&mut cx)?;
        let mut layer = ServiceLayer {
            fragments: Fragments::default(),
            stages: Stages::load(&mut cx, &catalog)?,
            inboxes: Inboxes::load(&mut cx)?,
            senders: Senders::load(&cx, &catalog)?,
            receivers: Receivers::load(&mut cx)?,
            budget: Budget::default(),
            catalog,
            cx,
        };

        let of_stages = layer.stages.tenants().iter().map(|tenant| (tenant.circuit(), tenant.owner()));
        let specs =
            layer.senders.cursors().iter().map(|it| it.spec()).chain(layer.receivers.iter().map(|it| it.spec()));
        for (circuit, owner) in of_stages.chain(specs.map(|spec| (spec.id.circuit, &spec.owner))) {
            layer.fragments.join(circuit, owner, now.time);
        }
        for flow in Vec::from_iter(layer.receivers.iter().map(|receiver| receiver.spec().id)) {
            notices::tell_engine(&mut layer, flow, Input::Reachability { flow: flow.number, reachable: false });
            connection::close_if_finished(&mut layer, flow);
        }
        if layer.cx.storage.rollback().is_some() {
            layer.remove_ownerless_logs();
        }
        Ok(layer)
    }

    /// Salvage can keep a log and lose the record of its owner. Nothing could ever read or free such a log.
    fn remove_ownerless_logs(&mut self) {
        let is_owned = |log: LogId| {
            self.cx.log_owner(log).is_some() || self.catalog.is_key_log(log) || self.stages.engines().is_archive(log)
        };
        for log in Vec::from_iter(self.cx.storage.logs().filter(|log| !is_owned(*log))) {
            self.cx.remove_log(log);
        }
    }

    /// The rest of the provider keeps its records here too, so that they share each sync and each commit.
    pub fn storage(&mut self) -> &mut Storage {
        &mut self.cx.storage
    }

    pub fn peek_storage(&self) -> &Storage {
        &self.cx.storage
    }

    pub fn into_storage(self) -> Storage {
        self.cx.storage
    }

    pub fn set_clock(&mut self, now: Now) {
        self.pass_on_effects();
        self.cx.now = now;
    }

    pub fn poll(&mut self) -> Option<Event> {
        self.pass_on_effects();
        self.cx.next_event()
    }

    /// The storage has synced a group, in which these logs grew.
    pub fn on_synced(&mut self, grown: Vec<LogId>) {
        for log in grown {
            match self.cx.log_owner(log) {
                Some(LogOwner::Service(name)) => self.senders.wake_readers_of(name),
                Some(LogOwner::Inbox(InboxId::Operator(name))) if self.stages.is_module(name) => {
                    self.stages.schedule_module(name, self.cx.now.time)
                }
                Some(LogOwner::Inbox(inbox)) => self.cx.emit(Event::Readable(inbox.clone())),
                Some(LogOwner::Relay(flow)) => self.senders.wake(*flow),
                None => {}
            }
        }
        self.senders.start_synced(&mut self.cx);
        connection::acknowledge_synced(self);
    }

    pub fn run_timers(&mut self) {
        for name in self.catalog.take_due(self.cx.now.time) {
            timers::check_service(self, &name);
        }
        for flow in self.cx.take_due_flows() {
            self.senders.wake(flow);
            connection::connect(self, flow);
        }
        self.pass_on_effects();
        timers::run_engines(self);
        timers::run_modules(self);
        self.stages.check_memory(&mut self.cx);
        self.pass_on_effects();
        timers::check_fragments(self);
        connection::retry_blocked(self);
        self.catalog.expire_keys(&mut self.cx);
    }

    /// Advances moves, puts this turn's cursors into the same group as their items, and acknowledges what is synced.
    pub fn settle(&mut self) {
        timers::advance_moves(self);
        if self.senders.deadline() <= self.cx.now.time {
            self.save_cursors();
        }
        self.receivers.write_progress(&mut self.cx);
        self.senders.start_synced(&mut self.cx);
        connection::acknowledge_synced(self);
        self.pass_on_effects();
    }

    /// Puts the progress of all send cursors into the open group, without the usual delay.
    pub fn save_cursors(&mut self) {
        self.senders.save_cursors(&mut self.cx, &self.catalog);
    }

    pub fn deadline(&self) -> Time {
        let has_work_now = self.cx.has_local_work()
            || self.senders.busy_peers().contains(&self.cx.me)
            || self.receivers.routes().first_unrouted().is_some();
        if has_work_now {
            return self.cx.now.time;
        }
        if self.receivers.has_unwritten_progress() {
            return Time::ZERO;
        }
        let of_flows = self.cx.deadline().min(self.senders.deadline()).min(self.fragments.deadline());
        of_flows.min(self.catalog.deadline()).min(self.stages.deadline())
    }

    /// Panics if the owners disagree. Call it between turns.
    pub fn check_invariants(&self) {
        if self.catalog.len() + self.senders.cursors().len() + self.receivers.len() > MAX_CHECKED_ENTRIES {
            return;
        }
        self.catalog.check_invariants(&self.cx);
        self.inboxes.check_invariants(&self.cx);
        self.senders.check_invariants(&self.cx, &self.catalog);
        self.receivers.check_invariants(&self.cx);
        self.stages.check_invariants(&self.catalog);
        let specs = self.senders.cursors().iter().map(|it| it.spec()).chain(self.receivers.iter().map(|it| it.spec()));
        for circuit in specs.map(|spec| spec.id.circuit).chain(self.stages.tenants().circuits()) {
            assert!(self.fragments.get(circuit).is_some(), "nothing would ever remove what {circuit} has here");
        }
    }

    fn pass_on_effects(&mut self) {
        for effect in self.cx.take_effects() {
            match effect {
                Effect::FlowEndRemoved(circuit) => self.fragments.check_soon(circuit, self.cx.now.time),
                Effect::GapSent(service) => self.stages.note_gap_sent(&service, self.cx.now.time),
            }
        }
    }

    fn outputs(&mut self) -> ServiceWriter<'_> {
        self.stages_and_outputs().1
    }

    fn stages_and_outputs(&mut self) -> (&mut Stages, ServiceWriter<'_>) {
        (&mut self.stages, ServiceWriter { cx: &mut self.cx, catalog: &mut self.catalog, senders: &mut self.senders })
    }

    fn stage<'a>(&'a mut self, name: &'a ServiceName) -> Option<Stage<'a>> {
        self.stage_and_receivers(name).map(|(stage, _)| stage)
    }

    fn stage_and_receivers<'a>(&'a mut self, name: &'a ServiceName) -> Option<(Stage<'a>, &'a Receivers)> {
        let out = ServiceWriter { cx: &mut self.cx, catalog: &mut self.catalog, senders: &mut self.senders };
        Some((self.stages.stage(out, name)?, &self.receivers))
    }

    fn step_engine(&mut self, name: &ServiceName, input: &Input) {
        self.pass_on_effects();
        let (stages, mut out) = self.stages_and_outputs();
        stages.step_engine(&mut out, name, input);
    }

    fn relays(&mut self) -> Relays<'_> {
        Relays { cx: &mut self.cx, senders: &mut self.senders, receivers: &mut self.receivers }
    }

    fn room(&mut self) -> Room<'_> {
        let ServiceLayer { cx, catalog, inboxes, senders, receivers, stages, budget, .. } = self;
        Room { budget, cx, catalog, senders, receivers, stages, inboxes }
    }
}
