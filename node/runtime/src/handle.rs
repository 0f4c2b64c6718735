//! How a task asks the provider something and waits for the answer.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use hourglass_provider::RequestId;
use hourglass_provider::api::{Answer, Problem, ProblemKind, Request, TypedRequest};
use tokio::sync::{mpsc, oneshot};

/// Enough for many requests to share a sync. Past it, callers wait their turn.
const QUEUED_CALLS: usize = 1024;

pub type ReplyTo = oneshot::Sender<Result<Answer, Problem>>;

#[derive(Clone)]
pub struct ProviderHandle {
    calls: mpsc::Sender<Call>,
    next_id: Arc<AtomicU64>,
}

pub enum Call {
    Ask { id: RequestId, request: Box<Request>, reply: ReplyTo },
    Abandon { id: RequestId },
}

impl ProviderHandle {
    pub fn new() -> (ProviderHandle, mpsc::Receiver<Call>) {
        let (calls, queue) = mpsc::channel(QUEUED_CALLS);
        (ProviderHandle { calls, next_id: Arc::default() }, queue)
    }

    /// If the future is dropped before the answer comes, the provider is told that nobody waits for it.
    pub async fn ask<R: TypedRequest>(&self, request: R) -> Result<R::Reply, Problem> {
        let id = RequestId(self.next_id.fetch_add(1, Ordering::Relaxed));
        let (reply, answer) = oneshot::channel();
        self.calls.send(Call::Ask { id, request: Box::new(request.into()), reply }).await.map_err(|_| stopping())?;
        let mut waiting = Waiting { calls: &self.calls, unanswered: Some(id) };
        let answer = answer.await;
        waiting.unanswered = None;
        answer.unwrap_or_else(|_| Err(stopping())).map(R::reply)
    }
}

fn stopping() -> Problem {
    ProblemKind::Unavailable.because("the node is stopping; try again once it is back")
}

struct Waiting<'a> {
    calls: &'a mpsc::Sender<Call>,
    unanswered: Option<RequestId>,
}

impl Drop for Waiting<'_> {
    fn drop(&mut self) {
        if let (Some(id), Ok(runtime)) = (self.unanswered, tokio::runtime::Handle::try_current()) {
            let calls = self.calls.clone();
            runtime.spawn(async move { calls.send(Call::Abandon { id }).await.is_ok() });
        }
    }
}
