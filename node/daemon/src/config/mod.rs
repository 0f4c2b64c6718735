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
use hourglass_http::{HttpConfig, Origin};
use hourglass_mqtt::MqttConfig;
use hourglass_provider::Settings;
use hourglass_runtime::address::HostPort;
use hourglass_runtime::tls::Tls;
use hourglass_runtime::{sockets, text_file};
use hourglass_transport::Detours;

use self::keys::setter;
use crate::mote::MoteSettings;
use crate::standing::{CircuitText, Errand};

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
    config.tls().map_err(ConfigError::Tls)?;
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
        let text = text_file::read(path).map_err(failed)?;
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

    pub(crate) fn tls(&self) -> Result<Option<std::sync::Arc<Tls>>, String> {
        Tls::open(self.tls_cert.as_deref(), self.tls_key.as_deref())
    }

    pub(crate) fn http(&self) -> HttpConfig {
        let own_hosts = [&self.api].into_iter().chain(&self.advertise).map(|address| address.host.clone());
        let unposted = self.errands.iter().filter(|errand| errand.post.is_none() && errand.file.is_none());
        let name = |errand: &Errand| {
            errand.arguments.iter().find_map(|it| Some(it.to_str()?.strip_prefix("--name=")?.to_owned()))
        };
        HttpConfig {
            hosts: own_hosts.chain(self.allow_hosts.iter().cloned()).collect(),
            origins: self.allow_origins.clone(),
            circuits_for_applications: unposted.filter_map(name).collect(),
            spool_directory: self.data_dir.clone(),
            max_body_bytes: self.max_body_bytes,
            item_limits: self.item_limits(),
            hcdl_limits: self.hcdl_limits(),
        }
    }

    /// Where a core listens.
    pub(crate) fn listen_address(&self) -> HostPort {
        self.listen.clone().unwrap_or(HostPort { host: "0.0.0.0".into(), port: 16800 })
    }
}
