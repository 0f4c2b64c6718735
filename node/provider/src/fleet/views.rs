//! Describes the network's providers and their losses for the API.

use hourglass_model::ProviderName;
use hourglass_model::time::Time;
use hourglass_registry::Registry;
use hourglass_services::layer::ServiceLayer;
use hourglass_services::losses::{self, Loss};

use super::Fleet;
use super::last_heard::{Heard, News};
use super::summary::Summary;
use crate::api::{LossView, ProviderView, ProvidersView, StatusView, SummaryView};
use crate::membership::{Member, Membership};
use crate::peers::Peers;
use crate::settings::Role;

pub(crate) struct FleetViews<'a> {
    pub(crate) fleet: &'a Fleet,
    pub(crate) layer: &'a ServiceLayer,
    pub(crate) registry: &'a Registry,
    pub(crate) membership: &'a Membership,
    pub(crate) peers: &'a Peers,
    pub(crate) now: Time,
}

impl FleetViews<'_> {
    /// A core lists every member. An edge lists itself and its home.
    pub(crate) fn providers(&self, status: &StatusView) -> ProvidersView {
        let own = Heard::of(News::fresh(status.name.clone(), self.fleet.own_summary(status, self.layer)), self.now);
        let me = ProviderView {
            name: status.name.clone(),
            role: status.role,
            home: status.home.clone().filter(|_| status.role == Role::Edge),
            reachable: Some(true),
            away_s: None,
            rtt_ms: own.summary().rtt_ms,
            waiting: Some(own.waiting(false, self.now)),
            summary: Some(summary_view(own.summary())),
        };
        let others = self.others().map(|member| self.provider(member));
        ProvidersView { whole_network: self.membership.is_core(), providers: [me].into_iter().chain(others).collect() }
    }

    fn others(&self) -> impl Iterator<Item = &Member> {
        let membership = self.membership;
        membership.directory().members().filter(move |member| {
            let name = &member.grant.name;
            let is_shown = membership.is_core() || membership.home_name() == Some(name);
            is_shown && name != membership.name() && !member.is_revoked()
        })
    }

    fn provider(&self, member: &Member) -> ProviderView {
        let name = &member.grant.name;
        let link = self.peers.view(member, self.now);
        let reachable = self.is_reachable(name);
        let is_away = reachable == Some(false);
        let heard = self.fleet.last_heard.get(name);
        let silence = heard.and_then(|heard| heard.silence(self.now));
        // The summary of a provider that has only just returned is on its way.
        let is_current = |heard: &&Heard| is_away || (reachable.is_some() && heard.silence(self.now).is_none());
        let reported_rtt_ms = heard.and_then(|heard| heard.summary().rtt_ms).filter(|_| reachable == Some(true));
        ProviderView {
            name: name.clone(),
            role: member.grant.role,
            home: self.registry.core().and_then(|core| core.home_of(name)).cloned(),
            reachable,
            away_s: silence.map(|silence| silence.as_secs()).or(link.away_s).filter(|_| is_away),
            rtt_ms: if link.connected { link.rtt_ms } else { reported_rtt_ms },
            waiting: heard.filter(is_current).map(|heard| heard.waiting(is_away, self.now)),
            summary: heard.map(|heard| summary_view(heard.summary())),
        }
    }

    /// `None` for an edge whose home is out of reach, since the edge may well be linked there.
    pub(crate) fn is_reachable(&self, name: &ProviderName) -> Option<bool> {
        if self.peers.get(name).is_some() {
            return Some(true);
        }
        let core = self.registry.core();
        match core.and_then(|core| Some((core, core.home_of(name)?))) {
            Some((core, home)) if home != self.membership.name() => self.peers.get(home).map(|_| core.reaches(name)),
            _ => Some(false),
        }
    }

    /// This provider's losses, and the latest unseen ones of the others. The unseen come first, the latest first.
    pub(crate) fn losses(&self) -> Vec<LossView> {
        let me = self.membership.name();
        let storage = self.layer.peek_storage();
        let mut views = Vec::from_iter(losses::unseen(storage).iter().map(|loss| loss_view(me, loss, false)));
        for name in self.others().map(|member| &member.grant.name) {
            let reported = self.fleet.last_heard.get(name).into_iter().flat_map(|heard| &heard.summary().losses);
            views.extend(reported.map(|loss| loss_view(name, loss, false)));
        }
        views.sort_unstable_by_key(|view| std::cmp::Reverse((view.last, view.id)));
        views.extend(losses::seen(storage).iter().map(|loss| loss_view(me, loss, true)));
        views
    }
}

fn summary_view(summary: &Summary) -> SummaryView {
    SummaryView {
        items_a_second: if summary.rate.is_finite() { summary.rate } else { 0.0 },
        buffer_percent: summary.buffer_percent,
        unseen_losses: summary.unseen_losses,
        unlinked_cores: summary.unlinked_cores.clone(),
        warnings: summary.warnings,
        warning: summary.first_warning.clone(),
    }
}

fn loss_view(provider: &ProviderName, loss: &Loss, seen: bool) -> LossView {
    let circuit = loss.subject.circuit.as_ref();
    LossView {
        provider: provider.clone(),
        id: loss.id,
        circuit: circuit.map(|(id, _)| id.to_string()),
        circuit_name: circuit.and_then(|(_, name)| name.clone()),
        producer: loss.subject.producer.clone(),
        reason: loss.subject.reason.clone(),
        first: loss.first,
        last: loss.last,
        lost: loss.items,
        uncounted: loss.has_uncounted,
        seen,
    }
}
