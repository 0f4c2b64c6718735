//! The API's connections: how they are accepted, how dead ones are noticed, and how they end.

use std::net::SocketAddr;
use std::path::PathBuf;
use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use axum::Router;
use axum::body::Body;
use axum::http::header::CONNECTION;
use axum::http::{HeaderValue, Request};
use futures::TryFutureExt;
use hourglass_formats::DecodeOptions;
use hourglass_hcdl::HcdlLimits;
use hourglass_mqtt::MqttLoad;
use hourglass_provider::TokenTable;
use hourglass_runtime::handle::ProviderHandle;
use hourglass_runtime::shutdown::stopped;
use hourglass_runtime::sockets::{ACCEPT_PAUSE, KEEPALIVE};
use hourglass_runtime::tls::{Stream, Tls};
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

use super::body::Bodies;
use super::connections::{Activity, Connection, Connections, MAX_BUFFER_BYTES, MeteredBody, MeteredStream, Resource};
use super::guard::{ConnectionInfo, Guard, Security};
use super::{Api, Metrics, Origin, router};

/// How long a connection may sit between requests. Longer than clients keep one in their pools.
const IDLE: Duration = Duration::from_secs(120);
/// How long a refused upload is read and thrown away: in all, and with nothing coming.
const DISCARD_LIMIT: Duration = Duration::from_secs(30);
const DISCARD_SILENCE: Duration = Duration::from_secs(2);

/// The settings of the API.
pub struct HttpConfig {
    /// The names that the API answers to, beside this machine's own.
    pub hosts: Vec<String>,
    /// The web pages that may use the API, beside the console.
    pub origins: Vec<Origin>,

    /// Where large request bodies are kept while they arrive.
    pub spool_directory: PathBuf,
    pub max_body_bytes: usize,
    pub item_limits: DecodeOptions,
    pub hcdl_limits: HcdlLimits,
}

/// What the API needs of its node, beside the provider.
pub struct ServerResources {
    pub bound: SocketAddr,
    /// The number of file descriptors that the process may have open.
    pub descriptors: u64,
    pub tls: Option<Arc<Tls>>,
    pub metrics: Metrics,

    pub mqtt: MqttLoad,
}

pub struct Server {
    router: Router,
    tls: Option<Arc<Tls>>,
    connections: Arc<Connections>,

    stopping: watch::Receiver<bool>,
}

impl Server {
    pub fn new(
        config: &HttpConfig,
        ServerResources { bound, descriptors, tls, metrics, mqtt }: ServerResources,
        provider: ProviderHandle,
        tokens: watch::Receiver<TokenTable>,
        stopping: watch::Receiver<bool>,
    ) -> Server {
        let connections = Connections::new(descriptors);
        let api = Api {
            provider,
            guard: Guard::new(config, bound, tokens),
            metrics,
            mqtt,
            connections: connections.clone(),
            bodies: Bodies::new(config.max_body_bytes, config.spool_directory.clone()),
            max_body_bytes: config.max_body_bytes,
            item_limits: config.item_limits.clone(),
            hcdl_limits: config.hcdl_limits,
            stopping: stopping.clone(),
        };

        Server { router: router(Arc::new(api)), tls, connections, stopping }
    }

    /// Ends once the node is stopping and each pending request has its answer.
    pub async fn serve(self, listener: TcpListener) {
        let mut tasks = JoinSet::new();
        let accept_all = async {
            loop {
                while tasks.try_join_next().is_some() {}
                let (stream, peer) = match listener.accept().await {
                    Ok(accepted) => accepted,
                    Err(error) => {
                        tracing::debug!("could not accept a client: {error}");
                        sleep(ACCEPT_PAUSE).await;
                        continue;
                    }
                };
                let (connection, place) = self.connections.admit(peer.ip().to_canonical()).await;
                let tls = self.tls.clone();
                let router = self.router.clone();
                let stopping = self.stopping.clone();
                tasks.spawn(async move {
                    let _place = place;
                    // The client's bytes come first, since they may show that it has not stalled after all.
                    tokio::select! {
                        biased;
                        _ = serve_connection(stream, connection.clone(), tls, router, stopping) => {}
                        () = connection.evicted() => {}
                    }
                });
            }
        };
        tokio::select! {
            () = stopped(self.stopping.clone()) => {}
            () = accept_all => {}
        }
        drop(listener);
        while tasks.join_next().await.is_some() {}
    }
}

async fn serve_connection(
    stream: TcpStream,
    connection: Connection,
    tls: Option<Arc<Tls>>,
    router: Router,
    stopping: watch::Receiver<bool>,
) -> std::io::Result<()> {
    stream.set_nodelay(true)?;
    SockRef::from(&stream).set_tcp_keepalive(&KEEPALIVE)?;
    let local = stream.local_addr()?.ip().to_canonical();
    let peer = stream.peer_addr()?.ip().to_canonical();
    let (security, stream) = match tls {
        None => (Security::NoTls, Stream::Left(stream)),
        Some(tls) => match tls.accept(stream).await? {
            plain @ Stream::Left(_) => (Security::TlsSkipped, plain),
            secured => (Security::Tls, secured),
        },
    };
    let info = ConnectionInfo { local, peer, security };
    let mut stream = MeteredStream::new(stream, connection.clone());
    let router = TowerToHyperService::new(router);
    let unwritten = stream.unwritten();
    let service = service_fn(|request: Request<hyper::body::Incoming>| {
        let mut request = request.map(Body::new);
        request.extensions_mut().insert(info);
        request.extensions_mut().insert(connection.clone());
        connection.start_working();
        let response = router.call(request);
        let connection = connection.clone();
        let unwritten = unwritten.clone();
        response.map_ok(|mut response| {
            // Busy clients take turns with those that are waiting to be accepted.
            let (used, limit) = connection.all().usage(Resource::Connections);
            if used >= limit {
                response.headers_mut().insert(CONNECTION, HeaderValue::from_static("close"));
            }
            response.map(|body| MeteredBody::new(body, connection, unwritten))
        })
    });
    {
        let mut builder = http1::Builder::new();
        builder.timer(TokioTimer::new()).header_read_timeout(IDLE).max_buf_size(MAX_BUFFER_BYTES);
        let mut exchanges = pin!(builder.serve_connection(TokioIo::new(&mut stream), service));
        tokio::select! {
            _ = &mut exchanges => {}
            () = stopped(stopping) => {
                exchanges.as_mut().graceful_shutdown();
                return exchanges.await.map_err(std::io::Error::other);
            }
        }
    }
    connection.enter(Activity::Idle);
    timeout(DISCARD_LIMIT, discard_the_rest(stream.into_inner())).await?
}

/// Closing a socket with unread bytes resets it, and a client that is still sending would never see its refusal.
async fn discard_the_rest(mut stream: Stream) -> std::io::Result<()> {
    stream.shutdown().await?;
    let mut unwanted = vec![0; 16 << 10];
    while timeout(DISCARD_SILENCE, stream.read(&mut unwanted)).await?? > 0 {}
    Ok(())
}
