//! Replies and messages that must wait until the changes before them are on disk.

use std::collections::{BTreeSet, VecDeque};

use hourglass_model::{ProviderName, ServiceName};
use hourglass_storage::Commit;

use crate::api::Answer;
use crate::driver::{ConnectionId, RequestId};
use crate::membership::Grant;
use crate::wire::{Body, Greeting};

pub(crate) enum AfterSync {
    Reply {
        id: RequestId,
        answer: Answer,
    },
    /// List a new service in the registry, and then answer the request that announced it, if one waits.
    List {
        name: ServiceName,
        reply: Option<(RequestId, Answer)>,
    },
    Send {
        to: ProviderName,
        body: Body,
    },
    Welcome {
        connection: ConnectionId,
        greeting: Box<Greeting>,
        grant: Grant,
    },
}

/// Actions come out in the order in which they went in.
#[derive(Default)]
pub(crate) struct Deferred {
    /// The actions of this turn, whose commit is not known until the turn has made all of its changes.
    open: Vec<AfterSync>,
    /// The actions of earlier turns, each with the commit that it waits for.
    sealed: VecDeque<(Commit, AfterSync)>,
    /// The services of the `List` actions.
    unlisted: BTreeSet<ServiceName>,
}

impl Deferred {
    pub(crate) fn push(&mut self, action: AfterSync) {
        if let AfterSync::List { name, .. } = &action {
            self.unlisted.insert(name.clone());
        }
        self.open.push(action);
    }

    /// Makes this turn's actions wait for `commit`, which must include all of this turn's changes.
    pub(crate) fn seal(&mut self, commit: Commit) {
        self.sealed.extend(self.open.drain(..).map(|action| (commit, action)));
    }

    pub(crate) fn pop_synced(&mut self, synced: Commit) -> Option<AfterSync> {
        let (_, action) = self.sealed.pop_front_if(|(commit, _)| *commit <= synced)?;
        if let AfterSync::List { name, .. } = &action {
            self.unlisted.remove(name);
        }
        Some(action)
    }

    /// Whether a service is new and not yet on disk. It must stay out of the registry until then, because a power cut
    /// could leave the listing without its service, which would look like lost data.
    pub(crate) fn is_unlisted(&self, name: &ServiceName) -> bool {
        self.unlisted.contains(name)
    }

    pub(crate) fn unlisted(&self) -> impl Iterator<Item = &ServiceName> {
        self.unlisted.iter()
    }

    /// Whether another turn is needed to [`seal`](Self::seal) some actions.
    pub(crate) fn has_open(&self) -> bool {
        !self.open.is_empty()
    }

    pub(crate) fn awaits_sync(&self) -> bool {
        !self.sealed.is_empty()
    }

    /// Drops every action, for a journal that has failed. Returns the requests that were waiting.
    pub(crate) fn into_requests(self) -> impl Iterator<Item = RequestId> {
        let actions = self.sealed.into_iter().map(|(_, action)| action).chain(self.open);
        actions.filter_map(|action| match action {
            AfterSync::Reply { id, .. } | AfterSync::List { reply: Some((id, _)), .. } => Some(id),
            _ => None,
        })
    }

    pub(crate) fn check_invariants(&self) {
        assert!(self.unlisted.len() <= self.open.len() + self.sealed.len(), "a service will never be listed");
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn reply(id: u64) -> AfterSync {
        AfterSync::Reply { id: RequestId(id), answer: Answer::Done }
    }

    #[test]
    fn an_action_waits_for_the_commit_of_its_own_turn() {
        let mut deferred = Deferred::default();
        deferred.push(reply(1));
        assert!(deferred.pop_synced(Commit(9)).is_none());
        deferred.seal(Commit(1));
        deferred.push(reply(2));
        deferred.seal(Commit(2));
        deferred.push(reply(3));

        assert!(matches!(deferred.pop_synced(Commit(1)), Some(AfterSync::Reply { id: RequestId(1), .. })));
        assert!(deferred.pop_synced(Commit(1)).is_none());
        assert_eq!(Vec::from_iter(deferred.into_requests()), [RequestId(2), RequestId(3)]);
    }

    #[test]
    fn a_new_service_is_unlisted_until_it_is_synced() {
        let name: ServiceName = "meter".parse().unwrap();
        let mut deferred = Deferred::default();
        deferred.push(AfterSync::List { name: name.clone(), reply: None });
        deferred.seal(Commit(1));
        assert!(deferred.pop_synced(Commit(0)).is_none() && deferred.is_unlisted(&name));
        assert!(deferred.pop_synced(Commit(1)).is_some() && !deferred.is_unlisted(&name));
    }
}
