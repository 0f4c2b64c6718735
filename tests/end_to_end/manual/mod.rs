//! The manual's commands and examples, taken from its pages as they stand.
//!
//! A story is given a machine and the blocks of its place, in order, and fails unless it runs every line of them.
//! `coverage` fails for a block that is in no story's place, unless it is excepted there.

mod clients;
mod command_line;
mod coverage;
mod emulation;
mod guide;
mod http;
mod links;
pub mod machine;
mod nodes;
mod operations;
mod operators;
mod pages;
mod parsing;
mod queries;
mod sensors;
mod terminal;

use std::fs;

use serde_json::Value;

use self::machine::Machine;
use self::pages::Block;
use crate::support::{example, has_programs};

macro_rules! stories {
    ($($module:ident::$story:ident: $place:literal $(needs $programs:expr)?,)*) => {
        const PLACES: &[&str] = &[$($place),*];
        $(
            #[test]
            fn $story() {
                $(if !has_programs(&$programs) { return; })?
                play($place, $module::$story);
            }
        )*
    };
}

stories! {
    guide::one_node_publishes_and_filters: "docs/guide/first-steps.md",
    guide::two_machines_deliver_through_an_outage: "docs/guide/two-machines.md",
    guide::a_window_and_a_median_are_answered: "docs/guide/asking-questions.md#ask-in-sql",
    guide::a_module_keeps_its_memory_through_a_move: "docs/guide/asking-questions.md#run-your-own-code",
    guide::a_named_circuit_resumes_an_archive: "docs/guide/getting-readings-out.md" needs ["cmp"],
    sensors::each_way_in_reaches_one_subscriber: "docs/guide/getting-readings-in.md" needs ["mosquitto_pub"],
    sensors::files_are_resolved_followed_and_replayed: "docs/reference/files.md",
    sensors::motes_are_read_and_told_their_interval: "docs/reference/motes.md",
    sensors::mosquittos_clients_publish_and_subscribe:
        "docs/reference/mqtt.md" needs ["mosquitto_pub", "mosquitto_sub"],
    command_line::the_commands_publish_subscribe_query_and_check: "docs/reference/command-line.md",
    http::the_routes_answer_in_order: "docs/reference/http.md",
    clients::the_examples_work_in_each_language:
        "docs/reference/clients.md" needs ["jq", "python3", &clients::built("alarm")],
    queries::a_sliding_average_has_a_row_for_each_slide: "docs/reference/sql.md",
    queries::a_tracked_median_follows_the_readings: "docs/reference/tracking.md",
    operators::a_module_is_built_and_run: "docs/reference/wasm.md" needs ["clang", "wasm-ld"],
    operators::a_module_is_moved_and_its_host_drained: "docs/reference/placement.md",
    nodes::an_edge_joins_by_the_advertised_name: "docs/reference/node.md#running-a-node",
    nodes::tokens_are_made_listed_and_revoked: "docs/reference/security.md#tokens",
    nodes::the_api_speaks_tls: "docs/reference/security.md#tls" needs ["openssl"],
    emulation::a_scenario_balances_and_is_reported: "docs/reference/emulation.md",
    operations::a_fleet_is_set_up_kept_and_taken_down: "docs/guide/running-a-fleet.md" needs ["jq", "tar"],
}

fn play<const N: usize>(place: &str, story: fn(&Machine, [Block; N])) {
    let is_wanted = |block: &Block| block.is_in(place) && coverage::owed(block).count() > 0;
    let blocks = Vec::from_iter(pages::blocks().filter(is_wanted));
    let given = blocks.clone().try_into().expect("the page has another number of blocks than its story");
    let Some(machine) = Machine::or_skip() else { return };
    story(&machine, given);
    let left = Vec::from_iter(blocks.iter().flat_map(coverage::owed).filter(|line| !machine.has_run(line)));
    assert!(left.is_empty(), "the story did not run {left:#?}");
}

const PUBLISH_VITALS: &str = "hourglass publish vitals examples/vitals.jsonl --name oximeter -p company=HMSAmbulance";

/// The lines of `examples/vitals.jsonl`.
fn vitals() -> Vec<String> {
    fs::read_to_string(example("vitals.jsonl")).unwrap().lines().map(String::from).collect()
}

/// Those of them that meet `spo2 < 90`.
fn low_vitals() -> Vec<String> {
    vitals().into_iter().filter(|line| json(line)["spo2"].as_f64() < Some(90.0)).collect()
}

#[track_caller]
fn json(text: impl AsRef<str>) -> Value {
    text.as_ref().parse().unwrap()
}
