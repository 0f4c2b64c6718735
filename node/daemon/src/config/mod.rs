//! A node's settings. A flag and the config file's key of the same name are read by the same code.

mod connectors;
mod fields;
mod file;
mod mote;
mod mqtt;
mod options;
mod table;
#[cfg(test)]
mod tests;
mod values;

use std::path::{Path, PathBuf};

use hourglass_connector::Limits;
use hourglass_formats::DecodeOptions;
use hourglass_hcdl::HcdlLimits;
use hourglass_http::{HttpConfig, Origin};
use hourglass_mqtt::MqttConfig;
use hourglass_provider::Settings;
use hourglass_runtime::address::HostPort;
use hourglass_runtime::tls::Tls;
use hourglass_runtime::{sockets, text_file};
use hourglass_sensor_proxies::file::FileSettings;
use hourglass_sensor_proxies::mote::MoteSettings;
use hourglass_transport::Detours;

pub use self::options::NodeOptions;
use crate::connectors::CircuitSettings;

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
    pub(crate) producers: Vec<FileSettings>,
    pub(crate) circuits: Vec<CircuitSettings>,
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
    /// An error in the certificate or its key.
    #[error("{0}")]
    Tls(String),
}

/// Checks the text of a config file, whose paths start at `directory`. Returns its `[[circuit]]` tables, whose HCDL and
/// SQL are not checked here: a node starts in spite of errors in those, and shows them in its status.
pub fn check_config(text: &str, directory: &Path) -> Result<Vec<CircuitSettings>, ConfigError> {
    let mut config = Config::default();
    file::apply(&mut config, text, directory)?;
    config.tls().map_err(ConfigError::Tls)?;
    Ok(config.circuits)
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
            producers: Vec::new(),
            circuits: Vec::new(),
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
    /// The defaults, overridden by a TOML file if there is one, and then by the flags.
    pub fn load(file: Option<&Path>, flags: &NodeOptions) -> Result<Config, ConfigError> {
        let mut config = Config::default();
        if let Some(path) = file {
            let failed = |cause| ConfigError::File { path: path.into(), cause };
            let text = text_file::read(path).map_err(failed)?;
            file::apply(&mut config, &text, path.parent().unwrap_or(path))
                .map_err(|error| failed(error.to_string()))?;
        }
        flags
            .apply(&mut config, Path::new(""))
            .map_err(|error| ConfigError::Flag { flag: error.key, cause: error.cause })?;
        Ok(config)
    }

    /// Whether the log is to be JSON, one object a line.
    pub fn logs_json(&self) -> bool {
        self.logs_json
    }

    pub(crate) fn item_limits(&self) -> DecodeOptions {
        DecodeOptions { max_item_bytes: self.settings.max_item_bytes, max_depth: self.max_depth, ..Default::default() }
    }

    pub(crate) fn connector_limits(&self) -> Limits {
        Limits {
            max_item_bytes: self.settings.max_item_bytes,
            max_depth: self.max_depth,
            buffer_bytes: self.settings.buffer_limit,
        }
    }

    pub(crate) fn hcdl_limits(&self) -> HcdlLimits {
        HcdlLimits { max_bytes: self.max_hcdl_bytes, max_depth: self.max_depth }
    }

    pub(crate) fn tls(&self) -> Result<Option<std::sync::Arc<Tls>>, String> {
        Tls::open(self.tls_cert.as_deref(), self.tls_key.as_deref())
    }

    pub(crate) fn http(&self) -> HttpConfig {
        let own_hosts = [&self.api].into_iter().chain(&self.advertise).map(|address| address.host.clone());

        HttpConfig {
            hosts: own_hosts.chain(self.allow_hosts.iter().cloned()).collect(),
            origins: self.allow_origins.clone(),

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
