//! Producers that a proxy inside the node announces by itself, as MQTT's does for each topic.
//!
//! Each carries the proxy's claim, by which the proxy knows it after a restart. An application's announcement ends the
//! claim, so a proxy never takes an application's service for its own.

use hourglass_hcdl::{LeaseTerm, ServiceName};
use serde::{Deserialize, Serialize};

use super::{AnnounceError, Offer, Service, ServiceLayer};

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Claim {
    pub proxy: String,
    /// What the proxy first made the service for, in the proxy's own words.
    pub source: String,
}

/// All that a proxy needs to know of a service before it gives it items.
#[derive(Clone, Debug, PartialEq)]
pub struct Terms {
    pub offer: Offer,
    pub time_field: Option<String>,
    /// `None` on an application's service.
    pub claim: Option<Claim>,
}

impl Service {
    pub fn terms(&self) -> Terms {
        let record = &self.record;
        Terms { offer: record.offer.clone(), time_field: record.time_field.clone(), claim: record.claim.clone() }
    }

    /// Sources may share a service if they agree on all else.
    pub fn stands_on(&self, terms: &Terms) -> bool {
        let record = &self.record;
        (&record.offer, &record.time_field) == (&terms.offer, &terms.time_field)
            && record.claim.as_ref().map(|claim| &claim.proxy) == terms.claim.as_ref().map(|claim| &claim.proxy)
    }
}

impl ServiceLayer {
    pub fn claimed_services(&self) -> impl ExactSizeIterator<Item = &ServiceName> {
        self.claimed.iter()
    }

    /// As [`announce`](Self::announce), but a service that has ended stays so until it is given items.
    pub fn announce_terms(&mut self, name: &ServiceName, terms: Terms, term: LeaseTerm) -> Result<(), AnnounceError> {
        let end = self.services.get(name).map(|service| (service.record.ended, service.record.is_overdue));
        self.announce(name, terms.offer, term, terms.time_field)?;
        if let Some(Service { record, .. }) = self.services.get_mut(name) {
            (record.ended, record.is_overdue) = end.unwrap_or_default();
            record.claim = terms.claim;
            self.claimed.extend(record.claim.is_some().then(|| name.clone()));
        }
        self.save_service(name);
        Ok(())
    }
}
