//! A TCP relay on loopback that stands in for one link.
//!
//! A cut is a black hole, not a reset: bytes vanish, and neither end is told of anything, not even that the other has
//! closed. A connection that a cut has touched never recovers, as after a change of address behind NAT, so only a
//! new dial gets through after the heal.

use std::io::{self, Read, Write};
use std::net::{Ipv4Addr, Shutdown, SocketAddr, TcpListener, TcpStream};
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, Weak};
use std::thread;
use std::time::Duration;

/// As much as a node reads at once.
const CHUNK_BYTES: usize = 64 << 10;
/// A failed accept, as when descriptors run out, would fail again at once.
const ACCEPT_PAUSE: Duration = Duration::from_millis(50);

/// Dropping it closes every connection.
pub struct Relay {
    address: SocketAddr,
    shared: Arc<Shared>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Direction {
    /// From the node that dials to the one that listens.
    Up,
    Down,
}

struct Shared {
    target: SocketAddr,
    state: Mutex<State>,
    /// Indexed by [`Direction`], like every pair here.
    carried: [AtomicU64; 2],
    garbles_next: [AtomicBool; 2],
}

#[derive(Default)]
struct State {
    is_cut: bool,
    is_closed: bool,
    connections: Vec<Weak<Connection>>,
}

/// Its sockets stay open until both ends have closed theirs.
struct Connection {
    dialer: TcpStream,
    /// None if it was dialed during a cut.
    listener: Option<TcpStream>,
    is_dead: [AtomicBool; 2],
}

impl Relay {
    pub fn to(target: SocketAddr) -> io::Result<Relay> {
        let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0))?;
        let (state, carried, garbles_next) = Default::default();
        let shared = Arc::new(Shared { target, state, carried, garbles_next });
        let relay = Relay { address: listener.local_addr()?, shared: shared.clone() };
        thread::Builder::new().spawn(move || shared.accept(&listener))?;
        Ok(relay)
    }

    /// The flag that makes a node reach the target through this relay.
    pub fn flag(&self) -> String {
        format!("--dial-via={}={}", self.shared.target, self.address)
    }

    pub fn cut(&self) {
        self.cut_directions(&[Direction::Up, Direction::Down]);
    }

    /// Open connections go on carrying bytes the other way. No new one forms, since a handshake needs both.
    pub fn cut_one_way(&self, direction: Direction) {
        self.cut_directions(&[direction]);
    }

    fn cut_directions(&self, directions: &[Direction]) {
        let mut state = self.shared.state();
        state.is_cut = true;
        for connection in state.connections.iter().filter_map(Weak::upgrade) {
            directions.iter().for_each(|direction| connection.is_dead[*direction as usize].store(true, SeqCst));
        }
    }

    pub fn heal(&self) {
        self.shared.state().is_cut = false;
    }

    /// Inverts the last of the next bytes to pass this way.
    pub fn garble(&self, direction: Direction) {
        self.shared.garbles_next[direction as usize].store(true, SeqCst);
    }

    /// Whether a [`garble`](Self::garble) still waits for bytes to pass.
    pub fn is_garbling(&self) -> bool {
        self.shared.garbles_next.iter().any(|waits| waits.load(SeqCst))
    }

    /// The bytes that have got through this way.
    pub fn carried(&self, direction: Direction) -> u64 {
        self.shared.carried[direction as usize].load(SeqCst)
    }
}

impl Drop for Relay {
    fn drop(&mut self) {
        let mut state = self.shared.state();
        state.is_closed = true;
        state.connections.iter().filter_map(Weak::upgrade).for_each(|connection| connection.close());
        // Wakes the thread that accepts. It keeps the port until it has the lock, so this reaches nobody else.
        let _ = TcpStream::connect_timeout(&self.address, ACCEPT_PAUSE);
    }
}

impl Shared {
    fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn accept(self: Arc<Self>, listener: &TcpListener) {
        for dialer in listener.incoming() {
            let mut state = self.state();
            if state.is_closed {
                return;
            }
            match dialer {
                // A dialer that cannot be put through is closed, which is how it learns that nobody listens.
                Ok(dialer) => drop(self.put_through(dialer, &mut state)),
                Err(_) => thread::sleep(ACCEPT_PAUSE),
            }
        }
    }

    fn put_through(self: &Arc<Self>, dialer: TcpStream, state: &mut State) -> io::Result<()> {
        let listener = (!state.is_cut).then(|| TcpStream::connect(self.target)).transpose()?;
        listener.iter().chain([&dialer]).try_for_each(|socket| socket.set_nodelay(true))?;
        let connection = Arc::new(Connection { dialer, listener, is_dead: [state.is_cut; 2].map(AtomicBool::new) });
        state.connections.retain(|known| known.strong_count() > 0);
        state.connections.push(Arc::downgrade(&connection));
        for direction in [Direction::Up, Direction::Down] {
            let (shared, ours) = (self.clone(), connection.clone());
            thread::Builder::new().spawn(move || shared.carry(&ours, direction)).inspect_err(|_| connection.close())?;
        }
        Ok(())
    }

    fn carry(&self, connection: &Connection, direction: Direction) {
        let (from, to) = match direction {
            Direction::Up => (Some(&connection.dialer), connection.listener.as_ref()),
            Direction::Down => (connection.listener.as_ref(), Some(&connection.dialer)),
        };
        let Some(mut from) = from else { return };
        let (way, mut chunk) = (direction as usize, vec![0; CHUNK_BYTES]);
        loop {
            let length = match from.read(&mut chunk) {
                Err(error) if error.kind() == io::ErrorKind::Interrupted => continue,
                Ok(0) | Err(_) => break,
                Ok(length) => length,
            };
            let Some(mut to) = to.filter(|_| !connection.is_dead[way].load(SeqCst)) else { continue };
            if self.garbles_next[way].swap(false, SeqCst) {
                chunk[length - 1] ^= 0xff;
            }
            self.carried[way].fetch_add(length as u64, SeqCst);
            // If that end is gone, the thread that reads from it finds out.
            let _ = to.write_all(&chunk[..length]);
        }
        if let Some(to) = to.filter(|_| !connection.is_dead.iter().any(|is_dead| is_dead.load(SeqCst))) {
            let _ = to.shutdown(Shutdown::Write);
        }
    }
}

impl Connection {
    fn close(&self) {
        for socket in self.listener.iter().chain([&self.dialer]) {
            let _ = socket.shutdown(Shutdown::Both);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn relay() -> (Relay, TcpListener) {
        let target = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).unwrap();
        (Relay::to(target.local_addr().unwrap()).unwrap(), target)
    }

    fn connect(relay: &Relay, target: &TcpListener) -> (TcpStream, TcpStream) {
        (TcpStream::connect(relay.address).unwrap(), target.accept().unwrap().0)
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
    fn bytes_are_counted_and_garbled_once_and_a_close_is_passed_on() {
        let (relay, target) = relay();
        let (dialer, mut listener) = connect(&relay, &target);
        relay.garble(Direction::Up);
        assert_eq!([pass(&listener, &dialer), pass(&dialer, &listener), pass(&dialer, &listener)], [7, !7, 7]);
        assert_eq!([Direction::Up, Direction::Down].map(|direction| relay.carried(direction)), [2, 1]);
        drop(dialer);
        assert_eq!(listener.read(&mut [0]).unwrap(), 0);
    }

    #[test]
    fn a_connection_that_was_cut_stays_silent_after_the_heal() {
        let (relay, target) = relay();
        let (mut dialer, listener) = connect(&relay, &target);
        relay.cut();
        relay.heal();
        dialer.write_all(b"lost").unwrap();
        drop(dialer);
        assert!(hears_nothing(&listener));
        let (dialer, listener) = connect(&relay, &target);
        assert_eq!(pass(&dialer, &listener), 7);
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
        assert!(hears_nothing(&TcpStream::connect(relay.address).unwrap()));
        target.set_nonblocking(true).unwrap();
        assert!(target.accept().is_err());
    }
}
