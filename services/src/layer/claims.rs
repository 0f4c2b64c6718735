//! Producers that a proxy inside the node announces by itself, as MQTT's does for each topic.
//!
//! Each carries the proxy's claim, by which the proxy knows it after a restart. An application's announcement ends the
//! claim, so a proxy never takes an application's service for its own. What a proxy can never accept goes to
//! the one producer of `$rejected`.

use std::sync::Arc;
use std::time::Duration;

use hourglass_model::fair_share::unreserved;
use hourglass_model::items::Items;
use hourglass_model::{LeaseTerm, ServiceName};
use serde::{Deserialize, Serialize};

use super::accept::stored_size;
use super::report::{RATE_SPAN, UPLOAD_SPAN, time_to_fill};
use super::{AnnounceError, Full, LOSS_MEMORY, Offer, Rejected, Service, ServiceLayer};

/// Only its cap ever frees an item of `$rejected`.
const REJECTED_RETAIN: Duration = Duration::from_secs(100 * 365 * 24 * 60 * 60);

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Claim {
    pub proxy: String,
    /// What the proxy first made the service for, in the proxy's own words.
    pub source: String,
    /// Whose share of the limit on claims it counts against.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub sender: Option<Arc<Account>>,
}

/// A client can change its id at will, so claims are also counted by where it comes from.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Account {
    pub client: String,
    pub origin: String,
}

impl Account {
    /// For a sender that is its own origin.
    pub fn named(name: &str) -> Account {
        Account { client: name.to_owned(), origin: name.to_owned() }
    }
}

impl Claim {
    /// A claim counts against the limit once for each KiB of its source, which is kept in memory.
    pub fn weight_of(source: &str) -> usize {
        source.len().div_ceil(1 << 10).max(1)
    }
}

/// All that a proxy needs to know of a service before it gives it items.
#[derive(Clone, Debug, PartialEq)]
pub struct Terms {
    pub offer: Offer,
    pub time_field: Option<String>,
    /// `None` on an application's service.
    pub claim: Option<Claim>,
}

/// How much of the limit on claims is in use.
#[derive(Clone, Debug, Default)]
pub struct ClaimsReport {
    pub used: u64,
    /// A client or an origin, and how many it has.
    pub largest_holder: Option<(String, u64)>,
    /// How soon the largest holder will be refused, if new claims are still coming.
    pub full_in: Option<Duration>,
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
    pub fn claimed_services(&self) -> impl Iterator<Item = &ServiceName> {
        self.claimed.iter()
    }

    /// It visits every claim.
    pub fn claims_report(&self, limit: usize) -> ClaimsReport {
        let (now, used) = (self.now.time, self.claimed.total() as u64);
        let age = |name| Some(now.since(self.services.get(name)?.record.born.accepted));
        let ages = self.claimed.weights().filter_map(|(name, weight)| Some((age(name)?, weight)));
        let (mut recent, mut newest, mut span) = (0, RATE_SPAN, Duration::from_secs(1));
        for (age, weight) in ages {
            recent += if age < RATE_SPAN { weight } else { 0 };
            (newest, span) = (newest.min(age), span.max(age.min(RATE_SPAN)));
        }
        // They have stopped coming after twice their usual pause, which for a burst is next to nothing.
        let pause = (span.saturating_sub(newest) / u32::try_from(recent.max(1)).unwrap_or(u32::MAX)).max(UPLOAD_SPAN);
        let rate = if newest <= 2 * pause { recent as f64 / span.as_secs_f64() } else { 0.0 };
        let room = unreserved(limit as u64).saturating_sub(used);
        ClaimsReport {
            used,
            largest_holder: self.claimed.largest_holder().map(|(holder, held)| (holder.clone(), held as u64)),
            full_in: time_to_fill(room, rate),
        }
    }

    pub fn has_room_to_claim(&self, claim: &Claim, limit: usize) -> bool {
        self.claimed.has_room_for(claim, limit)
    }

    /// As [`announce`](Self::announce), but a service that has ended stays so until it is given items.
    pub fn announce_terms(&mut self, name: &ServiceName, terms: Terms, term: LeaseTerm) -> Result<(), AnnounceError> {
        let end = self.services.get(name).map(|service| (service.record.ended, service.record.is_overdue));
        self.announce(name, terms.offer, term, terms.time_field)?;
        if let Some(Service { record, .. }) = self.services.get_mut(name) {
            (record.ended, record.is_overdue) = end.unwrap_or_default();
            record.claim = terms.claim;
            self.claimed.set(name, record.claim.as_ref());
        }
        self.save_service(name);
        Ok(())
    }

    /// Announces the producer of `$rejected`, unless it exists.
    pub fn open_rejected(&mut self) {
        let name = self.rejected.name().clone();
        if self.services.contains_key(&name) {
            return;
        }
        self.create_service(&name, Rejected::offer());
        let record = &mut self.services.get_mut(&name).expect("it was just created").record;
        record.retain = Some(REJECTED_RETAIN);
        self.rejected.attach(record.log, &mut self.storage);
        self.save_service(&name);
    }

    /// Appends to `$rejected`, which only the disk can refuse.
    pub fn reject(&mut self, batches: Vec<Items>) -> Result<(), Full> {
        if self.storage.is_failing() || !self.has_disk_for(stored_size(&batches)) {
            return Err(Full::Disk);
        }
        self.open_rejected();
        self.append_own(&self.rejected.name().clone(), batches, None);
        self.rejected.note_growth(self.now.time);
        Ok(())
    }

    /// Brings `$rejected` under its cap, and gives how many items that dropped.
    pub fn trim_rejected(&mut self) -> u64 {
        let Some((dropped, base)) = self.rejected.trim(&mut self.storage) else { return 0 };
        self.note_dropped(&self.rejected.name().clone(), base);
        dropped
    }

    /// How many messages were ever rejected, and whether the last one is recent enough to warn of.
    pub fn rejected_items(&self) -> (u64, bool) {
        let is_recent = self.rejected.latest().is_some_and(|latest| self.now.time.since(latest) < LOSS_MEMORY);
        (self.rejected.count(&self.storage), is_recent)
    }
}
