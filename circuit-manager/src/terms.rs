//! What an application asked for. None of it changes while the circuit lives.

use std::time::Duration;

use hourglass_hcdl::Circuit;
use hourglass_model::time::Now;
use hourglass_model::{CircuitId, Delivery, LeaseTerm, Predicates, Priority, ProviderName, ServiceName, Start, Value};
use hourglass_registry::{CONTROL_TOPIC, Listing};
use hourglass_services::ServiceRole;
use hourglass_services::flow::{Begin, Birth, Owner};
use hourglass_services::layer::{Description, Offer};

use crate::VIEW_CIRCUITS;
use crate::need::Need;

const UNNAMED_LEASE: Duration = Duration::from_secs(60);
const NAMED_LEASE: Duration = Duration::from_secs(7 * 24 * 60 * 60);
/// A longer request is listed under the control topic without its text.
const LISTED_HCDL_BYTES: usize = 2048;

pub(crate) struct Terms {
    pub(crate) id: CircuitId,
    pub(crate) owner: Owner,
    /// The HCDL that was asked for, in [`canonical`] form.
    pub(crate) request: String,
    pub(crate) birth: Birth,
    pub(crate) begin: Begin,
    pub(crate) priority: Priority,
    pub(crate) delivery: Delivery,
    pub(crate) notify: bool,
    pub(crate) needs: Vec<Need>,
}

impl Terms {
    pub(crate) fn new(id: CircuitId, owner: Owner, request: &Circuit, needs: Vec<Need>, now: Now) -> Terms {
        Terms {
            id,
            request: canonical(request, owner.name.is_some()),
            owner,
            birth: Birth::at(now),
            begin: match request.from {
                Start::Now => Begin::Creation,
                Start::Beginning => Begin::Oldest,
                Start::AcceptedAgo(ago) => Begin::Earlier(ago),
                Start::At(time) => Begin::EventTime(time),
                Start::Ago(ago) => Begin::EventTime(now.wall_at(now.time - ago)),
            },
            priority: request.priority,
            delivery: request.delivery,
            notify: request.notify,
            needs,
        }
    }

    pub(crate) fn manager(&self) -> &ProviderName {
        &self.owner.manager
    }

    pub(crate) fn is_exported_view(&self) -> bool {
        self.owner.name.as_ref().is_some_and(|name| name.starts_with(VIEW_CIRCUITS))
    }

    /// The indices of the needs that producers fill.
    pub(crate) fn producer_needs(&self) -> impl Iterator<Item = usize> {
        (0..self.needs.len()).filter(|need| !self.needs[*need].is_operator())
    }

    pub(crate) fn listed_name(&self) -> ServiceName {
        format!("$circuit/{}", self.id).parse().expect("a circuit's id is short and has no reserved character")
    }

    /// The circuit's entry under the control topic, where other managers can find it.
    pub(crate) fn listing(&self) -> Listing {
        let hcdl = Some(&self.request).filter(|request| request.len() <= LISTED_HCDL_BYTES);
        let facts = [("id", Some(self.id.to_string())), ("name", self.owner.name.clone()), ("hcdl", hcdl.cloned())];
        let predicates: Predicates =
            facts.into_iter().filter_map(|(key, text)| Some((key.to_owned(), Value::Text(text?)))).collect();
        let topic = CONTROL_TOPIC.parse().expect("the control topic is valid");
        let description = Description { topics: vec![topic], predicates };
        Listing::new(self.listed_name(), Offer { role: ServiceRole::Circuit, description, ..Offer::default() })
    }
}

/// The form in which a request is stored and compared: printed, with its default lease filled in.
pub(crate) fn canonical(request: &Circuit, is_named: bool) -> String {
    Circuit { lease: Some(lease_of(request, is_named)), ..request.clone() }.to_string()
}

pub(crate) fn lease_of(request: &Circuit, is_named: bool) -> LeaseTerm {
    request.lease.unwrap_or(LeaseTerm::For(if is_named { NAMED_LEASE } else { UNNAMED_LEASE }))
}
