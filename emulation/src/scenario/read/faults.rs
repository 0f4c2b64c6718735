//! Reads the faults that are injected into providers, and checks that they can all happen.

use std::time::Duration;

use hourglass_model::format_duration;

use super::Context;
use super::groups::{Kind, Member, for_each_member};
use super::limits::{self, Total};
use super::report::Report;
use super::table::Table;
use super::value::{Value, within};
use crate::scenario::{Direction, Fault, FaultKind};

const FAULT: Kind = Kind {
    name: "[[fault]]",
    keys: &["kind", "at", "until", "for", "to", "direction", "bandwidth", "backup", "by", "keep"],
    total: Total::Faults,
};
/// Each kind, with the keys that only it takes.
const KINDS: [(FaultKind, &[&str]); 14] = [
    (FaultKind::Cut { to: None, direction: Direction::Both }, &["to", "direction"]),
    (FaultKind::Slow { bits_per_second: 0 }, &["bandwidth"]),
    (FaultKind::Stop, &[]),
    (FaultKind::Crash, &[]),
    (FaultKind::PowerCut, &[]),
    (FaultKind::BitFlip, &[]),
    (FaultKind::JournalLoss { keep: None }, &["keep"]),
    (FaultKind::Revocation, &[]),
    (FaultKind::Restore { backup: Duration::ZERO }, &["backup"]),
    (FaultKind::Wipe, &[]),
    (FaultKind::Death, &[]),
    (FaultKind::DiskFull, &[]),
    (FaultKind::SyncFailure, &[]),
    (FaultKind::ClockStep { micros: 0 }, &["by"]),
];

/// A fault, and the offset at which the file defines it.
pub(super) type Written = (usize, Fault);

/// Adds the file's faults to the links' outages. They come back in the order of time.
pub(super) fn read(top: &mut Table<'_>, context: &Context, mut faults: Vec<Written>) -> Vec<Fault> {
    for_each_member(top, &FAULT, Some(&context.provider_list), |table, member| {
        faults.push((table.offset, read_one(table, member, context)?));
        Some(())
    });
    faults.sort_by_key(|(_, fault)| fault.at);
    check_overlaps(top.report, context, &faults);
    check_cores(top.report, context, &faults);
    faults.into_iter().map(|(_, fault)| fault).collect()
}

fn read_one(table: &Table<'_>, member: &Member<'_>, context: &Context) -> Option<Fault> {
    let at = table.need("at", "\"10s\"", |value| value.time(context.end));
    let kind = table.need("kind", "\"cut\"", |value| value.choice(&KINDS.map(|(kind, _)| (kind.name(), kind))))?;
    for (owner, keys) in KINDS.iter().filter(|(other, _)| *other != kind) {
        table.forbid(keys, format_args!("it belongs to a `{}`, not to a `{}`; remove it", owner.name(), kind.name()));
    }
    let until = at.and_then(|at| until(table, kind, at, context.end));
    let kind = match kind {
        FaultKind::Cut { direction, .. } => {
            let ways = [("both", Direction::Both), ("up", Direction::Up), ("down", Direction::Down)];
            let direction = table.get("direction", |value| value.choice(&ways)).unwrap_or(direction);
            FaultKind::Cut { to: context.provider_list.far_end(table, member)?, direction }
        }
        FaultKind::Slow { .. } => {
            FaultKind::Slow { bits_per_second: table.need("bandwidth", "\"64kbit/s\"", Value::bits_per_second)? }
        }
        FaultKind::Restore { .. } => {
            let backup = table.need("backup", "\"5s\"", |value| match value.duration()? {
                backup if at.is_none_or(|at| backup < at) => Ok(backup),
                _ => Err("the backup is taken at this time, so it must be before `at`".into()),
            })?;
            FaultKind::Restore { backup }
        }
        FaultKind::ClockStep { .. } => {
            FaultKind::ClockStep { micros: table.need("by", "\"-1h\"", |by| by.signed_micros(limits::CLOCK_STEP))? }
        }
        FaultKind::JournalLoss { .. } => {
            FaultKind::JournalLoss { keep: table.get("keep", |value| value.number(0.0..=1.0)) }
        }
        FaultKind::Revocation if context.provider_list.is_core(member.provider) => {
            table.error("kind", "a scenario can revoke only an edge; give a core a `death` or a `wipe`");
            return None;
        }
        plain => plain,
    };
    Some(Fault {
        provider: member.provider,
        kind,
        at: at?,
        until: until?,
        position: table.report.position(table.offset),
    })
}

fn until(table: &Table<'_>, kind: FaultKind, at: Duration, end: Duration) -> Option<Duration> {
    if matches!(kind, FaultKind::Death | FaultKind::ClockStep { .. }) {
        table.forbid(&["until", "for"], format_args!("a `{}` is for good; remove this", kind.name()));
        return Some(end);
    }
    let after_start = |until: Duration| match until > at || (until == at && kind.stops()) {
        true => within(until, end),
        false => Err(format!("the fault must end after it begins at {}; make this later", format_duration(at))),
    };
    if table.has("until") {
        table.forbid(&["for"], "`until` already says when the fault ends; keep one of the two");
        return table.get("until", |value| after_start(value.duration()?));
    }
    table.get_or("for", if kind.stops() { at } else { end }, |value| after_start(at + value.duration()?))
}

fn check_overlaps(report: &Report<'_>, context: &Context, faults: &[Written]) {
    let mut latest: Vec<Option<&Fault>> = vec![None; context.provider_list.providers.len()];
    let mut rekeyed = vec![Duration::ZERO; latest.len()];
    for (offset, fault) in faults.iter().filter(|(_, fault)| fault.kind.stops()) {
        match fault.kind {
            FaultKind::Wipe => rekeyed[fault.provider] = fault.until,
            FaultKind::Restore { backup } if backup < rekeyed[fault.provider] => report.add_once(*offset, || {
                "`backup`: it would bring back the key that a `wipe` replaced, which is refused; take it later".into()
            }),
            _ => {}
        }
        let is_in_the_way =
            |earlier: &&Fault| earlier.kind == FaultKind::Death || earlier.at == fault.at || earlier.until > fault.at;
        let Some(earlier) = latest[fault.provider].filter(is_in_the_way) else {
            latest[fault.provider] = Some(fault);
            continue;
        };
        report.add_once(*offset, || {
            let name = &context.provider_list.providers[fault.provider].name;
            let line = earlier.position.line;
            let at = format_duration(fault.at);
            let cause = earlier.kind.name();
            let fix = if earlier.kind == FaultKind::Death { "before" } else { "after" };
            format!("`at`: at {at}, `{name}` is already down from the `{cause}` on line {line}; move this {fix} that")
        });
    }
}

/// A core can invite unless it is dead, or is wiped and itself waits for an invite.
fn check_cores(report: &Report<'_>, Context { provider_list, .. }: &Context, faults: &[Written]) {
    let losses = || faults.iter().filter(|(_, fault)| matches!(fault.kind, FaultKind::Wipe | FaultKind::Death));
    let of_cores = || losses().map(|(_, fault)| fault).filter(|fault| provider_list.is_core(fault.provider));
    let gone: Vec<_> = of_cores().map(|fault| fault.at).collect();
    let mut back: Vec<_> = of_cores().filter(|fault| fault.kind == FaultKind::Wipe).map(|fault| fault.until).collect();
    back.sort();
    let cores = (0..provider_list.providers.len()).filter(|id| provider_list.is_core(*id)).count();
    for (offset, fault) in losses().filter(|_| cores > 0) {
        let (time, consequence) = match fault.kind {
            FaultKind::Wipe => (fault.until, "no living core could invite it again"),
            _ if provider_list.is_core(fault.provider) => (fault.at, "the network would have no living core"),
            _ => continue,
        };
        if cores + back.partition_point(|at| *at < time) <= gone.partition_point(|at| *at <= time) {
            let name = &provider_list.providers[fault.provider].name;
            let kind = fault.kind.name();
            let message = || format!("`kind`: after the `{kind}` of `{name}`, {consequence}; add a core that stays");
            report.add_once(*offset, message);
        }
    }
}
