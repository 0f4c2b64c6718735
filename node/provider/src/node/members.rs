//! Spreading what is known of the members, and acting on it.

use hourglass_model::ProviderName;
use hourglass_model::entry::GapReason;
use hourglass_services::layer::ManagerSetback;

use super::Node;
use crate::links::Linked;
use crate::membership::{Member, Stranger, Whereabouts};
use crate::seam::{Output, PublicKey};
use crate::settings::Role;
use crate::wire::Control;

impl Node {
    pub(super) fn take_up_membership(&mut self) {
        let identity = self.around.identity.clone();
        // The identity outlasts a failed journal write, and the gaps that were written with it do not.
        if identity.is_readmission_unsaved(self.layer.peek_storage()) {
            self.report_readmission();
        }
        identity.save(self.layer.storage());
        for grant in &identity.chain {
            self.around.directory.merge(Member::new(grant.clone()), self.layer.storage());
        }
        if identity.replaces_member {
            self.layer.note_replacing_member();
        }
        if identity.pending_invite().is_none() {
            self.outputs.push_back(Output::Admitted);
        }
        self.state_whereabouts();
        for member in
            self.around.directory.members().filter(|member| member.is_revoked() && member.grant.name != identity.name)
        {
            self.layer.note_revoked(&member.grant.name, member.owed.as_ref());
        }
        self.update_cores();
        if !self.is_core() {
            let home = identity.home.and_then(|home| self.around.directory.get(&home)).map(|home| home.grant.key);
            self.dialer.seek(self.now.time, self.parent_key().or(home));
        }
    }

    /// Tells this provider's circuits what they may have missed while it was revoked.
    pub(super) fn report_readmission(&mut self) {
        // Their hosts dropped the stages and their cursors.
        self.manager.circuits_with_stages().into_iter().for_each(|circuit| self.layer.report_setback(circuit));
        // And no provider keeps the name of a producer for one that is revoked.
        for circuit in self.manager.circuits().filter(|circuit| self.manager.takes_newcomers(*circuit)) {
            self.layer.report_circuit_gap(circuit, None, GapReason::Revoked);
        }
    }

    /// An edge would rather be at home on its parent, which its digests go to anyway.
    pub(super) fn parent_key(&self) -> Option<PublicKey> {
        let parent = self.around.directory.get(self.settings.parent.as_ref()?)?;
        parent.is_live_core().then_some(parent.grant.key)
    }

    /// Only a core itself says where it is, and it outbids whatever it said before a restore.
    pub(super) fn state_whereabouts(&mut self) {
        let own = self
            .around
            .directory
            .get(self.me())
            .filter(|own| self.is_core() && own.grant.key == self.around.signer.key());
        let Some(own) = own.cloned() else { return };
        let (advertised, aliases) = (self.around.addresses.advertised.clone(), self.around.addresses.aliases.clone());
        let mut whereabouts =
            Whereabouts { advertised, aliases, parent: self.settings.parent.clone(), ..own.whereabouts };
        if whereabouts != own.whereabouts {
            whereabouts.version = whereabouts.version.saturating_add(1);
            self.around.directory.merge(Member { whereabouts, ..own }, self.layer.storage());
        }
    }

    pub(super) fn introduce_members(&mut self, peer: &Linked) {
        if self.is_core() {
            let directory = &self.around.directory;
            let members = match peer.role {
                Role::Core => directory.members().cloned().collect(),
                Role::Edge => directory.concerning_edges().cloned().collect(),
            };
            self.tell_members(peer, members);
        }
    }

    fn tell_members(&mut self, peer: &Linked, mut members: Vec<Member>) {
        members.retain(|member| peer.role == Role::Core || member.concerns_edges());
        if !members.is_empty() {
            self.tell(&peer.name, Control::Members(members));
        }
    }

    pub(super) fn on_members(&mut self, members: Vec<Member>) {
        members.into_iter().for_each(|member| self.around.directory.merge_from_core(member, self.layer.storage()));
        self.state_whereabouts();
        self.spread_member_changes();
    }

    pub(super) fn spread_member_changes(&mut self) {
        let changed = self.around.directory.take_changed();
        let (mut members, mut cores_changed) = (Vec::new(), false);
        for (name, before) in changed {
            let Some(member) = self.around.directory.get(&name).cloned() else { continue };
            cores_changed |= member.grant.role == Role::Core || before.as_ref().is_some_and(Member::is_live_core);
            if before.as_ref().is_some_and(|before| before.grant.key != member.grant.key) {
                self.layer.note_setback_of(&name, ManagerSetback::Replaced);
                // It has none of the parts that it was given, so it will not ask after them.
                self.manager.on_reconnected(Some(&name));
            }
            if name != *self.me() {
                self.act_on(&member, before.is_some_and(|before| before.is_revoked()));
            }
            members.push(member);
        }
        if self.is_core() && !members.is_empty() {
            for peer in self.links.linked().cloned().collect::<Vec<_>>() {
                self.tell_members(&peer, members.clone());
            }
        }
        if cores_changed {
            // With its journal lost, a provider that knew only cores that have since gone could reach none.
            self.layer.storage().checkpoint();
            self.update_cores();
            self.tell_edges_of_reach(self.links.linked().cloned().collect());
        }
    }

    fn act_on(&mut self, member: &Member, was_revoked: bool) {
        let name = &member.grant.name;
        if let Some((id, key)) = self.links.id_of(name).zip(self.links.to(name).map(|connection| connection.key)) {
            if member.is_revoked() {
                self.refuse(id, &Stranger::Revoked(name.clone()).to_string(), true);
            } else if key != member.grant.key {
                self.refuse(id, &format!("`{name}` was invited again and now has another key"), true);
            }
        }
        match (was_revoked, member.is_revoked()) {
            (false, true) => self.layer.note_revoked(name, member.owed.as_ref()),
            (true, false) => self.layer.note_readmitted(name),
            _ => {}
        }
        if let Some(core) = self.registry.core_mut().filter(|_| member.is_revoked()) {
            core.forget(name);
        }
    }

    /// Only a core that has joined knows who is there, so an edge asks its home.
    pub(super) fn call_roll(&mut self, asker: &ProviderName) {
        // This provider counts as having heard everything, but with a failing disk a crash would make it forget.
        let may_forget = self.layer.peek_storage().is_failing();
        // A core that has gone back may have lost its record of a member.
        let may_lack_members = self.is_core() && self.layer.has_lately_gone_back();
        if self.around.identity.pending_invite().is_some() || may_forget || may_lack_members {
            return;
        }
        let members = self.around.directory.members().filter(|member| !member.is_revoked());
        match self.registry.core().map(|core| core.call_roll(asker, members.map(|member| &member.grant.name))) {
            None => self.around.identity.home.clone().into_iter().for_each(|home| self.tell(&home, Control::RollCall)),
            Some(Some(age)) if asker == self.me() => self.layer.on_roll(age),
            Some(Some(age)) => self.tell(asker, Control::Roll(age)),
            Some(None) => {}
        }
    }

    pub(super) fn reaches_every_core(&self) -> bool {
        self.registry.core().is_some_and(|core| core.reaches_every_core())
    }

    /// A core that is cut off from another may not hear that a revoked member is back, and so neither may its edges.
    pub(super) fn tell_edges_of_reach(&mut self, peers: Vec<Linked>) {
        for edge in peers.iter().filter(|peer| peer.role == Role::Edge && peer.keeps_revocations) {
            self.tell(&edge.name, Control::ReachesEveryCore(self.reaches_every_core()));
        }
    }

    /// The roll call must not count that member as having heard anything. With `tells_cores`, the word is passed on.
    pub(super) fn note_failing_disk(&mut self, member: &ProviderName, tells_cores: bool) {
        if let Some(core) = self.registry.core_mut() {
            core.interrupt_attendance(member);
        }
        let cores = self.links.linked().filter(|peer| tells_cores && peer.role == Role::Core && peer.keeps_revocations);
        for core in Vec::from_iter(cores.map(|peer| peer.name.clone())) {
            self.tell(&core, Control::FailingDisk(member.clone()));
        }
    }

    /// Until its invite is taken, a provider dials only the core that issued it.
    fn update_cores(&mut self) {
        let me = &self.around.identity.name;
        let others = || self.around.directory.cores().filter(|core| core.grant.name != *me);
        self.layer.set_other_cores(others().map(|core| core.grant.name.clone()).collect());
        let with_addresses = |core: &Member| match &self.around.identity.issuer {
            Some(issuer) if issuer.0 == core.grant.key && core.whereabouts.advertised.is_empty() => issuer.clone(),
            _ => (core.grant.key, core.whereabouts.advertised.clone()),
        };
        let cores: Vec<_> = others().map(with_addresses).collect();
        let issuer = self.around.identity.pending_invite().map(|invite| [(invite.issuer, invite.addresses)]);
        self.dialer.set_cores(self.now.time, issuer.as_ref().map_or(&cores[..], |issuer| issuer));
        if let Some(core) = self.registry.core_mut() {
            core.set_core_count(cores.len() + 1 + usize::from(issuer.is_some()));
            self.outputs.push_back(Output::Cores(cores));
        }
    }
}
