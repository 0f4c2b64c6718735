//! Revoking a member. It is first asked what it still owes, so that a circuit which has had everything gets no gap.

use std::collections::VecDeque;
use std::time::Duration;

use hourglass_model::ProviderName;
use hourglass_model::time::Time;
use hourglass_services::layer::OwedFlows;
use hourglass_storage::Table;

use super::Node;
use super::requests::Outcome;
use crate::api::{Answer, Problem, ProblemKind};
use crate::membership::Member;
use crate::seam::RequestId;
use crate::wire::Text;

/// A member that does not answer in this time is revoked all the same.
const PATIENCE: Duration = Duration::from_secs(2);

/// The requests that wait for a member's answer, each until some time.
#[derive(Default)]
pub(super) struct PendingRevocations(VecDeque<(Time, ProviderName, RequestId)>);

impl PendingRevocations {
    pub(super) fn deadline(&self) -> Time {
        self.0.front().map_or(Time::NEVER, |(until, ..)| *until)
    }

    pub(super) fn take_all(&mut self) -> impl Iterator<Item = RequestId> {
        self.0.drain(..).map(|(.., request)| request)
    }
}

impl Node {
    pub(super) fn revoke(&mut self, request: RequestId, name: &ProviderName) -> Result<Outcome, Problem> {
        self.check_authority(name, "revoke")?;
        self.cancel_unused_invite(name);
        match self.around.directory.get(name) {
            Some(member) if !member.is_revoked() => {
                self.pending_revocations.0.push_back((self.now.time + PATIENCE, name.clone(), request));
                self.post(name, Text::AskOwed);
                return Ok(Outcome::Later);
            }
            Some(_) => self.revoke_member(name, None),
            None if self.issued_invite(name).is_some() => Table::Invite.delete(self.layer.storage(), name.as_str()),
            None => {
                let detail = format!(
                    "`{name}` is no member, and has no invite from this core; `hourglass status` lists its peers"
                );
                return Err(ProblemKind::NotFound.because(detail));
            }
        }
        Ok(Outcome::Synced(Answer::Done))
    }

    pub(super) fn on_ask_owed(&mut self, from: &ProviderName) {
        if self.around.directory.get(from).is_some_and(Member::is_live_core) {
            self.post(from, Text::Owed(self.layer.owed_flows()));
        }
    }

    pub(super) fn on_owed(&mut self, from: &ProviderName, owed: Option<OwedFlows>) {
        let pending = &mut self.pending_revocations.0;
        let first = pending.iter().position(|(_, member, _)| member == from);
        if let Some((.., request)) = first.and_then(|at| pending.remove(at)) {
            self.revoke_member(from, owed);
            self.reply_when_synced(request, Answer::Done);
        }
    }

    pub(super) fn revoke_silent_members(&mut self) {
        while let Some((_, member, _)) =
            self.pending_revocations.0.front().filter(|(until, ..)| *until <= self.now.time)
        {
            self.on_owed(&member.clone(), None);
        }
    }

    fn revoke_member(&mut self, name: &ProviderName, owed: Option<OwedFlows>) {
        let member = self.around.directory.get(name).expect("a member is never forgotten").clone();
        // Revoking a name again cancels the invites for it that were issued in between, at any core.
        let revoked_through = member.grant.version.max(member.revoked_through.saturating_add(1));
        self.around.directory.merge(Member { revoked_through, owed, ..member }, self.layer.storage());
        // The member's record goes first, since the signed one does not say what it owed.
        self.spread_member_changes();
        self.spread_revocations([]);
    }
}
