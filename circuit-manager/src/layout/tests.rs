use hourglass_services::layer::FlowReport;

use super::*;
use crate::testing::{FakeNetwork, PINNED_FILTER, VITALS, name, planned, producer, with_parent};

#[test]
fn a_relocation_fences_the_flows_into_and_out_of_the_stage_and_no_others() {
    let (_, mut layout) = planned(&format!("{PINNED_FILTER}{VITALS}"));
    let output = layout.branches().flows()[0];
    let input = layout.add_producer(layout.plan().leg_for(0), &producer("edge-1"), None, 0);
    let bystander = layout.add_producer(layout.plan().leg_for(1), &producer("edge-1"), None, 0);

    let endpoint = Endpoint { provider: name("edge-2"), ..layout.plan().stages[0].endpoint.clone() };
    let relocation = Relocation { stage: 0, endpoint: endpoint.clone(), copy: 1, pins: true, reason: String::new() };
    let fenced = layout.relocate(relocation, 2, &FakeNetwork);

    assert_eq!(BTreeSet::from_iter(fenced), [input, output].into());
    assert_eq!([input, output, bystander].map(|flow| layout.branches()[flow].fencing_token), [2, 2, 0]);
    assert_eq!(layout.host_of(&layout.branches()[input]), &name("edge-2"));
    assert_eq!(layout.branches()[output].source, endpoint);
    assert!(layout.branches()[output].source_is_edge);
}

#[test]
fn a_producer_that_fits_two_equivalent_legs_has_one_flow() {
    let (_, mut layout) = planned(&format!("{VITALS}{VITALS}"));
    let flow = layout.add_producer(0, &producer("edge-1"), None, 0);
    assert_eq!(layout.producer_flow(1, &producer("edge-1").endpoint()), flow);
    assert_ne!(layout.producer_flow(1, &producer("edge-2").endpoint()), flow);
}

#[test]
fn a_stage_is_drained_once_its_last_input_is_complete() {
    let (_, mut layout) = planned(PINNED_FILTER);
    let output = layout.branches().flows()[0];
    let [first, second] = ["edge-1", "edge-2"].map(|edge| layout.add_producer(1, &producer(edge), None, 0));
    let complete = |flow| FlowReport { flow, health: Health::Complete, begun: true, backlog: 0 };

    layout.on_flow_report(complete(first));
    assert_eq!(layout.drain_stages(), []);
    layout.on_flow_report(complete(second));
    assert_eq!(layout.drain_stages(), [output]);
    assert_eq!(layout.drain_stages(), []);
    assert!(!layout.has_all_input(None));
}

#[test]
fn a_lifted_filter_keeps_the_consumers_readers() {
    let (terms, mut layout) = planned(&format!(r#"<filter where="n > 0">{VITALS}</filter>"#));
    assert!(layout.narrow_readers(CONSUMER, &[name("core-0"), name("core-1")].into()));
    assert!(!layout.narrow_readers(CONSUMER, &[name("core-0"), name("core-1"), name("core-2")].into()));

    let (stage, output) = layout.lift_filter(0, 0, &FakeNetwork);
    layout.check_invariants(&terms.needs, true);
    assert_eq!(layout.plan().legs[0].filters().count(), 0);
    assert_eq!(layout.leg_of(&layout.branches()[output]).filters().count(), 1);
    assert!(layout.may_host(stage, &name("core-1")) && !layout.may_host(stage, &name("core-2")));
}

#[test]
fn a_producer_with_a_parent_sends_through_helpers_whose_outage_hides_it() {
    let (terms, mut layout) = planned("<query><sql>SELECT count(*) FROM vitals [RANGE 5s]</sql></query>");
    let leg = layout.plan().leg_for(0);
    let root = layout.plan().legs[leg].sink;
    assert_eq!(layout.helper_route(leg, &producer("edge-1"), &FakeNetwork), []);

    let found = with_parent(producer("edge-1"), "core-1");
    let route = layout.helper_route(leg, &found, &FakeNetwork);
    assert_eq!(Vec::from_iter(route.iter().map(|helper| helper.provider.as_str())), ["core-1", "edge-1"]);
    let upper = layout.add_helper(route[0].clone(), root, root, &FakeNetwork);
    let lower = layout.add_helper(route[1].clone(), root, Sink { stage: Some(upper.stage), input: 0 }, &FakeNetwork);
    let flow = layout.add_producer(leg, &found, Some(Sink { stage: Some(lower.stage), input: 0 }), 0);
    layout.check_invariants(&terms.needs, true);
    assert_eq!(layout.producers_behind(&layout.branches()[upper.output]), [found.endpoint()]);

    layout.on_flow_report(FlowReport { flow: upper.output, health: Health::Disconnected, begun: true, backlog: 0 });
    assert_eq!(layout.health_at_consumer(&layout.branches()[flow]), Health::Disconnected);
}
