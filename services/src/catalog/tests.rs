use super::*;
use crate::assignment::ModuleSpec;
use crate::policy::DAY;
use crate::testing::{Rig, circuit, flow_spec, items, offer, provider, service};

fn append_item(rig: &mut Rig, catalog: &mut Catalog) {
    let run = catalog.number_items(&rig.cx, &service("s"), items(&["x"]).remove(0));
    rig.cx.append(catalog[&service("s")].log(), &run.into());
    rig.sync();
}

#[test]
fn every_kind_of_service_is_the_same_after_a_restart() {
    let module = ModuleSpec { hash: "ab".into(), config: String::new(), is_stateless: true, least_memory: 0 };
    let kinds = [
        ServiceKind::Listed,
        ServiceKind::Withdrawn,
        ServiceKind::Buffer,
        ServiceKind::Query("program".into()),
        ServiceKind::Module(module),
        ServiceKind::Snapshot,
    ];
    let mut rig = Rig::new("van");
    let mut catalog = Catalog::load(&mut rig.cx).unwrap();
    for (index, kind) in kinds.iter().enumerate() {
        catalog.create(&mut rig.cx, &service(&format!("s{index}")), kind.clone(), offer("t"), None);
    }
    rig.sync();

    let mut rig = rig.restart();
    let catalog = Catalog::load(&mut rig.cx).unwrap();
    catalog.check_invariants(&rig.cx);
    assert_eq!(Vec::from_iter(catalog.iter().map(|service| service.kind().clone())), kinds);
    assert_eq!(catalog.iter().filter(|service| catalog.listed(service.name()).is_some()).count(), 1);
}

#[test]
fn a_new_announcement_changes_neither_the_topic_nor_the_readers_of_earlier_items() {
    let mut rig = Rig::new("van");
    let mut catalog = rig.catalog_with_producer();
    let private = Offer { allow: Some([provider("hq")].into()), ..offer("t") };
    assert!(catalog.announce(&mut rig.cx, &service("s"), private, LeaseTerm::Forever, None));
    assert!(!catalog.allows(&rig.cx.me, &catalog[&service("s")], &flow_spec(circuit(1), "van", "other")));
    append_item(&mut rig, &mut catalog);

    catalog.announce(&mut rig.cx, &service("s"), offer("u"), LeaseTerm::Forever, None);
    let producer = &catalog[&service("s")];
    assert_eq!([0, 1].map(|at| producer.era_at(at).description.topics[0].to_string()), ["t", "u"]);
    assert_eq!(["hq", "other"].map(|manager| producer.first_allowed_to(&provider(manager), &rig.cx.me)), [0, 1]);
}

#[test]
fn an_ended_producer_is_deleted_only_once_every_member_has_seen_it() {
    let mut rig = Rig::new("van");
    let mut catalog = rig.catalog_with_producer();
    let name = service("s");
    append_item(&mut rig, &mut catalog);
    assert!(catalog.end(&mut rig.cx, &name) && !catalog.end(&mut rig.cx, &name));
    rig.wait(DAY);
    assert_eq!(catalog.check_expiry(&mut rig.cx, &name, Duration::ZERO, |_, _| true), Expiry::Keep);

    rig.cx.storage.trim(catalog[&name].log(), 1);
    assert_eq!(catalog.check_expiry(&mut rig.cx, &name, Duration::ZERO, |_, _| false), Expiry::Keep);
    assert_eq!(catalog.check_expiry(&mut rig.cx, &name, Duration::ZERO, |_, _| true), Expiry::Overdue);
    catalog.note_seen_by_all(Duration::ZERO, rig.cx.now.time);
    assert_eq!(catalog.check_expiry(&mut rig.cx, &name, Duration::ZERO, |_, _| true), Expiry::Delete);
}

#[test]
fn a_key_is_remembered_across_a_restart_and_a_series_keeps_only_its_latest() {
    let mut rig = Rig::new("van");
    let mut catalog = rig.catalog_with_producer();
    let name = service("s");
    let plain = |fingerprint| RequestKey::new(&name, b"key", fingerprint);
    let numbered = |key: &str| RequestKey::numbered(&name, key.as_bytes(), 0).unwrap();
    for key in [plain(1), numbered("run-1"), numbered("run-2")] {
        catalog.remember_key(&mut rig.cx, &name, key, 5);
    }
    rig.sync();

    let catalog = Catalog::load(&mut rig.restart().cx).unwrap();
    let seen = [plain(1), plain(2), numbered("run-1"), numbered("run-3")].map(|key| catalog.look_up_key(&name, key));
    assert!(matches!(seen, [Seen::Same { count: 5 }, Seen::WithAnotherBody, Seen::Overtaken, Seen::No]));
    assert_eq!(catalog.key_count(), 1);
}
