//! Reads the moves and the drains.

use hourglass_model::{excerpt, format_duration, nearest};

use super::Context;
use super::groups::{Kind, for_each_member};
use super::limits::Total;
use super::table::Table;
use super::value::{Value, within};
use crate::scenario::{Circuit, Drain, Move};

const MOVE: Kind = Kind { name: "[[move]]", keys: &["circuit", "operator", "to", "at"], total: Total::Moves };
const DRAIN: Kind = Kind { name: "[[drain]]", keys: &["at", "until"], total: Total::Moves };

pub(super) fn read(top: &mut Table<'_>, Context { provider_list, end }: &Context, circuits: &[Circuit]) -> Vec<Move> {
    // A circuit that had an error is not among `circuits`.
    let mut moves = Vec::new();
    let has_all_circuits = top.report.count() == 0;
    for_each_member(top, &MOVE, Some(provider_list), |table, member| {
        let own = || circuits.iter().enumerate().filter(|(_, circuit)| circuit.provider == member.provider);
        let name = table.need("circuit", "\"dashboard\"", Value::text);
        let operator = table.need("operator", "\"average\"", Value::text);
        let to = table.need("to", "\"core-2\"", Value::text);
        let at = table.need("at", "\"10s\"", |value| value.time(*end))?;
        let name = name?;
        let to = to?;
        let Some(to) = provider_list.id(to.trim()) else {
            table.error("to", provider_list.unknown(&to)?);
            return None;
        };
        let Some((circuit, found)) = own().find(|(_, circuit)| circuit.name == name) else {
            let near = nearest(&name, own().map(|(_, circuit)| circuit.name.as_str()));
            let fix =
                near.map_or("`provider` is where its consumer is".into(), |near| format!("did you mean `{near}`?"));
            let owner = &provider_list.providers[member.provider].name;
            let name = excerpt(&name);
            table.error("circuit", has_all_circuits.then(|| format!("`{owner}` has no circuit `{name}`; {fix}"))?);
            return None;
        };
        if at < found.at {
            table.error(
                "at",
                format_args!("the circuit is opened only at {}; move it later", format_duration(found.at)),
            );
        }
        moves.push(Move { circuit, operator: operator?, to, at });
        Some(())
    });
    moves.sort_by_key(|one| one.at);
    moves
}

pub(super) fn read_drains(top: &mut Table<'_>, Context { provider_list, end }: &Context) -> Vec<Drain> {
    let mut drains = Vec::new();
    for_each_member(top, &DRAIN, Some(provider_list), |table, member| {
        let at = table.need("at", "\"10s\"", |value| value.time(*end))?;
        let until = table.get_or("until", *end, |value| match value.duration()? {
            until if until > at => within(until, *end),
            _ => Err(format!("the drain must end after it begins at {}; make this later", format_duration(at))),
        })?;
        drains.push(Drain { provider: member.provider, at, until });
        Some(())
    });
    drains
}
