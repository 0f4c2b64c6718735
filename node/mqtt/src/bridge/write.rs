//! A bridge that writes: a named circuit, whose lines are acknowledged once the broker has them.
//!
//! The circuit's name holds a checksum of what it asks for. When the config changes, the new circuit is opened first,
//! and the old one is ended. What the old one has brought to this node is written first. The rest, which may wait at an
//! edge that is away, is written as it arrives, and only then is the old circuit deleted.

use std::collections::BTreeMap;
use std::convert::Infallible;
use std::time::Duration;

use hourglass_hcdl::Circuit;
use hourglass_model::LeaseTerm;
use hourglass_provider::api::{Problem, ProblemKind, request};
use rmqtt_codec::types::{Publish, QoS};
use rmqtt_codec::v5::DisconnectReasonCode;

use super::link::Link;
use crate::exchange::{Ending, Event, Exchange};
use crate::inbound::RefusalKind;
use crate::outbound::{Destination, Outbound};
use crate::rules::Pattern;
use crate::session::{Session, Subscription};

/// The lease of a bridge's circuit. It is renewed while the bridge is in the config, even if the broker is down.
const LEASE: Duration = Duration::from_secs(7 * 24 * 60 * 60);

pub(super) struct Writer {
    link: Link,
    circuit: Circuit,
    name: String,
    destination: Destination,
    /// The circuits of earlier configs. Each has the last offset that it had at startup, until that offset has been
    /// written.
    old: BTreeMap<String, Option<u64>>,
    /// Holds one subscription for each circuit that is being written.
    session: Session,
    has_been_open: bool,
}

impl Writer {
    pub(super) fn new(link: Link, circuit: &Circuit, prefix: &str, read_back: Vec<Pattern>) -> Writer {
        let circuit = Circuit { lease: Some(LeaseTerm::For(LEASE)), ..circuit.clone() };
        let name = format!("mqtt-bridge/{}/{:08x}", link.bridge.name, crc32fast::hash(circuit.to_string().as_bytes()));
        let destination = Destination {
            label: link.label.clone(),
            bridge: Some(link.bridge.name.clone()),
            prefix: prefix.to_owned(),
            read_back: Some((link.bridge.broker.to_string(), read_back)),
            ..Destination::default()
        };
        Writer {
            link,
            circuit,
            name,
            destination,
            old: BTreeMap::new(),
            session: Session::default(),
            has_been_open: false,
        }
    }

    /// Opens or renews the circuit, and renews the old ones.
    pub(super) async fn open_circuit(&mut self) -> Result<(), Problem> {
        let provider = self.link.shared.provider.clone();
        let open = || request::OpenCircuit { name: Some(self.name.clone()), circuit: Box::new(self.circuit.clone()) };
        let mut answer = provider.ask(open()).await;
        let had_lapsed = answer.as_ref().is_err_and(|problem| problem.kind == ProblemKind::Gone);
        if had_lapsed {
            provider.ask(request::DeleteCircuit { circuit: self.name.clone() }).await?;
            answer = provider.ask(open()).await;
        }
        if answer?.created && (self.has_been_open || had_lapsed) {
            self.count_lost_circuit();
            self.session = Session::default();
        }
        if !self.has_been_open {
            self.find_old_circuits().await?;
        }
        self.has_been_open = true;
        for circuit in self.old.keys().cloned() {
            let _ = provider.ask(request::RenewCircuit { circuit }).await;
        }
        Ok(())
    }

    fn count_lost_circuit(&self) {
        let detail = "it was deleted or its lease lapsed, so items are missing; the bridge goes on from now";
        self.link.shared.discards.add(&self.link.source(), "its circuit was lost", None, detail);
    }

    async fn find_old_circuits(&mut self) -> Result<(), Problem> {
        let circuits = self.link.shared.provider.ask(request::Circuits).await?;
        let stem = self.name.rsplit_once('/').map(|(stem, _)| stem);
        let is_old = |name: &String| *name != self.name && name.rsplit_once('/').map(|(stem, _)| stem) == stem;
        for view in circuits {
            if let (Some(name), Some(managed)) = (view.name.filter(is_old), view.managed) {
                // Ending a lapsed circuit fails. That is ignored, since reading the circuit then reports it as lost.
                let end = request::EndCircuit { circuit: name.clone() };
                let _ = self.link.shared.provider.ask(end).await;
                self.old.insert(name, Some(managed.last_offset));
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
        let mut exchange = self.link.exchange(wire, &ack, self.destination.clone(), std::mem::take(&mut self.session));
        let Err(ending) = self.write(&mut exchange).await;
        self.session = self.link.hang_up(exchange, &ending).await;
        Err(ending.detail)
    }

    async fn write(&mut self, exchange: &mut Exchange) -> Result<Infallible, Ending> {
        let precheck = |_: &Publish| Some(Err(RefusalKind::Forbidden.because("this bridge has subscribed to nothing")));
        exchange.outbound.resume(&mut exchange.wire);
        loop {
            self.follow_circuits(&mut exchange.outbound);
            let event = self.link.next_event(exchange, &precheck).await?;
            let (Event::Drained(key) | Event::Lost(key)) = event else { return Err(Ending::out_of_place()) };
            let Some(subscription) = exchange.outbound.session.subscriptions.get_mut(&key) else { continue };
            let circuit = subscription.circuit.clone().expect("each of a bridge's subscriptions has a circuit");
            let is_lost = matches!(event, Event::Lost(_));
            match self.old.get_mut(&circuit) {
                None if is_lost => {
                    return Err(Ending::new(DisconnectReasonCode::NormalDisconnection, "its circuit was deleted"));
                }
                None => tracing::info!("MQTT: {} has written all of its circuit", self.link.label),
                Some(end @ Some(_)) if !is_lost => {
                    *end = None;
                    subscription.end = None;
                    exchange.outbound.follow(key);
                }
                Some(_) => {
                    if is_lost {
                        self.count_lost_circuit();
                    }
                    self.old.remove(&circuit);
                    exchange.outbound.remove(key, &mut exchange.wire);
                    let _ = self.link.shared.provider.ask(request::DeleteCircuit { circuit }).await;
                    tracing::info!("MQTT: {} is done with the circuit of its earlier config", self.link.label);
                }
            }
        }
    }

    /// Follows each old circuit. The current circuit is followed only once the lines that the old ones held at startup
    /// are written.
    fn follow_circuits(&self, outbound: &mut Outbound) {
        let present = self.old.values().all(Option::is_none).then_some((&self.name, &None));
        for (circuit, end) in self.old.iter().chain(present) {
            if outbound.session.subscriptions.values().all(|it| it.circuit.as_ref() != Some(circuit)) {
                let subscription =
                    Subscription { circuit: Some(circuit.clone()), qos: 1, end: *end, ..Default::default() };
                let key = outbound.session.add(subscription);
                outbound.follow(key);
            }
        }
    }
}
