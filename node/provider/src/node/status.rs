//! How the provider is doing, and what its owner should mend.

use std::time::Duration;

use hourglass_model::format_size;
use hourglass_services::layer::{DropCause, Full, LOSS_MEMORY, Loss, Losses};

use super::Node;
use crate::api::{BufferView, HolderView, KeysView, PeerView, Problem, ProblemKind, StatusView, UnreadView};
use crate::membership::Member;
use crate::pressure::{buffer_warning, keys_warning};
use crate::settings::Role;

/// How many of a kind a list or a warning names.
const NAMED: usize = 5;
/// A peer that was turned away, and is still running, dials again well within this.
const REFUSAL_MEMORY: Duration = Duration::from_secs(60);

impl Node {
    pub(super) fn status(&mut self) -> StatusView {
        let backlog = self.layer.backlog();
        let buffer = self.buffer_view();
        let idempotency_keys = self.keys_view();
        let relayed_age = self.layer.relayed_age();
        let (backlog_age, losses) = (self.layer.backlog_age(), self.layer.losses(None));
        let members = self.around.directory.members().filter(|member| self.is_peer(member));
        let peers = Vec::from_iter(members.map(|member| self.peer_view(member)));
        let mut warnings = self.warnings(&buffer, &idempotency_keys);
        // In a fleet some edge is nearly always away, and `$health` carries only the first warning.
        // What is told for an hour after it happened must not hide what is wrong now, either.
        warnings.extend(self.circuit_warnings(&losses).into_iter().chain(self.intake_warnings(&buffer)));
        warnings.extend(self.discards.warnings(self.now.wall));
        let (rejected_items, has_lately_rejected) = self.layer.rejected_items();
        warnings.extend(has_lately_rejected.then(|| {
            format!(
                "MQTT messages that can never be accepted were rejected, {rejected_items} so far; an admin sees them, and \
                 why, with `hourglass subscribe '$rejected' --from start`"
            )
        }));
        warnings.extend(self.absence_warning(&peers));
        let identity = &self.around.identity;
        StatusView {
            name: identity.name.clone(),
            role: identity.role,
            version: env!("CARGO_PKG_VERSION"),
            member: identity.pending_invite().is_none(),
            addresses: self.around.addresses.advertised.clone(),
            home: identity.home.clone(),
            backlog_items: backlog.owed,
            relayed_items: backlog.relayed,
            unclaimed_items: backlog.unclaimed,
            unacked_items: backlog.unacknowledged,
            backlog_age_s: backlog_age.as_millis() as f64 / 1000.0,
            relayed_age_s: relayed_age.as_millis() as f64 / 1000.0,
            accepted_items: self.layer.accepted_items(),
            dropped_items: self.layer.dropped_items(),
            gaps: losses.gaps,
            lost_items: losses.items,
            rejected_items,
            discarded_items: self.discards.total(),
            discarded: self.discards.views(),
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
            let (manager, name) = owner.map_or((self.me().clone(), None), |owner| (owner.manager, owner.name));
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
        let (count, limit) = (self.layer.key_count(), self.settings.max_idempotency_keys as u64);
        if count < limit / 2 {
            return KeysView { count, limit, largest_holder: None, full_in_s: None };
        }
        let largest_holder = self.layer.largest_key_holder().cloned();
        KeysView { count, limit, largest_holder, full_in_s: self.layer.keys_full_in().map(whole_seconds) }
    }

    /// Being cut off is no reason to be unready: items are accepted all the same.
    pub(super) fn check_readiness(&self) -> Result<(), Problem> {
        let cause = match () {
            () if self.layer.is_short_of_disk() => "the disk is full",
            () if self.layer.was_lately_full() => "the buffer is full",
            () => return Ok(()),
        };
        Err(ProblemKind::Unavailable.because(format!("{cause}; `hourglass status` says how to mend it")))
    }

    /// Of the edges that are at home here.
    fn absence_warning(&self, peers: &[PeerView]) -> Option<String> {
        let core = self.registry.core()?;
        let is_away = |peer: &&PeerView| !peer.connected && core.home_of(&peer.name).is_some_and(|it| it == self.me());
        let away = peers.iter().filter(|peer| peer.role == Role::Edge).filter(is_away);
        let away = Vec::from_iter(away.map(|peer| format!("`{}`", peer.name)));
        let more = if away.len() > NAMED { format!(" and {} more", away.len() - NAMED) } else { String::new() };
        let named = away.chunks(NAMED).next()?.join(", ");
        Some(format!(
            "out of reach: {named}{more}; readings wait there, so check the link, or `hourglass revoke` an edge that is \
             gone for good"
        ))
    }

    fn circuit_warnings(&self, losses: &Losses) -> Vec<String> {
        let failures = self.layer.failures().take(NAMED).map(|(circuit, cause)| {
            format!("circuit {circuit} has failed: {cause}; delete it at its manager, and open it again once mended")
        });
        let stranded = self.manager.stranded(&self.around).take(NAMED).map(|(circuit, host)| {
            format!(
                "circuit {circuit} had an operator at `{host}`, which was revoked; delete it, and open it again without \
                 that provider"
            )
        });
        let is_recent = |loss: &&Loss| {
            self.now.wall.as_micros().abs_diff(loss.reported.as_micros()) < LOSS_MEMORY.as_micros() as u64
        };
        let gap = losses.latest.last().filter(is_recent).filter(|loss| self.manager.owner(loss.circuit).is_some());
        let gap = gap.map(|Loss { circuit, reported, producer, gap }| {
            let (reason, whose) = (gap.reason.as_str(), producer.as_ref().map(|it| format!(" from `{it}`")));
            let whose = whose.unwrap_or_default();
            format!("readings were lost{whose} at {reported} ({reason}); `hourglass circuits {circuit}` lists the gaps")
        });
        failures.chain(stranded).chain(gap).collect()
    }

    fn intake_warnings(&self, buffer: &BufferView) -> impl Iterator<Item = String> {
        let limit = format_size(buffer.limit_bytes);
        let oldest = self.layer.recently_dropped(DropCause::BufferFull).map(|count| {
            format!(
                "{count} readings have been dropped from the full buffer, and their circuits get gaps; raise \
                 --buffer-limit from {limit}, or use --when-full refuse"
            )
        });
        let unread = self.layer.recently_dropped(DropCause::Unread).map(|count| {
format!(
                "{count} readings of MQTT topics that no circuit reads have been dropped from the full buffer; subscribe \
                 to them, or raise --buffer-limit from {limit}"
)
});
        let troubles = self.proxy_troubles.iter().map(|(subject, trouble)| format!("{subject}: {trouble}"));
        oldest.into_iter().chain(unread).chain(troubles)
    }

    /// Those that this provider has a link to, or should have: an edge that is at home elsewhere is not its concern.
    fn is_peer(&self, member: &Member) -> bool {
        let (name, me) = (&member.grant.name, self.me());
        let is_expected = match self.registry.core() {
            Some(core) => member.grant.role == Role::Core || core.home_of(name).is_none_or(|home| home == me),
            None => self.around.identity.home.as_ref() == Some(name),
        };
        name != me
            && !member.is_revoked()
            && (is_expected || self.links.id_of(name).is_some() || self.links.has_met(member.grant.key))
    }

    fn peer_view(&self, member: &Member) -> PeerView {
        let name = member.grant.name.clone();
        let (traffic, round_trip) = self.links.measures(&name, member.grant.key);
        let connected = self.links.id_of(&name).is_some();
        let lost_at = self.links.last_failure(member.grant.key).filter(|_| !connected);
        PeerView {
            role: member.grant.role,
            connected,
            away_s: lost_at.map(|at| self.now.time.since(at).as_secs()),
            rtt_ms: round_trip.map(|trip| trip.as_micros() as f64 / 1000.0),
            sent_bytes: traffic.sent,
            received_bytes: traffic.received,
            name,
        }
    }

    fn warnings(&self, buffer: &BufferView, keys: &KeysView) -> Vec<String> {
        let mut warnings: Vec<String> = self.refusal.iter().chain(&self.notes).cloned().collect();
        let mismatched = self.mismatched.values().filter(|(at, _)| self.now.time.since(*at) < REFUSAL_MEMORY);
        warnings.extend(mismatched.map(|(_, warning)| warning.clone()).chain(self.reach_warnings()));
        warnings.extend(self.view_warnings());
        let is_member = self.around.identity.pending_invite().is_none();
        if let Some(parent) = self.settings.parent.as_ref().filter(|_| is_member && self.parent_key().is_none()) {
            warnings.push(format!(
                "the parent `{parent}` is no core of this network, so nothing is merged there; mend --parent"
            ));
        }
        if self.layer.is_draining() {
            let me = self.me();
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
        warnings.extend(buffer_warning(buffer, self.layer.was_lately_full()));
        warnings.extend(keys_warning(keys));
        if let Some((circuit, owner)) =
            self.layer.lately_refusing_circuit().and_then(|id| Some((id, self.layer.owner_of(id)?)))
        {
            warnings.push(format!("circuit {circuit} of `{}` is at the limit of its own `buffer`, and has a producer refused until it drains or is deleted", owner.manager));
        }
        if self.now.wall_suspect {
            warnings.push(format!(
                "the clock reads {}, which is wrong, so items get `time_suspect`; set the clock",
                self.now.wall
            ));
        }
        let twins = self.twins.iter().filter(|(_, at)| self.now.time.since(**at) < REFUSAL_MEMORY);
        warnings.extend(
            twins.map(|(name, _)| format!("a second running copy of `{name}` was turned away; stop one of them")),
        );
        warnings
    }

    fn reach_warnings(&self) -> Vec<String> {
        let why = |key| self.dialer.trouble(key).map_or(String::new(), |trouble| format!(" ({trouble})"));
        if let Some(invite) = self.around.identity.pending_invite() {
            let addresses = invite.addresses.join(" or ");
            return vec![format!(
                "not yet a member: the core that issued the invite has not answered at {addresses}{}",
                why(invite.issuer)
            )];
        }
        let cores = self.around.directory.cores().filter(|core| core.grant.name != *self.me());
        let missed = cores.filter(|core| match self.is_core() {
            true => self.links.id_of(&core.grant.name).is_none(),
            false => {
                self.links.linked().next().is_none() && self.around.identity.home.as_ref() == Some(&core.grant.name)
            }
        });
        missed
            .map(|core| {
                format!(
                    "the core `{}` is out of reach{}; items wait until it is back",
                    core.grant.name,
                    why(core.grant.key)
                )
            })
            .collect()
    }
}

/// Rounded up, so that only what is full has no time left.
fn whole_seconds(duration: Duration) -> u64 {
    duration.as_secs_f64().ceil() as u64
}
