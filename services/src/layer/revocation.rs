//! What a revocation does to the flows that come from the revoked provider.

use hourglass_model::entry::GapReason;
use hourglass_model::{FlowId, ProviderName, ServiceName};
use serde::{Deserialize, Serialize};

use super::{Intake, ServiceLayer};
use crate::flow::{Health, Lineage, Mark, Refusal, Stop};

/// A provider that owes more flows than this gives no list, and each circuit that reads it gets a gap.
const MOST_OWED_FLOWS: usize = 1024;

/// The flows for which a provider has items that it does not know to be delivered, each with where those items end.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct OwedFlows(Vec<(FlowId, Mark)>);

impl OwedFlows {
    /// Whether a flow from a producer has had everything. Word of that may not have reached its source.
    fn is_whole(&self, intake: &Intake) -> bool {
        let (spec, Some(reached)) = (intake.spec(), intake.progress.cursor.mark()) else { return false };
        let has_reached = |end: &Mark| spec.digest.is_none() && reached.epoch == end.epoch && reached >= *end;
        // A range ends here, so nothing would make good what its source has forgotten.
        spec.is_from_producer()
            && spec.stop == Stop::Never
            && self.0.iter().all(|(flow, end)| *flow != spec.id || has_reached(end))
    }
}

impl ServiceLayer {
    pub fn owed_flows(&self) -> Option<OwedFlows> {
        let mut owed = Vec::new();
        for (flow, feed) in &self.feeds {
            let Some(service) = self.services.get(&feed.spec.source.service) else { continue };
            let head = self.storage.head(service.record.log);
            let has_items = feed.owed_from(feed.progress.delivered.position).is_some_and(|from| from < head);
            // A query waits for a live producer, until a gap tells it not to.
            if has_items || (feed.spec.digest.is_some() && !service.has_ended()) {
                owed.push((*flow, Lineage::of(&self.storage, service.record.log).mark(head)));
            }
        }
        (owed.len() <= MOST_OWED_FLOWS).then_some(OwedFlows(owed))
    }

    /// Its circuits go, and those that read from it get a gap, unless they have no end and `owed` shows that they
    /// have had everything.
    pub fn note_revoked(&mut self, provider: &ProviderName, owed: Option<&OwedFlows>) {
        // A provider that has gone back may have lost what the list takes to be delivered.
        let owed = owed.filter(|_| self.storage.rollback().is_none() && !self.has_lately_gone_back());
        for flow in self.flows_from(provider) {
            let Some(intake) = self.intakes.get_mut(&flow) else { continue };
            intake.is_source_revoked = true;
            if owed.is_some_and(|owed| owed.is_whole(intake)) {
                intake.progress.warned = Some(GapReason::Revoked);
            }
            self.disconnect(flow, Some(false));
            self.be_refused(flow, Refusal::Revoked);
        }
        self.revoke_circuits_of(provider);
    }

    /// Lets go of the items that came while the managers of a service's vanished flows were surely still revoked.
    pub(super) fn release_revoked_holds(&mut self, name: &ServiceName) {
        let service = self.services.get_mut(name).expect("only a service that exists is trimmed");
        if service.progress.vanished_flows.first_held().is_some() {
            let informed = self.contact.informed_until(self.now.time);
            let position = self.storage.seek(service.record.log, &|stamp| stamp.accepted > informed);
            service.progress.vanished_flows.release(informed, position, self.now.time);
        }
    }

    /// The flows from a revoked provider that has been invited back try again.
    pub fn note_readmitted(&mut self, provider: &ProviderName) {
        self.reinstate_circuits_of(provider);
        let now = self.now.time;
        let holding = self.services.iter_mut().filter_map(|(name, service)| {
            service.progress.vanished_flows.on_readmitted(provider, now).then(|| name.clone())
        });
        Vec::from_iter(holding).iter().for_each(|name| self.save_service_progress(name));
        for flow in self.flows_from(provider) {
            let Some(intake) = self.intakes.get_mut(&flow) else { continue };
            intake.is_source_revoked = false;
            let has_ended = intake.ends_with_revocation() || intake.progress.finished.is_some();
            if intake.health != Health::Refused(Refusal::Revoked) || has_ended {
                continue;
            }
            intake.progress.warned.take_if(|reason| *reason == GapReason::Revoked);
            self.set_health(flow, Health::Disconnected);
            self.connect(flow);
        }
    }
}
