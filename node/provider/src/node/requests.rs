//! Checks each request of the API, and hands it to the part of the node that does the work.

use hourglass_model::{ProviderName, ServiceName};
use hourglass_services::layer::Full;
use hourglass_services::losses;

use super::Node;
use crate::api::{Announcement, Answer, Caller, Problem, ProblemKind, ProxyRequest, Request, SqlRights, StatusView};
use crate::deferred::AfterSync;
use crate::driver::{Output, RequestId};
use crate::fleet::FleetViews;
use crate::members;
use crate::membership::Subject;
use crate::requests::{CircuitRequest, Outcome, ProxyRequests, Read, out_of_reach, permissions, services, stopping};
use crate::settings::Role;
use crate::status::{self, Status};
use crate::tokens::AuditEvent;
use crate::wire::Body;

impl Node {
    pub(super) fn on_request(&mut self, id: RequestId, request: Request) {
        let (caller, request) = match request {
            Request::By { caller, request } => (caller, *request),
            request => (Caller::Node, request),
        };
        let event = AuditEvent::of(&request);
        let outcome = self.check_and_dispatch(id, &caller, request);
        match (event, &outcome) {
            (Some(event), Ok(Outcome::AfterSync(answer))) => event.answered(answer).log(&caller, None),
            (Some(event), outcome) => event.log(&caller, outcome.as_ref().err()),
            (None, _) => {}
        }
        self.reply(id, outcome);
    }

    fn check_and_dispatch(&mut self, id: RequestId, caller: &Caller, request: Request) -> Result<Outcome, Problem> {
        let ownership = permissions::check_ownership(caller, &request, &self.layer, &self.manager)?;
        if self.stopping.is_some() {
            return Err(stopping());
        }
        if self.layer.storage().is_failing() && permissions::needs_working_disk(&request, &self.manager) {
            return Err(Full::Disk.into());
        }
        let outcome = self.dispatch(id, caller, request)?;
        if let Some(ownership) = ownership {
            permissions::record_ownership(&ownership, &mut self.layer, &self.manager);
        }
        Ok(outcome)
    }

    fn dispatch(&mut self, id: RequestId, caller: &Caller, request: Request) -> Result<Outcome, Problem> {
        Ok(match request {
            Request::Announce { name, announcement } => self.announce(id, name, announcement)?,
            Request::Service { name } => {
                Outcome::Now(Answer::Service(services::view(&name, self.membership.name(), &self.layer, self.now)?))
            }
            Request::RenewService { name } => {
                services::renew(&name, &mut self.layer)?;
                Outcome::Now(Answer::Done)
            }
            Request::EndService { name } => {
                let before = self.listing(&name);
                services::end(&name, &mut self.layer)?;
                self.confirm_listing(id, &name, before, Answer::Done)
            }
            Request::Services { topic, conditions } => self.find_services(id, topic, conditions),
            Request::Accept { name, batches, key } => {
                Outcome::AfterSync(services::accept(&name, batches, key, &mut self.layer)?)
            }
            Request::AcceptTogether { parts } => Outcome::AfterSync(services::accept_together(parts, &mut self.layer)?),
            Request::SetUnits { name, units } => {
                services::set_units(&name, units, &mut self.layer, &self.settings)?;
                Outcome::AfterSync(Answer::Done)
            }
            Request::Commit { name, commit } => Outcome::AfterSync(services::commit(&name, commit, &mut self.layer)?),

            Request::OpenCircuit { name, circuit } => {
                let rights = SqlRights::InCircuit;
                self.open_circuit(id, CircuitRequest { name, circuit: *circuit, rights, caller: caller.clone() })?
            }
            Request::RunSql { name, circuit, rights } => {
                self.open_circuit(id, CircuitRequest { name, circuit: *circuit, rights, caller: caller.clone() })?
            }
            Request::Circuits => Outcome::Now(Answer::Circuits(self.circuits().views())),
            Request::Circuit { circuit } => Outcome::Now(Answer::Circuit(self.circuits().view(&circuit)?)),
            Request::RenewCircuit { circuit } => {
                Outcome::Now(Answer::Circuit(self.circuits().renew_and_view(&circuit)?))
            }
            Request::DeleteCircuit { circuit } => {
                self.circuits().delete(&circuit)?;
                Outcome::AfterSync(Answer::Done)
            }
            Request::Read { inbox, after, log, wait } => self.read(id, Read { inbox, after, log, wait })?,
            Request::Ack { circuit, offset, log } => {
                let offset = self.circuits().acknowledge(&circuit, offset, log.as_deref())?;
                Outcome::AfterSync(Answer::Acked { offset })
            }

            Request::Move { circuit, operator, to } => {
                let circuit = self.circuits().move_operator(&circuit, &operator, to)?;
                self.waiting.add_move(id, circuit);
                Outcome::Later
            }
            Request::Drain { provider, is_draining } => self.drain(id, &provider, is_draining)?,
            Request::AddModule { file } => {
                Outcome::AfterSync(services::add_module(&file, caller, &mut self.layer, &self.manager)?)
            }
            Request::Modules => Outcome::Now(Answer::Modules(services::module_views(&self.layer))),

            Request::Status => Outcome::Now(Answer::Status(Box::new(self.status()))),
            Request::Providers => {
                let status = self.status();
                Outcome::Now(Answer::Providers(self.fleet_views().providers(&status)))
            }
            Request::Losses => Outcome::Now(Answer::Losses(self.fleet_views().losses())),
            Request::MarkLossesSeen { provider, shown } => {
                self.mark_losses_seen(provider, shown)?;
                Outcome::AfterSync(Answer::Done)
            }
            Request::Readiness => {
                status::check_readiness(&self.layer)?;
                Outcome::Now(Answer::Done)
            }
            Request::Invite { name, role } => Outcome::AfterSync(Answer::Secret(self.invite(name, role)?)),
            Request::Revoke { name } => self.revoke(id, &name)?,
            Request::Tokens => Outcome::Now(Answer::Tokens(self.tokens.views())),
            Request::CreateToken { name, scopes } => {
                let secret = self.tokens.create(name, scopes, &mut self.random, self.layer.storage())?;
                self.outputs.push(Output::Tokens(self.tokens.clone()));
                Outcome::AfterSync(Answer::Secret(secret))
            }
            Request::RevokeToken { name } => {
                let token = Subject::secret(&self.tokens.revoke(&name, self.layer.storage())?);
                members::publish_revocations(Some(token), &mut self.membership, &mut self.peers, self.layer.storage());
                self.outputs.push(Output::Tokens(self.tokens.clone()));
                Outcome::AfterSync(Answer::Done)
            }

            Request::Proxy(request) => self.dispatch_for_proxy(request)?,
            Request::By { .. } => return Err(ProblemKind::Invalid.because("a request has only one caller")),
        })
    }

    fn dispatch_for_proxy(&mut self, request: ProxyRequest) -> Result<Outcome, Problem> {
        let max_predicates = self.settings.max_predicates;
        let mut proxy = ProxyRequests { layer: &mut self.layer, deferred: &mut self.deferred, max_predicates };
        Ok(match request {
            ProxyRequest::Append { appends, max_producers } => {
                Outcome::AfterSync(Answer::Appended(proxy.append_all(appends, max_producers)))
            }
            ProxyRequest::Reject { batches, checkpoints } => {
                proxy.reject(batches, checkpoints)?;
                Outcome::AfterSync(Answer::Done)
            }
            ProxyRequest::Terms { name } => Outcome::Now(Answer::Terms(proxy.terms(name.as_ref()))),
            ProxyRequest::ChangeTerms { name, terms } => {
                proxy.change_terms(&name, terms)?;
                // The reply need not wait: items that are appended under the new terms are synced after them.
                Outcome::Now(Answer::Done)
            }
            ProxyRequest::Checkpoints { prefix } => Outcome::AfterSync(Answer::Checkpoints(proxy.checkpoints(&prefix))),
            ProxyRequest::SaveCheckpoints { checkpoints } => {
                proxy.save_checkpoints(checkpoints)?;
                Outcome::AfterSync(Answer::Done)
            }
            ProxyRequest::EndCircuit { circuit } => {
                self.circuits().end_now(&circuit)?;
                Outcome::AfterSync(Answer::Done)
            }
            ProxyRequest::Warn { subject, message } => {
                self.proxy_health.set_error(subject, message);
                Outcome::Now(Answer::Done)
            }
            ProxyRequest::Discard(discard) => {
                self.proxy_health.record_discard(&discard, self.now.wall, self.layer.storage());
                Outcome::AfterSync(Answer::Done)
            }
            ProxyRequest::Tags { max_producers } => Outcome::Now(Answer::Tags(self.layer.tags_report(max_producers))),
            ProxyRequest::Network => Outcome::Now(Answer::Network(self.membership.network())),
        })
    }

    fn announce(&mut self, id: RequestId, name: ServiceName, announcement: Announcement) -> Result<Outcome, Problem> {
        let before = self.listing(&name);
        let created = services::announce(&name, announcement, before.is_some(), &mut self.layer, &self.settings)?;
        let service = services::view(&name, self.membership.name(), &self.layer, self.now)?;
        let answer = Answer::Announced { created, service };
        if created {
            self.deferred.push(AfterSync::List { name, reply: Some((id, answer)) });
            return Ok(Outcome::Later);
        }
        Ok(self.confirm_listing(id, &name, before, answer))
    }

    fn drain(&mut self, id: RequestId, provider: &ProviderName, is_draining: bool) -> Result<Outcome, Problem> {
        self.membership.check_is_core("drain")?;
        self.membership.check_is_member(provider)?;
        self.waiting.add_drain(id, provider.clone(), is_draining, self.now.time);
        let undelivered = self.outbox.try_send(provider, Body::Drain(is_draining), &mut self.peers, &self.registry);
        if undelivered.is_some() {
            self.on_drained(provider, None);
        }
        Ok(Outcome::Later)
    }

    /// Another provider gives no reply. Its next summary shows that it has marked them.
    fn mark_losses_seen(
        &mut self,
        provider: Option<ProviderName>,
        shown: Option<Vec<losses::SeenLoss>>,
    ) -> Result<(), Problem> {
        let Some(provider) = provider.filter(|provider| provider != self.membership.name()) else {
            losses::mark_seen(self.layer.storage(), shown.as_deref());
            self.fleet.report_soon();
            return Ok(());
        };
        self.membership.check_is_core("mark another provider's losses")?;
        self.membership.check_is_member(&provider)?;
        if self.fleet_views().is_reachable(&provider) != Some(true) {
            return Err(out_of_reach(&provider));
        }
        // A provider that has sent no summary may be of a release that does not know this message.
        if self.fleet.has_unseen_losses(&provider) {
            self.send(&provider, Body::MarkLossesSeen(shown));
        }
        Ok(())
    }

    fn fleet_views(&self) -> FleetViews<'_> {
        let Node { fleet, layer, registry, membership, peers, now, .. } = self;
        FleetViews { fleet, layer, registry, membership, peers, now: now.time }
    }

    fn invite(&mut self, name: ProviderName, role: Role) -> Result<String, Problem> {
        self.membership.check_invite(&name, role)?;
        members::cancel_unused_invite(&name, &mut self.membership, &mut self.peers, self.layer.storage());
        Ok(self.membership.issue_invite(name, role, self.random.bytes(), self.layer.storage()).to_string())
    }

    /// The member is first asked which flows it has yet to finish, so that a circuit which has had all of its items
    /// gets no gap.
    fn revoke(&mut self, id: RequestId, name: &ProviderName) -> Result<Outcome, Problem> {
        self.membership.check_revoke(name)?;
        members::cancel_unused_invite(name, &mut self.membership, &mut self.peers, self.layer.storage());
        match self.membership.directory().get(name) {
            None => {
                self.membership.delete_invite(name, self.layer.storage())?;
                return Ok(Outcome::AfterSync(Answer::Done));
            }
            Some(member) if member.is_revoked() => self.finish_revocation(id, name, None),
            Some(_) => {
                self.waiting.add_revocation(id, name.clone(), self.now.time);
                let undelivered = self.outbox.try_send(name, Body::AskOwed, &mut self.peers, &self.registry);
                if undelivered.is_some() {
                    self.on_owed(name, None);
                }
            }
        }
        Ok(Outcome::Later)
    }

    pub(super) fn status(&mut self) -> StatusView {
        let Node { settings, now, layer, registry, manager, membership, peers, views, rollbacks, proxy_health, .. } =
            self;
        Status { settings, now: *now, layer, registry, manager, membership, peers, views, rollbacks, proxy_health }
            .view()
    }
}
