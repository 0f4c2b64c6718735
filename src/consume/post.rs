//! `--post`: sends what would be printed to a URL, in batches, each until it gets a 2xx.
//!
//! A named circuit's batch is synced to disk before it is sent. After a crash the very same body goes again under the same
//! key, so a receiver that remembers keys takes each line once.

use std::fs::{self, DirBuilder, File};
use std::io::{self, Write};
use std::os::unix::fs::DirBuilderExt;
use std::path::PathBuf;
use std::sync::{Arc, Mutex, PoisonError};
use std::time::Duration;

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use hourglass_client::{Circuit, Client, Error, Position, Stopper};
use hourglass_daemon::{POST_FAILS, POST_WORKS, webhook_url};
use percent_encoding::percent_decode_str;
use serde::{Deserialize, Serialize};
use ureq::Agent;
use ureq::http::Uri;
use ureq::tls::{RootCerts, TlsConfig};

use crate::arguments::state_folder;
use crate::failure::Failure;
use crate::terminal::say;

const PAUSES: (Duration, Duration) = (Duration::from_millis(200), Duration::from_secs(10));
const LONGEST_RETRY_AFTER: Duration = Duration::from_secs(300);
const PATIENCE: Duration = Duration::from_secs(30);

/// Where lines are printed, until they are taken as a batch.
#[derive(Clone, Default)]
pub(super) struct Tray(Arc<Mutex<Vec<u8>>>);

impl Write for Tray {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner).write(bytes)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

#[derive(Serialize, Deserialize)]
struct Batch {
    through: Position,
    body: String,
}

#[derive(Clone)]
pub(super) struct Poster {
    url: Uri,
    agent: Agent,
    circuit: String,
    pub(super) tray: Tray,
    /// Where the last batch is written down.
    record: Option<PathBuf>,
}

pub(super) fn parse_url(text: &str) -> Result<Uri, Failure> {
    webhook_url(text).map_err(|mend| Failure::bad_input(format!("--post: {mend}")))
}

/// ureq would send a user and a password in the URL without decoding them.
fn credentials(url: &Uri) -> Option<String> {
    let (user, _) = url.authority()?.as_str().rsplit_once('@')?;
    let pair = percent_decode_str(user).chain((!user.contains(':')).then_some(b':'));
    Some(format!("Basic {}", STANDARD.encode(Vec::from_iter(pair))))
}

impl Poster {
    pub(super) fn new(url: Uri, circuit: &Circuit) -> Poster {
        #[allow(deprecated, reason = "the links need ring already, and aws-lc would double the C to build")]
        let crypto = Arc::new(rustls::crypto::ring::default_provider());
        let trust = TlsConfig::builder().root_certs(RootCerts::PlatformVerifier);
        let config = Agent::config_builder().timeout_global(Some(PATIENCE)).http_status_as_error(false);
        // A redirect would turn the post into a GET, whose 200 would then count as delivery.
        let config = config.max_redirects(0).proxy(None).user_agent(concat!("hourglass/", env!("CARGO_PKG_VERSION")));
        let agent = config.tls_config(trust.unversioned_rustls_crypto_provider(crypto).build()).build().into();
        let record = circuit.name.as_ref().and(state_folder("post")).map(|folder| folder.join(&circuit.id));
        Poster { url, agent, circuit: circuit.id.clone(), tray: Tray::default(), record }
    }

    /// Sends the batch that the last run may not have got through, and gives the position after it.
    pub(super) fn resume(&self, client: &Client, stopper: &Stopper) -> Result<Position, Error> {
        let Some(batch) = self.unsettled(client)? else { return Ok(Position::default()) };
        match client.items_so_far(&self.circuit, &batch.through) {
            // The node was restored since, and its offsets mean other lines.
            Err(error) if matches!(error.status(), Some(400 | 409)) => Ok(Position::default()),
            Err(error) => Err(error),
            Ok(_) => self.deliver(&batch, stopper).map(|()| batch.through),
        }
    }

    /// Forgets the last batch, if it has been acknowledged.
    pub(super) fn tidy_up(&self, client: &Client) {
        let _ = self.unsettled(client);
    }

    fn unsettled(&self, client: &Client) -> Result<Option<Batch>, Error> {
        let Some((path, json)) = self.record.as_ref().and_then(|path| Some((path, fs::read(path).ok()?))) else {
            return Ok(None);
        };
        let acknowledged = Some(client.circuit(&self.circuit)?.acked_offset);
        let batch = serde_json::from_slice::<Batch>(&json).ok().filter(|it| it.through.offset() > acknowledged);
        if batch.is_none() {
            let _ = fs::remove_file(path);
        }
        Ok(batch)
    }

    /// Sends what is in the tray, which are the lines through this position.
    pub(super) fn send(&mut self, through: &Position, stopper: &Stopper) -> Result<(), Error> {
        let body = std::mem::take(&mut *self.tray.0.lock().unwrap_or_else(PoisonError::into_inner));
        if body.is_empty() {
            return Ok(());
        }
        let batch = Batch { through: through.clone(), body: String::from_utf8_lossy(&body).into_owned() };
        if let Err(error) = self.write_down(&batch) {
            self.record = None;
            say(format!(
                "warning: cannot keep the last batch ({error}); after a crash, lines may come under a new key"
            ));
        }
        self.deliver(&batch, stopper)
    }

    fn write_down(&self, batch: &Batch) -> io::Result<()> {
        let Some(path) = &self.record else { return Ok(()) };
        let (folder, draft) = (path.with_file_name(""), path.with_extension("new"));
        DirBuilder::new().recursive(true).mode(0o700).create(&folder)?;
        let mut file = File::create(&draft)?;
        file.write_all(&serde_json::to_vec(batch)?)?;
        file.sync_data()?;
        fs::rename(draft, path)?;
        File::open(folder)?.sync_all()
    }

    fn deliver(&self, Batch { through, body }: &Batch, stopper: &Stopper) -> Result<(), Error> {
        let (offset, checksum) = (through.offset().unwrap_or(0), crc32fast::hash(body.as_bytes()));
        let (key, mut pause, mut told) = (format!("{}-{offset}-{checksum:08x}", self.circuit), PAUSES.0, None);
        while let Err((cause, asked)) = self.try_once(&key, body) {
            if told.as_ref() != Some(&cause) {
                // Without the user and the password.
                let host = self.url.authority().and_then(|it| it.as_str().rsplit('@').next()).unwrap_or_default();
                say(format!("{POST_FAILS} to {host}: {cause}; lines wait in the circuit until it answers with a 2xx"));
                told = Some(cause);
            }
            stopper.sleep(asked.min(LONGEST_RETRY_AFTER).max(pause))?;
            pause = PAUSES.1.min(pause * 2);
        }
        if told.is_some() {
            say(POST_WORKS);
        }
        Ok(())
    }

    /// Fails with the cause, and the pause that the receiver asks for.
    fn try_once(&self, key: &str, body: &str) -> Result<(), (String, Duration)> {
        let request = self.agent.post(&self.url).header("Idempotency-Key", key).content_type("application/x-ndjson");
        let request =
            credentials(&self.url).into_iter().fold(request, |request, it| request.header("Authorization", it));
        let mut answer = request.send(body).map_err(|error| (error.to_string(), Duration::ZERO))?;
        // Read, so that the connection can be used again.
        let _ = answer.body_mut().with_config().limit(64 << 10).read_to_vec();
        if answer.status().is_success() {
            return Ok(());
        }
        let asked = answer.headers().get("Retry-After").and_then(|seconds| seconds.to_str().ok()?.parse().ok());
        Err((format!("it answered {}", answer.status()), Duration::from_secs(asked.unwrap_or(0))))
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
}
