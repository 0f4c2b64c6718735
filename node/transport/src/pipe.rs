//! Moves the bytes of one connection's stream, both ways at once, so that neither direction waits for the other.

use std::collections::BTreeMap;
use std::io;
use std::pin::pin;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use bytes::Bytes;
use futures::future::join_all;
use futures::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};
use hourglass_provider::{ConnectionId, Input};
use libp2p::Stream;
use tokio::sync::{OwnedSemaphorePermit, Semaphore, mpsc, watch};
use tokio::time::timeout;

/// Several times what a provider leaves unacknowledged. A peer that lets more pile up is not reading.
pub(super) const MAX_QUEUED_BYTES: usize = 16 << 20;
/// Four of yamux's frames.
const READ_BYTES: usize = 64 << 10;
/// How long a closing connection has to write its last bytes, such as the reason for a refusal.
const LINGER: Duration = Duration::from_secs(1);

/// The open connections, by id.
#[derive(Clone, Default)]
pub(super) struct Pipes(Arc<Mutex<BTreeMap<ConnectionId, Outbox>>>);

/// Dropping it closes the connection.
struct Outbox {
    /// Bounded in bytes, by `room`.
    queue: mpsc::UnboundedSender<(Bytes, OwnedSemaphorePermit)>,
    room: Arc<Semaphore>,
    overflowed: watch::Sender<bool>,
}

impl Pipes {
    /// Returns the future that runs the connection. It ends when the socket should be closed.
    pub(super) fn open(
        &self,
        connection: ConnectionId,
        stream: Stream,
        inputs: mpsc::Sender<Input>,
    ) -> impl Future<Output = ()> + use<> {
        let (queue, queued) = mpsc::unbounded_channel();
        let (overflowed, mut overflow) = watch::channel(false);
        self.lock().insert(connection, Outbox { queue, room: Arc::new(Semaphore::new(MAX_QUEUED_BYTES)), overflowed });
        let pipes = self.clone();
        async move {
            let (reader, writer) = stream.split();
            let mut reading = pin!(read(connection, reader, &pipes, &inputs));
            let mut writing = pin!(async {
                // A stream that cannot be written may still hold the peer's last bytes, so only the reader ends it.
                let _ = write(writer, queued).await;
                std::future::pending::<()>().await;
            });
            let closed_here = tokio::select! {
                _ = &mut reading => false,
                () = &mut writing => false,
                changed = overflow.changed() => changed.is_err(),
            };
            if closed_here {
                // The peer hangs up once it has read to the end, which tells us that nothing is left in flight.
                let _ = timeout(LINGER, futures::future::select(reading, writing)).await;
            } else {
                pipes.close(connection);
                let _ = inputs.send(Input::Closed { connection }).await;
            }
        }
    }

    pub(super) fn send(&self, connection: ConnectionId, bytes: Bytes) {
        let pipes = self.lock();
        let Some(outbox) = pipes.get(&connection) else { return };
        let length = u32::try_from(bytes.len()).unwrap_or(u32::MAX);
        match outbox.room.clone().try_acquire_many_owned(length) {
            Ok(room) => drop(outbox.queue.send((bytes, room))),
            Err(_) => {
                // Some bytes were dropped, so no later ones may be written.
                outbox.room.close();
                outbox.overflowed.send_replace(true);
            }
        }
    }

    pub(super) fn close(&self, connection: ConnectionId) {
        self.lock().remove(&connection);
    }

    /// Closes every connection, and waits until each has written what it can.
    pub(super) async fn close_all(&self) {
        let rooms: Vec<_> = std::mem::take(&mut *self.lock()).into_values().map(|outbox| outbox.room).collect();
        let emptied = join_all(rooms.iter().map(|room| room.acquire_many(MAX_QUEUED_BYTES as u32)));
        let _ = timeout(LINGER, emptied).await;
    }

    fn lock(&self) -> MutexGuard<'_, BTreeMap<ConnectionId, Outbox>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

/// A full input queue stops the reading, and yamux's window then stops the peer.
async fn read(
    connection: ConnectionId,
    mut reader: impl AsyncRead + Unpin,
    pipes: &Pipes,
    inputs: &mpsc::Sender<Input>,
) -> io::Result<()> {
    let mut buffer = vec![0; READ_BYTES];
    loop {
        let length = reader.read(&mut buffer).await?;
        if length == 0 {
            return Ok(());
        }
        if pipes.lock().contains_key(&connection) {
            let bytes = Bytes::copy_from_slice(&buffer[..length]);
            inputs.send(Input::Received { connection, bytes }).await.map_err(|_| io::ErrorKind::BrokenPipe)?;
        }
    }
}

async fn write(
    mut writer: impl AsyncWrite + Unpin,
    mut queued: mpsc::UnboundedReceiver<(Bytes, OwnedSemaphorePermit)>,
) -> io::Result<()> {
    while let Some((bytes, _room)) = queued.recv().await {
        writer.write_all(&bytes).await?;
        if queued.is_empty() {
            writer.flush().await?;
        }
    }
    writer.close().await
}
