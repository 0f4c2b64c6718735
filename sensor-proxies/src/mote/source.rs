//! Where a mote is attached, in the words of TinyOS's `MOTECOM`.

use std::fmt;
use std::path::PathBuf;
use std::str::FromStr;

use hourglass_model::excerpt;

use super::dialogue::Protocol;
use super::platform::Platform;
use super::simulated::Simulation;

const DEFAULT_BAUD: u32 = 115_200;
const FORWARDER_PORT: u16 = 9002;
/// The port of an MIB600 gateway.
const GATEWAY_PORT: u16 = 10_002;

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Source {
    /// A serial port, or a recording of one.
    Path {
        protocol: Protocol,
        path: PathBuf,
        baud: u32,
        /// The platform, if it was named in place of a speed.
        platform: Option<Platform>,
    },
    Tcp {
        protocol: Protocol,
        host: String,
        port: u16,
    },
    /// So many simulated motes.
    Simulated(u16),
}

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("`{text}` is not a source: {cause}")]
pub struct SourceError {
    text: String,
    cause: String,
}

impl Source {
    /// A speed does not tell the platform, since several share each, and neither does a forwarder.
    pub fn platform(&self) -> Option<Platform> {
        match self {
            Source::Path { platform, .. } => *platform,
            Source::Tcp { .. } => None,
            Source::Simulated(_) => Some(Platform::TELOSB),
        }
    }

    pub fn protocol(&self) -> Protocol {
        match self {
            Source::Path { protocol, .. } | Source::Tcp { protocol, .. } => *protocol,
            Source::Simulated(_) => Protocol::Frames,
        }
    }
}

/// What TinyOS's tools use when `MOTECOM` is not set.
impl Default for Source {
    fn default() -> Source {
        Source::Tcp { protocol: Protocol::Forwarder, host: "localhost".into(), port: FORWARDER_PORT }
    }
}

impl FromStr for Source {
    type Err = SourceError;

    fn from_str(text: &str) -> Result<Source, SourceError> {
        let (kind, place) = text.trim().split_once('@').unwrap_or_default();
        let source = match kind.to_ascii_lowercase().as_str() {
            "serial" => path(Protocol::Frames, place),
            "contiki" => path(Protocol::CollectView, place),
            "sf" => tcp(Protocol::Forwarder, place, FORWARDER_PORT),
            "network" => tcp(Protocol::Frames, place, GATEWAY_PORT),
            "sim" => (place.parse().ok().filter(|motes| Simulation::MOTES.contains(motes)).map(Source::Simulated))
                .ok_or_else(|| format!("write sim@N, for 1 to {} motes", Simulation::MOTES.end())),
            _ => Err("write serial@DEVICE:BAUD, sf@HOST:PORT, network@HOST:PORT, contiki@DEVICE or sim@MOTES, such \
                      as serial@/dev/ttyUSB0:telosb"
                .to_owned()),
        };
        source.map_err(|cause| SourceError { text: excerpt(text), cause })
    }
}

impl fmt::Display for Source {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Source::Path { path, .. } => path.display().fmt(f),
            Source::Tcp { host, port, .. } if host.contains(':') => write!(f, "[{host}]:{port}"),
            Source::Tcp { host, port, .. } => write!(f, "{host}:{port}"),
            Source::Simulated(_) => f.write_str("the simulated motes"),
        }
    }
}

/// The names under `/dev/serial/by-path` hold colons too, but never before a plain word at their end.
fn path(protocol: Protocol, place: &str) -> Result<Source, String> {
    let is_word = |text: &str| text.bytes().all(|byte| byte.is_ascii_alphanumeric());
    let (path, (baud, platform)) = match place.rsplit_once(':') {
        Some((path, word)) if is_word(word) => (path, speed(word)?),
        _ => (place, (DEFAULT_BAUD, None)),
    };
    if path.is_empty() {
        return Err("name a device after the @, such as /dev/ttyUSB0".into());
    }
    Ok(Source::Path { protocol, path: path.into(), baud, platform })
}

fn speed(word: &str) -> Result<(u32, Option<Platform>), String> {
    let named = word.parse::<Platform>().ok().map(|platform| (platform.baud(), Some(platform)));
    let number = word.parse().ok().filter(|baud| (50..=4_000_000).contains(baud));
    named.or(number.map(|baud| (baud, None))).ok_or_else(|| {
        format!("`{}` is no speed; write a number such as 115200, or one of {}", excerpt(word), Platform::names())
    })
}

fn tcp(protocol: Protocol, place: &str, usual_port: u16) -> Result<Source, String> {
    let (host, port) = match place.rsplit_once(':').filter(|_| !place.ends_with(']')) {
        Some((host, port)) => (host, port.parse().ok().filter(|port| *port > 0)),
        None => (place, Some(usual_port)),
    };
    let bracketed = host.strip_prefix('[').and_then(|host| host.strip_suffix(']'));
    let is_name = !host.is_empty() && host.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-_.".contains(&byte));
    match (bracketed.or(is_name.then_some(host)), port) {
        (Some(host), Some(port)) => Ok(Source::Tcp { protocol, host: host.into(), port }),
        _ => Err(format!("write HOST:PORT after the @, such as localhost:{usual_port}")),
    }
}
