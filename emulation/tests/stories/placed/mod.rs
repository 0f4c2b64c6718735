//! Where operators run: placing, sharing and moving them, and users' modules.

mod choosing;
mod modules;
mod moving;
mod relayed;
mod sharing;

use std::ops::Range;

use hourglass_emulation::network::Shape;
use hourglass_provider::api::{Answer, DrainView, Problem, Request};
use hourglass_provider::{Role, Settings};
use hourglass_wasm::{Instance, Item, Limits, Module, binary_of};
use serde_json::Value;

use crate::city::*;
use crate::support::{TALLY, stateless};

/// What a module gives for these readings in one place, never moved.
fn undisturbed(module: &str, config: &str, numbers: Range<u64>) -> Vec<Value> {
    let module = Module::compile(&binary_of(module.as_bytes()).unwrap()).unwrap();
    let limits = Limits { memory_bytes: 1 << 30, fuel: 1 << 30, item_bytes: 1 << 20 };
    let mut instance = Instance::start(&module, config, limits).unwrap();
    let outputs = numbers.flat_map(|n| {
        instance
            .consume(Item { input: 0, producer: "amb/oximeter", time: 0, payload: reading(n).as_bytes() })
            .unwrap()
            .0
    });
    outputs.map(|output| serde_json::from_slice(&output).unwrap()).collect()
}

fn move_request(consumer: &Consumer, operator: &str, to: &str) -> Request {
    Request::Move { circuit: consumer.id.clone(), operator: operator.to_owned(), to: to.parse().unwrap() }
}

impl City {
    /// An ambulance, and the cores `hospital`, `east` and `west`.
    fn with_three_cores(choose: impl Fn(&mut Settings)) -> City {
        let mut city = City::founded(7, &choose);
        city.join("amb", Role::Edge, "hospital", &choose);
        ["east", "west"].into_iter().for_each(|core| city.join(core, Role::Core, "hospital", &choose));
        city.announce("amb", "oximeter", offer("vitals"));
        city
    }

    fn reconfigure(&mut self, host: &str, choose: impl FnOnce(&mut Settings)) {
        self.stop(host);
        choose(&mut self.host(host).settings);
        self.restart(host);
        self.run_for(seconds(5));
    }

    fn delay(&mut self, host: &str, latency_ms: u64) {
        self.shape(host, Shape { latency: millis(latency_ms), ..Shape::default() });
    }

    /// A `wasm` element called `op`, whose module is uploaded to `host`.
    fn element(&mut self, host: &str, module: &str, attributes: &str, input: &str) -> String {
        let Answer::Module { module, .. } = self.must(host, Request::AddModule { file: module.into() }) else {
            panic!()
        };
        format!(r#"<wasm id="op" module="{}" {attributes}>{input}</wasm>"#, module.hash)
    }

    #[track_caller]
    fn run_module(&mut self, host: &str, module: &str, attributes: &str) -> Consumer {
        self.try_module(host, module, attributes).unwrap()
    }

    fn try_module(&mut self, host: &str, module: &str, attributes: &str) -> Result<Consumer, Problem> {
        let element = self.element(host, module, attributes, VITALS);
        self.try_open(host, None, &hcdl("", &element))
    }

    /// The provider and the reason.
    fn place_of(&mut self, consumer: &Consumer, id: &str) -> (String, String) {
        let operator = self.view(consumer).operators.into_iter().find(|operator| operator.id == id).unwrap();
        (operator.provider.to_string(), operator.reason.unwrap())
    }

    fn host_of(&mut self, consumer: &Consumer) -> String {
        self.place_of(consumer, "op").0
    }

    pub fn move_to(&mut self, consumer: &Consumer, operator: &str, to: &str) -> Result<(), Problem> {
        self.ask(&consumer.host, move_request(consumer, operator, to)).map(drop)
    }

    pub fn drain(&mut self, provider: &str, is_draining: bool) -> DrainView {
        let request = Request::Drain { provider: provider.parse().unwrap(), is_draining };
        let Answer::Drain(view) = self.must("hospital", request) else { panic!() };
        view
    }

    /// The providers of `with_three_cores` that report having a copy of an operator.
    fn copies(&mut self) -> Vec<&'static str> {
        let each =
            ["amb", "hospital", "east", "west"].map(|host| vec![host; self.drain(host, false).remaining as usize]);
        each.concat()
    }
}

impl Consumer {
    fn outputs(&self) -> Vec<Value> {
        self.lines.iter().filter(|line| line["notice"].is_null()).map(|line| line["data"].clone()).collect()
    }

    fn failure(&self) -> &str {
        self.lines.iter().find(|line| line["notice"] == "failed").unwrap()["reason"].as_str().unwrap()
    }
}
