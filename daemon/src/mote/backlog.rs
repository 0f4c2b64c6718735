//! The readings that the node has not accepted yet, as the bodies that will carry them.

use std::collections::VecDeque;
use std::sync::{Mutex, MutexGuard, PoisonError};

use hourglass_hcdl::format_size;
use hourglass_sensor_proxies::mote::{Dialogue, Event, Taken};
use tokio::sync::Notify;

use super::{Health, Shared};
use crate::timed::{self, When};

/// About 600,000 readings, or four hours of ten stock motes.
const MAX_BYTES: usize = 64 << 20;
/// Small enough for a node with a tight `--buffer-limit`.
const BODY_BYTES: usize = 16 << 10;
/// A recording is read no further ahead.
const BODIES_AHEAD: usize = 16;

#[derive(Default)]
pub(super) struct Backlog {
    state: Mutex<State>,
    grew: Notify,
    shrank: Notify,
}

#[derive(Default)]
struct State {
    bodies: VecDeque<Body>,
    dropped: u64,
    is_overflowing: bool,
    is_closed: bool,
}

#[derive(Default)]
pub(super) struct Body {
    pub(super) bytes: Vec<u8>,
    pub(super) readings: u64,
}

impl Backlog {
    /// A mote cannot be asked to wait, so past the limit the oldest readings go, and are counted.
    pub(super) fn push(&self, when: When, json: &str) {
        let mut state = self.state();
        if state.bodies.back().is_none_or(|body| body.bytes.len() >= BODY_BYTES) {
            state.bodies.back_mut().into_iter().for_each(|body| body.bytes.shrink_to_fit());
            state.bodies.push_back(Body::default());
        }
        if let Some(body) = state.bodies.back_mut() {
            timed::write_line(&mut body.bytes, when, json);
            body.readings += 1;
        }
        if state.bodies.len() > MAX_BYTES / BODY_BYTES {
            state.dropped += state.bodies.pop_front().map_or(0, |body| body.readings);
            if !std::mem::replace(&mut state.is_overflowing, true) {
                let limit = format_size(MAX_BYTES as u64);
                tracing::error!(
                    "{limit} of readings wait for the node, which is the limit; the oldest are being dropped"
                );
            }
        }
        self.grew.notify_one();
    }

    /// The oldest body, once there is one, or `None` once no more will come.
    pub(super) async fn pop(&self) -> Option<Body> {
        loop {
            {
                let mut state = self.state();
                let body = state.bodies.pop_front();
                state.is_overflowing &= !state.bodies.is_empty();
                if body.is_some() || state.is_closed {
                    self.shrank.notify_one();
                    return body;
                }
            }
            self.grew.notified().await;
        }
    }

    /// Takes back a body that was too large, in two halves. A single reading is dropped, and counted.
    pub(super) fn halve(&self, Body { mut bytes, readings }: Body) {
        let (mut state, half) = (self.state(), readings / 2);
        let ends = bytes.iter().enumerate().filter(|(_, byte)| **byte == b'\n');
        let Some((end, _)) = ends.take(half as usize).last() else { return state.dropped += readings };
        state.bodies.push_front(Body { bytes: bytes.split_off(end + 1), readings: readings - half });
        state.bodies.push_front(Body { bytes, readings: half });
    }

    pub(super) async fn wait_until_short(&self) {
        while self.state().bodies.len() > BODIES_AHEAD {
            self.shrank.notified().await;
        }
    }

    /// Whether waiting could not make the next body any fuller.
    pub(super) fn is_pressing(&self) -> bool {
        let state = self.state();
        state.bodies.len() > 1 || state.is_closed
    }

    pub(super) fn close(&self) {
        self.state().is_closed = true;
        self.grew.notify_one();
    }

    pub(super) fn dropped(&self) -> u64 {
        self.state().dropped
    }

    pub(super) fn waiting(&self) -> u64 {
        self.state().bodies.iter().map(|body| body.readings).sum()
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Shared {
    /// Takes the readings, counts and remarks that a dialogue has, and passes its other events on.
    pub(super) fn take_from(&self, dialogue: &mut Dialogue, is_connected: bool, mut pass_on: impl FnMut(Event)) {
        let now = self.started.elapsed().as_secs_f64();
        while let Some(event) = dialogue.poll() {
            match event {
                Event::Item(item) => match item.taken {
                    Taken::Ago(age) => self.backlog.push(When::Uptime(now - age.as_secs_f64()), &item.json),
                    Taken::At(time) => self.backlog.push(When::Time(time), &item.json),
                },
                Event::Note(text) => tracing::info!("{text}"),
                Event::Warning(text) => tracing::warn!("{text}"),
                other => pass_on(other),
            }
        }
        self.health.send_replace(Health { is_connected, counts: dialogue.counts(), interval: dialogue.interval() });
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn past_the_limit_the_oldest_readings_go_and_are_counted() {
        let (backlog, total) = (Backlog::default(), 9000);
        let filling = "x".repeat(BODY_BYTES / 2);
        (0..total).for_each(|n| backlog.push(When::Uptime(0.0), &format!(r#"[{n},"{filling}"]"#)));
        assert_eq!((backlog.waiting(), backlog.dropped()), (8192, total - 8192));
        let oldest = String::from_utf8(backlog.pop().await.unwrap().bytes).unwrap();
        assert!(oldest.starts_with(r#"{"uptime":0.000000,"data":[808,"#));
    }
}
