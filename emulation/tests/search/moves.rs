//! Draws modules, circuits that share them, moves and drains, in one seed of two.

use crate::Draft;
use crate::support::{TALLY, stateless};

pub const MODULES: [&str; 2] = ["tally.wat", "stateless.wat"];

pub fn module(name: &str) -> String {
    if name == "tally.wat" { TALLY.to_owned() } else { stateless() }
}

impl Draft {
    /// An `id` attribute for an element that may then be moved.
    pub fn movable_id(&mut self) -> String {
        let id = format!("op-{}", self.movable.len());
        self.movable.push(id.clone());
        format!(r#" id="{id}""#)
    }

    pub fn wrap_in_module(&mut self, input: String) -> String {
        let at = if self.chance(30) { format!(r#" at="{}""#, self.any_provider()) } else { String::new() };
        let (id, module) = (self.movable_id(), self.pick(&MODULES));
        // A module's state may take only a quarter of the buffer, and includes the item that is being processed.
        let module = if self.text.contains("buffer_limit = '64KiB'") { "stateless.wat" } else { module };
        let is_heavy =
            module == "tally.wat" && !self.text.contains("buffer_limit") && !self.is_dense && self.chance(20);
        format!(r#"<wasm module="{module}" config="{}"{id}{at}>{input}</wasm>"#, if is_heavy { 64 } else { 0 })
    }

    /// Draws moves for the current circuit, which is opened at `from`.
    pub fn moves(&mut self, provider: &str, circuit: &str, from: u64) {
        for _ in 0..if self.has_moves && !self.movable.is_empty() { self.random.usize(..=3) } else { 0 } {
            let (operator, to) = (self.pick(&self.movable.clone()), self.any_provider());
            let at = self.random.u64(from..self.duration);
            self.eventful_times.push(at);
            let line = format!("provider = '{provider}'\ncircuit = '{circuit}'\noperator = '{operator}'");
            self.table("move", &[line, format!("to = '{to}'\nat = '{at}ms'")]);
        }
    }

    pub fn drains(&mut self) {
        for _ in 0..if self.has_moves { self.pick(&[0, 0, 1, 2]) } else { 0 } {
            let (provider, at) = (self.any_provider(), self.any_time());
            let until = self.duration.min(at + self.pick(&[500, 5000, 20_000]));
            self.eventful_times.push(at);
            self.table("drain", &[format!("provider = '{provider}'\nat = '{at}ms'\nuntil = '{until}ms'")]);
        }
    }
}
