//! The way from here to any provider, for flows and for the letters between a circuit's manager and its parts.
//!
//! An edge has only its home. Cores are all linked, and reach an edge through its home.

use hourglass_circuit_manager::{Order, Report};
use hourglass_hcdl::ProviderName;
use hourglass_registry::Registry;

use super::Node;
use crate::links::{Linked, Links};
use crate::settings::Role;
use crate::wire::{Control, Letter, Text};

fn next_hop(links: &Links, registry: &Registry, to: &ProviderName) -> Option<ProviderName> {
    let is_linked = |name: &&ProviderName| links.id_of(name).is_some();
    match registry.core() {
        Some(core) => Some(to).filter(is_linked).or_else(|| core.home_of(to).filter(is_linked)).cloned(),
        None => links.linked().next().map(|home| home.name.clone()),
    }
}

impl Node {
    pub(super) fn update_routes(&mut self) {
        let next_hop = |to: &ProviderName| next_hop(&self.links, &self.registry, to);
        let (all, moved) = (std::mem::take(&mut self.routes_changed), std::mem::take(&mut self.moved_edges));
        if all || !moved.is_empty() {
            self.layer.reroute((!all).then_some(&moved), &next_hop);
            self.layer.ask_again_soon(|manager| all || moved.contains(manager));
        }
        self.layer.route_newcomers(&next_hop);
    }

    /// An edge is on the way to nobody else.
    pub(super) fn note_link_change(&mut self, peer: &Linked) {
        match peer.role {
            Role::Core => self.routes_changed = true,
            Role::Edge => _ = self.moved_edges.insert(peer.name.clone()),
        }
    }

    pub(super) fn post(&mut self, to: &ProviderName, text: Text) {
        if to == self.me() {
            self.mail.push_back(text);
        } else {
            self.forward(Letter { from: self.me().clone(), to: to.clone(), text }, true);
        }
    }

    pub(super) fn on_letter(&mut self, peer: &Linked, letter: Letter) {
        if (peer.role == Role::Edge && letter.from != peer.name) || self.around.directory.is_revoked(&letter.from) {
            return;
        }
        if letter.to == *self.me() {
            self.read_letter(&letter.from, letter.text);
        } else if self.is_core() {
            // A letter passes between cores once, so it cannot go round while they disagree about an edge's home.
            self.forward(letter, peer.role == Role::Edge);
        }
    }

    fn forward(&mut self, letter: Letter, via_cores: bool) {
        match next_hop(&self.links, &self.registry, &letter.to).filter(|hop| via_cores || *hop == letter.to) {
            Some(hop) => self.tell(&hop, Control::Letter(Box::new(letter))),
            None => self.return_to_sender(letter),
        }
    }

    /// Only an assignment is answered, so that a set-up fails at once rather than wait. The rest is asked for again.
    fn return_to_sender(&mut self, letter: Letter) {
        let Text::Order(Order::Assign(assignment)) = letter.text else { return };
        let is_member =
            !self.is_core() || self.around.directory.get(&letter.to).is_some_and(|member| !member.is_revoked());
        let fault = if is_member { "it is out of reach" } else { "it is not a member of this network" };
        let text = Text::Report(Report { fault: Some(fault.to_owned()), ..Report::new(assignment.circuit) });
        if letter.from == *self.me() {
            self.read_letter(&letter.to, text);
        } else {
            self.forward(Letter { from: letter.to, to: letter.from, text }, true);
        }
    }

    pub(super) fn read_letter(&mut self, from: &ProviderName, text: Text) {
        match text {
            Text::Order(order) => self.obey(from, order),
            Text::Verdict { alive, gone } => self.on_verdict(from, &alive, &gone),
            Text::Report(report) => {
                self.manager.on_report(
                    from,
                    report,
                    &mut self.around.context(self.now, &mut self.layer, &mut self.registry),
                );
            }
            Text::Inquiry(circuits) => {
                let (alive, gone) =
                    circuits.into_iter().partition(|circuit| self.manager.on_inquiry(from, *circuit, self.now.time));
                self.post(from, Text::Verdict { alive, gone });
            }
        }
    }
}
