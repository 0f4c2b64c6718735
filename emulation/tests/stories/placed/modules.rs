//! Users' WebAssembly modules.

use hourglass_provider::ModuleSenders;
use hourglass_provider::api::{CircuitState, ProblemKind};

use super::*;

/// Runs `trouble` for the reading whose number is 7.
fn with_trouble(module: &str, trouble: &str) -> String {
    let check = format!("(if (i32.eq (i32.load16_u (i32.const 2053)) (i32.const 0x2c37)) (then {trouble}))");
    module.replace("(if (i32.lt_u (global.get $filled)", &format!("{check} (if (i32.lt_u (global.get $filled)"))
}

#[test]
fn a_modules_memory_survives_power_cuts_with_no_help_from_it() {
    let mut city = City::with_ambulance(|_| {});
    let mut ward = city.run_module("hospital", TALLY, r#"config="256" at="amb""#);
    for round in 0..6 {
        city.publish("amb", "oximeter", round * 400..round * 400 + 400);
        city.run_for(millis(round * 3));
        city.cut_power("amb");
        city.restart("amb");
    }
    city.receive(&mut ward, 2400, seconds(20));
    assert!(ward.outputs() == undisturbed(TALLY, "256", 0..2400));
    assert!(ward.lines.iter().filter_map(|line| line["seq"].as_u64()).eq(1..=2400));
}

#[test]
fn a_module_that_traps_or_spins_fails_its_own_circuit_and_its_input_stays() {
    for (trouble, cause) in [("unreachable", "trapped"), ("(loop (br 0))", "--wasm-fuel of 100000")] {
        for sound in [TALLY.to_owned(), stateless()] {
            let mut city = City::with_ambulance(|settings| settings.hosting.wasm_fuel = 100_000);
            let mut broken = city.run_module("hospital", &with_trouble(&sound, trouble), r#"at="amb""#);
            let mut other = city.run_module("hospital", &sound, r#"at="amb""#);
            city.publish("amb", "oximeter", 0..20);
            city.receive(&mut other, 20, seconds(5));
            city.kill("amb");
            city.restart("amb");
            city.publish("amb", "oximeter", 20..30);
            city.consume(&mut broken, seconds(10));
            assert_eq!((broken.outputs(), broken.notices()), (undisturbed(&sound, "", 0..7), vec!["failed"]));
            let failure = broken.failure();
            assert!(failure.contains(cause) && failure.contains("item 8 of `amb/oximeter`"), "{failure}");
            assert!(city.view(&broken).managed.unwrap().warnings.contains(failure));

            let element = city.element("hospital", &sound, "", VITALS);
            let mut fixed = city.open("hospital", r#"from="start""#, &element);
            city.receive(&mut fixed, 30, seconds(5));
            assert_eq!(fixed.outputs(), undisturbed(&sound, "", 0..30));
            assert_eq!([&broken, &other].map(|it| city.view(it).state), [CircuitState::Failed, CircuitState::Running]);
            city.time_until(|city| city.drain("amb", true).remaining == 0);
        }
    }
}

#[test]
fn a_module_crosses_a_link_once_however_many_circuits_run_it() {
    let mut random = fastrand::Rng::with_seed(1);
    let filler = String::from_iter((0..40_000).map(|_| random.alphanumeric()));
    let large = TALLY.replace("(global $ballast", &format!(r#"(data (i32.const 20000) "{filler}") (global $ballast"#));
    let mut city = City::with_ambulance(|_| {});
    let costs = [0, 1].map(|n| {
        let before = city.sent_bytes("hospital");
        let mut ward = city.run_module("hospital", &large, r#"at="amb""#);
        city.publish("amb", "oximeter", n..n + 1);
        city.receive(&mut ward, 1, seconds(5));
        let cost = city.sent_bytes("hospital") - before;
        city.must("hospital", Request::DeleteCircuit { circuit: ward.id });
        city.reconfigure("amb", |_| {});
        cost
    });
    assert!(costs[0] > 25_000 && costs[1] < 3000, "{costs:?}");
}

#[test]
fn an_owner_chooses_whose_modules_run_and_an_unknown_module_is_named() {
    let mut city = City::with_three_cores(|_| {});
    city.reconfigure("amb", |it| it.hosting.wasm_from = ModuleSenders::Only(["east".parse().unwrap()].into()));
    city.run_module("east", TALLY, r#"at="amb""#);
    let refusal = city.try_module("west", TALLY, r#"at="amb""#).err().unwrap();
    assert!(refusal.detail.contains("--wasm-from does not list `west`"), "{refusal:?}");
    let free = city.run_module("west", TALLY, "");
    assert_ne!(city.host_of(&free), "amb");
    let refusal = city.move_to(&free, "op", "amb").unwrap_err();
    assert!(refusal.detail.contains("--wasm-from") && refusal.detail.contains("stays at"), "{refusal:?}");

    let unknown = format!(r#"<wasm module="sha256:{}">{VITALS}</wasm>"#, "0".repeat(64));
    let refusal = city.try_open("west", None, &hcdl("", &unknown)).err().unwrap();
    assert!(refusal.kind != ProblemKind::Unavailable && refusal.detail.contains("/v1/modules"), "{refusal:?}");
}

#[test]
fn a_range_through_a_module_ends() {
    let mut city = City::with_three_cores(|_| {});
    city.publish("amb", "oximeter", 0..500);
    for module in [TALLY.to_owned(), stateless()] {
        let element = city.element("east", &module, "", VITALS);
        let mut past = city.open("east", r#"from="start" until="now""#, &element);
        city.consume(&mut past, seconds(3));
        assert!(past.complete && past.outputs() == undisturbed(&module, "", 0..500), "{}", past.lines.len());
    }
}
