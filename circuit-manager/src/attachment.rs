//! A branch as its sink is told of it: the flow to open, and what to give that to.

use hourglass_model::{Delivery, LeaseTerm, Priority, Timestamp, Until};
use hourglass_services::flow::{Begin, FlowSpec, Stop, Target};
use hourglass_services::layer::{Attachment, DAY};

use crate::Network;
use crate::circuit::{Branch, Managed};
use crate::need::Need;
use crate::plan::{Source, Work};

impl Managed {
    /// The range is applied where items enter the circuit. A stage's output is wanted whole, until the stage runs dry.
    pub(crate) fn attachment(&self, branch: &Branch, network: &dyn Network) -> Option<Attachment> {
        let record = &self.record;
        let leg = record.plan.legs.get(branch.leg)?;
        let helped = record.plan.helped_by(leg);
        let scan = record.plan.scan_for(helped.unwrap_or(leg.sink));
        let stage = if let Source::Stage(stage) = leg.source { record.plan.stages.get(stage) } else { None };
        let (needs, begin, (before, stop)): (Vec<&Need>, _, _) = match &leg.source {
            Source::Producers { .. } => {
                let needs = record.plan.legs_like(leg).filter_map(|(_, leg)| record.needs.get(leg.need()?));
                let ((early, late), (before, stop)) = (scan.map(|scan| scan.margins).unwrap_or_default(), self.end());
                let begin = match record.begin {
                    Begin::Creation if !early.is_zero() => Begin::Earlier(early),
                    Begin::EventTime(from) => Begin::EventTime(from.saturating_sub(early)),
                    begin => begin,
                };
                let needs = needs.filter(|need| need.could_be(&branch.source)).collect();
                (needs, begin, (before.map(|until| until.saturating_add(late)), stop))
            }
            Source::Stage(stage) => {
                let is_own = !matches!(record.plan.stages.get(*stage)?.work, Work::Operator { .. });
                let stop = if branch.drained { Stop::AtHead } else { Stop::Never };
                (Vec::new(), if is_own { Begin::Oldest } else { Begin::Creation }, (None, stop))
            }
        };
        let is_summary = scan.is_some_and(|scan| scan.digest.summarises) && record.priority == Priority::Normal;
        // What a query has worked out cannot be sampled, and stands for too much to be skipped.
        let is_worked_out =
            helped.is_some() || matches!(leg.source, Source::Stage(at) if record.plan.query_at(at).is_some());
        let mut spec = FlowSpec {
            id: branch.flow,
            owner: record.owner.clone(),
            source: branch.source.clone(),
            sink: self.host_of(branch).clone(),
            selections: needs.iter().map(|need| need.selection.clone()).collect(),
            intervals: needs.iter().filter_map(|need| Some((need.selection.clone(), need.interval?))).collect(),
            filters: leg.filters(),
            digest: scan.filter(|_| helped.is_none()).map(|scan| scan.digest.clone()),
            begin,
            before,
            or_accepted_before: record.was_ended,
            stop,
            priority: if is_summary { Priority::Alert } else { record.priority },
            delivery: if is_worked_out { Delivery::Lossless } else { record.delivery },
            buffer: leg.buffer(),
            notify: record.notify,
            is_sole: helped.is_none()
                && record
                    .plan
                    .legs_like(leg)
                    .all(|(_, leg)| leg.need().and_then(|need| record.needs.get(need)).is_some_and(Need::wants_one)),
            generation: branch.generation,
            hurries: matches!((&leg.source, &record.moving), (Source::Stage(at), Some(it)) if it.is_leaving(*at)),
            says_level: record.plan.is_tracked(helped.unwrap_or(leg.sink)),
            flushes: false,
            ends_in_store: leg.sink.stage.is_none() && stage.is_some_and(|stage| stage.kind() == "store"),
            is_unread: false,
            has_short_lease: self.has_short_lease(),
            had_stale_plan: record.had_stale_plan,
            source_born: branch.source_born,
            warrant: None,
        };
        spec.warrant = spec.ends_away_from_manager().then(|| network.sign(&spec.claim()));
        let is_merged = helped.is_some() && scan.is_some_and(|scan| scan.merge.is_some());
        let target = match record.plan.target(self.sink_of(branch)?) {
            // A copy of the root gives finished rows.
            Target::Engine { service, .. } if helped.is_some() && !is_merged => Target::Stage(service),
            target => target,
        };
        // A query knows a stage below it by one name, wherever that goes.
        let first_name = stage.filter(|stage| stage.born > 0).map(|stage| vec![stage.first.clone()]);
        let speaks_for = is_merged.then(|| self.spoken_for_by(branch)).or(first_name);
        let sink = leg.sink.stage.and_then(|stage| record.plan.stages.get(stage));
        let kin = sink.filter(|it| !it.is_movable()).and_then(|it| it.kin);
        let operator = leg.sink.stage.filter(|_| sink.is_some_and(|it| matches!(it.work, Work::Operator { .. })));
        let readers = operator.and_then(|stage| record.readers.get(&stage)).cloned();
        Some(Attachment { spec, target, speaks_for, kin, readers })
    }

    pub(crate) fn has_short_lease(&self) -> bool {
        matches!(self.lease.term(), LeaseTerm::For(term) if term < DAY)
    }

    fn end(&self) -> (Option<Timestamp>, Stop) {
        match self.record.until {
            None => (None, Stop::Never),
            Some(Until::Now) => (None, Stop::AtCreation),
            Some(Until::At(time)) => (Some(time), if self.record.sealed { Stop::AtHead } else { Stop::Never }),
        }
    }
}
