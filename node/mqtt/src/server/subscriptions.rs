//! SUBSCRIBE and UNSUBSCRIBE: a circuit for each filter.

use std::time::Duration;

use futures::future::join_all;
use hourglass_hcdl::{Circuit, Selector};
use hourglass_model::{LeaseTerm, excerpt};
use hourglass_provider::api::{Problem, ProblemKind, request};
use hourglass_services::layer::REJECTED_TOPIC;
use rmqtt_codec::v5::{
    DisconnectReasonCode, Subscribe, SubscribeAck, SubscribeAckReason, SubscriptionOptions, Unsubscribe,
    UnsubscribeAck, UnsubscribeAckReason,
};

use super::admission::Admitted;
use super::{LONGEST_EXPIRY, Server, random_name};
use crate::discards::SERVER;
use crate::exchange::{Ending, Exchange};
use crate::inbound::client_label;
use crate::outbound::{GAP_TOPIC, Gap};
use crate::session::{Key, Session, Subscription};
use crate::spelling::spell_filter;
use crate::{Pattern, version3};

/// This lease is longer than any session, so a stored session's circuits lapse only if the node is run without MQTT.
const STORED_LEASE: Duration = LONGEST_EXPIRY.saturating_add(Duration::from_secs(24 * 60 * 60));
/// How much of a client id goes into a circuit's name.
const NAMED_BYTES: usize = 128;

type Refusal = (SubscribeAckReason, String);

impl Server {
    /// The SUBACK is sent once the circuits are running, so whatever is published after it is delivered.
    pub(super) async fn subscribe(
        &self,
        exchange: &mut Exchange,
        request: Subscribe,
        admitted: &Admitted,
    ) -> Result<(), Ending> {
        let Exchange { wire, outbound, .. } = exchange;
        let mut outcomes = Vec::new();
        let mut new = Vec::new();
        for (filter, options) in &request.topic_filters {
            let session = &mut outbound.session;
            outcomes.push(self.check(session, filter, *options, admitted).map(|is_for_items| {
                let key = session.find(filter).unwrap_or_else(|| {
                    let circuit = (is_for_items && session.is_stored).then(|| circuit_name(&session.client));
                    let key = session.add(Subscription { filter: filter.to_string(), circuit, ..Default::default() });
                    new.extend(is_for_items.then_some(key));
                    key
                });
                session.subscriptions.entry(key).and_modify(|it| {
                    it.qos = options.qos.value();
                    it.identifier = request.id;
                });
                (key, version3::granted(options.qos))
            }));
        }
        // The session is saved first, so that a crash leaves no circuit that it does not know of.
        outbound.save(wire).await?;
        let opened = join_all(new.iter().map(|key| self.open(&outbound.session.subscriptions[key]))).await;
        for (key, opened) in new.into_iter().zip(opened) {
            match opened {
                Ok(circuit) => {
                    outbound.session.subscriptions.entry(key).and_modify(|it| it.circuit = Some(circuit));
                    outbound.follow(key);
                }
                Err(problem) => {
                    outbound.remove(key, wire);
                    let its_own =
                        outcomes.iter_mut().filter(|outcome| outcome.as_ref().is_ok_and(|(own, _)| *own == key));
                    for it in its_own {
                        *it = Err((SubscribeAckReason::UnspecifiedError, problem.to_string()));
                    }
                }
            }
        }
        outbound.save(wire).await?;

        let mut ack = SubscribeAck {
            packet_id: request.packet_id,
            properties: Vec::new(),
            reason_string: None,
            status: Vec::new(),
        };
        for (outcome, (filter, _)) in outcomes.into_iter().zip(&request.topic_filters) {
            ack.status.push(outcome.map(|(_, granted)| granted).unwrap_or_else(|(reason, detail)| {
                let place = format!("{} to `{}`", client_label(&outbound.session.client), excerpt(filter));
                self.shared.throttled_log.add(
                    "refused a subscription",
                    reason.into(),
                    format_args!("{place}: {detail}"),
                );
                ack.reason_string.get_or_insert(detail.into());
                reason
            }));
        }
        wire.send(ack.into());
        Ok(())
    }

    /// Returns whether the filter needs a circuit. Gap notices are sent without a subscription, but a library may want
    /// one for them.
    fn check(
        &self,
        session: &Session,
        filter: &str,
        options: SubscriptionOptions,
        admitted: &Admitted,
    ) -> Result<bool, Refusal> {
        use SubscribeAckReason as Reason;
        let refuse = |reason, detail: &str| Err((reason, detail.to_owned()));
        if !admitted.may_read {
            return refuse(Reason::NotAuthorized, "its token lacks the scope `read`");
        }
        if filter.starts_with("$share/") {
            return refuse(Reason::SharedSubscriptionNotSupported, "shared subscriptions are not supported");
        }
        if options.no_local {
            return refuse(Reason::ImplementationSpecificError, "the option No Local is not supported");
        }
        let parsed = filter.parse::<Pattern>().map_err(|error| (Reason::TopicFilterInvalid, error))?;
        let is_for_rejected = parsed.wildcards_in(REJECTED_TOPIC).is_some();
        if is_for_rejected && !admitted.is_admin {
            return refuse(Reason::NotAuthorized, "its token lacks the scope `admin`");
        }
        let is_for_items = is_for_rejected || !filter.starts_with('$');
        if !is_for_items && parsed.wildcards_in(GAP_TOPIC).is_none() {
            return refuse(
                Reason::TopicFilterInvalid,
                &format!("the only topics that begin with `$` are `{GAP_TOPIC}` and `{REJECTED_TOPIC}`"),
            );
        }
        if session.subscriptions.len() >= self.max_subscriptions && session.find(filter).is_none() {
            let detail = format!(
                "it has {} subscriptions, which is the limit; use wildcards, or raise --max-mqtt-subscriptions",
                self.max_subscriptions
            );
            return Err((Reason::QuotaExceeded, detail));
        }
        Ok(is_for_items)
    }

    /// Returns the circuit's name, or its id if it has none.
    async fn open(&self, subscription: &Subscription) -> Result<String, Problem> {
        let name = subscription.circuit.clone();
        let lease = name.is_some().then_some(LeaseTerm::For(STORED_LEASE));
        let mut circuit = Box::new(Circuit { lease, ..Circuit::default() });
        for filter in spell_filter(&subscription.filter) {
            let unusable = |error| ProblemKind::Unavailable.because(format!("{error}; please report this as a bug"));
            let selector = Selector { topic: Some(filter.parse().map_err(unusable)?), ..Selector::default() };
            circuit.consumer.inputs.extend(Circuit::of_producers(selector, None, None).consumer.inputs);
        }
        let circuit = self.shared.provider.ask(request::OpenCircuit { name, circuit }).await?.circuit;
        Ok(circuit.name.unwrap_or(circuit.id))
    }

    /// Opens a new circuit, from now on, for a subscription whose circuit is gone. The client gets a gap notice.
    pub(super) async fn subscribe_anew(
        &self,
        exchange: &mut Exchange,
        key: Key,
        admitted: &Admitted,
    ) -> Result<(), Ending> {
        let Exchange { wire, outbound, .. } = exchange;
        let Some(old) = outbound.remove(key, wire) else { return Ok(()) };
        outbound.send_gap(&Gap::circuit_gone(&old.filter), wire);
        let detail = format!("of {} to `{}`", admitted.label(), excerpt(&old.filter));
        self.shared.discards.add(SERVER, "a subscription's circuit was deleted", None, detail);
        self.delete(old.circuit.clone()).await;
        let circuit = old.circuit.clone().filter(|_| outbound.session.is_stored);
        let key = outbound.session.add(Subscription { circuit, sent: 0, acknowledged: 0, ..old });
        outbound.save(wire).await?;
        let circuit = self.open(&outbound.session.subscriptions[&key]).await.map_err(|problem| {
            Ending::new(DisconnectReasonCode::ServerBusy, format!("a subscription cannot be made anew: {problem}"))
        })?;
        outbound.session.subscriptions.entry(key).and_modify(|it| it.circuit = Some(circuit));
        outbound.follow(key);
        Ok(())
    }

    pub(super) async fn unsubscribe(&self, exchange: &mut Exchange, request: Unsubscribe) -> Result<(), Ending> {
        let Exchange { wire, outbound, .. } = exchange;
        let mut status = Vec::new();
        let mut circuits = Vec::new();
        for filter in &request.topic_filters {
            let removed = outbound.session.find(filter).and_then(|key| outbound.remove(key, wire));
            status.push(match removed {
                Some(_) => UnsubscribeAckReason::Success,
                None => UnsubscribeAckReason::NoSubscriptionExisted,
            });
            circuits.extend(removed.map(|subscription| subscription.circuit));
        }
        join_all(circuits.into_iter().map(|circuit| self.delete(circuit))).await;
        outbound.save(wire).await?;
        wire.send(
            UnsubscribeAck { packet_id: request.packet_id, properties: Vec::new(), reason_string: None, status }.into(),
        );
        Ok(())
    }

    /// A circuit that cannot be deleted is gone already, or lapses by itself.
    async fn delete(&self, circuit: Option<String>) {
        if let Some(circuit) = circuit {
            let _ = self.shared.provider.ask(request::DeleteCircuit { circuit }).await;
        }
    }
}

fn circuit_name(client: &str) -> String {
    format!("mqtt/{}/{}", &client[..client.floor_char_boundary(NAMED_BYTES)], random_name())
}
