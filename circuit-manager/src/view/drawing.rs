//! Draws a query's plan as a tree of text: what runs at which provider, from the consumer down to the producers.

use std::collections::BTreeMap;

use hourglass_services::layer::StageKind;

use crate::layout::{Branch, Layout};
use crate::need::Need;
use crate::plan::{Leg, Work};

/// One line of the drawing, and the lines under it.
struct Tree {
    line: String,
    below: Vec<Tree>,
}

/// `None` if the circuit has no query.
pub(crate) fn draw(layout: &Layout, needs: &[Need]) -> Option<String> {
    if !layout.plan().has_query() {
        return None;
    }
    let mut by_sink: BTreeMap<Option<usize>, Vec<&Branch>> = BTreeMap::new();
    for branch in layout.branches().iter() {
        by_sink.entry(layout.sink_of(branch).stage).or_default().push(branch);
    }
    for branches in by_sink.values_mut() {
        branches.sort_by_key(|branch| (branch.leg, &branch.source));
    }
    let mut text = format!("consumer at {}\n", layout.manager());
    write(&Drawer { layout, needs, by_sink }.inputs(None), "", &mut text);
    Some(text)
}

fn write(trees: &[Tree], indent: &str, text: &mut String) {
    for (at, Tree { line, below }) in trees.iter().enumerate() {
        let (fork, stem) = if at + 1 == trees.len() { ("└─ ", "   ") } else { ("├─ ", "│  ") };
        text.extend([indent, fork, line, "\n"]);
        write(below, &format!("{indent}{stem}"), text);
    }
}

struct Drawer<'a> {
    layout: &'a Layout,
    needs: &'a [Need],
    by_sink: BTreeMap<Option<usize>, Vec<&'a Branch>>,
}

impl Drawer<'_> {
    /// The inputs of a stage, or of the consumer if `stage` is `None`.
    fn inputs(&self, stage: Option<usize>) -> Vec<Tree> {
        let mut trees =
            Vec::from_iter(self.by_sink.get(&stage).into_iter().flatten().map(|branch| self.branch(branch)));
        for leg in self.layout.plan().legs.iter().filter(|leg| leg.sink.stage == stage) {
            if let Some(need) = leg.need().filter(|need| !self.layout.branches().fills(*need)) {
                let missing = Tree { line: format!("no {} yet", self.needs[need]), below: Vec::new() };
                trees.push(self.under_inline_work(leg, "each producer's provider", missing));
            }
        }
        trees
    }

    fn branch(&self, branch: &Branch) -> Tree {
        let leg = self.layout.leg_of(branch);
        let source = match leg.source_stage() {
            None => Tree { line: format!("producer {}", branch.source), below: Vec::new() },
            Some(stage) => Tree { line: self.describe_stage(stage, branch), below: self.inputs(Some(stage)) },
        };
        self.under_inline_work(leg, branch.source.provider.as_str(), source)
    }

    fn describe_stage(&self, stage: usize, output: &Branch) -> String {
        let plan = self.layout.plan();
        let at = &output.source.provider;
        match &plan.stages[stage].work {
            Work::Query(query) if query.plan.is_by_producer => {
                format!("query at {at}: {}, for its own producers", query.plan.work)
            }
            Work::Query(query) => format!("query at {at}: {}", query.plan.work),
            Work::Helper(root) if plan.is_tracked(*root) => format!("site at {at}"),
            Work::Helper(root) if plan.merges_for(*root) => format!("merge at {at}"),
            Work::Helper(root) => {
                let query = root.stage.and_then(|root| plan.query_at(root)).expect("a helper works for a query");
                format!("query at {at}: {}", query.plan.work)
            }
            Work::Operator { .. } => format!("operator {}", output.source),
            Work::BuiltIn(StageKind::Store { topic, .. }) => format!("store at {at}: {topic}"),
            Work::BuiltIn(StageKind::Module(_)) => format!("wasm at {at}"),
            Work::BuiltIn(_) => format!("buffer at {at}"),
        }
    }

    /// Puts a source under the filters and the scan that its items pass before they leave its provider.
    fn under_inline_work(&self, leg: &Leg, at: &str, source: Tree) -> Tree {
        let plan = self.layout.plan();
        let filters = leg.filters().map(|_| format!("filter at {at}"));
        let scan = plan.scan_for(leg.sink).filter(|_| plan.helped_by(leg).is_none());
        let lines = filters.chain(scan.map(|scan| format!("scan at {at}: {}", scan.work)));
        lines.fold(source, |below, line| Tree { line, below: vec![below] })
    }
}
