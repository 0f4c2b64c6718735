//! A TCP stream that tells the provider when a dial is first answered, which libp2p does not.

use std::io;
use std::pin::Pin;
use std::task::{Context, Poll, ready};

use futures::{AsyncRead, AsyncWrite};
use hourglass_provider::{Input, PublicKey};
use tokio::net::TcpStream;
use tokio::sync::mpsc;
use tokio::time::Instant;
use tokio_util::compat::{Compat, TokioAsyncReadCompatExt};

pub(super) struct Socket {
    stream: Compat<TcpStream>,
    connected: Instant,
    /// The peer that was dialed, and the queue on which to report its first answer.
    unanswered: Option<(PublicKey, mpsc::Sender<Input>)>,
}

impl Socket {
    pub(super) fn new(stream: TcpStream, unanswered: Option<(PublicKey, mpsc::Sender<Input>)>) -> io::Result<Socket> {
        stream.set_nodelay(true)?;
        Ok(Socket { stream: stream.compat(), connected: Instant::now(), unanswered })
    }
}

impl AsyncRead for Socket {
    fn poll_read(mut self: Pin<&mut Self>, cx: &mut Context<'_>, buffer: &mut [u8]) -> Poll<io::Result<usize>> {
        let length = ready!(Pin::new(&mut self.stream).poll_read(cx, buffer))?;
        if let Some((key, inputs)) = self.unanswered.take_if(|_| length > 0) {
            // This input only paces dials, so it may be dropped if the queue is full.
            let _ = inputs.try_send(Input::DialAnswered { key, took: self.connected.elapsed() });
        }
        Poll::Ready(Ok(length))
    }
}

impl AsyncWrite for Socket {
    fn poll_write(mut self: Pin<&mut Self>, cx: &mut Context<'_>, bytes: &[u8]) -> Poll<io::Result<usize>> {
        Pin::new(&mut self.stream).poll_write(cx, bytes)
    }

    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_flush(cx)
    }

    fn poll_close(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_close(cx)
    }
}
