//! Real swarms on loopback.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use libp2p::identity::Keypair;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;
use tokio::time::{sleep, timeout};

use super::*;

/// Only a failing test waits this long.
const PATIENCE: Duration = Duration::from_secs(30);

struct Node {
    network: Network,
    inputs: mpsc::Receiver<Input>,
    key: PublicKey,
    address: String,
}

impl Node {
    async fn start(seed: u8) -> Node {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let address = listener.local_addr().unwrap().to_string();
        let (sender, inputs) = mpsc::channel(16);
        let key = addressing::public_key(Keypair::ed25519_from_bytes([seed; 32]).unwrap().public().to_peer_id());
        Node {
            network: Network::start([seed; 32], Some(listener), Detours::default(), sender).unwrap(),
            inputs,
            key: key.unwrap(),
            address,
        }
    }

    fn entry(&self) -> (PublicKey, Vec<String>) {
        (self.key, vec![self.address.clone()])
    }

    async fn next_of_all(&mut self) -> Input {
        timeout(PATIENCE, self.inputs.recv()).await.expect("an input").unwrap()
    }

    /// The DHT's own dials are answered too, at any time.
    async fn next(&mut self) -> Input {
        loop {
            match self.next_of_all().await {
                Input::DialAnswered { .. } => {}
                input => return input,
            }
        }
    }

    async fn connected(&mut self) -> (ConnectionId, PublicKey, Option<String>) {
        match self.next().await {
            Input::Connected { connection, key, dialed } => (connection, key, dialed),
            other => panic!("expected a connection, not {other:?}"),
        }
    }

    /// Returns the connection's id at each end.
    async fn connect(&mut self, other: &mut Node, address: &str) -> (ConnectionId, ConnectionId) {
        assert!(self.network.dial(other.key, address.into()).is_none());
        assert!(matches!(self.next_of_all().await, Input::DialAnswered { key, .. } if key == other.key));
        let ours = self.connected().await;
        let theirs = other.connected().await;
        assert_eq!((ours.1, ours.2.as_deref()), (other.key, Some(address)));
        assert_eq!((theirs.1, theirs.2), (self.key, None));
        (ours.0, theirs.0)
    }

    async fn receive(&mut self, from: ConnectionId, length: usize) -> Vec<u8> {
        let mut received = Vec::new();
        while received.len() < length {
            match self.next().await {
                Input::Received { connection, bytes } if connection == from => received.extend(bytes),
                other => panic!("expected bytes, not {other:?}"),
            }
        }
        received
    }

    async fn expect_closed(&mut self, expected: ConnectionId) {
        let input = self.next().await;
        assert!(matches!(input, Input::Closed { connection } if connection == expected), "{input:?}");
    }

    async fn expect_found(&mut self, other: &Node) {
        let input = self.next().await;
        let is_it = |key: &PublicKey, address: &String| *key == other.key && *address == other.address;
        assert!(matches!(&input, Input::FoundCore { key, address } if is_it(key, address)), "{input:?}");
    }

    async fn dial_failure(&mut self, key: PublicKey, address: &str) -> String {
        self.network.dial(key, address.into());
        match self.next().await {
            Input::DialFailed { key: failed, reason } if failed == key => reason,
            other => panic!("expected a failed dial, not {other:?}"),
        }
    }
}

/// An address that refuses connections for as long as the socket is kept.
fn dead_address() -> (tokio::net::TcpSocket, String) {
    let socket = tokio::net::TcpSocket::new_v4().unwrap();
    socket.bind("127.0.0.1:0".parse().unwrap()).unwrap();
    let address = socket.local_addr().unwrap().to_string();
    (socket, address)
}

/// Relays one connection until `cut` is set, and from then on reads nothing. The task ends when the dialer's socket
/// is gone, which shows as a refused write.
async fn black_hole(target: String, cut: Arc<AtomicBool>) -> (String, tokio::task::JoinHandle<()>) {
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let address = listener.local_addr().unwrap().to_string();
    let relay = tokio::spawn(async move {
        let (mut near, _) = listener.accept().await.unwrap();
        let mut far = TcpStream::connect(target).await.unwrap();
        tokio::select! {
            _ = tokio::io::copy_bidirectional(&mut near, &mut far) => panic!("the link ended before the cut"),
            () = async { while !cut.load(Ordering::Relaxed) { sleep(Duration::from_millis(5)).await } } => {}
        }
        // These bytes only ever begin one long noise frame, so the dialer has no reason of its own to hang up.
        while near.write_all(&[0xFF]).await.is_ok() {
            sleep(Duration::from_millis(50)).await;
        }
    });
    (address, relay)
}

#[tokio::test]
async fn bytes_arrive_in_order_and_the_last_ones_before_the_close() {
    let mut a = Node::start(1).await;
    let mut b = Node::start(2).await;
    let by_name = b.address.replace("127.0.0.1", "localhost");
    let (at_a, at_b) = a.connect(&mut b, &by_name).await;
    let sent: Vec<u8> = (0..150_000u32).flat_map(u32::to_le_bytes).collect();
    for chunk in sent.chunks(7001) {
        a.network.send(at_a, Bytes::copy_from_slice(chunk));
    }
    assert_eq!(b.receive(at_b, sent.len()).await, sent);

    b.network.send(at_b, Bytes::from_static(b"refused"));
    b.network.close(at_b);
    assert_eq!(a.receive(at_a, 7).await, b"refused");
    a.expect_closed(at_a).await;
}

#[tokio::test]
async fn a_failed_dial_or_a_close_leaves_the_peers_other_connections_alone() {
    let mut a = Node::start(1).await;
    let mut b = Node::start(2).await;
    let c = Node::start(3).await;
    let address = b.address.clone();
    let first = a.connect(&mut b, &address).await;
    let second = a.connect(&mut b, &address).await;
    let (_socket, dead) = dead_address();
    assert!(a.dial_failure(b.key, &dead).await.contains("refused"));
    assert!(a.dial_failure(b.key, &c.address).await.contains("another node"));
    assert!(a.dial_failure(b.key, "nonsense").await.contains("HOST:PORT"));
    a.network.close(first.0);
    b.expect_closed(first.1).await;

    a.network.send(second.0, Bytes::from_static(b"still here"));
    assert_eq!(b.receive(second.1, 10).await, b"still here");
}

#[tokio::test]
async fn a_close_frees_the_socket_in_a_black_hole() {
    let mut a = Node::start(1).await;
    let mut b = Node::start(2).await;
    let cut = Arc::new(AtomicBool::new(false));
    let (address, relay) = black_hole(b.address.clone(), cut.clone()).await;
    let (at_a, _) = a.connect(&mut b, &address).await;
    sleep(Duration::from_millis(100)).await;
    cut.store(true, Ordering::Relaxed);
    sleep(Duration::from_millis(100)).await;
    a.network.send(at_a, vec![0; 4 << 20].into());
    a.network.close(at_a);
    timeout(PATIENCE, relay).await.expect("the socket is closed").unwrap();
}

#[tokio::test]
async fn a_peer_that_does_not_read_is_dropped_at_the_queues_limit() {
    let mut a = Node::start(1).await;
    let mut b = Node::start(2).await;
    let address = b.address.clone();
    let (at_a, _) = a.connect(&mut b, &address).await;
    let chunk = Bytes::from(vec![0; pipe::MAX_QUEUED_BYTES / 16]);
    for _ in 0..=16 {
        a.network.send(at_a, chunk.clone());
    }
    a.expect_closed(at_a).await;
}

#[tokio::test]
async fn handshakes_are_bounded_and_their_places_come_back() {
    let mut a = Node::start(1).await;
    let mut b = Node::start(2).await;
    let address = b.address.clone();
    let mut silent = Vec::new();
    for _ in 0..links::MAX_HANDSHAKES {
        silent.push(TcpStream::connect(&address).await.unwrap());
    }
    let mut one_more = TcpStream::connect(&address).await.unwrap();
    let before_any_time_out = hourglass_provider::DIAL_TIMEOUT / 2;
    assert_eq!(timeout(before_any_time_out, one_more.read(&mut [0])).await.unwrap().unwrap(), 0);
    for mut socket in silent {
        socket.shutdown().await.unwrap();
        let _ = socket.read_to_end(&mut Vec::new()).await;
    }
    a.connect(&mut b, &address).await;
}

#[tokio::test]
async fn a_core_finds_one_that_it_never_heard_of_through_another() {
    let mut a = Node::start(1).await;
    let b = Node::start(2).await;
    let c = Node::start(3).await;
    b.network.set_cores(vec![a.entry(), c.entry()]);
    c.network.set_cores(vec![b.entry()]);
    a.network.set_cores(vec![b.entry()]);
    a.expect_found(&c).await;
}

#[tokio::test]
async fn a_core_that_moved_is_found_over_a_link_that_is_older_than_the_membership() {
    let mut a = Node::start(1).await;
    let mut b = Node::start(2).await;
    let c = Node::start(3).await;
    let address = b.address.clone();
    a.connect(&mut b, &address).await;
    let (_socket, old_address) = dead_address();
    b.network.set_cores(vec![a.entry(), c.entry()]);
    a.network.set_cores(vec![b.entry(), (c.key, vec![old_address])]);
    a.expect_found(&c).await;
}

#[tokio::test]
async fn the_dht_tells_strangers_and_former_cores_nothing() {
    let mut a = Node::start(1).await;
    let mut b = Node::start(2).await;
    let c = Node::start(3).await;
    let address = b.address.clone();
    a.connect(&mut b, &address).await;
    let two_walks = Duration::from_millis(1500);
    b.network.set_cores(vec![c.entry()]);
    a.network.set_cores(vec![b.entry()]);
    assert!(timeout(two_walks, a.inputs.recv()).await.is_err());

    b.network.set_cores(vec![a.entry(), c.entry()]);
    a.expect_found(&c).await;

    b.network.set_cores(vec![c.entry()]);
    a.network.set_cores(vec![(b.key, vec![address.replace("127.0.0.1", "localhost")])]);
    assert!(timeout(two_walks, a.inputs.recv()).await.is_err());
}

#[tokio::test]
async fn a_connection_that_never_opens_the_stream_is_dropped_unreported() {
    let a = Node::start(1).await;
    let mut b = Node::start(2).await;
    let relay = TcpListener::bind("127.0.0.1:0").await.unwrap();
    // Only the DHT dials, and it has no use for the link's stream.
    a.network.set_cores(vec![(b.key, vec![relay.local_addr().unwrap().to_string()])]);
    let (mut near, _) = relay.accept().await.unwrap();
    let mut far = TcpStream::connect(&b.address).await.unwrap();
    assert!(timeout(PATIENCE, tokio::io::copy_bidirectional(&mut near, &mut far)).await.is_ok());
    assert!(b.inputs.try_recv().is_err());
}
