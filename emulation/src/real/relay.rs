//! A relay that stands in for one link, with no delay of its own.
//!
//! A cut is a black hole, not a reset: neither end is told of anything, not even that the other has closed. After the
//! heal, a connection that both ends have kept goes on when TCP would next try.

use std::io;
use std::net::SocketAddr;
use std::sync::Mutex;

use super::connection::Route;
use super::fabric::Fabric;
use super::lock;
use crate::network::{HostId, Network, Way};

const BOTH: [Direction; 2] = [Direction::Up, Direction::Down];

/// Dropping it closes every connection.
pub struct Relay {
    fabric: Fabric,
    /// The cuts that are in force. One heal ends them all.
    cuts: Mutex<Vec<Way>>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Direction {
    /// From the node that dials to the one that listens.
    Up,
    Down,
}

impl Direction {
    fn hosts(self) -> (HostId, HostId) {
        match self {
            Direction::Up => (0, 1),
            Direction::Down => (1, 0),
        }
    }

    fn way(self) -> Way {
        Way::From(self.hosts().0)
    }
}

impl Relay {
    pub fn to(target: SocketAddr) -> io::Result<Relay> {
        let (from, to) = Direction::Up.hosts();
        Ok(Relay {
            fabric: Fabric::start(Network::with_seed(0), [Route { from, to, target }])?,
            cuts: Mutex::default(),
        })
    }

    /// Where to connect, to reach the target through this relay.
    pub fn address(&self) -> SocketAddr {
        self.fabric.addresses().next().expect("it has one route")
    }

    /// The flag that makes a node reach the target through this relay.
    pub fn flag(&self) -> String {
        self.fabric.flags(Direction::Up.hosts().0).collect()
    }

    pub fn cut(&self) {
        for direction in BOTH {
            self.cut_one_way(direction);
        }
    }

    /// Open connections go on carrying bytes the other way. No new one forms, since a handshake needs both.
    pub fn cut_one_way(&self, direction: Direction) {
        self.fabric.network(|network, _| {
            network.cut(direction.way());
            lock(&self.cuts).push(direction.way());
        });
    }

    pub fn heal(&self) {
        self.fabric.network(|network, _| {
            for way in lock(&self.cuts).drain(..) {
                network.heal(way);
            }
        });
    }

    /// Inverts one of the next bytes to pass this way.
    pub fn garble(&self, direction: Direction) {
        self.fabric.corrupt(direction.hosts().0);
    }

    /// Whether a [`garble`](Self::garble) still waits for bytes to pass.
    pub fn has_pending_corruption(&self) -> bool {
        self.fabric.has_pending_corruption()
    }

    /// The bytes that have got through this way, with their TCP/IP headers.
    pub fn carried(&self, direction: Direction) -> u64 {
        self.fabric.network(|network, _| network.carried().get(&direction.hosts()).copied().unwrap_or(0))
    }
}

#[cfg(test)]
mod tests {
    use std::io::{Read, Write};
    use std::net::{TcpListener, TcpStream};
    use std::time::{Duration, Instant};

    use super::*;
    use crate::network::Shape;
    use crate::real::ANY_PORT;

    fn relay() -> (Relay, TcpListener) {
        let target = TcpListener::bind(ANY_PORT).unwrap();
        (Relay::to(target.local_addr().unwrap()).unwrap(), target)
    }

    fn dial(relay: &Relay) -> TcpStream {
        TcpStream::connect(relay.flag().rsplit('=').next().unwrap()).unwrap()
    }

    fn connect(relay: &Relay, target: &TcpListener) -> (TcpStream, TcpStream) {
        (dial(relay), target.accept().unwrap().0)
    }

    fn pass(mut from: &TcpStream, mut to: &TcpStream) -> u8 {
        let mut byte = [7];
        from.write_all(&byte).unwrap();
        to.read_exact(&mut byte).unwrap();
        byte[0]
    }

    /// Neither bytes nor a close.
    fn hears_nothing(mut socket: &TcpStream) -> bool {
        socket.set_read_timeout(Some(Duration::from_millis(100))).unwrap();
        socket.read(&mut [0]).is_err_and(|error| error.kind() == io::ErrorKind::WouldBlock)
    }

    #[test]
    fn bytes_are_counted_and_corrupted_once_and_a_close_is_passed_on() {
        let (relay, target) = relay();
        let (dialer, mut listener) = connect(&relay, &target);
        relay.garble(Direction::Up);
        assert_eq!([pass(&listener, &dialer), pass(&dialer, &listener), pass(&dialer, &listener)], [7, !7, 7]);
        // The handshake is two packets up and one down.
        assert_eq!(
            [Direction::Up, Direction::Down].map(|direction| relay.carried(direction)),
            [4 * 52 + 2, 2 * 52 + 1]
        );
        drop(dialer);
        assert_eq!(listener.read(&mut [0]).unwrap(), 0);
    }

    #[test]
    fn bytes_and_a_close_wait_out_a_cut() {
        let (relay, target) = relay();
        let (mut dialer, listener) = connect(&relay, &target);
        relay.cut_one_way(Direction::Up);
        relay.cut();
        dialer.write_all(b"late").unwrap();
        drop(dialer);
        assert!(hears_nothing(&listener));
        relay.heal();
        listener.set_read_timeout(Some(Duration::from_secs(30))).unwrap();
        assert_eq!(io::read_to_string(listener).unwrap(), "late");
    }

    #[test]
    fn a_connection_costs_a_round_trip_before_its_first_byte_leaves() {
        let (relay, target) = relay();
        let shape = Shape { latency: Duration::from_millis(30), ..Shape::default() };
        for direction in BOTH {
            relay.fabric.network(|network, _| network.shape(direction.way(), shape.clone()));
        }
        let start = Instant::now();
        dial(&relay).write_all(b"given up").unwrap();
        let mut dialer = dial(&relay);
        dialer.write_all(b"x").unwrap();
        let mut byte = [0];
        target.accept().unwrap().0.read_exact(&mut byte).unwrap();
        assert_eq!(&byte, b"x");
        assert!(start.elapsed() >= shape.latency * 3);
    }

    #[test]
    fn a_sender_is_held_back_by_a_reader_that_stalls_and_loses_nothing() {
        let (relay, target) = relay();
        let (mut dialer, mut listener) = connect(&relay, &target);
        dialer.set_write_timeout(Some(Duration::from_millis(200))).unwrap();
        let mut sent = 0;
        while let Ok(length) = dialer.write(&[7; 1 << 16]) {
            sent += length as u64;
            assert!(sent < 128 << 20, "the relay takes whatever it is given");
        }
        drop(dialer);
        assert_eq!(io::copy(&mut listener, &mut io::sink()).unwrap(), sent);
    }

    #[test]
    fn a_dial_to_nobody_is_closed() {
        let nobody = crate::real::node::Port::reserve().unwrap();
        assert_eq!(dial(&Relay::to(nobody.address).unwrap()).read(&mut [0]).unwrap(), 0);
    }

    #[test]
    fn a_one_way_cut_leaves_the_other_way_open() {
        let (relay, target) = relay();
        let (dialer, mut listener) = connect(&relay, &target);
        relay.cut_one_way(Direction::Down);
        listener.write_all(b"lost").unwrap();
        assert_eq!(pass(&dialer, &listener), 7);
        assert!(hears_nothing(&dialer));
    }

    #[test]
    fn a_dial_during_a_cut_reaches_nobody() {
        let (relay, target) = relay();
        relay.cut();
        assert!(hears_nothing(&dial(&relay)));
        target.set_nonblocking(true).unwrap();
        assert!(target.accept().is_err());
    }
}
