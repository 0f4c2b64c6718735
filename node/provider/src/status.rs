//! The provider's status: its counters, and warnings about what its owner should fix.

use std::time::Duration;

use hourglass_circuit_manager::Manager;
use hourglass_model::format_size;
use hourglass_model::time::Now;
use hourglass_registry::Registry;
use hourglass_services::layer::{DropCause, Full, ServiceLayer};
use hourglass_services::losses::{self, Loss};

use crate::api::{BufferView, HolderView, KeysView, PeerView, Problem, ProblemKind, StatusView, UnreadView};
use crate::membership::Membership;
use crate::peers::Peers;
use crate::pressure::{buffer_warning, keys_warning};
use crate::proxy_health::ProxyHealth;
use crate::rollbacks::Rollbacks;
use crate::settings::{Role, Settings};
use crate::views::Views;

/// A whole fleet of devices may have the same mistake. The log names them all.
const MAX_ZONE_WARNINGS: usize = 5;

/// The most entries that a list or a warning names.
const NAMED: usize = 5;

/// The parts that the status describes. It changes none of them: the service layer is borrowed mutably only because
/// measuring it reads from its storage.
pub(crate) struct Status<'a> {
    pub(crate) settings: &'a Settings,
    pub(crate) now: Now,
    pub(crate) layer: &'a mut ServiceLayer,
    pub(crate) registry: &'a Registry,
    pub(crate) manager: &'a Manager,
    pub(crate) membership: &'a Membership,
    pub(crate) peers: &'a Peers,
    pub(crate) views: &'a Views,
    pub(crate) rollbacks: &'a Rollbacks,
    pub(crate) proxy_health: &'a ProxyHealth,
}

impl Status<'_> {
    pub(crate) fn view(&mut self) -> StatusView {
        let backlog = self.layer.backlog();
        let buffer = self.buffer_view();
        let idempotency_keys = self.keys_view();
        let relayed_age = self.layer.relayed_age();
        let backlog_age = self.layer.backlog_age();
        let gap_counts = self.layer.gap_counts(None);
        let losses = losses::unseen(self.layer.peek_storage());
        let peers = self.peers.views(self.membership, self.registry.core(), self.now.time);
        // The order matters, because `$health` carries only the first warning. Current problems come first, then those
        // that have happened. Absent edges come last, since a fleet nearly always has one.
        let mut warnings = self.current_warnings(&buffer, &idempotency_keys);
        warnings.extend(self.circuit_warnings());
        warnings.extend(loss_warning(&losses));
        warnings.extend(self.drop_warnings(&buffer));
        warnings.extend(self.proxy_health.warnings(self.now.wall));
        warnings.extend(self.layer.zone_warnings().take(MAX_ZONE_WARNINGS));
        let (rejected_items, has_recently_rejected) = self.layer.rejected_items();
        warnings.extend(has_recently_rejected.then(|| {
            format!(
                "MQTT messages that can never be accepted were rejected, {rejected_items} so far; an admin sees them, and \
                 why, with `hourglass subscribe '$rejected' --from start`"
            )
        }));
        warnings.extend(self.absence_warning(&peers));
        StatusView {
            name: self.membership.name().clone(),
            role: self.membership.role(),
            version: env!("CARGO_PKG_VERSION"),
            member: self.membership.has_joined(),
            addresses: self.membership.advertised_addresses().to_vec(),
            home: self.membership.home_name().cloned(),
            backlog_items: backlog.owed,
            relayed_items: backlog.relayed,
            unclaimed_items: backlog.unclaimed,
            unacked_items: backlog.unacknowledged,
            backlog_age_s: backlog_age.as_millis() as f64 / 1000.0,
            relayed_age_s: relayed_age.as_millis() as f64 / 1000.0,
            accepted_items: self.layer.accepted_items(),
            dropped_items: self.layer.dropped_items(),
            gaps: gap_counts.gaps,
            lost_items: gap_counts.items,
            unseen_losses: losses.len() as u64,
            rejected_items,
            discarded_items: self.proxy_health.discards().total(),
            discarded: self.proxy_health.discards().views(),
            peers,
            warnings,
            buffer,
            idempotency_keys,
        }
    }

    fn buffer_view(&mut self) -> BufferView {
        let report = self.layer.buffer_report();
        let holders = self.layer.holders().into_iter().take(NAMED).map(|(circuit, owner, bytes)| {
            let owner = owner.or_else(|| self.manager.owner(circuit).cloned());
            let (manager, name) =
                owner.map_or((self.membership.name().clone(), None), |owner| (owner.manager, owner.name));
            HolderView { circuit: circuit.to_string(), name, manager, bytes }
        });
        let unread = report.unread.into_iter().take(NAMED);
        BufferView {
            used_bytes: self.layer.used_bytes(),
            limit_bytes: self.settings.buffer_limit,
            held_bytes: report.held_bytes,
            full_in_s: report.full_in.map(whole_seconds),
            when_full: self.settings.when_full.to_string(),
            held_by: holders.collect(),
            unread: unread
                .map(|it| UnreadView { service: it.service, topic: it.topic, store: it.is_store, bytes: it.bytes })
                .collect(),
        }
    }

    fn keys_view(&mut self) -> KeysView {
        let count = self.layer.key_count();
        let limit = self.settings.max_idempotency_keys as u64;
        if count < limit / 2 {
            return KeysView { count, limit, largest_holder: None, full_in_s: None };
        }
        let largest_holder = self.layer.largest_key_holder().cloned();
        KeysView { count, limit, largest_holder, full_in_s: self.layer.keys_full_in().map(whole_seconds) }
    }

    /// Names the edges whose home is this core, and that are not connected.
    fn absence_warning(&self, peers: &[PeerView]) -> Option<String> {
        let core = self.registry.core()?;
        let is_away = |peer: &&PeerView| {
            !peer.connected && core.home_of(&peer.name).is_some_and(|it| it == self.membership.name())
        };
        let away = peers.iter().filter(|peer| peer.role == Role::Edge).filter(is_away);
        let away = Vec::from_iter(away.map(|peer| format!("`{}`", peer.name)));
        let more = if away.len() > NAMED { format!(" and {} more", away.len() - NAMED) } else { String::new() };
        let named = away.chunks(NAMED).next()?.join(", ");
        Some(format!(
            "out of reach: {named}{more}; readings wait there, so check the link, or `hourglass revoke` an edge that is \
             gone for good"
        ))
    }

    fn circuit_warnings(&self) -> Vec<String> {
        let failures = self.layer.failures().take(NAMED).map(|(circuit, cause)| {
            format!(
                "circuit {circuit} has failed: {cause}; delete it at its manager, and open it again once that is fixed"
            )
        });
        let stranded = self.manager.stranded(self.membership).take(NAMED).map(|(circuit, host)| {
            format!(
                "circuit {circuit} had an operator at `{host}`, which was revoked; delete it, and open it again without \
                 that provider"
            )
        });
        failures.chain(stranded).collect()
    }

    fn drop_warnings(&self, buffer: &BufferView) -> impl Iterator<Item = String> {
        let limit = format_size(buffer.limit_bytes);
        let oldest = self.layer.recently_dropped(DropCause::BufferFull).map(|count| {
            format!(
                "{count} readings have been dropped from the full buffer, and their circuits get gaps; raise \
                 --buffer-limit from {limit}, or use --when-full refuse"
            )
        });
        let unread = self.layer.recently_dropped(DropCause::Unread).map(|count| {
            format!(
                "{count} readings of MQTT topics that no circuit reads have been dropped from the full buffer; \
                 subscribe to them, or raise --buffer-limit from {limit}"
            )
        });
        oldest.into_iter().chain(unread)
    }

    fn current_warnings(&self, buffer: &BufferView, keys: &KeysView) -> Vec<String> {
        let mut warnings = Vec::from_iter(self.peers.refusal_warning());
        warnings.extend_from_slice(self.rollbacks.warnings());
        warnings.extend(self.peers.incompatibility_warnings(self.now.time));
        warnings.extend(self.peers.unreachable_core_warnings(self.membership));
        warnings.extend(self.views.warnings(self.layer, self.manager));
        let lacks_parent = self.membership.has_joined() && self.membership.parent_key().is_none();
        if let Some(parent) = self.settings.parent.as_ref().filter(|_| lacks_parent) {
            warnings.push(format!(
                "the parent `{parent}` is no core of this network, so nothing is merged there; fix --parent"
            ));
        }
        if self.layer.is_draining() {
            let me = self.membership.name();
            warnings.push(format!(
                "this provider is drained, and takes no operators; `hourglass drain {me} --undo` on a core ends that"
            ));
        }
        if self.layer.is_short_of_memory() {
            let limit = format_size(self.settings.hosting.operator_memory);
            warnings.push(format!(
                "operators hold more than --max-operator-memory of {limit}, so it takes no more; move some, or raise it"
            ));
        }
        if self.layer.is_short_of_disk() {
            warnings.push(Full::Disk.to_string());
        }
        warnings.extend(buffer_warning(buffer, self.layer.was_recently_full()));
        warnings.extend(keys_warning(keys));
        if let Some((circuit, owner)) =
            self.layer.recently_refusing_circuit().and_then(|id| Some((id, self.layer.owner_of(id)?)))
        {
            warnings.push(format!(
                "circuit {circuit} of `{}` is at the limit of its own `buffer`, and has a producer refused until it \
                 drains or is deleted",
                owner.manager
            ));
        }
        if self.now.wall_suspect {
            warnings.push(format!(
                "the clock reads {}, which is wrong, so items get `time_suspect`; set the clock",
                self.now.wall
            ));
        }
        warnings.extend(self.peers.duplicate_warnings(self.now.time));
        warnings
    }
}

/// Names the latest gap that nobody has seen. Dropped readings have a warning of their own, which says how to keep them.
fn loss_warning(unseen: &[Loss]) -> Option<String> {
    let (loss, (id, name)) = unseen.iter().find_map(|loss| Some((loss, loss.subject.circuit.as_ref()?)))?;
    let whose = loss.subject.producer.as_ref().map_or(String::new(), |producer| format!(" from `{producer}`"));
    let circuit = name.as_ref().map_or(id.to_string(), |name| format!("`{name}`"));
    Some(format!(
        "readings were lost{whose} at {} ({}), in circuit {circuit}; run `hourglass losses` to list all losses, \
         and `hourglass losses --seen` to clear this warning",
        loss.last, loss.subject.reason
    ))
}

/// Checks that items would be accepted. A provider that is cut off from the network is still ready, since it buffers.
pub(crate) fn check_readiness(layer: &ServiceLayer) -> Result<(), Problem> {
    let cause = if layer.is_short_of_disk() {
        "the disk is full"
    } else if layer.was_recently_full() {
        "the buffer is full"
    } else {
        return Ok(());
    };
    Err(ProblemKind::Unavailable.because(format!("{cause}; `hourglass status` says how to fix it")))
}

/// Rounds up, so that zero seconds left means already full.
fn whole_seconds(duration: Duration) -> u64 {
    duration.as_secs_f64().ceil() as u64
}
