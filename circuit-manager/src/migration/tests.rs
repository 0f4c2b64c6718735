use std::collections::BTreeSet;

use hourglass_services::layer::StageReport;

use super::*;
use crate::Report;
use crate::testing::{FakeNetwork, PINNED_FILTER, VITALS, answer, manager, name, planned, producer, seconds};
use crate::view::Realized;

/// A filter that began to move from `core-1` to `core-2` at time zero, in version 1.
struct Moving {
    layout: Layout,
    hosts: Hosts,
    migration: Migration,
}

impl Moving {
    fn new() -> Moving {
        let (_, layout) = planned(PINNED_FILTER);
        let mut hosts = Hosts::new(manager());
        hosts.assign_whole(&name("core-2"));
        hosts.take_due(seconds(0), &BTreeSet::new());
        let mut migration = Migration::default();
        let planned = PlannedMove { stage: 0, to: name("core-2"), reason: String::new() };
        migration.begin(planned, true, layout.plan(), 1, seconds(0));
        Moving { layout, hosts, migration }
    }

    fn new_host_reports(&mut self, state: StageState) {
        let service = self.migration.current().unwrap().other().service.clone();
        let mut report = Report { stages: vec![StageReport { service, state }], ..answer(1) };
        self.hosts.on_report(&name("core-2"), &mut report, seconds(0));
    }

    fn poll(&mut self, now: i64) -> MoveStep {
        self.migration.poll(&self.layout, &self.hosts, seconds(now)).unwrap()
    }
}

#[test]
fn a_move_commits_on_its_own_arrival_and_can_then_only_finish() {
    let mut moving = Moving::new();
    moving.new_host_reports(StageState::Arrived(7));
    assert_eq!(moving.poll(1), MoveStep::WakeBy(seconds(15)));
    moving.new_host_reports(StageState::Arrived(1));
    let MoveStep::Commit(relocation, _) = moving.poll(2) else { panic!() };
    moving.layout.relocate(relocation, 2, &FakeNetwork);
    moving.migration.check_invariants(moving.layout.plan(), 2);
    assert_eq!(moving.layout.plan().stages[0].pin(), Some(&name("core-2")));
    assert_eq!(moving.migration.current().unwrap().other().provider, name("core-1"));

    moving.hosts.assign_whole(&name("core-2"));
    moving.migration.drop_uncommitted();
    assert_eq!(moving.migration.aborted_by(&name("core-2"), &HostError::Unreachable, &moving.layout), None);
    assert_eq!(moving.poll(17), MoveStep::Overdue(0));
    moving.hosts.take_due(seconds(17), &BTreeSet::new());
    moving.hosts.on_report(&name("core-2"), &mut answer(2), seconds(18));
    assert_eq!(moving.poll(18), MoveStep::End(Ok(())));
}

#[test]
fn only_a_change_in_progress_postpones_the_stall_limit() {
    let mut moving = Moving::new();
    moving.new_host_reports(StageState::Moving(5));
    assert_eq!(moving.poll(10), MoveStep::WakeBy(seconds(25)));
    assert_eq!(moving.poll(20), MoveStep::WakeBy(seconds(25)));
    assert!(matches!(moving.poll(25), MoveStep::End(Err(MoveError::Unavailable(_)))));
}

#[test]
fn an_unreachable_host_is_worth_a_retry_and_a_refusal_is_not() {
    let Moving { migration, layout, .. } = Moving::new();
    let refusal = HostError::Refused("it is drained".to_owned());
    let outcome = |host, error| migration.aborted_by(&name(host), error, &layout);
    assert!(matches!(outcome("core-2", &HostError::Unreachable), Some(MoveError::Unavailable(_))));
    assert!(matches!(outcome("core-1", &refusal), Some(MoveError::Refused(_))));
    assert_eq!(outcome("edge-1", &refusal), None);
}

#[test]
fn a_request_is_matched_to_a_stage_or_an_inline_filter_or_refused() {
    let filter = format!(r#"<filter id="inline" where="n > 0">{VITALS}</filter>"#);
    let (terms, mut layout) = planned(&format!(r#"<store id="kept" topic="kept">{filter}</store>{PINNED_FILTER}"#));
    let leg = layout.plan().leg_for(0);
    layout.add_producer(leg, &producer("edge-1"), None, 0);
    let operators = Realized::new(&terms, &layout, &FakeNetwork).operators;
    let check = |id, to| MoveRequest::new(&operators, id, &name(to))?.check(&layout, false);

    assert_eq!(check("op", "core-2"), Ok(Verdict::Stage(1)));
    assert_eq!(check("inline", "core-2"), Ok(Verdict::Lift { leg, index: 0 }));
    assert_eq!(check("inline", "edge-1"), Ok(Verdict::AlreadyThere));
    assert!(matches!(check("kept", "core-2"), Err(MoveError::Refused(_))));
    assert!(matches!(check("nothing", "core-2"), Err(MoveError::NoOperator(_))));
}
