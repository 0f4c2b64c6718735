//! Reading and acknowledging a consumer's lines, and reading an operator's input.

use hourglass_circuit_manager::{CircuitState, VIEW_CIRCUITS};
use hourglass_model::CircuitId;
use hourglass_services::layer::InboxId;

use super::Circuits;
use super::services::find_operator;
use crate::api::{Inbox, Page, Problem, Request};

/// The fields of [`Request::Read`].
pub(crate) struct Read {
    pub(crate) inbox: Inbox,
    pub(crate) after: Option<u64>,
    pub(crate) log: Option<String>,
    pub(crate) wait: bool,
}

impl From<Read> for Request {
    fn from(Read { inbox, after, log, wait }: Read) -> Request {
        Request::Read { inbox, after, log, wait }
    }
}

pub(crate) enum ReadResult {
    Page(Page),
    /// There is nothing yet. Try this read when the inbox has changed.
    Wait(InboxId, Read),
}

impl Circuits<'_> {
    pub(crate) fn read(&mut self, Read { inbox, after, log, wait }: Read) -> Result<ReadResult, Problem> {
        // The offset at which a complete circuit ends.
        let mut end = None;
        let (inbox_id, lease) = match &inbox {
            Inbox::Circuit(circuit) => {
                let id = self.renew(circuit)?;
                if self.manager.standing(id) == Some(CircuitState::Complete) {
                    let (_, _, last) = self.layer.offsets(id);
                    end = Some(last);
                }
                (InboxId::Circuit(id), self.manager.lease(id).expect("the circuit was just found"))
            }
            Inbox::Operator(name) => {
                let lease = find_operator(name, self.layer)?.lease();
                // A new read shows that the operator is back. A read that was merely left open does not.
                if !wait {
                    self.layer.renew_service(name);
                }
                (InboxId::Operator(name.clone()), lease)
            }
        };
        let lines = self.layer.read(&inbox_id, after, log.as_deref())?;
        let is_last = end.is_some_and(|end| lines.through >= end);
        if !wait || is_last || !lines.entries.is_empty() {
            return Ok(ReadResult::Page(Page::new(lines, is_last, lease)));
        }
        // The retry names the circuit by its id, so that it cannot read a new circuit that takes over the name.
        let inbox = if let InboxId::Circuit(id) = &inbox_id { Inbox::Circuit(id.to_string()) } else { inbox };
        Ok(ReadResult::Wait(inbox_id, Read { inbox, after: Some(lines.through), log, wait }))
    }

    /// Returns the offset that is acknowledged afterwards.
    pub(crate) fn acknowledge(&mut self, circuit: &str, offset: u64, log: Option<&str>) -> Result<u64, Problem> {
        let id = self.find_live(circuit)?;
        let offset = self.layer.acknowledge(id, offset, log)?;
        self.with_manager(|manager, context| manager.renew(id, context));
        Ok(offset)
    }

    /// Frees the lines of a circuit that runs an exported view. Nobody reads them, and its notices are in its store
    /// too.
    pub(crate) fn discard_lines_if_export(&mut self, circuit: CircuitId) {
        let name = self.manager.owner(circuit).and_then(|owner| owner.name.as_ref());
        if name.is_some_and(|name| name.starts_with(VIEW_CIRCUITS)) {
            let (_, last_offset, _) = self.layer.offsets(circuit);
            _ = self.layer.acknowledge(circuit, last_offset, None);
        }
    }
}
