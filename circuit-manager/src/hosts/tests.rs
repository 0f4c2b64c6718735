use super::*;
use crate::HostError;
use crate::testing::{answer, flow, manager, name, seconds};

fn take(hosts: &mut Hosts, now: i64) -> (Vec<Due>, Time) {
    let taken = hosts.take_due(seconds(now), &BTreeSet::new());
    hosts.check_invariants();
    taken
}

fn whole(serial: u64) -> Due {
    Due { host: name("core-1"), serial, flows: None }
}

#[test]
fn an_assignment_is_resent_with_its_serial_until_it_is_answered() {
    let mut hosts = Hosts::new(manager());
    hosts.assign_whole(&name("core-1"));
    assert_eq!(take(&mut hosts, 0), (vec![whole(1)], seconds(1)));
    assert_eq!(take(&mut hosts, 1), (vec![whole(1)], seconds(3)));
    assert_eq!(take(&mut hosts, 2), (vec![], seconds(3)));

    assert!(hosts.on_report(&name("core-1"), &mut answer(1), seconds(2)));
    assert!(hosts.have_all_answered());
    assert_eq!(take(&mut hosts, 3), (vec![], seconds(2) + SILENCE));
    assert_eq!(take(&mut hosts, 77).0, [whole(2)]);
}

#[test]
fn the_manager_never_resends_to_itself() {
    let mut hosts = Hosts::new(manager());
    hosts.assign_whole(&manager());
    assert_eq!(take(&mut hosts, 0).0.len(), 1);
    assert!(!hosts.on_reconnected(None));
    assert_eq!(take(&mut hosts, 100), (vec![], Time::NEVER));
}

#[test]
fn a_refused_assignment_stays_unanswered_and_is_shown_as_a_warning() {
    let mut hosts = Hosts::new(manager());
    hosts.assign_whole(&name("core-1"));
    take(&mut hosts, 0);
    let mut refusal = Report { error: Some(HostError::Refused("it is drained".to_owned())), ..answer(1) };
    assert!(!hosts.on_report(&name("core-1"), &mut refusal, seconds(0)));
    assert!(hosts.is_awaited(&name("core-1")));
    assert_eq!(Vec::from_iter(hosts.warnings()), ["`core-1` cannot take its part of the circuit: it is drained"]);
}

#[test]
fn a_report_that_a_rejoining_producer_is_gone_counts_only_once_its_assignment_is_answered() {
    let mut hosts = Hosts::new(manager());
    let host = name("core-1");
    hosts.assign_whole(&host);
    take(&mut hosts, 0);
    hosts.note_joining(&host, flow(7));
    hosts.assign_flow(&host, flow(7));
    assert_eq!(take(&mut hosts, 0).0, [Due { flows: Some([flow(7)].into()), ..whole(2) }]);

    for (serial, is_kept) in [(1, false), (2, true)] {
        let gone = FlowReport { flow: flow(7), health: Health::Retired, begun: true, backlog: 0 };
        let mut report = Report { flows: vec![gone], ..answer(serial) };
        hosts.on_report(&host, &mut report, seconds(0));
        assert_eq!(report.flows.contains(&gone), is_kept);
    }
}
