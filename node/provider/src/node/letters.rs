//! The way from here to any provider, for flows and for the letters between a circuit's manager and its parts.
//!
//! An edge has only its home. Cores are all linked, and reach an edge through its home.

use hourglass_circuit_manager::{HostError, Order, Report, Sounding};
use hourglass_model::ProviderName;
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
        self.located_at = None;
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

    /// Only what somebody waits for is answered, so that it fails at once. The rest is asked for again.
    fn return_to_sender(&mut self, letter: Letter) {
        let is_member =
            !self.is_core() || self.around.directory.get(&letter.to).is_some_and(|member| !member.is_revoked());
        let not_a_member = HostError::Refused("it is not a member of this network".to_owned());
        let fault = Some(if is_member { HostError::Unreachable } else { not_a_member });
        let text = match letter.text {
            Text::Order(Order::Assign(it)) => Text::Report(Report { fault, ..Report::new(it.share.circuit) }),
            Text::Order(Order::Survey(it)) => {
                Text::Sounding(Sounding { circuit: it.circuit, place: None, gauges: [].into() })
            }
            Text::Drain(_) => Text::Drained(None),
            Text::AskOwed => Text::Owed(None),
            _ => return,
        };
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
                self.with_manager(|manager, context| manager.on_report(from, report, context));
            }
            Text::Inquiry(circuits) => {
                let (mut alive, mut gone) = (Vec::new(), Vec::new());
                for (circuit, holdings) in circuits {
                    let lives = self.manager.on_inquiry(from, circuit, holdings, self.now.time);
                    if lives { &mut alive } else { &mut gone }.push(circuit);
                }
                self.post(from, Text::Verdict { alive, gone });
            }
            Text::Sounding(sounding) => self.manager.on_sounding(from, sounding),
            Text::Fetch { hash, offset } => {
                self.layer.module_piece(hash, offset).into_iter().for_each(|piece| self.post(from, Text::Module(piece)))
            }
            Text::Module(piece) => {
                if let Some((hash, offset)) = self.layer.take_module_piece(piece, || self.manager.modules()) {
                    self.post(from, Text::Fetch { hash, offset });
                }
            }
            Text::Drain(is_draining) => self.on_drain(from, is_draining),
            Text::Drained(view) => self.on_drained(from, view),
            Text::AskOwed => self.on_ask_owed(from),
            Text::Owed(owed) => self.on_owed(from, owed),
        }
    }
}
