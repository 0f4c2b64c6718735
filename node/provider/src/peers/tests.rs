//! Two `Peers` that shake hands over a connection which delivers at once.

use hourglass_storage::Storage;

use super::*;
use crate::starts::Starts;
use crate::testing::{admit, founder, name, now_at, second, storage, sync};

const CONNECTION: ConnectionId = ConnectionId(1);

struct End {
    peers: Peers,
    membership: Membership,
    starts: Starts,
    storage: Storage,
    outputs: Outputs,
}

impl End {
    fn new(membership: Membership, mut storage: Storage) -> End {
        let starts = Starts::load(&mut storage, membership.instance()).unwrap();
        let peers = Peers::new(membership.role(), Duration::from_secs(60), 1);
        End { peers, membership, starts, storage, outputs: Outputs::default() }
    }

    fn handshake(&mut self, time: Time) -> Handshake<'_> {
        let End { peers, membership, starts, storage, outputs } = self;
        Handshake { peers, membership, starts, registry: None, storage, outputs, now: now_at(time) }
    }

    fn send_to(&mut self, other: &mut End) {
        assert!(self.peers.transmit(CONNECTION, Time::ZERO, self.membership.directory(), &mut self.outputs).is_none());
        while let Some(output) = self.outputs.pop() {
            if let Output::Send { bytes, .. } = output {
                other.peers.receive(CONNECTION, &bytes, Time::ZERO);
            }
        }
        while let Some(Message::Control(control)) = other.peers.next_message(CONNECTION, now_at(Time::ZERO)).unwrap() {
            other.on_control(control);
        }
        other.peers.check_invariants();
    }

    fn on_control(&mut self, control: Control) {
        let authenticated = match control {
            Control::Hello(greeting) => match self.handshake(Time::ZERO).on_hello(CONNECTION, greeting) {
                Some(Progress::Authenticated(authenticated)) => Some(authenticated),
                _ => None,
            },
            Control::Welcome(greeting, _) => self.handshake(Time::ZERO).on_welcome(CONNECTION, greeting),
            Control::Refuse(rejection) => {
                let key = self.peers.key_of_refusing_core(CONNECTION).unwrap();
                return self.handshake(Time::ZERO).on_refused(key, *rejection);
            }
            _ => panic!("no other message belongs to a handshake"),
        };
        if let Some(Authenticated { peer, .. }) = authenticated {
            self.peers.admit(&peer, Time::ZERO);
        }
    }
}

/// A core, and an edge that has dialed it.
fn connected() -> (End, End) {
    let mut core_storage = storage();
    let mut core = founder("core", &mut core_storage);
    let (edge, edge_storage) = admit(&mut core, "edge", Role::Edge, &mut core_storage);
    let mut core = End::new(core, core_storage);
    let mut edge = End::new(edge, edge_storage);
    core.handshake(Time::ZERO).on_connected(CONNECTION, edge.membership.key(), None);
    edge.handshake(Time::ZERO).on_connected(CONNECTION, core.membership.key(), Some("core:16800".into()));
    (core, edge)
}

fn exchange_greetings(core: &mut End, edge: &mut End) {
    edge.handshake(Time::ZERO).on_timer(CONNECTION);
    edge.send_to(core);
    core.send_to(edge);
}

#[test]
fn an_edge_links_to_a_core_only_once_its_start_is_on_disk() {
    let (mut core, mut edge) = connected();
    exchange_greetings(&mut core, &mut edge);
    assert_eq!(core.peers.all().len(), 0);

    sync(&mut edge.storage);
    exchange_greetings(&mut core, &mut edge);
    assert!(core.peers.get(&name("edge")).is_some());
    assert!(edge.peers.get(&name("core")).is_some());
}

#[test]
fn losing_an_edge_makes_only_the_route_to_that_edge_stale() {
    let (mut core, mut edge) = connected();
    sync(&mut edge.storage);
    exchange_greetings(&mut core, &mut edge);
    core.peers.take_stale_routes();

    let lost = core.peers.close(CONNECTION, &"the test cut it", second(1), &mut core.outputs);

    assert_eq!(lost.unwrap().name, name("edge"));
    let stale = core.peers.take_stale_routes();
    assert!(!stale.all);
    assert_eq!(stale.edges, [name("edge")].into());
    assert_eq!(core.peers.views(&core.membership, None, second(4))[0].away_s, Some(3));
}

#[test]
fn a_revoked_edge_is_refused_and_learns_why() {
    let (mut core, mut edge) = connected();
    core.membership.revoke(&name("edge"), None, &mut core.storage);
    sync(&mut edge.storage);
    exchange_greetings(&mut core, &mut edge);

    assert!(core.peers.connection(CONNECTION).is_none());
    assert!(edge.membership.knows_itself_revoked());
    assert!(edge.peers.refusal_warning().unwrap().contains("`edge` was revoked"));
}

#[test]
fn a_connection_that_never_says_hello_is_closed() {
    let (mut core, _) = connected();
    core.handshake(second(9)).on_timer(CONNECTION);
    assert_eq!(core.peers.handshaking(), [CONNECTION]);
    core.handshake(second(10)).on_timer(CONNECTION);
    assert!(matches!(core.outputs.pop(), Some(Output::Close { connection: CONNECTION })));
}
