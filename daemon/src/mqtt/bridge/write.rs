//! A bridge that writes: a named circuit, whose lines are acknowledged once the broker has them.
//!
//! The circuit's name holds a checksum of what it asks for. When the config changes, the new circuit is opened first,
//! and the old one is written out as far as it had come, and then deleted.

use std::convert::Infallible;
use std::time::Duration;

use hourglass_hcdl::{Circuit, LeaseTerm};
use hourglass_provider::api::{Answer, Problem, ProblemKind, Request};
use rmqtt_codec::types::{Publish, QoS};
use rmqtt_codec::v5::DisconnectReasonCode;

use super::link::Link;
use crate::mqtt::exchange::{Ending, Event, Exchange};
use crate::mqtt::inbound::Why;
use crate::mqtt::mismatched;
use crate::mqtt::outbound::Outlet;
use crate::mqtt::rules::Pattern;
use crate::mqtt::session::{Session, Subscription};

/// It is renewed for as long as the bridge is in the config, whether or not the broker is there.
const LEASE: Duration = Duration::from_secs(7 * 24 * 60 * 60);

pub(super) struct Writer {
    link: Link,
    circuit: Circuit,
    name: String,
    outlet: Outlet,
    /// Its one subscription is to the circuit that is being written.
    session: Session,
    has_been_open: bool,
}

impl Writer {
    pub(super) fn new(link: Link, circuit: &Circuit, prefix: &str, read_back: Vec<Pattern>) -> Writer {
        let circuit = Circuit { lease: Some(LeaseTerm::For(LEASE)), ..circuit.clone() };
        let name = format!("mqtt-bridge/{}/{:08x}", link.bridge.name, crc32fast::hash(circuit.to_string().as_bytes()));
        let outlet = Outlet {
            label: link.label.clone(),
            is_broker: true,
            prefix: prefix.to_owned(),
            read_back: Some((link.bridge.broker.to_string(), read_back)),
            ..Outlet::default()
        };
        Writer { link, circuit, name, outlet, session: Session::default(), has_been_open: false }
    }

    /// Opens or renews the circuit, and renews the old ones.
    pub(super) async fn open_circuit(&mut self) -> Result<(), Problem> {
        let provider = self.link.shared.provider.clone();
        let open = || Request::OpenCircuit { name: Some(self.name.clone()), circuit: Box::new(self.circuit.clone()) };
        let mut answer = provider.ask(open()).await;
        let had_lapsed = answer.as_ref().is_err_and(|problem| problem.kind == ProblemKind::Gone);
        if had_lapsed {
            provider.ask(Request::DeleteCircuit { circuit: self.name.clone() }).await?;
            answer = provider.ask(open()).await;
        }
        if matches!(answer?, Answer::Opened { created: true, .. }) && (self.has_been_open || had_lapsed) {
            tracing::warn!("MQTT: {} has lost its circuit, so items are missing; it goes on from now", self.link.label);
            self.session = Session::default();
        }
        if !self.has_been_open {
            self.find_old_circuits().await?;
        }
        self.has_been_open = true;
        for circuit in self.outlet.ends.keys().cloned() {
            let _ = provider.ask(Request::RenewCircuit { circuit }).await;
        }
        Ok(())
    }

    async fn find_old_circuits(&mut self) -> Result<(), Problem> {
        let Answer::Circuits(circuits) = self.link.shared.provider.ask(Request::Circuits).await? else {
            return Err(mismatched());
        };
        let stem = self.name.rsplit_once('/').map(|(stem, _)| stem);
        let is_old = |name: &String| *name != self.name && name.rsplit_once('/').map(|(stem, _)| stem) == stem;
        for view in circuits {
            if let (Some(name), Some(managed)) = (view.name.filter(is_old), view.managed) {
                self.outlet.ends.insert(name, managed.last_offset);
            }
        }
        Ok(())
    }

    pub(super) async fn run(mut self) {
        loop {
            let Err(cause) = self.connect_and_write().await;
            if !self.link.went_down(cause).await {
                return;
            }
        }
    }

    async fn connect_and_write(&mut self) -> Result<Infallible, String> {
        self.open_circuit().await.map_err(|problem| format!("its circuit cannot be set up: {problem}"))?;
        let (wire, ack) = self.link.connect().await?;
        if ack.max_qos == QoS::AtMostOnce {
            return Err("it takes only QoS 0, and so would not say which messages it has".into());
        }
        self.link.came_up(wire.version);
        let mut exchange = self.link.exchange(wire, &ack, self.outlet.clone(), std::mem::take(&mut self.session));
        let Err(ending) = self.write(&mut exchange).await;
        self.session = self.link.hang_up(exchange, &ending).await;
        Err(ending.detail)
    }

    async fn write(&mut self, exchange: &mut Exchange) -> Result<Infallible, Ending> {
        let screen = |_: &Publish| Some(Err(Why::Forbidden.because("this bridge has subscribed to nothing")));
        exchange.outbound.resume(&mut exchange.wire);
        loop {
            if exchange.outbound.session.subscriptions.is_empty() {
                let circuit = Some(self.outlet.ends.keys().next().unwrap_or(&self.name).clone());
                let key = exchange.outbound.session.add(Subscription { circuit, qos: 1, ..Default::default() });
                exchange.outbound.follow(key);
            }
            let event = self.link.next_event(exchange, &screen).await?;
            let (Event::Drained(key) | Event::Lost(key)) = event else { return Err(Ending::out_of_place()) };
            let circuit = exchange.outbound.session.subscriptions.get(&key).and_then(|it| it.circuit.clone());
            match (circuit.filter(|circuit| self.outlet.ends.remove(circuit).is_some()), event) {
                (Some(circuit), _) => {
                    exchange.outbound.remove(key, &mut exchange.wire);
                    let _ = self.link.shared.provider.ask(Request::DeleteCircuit { circuit }).await;
                    tracing::info!(
                        "MQTT: {} has written what had reached this node under its earlier config",
                        self.link.label
                    );
                }
                (None, Event::Lost(_)) => {
                    return Err(Ending::new(DisconnectReasonCode::NormalDisconnection, "its circuit was deleted"));
                }
                (None, _) => tracing::info!("MQTT: {} has written all of its circuit", self.link.label),
            }
        }
    }
}
