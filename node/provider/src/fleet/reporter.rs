//! Measures this provider's arrivals, and decides when its summary is worth the bytes of sending.

use std::collections::BTreeMap;
use std::time::Duration;

use hourglass_model::time::Time;
use hourglass_services::layer::ServiceLayer;
use hourglass_services::losses;
use hourglass_storage::LogId;

use super::growth::{Arrivals, Growth, TICK};
use super::summary::{Difference, MAX_LOSSES, Summary};
use crate::api::StatusView;
use crate::settings::Role;

/// A younger backlog is only on its way.
const STUCK_BACKLOG_S: f64 = 3.0;
/// A provider that keeps changing sends one summary in this time, since its link may be metered.
const SUMMARY_COST: Duration = Duration::from_secs(30);
/// How many summaries may come in quick succession. Minor changes leave the second half to major ones.
const BURST: u32 = 30;
/// The status visits every service, so it is taken less often as there are more.
const SERVICES_PER_TICK: usize = 1000;
/// After so many ticks without a reading, the heartbeats wake the provider often enough.
const TICKS_TO_REST: u64 = 3;
/// Longer than all the buckets of [`Arrivals`] together.
const MAX_IDLE_TICKS: u64 = 60_000;

pub(super) struct Reporter {
    next_tick: Time,
    next_status: Time,
    accepted_items: u64,
    accepted: Arrivals,
    /// The heads of the logs that other providers read, at the last tick.
    heads: BTreeMap<LogId, u64>,
    /// The arrivals in those logs.
    owed: Arrivals,
    last_backlog: u64,
    sent: Option<Summary>,
    sent_at: Time,
    /// Each summary that is sent moves this on by [`SUMMARY_COST`].
    paid_until: Time,
}

impl Reporter {
    pub(super) fn new(now: Time) -> Reporter {
        Reporter {
            next_tick: now + TICK,
            next_status: now,
            accepted_items: 0,
            accepted: Arrivals::default(),
            heads: BTreeMap::new(),
            owed: Arrivals::default(),
            last_backlog: 0,
            sent: None,
            sent_at: now,
            paid_until: now,
        }
    }

    pub(super) fn deadline(&self, layer: &ServiceLayer) -> Time {
        let is_at_rest = layer.accepted_items() == self.accepted_items && self.accepted.idle_ticks() >= TICKS_TO_REST;
        if is_at_rest { Time::NEVER } else { self.next_tick }
    }

    /// Counts the arrivals of the ticks that have ended. Returns whether it is time to look at the status.
    pub(super) fn measure(&mut self, layer: &ServiceLayer, now: Time) -> bool {
        if now >= self.next_tick {
            let idle_ticks = (now.since(self.next_tick).as_micros() / TICK.as_micros()) as u64;
            for _ in 0..idle_ticks.min(MAX_IDLE_TICKS) {
                self.accepted.add_tick(0);
                self.owed.add_tick(0);
            }
            self.accepted.add_tick(layer.accepted_items() - self.accepted_items);
            self.accepted_items = layer.accepted_items();
            let owed = self.take_owed_arrivals(layer);
            self.owed.add_tick(owed);
            self.next_tick = self.next_tick + TICK.saturating_mul(u32::try_from(idle_ticks + 1).unwrap_or(u32::MAX));
        }
        if now < self.next_status {
            return false;
        }
        self.next_status = self.next_tick + TICK * (layer.service_count() / SERVICES_PER_TICK) as u32;
        true
    }

    fn take_owed_arrivals(&mut self, layer: &ServiceLayer) -> u64 {
        let before = std::mem::take(&mut self.heads);
        // A circuit may take a tick or two to find a new service.
        let recently = self.next_tick - 3 * TICK;
        let mut arrivals = 0;
        for (log, service, head) in layer.read_from_elsewhere() {
            let last_head = before.get(&log).copied().unwrap_or(if service.born() >= recently { 0 } else { head });
            arrivals += head.saturating_sub(last_head);
            self.heads.insert(log, head);
        }
        arrivals
    }

    /// The next summary is sent even if nothing has changed.
    pub(super) fn send_again(&mut self) {
        self.sent = None;
        self.next_status = Time::ZERO;
    }

    pub(super) fn take_if_changed(&mut self, status: &StatusView, layer: &ServiceLayer, now: Time) -> Option<Summary> {
        let summary = self.summary(status, layer);
        self.last_backlog = status.backlog_items;
        let allowance = match self.sent.as_ref().map(|sent| summary.difference_from(sent)) {
            None => Duration::MAX,
            Some(Difference::Negligible) => return None,
            Some(Difference::Minor) => SUMMARY_COST * (BURST / 2),
            Some(Difference::Major) => SUMMARY_COST * BURST,
        };
        if self.paid_until.since(now) >= allowance && now.since(self.sent_at) < SUMMARY_COST {
            return None;
        }
        self.paid_until = (self.paid_until.max(now) + SUMMARY_COST).min(now + SUMMARY_COST * (BURST + 1));
        self.sent = Some(summary.clone());
        self.sent_at = now;
        Some(summary)
    }

    pub(super) fn summary(&self, status: &StatusView, layer: &ServiceLayer) -> Summary {
        let cores = || status.peers.iter().filter(|peer| peer.role == Role::Core);
        let home = cores().find(|core| status.role == Role::Edge && core.connected);
        let is_cut_off = status.role == Role::Edge && home.is_none();
        let backlog = if is_cut_off || status.backlog_age_s >= STUCK_BACKLOG_S { status.backlog_items } else { 0 };
        let unlinked = cores().filter(|core| status.role == Role::Core && !core.connected);
        let is_read = layer.read_from_elsewhere().next().is_some();
        let mut losses = losses::unseen(layer.peek_storage());
        losses.truncate(MAX_LOSSES);
        Summary {
            backlog,
            backlog_age: Duration::from_secs_f64(status.backlog_age_s),
            is_draining: backlog > 0 && backlog < self.last_backlog,
            growth: if is_read { self.owed.growth() } else { Some(Growth::default()) },
            rate: self.accepted.rate(),
            buffer_percent: status.buffer.used_bytes.saturating_mul(100) / status.buffer.limit_bytes.max(1),
            rtt_ms: home.and_then(|home| home.rtt_ms),
            unlinked_cores: unlinked.map(|core| core.name.clone()).collect(),
            unseen_losses: status.unseen_losses,
            losses,
            warnings: status.warnings.len() as u64,
            first_warning: status.warnings.first().cloned(),
        }
    }
}
