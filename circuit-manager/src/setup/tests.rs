use std::collections::BTreeMap;

use hourglass_services::flow::Health;
use hourglass_services::layer::{FlowReport, HostCapacity};

use super::*;
use crate::placer::RoundTrips;
use crate::searches::Searches;
use crate::surveys::Surveys;
use crate::terms::Terms;
use crate::testing::{FakeNetwork, ROOMY, VITALS, answer, checked, manager, name, planned, producer, seconds};

fn resolve(setup: &mut Setup, terms: &Terms, searches: &Searches, surveys: &Surveys, now: i64) -> Resolution {
    let resolver = Resolver { terms, searches, surveys, round_trips: &RoundTrips::new(), network: &FakeNetwork };
    setup.poll_resolving(&resolver, seconds(now)).unwrap()
}

#[test]
fn the_plan_waits_for_the_registry_but_not_beyond_the_limit() {
    let (terms, request) = checked(VITALS);
    let mut setup = Setup::new(request, seconds(0));
    let searches = Searches::new(&terms);
    let early = resolve(&mut setup, &terms, &searches, &Surveys::default(), 1);
    assert!(matches!(early, Resolution::WakeBy(at) if at == seconds(10)));
    assert!(matches!(resolve(&mut setup, &terms, &searches, &Surveys::default(), 10), Resolution::Planned(_)));
    assert!(matches!(setup.phase(), Phase::Linking { .. }));
}

#[test]
fn a_query_whose_default_host_is_drained_widens_the_survey_and_goes_elsewhere() {
    let (terms, request) = checked("<query><sql>SELECT count(*) FROM vitals [RANGE 5s]</sql></query>");
    let mut setup = Setup::new(request, seconds(0));
    let mut searches = Searches::new(&terms);
    searches.on_found(0, vec![producer("edge-1")], true);
    searches.on_settled(0, true);
    let mut surveys = Surveys::default();

    for is_wide in [false, true] {
        let Resolution::Survey(questions) = resolve(&mut setup, &terms, &searches, &surveys, 0) else { panic!() };
        assert_eq!(questions.is_wide, is_wide);
        surveys.begin(&questions, seconds(0));
        surveys.on_reply(&manager(), Some(HostCapacity { is_draining: true, ..ROOMY }), BTreeMap::new());
    }
    surveys.on_reply(&name("core-2"), Some(ROOMY), BTreeMap::new());
    let Resolution::Planned(plan) = resolve(&mut setup, &terms, &searches, &surveys, 2) else { panic!() };
    assert_eq!(plan.stages[0].host(), &name("core-2"));
    assert_eq!(plan.stages[0].reason, "`core-0` is drained");
}

#[test]
fn a_host_is_blocked_until_the_host_after_it_has_answered() {
    let lower = format!(r#"<filter where="n > 0" at="core-2">{VITALS}</filter>"#);
    let (_, layout) = planned(&format!(r#"<filter where="n > 1" at="core-1">{lower}</filter>"#));
    let setup = Setup { phase: Phase::Linking { since: seconds(0) } };
    let mut hosts = Hosts::new(manager());
    hosts.assign_whole(&name("core-1"));
    assert_eq!(setup.blocked_hosts(&layout, &hosts), [name("core-2")].into());

    hosts.take_due(seconds(0), &BTreeSet::new());
    hosts.on_report(&name("core-1"), &mut answer(1), seconds(0));
    assert_eq!(setup.blocked_hosts(&layout, &hosts), [].into());
}

#[test]
fn a_straggler_is_waited_for_briefly_and_a_sole_producer_until_the_limit() {
    let (terms, mut layout) = planned(r#"<producer topic="vitals" match="all"/>"#);
    let hosts = Hosts::new(manager());
    let poll = |layout: &Layout, now| {
        Setup { phase: Phase::Linking { since: seconds(0) } }.poll_linking(&terms.needs, layout, &hosts, seconds(now))
    };
    layout.add_producer(0, &producer("edge-1"), None, 0);
    assert!(matches!(poll(&layout, 9), Ok(false)));
    assert!(matches!(poll(&layout, 10), Err(SetupError::Unreachable(source)) if source == "edge-1/pulse"));

    let flow = layout.add_producer(0, &producer("edge-2"), None, 0);
    layout.on_flow_report(FlowReport { flow, health: Health::Connected, begun: true, backlog: 0 });
    assert!(matches!(poll(&layout, 1), Ok(false)));
    assert!(matches!(poll(&layout, 2), Ok(true)));
}
