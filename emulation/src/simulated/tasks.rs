//! Runs a cast's parts on one thread, taking turns with the world. A part waits for one answer or one moment at a time.

use std::cell::{Cell, RefCell};
use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::future::poll_fn;
use std::task::{Context, Poll, Waker};
use std::time::Duration;

use hourglass_provider::RequestId;
use hourglass_provider::api::{Answer, Problem, Request};

use super::World;
use crate::network::HostId;

pub(super) struct Tasks {
    pub(super) world: RefCell<World>,
    /// The part that is being polled.
    current: Cell<usize>,
    alarms: RefCell<BTreeSet<(Duration, usize)>>,
    askers: RefCell<BTreeMap<RequestId, (HostId, usize)>>,
}

impl Tasks {
    pub(super) fn new(world: World) -> Tasks {
        Tasks { world: world.into(), current: 0.into(), alarms: RefCell::default(), askers: RefCell::default() }
    }

    pub(super) fn now(&self) -> Duration {
        self.world.borrow().now
    }

    /// Until the first has ended.
    pub(super) fn run(&self, parts: impl Iterator<Item = impl Future<Output = ()>>) {
        let mut parts = Vec::from_iter(parts.map(|part| Some(Box::pin(part))));
        let mut ready = VecDeque::from_iter(0..parts.len());
        while parts.first().is_some_and(Option::is_some) {
            let Some(index) = ready.pop_front() else {
                self.wait(&mut ready);
                continue;
            };
            self.current.set(index);
            parts[index].take_if(|part| part.as_mut().poll(&mut Context::from_waker(Waker::noop())).is_ready());
        }
        self.alarms.take();
        self.askers.take().into_iter().for_each(|(id, (host, _))| self.world.borrow_mut().abandon(host, id));
    }

    fn wait(&self, ready: &mut VecDeque<usize>) {
        let (mut world, mut alarms) = (self.world.borrow_mut(), self.alarms.borrow_mut());
        let limit = alarms.first().map_or(Duration::MAX, |(time, _)| time.saturating_sub(world.now));
        world.run_until(limit, |world| !world.replies.is_empty());
        ready.extend(world.replies.keys().filter_map(|id| Some(self.askers.borrow().get(id)?.1)));
        ready.extend(alarms.extract_if(..=(world.now, usize::MAX), |_| true).map(|(_, part)| part));
    }

    pub(super) async fn sleep_until(&self, time: Duration) {
        self.first_of(time, || None::<()>).await;
    }

    /// `None` if no answer has come in time.
    pub(super) async fn ask(
        &self,
        host: HostId,
        request: Request,
        patience: Duration,
    ) -> Option<Result<Answer, Problem>> {
        let id = self.world.borrow_mut().request_at(host, request);
        self.askers.borrow_mut().insert(id, (host, self.current.get()));
        let answer =
            self.first_of(self.now().saturating_add(patience), || self.world.borrow_mut().take_reply(id)).await;
        self.askers.borrow_mut().remove(&id);
        self.world.borrow_mut().abandon(host, id);
        answer
    }

    async fn first_of<T>(&self, deadline: Duration, look: impl Fn() -> Option<T>) -> Option<T> {
        let alarm = (deadline, self.current.get());
        let found = poll_fn(|_| match look() {
            None if self.now() < deadline => {
                self.alarms.borrow_mut().insert(alarm);
                Poll::Pending
            }
            found => Poll::Ready(found),
        });
        let found = found.await;
        self.alarms.borrow_mut().remove(&alarm);
        found
    }
}
