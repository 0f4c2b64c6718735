//! A query's plan as a tree of text: what runs at which provider, from the consumer down to the producers.

use std::collections::BTreeMap;

use hourglass_services::layer::StageKind;

use crate::circuit::{Branch, Managed};
use crate::plan::{Leg, PassKind, Source, Work};

/// A line, and those under it.
struct Twig(String, Vec<Twig>);

/// `None` if the circuit has no query.
pub(crate) fn draw(circuit: &Managed) -> Option<String> {
    circuit.record.plan.stages.iter().find(|stage| matches!(stage.work, Work::Query(_)))?;
    let mut by_stage: BTreeMap<Option<usize>, Vec<&Branch>> = BTreeMap::new();
    for branch in circuit.branches.values() {
        by_stage.entry(circuit.sink_of(branch)?.stage).or_default().push(branch);
    }
    by_stage.values_mut().for_each(|branches| branches.sort_by_key(|branch| (branch.leg, &branch.source)));
    let mut text = format!("consumer at {}\n", circuit.record.owner.manager);
    write(&Drawer { circuit, by_stage }.inputs(None), "", &mut text);
    Some(text)
}

fn write(twigs: &[Twig], indent: &str, text: &mut String) {
    for (at, Twig(line, below)) in twigs.iter().enumerate() {
        let (fork, stem) = if at + 1 == twigs.len() { ("└─ ", "   ") } else { ("├─ ", "│  ") };
        text.extend([indent, fork, line, "\n"]);
        write(below, &format!("{indent}{stem}"), text);
    }
}

struct Drawer<'a> {
    circuit: &'a Managed,
    by_stage: BTreeMap<Option<usize>, Vec<&'a Branch>>,
}

impl Drawer<'_> {
    fn inputs(&self, stage: Option<usize>) -> Vec<Twig> {
        let record = &self.circuit.record;
        let branches = self.by_stage.get(&stage).into_iter().flatten();
        let mut twigs =
            Vec::from_iter(branches.filter_map(|branch| self.branch(branch, record.plan.legs.get(branch.leg)?)));
        for (leg, need) in
            record.plan.legs.iter().filter(|leg| leg.sink.stage == stage).filter_map(|leg| Some((leg, leg.need()?)))
        {
            if self.circuit.searches[need].flows.is_empty() {
                twigs.push(self.passing(
                    leg,
                    "each producer's provider",
                    Twig(format!("no {} yet", record.needs[need]), Vec::new()),
                ));
            }
        }
        twigs
    }

    fn branch(&self, branch: &Branch, leg: &Leg) -> Option<Twig> {
        let (plan, at) = (&self.circuit.record.plan, &branch.source.provider);
        let Source::Stage(stage) = leg.source else {
            return Some(self.passing(leg, at.as_str(), Twig(format!("producer {}", branch.source), Vec::new())));
        };
        let line = match &plan.stages.get(stage)?.work {
            Work::Query(query) if query.plan.is_by_producer => {
                format!("query at {at}: {}, for its own producers", query.plan.work)
            }
            Work::Query(query) => format!("query at {at}: {}", query.plan.work),
            Work::Helper(root) if plan.is_tracked(*root) => format!("site at {at}"),
            Work::Helper(root) if plan.scan_for(*root)?.merge.is_some() => format!("merge at {at}"),
            Work::Helper(root) => format!("query at {at}: {}", plan.query_at(root.stage?)?.plan.work),
            Work::Operator { .. } => format!("operator {}", branch.source),
            Work::BuiltIn(StageKind::Store { topic, .. }) => format!("store at {at}: {topic}"),
            Work::BuiltIn(StageKind::Module(_)) => format!("wasm at {at}"),
            Work::BuiltIn(_) => format!("buffer at {at}"),
        };
        Some(self.passing(leg, at.as_str(), Twig(line, self.inputs(Some(stage)))))
    }

    /// A source, under what is done to its items before they leave its provider.
    fn passing(&self, leg: &Leg, at: &str, source: Twig) -> Twig {
        let plan = &self.circuit.record.plan;
        let filters = leg
            .passes
            .iter()
            .filter(|pass| matches!(pass.kind, PassKind::Filter(_)))
            .map(|_| format!("filter at {at}"));
        let scan = plan
            .scan_for(leg.sink)
            .filter(|_| plan.helped_by(leg).is_none())
            .map(|scan| format!("scan at {at}: {}", scan.work));
        filters.chain(scan).fold(source, |below, line| Twig(line, vec![below]))
    }
}
