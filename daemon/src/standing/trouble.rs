//! What is wrong with one standing producer or circuit, for the status and the log.

use hourglass_provider::api::{ProxyRequest, Request};
use hourglass_services::layer::LOSS_MEMORY;
use tokio::time::Instant;

use crate::handle::ProviderHandle;

pub(super) struct Trouble {
    provider: ProviderHandle,
    title: String,
    cause: Option<String>,
    /// Lines that a producer left out were never accepted, so no gap will tell of them. This outlasts the child.
    loss: Option<(String, Instant)>,
}

impl Trouble {
    pub(super) fn new(provider: ProviderHandle, title: String) -> Trouble {
        Trouble { provider, title, cause: None, loss: None }
    }

    pub(super) fn is_set(&self) -> bool {
        self.cause.is_some()
    }

    /// It is shown for a while, whenever nothing else is wrong.
    pub(super) async fn note_loss(&mut self, loss: &str) {
        self.loss = Some((loss.to_owned(), Instant::now()));
        self.set(None).await;
    }

    /// The log hears of a change. The provider also hears of a cause again, since it forgets them if its disk fails.
    pub(super) async fn set(&mut self, cause: Option<String>) {
        self.loss.take_if(|(_, at)| at.elapsed() > LOSS_MEMORY);
        let (title, cause) = (&self.title, cause.or_else(|| Some(self.loss.as_ref()?.0.clone())));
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
