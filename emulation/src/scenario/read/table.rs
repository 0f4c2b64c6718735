//! Typed access to the keys of one table. An invalid value is reported at its key, and then reads as absent.

use std::fmt::Display;

use hourglass_model::{excerpt, nearest};

use super::PLAIN_KEYS;
use super::limits::Total;
use super::report::Report;
use super::value::{Entry, Read, Value};

pub(super) struct Table<'a> {
    pub(super) report: &'a Report<'a>,
    /// The table's name in messages.
    pub(super) name: &'static str,
    pub(super) offset: usize,
    pub(super) entries: Vec<Entry>,
    /// Which member of its group this is, for errors in a value that depends on the member.
    pub(super) member: String,
    /// Set once an earlier member of the group has had an error, so that the error is not repeated for each member.
    pub(super) is_quiet: bool,
}

impl<'a> Table<'a> {
    /// Reports the keys that are unknown or repeated. A misspelled key is then read as the one that was meant.
    pub(super) fn new(
        report: &'a Report<'a>,
        name: &'static str,
        offset: usize,
        written: Vec<Entry>,
        keys: &[&str],
    ) -> Self {
        let mut table = Self { report, name, offset, entries: Vec::new(), member: String::new(), is_quiet: false };
        let mut typos = Vec::new();
        for entry in written.into_iter().take_while(|_| !report.is_closed()) {
            let key = entry.key.to_ascii_lowercase().replace('-', "_");
            if table.has(&key) {
                report.add(entry.offset, format!("`{}`: it is set twice; keep one", entry.key));
            } else if keys.contains(&&*key) {
                table.entries.push(Entry { key, ..entry });
            } else {
                let near = nearest(&key, keys.iter().copied());
                let fix = match near {
                    Some(near) => format!("did you mean `{near}`?"),
                    None if PLAIN_KEYS.contains(&&*key) && !keys.contains(&"for") => {
                        "if it is the scenario's, move it above the first table".into()
                    }
                    None => format!("its keys are `{}`", keys.join("`, `")),
                };
                report.add(entry.offset, format!("{name} has no key `{}`; {fix}", excerpt(&entry.key)));
                typos.extend(near.map(|near| Entry { key: near.into(), ..entry }));
            }
        }
        for typo in typos {
            if !table.has(&typo.key) {
                table.entries.push(typo);
            }
        }
        table
    }

    pub(super) fn entry(&self, key: &str) -> Option<&Entry> {
        self.entries.iter().find(|entry| entry.key == key)
    }

    pub(super) fn take(&mut self, key: &str) -> Option<Entry> {
        Some(self.entries.remove(self.entries.iter().position(|entry| entry.key == key)?))
    }

    pub(super) fn has(&self, key: &str) -> bool {
        self.entry(key).is_some()
    }

    /// The offset of the key, or of the table if it lacks the key.
    pub(super) fn offset_of(&self, key: &str) -> usize {
        self.entry(key).map_or(self.offset, |entry| entry.offset)
    }

    pub(super) fn error(&self, key: &str, cause: impl Display) {
        self.error_at(self.offset_of(key), key, cause);
    }

    pub(super) fn error_at(&self, offset: usize, key: &str, cause: impl Display) {
        let varies = self.entry(key).is_some_and(|entry| entry.is_filled) && !self.member.is_empty();
        let member = if varies { format!(" (for {})", self.member) } else { String::new() };
        if !self.is_quiet {
            self.report.add(offset, format!("`{key}`{member}: {cause}"));
        }
    }

    pub(super) fn get<T>(&self, key: &str, mut read: impl FnMut(&Value) -> Read<T>) -> Option<T> {
        let entry = self.entry(key).filter(|entry| !matches!(entry.value, Value::Invalid))?;
        // `"{n}"` has become a number, which must still do where a text is wanted.
        let outcome = read(&entry.value).or_else(|cause| match entry.value.to_text() {
            Some(text) if entry.is_filled => read(&Value::Text(text)).map_err(|_| cause),
            _ => Err(cause),
        });
        outcome.map_err(|cause| self.error(key, cause)).ok()
    }

    /// Like `get`, but an absent key gives `default`, so `None` means an invalid value.
    pub(super) fn get_or<T>(&self, key: &str, default: T, read: impl FnMut(&Value) -> Read<T>) -> Option<T> {
        if self.has(key) { self.get(key, read) } else { Some(default) }
    }

    pub(super) fn need<T>(&self, key: &str, example: &str, read: impl FnMut(&Value) -> Read<T>) -> Option<T> {
        if !self.has(key) {
            self.error(key, format_args!("{} needs it; add a line such as `{key} = {example}`", self.name));
        }
        self.get(key, read)
    }

    /// Reports each of these keys that is there.
    pub(super) fn forbid(&self, keys: &[&str], reason: impl Display) {
        for key in keys.iter().filter(|key| self.has(key)) {
            self.error(key, &reason);
        }
    }

    pub(super) fn inner(&self, key: &str, name: &'static str, keys: &[&str]) -> Option<Table<'a>> {
        let entries = self.get(key, |value| match value {
            Value::Table(entries, _) => Ok(entries.clone()),
            other => other.is_not(format_args!("one table, {name}, with `{}`", keys.join("` and `"))),
        })?;
        Some(Table::new(self.report, name, self.offset_of(key), entries, keys))
    }

    pub(super) fn spend(&self, total: Total, amount: u64) -> Option<()> {
        self.report.spend(self.offset, total, amount)
    }
}
