use super::*;
use crate::assignment::{AttachError, FragmentSpec, StageKind, StageSpec};
use crate::flow::Birth;
use crate::senders::Senders;
use crate::testing::{Rig, circuit, owner, service};

struct Host {
    rig: Rig,
    catalog: Catalog,
    senders: Senders,
    stages: Stages,
}

impl Host {
    fn load(mut rig: Rig) -> Host {
        let catalog = Catalog::load(&mut rig.cx).unwrap();
        let (senders, stages) =
            (Senders::load(&rig.cx, &catalog).unwrap(), Stages::load(&mut rig.cx, &catalog).unwrap());
        Host { rig, catalog, senders, stages }
    }

    fn install(&mut self, circuit: CircuitId, spec: &StageSpec, plan_version: u64) -> Result<(), AttachError> {
        let mut out = ServiceWriter { cx: &mut self.rig.cx, catalog: &mut self.catalog, senders: &mut self.senders };
        self.stages.install(&mut out, circuit, &owner("hq"), spec, false)?;
        self.stages.set_plan(&mut self.rig.cx, circuit, &spec.service, (plan_version, None), false);
        self.stages.check_invariants(&self.catalog);
        Ok(())
    }

    fn give_partial_result(&mut self, name: &ServiceName) {
        let mut out = ServiceWriter { cx: &mut self.rig.cx, catalog: &mut self.catalog, senders: &mut self.senders };
        self.stages.step_engine(&mut out, name, &Input::PartialResult { flow: 1, bytes: "x".into() });
    }
}

fn query_of(circuit: CircuitId) -> StageSpec {
    StageSpec {
        service: service(&format!("$query/{circuit}")),
        kind: StageKind::Engine("count".into()),
        allow: None,
        snapshot: service(&format!("$state/{circuit}")),
        transit: None,
        has_moved: false,
        site_position: None,
        scope: None,
    }
}

#[test]
fn an_engine_comes_back_with_its_synced_state_and_gives_no_output_twice() {
    let (mut host, spec) = (Host::load(Rig::new("core")), query_of(circuit(1)));
    host.install(circuit(1), &spec, 0).unwrap();
    host.give_partial_result(&spec.service);
    host.give_partial_result(&spec.service);
    host.rig.sync();
    host.give_partial_result(&spec.service);
    let host = Host::load(host.rig.restart());
    assert_eq!(host.stages.engines().get(&spec.service).unwrap().snapshot(), [2]);
    assert_eq!(host.rig.cx.storage.head(host.catalog[&spec.service].log()), 2);
}

#[test]
fn a_stage_is_refused_for_another_circuits_name_and_past_the_hosts_limits() {
    let mut host = Host::load(Rig::new("core"));
    host.rig.cx.policy.hosting.max_operators = 1;
    assert!(matches!(host.install(circuit(2), &query_of(circuit(1)), 0), Err(AttachError::NoTarget)));
    host.install(circuit(1), &query_of(circuit(1)), 0).unwrap();
    assert!(matches!(host.install(circuit(2), &query_of(circuit(2)), 0), Err(AttachError::Unwilling(_))));
    assert_eq!(Vec::from_iter(host.stages.tenants().circuits()), [circuit(1)]);
}

#[test]
fn an_older_assignment_cannot_bring_back_a_stage_that_was_taken_away() {
    let (mut host, spec) = (Host::load(Rig::new("core")), query_of(circuit(1)));
    host.install(circuit(1), &spec, 3).unwrap();
    host.stages.note_eviction(&host.rig.cx, circuit(1), 5);
    host.stages.remove_tenant(&mut host.rig.cx, circuit(1), &spec.service);
    let check = |plan_version| {
        let assignment = FragmentSpec {
            circuit: circuit(1),
            owner: owner("hq"),
            birth: Birth::at(host.rig.cx.now),
            plan_version,
            stages: Some(vec![spec.clone()]),
            flows: Vec::new(),
            running: true,
            is_complete: false,
            is_provisional: false,
            placed: None,
            plan: None,
        };
        host.stages.check_is_current(&host.rig.cx, &assignment)
    };
    assert!(matches!([4, 5].map(check), [Err(AttachError::Outdated(5)), Ok(())]));
}
