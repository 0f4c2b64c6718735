//! TLS for the API and for MQTT, from a certificate and a key that are read again whenever they change.

use std::io;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, PoisonError};
use std::time::{Duration, SystemTime};

use rustls::ServerConfig;
use rustls::pki_types::pem::{self, PemObject};
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use tokio::net::TcpStream;
use tokio::time::timeout;
use tokio_rustls::TlsAcceptor;
use tokio_rustls::server::TlsStream;
use tokio_util::either::Either;

use crate::text_file;

const HANDSHAKE_WAIT: Duration = Duration::from_secs(10);
const HANDSHAKE_RECORD: u8 = 0x16;

pub type Stream = Either<TcpStream, Box<TlsStream<TcpStream>>>;

pub struct Tls {
    paths: [PathBuf; 2],
    /// The modification times of the two files, and the acceptor that was last loaded.
    loaded: Mutex<([Option<SystemTime>; 2], TlsAcceptor)>,
}

impl Tls {
    /// `None` if the config asks for none.
    pub fn open(certificate: Option<&Path>, key: Option<&Path>) -> Result<Option<Arc<Tls>>, String> {
        let paths = match (certificate, key) {
            (None, None) => return Ok(None),
            (Some(certificate), Some(key)) => [certificate.into(), key.into()],
            _ => return Err("--tls-cert and --tls-key go together; give both, even if one file holds them".into()),
        };
        let loaded = Mutex::new((changes(&paths), load(&paths)?));
        Ok(Some(Arc::new(Tls { paths, loaded })))
    }

    /// A client that does not begin with a handshake is given back as it is, to be refused in its own protocol.
    pub async fn accept(&self, stream: TcpStream) -> io::Result<Stream> {
        let handshake = async {
            let mut first = [0];
            stream.peek(&mut first).await?;
            Ok(match first {
                [HANDSHAKE_RECORD] => Either::Right(Box::new(self.acceptor().accept(stream).await?)),
                _ => Either::Left(stream),
            })
        };
        timeout(HANDSHAKE_WAIT, handshake).await?
    }

    fn acceptor(&self) -> TlsAcceptor {
        let mut loaded = self.loaded.lock().unwrap_or_else(PoisonError::into_inner);
        let now = changes(&self.paths);
        if loaded.0 != now {
            loaded.0 = now;
            match load(&self.paths) {
                Ok(acceptor) => {
                    loaded.1 = acceptor;
                    tracing::info!("loaded the new TLS certificate");
                }
                Err(cause) => tracing::warn!("the last TLS certificate stays in use: {cause}"),
            }
        }
        loaded.1.clone()
    }
}

fn changes(paths: &[PathBuf; 2]) -> [Option<SystemTime>; 2] {
    paths.each_ref().map(|path| path.metadata().and_then(|metadata| metadata.modified()).ok())
}

fn load([certificate, key]: &[PathBuf; 2]) -> Result<TlsAcceptor, String> {
    let chain = read("tls-cert", certificate, "certificate", |pem| {
        let chain = CertificateDer::pem_slice_iter(pem).collect::<Result<Vec<_>, _>>()?;
        if chain.is_empty() { Err(pem::Error::NoItemsFound) } else { Ok(chain) }
    })?;
    let secret = read("tls-key", key, "private key without a passphrase", PrivateKeyDer::from_pem_slice)?;
    #[allow(deprecated, reason = "the links need ring already, and aws-lc would double the C to build")]
    let config = ServerConfig::builder_with_provider(Arc::new(rustls::crypto::ring::default_provider()))
        .with_safe_default_protocol_versions()
        .and_then(|builder| builder.with_no_client_auth().with_single_cert(chain, secret));
    config.map(|config| Arc::new(config).into()).map_err(|error| match error {
        rustls::Error::InconsistentKeys(_) => {
            format!("--tls-key: {} is not the key of the first certificate in {}", key.display(), certificate.display())
        }
        error => format!("--tls-cert and --tls-key cannot be used: {error}"),
    })
}

/// No message quotes the file, since it may be a key.
fn read<T>(flag: &str, path: &Path, what: &str, parse: fn(&[u8]) -> Result<T, pem::Error>) -> Result<T, String> {
    let refusal = |cause: String| format!("--{flag}: {}: {cause}", path.display());
    let text = text_file::read(path).map_err(refusal)?;
    let lines = Vec::from_iter(text.split(['\r', '\n']).map(str::trim).filter(|line| !line.is_empty()));
    parse((lines.join("\n") + "\n").as_bytes())
        .map_err(|_| refusal(format!("it holds no {what} in PEM, the form that begins with -----BEGIN")))
}
