//! Puts variables in the place of `{NAME}`.

use hourglass_model::{excerpt, nearest};

use super::limits::Total;
use super::report::Report;
use super::value::{Entry, Read, Value};

/// What a value costs beside its text, roughly as in memory.
const VALUE_BYTES: usize = 32;

pub(super) type Variables = Vec<(String, Value)>;

/// The variables of one member of a group. Where two have one name, the earlier here counts.
#[derive(Clone, Copy)]
pub(super) struct Scope<'a> {
    pub(super) report: &'a Report<'a>,
    /// The offset of the table.
    pub(super) offset: usize,
    /// An entry of `each`, sorted by name. Its values may hold placeholders for the other variables.
    pub(super) row: &'a [Entry],
    pub(super) own: &'a [(String, Value)],
    /// Sorted by name.
    pub(super) inherited: &'a [(String, Value)],
}

/// What a text is read as afterwards.
#[derive(Clone, Copy, PartialEq)]
enum Language {
    Plain,
    Condition,
    Hcdl,
}

impl Scope<'_> {
    pub(super) fn fill_entry(&self, entry: &Entry) -> Read<Entry> {
        let language = match &*entry.key {
            "where" => Language::Condition,
            "hcdl" => Language::Hcdl,
            _ => Language::Plain,
        };
        let mut is_filled = false;
        let value = self.fill(&entry.value, Some(language), &mut is_filled)?;
        Ok(Entry { is_filled, ..entry.with(value) })
    }

    /// All but the inherited, sorted by name. One that cannot be filled is reported where it is written.
    pub(super) fn variables(&self) -> Variables {
        let mut variables = self.own.to_vec();
        for Entry { key, offset, .. } in self.row {
            match self.value_of(key) {
                Ok(value) => variables.push((key.clone(), value)),
                Err(cause) => self.report.add_once(*offset, || format!("`{}`: {cause}", excerpt(key))),
            }
        }
        variables.sort_by(|left, right| left.0.cmp(&right.0));
        variables
    }

    /// Fills in the placeholders of a value. Without a language, the value is copied as it is.
    fn fill(&self, value: &Value, language: Option<Language>, is_filled: &mut bool) -> Read<Value> {
        self.spend(VALUE_BYTES + if let Value::Text(text) = value { text.len() } else { 0 })?;
        let mut inner = |value| self.fill(value, language.and(Some(Language::Plain)), is_filled);
        Ok(match (value, language) {
            (Value::Text(text), Some(language)) if text.contains('{') || text.contains('}') => {
                self.fill_text(text, language, is_filled)?
            }
            (Value::List(list), _) => Value::List(list.iter().map(inner).collect::<Read<_>>()?),
            (Value::Table(entries, offset), _) => {
                self.spend(entries.iter().map(|entry| VALUE_BYTES + entry.key.len()).sum())?;
                let entries = entries.iter().map(|entry| Ok(entry.with(inner(&entry.value)?)));
                Value::Table(entries.collect::<Read<_>>()?, *offset)
            }
            (other, _) => other.clone(),
        })
    }

    fn fill_text(&self, text: &str, language: Language, is_filled: &mut bool) -> Read<Value> {
        let mut filled = String::new();
        let mut rest = text;
        while let Some(brace) = rest.find(['{', '}']) {
            filled += &rest[..brace];
            rest = &rest[brace..];
            if rest.starts_with("{{") || rest.starts_with("}}") {
                filled += &rest[..1];
                rest = &rest[2..];
                continue;
            }
            let Some((name, after)) = rest.strip_prefix('{').and_then(|inner| inner.split_once('}')) else {
                return Err(format!("a `{0}` has no partner; for the brace itself, write `{0}{0}`", &rest[..1]));
            };
            let value = self.value_of(name.trim())?;
            *is_filled = true;
            if name.len() + 2 == text.len() {
                return Ok(value);
            }
            filled += &as_part(&value, language).map_err(|cause| format!("`{{{}}}` {cause}", excerpt(name)))?;
            rest = after;
        }
        Ok(Value::Text(filled + rest))
    }

    fn value_of(&self, name: &str) -> Read<Value> {
        if let Ok(index) = self.row.binary_search_by(|entry| entry.key.as_str().cmp(name)) {
            return Scope { row: &[], ..*self }.fill(&self.row[index].value, Some(Language::Plain), &mut false);
        }
        let inherited = || self.inherited.get(self.inherited.binary_search_by(|(key, _)| (**key).cmp(name)).ok()?);
        if let Some((_, value)) = self.own.iter().find(|(key, _)| key == name).or_else(inherited) {
            return self.fill(value, None, &mut false);
        }
        let others = self.own.iter().chain(self.inherited).map(|(key, _)| key);
        let known = self.row.iter().map(|entry| &entry.key).chain(others).take(100).map(String::as_str);
        let fix = match nearest(&excerpt(name), known) {
            _ if name == "n" => "give the table a `count`".into(),
            Some(near) if name.len() > 1 => format!("did you mean `{{{}}}`?", excerpt(near)),
            _ => "define it in `each`, or write `{{` and `}}` for the braces themselves".into(),
        };
        Err(format!("there is no variable for `{{{}}}`; {fix}", excerpt(name)))
    }

    fn spend(&self, bytes: usize) -> Read<()> {
        // The message can be empty, since the report takes no more errors once a limit has been passed.
        self.report.spend(self.offset, Total::ExpandedBytes, bytes as u64).ok_or_else(String::new)
    }
}

impl Entry {
    pub(super) fn with(&self, value: Value) -> Entry {
        Entry { key: self.key.clone(), span: self.span.clone(), value, ..*self }
    }
}

fn as_part(value: &Value, language: Language) -> Read<String> {
    let text = value.to_text().ok_or("is no text or number, so it cannot be a part of a text; let it stand alone")?;
    match language {
        Language::Plain => Ok(text),
        _ if text.contains(['\'', '"']) => {
            Err(format!("is `{}`, whose quote would end the text around it; remove the quote", excerpt(&text)))
        }
        Language::Condition => Ok(text),
        Language::Hcdl => Ok(text.replace('&', "&amp;").replace('<', "&lt;").replace('>', "&gt;")),
    }
}
