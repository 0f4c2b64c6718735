//! What a node's owner chooses. A flag and the config file's key of the same name are read by the same code.

mod file;
mod keys;
mod mote;
mod mqtt;
mod section;
mod standing;
#[cfg(test)]
mod tests;
mod values;

use std::path::{Path, PathBuf};

use hourglass_formats::DecodeOptions;
use hourglass_hcdl::HcdlLimits;
use hourglass_provider::Settings;

pub(crate) use self::file::read as read_file;
use self::keys::setter;
pub(crate) use self::mqtt::MqttConfig;
pub(crate) use self::values::{Detours, HostPort, Origin, split_host};
use crate::mote::MoteSettings;
use crate::sockets;
use crate::standing::{CircuitText, Errand};
use crate::tls::Tls;

/// The flags and keys of `hourglass node`, checked. Nothing is touched until it is [`run`](crate::run).
#[derive(Clone, Debug)]
pub struct Config {
    pub(crate) settings: Settings,
    pub(crate) data_dir: PathBuf,
    pub(crate) listen: Option<HostPort>,
    pub(crate) advertise: Vec<HostPort>,
    pub(crate) dial_via: Detours,
    pub(crate) api: HostPort,
    pub(crate) tls_cert: Option<PathBuf>,
    pub(crate) tls_key: Option<PathBuf>,
    logs_json: bool,
    pub(crate) motes: Vec<MoteSettings>,
    pub(crate) errands: Vec<Errand>,
    pub(crate) allow_hosts: Vec<String>,
    pub(crate) allow_origins: Vec<Origin>,
    pub(crate) max_body_bytes: usize,
    max_hcdl_bytes: usize,
    max_depth: usize,
    pub(crate) mqtt: MqttConfig,
}

/// A flag or a config file that cannot be used.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum ConfigError {
    #[error("--{flag}: {cause}")]
    Flag { flag: String, cause: String },
    #[error("line {line}: {cause}")]
    Line { line: usize, cause: String },
    #[error("{}: {cause}", .path.display())]
    File { path: PathBuf, cause: String },
    /// In the certificate or its key.
    #[error("{0}")]
    Tls(String),
}

/// Checks the text of a config file, whose paths start at `directory`. Gives the HCDL and SQL of its standing circuits,
/// which are not looked into: a node starts in spite of their faults, and shows those in its status.
pub fn check_config(text: &str, directory: &Path) -> Result<Vec<CircuitText>, ConfigError> {
    let mut config = Config::default();
    file::apply(&mut config, text, directory)?;
    Tls::open(&config).map_err(ConfigError::Tls)?;
    Ok(config.errands.into_iter().filter_map(|errand| errand.text).collect())
}

impl Default for Config {
    fn default() -> Config {
        Config {
            settings: Settings::new(values::name_of_host(&sockets::host_name())),
            data_dir: "hourglass-data".into(),
            listen: None,
            advertise: Vec::new(),
            dial_via: Detours::default(),
            api: HostPort { host: "127.0.0.1".into(), port: 16801 },
            tls_cert: None,
            tls_key: None,
            logs_json: false,
            motes: Vec::new(),
            errands: Vec::new(),
            allow_hosts: Vec::new(),
            allow_origins: Vec::new(),
            max_body_bytes: 64 << 20,
            max_hcdl_bytes: 1 << 20,
            max_depth: 64,
            mqtt: MqttConfig::default(),
        }
    }
}

impl Config {
    /// The defaults, changed by a TOML file.
    pub fn from_file(path: &Path) -> Result<Config, ConfigError> {
        let failed = |cause| ConfigError::File { path: path.into(), cause };
        let mut config = Config::default();
        let text = file::read(path).map_err(failed)?;
        file::apply(&mut config, &text, path.parent().unwrap_or(path)).map_err(|error| failed(error.to_string()))?;
        Ok(config)
    }

    /// Replaces whatever the flag's key was. `flag` has no leading dashes; with no `values` it was not given.
    pub fn set_flag(&mut self, flag: &str, values: &[String]) -> Result<(), ConfigError> {
        if values.is_empty() {
            return Ok(());
        }
        let outcome = setter(flag).ok_or_else(|| "there is no such flag".to_owned());
        outcome
            .and_then(|setter| setter.apply(self, values))
            .map_err(|cause| ConfigError::Flag { flag: flag.into(), cause })
    }

    /// Whether the log is to be JSON, one object a line.
    pub fn logs_json(&self) -> bool {
        self.logs_json
    }

    pub(crate) fn item_limits(&self) -> DecodeOptions {
        DecodeOptions { max_item_bytes: self.settings.max_item_bytes, max_depth: self.max_depth, ..Default::default() }
    }

    pub(crate) fn hcdl_limits(&self) -> HcdlLimits {
        HcdlLimits { max_bytes: self.max_hcdl_bytes, max_depth: self.max_depth }
    }

    /// Where a core listens.
    pub(crate) fn listen_address(&self) -> HostPort {
        self.listen.clone().unwrap_or(HostPort { host: "0.0.0.0".into(), port: 16800 })
    }
}
