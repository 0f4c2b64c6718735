//! Passing each message from a peer to the owner that it is for. A message on a stale handle is ignored.

use hourglass_model::operator::Input;
use hourglass_model::{FlowId, ProviderName};

use super::ServiceLayer;
use super::connection::{connect, set_health, take_refusal};
use super::delivery::on_step;
use super::notices::tell_engine;
use super::opening::on_open;
use crate::context::Event;
use crate::flow::{Ack, Body, FlowMessage, Health, Signal};

pub(super) fn on_message(layer: &mut ServiceLayer, peer: &ProviderName, message: FlowMessage) {
    match message.0 {
        Body::Step(step, recipients) => on_step(layer, peer, &step, recipients),
        Body::Acks(acks) => acks.into_iter().for_each(|ack| on_ack(layer, peer, ack)),
        Body::Signal(Signal::Open(open)) => {
            let handle = open.handle;
            if layer.cx.links.contains(peer)
                && let Err(refusal) = on_open(layer, peer, *open)
            {
                layer.cx.signal(peer, Signal::Refused { handle, refusal });
            }
        }
        Body::Signal(Signal::Close { handle, finished }) => {
            if let Some(flow) = layer.senders.flow_at(peer, handle) {
                on_close(layer, flow, finished);
            }
        }
        Body::Signal(
            signal @ (Signal::Reachability { handle, .. }
            | Signal::Refused { handle, .. }
            | Signal::CaughtUp { handle }
            | Signal::Flushed { handle }
            | Signal::Unjudged { handle, .. }),
        ) => {
            if let Some(flow) = layer.receivers.flow_at(peer, handle) {
                on_signal_from_sender(layer, peer, flow, signal);
            }
        }
    }
}

fn on_ack(layer: &mut ServiceLayer, peer: &ProviderName, ack: Ack) {
    let Some(flow) = layer.senders.take_credit(peer, ack) else { return };
    if layer.senders.cursors().contains(flow) {
        layer.senders.on_ack(&mut layer.cx, &layer.catalog, flow, ack);
    } else {
        layer.receivers.on_relay_ack(&mut layer.cx, flow, ack);
    }
}

fn on_close(layer: &mut ServiceLayer, flow: FlowId, is_finished: bool) {
    layer.senders.detach(&mut layer.cx, flow);
    if !layer.senders.cursors().contains(flow) {
        layer.relays().on_sender_detached(flow, is_finished);
    } else if is_finished {
        layer.senders.remove_cursor(&mut layer.cx, &mut layer.catalog, flow);
    } else {
        layer.senders.forget_relayed(&mut layer.cx, &layer.catalog, flow);
    }
}

fn on_signal_from_sender(layer: &mut ServiceLayer, peer: &ProviderName, flow: FlowId, signal: Signal) {
    let receiver = layer.receivers.existing_mut(flow);
    match signal {
        Signal::Reachability { reachable, source_keeps, .. } => {
            receiver.set_source_keeps(&mut layer.cx, source_keeps);
            set_health(layer, flow, if reachable { Health::Connected } else { Health::Disconnected });
        }
        Signal::Refused { refusal, .. } => {
            layer.receivers.forget_connection(flow);
            if layer.receivers.continue_search(&layer.cx, flow, peer, refusal) {
                connect(layer, flow);
            } else {
                take_refusal(layer, flow, refusal);
            }
        }
        Signal::CaughtUp { .. } => {
            if receiver.note_caught_up() {
                tell_engine(layer, flow, Input::CaughtUp { flow: flow.number });
                layer.senders.wake(flow);
            }
        }
        Signal::Flushed { .. } => {
            receiver.note_flushed();
            layer.relays().send_flushed_if_due(flow);
        }
        Signal::Unjudged { tally, .. } => {
            receiver.set_unjudged(tally);
            if receiver.is_sink() {
                layer.cx.emit(Event::WarningsChanged(flow.circuit));
            } else {
                layer.relays().pass_on_unjudged(flow);
            }
        }
        Signal::Open(_) | Signal::Close { .. } => unreachable!("those come from a receiver"),
    }
}
