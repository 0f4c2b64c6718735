//! The requests that wait for something other than the disk: new lines, the registry, the manager or another provider.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::time::Duration;

use hourglass_model::time::Time;
use hourglass_model::timers::Timers;
use hourglass_model::{CircuitId, Endpoint, ProviderName};
use hourglass_registry::{AskId, Found};
use hourglass_services::layer::InboxId;

use crate::CHECKED_ENTRIES;
use crate::api::Answer;
use crate::driver::RequestId;
use crate::requests::{CircuitRequest, Read};

/// An announcement is valid without the registry, so its reply waits no longer than this on a link that may be dead.
const CONFIRM_TIMEOUT: Duration = Duration::from_secs(1);
const DRAIN_TIMEOUT: Duration = Duration::from_secs(10);
/// A member that does not say what it owes within this time is revoked anyway.
const OWED_TIMEOUT: Duration = Duration::from_secs(2);

/// A request waits for one thing at a time, and whoever takes it out must reply to it or make it wait again.
#[derive(Default)]
pub(crate) struct Waiting {
    /// The driver bounds the number of open reads.
    reads: BTreeMap<RequestId, (InboxId, Read)>,
    readers: BTreeMap<InboxId, BTreeSet<RequestId>>,
    lookups: BTreeMap<AskId, Lookup>,
    lookup_timers: Timers<AskId>,
    /// For each circuit that is being set up: the request that created it, and then any that asked for it again.
    setups: BTreeMap<CircuitId, Vec<RequestId>>,
    moves: BTreeMap<CircuitId, VecDeque<RequestId>>,
    /// Each with whether the provider was asked to start draining or to stop.
    drains: VecDeque<(AskedProvider, bool)>,
    revocations: VecDeque<AskedProvider>,
}

/// A request that waits for the registry.
pub(crate) struct Lookup {
    pub(crate) request: RequestId,
    pub(crate) purpose: Purpose,
    pub(crate) found: BTreeMap<Endpoint, Found>,
}

pub(crate) enum Purpose {
    ListServices,
    /// SQL is compiled only once the registry has said which views exist.
    CompileSql(Box<CircuitRequest>),
    /// The lookup only shows that a change has reached the roots, so that whoever gets the answer can find it there.
    Confirm(Answer),
}

/// A request that waits for another provider's reply.
struct AskedProvider {
    request: RequestId,
    provider: ProviderName,
    until: Time,
}

impl Waiting {
    pub(crate) fn add_read(&mut self, request: RequestId, inbox: InboxId, read: Read) {
        self.readers.entry(inbox.clone()).or_default().insert(request);
        self.reads.insert(request, (inbox, read));
    }

    /// Forgets a read whose client has left. Any other request still gets its reply.
    pub(crate) fn abandon(&mut self, request: RequestId) {
        let Some((inbox, _)) = self.reads.remove(&request) else { return };
        let readers = self.readers.get_mut(&inbox).expect("every read is indexed by its inbox");
        readers.remove(&request);
        if readers.is_empty() {
            self.readers.remove(&inbox);
        }
    }

    pub(crate) fn take_reads_of(&mut self, inbox: &InboxId) -> Vec<(RequestId, Read)> {
        let readers = self.readers.remove(inbox).unwrap_or_default();
        readers.into_iter().map(|id| (id, self.reads.remove(&id).expect("an indexed read is waiting").1)).collect()
    }

    pub(crate) fn take_reads(&mut self) -> impl Iterator<Item = (RequestId, Read)> + use<> {
        self.readers.clear();
        std::mem::take(&mut self.reads).into_iter().map(|(request, (_, read))| (request, read))
    }

    pub(crate) fn add_lookup(&mut self, request: RequestId, ask: AskId, purpose: Purpose, now: Time) {
        if let Purpose::Confirm(_) = purpose {
            self.lookup_timers.schedule_by(&ask, now + CONFIRM_TIMEOUT);
        }
        self.lookups.insert(ask, Lookup { request, purpose, found: BTreeMap::new() });
    }

    /// Ignores the results of a lookup that has timed out, and listings that are kept only for circuits.
    pub(crate) fn on_found(&mut self, ask: AskId, found: Vec<Found>) {
        if let Some(lookup) = self.lookups.get_mut(&ask) {
            let current = found.into_iter().filter(|found| !found.listing.overdue);
            lookup.found.extend(current.map(|found| (found.endpoint(), found)));
        }
    }

    pub(crate) fn take_lookup(&mut self, ask: AskId) -> Option<Lookup> {
        self.lookup_timers.cancel(&ask);
        self.lookups.remove(&ask)
    }

    pub(crate) fn overdue_lookups(&mut self, now: Time) -> Vec<AskId> {
        self.lookup_timers.take_due(now)
    }

    pub(crate) fn add_setup(&mut self, request: RequestId, circuit: CircuitId) {
        self.setups.entry(circuit).or_default().push(request);
    }

    pub(crate) fn awaits_setup(&self, circuit: CircuitId) -> bool {
        self.setups.contains_key(&circuit)
    }

    /// The requests that wait for a circuit, each with whether it is the one that created the circuit.
    pub(crate) fn take_setup(&mut self, circuit: CircuitId) -> impl Iterator<Item = (RequestId, bool)> + use<> {
        let requests = self.setups.remove(&circuit).unwrap_or_default();
        requests.into_iter().enumerate().map(|(index, request)| (request, index == 0))
    }

    pub(crate) fn add_move(&mut self, request: RequestId, circuit: CircuitId) {
        self.moves.entry(circuit).or_default().push_back(request);
    }

    /// A circuit's moves end in the order in which they were requested.
    pub(crate) fn take_move(&mut self, circuit: CircuitId) -> Option<RequestId> {
        let requests = self.moves.get_mut(&circuit)?;
        let first = requests.pop_front();
        if requests.is_empty() {
            self.moves.remove(&circuit);
        }
        first
    }

    pub(crate) fn add_drain(&mut self, request: RequestId, provider: ProviderName, is_draining: bool, now: Time) {
        self.drains.push_back((AskedProvider { request, provider, until: now + DRAIN_TIMEOUT }, is_draining));
    }

    /// The oldest drain request that a provider's reply fits, since a provider replies in order. `is_draining` is the
    /// state in the reply, if any: a late reply may belong to a request that has timed out.
    pub(crate) fn take_drain(&mut self, provider: &ProviderName, is_draining: Option<bool>) -> Option<RequestId> {
        let fits = |(asked, wanted): &(AskedProvider, bool)| {
            asked.provider == *provider && is_draining.is_none_or(|state| state == *wanted)
        };
        let index = self.drains.iter().position(fits)?;
        self.drains.remove(index).map(|(asked, _)| asked.request)
    }

    pub(crate) fn take_overdue_drain(&mut self, now: Time) -> Option<(RequestId, ProviderName)> {
        let (asked, _) = self.drains.pop_front_if(|(asked, _)| asked.until <= now)?;
        Some((asked.request, asked.provider))
    }

    pub(crate) fn add_revocation(&mut self, request: RequestId, provider: ProviderName, now: Time) {
        self.revocations.push_back(AskedProvider { request, provider, until: now + OWED_TIMEOUT });
    }

    pub(crate) fn take_revocation(&mut self, provider: &ProviderName) -> Option<RequestId> {
        let index = self.revocations.iter().position(|asked| asked.provider == *provider)?;
        self.revocations.remove(index).map(|asked| asked.request)
    }

    pub(crate) fn take_overdue_revocation(&mut self, now: Time) -> Option<(RequestId, ProviderName)> {
        let asked = self.revocations.pop_front_if(|asked| asked.until <= now)?;
        Some((asked.request, asked.provider))
    }

    pub(crate) fn requests(&self) -> impl Iterator<Item = RequestId> {
        let lookups = self.lookups.values().map(|lookup| &lookup.request);
        let asked = self.drains.iter().map(|(asked, _)| asked).chain(&self.revocations).map(|asked| &asked.request);
        let of_circuits = self.setups.values().flatten().chain(self.moves.values().flatten());
        self.reads.keys().chain(lookups).chain(of_circuits).chain(asked).copied()
    }

    /// The circuits whose setup or move some request waits for.
    pub(crate) fn circuits(&self) -> impl Iterator<Item = CircuitId> {
        self.setups.keys().chain(self.moves.keys()).copied()
    }

    /// The providers whose reply some request waits for.
    pub(crate) fn providers(&self) -> impl Iterator<Item = &ProviderName> {
        self.drains.iter().map(|(asked, _)| asked).chain(&self.revocations).map(|asked| &asked.provider)
    }

    pub(crate) fn deadline(&self) -> Time {
        let oldest = self.drains.front().map(|(asked, _)| asked).into_iter().chain(self.revocations.front());
        oldest.map(|asked| asked.until).fold(self.lookup_timers.deadline(), Time::min)
    }

    pub(crate) fn check_invariants(&self) {
        for (request, (inbox, _)) in self.reads.iter().take(CHECKED_ENTRIES) {
            let is_indexed = self.readers.get(inbox).is_some_and(|readers| readers.contains(request));
            assert!(is_indexed, "{request:?} would not be woken by its inbox");
        }
        assert!(self.readers.len() <= self.reads.len(), "an inbox has readers that do not wait");
        let mut seen = BTreeSet::new();
        for request in self.requests().take(CHECKED_ENTRIES) {
            assert!(seen.insert(request), "{request:?} waits for two things");
        }
    }
}

#[cfg(test)]
mod tests {
    use hourglass_registry::Registry;

    use super::*;
    use crate::api::Inbox;
    use crate::testing::{circuit, name, second};

    #[test]
    fn an_inbox_wakes_its_own_readers_except_those_that_left() {
        let mut waiting = Waiting::default();
        for (request, id) in [(1, 1), (2, 1), (3, 2)] {
            let read = Read { inbox: Inbox::Circuit(circuit(id).to_string()), after: None, log: None, wait: true };
            waiting.add_read(RequestId(request), InboxId::Circuit(circuit(id)), read);
        }
        waiting.abandon(RequestId(1));
        waiting.check_invariants();

        let woken = waiting.take_reads_of(&InboxId::Circuit(circuit(1)));
        assert_eq!(Vec::from_iter(woken.iter().map(|(request, _)| *request)), [RequestId(2)]);
        assert_eq!(Vec::from_iter(waiting.requests()), [RequestId(3)]);
    }

    #[test]
    fn only_the_first_request_for_a_circuit_created_it() {
        let mut waiting = Waiting::default();
        waiting.add_setup(RequestId(1), circuit(1));
        waiting.add_setup(RequestId(2), circuit(1));
        assert_eq!(Vec::from_iter(waiting.take_setup(circuit(1))), [(RequestId(1), true), (RequestId(2), false)]);
        assert!(!waiting.awaits_setup(circuit(1)));
    }

    #[test]
    fn a_late_reply_to_a_drain_does_not_answer_the_request_to_undo_it() {
        let mut waiting = Waiting::default();
        waiting.add_drain(RequestId(1), name("edge"), true, second(0));
        assert_eq!(waiting.deadline(), second(10));
        assert_eq!(waiting.take_overdue_drain(second(10)), Some((RequestId(1), name("edge"))));

        waiting.add_drain(RequestId(2), name("edge"), false, second(11));
        assert_eq!(waiting.take_drain(&name("edge"), Some(true)), None);
        assert_eq!(waiting.take_drain(&name("edge"), Some(false)), Some(RequestId(2)));
    }

    #[test]
    fn a_confirmation_times_out_and_a_search_does_not() {
        let mut registry = Registry::new(name("edge"), None, Time::ZERO);
        let [confirmation, search] = [(); 2].map(|()| registry.confirm(None));
        let mut waiting = Waiting::default();
        waiting.add_lookup(RequestId(1), confirmation, Purpose::Confirm(Answer::Done), second(0));
        waiting.add_lookup(RequestId(2), search, Purpose::ListServices, second(0));
        assert_eq!(waiting.overdue_lookups(second(3600)), [confirmation]);
    }

    #[test]
    #[should_panic(expected = "waits for two things")]
    fn a_request_that_waits_twice_breaks_the_invariants() {
        let mut waiting = Waiting::default();
        waiting.add_move(RequestId(1), circuit(1));
        waiting.add_revocation(RequestId(1), name("edge"), second(0));
        waiting.check_invariants();
    }
}
