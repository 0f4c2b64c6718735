//! Reading a consumer's lines or an operator's input, and waiting for more.

use std::collections::{BTreeMap, BTreeSet};

use hourglass_circuit_manager::Standing;
use hourglass_model::LeaseTerm;
use hourglass_services::layer::{InboxId, OffsetError};

use super::Node;
use super::requests::Outcome;
use crate::api::{Answer, Inbox, Page, Problem, ProblemKind, Request};
use crate::seam::RequestId;

/// One for each open read, of which the driver bounds the number.
#[derive(Default)]
pub(super) struct WaitingReads {
    requests: BTreeMap<RequestId, (InboxId, Request)>,
    by_inbox: BTreeMap<InboxId, BTreeSet<RequestId>>,
}

impl WaitingReads {
    pub(super) fn abandon(&mut self, id: RequestId) {
        if let Some((inbox, _)) = self.requests.remove(&id)
            && self.by_inbox.get_mut(&inbox).is_some_and(|ids| ids.remove(&id) && ids.is_empty())
        {
            self.by_inbox.remove(&inbox);
        }
    }

    pub(super) fn take_all(&mut self) -> impl Iterator<Item = (RequestId, Request)> + use<> {
        std::mem::take(self).requests.into_iter().map(|(id, (_, request))| (id, request))
    }
}

impl Node {
    pub(super) fn read(
        &mut self,
        id: RequestId,
        inbox: Inbox,
        after: Option<u64>,
        log: Option<String>,
        wait: bool,
    ) -> Result<Outcome, Problem> {
        let (inbox_id, lease, end) = match &inbox {
            Inbox::Circuit(circuit) => {
                let circuit = self.live_circuit(circuit)?;
                self.with_manager(|manager, context| manager.renew(circuit, context));
                let is_complete = self.manager.standing(circuit) == Some(Standing::Complete);
                let (_, _, last) = self.layer.offsets(circuit);
                (
                    InboxId::Circuit(circuit),
                    self.manager.lease(circuit).unwrap_or(LeaseTerm::Forever),
                    is_complete.then_some(last),
                )
            }
            Inbox::Operator(name) => {
                let lease = self.own_operator(name)?.lease();
                // A new read shows that the operator is back. One that was merely left open does not.
                if !wait {
                    self.layer.renew_service(name);
                }
                (InboxId::Operator(name.clone()), lease, None)
            }
        };
        let lines = self.layer.read(&inbox_id, after, log.as_deref()).map_err(|error| offset_problem(&error))?;
        let last = end.is_some_and(|end| lines.through >= end);
        if !wait || last || !lines.entries.is_empty() {
            return Ok(Outcome::Now(Answer::Page(Page::new(lines, last, lease))));
        }
        // By its id, so that a circuit which is made anew under the same name is not taken for this one.
        let inbox = if let InboxId::Circuit(circuit) = &inbox_id { Inbox::Circuit(circuit.to_string()) } else { inbox };
        self.reads.by_inbox.entry(inbox_id.clone()).or_default().insert(id);
        self.reads.requests.insert(id, (inbox_id, Request::Read { inbox, after: Some(lines.through), log, wait }));
        Ok(Outcome::Later)
    }

    pub(super) fn wake_readers(&mut self, inbox: &InboxId) {
        if let InboxId::Circuit(circuit) = inbox {
            self.discard_lines_of_export(*circuit);
        }
        for id in self.reads.by_inbox.remove(inbox).unwrap_or_default() {
            if let Some((_, request)) = self.reads.requests.remove(&id) {
                self.on_request(id, request);
            }
        }
    }

    pub(super) fn acknowledge(&mut self, circuit: &str, offset: u64, log: Option<&str>) -> Result<Outcome, Problem> {
        let circuit = self.live_circuit(circuit)?;
        let offset = self.layer.acknowledge(circuit, offset, log).map_err(|error| offset_problem(&error))?;
        self.with_manager(|manager, context| manager.renew(circuit, context));
        Ok(Outcome::Synced(Answer::Acked { offset }))
    }
}

pub(super) fn offset_problem(error: &OffsetError) -> Problem {
    let kind = match error {
        OffsetError::NoInbox => ProblemKind::NotFound,
        OffsetError::Freed(_) => ProblemKind::Gone,
        OffsetError::PastEnd { .. } | OffsetError::BadLogName => ProblemKind::Invalid,
        OffsetError::OtherLog(_) => ProblemKind::Conflict,
        OffsetError::Disk(_) => ProblemKind::Unavailable,
    };
    kind.because(error.to_string())
}
