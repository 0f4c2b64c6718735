use hourglass_model::entry::Gap;
use hourglass_model::operator::{Engine, Watermark};

use super::*;
use crate::catalog::Service;
use crate::context::Event;
use crate::flow::{Cursor, Mark};
use crate::outputs::ServiceWriter;
use crate::testing::{Rig, circuit, flow_spec, items, opening, provider, service};

struct NoStages;

impl Upstream for NoStages {
    fn relay(&self, _: FlowId) -> Option<RelayState> {
        None
    }
    fn engine(&self, _: &ServiceName) -> Option<&dyn Engine> {
        None
    }
    fn watermark(&self, _: &Context, _: &Service) -> Option<Watermark> {
        None
    }
    fn is_paused_by_move(&self, _: &ServiceName, _: CircuitId) -> bool {
        false
    }
    fn has_several_inputs(&self, _: &ServiceName, _: CircuitId) -> bool {
        false
    }
    fn waits_for_input(&self, _: &ServiceName, _: CircuitId) -> bool {
        false
    }
    fn only_input(&self, _: &ServiceName) -> Option<FlowId> {
        None
    }
}

/// The provider `van`, with one producer, linked to `hq`.
struct Source {
    rig: Rig,
    catalog: Catalog,
    senders: Senders,
}

impl Source {
    fn new() -> Source {
        let mut rig = Rig::new("van");
        rig.catalog_with_producer();
        rig.sync();
        Source::load(rig.restart())
    }

    fn load(mut rig: Rig) -> Source {
        let catalog = Catalog::load(&mut rig.cx).unwrap();
        let mut senders = Senders::load(&rig.cx, &catalog).unwrap();
        rig.cx.links.add(&provider("hq"), rig.cx.now.time);
        senders.add_peer(&provider("hq"));
        Source { rig, catalog, senders }
    }

    fn accept(&mut self, payloads: &[&str]) {
        let mut out = ServiceWriter { cx: &mut self.rig.cx, catalog: &mut self.catalog, senders: &mut self.senders };
        out.append_items(&service("s"), items(payloads), None);
    }

    fn open(&mut self, cursor: &Cursor, credit: u64) -> FlowId {
        let spec = flow_spec(circuit(1), "van", "hq");
        let open = Open { cursor: cursor.clone(), ..opening(&self.rig.cx, spec.clone(), credit) };
        let producer = self.catalog.existing_mut(&service("s"));
        self.senders.open(&mut self.rig.cx, producer, SourceState::default(), &provider("hq"), open);
        spec.id
    }

    /// Returns the steps that are sent until there is nothing more to send.
    fn serve(&mut self) -> Vec<Step> {
        self.senders.start_synced(&mut self.rig.cx);
        self.senders.wake_readers_of(&service("s"));
        while let Some(priority) = self.senders.next_priority(&provider("hq")) {
            let mut serving = Serving {
                cx: &mut self.rig.cx,
                catalog: &self.catalog,
                senders: &mut self.senders,
                upstream: &NoStages,
            };
            assert!(serving.take_turn(&provider("hq"), priority, 1 << 16, &|_| true).is_none());
        }
        self.senders.check_invariants(&self.rig.cx, &self.catalog);
        let step_of = |event| match event {
            Event::Send { message: FlowMessage(Body::Step(step, _)), .. } => Some(step),
            _ => None,
        };
        std::iter::from_fn(|| self.rig.cx.next_event()).filter_map(step_of).collect()
    }
}

fn ends(steps: &[Step]) -> Vec<u64> {
    steps.iter().map(|step| step.to.position).collect()
}

#[test]
fn nothing_is_sent_before_its_cursor_and_its_items_are_synced() {
    let mut source = Source::new();
    source.open(&Cursor::default(), u64::MAX);
    assert_eq!(source.serve(), []);
    source.rig.sync();
    source.accept(&["a", "b"]);
    assert_eq!(Vec::from_iter(source.serve().into_iter().map(|step| step.change)), [Change::Began]);
    source.rig.sync();
    assert_eq!(ends(&source.serve()), [2]);
}

#[test]
fn items_wait_for_credit_and_stay_owed_until_the_sink_has_them() {
    let mut source = Source::new();
    source.accept(&["a", "b"]);
    let flow = source.open(&Cursor::default(), 0);
    source.rig.sync();
    let mut cursor = Cursor::default();
    source.serve().iter().for_each(|step| cursor.advance(step));
    assert_eq!(cursor.mark().unwrap().position, 0);

    let credit = Ack { handle: 7, credit: u64::MAX, held: None, delivered: None };
    assert_eq!(source.senders.take_credit(&provider("hq"), Ack { handle: 8, ..credit }), None);
    assert_eq!(source.senders.take_credit(&provider("hq"), credit), Some(flow));
    source.serve().iter().for_each(|step| cursor.advance(step));
    let mut acknowledge = |ack| {
        source.senders.on_ack(&mut source.rig.cx, &source.catalog, flow, ack);
        (source.senders.cursors()[flow].held(), source.senders.cursors()[flow].delivered())
    };
    assert_eq!(acknowledge(Ack { held: cursor.point(), ..credit }), (2, 0));
    assert_eq!(acknowledge(Ack { held: cursor.point(), delivered: cursor.point(), ..credit }), (2, 2));
}

#[test]
fn a_receiver_gets_each_item_once_whichever_steps_and_restarts_are_lost() {
    for seed in 0..20 {
        let mut random = fastrand::Rng::with_seed(seed);
        let (mut source, mut cursor, mut received) = (Source::new(), Cursor::default(), Vec::new());
        for round in 0..12 {
            source.accept(&[&round.to_string()]);
            source.open(&cursor, u64::MAX);
            source.rig.sync();
            let steps = source.serve();
            let arrived = if round == 11 { steps.len() } else { random.usize(..=steps.len()) };
            for step in &steps[..arrived] {
                assert!(!matches!(step.change, Change::Gap(_)), "seed {seed}");
                cursor.advance(step);
                let runs = step.entries().iter().filter_map(|entry| entry.run());
                received.extend(runs.flat_map(|run| run.items()).map(|item| item.seq));
            }
            if random.bool() {
                source = Source::load(source.rig.restart());
            }
        }
        assert_eq!(received, Vec::from_iter(1..=12), "seed {seed}");
    }
}

#[test]
fn freed_items_and_a_cursor_from_another_history_each_give_a_gap() {
    let mut source = Source::new();
    source.accept(&["a", "b", "c"]);
    source.rig.sync();
    source.rig.cx.storage.trim(source.catalog[&service("s")].log(), 2);
    source.open(&Cursor::default(), u64::MAX);
    source.rig.sync();
    let steps = source.serve();
    assert_eq!((ends(&steps), &steps[1].change), (vec![0, 2, 3], &Change::Gap(Gap::new(Some(2), GapReason::Expired))));

    let mut foreign = Cursor::default();
    let to = Mark { epoch: hourglass_model::Epoch(steps[2].to.epoch.0 ^ 1), position: 3 };
    foreign.advance(&Step { to, behind: 0, change: Change::Began });
    source.open(&foreign, u64::MAX);
    source.rig.sync();
    assert_eq!(source.serve()[0].change, Change::gap(GapReason::Diverged));
}
