//! Makes a mote proxy's calls to its node on blocking threads, so that the device is read meanwhile.

use std::sync::Arc;

use hourglass_connector::unreported::Report;
use hourglass_connector::{Announcement, ApiError, ErrorKind, NodeApi, ServiceStatus};
use hourglass_model::{Predicates, ServiceName, Timestamp};
use hourglass_runtime::error::NodeError;
use tokio::task::spawn_blocking;

use super::MoteSettings;
use super::body::Body;

pub(super) struct Uplink {
    pub node: Arc<dyn NodeApi>,
    /// Nobody is at hand to restart a proxy inside a node, so it waits out every refusal. It also never ends its
    /// service, since it stops only with the node and goes on when the node starts again.
    pub is_inside_node: bool,
}

pub(super) enum UplinkError {
    /// The request may or may not have taken effect.
    Away(String),
    Full(String),
    /// The body, or an item in it, is over one of the node's limits.
    TooLarge(String),
    /// The provider has accepted this key already, or a later one of its series.
    KeyUsed,
    /// The provider does not know the service, as after a wipe.
    Unannounced,
    Refused(NodeError),
}

impl Uplink {
    /// Returns the service's endpoint.
    pub async fn announce(
        &self,
        name: &ServiceName,
        settings: &MoteSettings,
        qos: Predicates,
    ) -> Result<String, UplinkError> {
        let MoteSettings { topic, predicates, allow, .. } = settings.clone();
        let announcement = Announcement { topics: vec![topic], predicates, qos, allow, ..Announcement::default() };
        Ok(self.call(name, move |node, name| node.announce(name, &announcement)).await?.endpoint)
    }

    /// Returns once the body is synced. The node's clock read `wall` when the body's clock read `uptime`.
    pub async fn append(
        &self,
        name: &ServiceName,
        body: Body,
        uptime: f64,
        wall: Timestamp,
    ) -> Result<(), UplinkError> {
        self.call(name, move |node, name| node.append_timed(name, &body.lines, &body.key(), uptime, wall)).await
    }

    pub async fn status(&self, name: &ServiceName) -> Result<ServiceStatus, UplinkError> {
        self.call(name, |node, name| node.service(name)).await
    }

    pub async fn report(&self, name: &ServiceName, report: Report) -> Result<(), UplinkError> {
        self.call(name, |node, name| node.report_discard(report.into_discard(&format!("mote proxy `{name}`")))).await
    }

    pub async fn end(&self, name: &ServiceName) -> Result<(), UplinkError> {
        if self.is_inside_node { Ok(()) } else { self.call(name, |node, name| node.end_service(name)).await }
    }

    async fn call<T: Send + 'static>(
        &self,
        name: &ServiceName,
        request: impl FnOnce(&dyn NodeApi, &str) -> Result<T, ApiError> + Send + 'static,
    ) -> Result<T, UplinkError> {
        let node = self.node.clone();
        let name = name.clone();
        let answer = spawn_blocking(move || request(&*node, name.as_str())).await;
        answer.map_err(|error| UplinkError::Away(error.to_string()))?.map_err(|ApiError { kind, message, .. }| {
            match kind {
                ErrorKind::Unavailable | ErrorKind::Internal => UplinkError::Away(message),
                ErrorKind::NotFound => UplinkError::Unannounced,
                ErrorKind::Full => UplinkError::Full(message),
                ErrorKind::TooLarge => UplinkError::TooLarge(message),
                ErrorKind::KeyReused => UplinkError::KeyUsed,
                ErrorKind::Invalid => UplinkError::Refused(NodeError::Settings(message)),
                _ => UplinkError::Refused(NodeError::Failed(message)),
            }
        })
    }
}
