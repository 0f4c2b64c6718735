//! An application that runs an operator: the town's dispatch service, or one that passes readings on.

use hourglass_client::{Item, Outputs, Service, ServiceError};
use hourglass_expr::{Expr, ItemView};
use hourglass_model::{PayloadKind, Timestamp};

use super::Run;
use crate::backend::Backend;
use crate::scenario::OperatorKind;
use crate::town::Dispatch;

impl Run<'_> {
    pub(super) async fn operate(&self, index: usize, backend: &impl Backend) {
        let operator = &self.scenario.operators[index];
        let reason = match &operator.kind {
            OperatorKind::Forward(condition) => backend.operate(&operator.offer, Forward(condition.clone())).await,
            OperatorKind::Dispatch => backend.operate(&operator.offer, Dispatch).await,
        };
        self.problem(format!("the operator {} failed: {reason}", self.scenario.endpoint(&operator.offer)));
    }
}

#[derive(Clone)]
struct Forward(Option<Expr>);

impl Service for Forward {
    type State = ();

    fn consume(&self, (): &mut (), item: &Item, outputs: &mut Outputs) -> Result<(), ServiceError> {
        let passes = |condition: &Expr| {
            let payload = item.data.to_string();
            let time = item.time.parse().unwrap_or(Timestamp::from_micros(0));
            let kind = PayloadKind::Json;
            let producer = &item.producer;
            let predicates = &Default::default();
            condition.matches_item(&ItemView { kind, payload: payload.as_bytes(), time, producer, predicates })
        };
        if self.0.as_ref().is_none_or(passes) {
            outputs.produce(item.data.clone()).at(&item.time).to(&item.circuits);
        }
        Ok(())
    }
}
