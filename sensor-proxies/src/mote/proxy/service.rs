//! The proxy's producer at the node. It announces and renews the service, and has each reading accepted once, however
//! often it is sent.

use std::collections::VecDeque;
use std::time::Duration;

use hourglass_connector::ServiceStatus;
use hourglass_connector::unreported::Unreported;
use hourglass_model::backoff::Backoff;
use hourglass_model::{Predicates, ServiceName, Timestamp, Value};
use hourglass_runtime::error::NodeError;
use tokio::time::{Instant, sleep, timeout_at};

use super::body::Body;
use super::uplink::{Uplink, UplinkError};
use super::{MoteSettings, Shared};
use crate::mote::Counts;

/// A quarter of a service's default lease.
const RENEW_EVERY: Duration = Duration::from_secs(15);
/// How often the node is asked what interval the circuits want.
const ASK_EVERY: Duration = Duration::from_millis(500);
/// The pause between bodies that are not full, since each costs the node a sync and its link a packet.
const BODY_PAUSE: Duration = Duration::from_millis(200);
/// The pause between reports of discarded readings, since each also costs the node a sync.
const REPORT_PAUSE: Duration = Duration::from_secs(1);
const REPORTS_AT_ONCE: usize = 8;
const RETRY_PAUSE: Duration = Duration::from_millis(200);
/// A recording can be read again later, so its proxy does not wait for ever.
const RECORDING_TIMEOUT: Duration = Duration::from_secs(60);
/// The `qos` key under which a proxy marks the service as its own.
const SIGNATURE: &str = "proxy";
/// A new reading of the node's clock replaces the last, unless its round trip was longer by this much plus 1% of the
/// last one's age.
const ROUND_TRIP_SLACK: Duration = Duration::from_millis(20);

pub(super) struct Service<'a> {
    settings: &'a MoteSettings,
    name: ServiceName,
    signature: u32,
    uplink: Uplink,
    shared: &'a Shared,
    is_recording: bool,
    endpoint: Option<String>,
    /// What was last announced, and when.
    announced: Option<(Predicates, Instant)>,
    /// How long a change of the device's state waits to be announced. It grows, so that a noisy line spares the registry.
    update_backoff: Backoff,
    asked_at: Instant,
    clocks: Option<Clocks>,
    /// The backlog's oldest body, or the parts of it that are left if it was too large.
    sending: VecDeque<Body>,
    report_at: Instant,
    accepted: u64,
    failing_since: Option<Instant>,
}

/// What the node's clock read in the middle of a request.
#[derive(Clone, Copy)]
struct Clocks {
    asked: Instant,
    took: Duration,
    wall: Timestamp,
}

impl<'a> Service<'a> {
    pub(super) fn new(
        settings: &'a MoteSettings,
        uplink: Uplink,
        shared: &'a Shared,
        is_recording: bool,
    ) -> Result<Service<'a>, NodeError> {
        Ok(Service {
            settings,
            name: settings.service_name().map_err(NodeError::Settings)?,
            signature: settings.signature(),
            uplink,
            shared,
            is_recording,
            endpoint: None,
            announced: None,
            update_backoff: Backoff::new(ASK_EVERY, RENEW_EVERY),
            asked_at: Instant::now(),
            clocks: None,
            sending: VecDeque::new(),
            report_at: Instant::now(),
            accepted: 0,
            failing_since: None,
        })
    }

    /// Ends once the backlog is closed and all of it is accepted.
    pub(super) async fn run(&mut self) -> Result<(), NodeError> {
        if self.is_recording {
            // A file with no readings is not announced.
            self.sending.extend(self.shared.backlog.oldest().await);
            if self.sending.is_empty() {
                return Ok(());
            }
        }
        loop {
            match self.step().await {
                Ok(true) => {}
                Ok(false) => break,
                Err(UplinkError::Refused(error)) if !self.uplink.is_inside_node => return Err(error),
                Err(error) => self.wait_out(error).await?,
            }
        }
        // If these fail, the lease ends the producer.
        if self.announced.as_ref().is_some_and(|(qos, _)| *qos != self.qos()) {
            let _ = self.announce().await;
        }
        let _ = self.uplink.end(&self.name).await;
        Ok(())
    }

    /// What became of the readings. It is an error if any did not reach the node.
    pub(super) fn summary(&self, counts: Counts) -> Result<String, String> {
        let endpoint = self.endpoint.as_deref().unwrap_or(self.name.as_str());
        let accepted = self.accepted;
        let Counts { good, bad } = counts;
        let summary = format!("{accepted} readings accepted as {endpoint}, from {good} good frames and {bad} bad");
        match (self.shared.backlog.dropped(), self.shared.backlog.kept()) {
            (0, None) => Ok(summary),
            (dropped, None) => Err(format!("{dropped} readings were not accepted by the node; {summary}")),
            (dropped, Some((kept, folder))) => Err(format!(
                "{} readings were not accepted by the node, of which {kept} wait in {} for the next start; {summary}",
                dropped + kept,
                folder.display()
            )),
        }
    }

    /// Sends the pending reports of discarded readings. Those that fail are kept for the next call.
    pub(super) async fn report_discards(&self) {
        // Reports may be added as fast as they are sent, and readings must get their turn.
        for _ in 0..REPORTS_AT_ONCE {
            let Some(report) = self.shared.backlog.with_unreported(Unreported::oldest) else { return };
            match self.uplink.report(&self.name, report).await {
                // An older node does not have the route.
                Ok(()) | Err(UplinkError::Unannounced) => {
                    self.shared.backlog.with_unreported(Unreported::remove_oldest)
                }
                Err(_) => return,
            }
        }
    }

    /// Whether there may be more to do.
    async fn step(&mut self) -> Result<bool, UplinkError> {
        if self.report_at <= Instant::now() {
            self.report_discards().await;
            self.report_at = Instant::now() + REPORT_PAUSE;
        }
        let wait = |qos: &Predicates| if *qos == self.qos() { RENEW_EVERY } else { self.update_backoff.current() };
        if self.announced.as_ref().is_none_or(|(qos, when)| when.elapsed() >= wait(qos)) {
            self.announce().await?;
        }
        let clocks = match self.clocks {
            Some(clocks) if self.asked_at.elapsed() < ASK_EVERY => clocks,
            _ => self.poll_status().await?,
        };
        if self.sending.is_empty() {
            self.recover();
            match timeout_at(self.asked_at + ASK_EVERY, self.shared.backlog.oldest()).await {
                Ok(None) => return Ok(false),
                body => self.sending.extend(body.ok().flatten()),
            }
        }
        self.send(clocks).await.map(|()| true)
    }

    async fn send(&mut self, clocks: Clocks) -> Result<(), UplinkError> {
        let (Some(body), backlog) = (self.sending.front(), &self.shared.backlog) else { return Ok(()) };
        let (uptime, wall) = match backlog.is_from_this_run(body) {
            true => (self.uptime_at(clocks).as_secs_f64(), clocks.wall),
            false => (0.0, body.started),
        };
        let too_large = match self.uplink.append(&self.name, body.clone(), uptime, wall).await {
            Ok(()) | Err(UplinkError::KeyUsed) => None,
            Err(UplinkError::TooLarge(cause)) => Some(cause),
            Err(error) => return Err(error),
        };
        let body = self.sending.pop_front().expect("it was just sent");
        match too_large {
            Some(_) if let Some(halves) = body.halves() => {
                for half in halves.into_iter().rev() {
                    self.sending.push_front(half);
                }
            }
            Some(cause) => {
                if backlog.dropped() == 0 {
                    tracing::error!("a reading is dropped, and any more will only be counted: {cause}");
                }
                backlog.give_up(&body, "too large for the node", cause);
            }
            None => {
                backlog.acknowledge(&body);
                self.accepted += body.readings;
                self.recover();
                if !self.is_recording && self.sending.is_empty() && !backlog.should_send_now() {
                    sleep(BODY_PAUSE).await;
                }
            }
        }
        Ok(())
    }

    /// Fetches the interval that the circuits ask for, and the node's time. A slow answer gives a poor time, and is not
    /// used for that.
    async fn poll_status(&mut self) -> Result<Clocks, UplinkError> {
        let asked = Instant::now();
        let status = self.uplink.status(&self.name).await?;
        self.asked_at = Instant::now();
        // Two proxies that start together both find the name free.
        if status.listing.qos.contains_key(SIGNATURE) {
            self.check_name(&status)?;
        }
        let interval = status.interval_ms.map(Duration::from_millis);
        if *self.shared.asked.borrow() != interval {
            self.shared.asked.send_replace(interval);
        }
        let too_old = || NodeError::Failed("the node is older than this proxy, or is no Hourglass node".into());
        let wall = status.now.and_then(|now| now.parse().ok()).ok_or_else(|| UplinkError::Refused(too_old()))?;
        let new = Clocks { asked, took: self.asked_at - asked, wall };
        let better = self.clocks.filter(|old| old.took + ROUND_TRIP_SLACK + old.asked.elapsed() / 100 < new.took);
        let clocks = *self.clocks.insert(better.unwrap_or(new));
        let started = clocks.wall.as_micros().saturating_sub(self.uptime_at(clocks).as_micros() as i64);
        self.shared.backlog.set_started(Timestamp::from_micros(started));
        Ok(clocks)
    }

    fn uptime_at(&self, clocks: Clocks) -> Duration {
        clocks.asked + clocks.took / 2 - self.shared.started
    }

    /// Fails if another producer has the name, since announcing would replace the predicates and `allow` of its
    /// readings too.
    fn check_name(&self, status: &ServiceStatus) -> Result<(), UplinkError> {
        if status.listing.ended
            || status.listing.qos.get(SIGNATURE).is_some_and(|signature| *signature == self.signature)
        {
            return Ok(());
        }
        Err(UplinkError::Refused(NodeError::Settings(format!(
            "another producer is using the name `{}`; give this one a name of its own, or if that one was killed, \
             wait a minute for its lease to end",
            self.name
        ))))
    }

    async fn announce(&mut self) -> Result<(), UplinkError> {
        if self.announced.is_none() {
            match self.uplink.status(&self.name).await {
                Err(UplinkError::Unannounced) => {}
                status => self.check_name(&status?)?,
            }
        }
        let qos = self.qos();
        match self.uplink.announce(&self.name, self.settings, qos.clone()).await {
            Ok(endpoint) if self.endpoint.is_none() => {
                tracing::info!("publishing on {} as {endpoint}", self.settings.topic);
                self.endpoint = Some(endpoint);
            }
            Ok(_) => {}
            // Readings renew the lease too, and the changed state can be announced later.
            Err(UplinkError::Full(_)) if self.announced.is_some() => {}
            Err(error) => return Err(error),
        }
        self.update_backoff.next_delay();
        self.announced = Some((qos, Instant::now()));
        Ok(())
    }

    /// The state that is announced. It has only values that change seldom, since each change is sent to the registry.
    fn qos(&self) -> Predicates {
        let device = *self.shared.device.borrow();
        let count = |count: u64| Value::Int(i64::try_from(count).unwrap_or(i64::MAX));
        let interval = device.interval.map(|interval| count((interval.as_secs_f64() * 1e3).round() as u64));
        let always = [
            (SIGNATURE, count(self.signature.into())),
            ("connected", Value::Bool(device.is_connected)),
            ("bad_frames", count(device.counts.bad)),
            ("dropped", count(self.shared.backlog.dropped())),
        ];
        always.into_iter().chain(interval.map(|it| ("interval_ms", it))).map(|(key, it)| (key.into(), it)).collect()
    }

    async fn wait_out(&mut self, error: UplinkError) -> Result<(), NodeError> {
        let is_new = self.failing_since.is_none();
        let lasted = self.failing_since.get_or_insert_with(Instant::now).elapsed();
        if !matches!(error, UplinkError::Full(_)) {
            // The node may come back restored from a backup, or with another clock.
            self.announced = None;
            self.clocks = None;
        }
        let cause = match error {
            UplinkError::Full(cause) | UplinkError::Away(cause) | UplinkError::TooLarge(cause) => cause,
            UplinkError::Refused(error) => error.to_string(),
            UplinkError::KeyUsed => "the node has had that request already".into(),
            UplinkError::Unannounced => "the node does not know the proxy's service".into(),
        };
        if self.is_recording && (self.endpoint.is_none() || lasted > RECORDING_TIMEOUT) {
            return Err(NodeError::Failed(cause));
        }
        if is_new {
            tracing::warn!("keeping the readings until the node takes them: {cause}");
        }
        sleep(RETRY_PAUSE).await;
        Ok(())
    }

    fn recover(&mut self) {
        if self.failing_since.take().is_some() {
            tracing::info!("the node takes readings again");
        }
    }
}
