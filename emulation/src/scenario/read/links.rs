//! Reads the links, and turns their outages into faults.

use std::collections::BTreeMap;
use std::time::Duration;

use hourglass_model::format_duration;

use super::faults::Written;
use super::files::{self, Files, Load};
use super::groups::{Kind, Member, for_each_member};
use super::limits::{self, Total};
use super::table::Table;
use super::value::{Read, Value};
use super::{Context, line_of};
use crate::network::{Capacity, Shape, Trace};
use crate::scenario::{Coverage, Direction, Fault, FaultKind, Link};

const LINK: Kind = Kind {
    name: "[[link]]",
    keys: &["to", "latency", "bandwidth", "bandwidth_down", "loss", "trace", "trace_down", "outages", "coverage"],
    total: Total::Links,
};

pub(super) fn read(top: &mut Table<'_>, context: &Context, load: Load<'_>) -> (Vec<Link>, Vec<Written>) {
    let Context { provider_list, end } = context;
    let mut traces = Files::new(load, files::trace);
    let mut links = Vec::new();
    let mut faults = Vec::new();
    let mut defined = BTreeMap::new();
    for_each_member(top, &LINK, Some(provider_list), |table, member| {
        let latency = table.get("latency", |value| value.duration_in(limits::LATENCY)).unwrap_or_default();
        let loss = table.get("loss", Value::loss).unwrap_or_default();
        let [up, down] = capacities(table, member, &mut traces).map(|capacity| Shape { latency, capacity, loss });
        let coverage = coverage(table, *end);
        let outages = table.get("outages", |value| match value {
            Value::List(list) if list.is_empty() => Ok(Vec::new()),
            _ => value.list(|outage| read_outage(outage, *end)),
        });
        let provider = member.provider;
        let to = provider_list.far_end(table, member)?;
        let ends = to.map_or((provider, provider), |to| (provider.min(to), provider.max(to)));
        if let Some(earlier) = defined.insert(ends, table.offset) {
            let far_end = to.map(|to| format!(" to `{}`", provider_list.providers[to].name)).unwrap_or_default();
            let name = &provider_list.providers[provider].name;
            let line = line_of(table, earlier);
            let cause = format!("the table on line {line} already gives `{name}` a link{far_end}; keep one");
            table.error("provider", cause);
        }
        let offset = table.offset_of("outages");
        let kind = FaultKind::Cut { to, direction: Direction::Both };
        for [at, until] in outages.unwrap_or_default() {
            table.spend(Total::Faults, 1)?;
            faults.push((offset, Fault { provider, kind, at, until, position: table.report.position(offset) }));
        }
        links.push(Link { provider, to, up, down, coverage });
        Some(())
    });
    (links, faults)
}

/// Up and down.
fn capacities(table: &Table<'_>, member: &Member<'_>, traces: &mut Files<'_, Trace>) -> [Capacity; 2] {
    if table.has("trace") {
        table.forbid(&["bandwidth"], "`trace` already limits the way up; remove this, or write `bandwidth_down`");
    }
    if table.has("trace_down") {
        table.forbid(&["bandwidth_down"], "`trace_down` already limits the way down; keep one of the two");
    }
    let [both, down] = ["bandwidth", "bandwidth_down"].map(|key| table.get(key, Value::bits_per_second));
    [("trace", both), ("trace_down", down.or(both))].map(|(key, rate)| {
        let Some(trace) = table.get(key, |path| traces.get(table, path)) else {
            return rate.map_or(Capacity::Unlimited, Capacity::BitsPerSecond);
        };
        let period = u64::from(trace[trace.len() - 1]);
        Capacity::Trace { trace, skip: Duration::from_millis(period * member.index as u64 / member.of as u64) }
    })
}

fn coverage(table: &Table<'_>, end: Duration) -> Option<Coverage> {
    let means = table.inner("coverage", "`coverage`", &["on", "off"])?;
    let [on, off] = ["on", "off"].map(|key| means.need(key, "\"20s\"", |value| value.duration_in(limits::COVERAGE)));
    let on = on?;
    let off = off?;
    if end != Duration::MAX {
        means.spend(Total::CoverageGaps, end.div_duration_f64(on + off) as u64)?;
    }
    Some(Coverage { on, off })
}

fn read_outage(outage: &Value, end: Duration) -> Read<[Duration; 2]> {
    let [from, until] = outage.pair("a list of pairs of times, such as [[\"72s\", \"108s\"]]")?;
    let times = [from.time(end)?, until.time(end)?];
    if times[0] < times[1] {
        return Ok(times);
    }
    let [from, until] = times.map(format_duration);
    Err(format!("the outage from {from} until {until} takes no time; write its start, and then its end"))
}
