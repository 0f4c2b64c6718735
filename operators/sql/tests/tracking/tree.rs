//! A query's scans, sites and coordinator, joined by links that count their bytes.

use std::collections::BTreeMap;
use std::time::Duration;

use hourglass_hcdl::Query;
use hourglass_model::entry::{RowMarks, Run};
use hourglass_model::items::ItemsBuilder;
use hourglass_model::operator::{Emission, Engine, Input, MemoryArchive, Provenance, SitePosition, StepContext};
use hourglass_model::time::Time;
use hourglass_model::{Endpoint, Epoch, PayloadKind, Predicates, Timestamp};
use hourglass_query::{DEFAULT_MEMORY, OPERATORS, Plan};
use hourglass_sql::compile;
use serde_json::Value;

pub fn plan(sql: &str) -> Result<Plan, String> {
    let compiled = compile(&Query { sql: sql.to_owned(), ..Query::default() }, None, DEFAULT_MEMORY);
    compiled.map_err(|diagnostics| diagnostics.to_string())?.plan.ok_or_else(|| "no SELECT".to_owned())
}

struct Node {
    engine: Box<dyn Engine>,
    program: Vec<u8>,
    parent: usize,
    /// By how much its clocks are ahead.
    lead: Duration,
}

/// Node 0 is the coordinator. A flow has the number of the node that it comes from, and a scan's is 0.
pub struct Tree {
    plan: Plan,
    nodes: Vec<Node>,
    /// By input and site.
    leaves: BTreeMap<(usize, usize), usize>,
    now: Time,
    pub rows: Vec<(Value, RowMarks)>,
    pub notices: Vec<String>,
    pub bytes: usize,
    pub messages: usize,
    pub memory: u64,
}

fn producer(site: usize) -> Endpoint {
    format!("site-{site}/s").parse().unwrap()
}

impl Tree {
    /// Each of the `levels` above the first has a site for every four below it.
    pub fn new(sql: &str, sites: usize, levels: u8) -> Tree {
        Tree::of(plan(sql).unwrap(), sites, levels)
    }

    pub fn of(plan: Plan, sites: usize, levels: u8) -> Tree {
        let (nodes, leaves, rows, notices) = Default::default();
        let mut tree =
            Tree { plan, nodes, leaves, now: Time::ZERO, rows, notices, bytes: 0, messages: 0, memory: DEFAULT_MEMORY };
        tree.add(&tree.plan.root_for_consumer.clone(), 0);
        for input in 0..tree.plan.scans.len() {
            let program = tree.plan.scans[input].merge.clone().unwrap();
            let mut above = vec![0];
            for depth in 1..=levels {
                let width = 4usize.pow((levels - depth).into());
                let level = (0..sites.div_ceil(width)).map(|at| {
                    let parent = above[if depth == 1 { 0 } else { at / 4 }];
                    let node = tree.add(&program, parent);
                    let below = at * width..sites.min((at + 1) * width);
                    tree.connect(parent, node, if depth == 1 { input } else { 0 }, below);
                    tree.tell(node, Input::SitePosition(SitePosition { depth, levels, sites: sites as u32 }));
                    node
                });
                above = level.collect();
            }
            for (site, node) in above.into_iter().enumerate() {
                tree.connect(node, 0, 0, site..site + 1);
                tree.leaves.insert((input, site), node);
            }
        }
        tree.settle();
        tree
    }

    fn add(&mut self, program: &[u8], parent: usize) -> usize {
        let lead = Duration::from_secs(86_400 * (self.nodes.len() as u64 % 7));
        self.nodes.push(Node { engine: (OPERATORS.engine)(program, None), program: program.to_vec(), parent, lead });
        self.nodes.len() - 1
    }

    fn connect(&mut self, node: usize, from: usize, input: usize, sites: std::ops::Range<usize>) {
        let flow = from as u64;
        let producers = sites.map(producer).collect();
        self.tell(node, Input::Expect { flow, input: input as u32, producers, is_merged: from != 0 });
        self.tell(node, Input::CaughtUp { flow });
    }

    fn moment(&self, node: usize) -> StepContext {
        let time = self.now + self.nodes[node].lead;
        StepContext::new(time, Timestamp::from_micros(time.as_micros()), self.memory)
    }

    fn tell(&mut self, node: usize, input: Input) {
        let moment = self.moment(node);
        let mut out = Vec::new();
        self.nodes[node].engine.step(moment, &input, &mut MemoryArchive::default(), &mut out);
        for emission in out {
            match emission {
                Emission::Row(row) => {
                    self.rows.push((serde_json::from_slice(&row.json).unwrap(), (*row.marks).clone()))
                }
                Emission::Notice(notice) => self.notices.push(format!("{:?}", notice.event)),
                Emission::PartialResult(bytes) => {
                    self.bytes += bytes.len();
                    self.messages += 1;
                    self.tell(self.nodes[node].parent, Input::PartialResult { flow: node as u64, bytes: bytes.into() });
                }
            }
        }
    }

    /// Until nothing more is due.
    fn settle(&mut self) {
        let is_due = |tree: &Tree, node: usize| tree.nodes[node].engine.deadline(tree.moment(node)) != Time::NEVER;
        while let Some(node) = (0..self.nodes.len()).rfind(|node| is_due(self, *node)) {
            self.now = self.now + Duration::from_secs(1);
            self.tell(node, Input::Tick);
        }
    }

    /// Each reading is timed by its `at`, in seconds.
    pub fn give(&mut self, site: usize, topic: &str, readings: &[Value]) {
        self.give_json(site, topic, readings.iter().map(|it| (it["at"].as_i64().unwrap_or(0), it.to_string())));
    }

    /// A reading for each value of `k`, with the weight `w`.
    pub fn give_values(&mut self, site: usize, topic: &str, values: &[i64], weight: i32) {
        self.give_json(site, topic, values.iter().map(|k| (0, format!(r#"{{"k":{k},"w":{weight}}}"#))));
    }

    fn give_json(&mut self, site: usize, topic: &str, readings: impl Iterator<Item = (i64, String)>) {
        let mut items = ItemsBuilder::default();
        for (second, json) in readings {
            items.push(PayloadKind::Json, Some(Timestamp::from_micros(second * 1_000_000)), json.as_bytes());
        }
        let runs = Vec::from_iter(items.finish().into_iter().map(|it| Run::new(Epoch(0), 1, Timestamp::default(), it)));
        let source = &producer(site);
        let predicates = &Predicates::default();
        let topic = topic.parse().unwrap();
        let provenance = Provenance::new(source, predicates, Timestamp::MAX);
        for input in 0..self.plan.scans.len() {
            let scan = &self.plan.scans[input];
            if scan.selector.takes(&source.provider, &source.service, &topic, predicates) {
                let mut scanner = (OPERATORS.new_scanner)(&scan.spec.program);
                for run in runs.iter() {
                    scanner.take(run, &provenance);
                }
                let bytes = scanner.partial_result(None, Duration::MAX).into();
                self.tell(self.leaves[&(input, site)], Input::PartialResult { flow: 0, bytes });
            }
        }
        self.settle();
    }

    pub fn end(&mut self) {
        for node in self.leaves.clone().into_values() {
            self.tell(node, Input::Ended { flow: 0 });
        }
        self.settle();
    }

    /// The site of the first input starts again with nothing.
    pub fn wipe(&mut self, site: usize, site_position: SitePosition) {
        let node = self.leaves[&(0, site)];
        self.nodes[node].engine = (OPERATORS.engine)(&self.nodes[node].program, None);
        self.tell(node, Input::SitePosition(site_position));
        self.connect(node, 0, 0, site..site + 1);
        self.settle();
    }

    /// Every operator goes on from its snapshot.
    pub fn reload(&mut self) {
        for it in &mut self.nodes {
            it.engine = (OPERATORS.engine)(&it.program, Some(&it.engine.snapshot()));
        }
    }

    /// As if from the first site.
    pub fn forge(&mut self, bytes: Vec<u8>) {
        self.tell(0, Input::PartialResult { flow: 1, bytes: bytes.into() });
        self.settle();
    }

    /// What the first site would say to a receiver that has nothing.
    pub fn whole_message(&mut self) -> Vec<u8> {
        let moment = StepContext::new(self.now + Duration::from_secs(1 << 30), self.moment(1).wall, self.memory);
        let mut out = Vec::new();
        for input in [Input::Resend, Input::Tick].iter() {
            self.nodes[1].engine.step(moment, input, &mut MemoryArchive::default(), &mut out);
        }
        let Some(Emission::PartialResult(bytes)) = out.pop() else { panic!("it said nothing") };
        bytes
    }

    pub fn warnings(&self) -> Vec<String> {
        self.nodes[0].engine.warnings()
    }

    pub fn last(&self) -> &Value {
        &self.rows.last().unwrap().0
    }
}
