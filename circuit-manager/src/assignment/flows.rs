//! The flows in an assignment. An attachment tells a sink which flow to open, and where to deliver its items.

use hourglass_model::{Delivery, Endpoint, FlowId, LeaseTerm, Priority, ProviderName};
use hourglass_query::Scan;
use hourglass_services::flow::{Begin, FlowSpec, Stop, Target};
use hourglass_services::layer::{Attachment, DAY};

use super::AssignmentBuilder;
use crate::layout::Branch;
use crate::migration::Move;
use crate::need::Need;
use crate::plan::Stage;

impl AssignmentBuilder<'_> {
    pub(super) fn attachment(&self, branch: &Branch) -> Attachment {
        let layout = self.layout;
        let plan = layout.plan();
        let leg = layout.leg_of(branch);
        let source = leg.source_stage().map(|stage| &plan.stages[stage]);
        let sink = leg.sink.stage.map(|stage| &plan.stages[stage]);
        let helped = plan.helped_by(leg);
        let is_merged = helped.is_some_and(|root| plan.merges_for(root));

        let target = match plan.target(layout.sink_of(branch)) {
            // A helper that is a copy of the root gives finished rows, which bypass the root's engine.
            Target::Engine { service, .. } if helped.is_some() && !is_merged => Target::Stage(service),
            target => target,
        };
        let merged_producers = if is_merged {
            Some(layout.producers_behind(branch))
        } else {
            // A query knows a stage below it by one name, wherever that stage moves.
            source.filter(|stage| stage.has_moved()).map(|stage| vec![stage.original.clone()])
        };
        let operator = leg.sink.stage.filter(|stage| plan.stages[*stage].is_operator());
        Attachment {
            spec: self.signed(self.flow_spec(branch)),
            target,
            merged_producers,
            fingerprint: sink.filter(|stage| !stage.is_movable()).and_then(|stage| stage.fingerprint),
            readers: operator.and_then(|stage| layout.readers().get(&stage)).cloned(),
        }
    }

    /// The flow that brings a moving stage's snapshot to its new host.
    pub(super) fn snapshot_attachment(&self, moving: &Move) -> Attachment {
        let layout = self.layout;
        let stage = &layout.plan().stages[moving.stage()];
        let service = layout.snapshot_service(moving.stage(), stage.copy);
        let source = Endpoint { provider: stage.host().clone(), service };
        let plain = self.plain_spec(moving.snapshot_flow(layout), source, &moving.other().provider);
        Attachment {
            spec: self.signed(FlowSpec { fencing_token: moving.number(), has_urgent_acks: true, ..plain }),
            target: Target::Snapshot(layout.snapshot_service(moving.stage(), moving.other_copy())),
            merged_producers: None,
            fingerprint: None,
            readers: None,
        }
    }

    fn flow_spec(&self, branch: &Branch) -> FlowSpec {
        let terms = self.terms;
        let plan = self.layout.plan();
        let leg = self.layout.leg_of(branch);
        let source = leg.source_stage().map(|stage| &plan.stages[stage]);
        let helped = plan.helped_by(leg);
        let query_input = helped.unwrap_or(leg.sink);
        let scan = plan.scan_for(query_input);
        let is_summary = scan.is_some_and(|scan| scan.spec.summarises) && terms.priority == Priority::Normal;
        // A query's results cannot be sampled, and each stands for too many items to be skipped.
        let is_query_result = source.is_some_and(|stage| stage.is_helper() || stage.is_query());
        let wants_one = |need: usize| terms.needs[need].wants_one();
        let spec = FlowSpec {
            filters: leg.filters().cloned().collect(),
            scan: scan.filter(|_| helped.is_none()).map(|scan| scan.spec.clone()),
            or_accepted_before: self.ending.was_ended(),
            priority: if is_summary { Priority::Alert } else { terms.priority },
            delivery: if is_query_result { Delivery::Lossless } else { terms.delivery },
            buffer: leg.buffer(),
            notify: terms.notify,
            is_sole: helped.is_none() && plan.legs_like(leg).all(|(_, leg)| leg.need().is_some_and(wants_one)),
            fencing_token: branch.fencing_token,
            has_urgent_acks: leg.source_stage().is_some_and(|stage| self.migration.leaving(stage).is_some()),
            reports_caught_up: plan.is_tracked(query_input),
            ends_in_store: leg.sink.stage.is_none() && source.is_some_and(Stage::is_store),
            had_stale_plan: self.recovery.had_stale_plan(),
            source_born: branch.source_born,
            ..self.plain_spec(branch.flow, branch.source.clone(), self.layout.host_of(branch))
        };
        match source {
            None => self.with_producer_range(spec, branch, scan),
            // All of a stage's output is wanted, until the stage is drained.
            Some(stage) => FlowSpec {
                begin: if stage.is_operator() { Begin::Creation } else { Begin::Oldest },
                stop: if branch.drained { Stop::AtHead } else { Stop::Never },
                ..spec
            },
        }
    }

    /// The circuit's range and selections apply where items enter it. A scan widens the range by its margins.
    fn with_producer_range(&self, spec: FlowSpec, branch: &Branch, scan: Option<&Scan>) -> FlowSpec {
        let alike = self.layout.plan().legs_like(self.layout.leg_of(branch));
        let needs = alike.filter_map(|(_, leg)| Some(&self.terms.needs[leg.need()?]));
        let needs: Vec<&Need> = needs.filter(|need| need.could_be(&branch.source)).collect();
        let (early, late) = scan.map(|scan| scan.margins).unwrap_or_default();
        let (before, stop) = self.ending.producer_limits();
        FlowSpec {
            selections: needs.iter().map(|need| need.selection.clone()).collect(),
            intervals: needs.iter().filter_map(|need| Some((need.selection.clone(), need.interval?))).collect(),
            begin: match self.terms.begin {
                Begin::Creation if !early.is_zero() => Begin::Earlier(early),
                Begin::Earlier(ago) => Begin::Earlier(ago.saturating_add(early)),
                Begin::EventTime(from) => Begin::EventTime(from.saturating_sub(early)),
                begin => begin,
            },
            before: before.map(|until| until.saturating_add(late)),
            stop,
            ..spec
        }
    }

    /// A flow of everything that `source` has, without loss.
    fn plain_spec(&self, id: FlowId, source: Endpoint, sink: &ProviderName) -> FlowSpec {
        FlowSpec {
            id,
            owner: self.terms.owner.clone(),
            source,
            sink: sink.clone(),
            selections: Vec::new(),
            intervals: Vec::new(),
            filters: Vec::new(),
            scan: None,
            begin: Begin::Oldest,
            before: None,
            or_accepted_before: false,
            stop: Stop::Never,
            priority: Priority::Normal,
            delivery: Delivery::Lossless,
            buffer: None,
            notify: false,
            is_sole: false,
            fencing_token: 0,
            has_urgent_acks: false,
            reports_caught_up: false,
            flushes: false,
            ends_in_store: false,
            is_unread: false,
            has_short_lease: matches!(self.lease, LeaseTerm::For(term) if term < DAY),
            had_stale_plan: false,
            source_born: None,
            signature: None,
        }
    }

    /// A sink that is not the manager needs the manager's signature to open a flow in the manager's name.
    fn signed(&self, spec: FlowSpec) -> FlowSpec {
        FlowSpec {
            signature: spec.ends_away_from_manager().then(|| self.network.sign(&spec.signed_statement())),
            ..spec
        }
    }
}
