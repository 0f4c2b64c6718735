//! Lends the node's parts to each other, routes the events of the service layer and the manager, and sends replies.

use hourglass_circuit_manager::Event as ManagerEvent;
use hourglass_model::entry::GapReason;
use hourglass_model::time::Now;
use hourglass_model::{ProviderName, ServiceName};
use hourglass_registry::Listing;
use hourglass_services::layer::{Event as LayerEvent, InboxId};

use super::Node;
use crate::api::{Answer, Problem};
use crate::deferred::AfterSync;
use crate::driver::RequestId;
use crate::hosting::Host;
use crate::peers::Handshake;
use crate::requests::{Circuits, Outcome, Read, ReadResult, services};
use crate::wire::Body;
use crate::{members, outbox};

impl Node {
    pub(super) fn circuits(&mut self) -> Circuits<'_> {
        let Node { manager, layer, registry, membership, peers, now, .. } = self;
        Circuits { manager, layer, registry, membership, peers, now: *now }
    }

    pub(super) fn host(&mut self) -> Host<'_> {
        let Node { layer, outbox, peers, registry, membership, manager, .. } = self;
        Host { layer, outbox, peers, registry, membership, own_manager: manager }
    }

    pub(super) fn handshake(&mut self) -> Handshake<'_> {
        let Node { peers, membership, rollbacks, layer, registry, outputs, now, .. } = self;
        let starts = rollbacks.starts();
        Handshake { peers, membership, starts, registry: registry.core(), storage: layer.storage(), outputs, now: *now }
    }

    pub(super) fn set_clock(&mut self, now: Now) {
        self.now = now;
        self.layer.set_clock(now);
        if let Some(core) = self.registry.core_mut() {
            core.set_clock(now.time);
        }
    }

    /// Sends a routed message, or drops it if there is no route.
    pub(super) fn send(&mut self, to: &ProviderName, body: Body) {
        self.outbox.send(to, body, &mut self.peers, &self.registry);
    }

    /// Gives the service layer the next hop of each flow that is new, or whose route may have changed.
    pub(super) fn update_routes(&mut self) {
        let stale = self.peers.take_stale_routes();
        let next_hop = |to: &ProviderName| outbox::next_hop(to, &self.peers, &self.registry);
        if !stale.is_empty() {
            self.layer.reroute((!stale.all).then_some(&stale.edges), &next_hop);
            self.layer.ask_again_soon(|manager| stale.all || stale.edges.contains(manager));
        }
        self.layer.route_new_sources(&next_hop);
    }

    /// Returns whether there were any events.
    pub(super) fn route_layer_events(&mut self) -> bool {
        let mut has_routed = false;
        while let Some(event) = self.layer.poll() {
            has_routed = true;
            match event {
                LayerEvent::Send { peer, lane, message } => self.peers.send_flow(&peer, lane, message),
                LayerEvent::DelayableAcks { peer, message } => self.peers.send_receipt(&peer, message),
                LayerEvent::ServiceChanged(name) => self.update_listing(&name),
                LayerEvent::FlowChanged(flow) => self.host().report_flow(flow),
                LayerEvent::WarningsChanged(circuit) => self.host().report_warnings(circuit),
                LayerEvent::StagesChanged(circuit) => self.host().report_stages(circuit),
                LayerEvent::Fetch { from, hash, offset } => self.send(&from, Body::Fetch { hash, offset }),
                LayerEvent::Readable(inbox) => self.wake_readers(&inbox),
                LayerEvent::RequestSeenByAll => {
                    let Node { membership, peers, layer, registry, .. } = self;
                    members::request_watermark(membership.name(), membership, peers, layer, registry);
                }
                LayerEvent::Inquire { manager, circuits } => self.host().check_liveness(&manager, circuits),
                LayerEvent::Superseded(later) => self.host().report_later_host(*later),
            }
        }
        has_routed
    }

    /// Runs the manager. Returns whether it had any events.
    pub(super) fn route_manager_events(&mut self) -> bool {
        self.circuits().with_manager(|manager, context| manager.run(context));
        let mut has_routed = false;
        while let Some(event) = self.manager.poll() {
            has_routed = true;
            self.on_manager_event(event);
        }
        has_routed
    }

    fn on_manager_event(&mut self, event: ManagerEvent) {
        match event {
            ManagerEvent::Order { to, order } => {
                let undelivered = self.outbox.try_send(&to, Body::Order(order), &mut self.peers, &self.registry);
                match undelivered.and_then(|body| outbox::reply_for_unreachable(&to, body, &self.membership)) {
                    Some(Body::Report(report)) => {
                        self.circuits().with_manager(|manager, context| manager.on_report(&to, report, context))
                    }
                    Some(Body::SurveyReply(reply)) => self.manager.on_survey_reply(&to, reply),
                    Some(_) => unreachable!("an order is answered by a report or a survey reply"),
                    None => {}
                }
            }
            ManagerEvent::AwaitsDisk => {
                members::on_failing_disk(self.membership.name(), true, &mut self.peers, &mut self.registry)
            }
            ManagerEvent::Completed(circuit) => self.wake_readers(&InboxId::Circuit(circuit)),
            // The gap names no producer, since the flows that it concerns may be the ones that the restore erased.
            ManagerEvent::RolledBack(circuit) => self.layer.report_circuit_gap(circuit, None, GapReason::Diverged),
            ManagerEvent::Recorded(circuit) => {
                self.rollbacks.on_new_circuit(circuit, &mut self.layer, &self.manager, self.now)
            }
            ManagerEvent::Moved { circuit, result } => {
                // No request waits if the node has begun to stop.
                let Some(request) = self.waiting.take_move(circuit) else { return };
                let view = result.map_err(Problem::from).and_then(|()| self.circuits().view(&circuit.to_string()));
                self.reply(request, view.map(|view| Outcome::AfterSync(Answer::Circuit(view))));
            }
            ManagerEvent::SetUp { circuit, result } => {
                let view = result.map_err(Problem::from).and_then(|()| self.circuits().view(&circuit.to_string()));
                for (request, created) in self.waiting.take_setup(circuit) {
                    let answer = view.clone().map(|circuit| Answer::Opened { created, circuit });
                    self.reply(request, answer.map(Outcome::AfterSync));
                }
            }
        }
    }

    /// What the registry should hold for a local service. A new service has no listing until it is on disk.
    pub(super) fn listing(&self, name: &ServiceName) -> Option<Listing> {
        if self.deferred.is_unlisted(name) {
            return None;
        }
        services::listing(name, &self.layer, self.settings.parent.as_ref())
    }

    pub(super) fn update_listing(&mut self, name: &ServiceName) {
        match self.listing(name) {
            Some(listing) => self.registry.announce(listing),
            None => self.registry.withdraw(name),
        }
    }

    pub(super) fn read(&mut self, request: RequestId, read: Read) -> Result<Outcome, Problem> {
        Ok(match self.circuits().read(read)? {
            ReadResult::Page(page) => Outcome::Now(Answer::Page(page)),
            ReadResult::Wait(inbox, read) => {
                self.waiting.add_read(request, inbox, read);
                Outcome::Later
            }
        })
    }

    fn wake_readers(&mut self, inbox: &InboxId) {
        if let InboxId::Circuit(circuit) = inbox {
            self.circuits().discard_lines_if_export(*circuit);
        }
        for (request, read) in self.waiting.take_reads_of(inbox) {
            let outcome = self.read(request, read);
            self.reply(request, outcome);
        }
    }

    pub(super) fn reply(&mut self, id: RequestId, outcome: Result<Outcome, Problem>) {
        match outcome {
            Ok(Outcome::Now(answer)) => self.outputs.reply(id, Ok(answer)),
            // No sync will come soon. See `needs_working_disk` for which requests get this far.
            Ok(Outcome::AfterSync(answer)) if self.layer.storage().is_failing() => self.outputs.reply(id, Ok(answer)),
            Ok(Outcome::AfterSync(answer)) => self.deferred.push(AfterSync::Reply { id, answer }),
            Ok(Outcome::Later) => {}
            Err(problem) => self.outputs.reply(id, Err(problem)),
        }
    }
}
