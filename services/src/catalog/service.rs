//! One service on this provider: a log, and what it is announced as.

use std::collections::BTreeSet;
use std::time::Duration;

use hourglass_model::items::Items;
use hourglass_model::time::{Now, Time};
use hourglass_model::{Endpoint, LeaseTerm, ProviderName, ServiceName};
use hourglass_storage::{LogId, Stamp, Table};

use super::progress::ServiceProgress;
use super::record::ServiceRecord;
use super::zone_error::ZoneError;
use super::{Description, EraView, Offer, ServiceKind, Terms};
use crate::assignment::ModuleSpec;
use crate::context::{Context, Event};
use crate::policy::Policy;

pub struct Service {
    pub(super) record: ServiceRecord,
    pub(super) progress: ServiceProgress,
    /// An operator's state, as JSON. It is stored apart, since it may be large and change seldom.
    pub(super) state: Option<String>,
    /// When its log last grew, or else when it was loaded or created.
    pub(super) grew_at: Time,
    /// A moving average of how long an application's operator takes to commit its input.
    commit_latency: Option<Duration>,
    zone_error: ZoneError,
}

impl Service {
    pub(super) fn new(record: ServiceRecord, progress: ServiceProgress, state: Option<String>, now: Time) -> Service {
        Service { record, progress, state, grew_at: now, commit_latency: None, zone_error: ZoneError::default() }
    }

    /// Compares the times of newly accepted items with the clock.
    pub(crate) fn note_times(&mut self, batches: &[Items], now: Now) {
        let latest = batches.iter().filter_map(Items::latest_own_time).max().filter(|_| !now.wall_suspect);
        if latest.is_some_and(|latest| self.zone_error.note(latest, now.wall))
            && let Some(warning) = self.zone_warning(now)
        {
            tracing::warn!("{warning}");
        }
    }

    pub(crate) fn zone_warning(&self, now: Now) -> Option<String> {
        self.zone_error.describe(now.wall).map(|cause| format!("producer `{}`: {cause}", self.name()))
    }

    pub(super) fn save(&self, cx: &mut Context) {
        Table::Service.put(&mut cx.storage, self.name().as_str(), &self.record);
    }

    /// Saves the record, and has the registry's listing updated.
    pub(super) fn save_and_relist(&self, cx: &mut Context) {
        self.save(cx);
        cx.emit(Event::ServiceChanged(self.name().clone()));
    }

    pub(crate) fn name(&self) -> &ServiceName {
        &self.record.name
    }

    pub(crate) fn kind(&self) -> &ServiceKind {
        &self.record.kind
    }

    pub(crate) fn is_snapshot(&self) -> bool {
        self.record.kind == ServiceKind::Snapshot
    }

    pub(crate) fn module(&self) -> Option<&ModuleSpec> {
        if let ServiceKind::Module(module) = &self.record.kind { Some(module) } else { None }
    }

    /// Whether it is a stateless Wasm module, which serves every circuit that runs that module with the same config.
    pub(crate) fn is_shared(&self) -> bool {
        self.module().is_some_and(|module| module.is_stateless)
    }

    /// Whether it is a Wasm module with state. Such a stage has a snapshot all the time, and not only while it moves.
    pub(crate) fn is_stateful_module(&self) -> bool {
        self.module().is_some_and(|module| !module.is_stateless)
    }

    pub(crate) fn log(&self) -> LogId {
        self.record.log
    }

    /// The input log of an operator or a Wasm module.
    pub(crate) fn input(&self) -> Option<LogId> {
        self.record.input
    }

    pub fn offer(&self) -> &Offer {
        &self.record.offer
    }

    pub fn born(&self) -> Time {
        self.record.born.accepted
    }

    pub(crate) fn birth_stamp(&self) -> Stamp {
        self.record.born
    }

    pub(crate) fn grew_at(&self) -> Time {
        self.grew_at
    }

    pub fn has_ended(&self) -> bool {
        self.record.ended.is_some()
    }

    pub fn is_overdue(&self) -> bool {
        self.record.is_overdue
    }

    pub fn lease(&self) -> LeaseTerm {
        self.record.lease.term()
    }

    pub(crate) fn has_lapsed(&self, now: Time) -> bool {
        !self.has_ended() && self.record.lease.expires() <= now
    }

    pub(crate) fn retain(&self, policy: &Policy) -> Duration {
        self.record.retain.unwrap_or(policy.retain)
    }

    pub fn time_field(&self) -> Option<&str> {
        self.record.time_field.as_deref()
    }

    pub fn terms(&self) -> Terms {
        let record = &self.record;
        Terms { offer: record.offer.clone(), time_field: record.time_field.clone(), owner_tag: record.tag.clone() }
    }

    /// Whether it is announced on these terms. The tags' sources may differ, since several sources may share a service.
    pub fn has_terms(&self, terms: &Terms) -> bool {
        self.record.offer == terms.offer
            && self.record.time_field == terms.time_field
            && self.record.tag.as_ref().map(|tag| &tag.proxy) == terms.owner_tag.as_ref().map(|tag| &tag.proxy)
    }

    pub(crate) fn era_at(&self, position: u64) -> EraView<'_> {
        self.record.era_at(position)
    }

    /// Its earlier descriptions under which it still holds items, newest first.
    pub fn former_descriptions(&self) -> impl Iterator<Item = &Description> {
        self.record.eras.iter().rev().map(|era| &era.description)
    }

    /// The providers that may read the items which it holds from before an announcement left out `allow`.
    pub fn former_allow(&self) -> Option<&BTreeSet<ProviderName>> {
        self.record.former_allow.as_ref().map(|former| &former.allowed)
    }

    /// The first position that a circuit of this manager may read.
    pub(crate) fn first_allowed_to(&self, manager: &ProviderName, me: &ProviderName) -> u64 {
        let former = self.record.former_allow.as_ref();
        former.filter(|former| manager != me && !former.allowed.contains(manager)).map_or(0, |former| former.until)
    }

    /// Call after items have been freed from the start of its log.
    pub(crate) fn forget_freed_eras(&mut self, cx: &mut Context) {
        if self.record.forget_before(cx.storage.base(self.log())) {
            self.save_and_relist(cx);
        }
    }

    /// Sets who may replay a store. Returns whether that changed.
    pub(crate) fn set_allow(&mut self, cx: &mut Context, allow: Option<BTreeSet<ProviderName>>) -> bool {
        let has_changed = self.record.offer.allow != allow;
        if has_changed {
            self.record.offer.allow = allow;
            self.save_and_relist(cx);
        }
        has_changed
    }

    /// Keeps a store's items from any circuit that is not reading them already.
    pub(crate) fn withdraw(&mut self, cx: &mut Context) {
        self.record.kind = ServiceKind::Withdrawn;
        self.record.retain = Some(Duration::ZERO);
        self.save_and_relist(cx);
    }

    /// The producer that a stage's outputs name. It stays the same when the stage moves.
    pub(crate) fn output_endpoint(&self, cx: &Context) -> Endpoint {
        self.record.moved.as_ref().map_or_else(|| cx.endpoint_of(self.name()), |(first, _)| first.clone())
    }

    /// A stage keeps the running time of its first host.
    pub(crate) fn running_time(&self, now: Time) -> Time {
        let lead = self.record.moved.as_ref().map_or(0, |(_, lead)| *lead);
        Time::from_micros(now.as_micros().saturating_add(lead))
    }

    /// Takes over the identity and the clock of a stage that has moved here.
    pub(crate) fn take_over(
        &mut self,
        cx: &mut Context,
        endpoint: Endpoint,
        running_time: Time,
        used_sequence_numbers: u64,
    ) {
        let lead = running_time.as_micros().saturating_sub(cx.now.time.as_micros());
        self.record.moved = Some((endpoint, lead));
        self.set_used_sequence_numbers(used_sequence_numbers);
        self.save(cx);
        self.save_progress(cx);
    }

    pub(crate) fn commit_latency(&self) -> Option<Duration> {
        self.commit_latency
    }

    pub(crate) fn note_commit_latency(&mut self, latency: Duration) {
        self.commit_latency = Some((self.commit_latency.unwrap_or(latency) * 7 + latency) / 8);
    }

    pub(crate) fn set_state(&mut self, cx: &mut Context, state: String) {
        Table::OperatorState.put(&mut cx.storage, self.name().as_str(), &state);
        self.state = Some(state);
    }
}
