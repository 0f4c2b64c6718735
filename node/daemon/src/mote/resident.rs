//! The proxies that a node's config declares.

use std::path::Path;
use std::time::Duration;

use hourglass_formats::DecodeOptions;
use hourglass_runtime::error::NodeError;
use hourglass_runtime::handle::ProviderHandle;
use hourglass_runtime::shutdown::stopped;
use tokio::sync::watch;
use tokio::task::JoinSet;
use tracing::Instrument;

use super::Proxy;
use super::uplink::Uplink;
use crate::config::Config;

/// The provider is at hand, so a proxy that needs longer for its last readings is being refused them.
const LAST_READINGS_WAIT: Duration = Duration::from_secs(1);

pub(crate) struct Residents {
    proxies: Vec<Proxy>,
    limits: DecodeOptions,
}

impl Residents {
    pub(crate) fn open(config: &Config) -> Result<Residents, NodeError> {
        let proxies = config.motes.iter().cloned().map(Proxy::open).collect::<Result<Vec<_>, _>>()?;
        if let Some(Proxy { settings, .. }) = proxies.iter().find(|proxy| proxy.is_recording()) {
            return Err(NodeError::Settings(format!(
                "[[mote]]: {} is a recording, which each start would publish again; use `hourglass mote` for it",
                settings.source
            )));
        }
        Ok(Residents { proxies, limits: config.item_limits() })
    }

    /// The tasks end soon after `stopping` is set, and need the provider until then.
    pub(crate) fn start(
        self,
        spools: &Path,
        provider: &ProviderHandle,
        stopping: &watch::Receiver<bool>,
    ) -> JoinSet<()> {
        let run = |proxy: Proxy| {
            let uplink = Uplink::Local { provider: provider.clone(), limits: self.limits.clone() };
            let span = tracing::info_span!("mote", topic = %proxy.settings.topic);
            let spool = spools.join(proxy.settings.spool_name(""));
            let ended = proxy.run(uplink, Some(spool), stopped(stopping.clone()), LAST_READINGS_WAIT);
            async { ended.await.unwrap_or_else(|error| tracing::error!("the proxy has stopped: {error}")) }
                .instrument(span)
        };
        self.proxies.into_iter().map(run).collect()
    }
}
