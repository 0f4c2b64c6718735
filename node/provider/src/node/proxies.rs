//! The requests of the proxies inside the node.

use std::collections::BTreeMap;
use std::sync::Arc;

use hourglass_model::ServiceName;
use hourglass_services::layer::{AcceptError, Account, Full, REJECTED_TOPIC};
use hourglass_storage::Table;

use super::Node;
use super::requests::{Deferred, Outcome};
use super::services::{DEFAULT_LEASE, check_name};
use crate::api::{Answer, Consignment, Discard, Note, Problem, ProblemKind, ProxyRequest, Terms};

impl Node {
    pub(super) fn serve_proxy(&mut self, request: ProxyRequest) -> Result<Outcome, Problem> {
        Ok(match request {
            ProxyRequest::Consign { consignments, max_claimed } => {
                Outcome::Synced(Answer::Consigned(self.consign_all(consignments, max_claimed)))
            }
            ProxyRequest::Reject { batches, notes } => {
                self.layer.reject(batches)?;
                self.write_notes(notes);
                Outcome::Synced(Answer::Done)
            }
            ProxyRequest::EndCircuit { circuit } => {
                let id = self.live_circuit(&circuit)?;
                self.with_manager(|manager, context| manager.end_now(id, context));
                Outcome::Synced(Answer::Done)
            }
            ProxyRequest::Terms { name } => {
                let terms = |name: &ServiceName| Some((name.clone(), self.layer.service(name)?.terms()));
                Outcome::Now(Answer::Terms(match name {
                    Some(name) => terms(&name).into_iter().collect(),
                    None => self.layer.claimed_services().filter_map(terms).collect(),
                }))
            }
            ProxyRequest::Restate { name, terms } => {
                if self.layer.service(&name).is_none_or(|service| service.terms().claim.is_none()) {
                    return Err(changed(&name));
                }
                self.announce_terms(&name, terms)?;
                // Whatever is given to the service after this is synced after it.
                Outcome::Now(Answer::Done)
            }
            ProxyRequest::Notes { prefix } => {
                Outcome::Synced(Answer::Notes(Table::ProxyNote.bytes_under(self.layer.storage(), &prefix)))
            }
            ProxyRequest::Write { notes } => {
                if self.layer.storage().is_failing() {
                    return Err(Full::Disk.into());
                }
                self.write_notes(notes);
                Outcome::Synced(Answer::Done)
            }
            ProxyRequest::Warn { subject, trouble } => {
                match trouble {
                    Some(trouble) => self.proxy_troubles.insert(subject, trouble),
                    None => self.proxy_troubles.remove(&subject),
                };
                Outcome::Now(Answer::Done)
            }
            ProxyRequest::Discard(discard) => {
                self.discards.record(&discard, self.now.wall, self.layer.storage());
                Outcome::Synced(Answer::Done)
            }
            ProxyRequest::Claims { max_claimed } => Outcome::Now(Answer::Claims(self.layer.claims_report(max_claimed))),
            ProxyRequest::Network => Outcome::Now(Answer::Network(self.around.identity.network)),
        })
    }

    /// Call once this turn's readers of `$rejected` have been served.
    pub(super) fn trim_rejected(&mut self) {
        let dropped = self.layer.trim_rejected();
        if dropped > 0 {
            let discard = Discard::new(REJECTED_TOPIC, "it is full, so the oldest were dropped", Some(dropped));
            self.discards.record(&discard, self.now.wall, self.layer.storage());
        }
    }

    fn consign_all(&mut self, consignments: Vec<Consignment>, max_claimed: usize) -> Vec<Result<(), Problem>> {
        let mut full: BTreeMap<ServiceName, Problem> = BTreeMap::new();
        let take = |consignment: Consignment| {
            let name = consignment.name.clone();
            if let Some(problem) = full.get(&name) {
                return Err(problem.clone());
            }
            self.consign(consignment, max_claimed).inspect_err(|problem| {
                full.extend((problem.kind == ProblemKind::Full).then(|| (name, problem.clone())));
            })
        };
        consignments.into_iter().map(take).collect()
    }

    fn consign(&mut self, consignment: Consignment, max_claimed: usize) -> Result<(), Problem> {
        let Consignment { name, terms, sender, batches, notes } = consignment;
        if self.layer.storage().is_failing() {
            return Err(Full::Disk.into());
        }
        match self.layer.service(&name) {
            Some(service) if service.stands_on(&terms) => {}
            None if terms.claim.is_some() => self.claim(&name, Terms::clone(&terms), sender, max_claimed)?,
            _ => return Err(changed(&name)),
        }
        self.layer.accept(&name, batches, None).map_err(|error| match error {
            AcceptError::Full(Full::LargerThanBuffer { .. }) => ProblemKind::TooLarge.because(error.to_string()),
            _ => ProblemKind::Full.because(error.to_string()),
        })?;
        self.write_notes(notes);
        Ok(())
    }

    fn claim(
        &mut self,
        name: &ServiceName,
        mut terms: Terms,
        sender: Arc<Account>,
        max_claimed: usize,
    ) -> Result<(), Problem> {
        let claim = terms.claim.as_mut().expect("only a service with a claim is announced for a proxy");
        claim.sender = Some(sender);
        if !self.layer.has_room_to_claim(claim, max_claimed) {
            return Err(ProblemKind::Forbidden.because(format!(
                "its sender has its share of the {max_claimed} MQTT topics that this node makes producers for; raise \
                 --max-mqtt-topics, or give many topics one `topic` and `service` with an [[mqtt.topic]] rule"
            )));
        }
        self.announce_terms(name, terms)?;
        self.unlisted.insert(name.clone());
        self.deferred.push(Deferred::Relist(name.clone()));
        Ok(())
    }

    fn announce_terms(&mut self, name: &ServiceName, terms: Terms) -> Result<(), Problem> {
        check_name(name)?;
        self.check_offer(&terms.offer, terms.time_field.as_deref())?;
        let announced = self.layer.announce_terms(name, terms, DEFAULT_LEASE);
        announced.map_err(|error| ProblemKind::Conflict.because(error.to_string()))
    }

    fn write_notes(&mut self, notes: Vec<Note>) {
        for Note { key, value } in notes {
            match value {
                Some(value) => Table::ProxyNote.put_bytes(self.layer.storage(), key, value),
                None => Table::ProxyNote.delete(self.layer.storage(), key),
            }
        }
    }
}

fn changed(name: &ServiceName) -> Problem {
    ProblemKind::Conflict.because(format!("the service `{name}` was announced anew just now; try again"))
}
