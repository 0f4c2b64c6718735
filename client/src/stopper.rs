//! A client's connections, which another thread can end.

use std::sync::{Arc, Condvar, Mutex, PoisonError};
use std::time::Duration;

use ureq::Agent;
use ureq::tls::{RootCerts, TlsConfig};

use crate::Error;

/// Enough for two lost SYNs on a poor link.
const CONNECT_TIMEOUT: Duration = Duration::from_secs(5);
/// A node answers within seconds, unless its disk or the registry is slow.
pub(crate) const ANSWER_TIMEOUT: Duration = Duration::from_secs(60);

/// Stops a client or a [`Runner`](crate::Runner) from another thread, for good.
#[derive(Clone, Debug)]
pub struct Stopper(Arc<Connections>);

#[derive(Debug)]
struct Connections {
    agent: Agent,
    stopped: Mutex<bool>,
    changed: Condvar,
}

impl Stopper {
    pub(crate) fn new() -> Self {
        #[allow(deprecated, reason = "the links need ring already, and aws-lc would double the C to build")]
        let crypto = Arc::new(rustls::crypto::ring::default_provider());
        let tls =
            TlsConfig::builder().root_certs(RootCerts::PlatformVerifier).unversioned_rustls_crypto_provider(crypto);
        let config = Agent::config_builder()
            .tls_config(tls.build())
            .proxy(None)
            .max_redirects(0)
            .http_status_as_error(false)
            .user_agent(concat!("hourglass-client/", env!("CARGO_PKG_VERSION")))
            .timeout_connect(Some(CONNECT_TIMEOUT))
            .timeout_recv_response(Some(ANSWER_TIMEOUT))
            .timeout_per_read(Some(ANSWER_TIMEOUT))
            .timeout_per_write(Some(ANSWER_TIMEOUT));
        Self(Arc::new(Connections {
            agent: config.build().into(),
            stopped: Mutex::new(false),
            changed: Condvar::new(),
        }))
    }

    pub(crate) fn agent(&self) -> &Agent {
        &self.0.agent
    }

    /// Ends requests and reads that are under way, and all later ones, with [`Error::Stopped`].
    pub fn stop(&self) {
        *self.0.stopped.lock().unwrap_or_else(PoisonError::into_inner) = true;
        self.0.changed.notify_all();
        self.0.agent.clone().shutdown();
    }

    /// Whether [`stop`](Self::stop) has been called.
    pub fn is_stopped(&self) -> bool {
        *self.0.stopped.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Waits between two tries, or returns [`Error::Stopped`] as soon as it is stopped.
    pub fn sleep(&self, duration: Duration) -> Result<(), Error> {
        let stopped = self.0.stopped.lock().unwrap_or_else(PoisonError::into_inner);
        let waited = self.0.changed.wait_timeout_while(stopped, duration, |stopped| !*stopped);
        if *waited.unwrap_or_else(PoisonError::into_inner).0 { Err(Error::Stopped) } else { Ok(()) }
    }
}
