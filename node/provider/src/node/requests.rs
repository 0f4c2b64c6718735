//! Taking an application's request, and answering once what it changed is on disk.

use std::collections::BTreeSet;

use hourglass_model::{ProviderName, ServiceName};
use hourglass_services::layer::{Full, Service};

use super::Node;
use super::queries::Pending;
use super::services::DEFAULT_LEASE;
use crate::api::{Announcement, Answer, Caller, Inbox, Problem, ProblemKind, Request, SqlRights};
use crate::membership::{Grant, Subject};
use crate::rejected;
use crate::seam::{ConnectionId, Output, RequestId};
use crate::tokens::{Act, Ownership, Thing, Use};
use crate::wire::{Greeting, Text};

/// What may only be said once the changes before it are synced.
pub(super) enum Deferred {
    Reply {
        id: RequestId,
        answer: Answer,
    },
    /// A new service, and the answer that waits for the registry to have it.
    List {
        id: RequestId,
        name: ServiceName,
        answer: Answer,
    },
    /// A new service for which no answer waits.
    Relist(ServiceName),
    Letter {
        to: ProviderName,
        text: Text,
    },
    Welcome {
        connection: ConnectionId,
        greeting: Box<Greeting>,
        grant: Grant,
    },
}

/// When a request that went well is answered.
pub(super) enum Outcome {
    Now(Answer),
    Synced(Answer),
    /// Whatever it waits for will answer it.
    Later,
}

impl From<Full> for Problem {
    fn from(full: Full) -> Problem {
        ProblemKind::Full.because(full.to_string())
    }
}

impl Node {
    pub(super) fn on_request(&mut self, id: RequestId, request: Request) {
        let (caller, request) = match request {
            Request::By { caller, request } => (caller, *request),
            request => (Caller::Node, request),
        };
        let act = Act::of(&request);
        let outcome = self.check_ownership(&caller, &request).and_then(|change| {
            let outcome = self.dispatch(id, &caller, request)?;
            change.inspect(|ownership| self.record_ownership(ownership));
            Ok(outcome)
        });
        match (act, &outcome) {
            (Some(act), Ok(Outcome::Synced(answer))) => act.answered(answer).log(&caller, None),
            (Some(act), outcome) => act.log(&caller, outcome.as_ref().err()),
            (None, _) => {}
        }
        self.conclude(id, outcome);
    }

    /// Refuses what would destroy another's circuit or service. Gives the record to write if the request succeeds.
    fn check_ownership(&self, caller: &Caller, request: &Request) -> Result<Option<Ownership>, Problem> {
        let storage = self.layer.peek_storage();
        let of_circuit = |circuit: &str, wanted| match self.manager.find(circuit) {
            Some(id) => Ownership::load(Thing::Circuit(id), storage).permit(caller, wanted),
            None => Ok(None),
        };
        let (name, announcement, wanted) = match request {
            Request::OpenCircuit { name: Some(name), .. } | Request::RunSql { name: Some(name), .. } => {
                return of_circuit(name, Use::Renew);
            }
            Request::Read { inbox: Inbox::Circuit(circuit), .. } if !caller.is_admin() => {
                let is_rejected = |id| self.manager.topics(id).any(rejected::is_named_by);
                return if self.manager.find(circuit).is_some_and(is_rejected) { Err(needs_admin()) } else { Ok(None) };
            }
            Request::Ack { circuit, .. } => return of_circuit(circuit, Use::Consume),
            Request::DeleteCircuit { circuit } | Request::Move { circuit, .. } => {
                return of_circuit(circuit, Use::Destroy);
            }
            Request::Announce { name, announcement } => (name, Some(announcement), Use::Destroy),
            Request::EndService { name } => (name, None, Use::End),
            Request::Commit { name, .. } => (name, None, Use::Consume),
            _ => return Ok(None),
        };
        let thing = Thing::Service(name.clone());
        let Some(service) = self.layer.service(name) else { return Ok(Some(Ownership::new(thing, caller))) };
        let wanted = announcement.map_or(wanted, |announcement| use_of(announcement, service));
        if service.terms().claim.is_none() {
            return Ownership::load(thing, storage).permit(caller, wanted);
        }
        // A proxy's producer has no record, or that of a forgotten service with the same name.
        let proxys = Ownership::new(thing, &Caller::Node);
        Ok(Some(proxys.permit(caller, wanted)?.unwrap_or(proxys)))
    }

    pub(super) fn record_ownership(&mut self, ownership: &Ownership) {
        for thing in ownership.neighbours(self.layer.peek_storage()) {
            let exists = match &thing {
                Thing::Circuit(id) => self.manager.standing(*id).is_some(),
                Thing::Service(name) => self.layer.service(name).is_some(),
            };
            if !exists {
                thing.forget(self.layer.storage());
            }
        }
        ownership.save(self.layer.storage());
    }

    pub(super) fn conclude(&mut self, id: RequestId, outcome: Result<Outcome, Problem>) {
        match outcome {
            Ok(Outcome::Now(answer)) => self.reply(id, Ok(answer)),
            Ok(Outcome::Synced(answer)) => self.reply_when_synced(id, answer),
            Ok(Outcome::Later) => {}
            Err(problem) => self.reply(id, Err(problem)),
        }
    }

    fn dispatch(&mut self, id: RequestId, caller: &Caller, request: Request) -> Result<Outcome, Problem> {
        if self.stopping.is_some() {
            return Err(stopping());
        }
        if self.layer.storage().is_failing() && self.needs_the_disk(&request) {
            return Err(Full::Disk.into());
        }
        Ok(match request {
            Request::Announce { name, announcement } => self.announce(id, name, announcement)?,
            Request::Service { name } => Outcome::Now(Answer::Service(self.service_view(&name)?)),
            Request::RenewService { name } => self.renew_service(&name)?,
            Request::EndService { name } => self.end_service(id, &name)?,
            Request::Services { topic, conditions } => self.look_up_services(id, topic, conditions),
            Request::Accept { name, batches, key } => self.accept(&name, batches, key)?,
            Request::Commit { name, commit } => self.commit(&name, commit)?,
            Request::OpenCircuit { name, circuit } => self.open_circuit(
                id,
                Pending { name, circuit: *circuit, rights: SqlRights::InCircuit, caller: caller.clone() },
            )?,
            Request::RunSql { name, circuit, rights } => {
                self.open_circuit(id, Pending { name, circuit: *circuit, rights, caller: caller.clone() })?
            }
            Request::Move { circuit, operator, to } => self.move_operator(id, &circuit, &operator, to)?,
            Request::Drain { provider, is_draining } => self.drain(id, provider, is_draining)?,
            Request::AddModule { file } => self.add_module(&file, caller)?,
            Request::Modules => Outcome::Now(Answer::Modules(self.module_views())),
            Request::Circuits => Outcome::Now(Answer::Circuits(self.circuit_views())),
            Request::Circuit { circuit } => Outcome::Now(Answer::Circuit(self.circuit_view(&circuit)?)),
            Request::RenewCircuit { circuit } => self.renew_circuit(&circuit)?,
            Request::DeleteCircuit { circuit } => self.delete_circuit(&circuit)?,
            Request::Read { inbox, after, log, wait } => self.read(id, inbox, after, log, wait)?,
            Request::Ack { circuit, offset, log } => self.acknowledge(&circuit, offset, log.as_deref())?,
            Request::Proxy(request) => self.serve_proxy(request)?,
            Request::Status => Outcome::Now(Answer::Status(Box::new(self.status()))),
            Request::Readiness => self.check_readiness().map(|()| Outcome::Now(Answer::Done))?,
            Request::Invite { name, role } => Outcome::Synced(Answer::Secret(self.invite(name, role)?)),
            Request::Revoke { name } => self.revoke(id, &name)?,
            Request::Tokens => Outcome::Now(Answer::Tokens(self.tokens.views())),
            Request::CreateToken { name, scopes } => {
                let secret = self.tokens.create(name, scopes, &mut self.random, self.layer.storage())?;
                self.outputs.push_back(Output::Tokens(self.tokens.clone()));
                Outcome::Synced(Answer::Secret(secret))
            }
            Request::RevokeToken { name } => {
                let digest = self.tokens.revoke(&name, self.layer.storage())?;
                self.spread_revocations([Subject::secret(&digest)]);
                self.outputs.push_back(Output::Tokens(self.tokens.clone()));
                Outcome::Synced(Answer::Done)
            }
            Request::By { .. } => return Err(ProblemKind::Invalid.because("a request has only one caller")),
        })
    }

    /// Whether a request's answer would be a lie unless it were synced. What frees space or keeps a lease is taken even
    /// while the disk fails, and written when it can be. Items are refused by the service layer, which knows a repeat.
    fn needs_the_disk(&self, request: &Request) -> bool {
        match request {
            Request::OpenCircuit { name, .. } | Request::RunSql { name, .. } => {
                name.as_ref().is_none_or(|name| self.manager.find(name).is_none())
            }
            Request::Commit { .. } | Request::Invite { .. } | Request::Revoke { .. } => true,
            Request::Move { .. } | Request::AddModule { .. } => true,
            Request::CreateToken { .. } | Request::RevokeToken { .. } => true,
            _ => false,
        }
    }

    pub(super) fn reply(&mut self, id: RequestId, result: Result<Answer, Problem>) {
        self.outputs.push_back(Output::Reply { id, result });
    }

    pub(super) fn reply_when_synced(&mut self, id: RequestId, answer: Answer) {
        if self.layer.storage().is_failing() {
            self.reply(id, Ok(answer))
        } else {
            self.deferred.push(Deferred::Reply { id, answer })
        }
    }

    /// Call once all of this turn's changes are in the open group.
    pub(super) fn commit_deferred(&mut self) {
        let commit = self.layer.storage().pending_commit();
        self.unsynced.extend(self.deferred.drain(..).map(|deferred| (commit, deferred)));
        self.release_deferred();
    }

    pub(super) fn release_deferred(&mut self) {
        let synced = self.layer.storage().synced_commit();
        while let Some((_, deferred)) = self.unsynced.pop_front_if(|(commit, _)| *commit <= synced) {
            match deferred {
                Deferred::Reply { id, answer } => self.reply(id, Ok(answer)),
                Deferred::List { id, name, answer } => {
                    self.unlisted.remove(&name);
                    if let Outcome::Synced(answer) = self.confirm_listing(id, &name, None, answer) {
                        self.reply(id, Ok(answer));
                    }
                }
                Deferred::Relist(name) => {
                    self.unlisted.remove(&name);
                    self.relist(&name);
                }
                Deferred::Letter { to, text } => self.post(&to, text),
                Deferred::Welcome { connection, greeting, grant } => self.welcome(connection, &greeting, Some(grant)),
            }
        }
    }

    /// The journal has failed, so none of this will be synced.
    pub(super) fn fail_deferred(&mut self) {
        let unsynced = std::mem::take(&mut self.unsynced).into_iter().map(|(_, deferred)| deferred);
        for deferred in unsynced.chain(std::mem::take(&mut self.deferred)) {
            if let Deferred::Reply { id, .. } | Deferred::List { id, .. } = deferred {
                self.reply(id, Err(Full::Disk.into()));
            }
        }
    }

    /// Answers every request that waits for something other than the disk.
    pub(super) fn turn_away_waiting(&mut self) {
        let mut waiting: Vec<RequestId> = self.reads.take_all().map(|(id, _)| id).collect();
        waiting.extend(std::mem::take(&mut self.lookups).into_values().map(|lookup| lookup.request));
        waiting.extend(std::mem::take(&mut self.openings).into_values().flatten().map(|(id, _)| id));
        waiting.extend(std::mem::take(&mut self.movers).into_values().flatten());
        waiting.extend(self.drainers.drain(..).map(|(.., id)| id));
        waiting.extend(self.pending_revocations.take_all());
        waiting.into_iter().for_each(|id| self.reply(id, Err(stopping())));
    }
}

/// What an announcement would do to the service that has its name.
fn use_of(announcement: &Announcement, service: &Service) -> Use {
    let Announcement { topics, predicates, lease, role, schema, qos, time_field, allow } = announcement;
    let (offer, mut seen) = (service.offer(), BTreeSet::new());
    let is_same = topics.iter().filter(|topic| seen.insert(*topic)).eq(&offer.description.topics)
        && (predicates, role, schema, qos) == (&offer.description.predicates, &offer.role, &offer.schema, &offer.qos)
        && (time_field.as_deref(), lease.unwrap_or(DEFAULT_LEASE)) == (service.time_field(), service.lease());
    match (*allow == offer.allow, is_same) {
        (false, _) => Use::Destroy,
        (true, false) => Use::Restate,
        (true, true) if service.has_ended() => Use::Revive,
        (true, true) => Use::Renew,
    }
}

pub(super) fn needs_admin() -> Problem {
    ProblemKind::Forbidden.because("reading `$rejected` needs a token with the scope `admin`")
}

fn stopping() -> Problem {
    ProblemKind::Unavailable.because("the node is stopping or starting over; try again in a moment")
}
