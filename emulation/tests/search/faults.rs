//! Draws the faults. Each seed has only some of the kinds, so that the harsher ones do not excuse everything.

use crate::Draft;

const GENTLE: [&str; 9] =
    ["cut", "cut", "slow", "stop", "crash", "power-cut", "disk-full", "sync-failure", "clock-step"];
pub const HARSH: [&str; 6] = ["bit-flip", "restore", "wipe", "death", "journal-loss", "revocation"];

impl Draft {
    pub fn kinds_of_fault(&mut self) -> Vec<&'static str> {
        let mut kinds = Vec::from_iter(GENTLE.into_iter().filter(|_| self.chance(65)));
        kinds.push("power-cut");
        let (percent, weight) = if self.is_dense && self.chance(40) { (25, 2) } else { (16, 1) };
        kinds.extend(Vec::from_iter(HARSH.into_iter().filter(|_| self.chance(percent))).repeat(weight));
        kinds
    }

    /// A provider is away while the edges fill their buffers. Just as it returns, they lose sight of the other cores.
    pub fn outage_behind_relays(&mut self, away: &str) {
        let until = self.random.u64(self.duration / 2..self.duration - 1000);
        let from = self.random.u64(1..self.duration / 4);
        self.table("fault", &[format!("provider = '{away}'\nkind = 'cut'\nat = '{from}ms'\nuntil = '{until}ms'")]);
        let (cores, edges) = self.providers.split_at(self.cores);
        let pairs = edges.iter().flat_map(|edge| cores.iter().map(move |core| (edge.clone(), core.clone())));
        for (edge, core) in Vec::from_iter(pairs.filter(|(edge, core)| edge != away && core != away)) {
            let at = until - self.random.u64(..4000);
            self.table("fault", &[format!("provider = '{edge}'\nkind = 'cut'\nto = '{core}'\nat = '{at}ms'")]);
        }
    }

    pub fn faults(&mut self, kinds: &[&str]) {
        // Some core must survive, to invite the wiped providers and to be home to the edges of dead cores.
        let steady = ["wipe", "death", "revocation"]
            .iter()
            .any(|kind| kinds.contains(kind))
            .then(|| self.random.usize(..self.cores));
        // A producer's clock that jumps forward to meet a circuit's that is ahead looks just like a long time switched off,
        // which docs/reference/guarantees.md names as a limit. So either one clock goes forward, or any go back.
        let hasty = self.chance(30).then(|| self.random.usize(..self.providers.len()));
        let mut times = Vec::from_iter((0..self.random.usize(3..=16)).map(|_| self.time_of_fault()));
        times.sort_unstable();
        if self.is_dense {
            self.crowd(&mut times);
        }

        // By provider: when it is running again, and when it was last given a new key.
        let mut machines = vec![(0, 0); self.providers.len()];
        let (mut last_end, mut last_victim) = (0, 0);
        for mut at in times {
            // A provider that has just come back has the most to find out.
            if self.is_dense && (at..self.duration - 400).contains(&last_end) && self.chance(25) {
                at = last_end + self.random.u64(1..400);
            }
            let kind = self.pick(kinds);
            let victims = if kind == "death" && self.chance(80) { self.cores } else { self.providers.len() };
            let first_victim = if kind == "revocation" { self.cores } else { 0 };
            let mut victim = self.random.usize(first_victim..victims);
            // A crash does the most harm to a provider whose disk or link is already failing.
            if self.is_dense && (first_victim..victims).contains(&last_victim) && self.chance(30) {
                victim = last_victim;
            }
            let victim = hasty.filter(|_| kind == "clock-step").unwrap_or(victim);
            let longest = self.pick(&[10, 1000, 6000, 20_000]);
            let until = self.duration.min(at + self.random.u64(1..longest));
            // With all three roots of a topic gone, nobody can tell which producers a range must wait for.
            let dead_cores = machines[..self.cores].iter().filter(|(back, _)| *back == u64::MAX).count();
            if kind == "death" && victim < self.cores && dead_cores == 2 {
                continue;
            }
            let (back, keyed) = &mut machines[victim];
            let is_down = HARSH.contains(&kind) || ["stop", "crash", "power-cut"].contains(&kind);
            // What is owed to a dead provider is kept for a day, and would fill a small buffer for all that time.
            if kind == "death" && self.text.contains("buffer_limit") {
                continue;
            }
            // An edge gives up if it is revoked again while it still holds the invite that was to bring it back.
            if kind == "revocation" && *keyed > 0 {
                continue;
            }
            if is_down && at <= *back || HARSH.contains(&kind) && steady == Some(victim) {
                continue;
            }
            let mut lines = vec![format!("provider = '{}'\nkind = '{kind}'\nat = '{at}ms'", self.providers[victim])];
            if !["death", "clock-step"].contains(&kind) {
                lines.push(format!("until = '{until}ms'"));
            }
            match kind {
                "cut" => {
                    let to = Some(self.any_provider()).filter(|to| *to != self.providers[victim] && self.chance(40));
                    lines.extend(to.map(|to| format!("to = '{to}'")));
                    lines.push(self.maybe(40, "direction", &["up", "down"]));
                }
                "slow" => lines.push(self.maybe(100, "bandwidth", &["2kbit/s", "9.6kbit/s", "64kbit/s"])),
                "clock-step" if hasty.is_some() => lines.push(self.maybe(100, "by", &["+2s", "+90d", "+365d"])),
                "clock-step" => lines.push(self.maybe(100, "by", &["-2s", "-1h", "-730d", "-20000d"])),
                "restore" => lines.push(format!("backup = '{}ms'", self.random.u64(*keyed..at))),
                "journal-loss" if self.chance(70) => {
                    lines.push(format!("keep = {}", self.pick(&[0.0, 0.3, 0.5, 0.9, 0.999])))
                }
                "wipe" | "revocation" => *keyed = until,
                _ => {}
            }
            if is_down {
                *back = if kind == "death" { u64::MAX } else { until };
            }
            self.table("fault", &lines);
            (last_end, last_victim) = (until, victim);
        }
    }

    /// A move or a set-up takes a moment, which faults at any time would mostly miss.
    fn time_of_fault(&mut self) -> u64 {
        if self.eventful_times.is_empty() || self.chance(if self.is_dense { 30 } else { 50 }) {
            return self.any_time();
        }
        let (at, span) = (self.pick(&self.eventful_times.clone()), self.pick(&[100, 400, 2000]));
        let lead = if self.is_dense && self.chance(30) { span } else { 0 };
        (at + self.random.u64(..span)).saturating_sub(lead).clamp(1, self.duration - 1)
    }

    /// Moves some faults to just after the one before.
    fn crowd(&mut self, times: &mut [u64]) {
        for index in 1..times.len() {
            if self.chance(30) {
                let span = self.pick(&[50, 400, 2000]);
                times[index] = times[index].min(times[index - 1] + self.random.u64(1..span));
            }
        }
    }
}
