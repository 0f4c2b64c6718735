//! What senders are shown of the receivers and the stages that fill their logs.

use hourglass_model::operator::{Engine, Watermark};
use hourglass_model::{CircuitId, FlowId, ServiceName};

use crate::catalog::Service;
use crate::context::Context;
use crate::flow::Health;
use crate::receivers::Receivers;
use crate::senders::{RelayState, Upstream};
use crate::stages::Stages;

pub(super) struct UpstreamView<'a> {
    pub(super) receivers: &'a Receivers,
    pub(super) stages: &'a Stages,
}

impl Upstream for UpstreamView<'_> {
    fn relay(&self, flow: FlowId) -> Option<RelayState> {
        let relay = self.receivers.get(flow)?;
        Some(RelayState {
            log: relay.relay_log()?,
            steps_received: relay.steps_received(),
            is_caught_up: relay.is_caught_up(),
        })
    }

    fn engine(&self, stage: &ServiceName) -> Option<&dyn Engine> {
        self.stages.engines().get(stage)
    }

    fn watermark(&self, cx: &Context, query: &Service) -> Option<Watermark> {
        self.stages.engines().watermark(cx, query)
    }

    fn is_paused_by_move(&self, stage: &ServiceName, circuit: CircuitId) -> bool {
        self.stages.tenants().is_paused_by_move(circuit, stage)
    }

    fn has_several_inputs(&self, stage: &ServiceName, circuit: CircuitId) -> bool {
        self.receivers.inputs_in(circuit, stage).nth(1).is_some()
    }

    fn waits_for_input(&self, stage: &ServiceName, circuit: CircuitId) -> bool {
        let mut inputs = self.receivers.inputs_in(circuit, stage);
        inputs.any(|input| matches!(input.health(), Health::Connecting | Health::Disconnected) || input.behind() > 0)
    }

    fn only_input(&self, stage: &ServiceName) -> Option<FlowId> {
        let mut inputs = self.receivers.inputs_of(stage);
        let first = inputs.next()?;
        inputs.next().is_none().then_some(first.spec().id)
    }
}
