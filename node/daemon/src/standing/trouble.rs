//! What is wrong with one standing producer or circuit, for the status and the log.

use hourglass_provider::api::{ProxyRequest, Request};
use hourglass_runtime::handle::ProviderHandle;

pub(super) struct Trouble {
    provider: ProviderHandle,
    title: String,
    cause: Option<String>,
}

impl Trouble {
    pub(super) fn new(provider: ProviderHandle, title: String) -> Trouble {
        Trouble { provider, title, cause: None }
    }

    pub(super) fn is_set(&self) -> bool {
        self.cause.is_some()
    }

    /// The log hears of a change. The provider also hears of a cause again, since it forgets them if its disk fails.
    pub(super) async fn set(&mut self, cause: Option<String>) {
        let title = &self.title;
        match &cause {
            None if self.cause.is_none() => return,
            None => tracing::info!("{title} works again"),
            Some(new) if self.cause != cause => tracing::warn!("{title}: {new}"),
            Some(_) => {}
        }
        self.cause.clone_from(&cause);
        let _ = self.provider.ask(Request::Proxy(ProxyRequest::Warn { subject: title.clone(), trouble: cause })).await;
    }
}
