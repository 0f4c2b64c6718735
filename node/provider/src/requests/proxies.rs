//! The requests of the proxies that run inside the node, such as MQTT's.

use std::collections::BTreeMap;
use std::sync::Arc;

use hourglass_model::ServiceName;
use hourglass_model::items::Items;
use hourglass_services::layer::{AcceptError, Account, Full, ServiceLayer};
use hourglass_storage::Table;

use super::services::{DEFAULT_LEASE, check_name, check_offer};
use crate::api::{Checkpoint, ConnectorAppend, Problem, ProblemKind, Terms};
use crate::deferred::{AfterSync, Deferred};

/// What a proxy's requests change: its producers in the service layer, and its checkpoints in the storage.
pub(crate) struct ProxyRequests<'a> {
    pub(crate) layer: &'a mut ServiceLayer,
    /// A producer that is created for a proxy is listed once it is on disk.
    pub(crate) deferred: &'a mut Deferred,
    pub(crate) max_predicates: usize,
}

impl ProxyRequests<'_> {
    /// Once an append is refused as `Full`, so are the later ones for the same service, which keeps its items in order.
    pub(crate) fn append_all(
        &mut self,
        appends: Vec<ConnectorAppend>,
        max_producers: usize,
    ) -> Vec<Result<(), Problem>> {
        let mut full: BTreeMap<ServiceName, Problem> = BTreeMap::new();
        let mut results = Vec::with_capacity(appends.len());
        for append in appends {
            if let Some(problem) = full.get(&append.name) {
                results.push(Err(problem.clone()));
                continue;
            }
            let name = append.name.clone();
            let result = self.append(append, max_producers);
            if let Err(problem @ Problem { kind: ProblemKind::Full, .. }) = &result {
                full.insert(name, problem.clone());
            }
            results.push(result);
        }
        results
    }

    fn append(&mut self, append: ConnectorAppend, max_producers: usize) -> Result<(), Problem> {
        let ConnectorAppend { name, terms, sender, batches, checkpoints } = append;
        self.check_disk()?;
        match self.layer.service(&name) {
            Some(service) if service.has_terms(&terms) => {}
            None if terms.owner_tag.is_some() => self.create(&name, Terms::clone(&terms), sender, max_producers)?,
            _ => return Err(changed(&name)),
        }
        self.layer.accept(&name, batches, None).map_err(|error| match error {
            AcceptError::Full(Full::LargerThanBuffer { .. }) => ProblemKind::TooLarge.because(error.to_string()),
            _ => ProblemKind::Full.because(error.to_string()),
        })?;
        self.write(checkpoints);
        Ok(())
    }

    fn create(
        &mut self,
        name: &ServiceName,
        mut terms: Terms,
        sender: Arc<Account>,
        max_producers: usize,
    ) -> Result<(), Problem> {
        let owner_tag = terms.owner_tag.as_mut().expect("only a service with an owner tag is created for a proxy");
        owner_tag.sender = Some(sender);
        if !self.layer.has_room_for_tag(owner_tag, max_producers) {
            return Err(ProblemKind::Forbidden.because(format!(
                "its sender has its share of the {max_producers} MQTT topics that this node makes producers for; raise \
                 --max-mqtt-topics, or give many topics one `topic` and `service` with an [[mqtt.topic]] rule"
            )));
        }
        self.announce(name, terms)?;
        self.deferred.push(AfterSync::List { name: name.clone(), reply: None });
        Ok(())
    }

    /// Changes the terms of a service that belongs to a proxy.
    pub(crate) fn change_terms(&mut self, name: &ServiceName, terms: Terms) -> Result<(), Problem> {
        if self.layer.service(name).is_none_or(|service| service.terms().owner_tag.is_none()) {
            return Err(changed(name));
        }
        self.announce(name, terms)
    }

    fn announce(&mut self, name: &ServiceName, terms: Terms) -> Result<(), Problem> {
        check_name(name)?;
        check_offer(&terms.offer, terms.time_field.as_deref(), self.max_predicates)?;
        let announced = self.layer.announce_terms(name, terms, DEFAULT_LEASE);
        announced.map_err(|error| ProblemKind::Conflict.because(error.to_string()))
    }

    /// The terms of the named service or, without a name, of every service that belongs to a proxy.
    pub(crate) fn terms(&self, name: Option<&ServiceName>) -> Vec<(ServiceName, Terms)> {
        let terms = |name: &ServiceName| Some((name.clone(), self.layer.service(name)?.terms()));
        match name {
            Some(name) => terms(name).into_iter().collect(),
            None => self.layer.tagged_services().filter_map(terms).collect(),
        }
    }

    /// Stores items on `$rejected`, in one commit with the checkpoints.
    pub(crate) fn reject(&mut self, batches: Vec<Items>, checkpoints: Vec<Checkpoint>) -> Result<(), Problem> {
        self.layer.reject(batches)?;
        self.write(checkpoints);
        Ok(())
    }

    pub(crate) fn checkpoints(&self, prefix: &[u8]) -> Vec<(Vec<u8>, Vec<u8>)> {
        Table::ConnectorCheckpoint.bytes_under(self.layer.peek_storage(), prefix)
    }

    pub(crate) fn save_checkpoints(&mut self, checkpoints: Vec<Checkpoint>) -> Result<(), Problem> {
        self.check_disk()?;
        self.write(checkpoints);
        Ok(())
    }

    fn check_disk(&self) -> Result<(), Full> {
        if self.layer.peek_storage().is_failing() { Err(Full::Disk) } else { Ok(()) }
    }

    fn write(&mut self, checkpoints: Vec<Checkpoint>) {
        for Checkpoint { key, value } in checkpoints {
            match value {
                Some(value) => Table::ConnectorCheckpoint.put_bytes(self.layer.storage(), key, value),
                None => Table::ConnectorCheckpoint.delete(self.layer.storage(), key),
            }
        }
    }
}

fn changed(name: &ServiceName) -> Problem {
    ProblemKind::Conflict.because(format!("the service `{name}` was announced anew just now; try again"))
}
