//! What a circuit needs the registry to find: one need for each `producer` and `operator` element.

use std::collections::BTreeMap;
use std::fmt;
use std::time::Duration;

use hourglass_hcdl::{Circuit, Node, NodeKind};
use hourglass_model::{Endpoint, Host, Match, ProviderName, ServiceName, Topic};
use hourglass_registry::{Found, Query};
use hourglass_services::ServiceRole;
use hourglass_services::flow::Selection;
use serde::{Deserialize, Serialize};

use crate::{Network, SetupError};

/// The most producers and operators that one circuit may name. Each costs a watch at three cores.
pub(crate) const MAX_NEEDS: usize = 1024;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Need {
    pub(crate) kind: NeedKind,
    pub(crate) selection: Selection,
    pub(crate) provider: Option<ProviderName>,
    pub(crate) service: Option<ServiceName>,
    /// The schema that the element's output link must carry.
    schema: Option<String>,
    /// How often its producers are asked to sample.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(crate) interval: Option<Duration>,
    /// The topics of the stores between the element and the consumer.
    stored_as: Vec<Topic>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) enum NeedKind {
    Producers { matching: Match, wait: bool },
    Operator,
}

/// Why a service that the registry found cannot fill a need. A later variant is a nearer miss.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, thiserror::Error)]
pub(crate) enum Unfit {
    #[error("is not announced in that role")]
    Role,
    #[error("is a store that this circuit would fill from itself")]
    Loop,
    #[error("has ended")]
    Ended,
    #[error("is already another operator of this circuit")]
    Taken,
    #[error("gives the schema `{0}`")]
    Schema(String),
    #[error("has an `allow` that does not list this provider, or lies under an exported view")]
    NotAllowed,
    #[error("is out of reach")]
    Unreachable,
}

impl Need {
    /// The circuit's needs, in the order of a depth-first walk that visits parents first.
    pub(crate) fn all_of(circuit: &Circuit, network: &dyn Network) -> Result<Vec<Need>, SetupError> {
        let mut needs = Vec::new();
        collect(&circuit.consumer.inputs, &circuit.consumer.inschemas, None, &[], network, &mut needs)?;
        Ok(needs)
    }

    pub(crate) fn query(&self) -> Query {
        Query {
            selection: self.selection.clone(),
            provider: self.provider.clone(),
            service: self.service.clone(),
            former: !self.is_operator(),
            returns: self.wants_one(),
        }
    }

    pub(crate) fn could_be(&self, source: &Endpoint) -> bool {
        self.provider.as_ref().is_none_or(|provider| *provider == source.provider)
            && self.service.as_ref().is_none_or(|service| *service == source.service)
    }

    pub(crate) fn is_operator(&self) -> bool {
        self.kind == NeedKind::Operator
    }

    pub(crate) fn wants_one(&self) -> bool {
        !matches!(self.kind, NeedKind::Producers { matching: Match::All, .. })
    }

    pub(crate) fn waits(&self) -> bool {
        matches!(self.kind, NeedKind::Producers { wait: true, .. })
    }

    /// Reachability is not checked, because a circuit that wants every match also takes in producers that are offline.
    pub(crate) fn check_fit(&self, found: &Found, manager: &ProviderName) -> Result<(), Unfit> {
        let offer = &found.listing.offer;
        match (self.kind, offer.role) {
            (NeedKind::Operator, ServiceRole::Operator) if found.listing.ended => return Err(Unfit::Ended),
            (NeedKind::Producers { .. }, ServiceRole::Store) if self.would_loop(found) => return Err(Unfit::Loop),
            (NeedKind::Operator, ServiceRole::Operator)
            | (NeedKind::Producers { .. }, ServiceRole::Producer | ServiceRole::Store) => {}
            _ => return Err(Unfit::Role),
        }
        if !offer.allows(manager, &found.provider) {
            return Err(Unfit::NotAllowed);
        }
        match (&self.schema, &offer.schema) {
            (Some(wanted), Some(given)) if wanted != given => Err(Unfit::Schema(given.clone())),
            _ => Ok(()),
        }
    }

    /// A circuit that has a store may read another store only by asking for that store's exact topic or endpoint.
    fn would_loop(&self, store: &Found) -> bool {
        let topics = &store.listing.offer.description.topics;
        let asked_for = self
            .selection
            .topic
            .as_ref()
            .is_some_and(|asked| topics.iter().any(|topic| topic.as_str() == asked.as_str()));
        let stores_there = topics.iter().any(|topic| self.stored_as.contains(topic));
        !self.stored_as.is_empty() && self.service.is_none() && (!asked_for || stores_there)
    }
}

/// `schema` is the output schema of the filter, buffer or store that the inputs feed, and so is expected of them too.
fn collect(
    inputs: &[Node],
    inschemas: &BTreeMap<usize, String>,
    schema: Option<&String>,
    stored_as: &[Topic],
    network: &dyn Network,
    needs: &mut Vec<Need>,
) -> Result<(), SetupError> {
    for (index, node) in inputs.iter().enumerate() {
        let schema = node.outschema.as_ref().or(inschemas.get(&index)).or(schema);
        let at = node.at.as_ref().map(|host| resolve(host, network)).transpose()?;
        let mut stored_below = stored_as.to_vec();
        let (kind, selector) = match &node.kind {
            NodeKind::Producer { selector, matching, wait } => {
                (NeedKind::Producers { matching: *matching, wait: *wait }, selector)
            }
            NodeKind::Operator(selector) => (NeedKind::Operator, selector),
            passing => {
                if let NodeKind::Store { topic, .. } = passing {
                    stored_below.push(topic.clone());
                }
                let schema = schema.filter(|_| !matches!(passing, NodeKind::Query(_) | NodeKind::Wasm { .. }));
                collect(&node.inputs, &node.inschemas, schema, &stored_below, network, needs)?;
                continue;
            }
        };
        let named = selector.endpoint.as_ref().map(|endpoint| resolve(&endpoint.host, network)).transpose()?;
        if let (Some(at), Some(named)) = (&at, &named)
            && at != named
        {
            return Err(SetupError::Contradiction(format!(
                "an operator is pinned at `{at}`, but its endpoint is on `{named}`"
            )));
        }
        needs.push(Need {
            kind,
            selection: Selection { topic: selector.topic.clone(), conditions: selector.conditions.clone() },
            provider: named.or(at),
            service: selector.endpoint.as_ref().and_then(|endpoint| endpoint.service.clone()),
            schema: schema.cloned(),
            interval: node.interval,
            stored_as: stored_below,
        });
        collect(&node.inputs, &node.inschemas, None, stored_as, network, needs)?;
    }
    Ok(())
}

pub(crate) fn resolve(host: &Host, network: &dyn Network) -> Result<ProviderName, SetupError> {
    match host {
        Host::Name(name) => Ok(name.clone()),
        Host::Address(address) => {
            network.provider_at(address).ok_or_else(|| SetupError::UnknownAddress(address.clone()))
        }
    }
}

impl fmt::Display for Need {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.write_str(if self.is_operator() { "operator" } else { "producer" })?;
        match (&self.provider, &self.service) {
            (Some(provider), Some(service)) => write!(out, " `{provider}/{service}`")?,
            (Some(provider), None) => write!(out, " at `{provider}`")?,
            (None, _) => {}
        }
        if let Some(topic) = &self.selection.topic {
            write!(out, " on topic `{topic}`")?;
        }
        for (index, condition) in self.selection.conditions.iter().enumerate() {
            write!(out, " {} {condition}", if index == 0 { "with" } else { "and" })?;
        }
        self.schema.as_ref().map_or(Ok(()), |schema| write!(out, " for the schema `{schema}`"))
    }
}
