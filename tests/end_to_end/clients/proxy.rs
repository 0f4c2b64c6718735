//! Stands between an example and its node's API, to break a request at a chosen point.

use std::io::{Read, Write};
use std::net::{Shutdown, SocketAddr, TcpListener, TcpStream};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};
use std::thread;

use crate::support::Provider;

pub struct Proxy {
    pub address: SocketAddr,
    state: Arc<Mutex<State>>,
}

#[derive(Clone, Copy, Default, PartialEq)]
pub enum Fault {
    #[default]
    None,
    /// The next POST takes effect, and its sender never hears so.
    LoseOneAnswer,
    /// No POST reaches the node.
    LosePosts,
}

#[derive(Default)]
struct State {
    fault: Fault,
    faults: usize,
    is_closed: bool,
}

impl Proxy {
    pub fn to(provider: &Provider) -> Proxy {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let proxy = Proxy { address: listener.local_addr().unwrap(), state: Arc::default() };
        let api = provider.node.api();
        let state = proxy.state.clone();
        thread::spawn(move || {
            for client in listener.incoming().flatten().take_while(|_| !state.lock().unwrap().is_closed) {
                let state = state.clone();
                thread::spawn(move || match TcpStream::connect(api) {
                    Ok(node) => relay(&client, &node, &state),
                    Err(_) => state.lock().unwrap().faults += 1,
                });
            }
        });
        proxy
    }

    pub fn set(&self, fault: Fault) {
        self.state.lock().unwrap().fault = fault;
    }

    /// How many requests it has broken, or had no node for.
    pub fn faults(&self) -> usize {
        self.state.lock().unwrap().faults
    }
}

impl Drop for Proxy {
    fn drop(&mut self) {
        self.state.lock().unwrap().is_closed = true;
        // Wakes the listener, so that it sees this.
        let _ = TcpStream::connect(self.address);
    }
}

fn relay(client: &TcpStream, node: &TcpStream, state: &Mutex<State>) {
    let loses_answer = AtomicBool::new(false);
    thread::scope(|scope| {
        scope.spawn(|| pump(node, client, |_| !loses_answer.load(Ordering::SeqCst)));
        pump(client, node, |bytes| {
            let mut state = state.lock().unwrap();
            if state.fault == Fault::None || !bytes.starts_with(b"POST ") {
                return true;
            }
            state.faults += 1;
            if state.fault == Fault::LosePosts {
                return false;
            }
            state.fault = Fault::None;
            loses_answer.store(true, Ordering::SeqCst);
            true
        });
    });
}

/// Copies until either side closes or some bytes may not pass, and then closes both.
fn pump(mut from: &TcpStream, mut to: &TcpStream, may_pass: impl Fn(&[u8]) -> bool) {
    let mut buffer = [0; 1 << 16];
    let _ = to.set_nodelay(true);
    while let Ok(count @ 1..) = from.read(&mut buffer) {
        if !may_pass(&buffer[..count]) || to.write_all(&buffer[..count]).is_err() {
            break;
        }
    }
    let _ = (from.shutdown(Shutdown::Both), to.shutdown(Shutdown::Both));
}
