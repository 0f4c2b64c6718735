//! Runs the `[[producer]]`, `[[circuit]]` and `[[mote]]` tables of a config, with the code of the commands that they stand for.

mod circuit;
mod supervisor;

use std::path::Path;
use std::sync::{Arc, Mutex};

use hourglass_connector::{Context, Failure, LocalNode, Stop};
use hourglass_model::ServiceName;
use hourglass_provider::api::Caller;
use hourglass_runtime::error::NodeError;
use hourglass_runtime::handle::ProviderHandle;
use hourglass_sensor_proxies::file::{self, Bookmarks, FileSettings};
use hourglass_sensor_proxies::mote::{MoteProxy, MoteSettings};

pub use self::circuit::{CircuitSettings, CircuitSource};
pub(crate) use self::supervisor::{Connector, supervise};
use crate::config::Config;

const CONFIG_CALLER: Caller = Caller::Standing { is_for_application: false };

/// Opens each `[[mote]]`, so that a node whose settings or ports are wrong fails before it has made a data directory.
pub(crate) fn open_motes(config: &Config) -> Result<Vec<MoteProxy>, NodeError> {
    let open = |settings: &MoteSettings| match MoteProxy::open(settings.clone())? {
        proxy if proxy.is_recording() => Err(NodeError::Settings(format!(
            "[[mote]]: {} is a recording, which each start would publish again; use `hourglass mote` for it",
            settings.source
        ))),
        proxy => Ok(proxy),
    };
    config.motes.iter().map(open).collect()
}

/// The connectors of the `[[mote]]` tables. `proxies` are those of [`open_motes`].
pub(crate) fn motes(
    config: &Config,
    proxies: Vec<MoteProxy>,
    state: &Path,
    provider: &ProviderHandle,
) -> Vec<Connector> {
    let node = Arc::new(LocalNode::new(provider.clone(), config.connector_limits(), Caller::Node));
    let connector = |(settings, proxy): (MoteSettings, MoteProxy)| {
        let node = node.clone();
        let spools = state.join("mote");
        let opened = Mutex::new(Some(proxy));
        let name = settings.name.as_ref().map_or(settings.topic.as_str(), ServiceName::as_str);
        Connector::new(format!("[[mote]] `{name}`"), move |stop: &Stop, _| {
            // A restart has to open the proxy again.
            let first = opened.lock().expect("nothing panics under this lock").take();
            let proxy = first.map_or_else(|| MoteProxy::open(settings.clone()), Ok)?;
            Ok(proxy.run_inside_node(node.clone(), stop, &spools)?)
        })
    };
    config.motes.iter().cloned().zip(proxies).map(connector).collect()
}

/// The connectors of the `[[producer]]` and `[[circuit]]` tables.
pub(crate) fn files_and_circuits(config: &Config, state: &Path, provider: &ProviderHandle) -> Vec<Connector> {
    let node = Arc::new(LocalNode::new(provider.clone(), config.connector_limits(), CONFIG_CALLER));
    let mut connectors = Vec::new();
    for settings in config.producers.clone() {
        let node = node.clone();
        let bookmarks = Bookmarks { folder: Some(state.join("follow")), is_per_file: false };
        connectors.push(Connector::new(producer_title(&settings), move |stop: &Stop, reporter| {
            let context = Context { node: node.clone(), stop: stop.clone(), reporter };
            file::follow(&context, &settings, &bookmarks).map_err(explain_flags)
        }));
    }
    for settings in config.circuits.clone() {
        let node = node.clone();
        let limits = config.hcdl_limits();
        let folder = state.join("post");
        connectors.push(Connector::new(settings.title(), move |stop: &Stop, reporter| {
            let context = Context { node: node.clone(), stop: stop.clone(), reporter };
            settings.run(&node, &context, &limits, &folder)
        }));
    }
    connectors
}

pub(crate) fn producer_title(settings: &FileSettings) -> String {
    format!("[[producer]] `{}`", settings.service_name())
}

/// The errors of a file's decoder suggest flags of `hourglass publish`.
fn explain_flags(failure: Failure) -> Failure {
    if failure.is_bad_input() {
        Failure::bad_input(format!("{failure} (a --flag is a key of its table)"))
    } else {
        failure
    }
}
