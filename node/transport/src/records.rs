//! Keeps noise's records as short as the pieces that the provider sends.
//!
//! A record can only be decrypted whole, and noise fills one to 64 KiB from whatever is written between two flushes. On a
//! slow link the peer would then hear nothing for many seconds, acknowledge nothing, and be taken for dead.

use std::io;
use std::pin::Pin;
use std::task::{Context, Poll, ready};

use futures::{AsyncRead, AsyncWrite};
use libp2p::core::upgrade::{InboundConnectionUpgrade, OutboundConnectionUpgrade, UpgradeInfo};

use super::pings::Pings;

/// Less than the smallest piece of a backlog, and more than a header or a heartbeat, which should share a record.
const RECORD_BYTES: usize = 512;

/// Wraps a multiplexer's upgrade, and then the encrypted connection that it runs on.
#[derive(Clone)]
pub(super) struct ShortRecords<T> {
    inner: T,
    unflushed: usize,
    pings: Pings,
}

impl<T> ShortRecords<T> {
    pub(super) fn new(inner: T) -> Self {
        ShortRecords { inner, unflushed: 0, pings: Pings::default() }
    }
}

impl<U: UpgradeInfo> UpgradeInfo for ShortRecords<U> {
    type Info = U::Info;
    type InfoIter = U::InfoIter;

    fn protocol_info(&self) -> Self::InfoIter {
        self.inner.protocol_info()
    }
}

impl<C, U: InboundConnectionUpgrade<ShortRecords<C>>> InboundConnectionUpgrade<C> for ShortRecords<U> {
    type Output = U::Output;
    type Error = U::Error;
    type Future = U::Future;

    fn upgrade_inbound(self, connection: C, info: Self::Info) -> Self::Future {
        self.inner.upgrade_inbound(ShortRecords::new(connection), info)
    }
}

impl<C, U: OutboundConnectionUpgrade<ShortRecords<C>>> OutboundConnectionUpgrade<C> for ShortRecords<U> {
    type Output = U::Output;
    type Error = U::Error;
    type Future = U::Future;

    fn upgrade_outbound(self, connection: C, info: Self::Info) -> Self::Future {
        self.inner.upgrade_outbound(ShortRecords::new(connection), info)
    }
}

impl<C: AsyncRead + Unpin> AsyncRead for ShortRecords<C> {
    fn poll_read(mut self: Pin<&mut Self>, context: &mut Context<'_>, buffer: &mut [u8]) -> Poll<io::Result<usize>> {
        Pin::new(&mut self.inner).poll_read(context, buffer)
    }
}

impl<C: AsyncWrite + Unpin> AsyncWrite for ShortRecords<C> {
    fn poll_write(mut self: Pin<&mut Self>, context: &mut Context<'_>, bytes: &[u8]) -> Poll<io::Result<usize>> {
        if let Some(length) = self.pings.bytes_to_skip(bytes) {
            return Poll::Ready(Ok(length));
        }
        if self.unflushed >= RECORD_BYTES {
            ready!(self.as_mut().poll_flush(context))?;
        }
        let written = ready!(Pin::new(&mut self.inner).poll_write(context, bytes))?;
        self.unflushed += written;
        self.pings.note_written(bytes, written);
        Poll::Ready(Ok(written))
    }

    fn poll_flush(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        ready!(Pin::new(&mut self.inner).poll_flush(context))?;
        self.unflushed = 0;
        Poll::Ready(Ok(()))
    }

    fn poll_close(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.inner).poll_close(context)
    }
}
