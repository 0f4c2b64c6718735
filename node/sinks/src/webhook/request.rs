//! One request to a webhook, and what its answer means.

use std::io::ErrorKind;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use hourglass_runtime::resolver::resolve_blocking;
use percent_encoding::percent_decode_str;
use ureq::Agent;
use ureq::config::Config;
use ureq::http::{HeaderMap, StatusCode, Uri};
use ureq::tls::{RootCerts, TlsConfig};
use ureq::unversioned::resolver::{ResolvedSocketAddrs, Resolver};
use ureq::unversioned::transport::{DefaultConnector, NextTimeout};

const TIMEOUT: Duration = Duration::from_secs(30);
/// The most addresses that are tried for a host. It must be fewer than ureq has room for.
const MAX_ADDRESSES: usize = 8;

pub(super) struct Endpoint {
    url: Uri,
    agent: Agent,
    /// A receiver may refuse a large body by hanging up while it is being written, and its 413 is then never read.
    /// After that, the next request asks with `Expect` before it sends its body.
    has_hung_up: bool,
}

pub(super) struct Rejection {
    pub cause: String,
    pub is_too_large: bool,
    /// The pause that the receiver asks for.
    pub retry_after: Option<Duration>,
}

impl Endpoint {
    pub fn new(url: Uri) -> Endpoint {
        #[allow(deprecated, reason = "the links need ring already, and aws-lc would double the C to build")]
        let crypto = Arc::new(rustls::crypto::ring::default_provider());
        let trust = TlsConfig::builder().root_certs(RootCerts::PlatformVerifier);
        let config = Agent::config_builder().timeout_global(Some(TIMEOUT)).http_status_as_error(false);
        // A redirect would turn the post into a GET, whose 200 would then count as delivery.
        let config = config.max_redirects(0).proxy(None).user_agent(concat!("hourglass/", env!("CARGO_PKG_VERSION")));
        let config = config.tls_config(trust.unversioned_rustls_crypto_provider(crypto).build()).build();
        Endpoint { url, agent: Agent::with_parts(config, DefaultConnector::new(), SharedLookup), has_hung_up: false }
    }

    /// The host and port. The rest of the URL may be a secret.
    pub fn host(&self) -> &str {
        self.url.authority().and_then(|it| it.as_str().rsplit('@').next()).unwrap_or_default()
    }

    pub fn post(&mut self, key: &str, body: &str) -> Result<(), Rejection> {
        let mut request =
            self.agent.post(&self.url).header("Idempotency-Key", key).content_type("application/x-ndjson");
        if let Some(credentials) = credentials(&self.url) {
            request = request.header("Authorization", credentials);
        }
        if self.has_hung_up {
            self.has_hung_up = false;
            request = request.header("Expect", "100-continue");
        }
        let mut answer = request.send(body).map_err(|error| {
            self.has_hung_up = matches!(&error, ureq::Error::Io(error)
                if matches!(error.kind(), ErrorKind::BrokenPipe | ErrorKind::ConnectionReset));
            Rejection { cause: error.to_string(), is_too_large: false, retry_after: None }
        })?;
        // Read, so that the connection can be used again.
        let _ = answer.body_mut().with_config().limit(64 << 10).read_to_vec();
        if answer.status().is_success() {
            return Ok(());
        }
        Err(Rejection {
            cause: format!("it answered {}", answer.status()),
            is_too_large: answer.status() == StatusCode::PAYLOAD_TOO_LARGE,
            retry_after: retry_after(answer.headers(), SystemTime::now()),
        })
    }
}

/// ureq would send a user and a password in the URL without decoding them.
fn credentials(url: &Uri) -> Option<String> {
    let (user, _) = url.authority()?.as_str().rsplit_once('@')?;
    let pair = percent_decode_str(user).chain((!user.contains(':')).then_some(b':'));
    Some(format!("Basic {}", STANDARD.encode(Vec::from_iter(pair))))
}

/// A date is on the receiver's clock, so it is counted from the answer's own `Date`, if there is one.
fn retry_after(headers: &HeaderMap, now: SystemTime) -> Option<Duration> {
    let text = |name: &str| headers.get(name)?.to_str().ok();
    let date = |name: &str| httpdate::parse_http_date(text(name)?).ok();
    let seconds = text("Retry-After")?.parse().ok().map(Duration::from_secs);
    seconds.or_else(|| Some(date("Retry-After")?.duration_since(date("Date").unwrap_or(now)).unwrap_or_default()))
}

/// ureq's own resolver starts a thread for each request, and fails a request for which it has an open connection.
#[derive(Debug)]
struct SharedLookup;

impl Resolver for SharedLookup {
    fn resolve(&self, url: &Uri, _: &Config, timeout: NextTimeout) -> Result<ResolvedSocketAddrs, ureq::Error> {
        let port = url.port_u16().unwrap_or(if url.scheme_str() == Some("https") { 443 } else { 80 });
        let found = resolve_blocking(url.host().unwrap_or_default(), port, TIMEOUT.min(*timeout.after))?;
        let mut addresses = self.empty();
        for address in found.into_iter().take(MAX_ADDRESSES) {
            addresses.push(address);
        }
        Ok(addresses)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_password_in_the_url_is_decoded() {
        let of = |url: &str| credentials(&url.parse().unwrap());
        assert_eq!((of("http://u:p%40ss@host/"), of("http://host/a@b")), (Some("Basic dTpwQHNz".into()), None));
    }

    #[test]
    fn retry_after_is_seconds_or_a_date_on_the_receivers_clock() {
        let now = httpdate::parse_http_date("Fri, 25 Dec 2026 08:00:00 GMT").unwrap();
        for (asked, date, seconds) in [
            ("7", "", Some(7)),
            ("Fri, 25 Dec 2026 08:00:30 GMT", "", Some(30)),
            ("Friday, 25-Dec-26 09:00:30 GMT", "Fri, 25 Dec 2026 09:00:10 GMT", Some(20)),
            ("Fri, 25 Dec 2026 07:00:00 GMT", "", Some(0)),
            ("soon", "", None),
        ] {
            let mut headers = HeaderMap::new();
            headers.insert("retry-after", asked.parse().unwrap());
            headers.insert("date", date.parse().unwrap());
            assert_eq!(retry_after(&headers, now), seconds.map(Duration::from_secs), "{asked}");
        }
    }
}
