//! What the status shows about peers and links.

use std::collections::BTreeMap;
use std::time::Duration;

use hourglass_model::ProviderName;
use hourglass_model::time::Time;
use hourglass_registry::Core;

use super::{Peer, Peers};
use crate::api::PeerView;
use crate::driver::PublicKey;
use crate::membership::{Member, Membership};
use crate::settings::Role;

/// A peer that was refused, and is still running, dials again well within this time.
const REFUSAL_MEMORY: Duration = Duration::from_secs(60);

/// The handshakes that failed for a reason which the provider's owner should know.
#[derive(Default)]
pub(super) struct Refusals {
    /// Why a core last refused us. It is cleared when any core accepts us.
    by_core: Option<String>,
    /// The members of which a second running copy was refused, and when.
    duplicates: BTreeMap<ProviderName, Time>,
    /// The members that share no wire format with us: when that was last seen, and the warning to show.
    incompatible: BTreeMap<PublicKey, (Time, String)>,
}

impl Refusals {
    /// Returns whether the warning differs from the last one.
    pub(super) fn note_refused(&mut self, warning: &str) -> bool {
        self.by_core.replace(warning.to_owned()).is_none_or(|last| last != warning)
    }

    pub(super) fn note_duplicate(&mut self, name: ProviderName, now: Time) {
        self.duplicates.insert(name, now);
    }

    pub(super) fn note_incompatible(&mut self, key: PublicKey, warning: String, now: Time) {
        self.incompatible.insert(key, (now, warning));
    }

    pub(super) fn is_incompatible(&self, key: PublicKey) -> bool {
        self.incompatible.contains_key(&key)
    }

    pub(super) fn on_link_up(&mut self, peer: &Peer) {
        self.incompatible.remove(&peer.key);
        if peer.role == Role::Core {
            self.by_core = None;
        }
    }
}

impl Peers {
    /// The members that this provider has had a link to, or should have one to. That leaves out the edges whose home
    /// is another core. `core` is this provider's part of the registry, if it is a core.
    pub(crate) fn views(&self, membership: &Membership, core: Option<&Core>, now: Time) -> Vec<PeerView> {
        let me = membership.name();
        let is_shown = |member: &&Member| {
            let name = &member.grant.name;
            let is_expected = match core {
                Some(core) => member.grant.role == Role::Core || core.home_of(name).is_none_or(|home| home == me),
                None => membership.home_name() == Some(name),
            };
            let has_met = self.get(name).is_some() || self.links.has_met(member.grant.key);
            name != me && !member.is_revoked() && (is_expected || has_met)
        };
        membership.directory().members().filter(is_shown).map(|member| self.view(member, now)).collect()
    }

    pub(crate) fn view(&self, member: &Member, now: Time) -> PeerView {
        let name = member.grant.name.clone();
        let (traffic, round_trip) = self.links.statistics(&name, member.grant.key);
        let connected = self.get(&name).is_some();
        let lost_at = self.links.last_failure(member.grant.key).filter(|_| !connected);
        PeerView {
            role: member.grant.role,
            connected,
            away_s: lost_at.map(|at| now.since(at).as_secs()),
            rtt_ms: round_trip.map(|trip| trip.as_micros() as f64 / 1000.0),
            sent_bytes: traffic.sent,
            received_bytes: traffic.received,
            name,
        }
    }

    pub(crate) fn refusal_warning(&self) -> Option<String> {
        self.refusals.by_core.clone()
    }

    pub(crate) fn incompatibility_warnings(&self, now: Time) -> impl Iterator<Item = String> {
        let recent = self.refusals.incompatible.values().filter(move |(at, _)| now.since(*at) < REFUSAL_MEMORY);
        recent.map(|(_, warning)| warning.clone())
    }

    pub(crate) fn duplicate_warnings(&self, now: Time) -> impl Iterator<Item = String> {
        let recent = self.refusals.duplicates.iter().filter(move |(_, at)| now.since(**at) < REFUSAL_MEMORY);
        recent.map(|(name, _)| format!("a second running copy of `{name}` was turned away; stop one of them"))
    }

    /// A warning for each core that this provider should be linked to, and is not.
    pub(crate) fn unreachable_core_warnings(&self, membership: &Membership) -> Vec<String> {
        let why = |key| self.dialer.last_error(key).map_or(String::new(), |error| format!(" ({error})"));
        if let Some(invite) = membership.identity().pending_invite() {
            let addresses = invite.addresses.join(" or ");
            return vec![format!(
                "not yet a member: the core that issued the invite has not answered at {addresses}{}",
                why(invite.issuer)
            )];
        }
        let is_missed = |name: &ProviderName| match self.is_core {
            true => self.get(name).is_none(),
            false => self.all().len() == 0 && membership.home_name() == Some(name),
        };
        let missed = membership.other_cores().map(|core| &core.grant).filter(|core| is_missed(&core.name));
        missed
            .map(|core| {
                format!("the core `{}` is out of reach{}; items wait until it is back", core.name, why(core.key))
            })
            .collect()
    }
}
