//! Wrappers that report a connection's progress, and the memory that hyper holds for it.

use std::io::{self, IoSlice};
use std::pin::Pin;
use std::sync::{Arc, Mutex, PoisonError};
use std::task::{Context, Poll, ready};
use std::time::Instant;

use axum::body::{Body, Bytes, HttpBody};
use hourglass_runtime::tls::Stream;
use hyper::body::{Frame, SizeHint};
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};

use super::{Activity, Connection, Resource, Share};

/// The most that hyper reads at once, and so the limit on the head of a request.
pub(crate) const MAX_BUFFER_BYTES: usize = 128 << 10;
/// Hyper's read buffer starts at 8 KiB, and doubles whenever one read fills it. This much never makes it grow.
const FREE_BYTES: usize = (8 << 10) - 1;

pub(crate) struct MeteredStream {
    stream: Stream,
    connection: Connection,
    /// The bytes of the head that is arriving.
    head_bytes: usize,
    read_buffer: Share,
    unwritten: Unwritten,
}

/// The part of an answer that hyper has taken and the socket has not.
#[derive(Clone)]
pub(crate) struct Unwritten(Arc<Mutex<Share>>);

/// An answer's body. The connection is idle again once it is dropped.
pub(crate) struct MeteredBody {
    body: Body,
    connection: Connection,
    unwritten: Unwritten,
}

impl MeteredStream {
    pub(crate) fn new(stream: Stream, connection: Connection) -> MeteredStream {
        let unwritten = Unwritten(Arc::new(Mutex::new(connection.empty_share(Resource::Buffers))));
        let read_buffer = connection.empty_share(Resource::Buffers);
        MeteredStream { stream, connection, head_bytes: 0, read_buffer, unwritten }
    }

    pub(crate) fn unwritten(&self) -> Unwritten {
        self.unwritten.clone()
    }

    pub(crate) fn into_inner(self) -> Stream {
        self.stream
    }

    fn note_read(&mut self, bytes: usize) {
        let now = Instant::now();
        let is_first = self.head_bytes == 0;
        let is_head = self.connection.with_entry(|entry| {
            // A head has a fixed time from its first byte, so that sending it slowly gains no time.
            match entry.activity() {
                Activity::Idle if is_first => entry.enter(Activity::Idle, now),
                Activity::Receiving => entry.note_progress(bytes, now),
                _ => {}
            }
            entry.activity() == Activity::Idle
        });
        self.head_bytes = if is_head { self.head_bytes + bytes } else { 0 };
        let buffered = self.head_bytes.max(bytes);
        if buffered > FREE_BYTES {
            self.read_buffer.resize(self.read_buffer.amount().max(2 * buffered as u64));
        }
    }

    fn note_write(&mut self, outcome: Poll<io::Result<usize>>) -> Poll<io::Result<usize>> {
        let now = Instant::now();
        self.head_bytes = 0;
        self.connection.with_entry(|entry| match outcome {
            Poll::Ready(Ok(bytes)) => entry.note_progress(bytes, now),
            _ => entry.set_write_blocked(true, now),
        });
        outcome
    }
}

impl AsyncRead for MeteredStream {
    fn poll_read(mut self: Pin<&mut Self>, context: &mut Context<'_>, into: &mut ReadBuf<'_>) -> Poll<io::Result<()>> {
        let (used, limit) = self.connection.all().usage(Resource::Buffers);
        let before = into.filled().len();
        if 4 * used < limit {
            ready!(Pin::new(&mut self.stream).poll_read(context, into))?;
        } else {
            let mut part = ReadBuf::new(into.initialize_unfilled_to(into.remaining().min(FREE_BYTES)));
            ready!(Pin::new(&mut self.stream).poll_read(context, &mut part))?;
            let bytes = part.filled().len();
            into.advance(bytes);
        }
        self.note_read(into.filled().len() - before);
        Poll::Ready(Ok(()))
    }
}

impl AsyncWrite for MeteredStream {
    fn poll_write(mut self: Pin<&mut Self>, context: &mut Context<'_>, bytes: &[u8]) -> Poll<io::Result<usize>> {
        let outcome = Pin::new(&mut self.stream).poll_write(context, bytes);
        self.note_write(outcome)
    }

    fn poll_write_vectored(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        slices: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        let outcome = Pin::new(&mut self.stream).poll_write_vectored(context, slices);
        self.note_write(outcome)
    }

    fn is_write_vectored(&self) -> bool {
        self.stream.is_write_vectored()
    }

    /// Hyper flushes only when it has written all that it holds.
    fn poll_flush(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        let outcome = Pin::new(&mut self.stream).poll_flush(context);
        self.unwritten.update(|_| 0);
        self.connection.with_entry(|entry| entry.set_write_blocked(outcome.is_pending(), Instant::now()));
        outcome
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_shutdown(context)
    }
}

impl Unwritten {
    fn update(&self, change: impl FnOnce(u64) -> u64) {
        let mut share = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        let amount = change(share.amount());
        share.resize(amount);
    }
}

impl MeteredBody {
    pub(crate) fn new(body: Body, connection: Connection, unwritten: Unwritten) -> MeteredBody {
        MeteredBody { body, connection, unwritten }
    }
}

impl HttpBody for MeteredBody {
    type Data = Bytes;
    type Error = axum::Error;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, axum::Error>>> {
        let frame = ready!(Pin::new(&mut self.body).poll_frame(context));
        if let Some(data) = frame.as_ref().and_then(|frame| frame.as_ref().ok()?.data_ref()) {
            // Hyper asks for a frame only while it holds less than its limit. A read also holds the page that the
            // frame came from, which is taken to be as large again.
            self.unwritten.update(|held| held.min(MAX_BUFFER_BYTES as u64) + 2 * data.len() as u64);
        }
        Poll::Ready(frame)
    }

    fn is_end_stream(&self) -> bool {
        self.body.is_end_stream()
    }

    fn size_hint(&self) -> SizeHint {
        self.body.size_hint()
    }
}

impl Drop for MeteredBody {
    fn drop(&mut self) {
        self.connection.enter(Activity::Idle);
    }
}
