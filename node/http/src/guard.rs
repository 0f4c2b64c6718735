//! What every request must pass before it is routed: it is meant for this node, it does not come from a foreign web
//! page, and it has a token where one is needed.
//!
//! A browser on this machine can reach loopback. `Origin` and `Sec-Fetch-Site` give away a foreign page, and `Host`
//! gives away one that has pointed its own name at this machine.

use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;

use axum::extract::{Request, State};
use axum::http::header::{self, AUTHORIZATION, HOST, ORIGIN};
use axum::http::{HeaderMap, HeaderValue, Method, StatusCode};
use axum::middleware::Next;
use axum::response::{IntoResponse, Response};
use hourglass_model::excerpt;
use hourglass_provider::TokenTable;
use hourglass_runtime::address::split_host;
use hourglass_runtime::sockets;
use tokio::sync::watch;

use super::access::{Caller, log_refusal};
use super::connections::Connection;
use super::{Api, HttpConfig, Kind, Origin, Refusal, body, influx, tickets};

const PROXY_HEADERS: [&str; 5] = ["forwarded", "via", "x-forwarded-for", "x-forwarded-proto", "x-real-ip"];

pub(super) struct Guard {
    demands_token: bool,
    /// The accepted values of `Host`, beside loopback and the address that the connection came in on.
    hosts: Vec<String>,
    origins: Vec<Origin>,

    pub(super) tokens: watch::Receiver<TokenTable>,
}

/// The addresses of a request's connection.
#[derive(Clone, Copy)]
pub(super) struct ConnectionInfo {
    pub(super) local: IpAddr,
    pub(super) peer: IpAddr,
    pub(super) security: Security,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Security {
    /// The port has no TLS.
    NoTls,
    Tls,
    /// A client sent plain HTTP to a port that has TLS.
    TlsSkipped,
}

enum Admission {
    /// A request for something that holds no data, and so needs no token.
    Public,
    Preflight,
    Of(Caller),
}

pub(super) async fn admit(State(api): State<Arc<Api>>, mut request: Request, next: Next) -> Response {
    let upload = body::Progress::follow(&mut request);
    let mut allowed_origin = None;
    let influx_version = influx::Version::of(request.uri().path());
    let mut response = match api.guard.check(&request, &mut allowed_origin) {
        Err(refusal) => {
            let peer =
                request.extensions().get::<ConnectionInfo>().map(|info| info.peer.to_string()).unwrap_or_default();
            log_refusal(request.method(), request.uri(), &format!("an unidentified client at {peer}"), &refusal);
            refusal.into_response()
        }
        Ok(Admission::Public) => next.run(request).await,
        Ok(Admission::Preflight) => preflight(request.headers()),
        Ok(Admission::Of(caller)) => {
            if let Some(connection) = request.extensions().get::<Connection>() {
                connection.set_token_name(caller.token_name());
            }
            request.extensions_mut().insert(caller);
            next.run(request).await
        }
    };
    if let Some(version) = influx_version {
        response = version.reword(response);
    }
    let headers = response.headers_mut();
    if let Some(origin) = allowed_origin {
        headers.insert(header::ACCESS_CONTROL_ALLOW_ORIGIN, origin);
        headers.insert(
            header::ACCESS_CONTROL_EXPOSE_HEADERS,
            HeaderValue::from_static("Hourglass-Log, Hourglass-Partial, Location"),
        );
    }
    headers.insert(header::CACHE_CONTROL, HeaderValue::from_static("no-store"));
    headers.insert(header::X_CONTENT_TYPE_OPTIONS, HeaderValue::from_static("nosniff"));
    if upload.is_some_and(|upload| !upload.is_finished()) {
        // The connection cannot be used again, and a client that pools it should know.
        headers.insert(header::CONNECTION, HeaderValue::from_static("close"));
    }
    response
}

impl Guard {
    pub(super) fn new(config: &HttpConfig, bound: SocketAddr, tokens: watch::Receiver<TokenTable>) -> Guard {
        let mut hosts = vec!["localhost".into(), sockets::host_name()];
        hosts.extend(config.hosts.iter().cloned());
        let demands_token = !bound.ip().to_canonical().is_loopback();

        Guard { demands_token, hosts, origins: config.origins.clone(), tokens }
    }

    /// `allowed_origin` is set even if the token is then refused, so that the page can read why.
    fn check(&self, request: &Request, allowed_origin: &mut Option<HeaderValue>) -> Result<Admission, Refusal> {
        let (headers, info) =
            (request.headers(), *request.extensions().get::<ConnectionInfo>().ok_or_else(Refusal::bug)?);
        if info.security == Security::TlsSkipped {
            return Err(Refusal::invalid("this node speaks TLS; use its address with https://"));
        }
        let path = request.uri().path();
        // A probe may come through NAT, under any name.
        if matches!(path, "/healthz" | "/readyz" | "/ping") {
            return Ok(Admission::Public);
        }
        let hosts = headers.get_all(HOST).iter().map(text);
        for host in hosts.chain(request.uri().authority().map(ToString::to_string)) {
            self.check_host(&host, info.local)?;
        }
        // Any web page may link to the console, so its files skip the origin check.
        if request.method() != Method::OPTIONS && (path == "/" || path.starts_with("/console/")) {
            return Ok(Admission::Public);
        }
        *allowed_origin = self.check_origin(headers, if info.security == Security::Tls { "https" } else { "http" })?;
        if allowed_origin.is_some() && request.method() == Method::OPTIONS {
            return Ok(Admission::Preflight);
        }
        if let Some(caller) = tickets::caller(request.method(), request.uri(), &self.tokens.borrow())? {
            return Ok(Admission::Of(caller));
        }
        let creates_token = request.method() == Method::POST && path == "/v1/tokens";
        let token = match influx::Version::of(path) {
            // InfluxDB's clients must be given some token, even for a node that has none.
            Some(_) => influx::token(request).filter(|_| !self.tokens.borrow().is_empty()),
            None => bearer_token(headers)?,
        };
        self.identify(headers, token, creates_token && info.peer.is_loopback()).map(Admission::Of)
    }

    fn check_host(&self, named: &str, local: IpAddr) -> Result<(), Refusal> {
        let is_own = |host: &str| host.parse::<IpAddr>().is_ok_and(|ip| ip.to_canonical().is_loopback() || ip == local);
        match split_host(named) {
            Some((host, _)) if is_own(&host) || self.hosts.contains(&host) => Ok(()),
            _ => Err(Kind::Forbidden.because(format!(
                "this node does not answer to the Host `{}`; use its address, or start it with --allow-host",
                excerpt(named)
            ))),
        }
    }

    /// Returns the `Origin` header if it names an allowed page, which then needs CORS headers.
    fn check_origin(&self, headers: &HeaderMap, scheme: &str) -> Result<Option<HeaderValue>, Refusal> {
        let foreign = |page: String| {
            Kind::Forbidden
                .because(format!("{page} may not use this API; to let it, start the node with --allow-origin"))
        };
        if let Some(named) = headers.get(ORIGIN) {
            let own = headers.get(HOST).and_then(|host| format!("{scheme}://{}", text(host)).parse::<Origin>().ok());
            match text(named).parse::<Origin>() {
                Ok(origin) if self.origins.contains(&origin) => return Ok(Some(named.clone())),
                Ok(origin) if own.as_ref() == Some(&origin) => {}
                _ => return Err(foreign(format!("a page from the Origin `{}`", excerpt(&text(named))))),
            }
        }
        // Another port of this host counts as the same site, and is no less foreign.
        match headers.get("sec-fetch-site").map(HeaderValue::as_bytes) {
            None | Some(b"same-origin" | b"none") => Ok(None),
            Some(_) => Err(foreign("a page from another site".into())),
        }
    }

    fn identify(
        &self,
        headers: &HeaderMap,
        token: Option<String>,
        may_create_first_token: bool,
    ) -> Result<Caller, Refusal> {
        let tokens = self.tokens.borrow();
        let Some(token) = token else {
            // A reverse proxy connects from loopback, but its client may be anywhere.
            let is_proxied = PROXY_HEADERS.iter().any(|name| headers.contains_key(*name));
            if !is_proxied && (!self.demands_token || (may_create_first_token && !tokens.has_admin())) {
                return Ok(Caller::Local);
            }
            let fix = match tokens.has_admin() {
                true => "an admin token can make one with `hourglass token create`",
                false => "make the first on the node's machine, with `hourglass token create NAME --scope admin`",
            };
            let cause =
                if is_proxied { "this request came through a proxy" } else { "this API is open to the network" };
            let cause = format!("{cause}, so it needs `Authorization: Bearer TOKEN`");
            return Err(Kind::Unauthorized.because(format!("{cause}; {fix}")));
        };
        match tokens.name(token.trim()) {
            Some(name) => Ok(Caller::Bearer { secret: token.trim().into(), name: name.into() }),
            None => Err(Kind::Unauthorized.because(
                "this node did not issue that token, or has revoked it; make one with `hourglass token create`",
            )),
        }
    }
}

fn bearer_token(headers: &HeaderMap) -> Result<Option<String>, Refusal> {
    let Some(presented) = headers.get(AUTHORIZATION).map(text) else { return Ok(None) };
    match presented.split_once(' ').filter(|(scheme, _)| scheme.eq_ignore_ascii_case("bearer")) {
        Some((_, token)) => Ok(Some(token.to_owned())),
        None => Err(Kind::Unauthorized.because("write the header as `Authorization: Bearer TOKEN`")),
    }
}

fn preflight(asked: &HeaderMap) -> Response {
    let allowed = [
        (header::ACCESS_CONTROL_ALLOW_METHODS, "GET, PUT, POST, DELETE"),
        (header::ACCESS_CONTROL_MAX_AGE, "600"),
        (header::HeaderName::from_static("access-control-allow-private-network"), "true"),
    ];
    let headers = asked.get(header::ACCESS_CONTROL_REQUEST_HEADERS);
    let headers = headers.map(|headers| [(header::ACCESS_CONTROL_ALLOW_HEADERS, headers.clone())]);
    (StatusCode::NO_CONTENT, allowed, headers, ()).into_response()
}

fn text(value: &HeaderValue) -> String {
    String::from_utf8_lossy(value.as_bytes()).into_owned()
}
