//! The API's connections: how many there may be, how dead ones are noticed, and how they end.

use std::net::SocketAddr;
use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use axum::Router;
use axum::body::Body;
use axum::http::Request;
use futures::future::OptionFuture;
use hourglass_provider::TokenTable;
use hyper::server::conn::http1;
use hyper::service::{Service, service_fn};
use hyper_util::rt::{TokioIo, TokioTimer};
use hyper_util::service::TowerToHyperService;
use socket2::SockRef;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::watch;
use tokio::task::JoinSet;
use tokio::time::{sleep, timeout};

use super::body::BodyBudget;
use super::guard::{Door, Ends, Guard};
use super::{Api, Metrics, router};
use crate::config::Config;
use crate::handle::ProviderHandle;
use crate::shutdown::stopped;
use crate::sockets::{ACCEPT_PAUSE, KEEPALIVE};
use crate::tls::{Stream, Tls};

/// Beside this, the API takes at most half of the descriptors, which leaves the rest for peers and files.
const MAX_CONNECTIONS: u64 = 16 << 10;
/// How long a connection may sit between requests. Longer than clients keep one in their pools.
const IDLE: Duration = Duration::from_secs(120);
/// How long a refused upload is read and thrown away: in all, and with nothing coming.
const DISCARD_LIMIT: Duration = Duration::from_secs(30);
const DISCARD_SILENCE: Duration = Duration::from_secs(2);

/// What the API needs of its node, beside the provider.
pub(crate) struct Surroundings {
    pub(crate) bound: SocketAddr,
    /// How many the process may have open.
    pub(crate) descriptors: u64,
    pub(crate) tls: Option<Arc<Tls>>,
    pub(crate) metrics: Metrics,
    /// Of the standing producers and circuits.
    pub(crate) secret: Arc<str>,
}

pub(crate) struct Server {
    router: Router,
    tls: Option<Arc<Tls>>,
    max_connections: usize,
    stopping: watch::Receiver<bool>,
}

impl Server {
    pub(crate) fn new(
        config: &Config,
        Surroundings { bound, descriptors, tls, metrics, secret }: Surroundings,
        provider: ProviderHandle,
        tokens: watch::Receiver<TokenTable>,
        stopping: watch::Receiver<bool>,
    ) -> Server {
        let api = Api {
            provider,
            guard: Guard::new(config, bound, secret, tokens),
            metrics,
            budget: BodyBudget::new(config.max_body_bytes),
            max_body_bytes: config.max_body_bytes,
            item_limits: config.item_limits(),
            hcdl_limits: config.hcdl_limits(),
            stopping: stopping.clone(),
        };
        let max_connections = (descriptors / 2).min(MAX_CONNECTIONS) as usize;
        Server { router: router(Arc::new(api)), tls, max_connections, stopping }
    }

    /// Ends once the node is stopping and each request in hand has its answer.
    pub(crate) async fn serve(self, listener: TcpListener, inner: Option<TcpListener>) {
        let inner = OptionFuture::from(inner.map(|inner| self.serve_at(inner, Door::Inner, None)));
        tokio::join!(self.serve_at(listener, Door::Plain, self.tls.clone()), inner);
    }

    async fn serve_at(&self, listener: TcpListener, door: Door, tls: Option<Arc<Tls>>) {
        let mut connections = JoinSet::new();
        let mut stopped = pin!(stopped(self.stopping.clone()));
        loop {
            tokio::select! {
                () = &mut stopped => break,
                Some(_) = connections.join_next() => {}
                accepted = listener.accept(), if connections.len() < self.max_connections => match accepted {
                    Ok((stream, _)) => {
                        connections.spawn(converse(stream, (door, tls.clone()), self.router.clone(), self.stopping.clone()));
                    }
                    Err(error) => {
                        tracing::debug!("could not accept a client: {error}");
                        sleep(ACCEPT_PAUSE).await;
                    }
                },
            }
        }
        drop(listener);
        while connections.join_next().await.is_some() {}
    }
}

async fn converse(
    stream: TcpStream,
    (door, tls): (Door, Option<Arc<Tls>>),
    router: Router,
    stopping: watch::Receiver<bool>,
) -> std::io::Result<()> {
    stream.set_nodelay(true)?;
    SockRef::from(&stream).set_tcp_keepalive(&KEEPALIVE)?;
    let (local, peer) = (stream.local_addr()?.ip().to_canonical(), stream.peer_addr()?.ip().to_canonical());
    let (door, mut stream) = match tls {
        None => (door, Stream::Left(stream)),
        Some(tls) => match tls.accept(stream).await? {
            plain @ Stream::Left(_) => (Door::Unsecured, plain),
            secured => (Door::Secured, secured),
        },
    };
    let ends = Ends { local, peer, door };
    let router = TowerToHyperService::new(router);
    let service = service_fn(|request: Request<hyper::body::Incoming>| {
        let mut request = request.map(Body::new);
        request.extensions_mut().insert(ends);
        router.call(request)
    });
    {
        let mut builder = http1::Builder::new();
        builder.timer(TokioTimer::new()).header_read_timeout(IDLE);
        let mut connection = pin!(builder.serve_connection(TokioIo::new(&mut stream), service));
        tokio::select! {
            _ = &mut connection => {}
            () = stopped(stopping) => {
                connection.as_mut().graceful_shutdown();
                return connection.await.map_err(std::io::Error::other);
            }
        }
    }
    timeout(DISCARD_LIMIT, discard_the_rest(stream)).await?
}

/// Closing a socket with unread bytes resets it, and a client that is still sending would never see its refusal.
async fn discard_the_rest(mut stream: Stream) -> std::io::Result<()> {
    stream.shutdown().await?;
    let mut unwanted = vec![0; 16 << 10];
    while timeout(DISCARD_SILENCE, stream.read(&mut unwanted)).await?? > 0 {}
    Ok(())
}
