//! The connection to a node: its address, the token, and how one request is made.

use std::fmt;

use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};
use serde::de::DeserializeOwned;
use ureq::Body;
use ureq::http::{Request, Response, Uri};

use crate::stopper::ANSWER_TIMEOUT;
use crate::{Error, Problem, Stopper};

/// Where a node's API listens unless it is told otherwise.
pub const DEFAULT_API: &str = "127.0.0.1:16801";

/// All but RFC 3986's unreserved characters.
const ESCAPED: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'.').remove(b'_').remove(b'~');
/// This is far above any line or listing that a node sends. It bounds memory if another server answers.
pub(crate) const MAX_ANSWER_BYTES: u64 = 1 << 30;

/// A blocking client of one node. Clones are cheap, and share their connections.
///
/// It speaks straight to the node: proxies named in the environment are not used, and redirects are not followed, so
/// the token goes nowhere else. For HTTPS it trusts the system's certificates, or those in `SSL_CERT_FILE`.
#[derive(Clone)]
pub struct Client {
    base: String,
    token: Option<String>,
    stopper: Stopper,
}

impl Client {
    /// A client of the node at `HOST:PORT`, or at an `http://` or `https://` URL. Nothing is sent yet.
    pub fn new(api: &str) -> Result<Self, Error> {
        Ok(Self { base: base_url(api)?, token: None, stopper: Stopper::new() })
    }

    /// A client of the node at `HOURGLASS_API`, or else [`DEFAULT_API`], with the token in `HOURGLASS_TOKEN`, if any.
    pub fn from_env() -> Result<Self, Error> {
        let variable = |name| std::env::var(name).ok().filter(|value| !value.trim().is_empty());
        let client = Self::new(variable("HOURGLASS_API").as_deref().unwrap_or(DEFAULT_API))?;
        Ok(match variable("HOURGLASS_TOKEN") {
            Some(token) => client.with_token(&token),
            None => client,
        })
    }

    /// Sends this token with every request.
    #[must_use]
    pub fn with_token(self, token: &str) -> Self {
        Self { token: Some(token.trim().to_owned()), ..self }
    }

    /// The node's URL, such as `http://127.0.0.1:16801`.
    pub fn address(&self) -> &str {
        &self.base
    }

    /// A second client of the same node, and a handle that interrupts it from another thread.
    pub fn stoppable(&self) -> (Self, Stopper) {
        let stopper = Stopper::new();
        (Self { stopper: stopper.clone(), ..self.clone() }, stopper)
    }

    /// The JSON at `/v1/SEGMENT/..`, as the node wrote it, with any fields that this library does not know.
    pub fn get_raw(&self, segments: &[&str], query: &[(&str, &str)]) -> Result<String, Error> {
        self.text(Call { query, ..Call::new("GET", segments) })
    }

    pub(crate) fn json<T: DeserializeOwned>(&self, call: Call<'_>) -> Result<T, Error> {
        self.read_json(self.send(call)?)
    }

    pub(crate) fn read_json<T: DeserializeOwned>(&self, answer: Response<Body>) -> Result<T, Error> {
        serde_json::from_str(&self.read_body(answer)?).map_err(|error| Error::Unexpected(error.to_string()))
    }

    pub(crate) fn text(&self, call: Call<'_>) -> Result<String, Error> {
        self.read_body(self.send(call)?)
    }

    /// Returns once the head of a successful answer has come.
    pub(crate) fn send(&self, call: Call<'_>) -> Result<Response<Body>, Error> {
        let mut request = Request::builder().method(call.method).uri(self.url(&call)?);
        if let Some(token) = &self.token {
            if !token.bytes().all(|byte| byte.is_ascii_graphic()) {
                return Err(Error::Invalid("the token has a character that no token has; copy it again".into()));
            }
            request = request.header("Authorization", format!("Bearer {token}"));
        }
        if let Some((name, value)) = call.header {
            request = request.header(name, value);
        }
        let invalid = |error| Error::Invalid(format!("cannot make the request: {error}"));
        let agent = self.stopper.agent();
        let answer = match call.body {
            Some((media_type, body)) if call.held_open => {
                let request = request.header("Content-Type", media_type).body(body).map_err(invalid)?;
                agent.run(agent.configure_request(request).timeout_per_read(None).build())
            }
            Some((media_type, body)) => {
                agent.run(request.header("Content-Type", media_type).body(body).map_err(invalid)?)
            }
            None => {
                let request = agent.configure_request(request.body(()).map_err(invalid)?);
                agent.run(request.timeout_per_read((!call.held_open).then_some(ANSWER_TIMEOUT)).build())
            }
        };
        let answer = answer.map_err(|error| self.failed(error))?;
        if answer.status().is_success() { Ok(answer) } else { Err(self.refusal(answer)) }
    }

    pub(crate) fn broken(&self, cause: impl fmt::Display) -> Error {
        if self.stopper.is_stopped() {
            return Error::Stopped;
        }
        Error::Unreachable { api: self.base.clone(), cause: cause.to_string() }
    }

    fn failed(&self, error: ureq::Error) -> Error {
        match error {
            error if is_certificate_error(&error) => Error::Invalid(format!(
                "the certificate of {} is not trusted ({error}); it must be for that name and have CA:FALSE, and it or \
                 its issuer must be the system's or in the file that SSL_CERT_FILE names",
                self.base
            )),
            ureq::Error::Io(error) => self.broken(error),
            ureq::Error::Protocol(_) | ureq::Error::BodyExceedsLimit(_) => Error::Unexpected(error.to_string()),
            error => self.broken(error),
        }
    }

    fn read_body(&self, answer: Response<Body>) -> Result<String, Error> {
        let body = answer.into_body().into_with_config().limit(MAX_ANSWER_BYTES).read_to_vec();
        String::from_utf8(body.map_err(|error| self.failed(error))?)
            .map_err(|error| Error::Unexpected(error.to_string()))
    }

    fn refusal(&self, answer: Response<Body>) -> Error {
        let status = answer.status();
        let document = self.read_body(answer).ok().and_then(|body| serde_json::from_str::<Problem>(&body).ok());
        let problem = document.filter(|problem| !problem.detail.is_empty()).unwrap_or_else(|| Problem {
            detail: format!("{} answered {status} with no reason; check that it is a node's API", self.base),
            ..Problem::default()
        });
        Error::Problem(Box::new(Problem { status: status.as_u16(), ..problem }))
    }

    fn url(&self, call: &Call<'_>) -> Result<String, Error> {
        let mut url = format!("{}/v1", self.base);
        for segment in call.segments {
            // These would name another route, however they were encoded.
            if matches!(*segment, "" | "." | "..") {
                return Err(Error::Invalid(format!("`{segment}` cannot be a name; choose one with a letter or digit")));
            }
            url.push('/');
            url.extend(utf8_percent_encode(segment, ESCAPED));
        }
        for (index, (key, value)) in call.query.iter().enumerate() {
            url.push(if index == 0 { '?' } else { '&' });
            url.extend(utf8_percent_encode(key, ESCAPED));
            url.push('=');
            url.extend(utf8_percent_encode(value, ESCAPED));
        }
        Ok(url)
    }
}

/// Leaves the token out, since this ends up in logs.
impl fmt::Debug for Client {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Client").field("api", &self.base).finish_non_exhaustive()
    }
}

/// One request, under `/v1`.
pub(crate) struct Call<'a> {
    pub method: &'static str,
    pub segments: &'a [&'a str],
    pub query: &'a [(&'a str, &'a str)],
    pub header: Option<(&'static str, &'a str)>,
    /// The media type, and the bytes.
    pub body: Option<(&'a str, &'a [u8])>,
    /// The response may be silent for any length of time, so it has no read timeout.
    pub held_open: bool,
}

impl<'a> Call<'a> {
    pub fn new(method: &'static str, segments: &'a [&'a str]) -> Self {
        Self { method, segments, query: &[], header: None, body: None, held_open: false }
    }

    pub fn body(self, media_type: &'a str, body: &'a [u8]) -> Self {
        Self { body: Some((media_type, body)), ..self }
    }

    pub fn json(self, body: &'a str) -> Self {
        self.body("application/json", body.as_bytes())
    }
}

fn is_certificate_error(error: &ureq::Error) -> bool {
    let tls_error = match error {
        ureq::Error::Rustls(error) => Some(error),
        // rustls reports a failed handshake as an IO error that wraps its own.
        ureq::Error::Io(error) => error.get_ref().and_then(|inner| inner.downcast_ref()),
        _ => None,
    };
    matches!(tls_error, Some(rustls::Error::InvalidCertificate(_)))
}

fn base_url(api: &str) -> Result<String, Error> {
    let api = api.trim();
    let refuse = |why: &str| Error::Invalid(format!("`{api}` is not a node's address: {why}"));
    let malformed = || refuse("write HOST:PORT or http://HOST:PORT, such as 127.0.0.1:16801");
    let is_url = api.contains("://");
    let (scheme, rest) = api.split_once("://").unwrap_or(("http", api));
    let scheme = scheme.to_ascii_lowercase();
    if !matches!(&*scheme, "http" | "https") {
        return Err(refuse("only http:// and https:// are spoken"));
    }
    let base = format!("{scheme}://{}", rest.trim_end_matches('/'));
    let uri: Uri = base.parse().map_err(|_| malformed())?;
    let authority = uri.authority().filter(|authority| !authority.host().is_empty()).ok_or_else(malformed)?;
    let has_usable_port = authority.port_u16().is_some() || (is_url && authority.as_str() == authority.host());
    if has_usable_port && !rest.contains(['@', '?', '#']) { Ok(base) } else { Err(malformed()) }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_address_is_a_host_and_port_or_a_url() {
        assert_eq!(base_url(" localhost:9 ").unwrap(), "http://localhost:9");
        assert_eq!(base_url("HTTP://[::1]:9/").unwrap(), "http://[::1]:9");
        assert_eq!(base_url("http://localhost/hourglass/").unwrap(), "http://localhost/hourglass");
        for bad in ["", "16801", ":9", "localhost", "localhost:99999", "http://localhost:x", "mqtt://a:1", "u@a:1"] {
            assert!(matches!(base_url(bad), Err(Error::Invalid(_))), "{bad}");
        }
    }

    #[test]
    fn names_stay_names_in_a_route() {
        let client = Client::new("localhost:9").unwrap();
        let call = Call { query: &[("topic", "a/+/#")], ..Call::new("GET", &["services", "ward 3/é?"]) };
        assert_eq!(
            client.url(&call).unwrap(),
            "http://localhost:9/v1/services/ward%203%2F%C3%A9%3F?topic=a%2F%2B%2F%23"
        );
        assert!(client.url(&Call::new("DELETE", &["circuits", ".."])).is_err());
    }

    #[test]
    fn the_token_is_never_shown() {
        let client = Client::new("localhost:9").unwrap().with_token("sec\nret");
        assert!(!format!("{client:?} {}", client.status().unwrap_err()).contains("sec"));
    }
}
