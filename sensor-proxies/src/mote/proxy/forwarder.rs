//! A SerialForwarder port, so that TinyOS's own tools keep working while the proxy holds the mote.

use std::io;
use std::sync::Arc;
use std::time::Duration;

use hourglass_runtime::address::HostPort;
use hourglass_runtime::error::NodeError;
use hourglass_runtime::sockets::{ACCEPT_PAUSE, bind_std, resolve};
use tokio::io::{AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::{broadcast, mpsc};
use tokio::task::JoinSet;
use tokio::time::{sleep, timeout};

use crate::mote::{ForwarderStream, GREETING, forwarded};

const MAX_CLIENTS: usize = 64;
/// A client that falls this far behind, with its socket full as well, is closed rather than left with a silent hole.
const PACKETS_BEHIND: usize = 1024;
/// The most packets that are queued for the mote. Beyond that, clients wait.
const PACKETS_AHEAD: usize = 16;
const GREETING_WAIT: Duration = Duration::from_secs(5);

pub(super) struct Forwarder {
    from_mote: broadcast::Sender<Arc<[u8]>>,
    for_mote: mpsc::Receiver<Vec<u8>>,
    /// Dropping it closes the port and its clients.
    _listening: JoinSet<()>,
}

impl Forwarder {
    pub(super) fn bind(address: &HostPort) -> Result<std::net::TcpListener, NodeError> {
        let (listener, address) = bind_std("forward", resolve("forward", address)?)?;
        tracing::info!("TinyOS tools can use sf@{address}");
        if !address.ip().is_loopback() {
            tracing::warn!("that protocol has no password: whoever reaches the port can read and command the motes");
        }
        Ok(listener)
    }

    pub(super) fn start(listener: std::net::TcpListener) -> io::Result<Forwarder> {
        let from_mote = broadcast::Sender::new(PACKETS_BEHIND);
        let (to_mote, for_mote) = mpsc::channel(PACKETS_AHEAD);
        let mut listening = JoinSet::new();
        listening.spawn(accept(TcpListener::from_std(listener)?, from_mote.clone(), to_mote));
        Ok(Forwarder { from_mote, for_mote, _listening: listening })
    }

    pub(super) fn pass_on(&self, packet: &[u8]) {
        // It fails only with no client to hear it.
        let _ = forwarded(packet).map(|bytes| self.from_mote.send(bytes.into()));
    }

    pub(super) async fn next_packet(forwarder: Option<&mut Forwarder>) -> Option<Vec<u8>> {
        forwarder?.for_mote.recv().await
    }
}

async fn accept(listener: TcpListener, from_mote: broadcast::Sender<Arc<[u8]>>, to_mote: mpsc::Sender<Vec<u8>>) {
    let mut clients = JoinSet::new();
    loop {
        let Ok((stream, peer)) = listener.accept().await else {
            sleep(ACCEPT_PAUSE).await;
            continue;
        };
        while clients.try_join_next().is_some() {}
        if clients.len() >= MAX_CLIENTS {
            tracing::debug!("{peer} is refused, since the SerialForwarder port has {MAX_CLIENTS} clients");
            continue;
        }
        let packets = from_mote.subscribe();
        let to_mote = to_mote.clone();
        clients.spawn(async move {
            match serve(stream, packets, to_mote).await {
                Err(error) if error.kind() == io::ErrorKind::Other => {
                    tracing::warn!("closed {peer} on the SerialForwarder port: {error}")
                }
                _ => {}
            }
        });
    }
}

async fn serve(
    mut stream: TcpStream,
    mut packets: broadcast::Receiver<Arc<[u8]>>,
    to_mote: mpsc::Sender<Vec<u8>>,
) -> io::Result<()> {
    stream.set_nodelay(true)?;
    stream.write_all(&GREETING).await?;
    let (reader, mut writer) = stream.split();
    let mut reader = BufReader::new(reader);
    let mut incoming = ForwarderStream::default();
    while !incoming.is_greeted() {
        incoming.push(timeout(GREETING_WAIT, reader.read_u8()).await??).map_err(io::Error::other)?;
    }
    let listen = async {
        loop {
            if let Some(packet) = incoming.push(reader.read_u8().await?).map_err(io::Error::other)? {
                to_mote.send(packet).await.map_err(|_| io::ErrorKind::BrokenPipe)?;
            }
        }
    };
    let tell = async {
        loop {
            let packet = packets.recv().await.map_err(|_| io::Error::other("it does not keep up with the motes"))?;
            writer.write_all(&packet).await?;
        }
    };
    tokio::select! {
        outcome = listen => outcome,
        outcome = tell => outcome,
    }
}
