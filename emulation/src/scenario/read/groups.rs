//! Writes out a `[[table]]` once for each of its `count`, its `each` and its providers.

use std::collections::BTreeSet;

use super::limits::Total;
use super::placeholders::{Scope, Variables};
use super::providers::ProviderList;
use super::table::Table;
use super::value::{Entry, Read, Value};
use crate::scenario::ProviderId;

/// One kind of `[[table]]`.
pub(super) struct Kind {
    /// The heading, with its brackets.
    pub(super) name: &'static str,
    /// Beside `provider`, `count` and `each`.
    pub(super) keys: &'static [&'static str],
    /// The limit that each member counts against.
    pub(super) total: Total,
}

/// One repetition of a table.
pub(super) struct Member<'a> {
    /// Meaningless in a `[[provider]]`.
    pub(super) provider: ProviderId,
    /// Whether the table's `provider` names others too.
    pub(super) has_siblings: bool,
    pub(super) index: usize,
    pub(super) of: usize,
    scope: Scope<'a>,
}

impl Member<'_> {
    pub(super) fn variables(&self) -> Variables {
        self.scope.variables()
    }
}

/// Calls `read` with each member of each table of a kind, and says whether none was left out.
/// `provider_list` is `None` for the providers themselves.
pub(super) fn for_each_member(
    top: &mut Table<'_>,
    kind: &Kind,
    provider_list: Option<&ProviderList>,
    mut read: impl FnMut(&Table<'_>, &Member<'_>) -> Option<()>,
) -> bool {
    let key = kind.name.trim_matches(['[', ']']);
    let Some(Entry { value, offset, .. }) = top.take(key) else { return true };
    let tables = match value {
        Value::List(tables) => tables,
        table @ Value::Table(..) => {
            let fix = format!("write `{}`, with two brackets, since there may be several", kind.name);
            top.error_at(offset, key, fix);
            vec![table]
        }
        other => vec![other],
    };
    let keys = [&["provider"][..usize::from(provider_list.is_some())], kind.keys, &["count", "each"]].concat();
    let mut is_complete = true;
    for table in tables.into_iter().take_while(|_| !top.report.is_closed()) {
        let Value::Table(entries, start) = table else {
            top.error_at(offset, key, format_args!("write a table under the heading `{}`", kind.name));
            return false;
        };
        let table = Table::new(top.report, kind.name, start, entries, &keys);
        is_complete &= expand(table, kind.total, provider_list, &mut read).is_some();
    }
    is_complete
}

fn expand(
    mut table: Table<'_>,
    total: Total,
    provider_list: Option<&ProviderList>,
    read: &mut impl FnMut(&Table<'_>, &Member<'_>) -> Option<()>,
) -> Option<()> {
    let report = table.report;
    let offset = table.offset;
    let count = table.get_or("count", 1, |value| value.whole(1..=total.limit().0));
    let rows = table.get_or("each", vec![Vec::new()], |value| value.list(|row| variables(row, table.has("count"))));
    let count = count? as usize;
    let rows = rows?;
    let is_counted = table.take("count").is_some();
    let has_rows = table.take("each").is_some();
    let own = |n: usize| Vec::from_iter(is_counted.then(|| ("n".to_owned(), Value::Integer(n as i128))));

    let mut members = Vec::new();
    for (n, row) in (1..=count).flat_map(|n| (0..rows.len()).map(move |row| (n, row))) {
        let scope = Scope { report, offset, row: &rows[row], own: &own(n), inherited: &[] };
        let providers =
            provider_list.map_or(Some(vec![0]), |provider_list| providers_of(&table, &scope, provider_list))?;
        table.spend(total, providers.len() as u64)?;
        members.extend(providers.iter().map(|provider| (n, row, *provider, providers.len() > 1)));
    }
    table.take("provider");

    let written = std::mem::take(&mut table.entries);
    let errors_before = report.count();
    let mut outcome = Some(());
    for (index, &(n, row, provider, has_siblings)) in members.iter().enumerate() {
        let mut own = own(n);
        let known = provider_list
            .map(|provider_list| (&provider_list.providers[provider].name, &provider_list.variables[provider][..]));
        own.extend(known.map(|(name, _)| ("provider".into(), Value::Text(name.to_string()))));
        let inherited = known.map_or(&[][..], |(_, variables)| variables);
        let scope = Scope { report, offset, row: &rows[row], own: &own, inherited };
        let labels = [
            known.map(|(name, _)| format!("`{name}`")),
            is_counted.then(|| format!("n = {n}")),
            has_rows.then(|| format!("entry {} of `each`", row + 1)),
        ];
        table.member = labels.into_iter().flatten().collect::<Vec<_>>().join(", ");
        table.entries.clear();
        for entry in &written {
            let filled = scope.fill_entry(entry).map_err(|cause| table.error_at(entry.offset, &entry.key, cause));
            table.entries.push(filled.unwrap_or_else(|()| entry.with(Value::Invalid)));
        }
        outcome = outcome.and(read(&table, &Member { provider, has_siblings, index, of: members.len(), scope }));
        table.is_quiet = report.count() > errors_before;
        // The rest of a group of providers is still read after an error, since other tables name them.
        if report.is_closed() || (table.is_quiet && provider_list.is_some()) {
            return None;
        }
    }
    outcome
}

fn providers_of(table: &Table<'_>, scope: &Scope<'_>, provider_list: &ProviderList) -> Option<Vec<ProviderId>> {
    let entry = table.need("provider", "\"NAME\"", |_| Ok(())).and(table.entry("provider"))?;
    let patterns = scope.fill_entry(entry).and_then(|entry| {
        entry.value.list(|value| value.to_text().map_or_else(|| value.is_not("a name, a glob or a list of them"), Ok))
    });
    let mut providers = Vec::new();
    let mut seen = BTreeSet::new();
    for pattern in patterns.map_err(|cause| table.error("provider", cause)).ok()? {
        let matches = provider_list.matching(table.report, entry.offset, "provider", pattern.trim())?;
        providers.extend(matches.into_iter().filter(|provider| seen.insert(*provider)));
    }
    Some(providers)
}

fn variables(row: &Value, is_counted: bool) -> Read<Vec<Entry>> {
    let Value::Table(entries, _) = row else { return row.is_not("a list of tables, such as [{ unit = \"a\" }]") };
    if is_counted && entries.iter().any(|entry| entry.key == "n") {
        return Err("`count` already defines `n`; give this variable another name".into());
    }
    let mut entries = entries.clone();
    entries.sort_by(|left, right| left.key.cmp(&right.key));
    Ok(entries)
}
