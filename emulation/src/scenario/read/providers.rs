//! Reads the providers, puts each after its home, and finds them by name.

use std::collections::BTreeMap;
use std::time::Duration;

use hourglass_model::{ProviderName, excerpt, nearest};
use hourglass_provider::{ITEM_LIMIT_CEILING, Role};

use super::groups::{Kind, Member, for_each_member};
use super::limits::{self, Total};
use super::placeholders::Variables;
use super::report::Report;
use super::table::Table;
use super::value::Value;
use crate::scenario::{Provider, ProviderId};

const PROVIDER: Kind = Kind {
    name: "[[provider]]",
    keys: &[
        "name",
        "role",
        "home",
        "parent",
        "buffer_limit",
        "when_full",
        "retain",
        "max_disconnect",
        "max_item_size",
        "max_operators",
        "sync_time",
    ],
    total: Total::Providers,
};
/// Twice the longest name. Matching takes the product of the two lengths.
const MAX_GLOB_BYTES: usize = 128;

#[derive(Default)]
pub(super) struct ProviderList {
    pub(super) providers: Vec<Provider>,
    /// The variables that each provider was defined with.
    pub(super) variables: Vec<Variables>,
    ids: BTreeMap<String, ProviderId>,
    /// Whether every provider was read without an error. Only then is an unknown name an error of its own.
    is_complete: bool,
}

/// A provider's `home`, as it was written.
struct Home {
    pattern: String,
    offset: usize,
    /// The provider's place in its group.
    turn: usize,
}

impl ProviderList {
    pub(super) fn read(top: &mut Table<'_>) -> Self {
        let mut provider_list = Self::default();
        let mut homes = Vec::new();
        let mut parents = Vec::new();
        let offset = top.offset_of("provider");
        let errors_before = top.report.count();
        provider_list.is_complete = for_each_member(top, &PROVIDER, None, |table, member| {
            let home = table.get("home", Value::text);
            provider_list.add(table, member)?;
            parents.push(table.offset_of("parent"));
            homes.push(home.map(|pattern| Home { pattern, offset: table.offset_of("home"), turn: member.index }));
            Some(())
        });
        for (parent, offset) in
            provider_list.providers.iter().zip(parents).filter_map(|(it, at)| Some((it.parent.as_ref()?, at)))
        {
            if provider_list.is_complete
                && !provider_list.id(parent.as_str()).is_some_and(|id| provider_list.is_core(id))
            {
                top.report.add_once(offset, || format!("`parent`: `{parent}` is no core of the scenario; name one"));
            }
        }
        if provider_list.is_complete && provider_list.providers.is_empty() {
            top.report.add(offset, "the scenario has no providers; add a `[[provider]]` with a `name`".into());
            provider_list.is_complete = false;
        } else if top.report.count() == errors_before {
            provider_list.assign_homes(top.report, offset, &homes);
        }
        provider_list
    }

    fn add(&mut self, table: &Table<'_>, member: &Member<'_>) -> Option<()> {
        let name = table.need("name", "\"dispatch\"", Value::parse::<ProviderName>);
        let role = table.get("role", |value| value.choice(&[("core", Role::Core), ("edge", Role::Edge)]));
        let role = role.unwrap_or(if self.providers.is_empty() { Role::Core } else { Role::Edge });
        let max_disconnect = table.get("max_disconnect", |value| match value.duration()? {
            Duration::ZERO if role == Role::Edge => Err("only a core is never away; write a time above zero".into()),
            interval => Ok(interval),
        });
        let sync_time = table.get("sync_time", |value| value.duration_in(limits::SYNC_TIME));
        let retain = table.get("retain", Value::duration);
        let when_full = table.get("when_full", Value::parse);
        let buffer_limit = table.get("buffer_limit", |value| value.size(u64::MAX));
        let max_item_bytes = table.get("max_item_size", |value| Ok(value.size(ITEM_LIMIT_CEILING as u64)? as usize));
        let max_operators = table.get("max_operators", |value| Ok(value.whole(0..=u32::MAX.into())? as usize));
        let name = name?;
        let parent = table.get("parent", Value::parse);
        if self.ids.contains_key(name.as_str()) {
            let fix = if member.of > 1 { "put `{n}` or a variable of `each` in the name" } else { "rename one" };
            table.error("name", format_args!("there is already a provider `{name}`; {fix}"));
            return None;
        }
        self.ids.insert(name.to_string(), self.providers.len());
        self.variables.push(member.variables());
        let home = None;
        let sync_time = sync_time.unwrap_or(Duration::from_millis(1));
        let provider = Provider {
            name,
            role,
            home,
            parent,
            max_disconnect,
            retain,
            buffer_limit,
            when_full,
            max_item_bytes,
            max_operators,
            sync_time,
        };
        self.providers.push(provider);
        Some(())
    }

    /// Resolves each provider's home, and sorts each provider after its home. The founder is the first core that has no
    /// home.
    fn assign_homes(&mut self, report: &Report<'_>, offset: usize, written: &[Option<Home>]) -> Option<()> {
        let homes = written.iter().enumerate().map(|(id, home)| match home {
            Some(home) => self.resolve(report, id, home),
            None => Some(None),
        });
        let homes = homes.collect::<Vec<_>>().into_iter().collect::<Option<Vec<_>>>()?;
        let Some(founder) = (0..homes.len()).find(|id| self.is_core(*id) && homes[*id].is_none()) else {
            report.add(offset, "nobody founds the network; give one provider `role = \"core\"` and no `home`".into());
            return None;
        };
        let mut places = vec![None; homes.len()];
        let mut placed = 0..;
        places[founder] = placed.next();
        for first in 0..homes.len() {
            let chain = std::iter::successors(Some(first), |id| homes[*id]).take_while(|id| places[*id].is_none());
            let chain: Vec<_> = chain.take(homes.len() + 1).collect();
            if let Some(&id) = chain.get(homes.len()) {
                let name = &self.providers[id].name;
                let message = format!("`home`: the homes of `{name}` lead back to it; let one of them be the founder");
                report.add(written[id].as_ref()?.offset, message);
                return None;
            }
            for id in chain.into_iter().rev() {
                places[id] = placed.next();
            }
        }
        let places: Vec<ProviderId> = places.into_iter().flatten().collect();
        let mut all: Vec<_> = self.providers.drain(..).zip(self.variables.drain(..)).enumerate().collect();
        all.sort_by_key(|(id, _)| places[*id]);
        for (id, (provider, variables)) in all {
            let home = (id != founder).then(|| places[homes[id].unwrap_or(founder)]);
            self.providers.push(Provider { home, ..provider });
            self.variables.push(variables);
        }
        for id in self.ids.values_mut() {
            *id = places[*id];
        }
        Some(())
    }

    /// Picks the home among the cores that match, in turn within a group. A core that is picked as its own home has
    /// none.
    fn resolve(&self, report: &Report<'_>, id: ProviderId, home: &Home) -> Option<Option<ProviderId>> {
        let mut cores = self.matching(report, home.offset, "home", home.pattern.trim())?;
        cores.retain(|core| self.is_core(*core));
        if cores.is_empty() {
            let message = || format!("`home`: `{}` is no core, and only a core invites; name a core", home.pattern);
            report.add_once(home.offset, message);
            return None;
        }
        Some(Some(cores[home.turn % cores.len()]).filter(|core| *core != id))
    }

    pub(super) fn is_core(&self, id: ProviderId) -> bool {
        self.providers[id].role == Role::Core
    }

    pub(super) fn id(&self, name: &str) -> Option<ProviderId> {
        self.ids.get(name).copied()
    }

    /// The error for an unknown provider, unless an earlier error may be the cause.
    pub(super) fn unknown(&self, name: &str) -> Option<String> {
        let fix = match nearest(name, self.ids.keys().map(String::as_str)) {
            Some(near) => format!("did you mean `{near}`?"),
            None => "name one `[[provider]]`".into(),
        };
        self.is_complete.then(|| format!("there is no provider `{}`; {fix}", excerpt(name)))
    }

    /// The provider that a table's `to` names. `None` if `to` is invalid, or names this member of a group itself.
    pub(super) fn far_end(&self, table: &Table<'_>, member: &Member<'_>) -> Option<Option<ProviderId>> {
        let Some(name) = table.get_or("to", None, |value| value.text().map(Some))? else { return Some(None) };
        match self.id(name.trim()) {
            Some(id) if id != member.provider => return Some(Some(id)),
            Some(_) if member.has_siblings => {}
            Some(_) => table.error("to", format_args!("`{}` is the provider itself; name another", name.trim())),
            None => table.error("to", self.unknown(&name)?),
        }
        None
    }

    /// The providers that match a glob. If there are none, reports an error for the key at `offset`.
    pub(super) fn matching(&self, report: &Report<'_>, offset: usize, key: &str, glob: &str) -> Option<Vec<usize>> {
        if let Some(id) = self.id(glob) {
            return Some(vec![id]);
        }
        let is_glob = glob.contains(['*', '?']) && glob.len() <= MAX_GLOB_BYTES;
        if is_glob {
            report.spend(offset, Total::Comparisons, (self.providers.len() * glob.len().div_ceil(8)) as u64)?;
        }
        let fits = |id: &usize| is_glob && fits(glob.as_bytes(), self.providers[*id].name.as_str().as_bytes());
        let ids: Vec<_> = (0..self.providers.len()).filter(fits).collect();
        if ids.is_empty() && self.is_complete {
            report.add_once(offset, || match is_glob {
                true => format!("`{key}`: `{}` matches no provider; `*` is any text, `?` one letter", excerpt(glob)),
                false => format!("`{key}`: {}", self.unknown(glob).unwrap_or_default()),
            });
        }
        Some(ids).filter(|ids| !ids.is_empty())
    }
}

fn fits(mut glob: &[u8], mut name: &[u8]) -> bool {
    // What follows the latest `*`, and the part of the name that it has not yet taken.
    let mut retry: Option<(&[u8], &[u8])> = None;
    loop {
        match (glob, name, retry) {
            ([], [], _) => return true,
            ([b'*', rest @ ..], ..) => {
                glob = rest;
                retry = Some((rest, name));
            }
            ([wanted, rest @ ..], [found, left @ ..], _) if wanted == found || *wanted == b'?' => {
                glob = rest;
                name = left;
            }
            (.., Some((rest, [_, left @ ..]))) => {
                glob = rest;
                name = left;
                retry = Some((rest, left));
            }
            _ => return false,
        }
    }
}
