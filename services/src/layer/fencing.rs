//! Fencing off the old end of a flow after a move.
//!
//! A flow's fencing token rises whenever one of its ends moves. A provider that has a cursor or a receiver for the flow
//! refuses any spec with a lower token, and clears away what a lower token has left. Tokens are the second guard. The
//! first is that a sealed stage keeps its inputs closed: see `Stages::holds_back`.

use super::ServiceLayer;
use super::removal::remove_receiver;
use crate::context::Event;
use crate::flow::{FlowSpec, Refusal};

/// Checks a flow's spec against the specs that this provider has of that flow.
pub(super) fn check_token(layer: &mut ServiceLayer, spec: &FlowSpec) -> Result<(), Refusal> {
    if !layer.fragments.may_join(spec.id.circuit, &spec.owner) {
        return Err(Refusal::NotAllowed);
    }
    let of_cursor = layer.senders.cursors().get(spec.id).map(|cursor| cursor.spec());
    let known = of_cursor.into_iter().chain(layer.receivers.get(spec.id).map(|receiver| receiver.spec()));
    // A manager that was restored may have used one token for two different flows. It must go on with a higher one.
    let reused = known
        .clone()
        .find(|known| known.fencing_token == spec.fencing_token && known.signed_statement() != spec.signed_statement());
    let later = known.filter(|known| known.fencing_token > spec.fencing_token).max_by_key(|known| known.fencing_token);
    let (known, token) = match (reused, later) {
        (Some(reused), _) => (reused, spec.fencing_token.saturating_add(1)),
        (None, Some(later)) => (later, later.fencing_token),
        (None, None) => return Ok(()),
    };
    layer.cx.emit(Event::Superseded(Box::new(FlowSpec { fencing_token: token, ..known.clone() })));
    Err(Refusal::Moved(token))
}

/// Removes what the flow left here under a lower token, if the new spec has no use for it. Call it only for a spec that
/// then takes its place.
pub(super) fn clear_outdated(layer: &mut ServiceLayer, spec: &FlowSpec) {
    let flow = spec.id;
    if layer.senders.cursors().get(flow).is_some_and(|cursor| cursor.spec().source != spec.source) {
        layer.senders.cut_off(&mut layer.cx, &mut layer.catalog, flow, Refusal::Rerouted);
    }
    let Some(receiver) = layer.receivers.get(flow).filter(|it| it.spec().fencing_token < spec.fencing_token) else {
        return;
    };
    let ends_here = spec.sink == layer.cx.me;
    // What a relay holds is as good for a new sink as for the old one.
    let is_outdated = if receiver.is_sink() { !ends_here } else { ends_here || receiver.spec().source != spec.source };
    if is_outdated {
        if !layer.senders.cursors().contains(flow) {
            layer.senders.refuse(&mut layer.cx, flow, Refusal::Rerouted);
        }
        remove_receiver(layer, flow, false);
        layer.cx.emit(Event::FlowChanged(flow));
    }
}
