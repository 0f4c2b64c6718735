//! Runs async tasks on one thread, in turns with the world. A task waits for one reply or one timer at a time.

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
    /// The task that is being polled.
    current: Cell<usize>,
    timers: RefCell<BTreeSet<(Duration, usize)>>,
    waiting: RefCell<BTreeMap<RequestId, (HostId, usize)>>,
}

impl Tasks {
    pub(super) fn new(world: World) -> Tasks {
        Tasks { world: world.into(), current: 0.into(), timers: RefCell::default(), waiting: RefCell::default() }
    }

    pub(super) fn now(&self) -> Duration {
        self.world.borrow().now
    }

    /// Runs the tasks until the first of them has ended.
    pub(super) fn run(&self, tasks: impl Iterator<Item = impl Future<Output = ()>>) {
        let mut tasks = Vec::from_iter(tasks.map(|task| Some(Box::pin(task))));
        let mut ready = VecDeque::from_iter(0..tasks.len());
        while tasks.first().is_some_and(Option::is_some) {
            let Some(index) = ready.pop_front() else {
                self.wait(&mut ready);
                continue;
            };
            self.current.set(index);
            tasks[index].take_if(|task| task.as_mut().poll(&mut Context::from_waker(Waker::noop())).is_ready());
        }
        self.timers.take();
        for (id, (host, _)) in self.waiting.take() {
            self.world.borrow_mut().abandon(host, id);
        }
    }

    fn wait(&self, ready: &mut VecDeque<usize>) {
        let mut world = self.world.borrow_mut();
        let mut timers = self.timers.borrow_mut();
        let limit = timers.first().map_or(Duration::MAX, |(time, _)| time.saturating_sub(world.now));
        world.run_until(limit, |world| !world.replies.is_empty());
        ready.extend(world.replies.keys().filter_map(|id| Some(self.waiting.borrow().get(id)?.1)));
        ready.extend(timers.extract_if(..=(world.now, usize::MAX), |_| true).map(|(_, task)| task));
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
        self.waiting.borrow_mut().insert(id, (host, self.current.get()));
        let answer =
            self.first_of(self.now().saturating_add(patience), || self.world.borrow_mut().take_reply(id)).await;
        self.waiting.borrow_mut().remove(&id);
        self.world.borrow_mut().abandon(host, id);
        answer
    }

    async fn first_of<T>(&self, deadline: Duration, look: impl Fn() -> Option<T>) -> Option<T> {
        let timer = (deadline, self.current.get());
        let found = poll_fn(|_| match look() {
            None if self.now() < deadline => {
                self.timers.borrow_mut().insert(timer);
                Poll::Pending
            }
            found => Poll::Ready(found),
        });
        let found = found.await;
        self.timers.borrow_mut().remove(&timer);
        found
    }
}
