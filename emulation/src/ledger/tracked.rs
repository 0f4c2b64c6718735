//! Compares a tracked query's last rows with those that it gives over all the accepted readings in one place. Each
//! number that has an absolute error must match the reference to within the sum of the two errors.

use std::collections::BTreeMap;

use hourglass_client::Item;
use hourglass_model::excerpt;
use hourglass_model::operator::Row;
use serde_json::Value;

/// Entries of a histogram, heavy hitters or wavelets are compared where both sides have them.
fn agree(given: &Value, due: &Value, error: f64) -> bool {
    let split = |entry: &Value| {
        let mut entry = entry.as_object()?.clone();
        let figure = entry.remove("count").or_else(|| entry.remove("value"))?;
        Some((Value::Object(entry).to_string(), figure))
    };
    match (given, due) {
        (Value::Array(given), Value::Array(due)) if due.iter().all(Value::is_object) => {
            let due = BTreeMap::from_iter(due.iter().filter_map(split));
            given.iter().filter_map(split).all(|(key, own)| due.get(&key).is_none_or(|due| agree(&own, due, error)))
        }
        (Value::Array(given), Value::Array(due)) => given.iter().zip(due).all(|(given, due)| agree(given, due, error)),
        _ => given.as_f64().zip(due.as_f64()).map_or(given == due, |(one, other)| (one - other).abs() <= error + 1e-6),
    }
}

/// Describes the first expected row that never came, or is out of bounds. `keys` are the columns that tell groups
/// apart.
pub(super) fn first_mismatch(given: &[&Item], due: &[Row], keys: &[String]) -> Option<String> {
    let group = |row: &Value| Vec::from_iter(keys.iter().map(|key| row[key].to_string()));
    let parsed = |json: &[u8]| serde_json::from_slice::<Value>(json).unwrap_or_default();
    let given = given.iter().map(|item| (parsed(item.data.to_string().as_bytes()), *item));
    let last = BTreeMap::from_iter(given.map(|(row, item)| (group(&row), (row, item))));
    due.iter().find_map(|due| {
        let row = parsed(&due.json);
        let Some((own, item)) = last.get(&group(&row)) else { return Some(format!("never got a row like {row}")) };
        let mut errors = due.marks.bound.iter().flat_map(|bound| &bound.absolute);
        let holds = errors.all(|(name, it)| agree(&own[name], &row[name], it + item.error.get(name).unwrap_or(&0.0)));
        let own = excerpt(&own.to_string());
        let row = excerpt(&row.to_string());
        match item.missing.first() {
            Some(producer) => Some(format!("never heard the last of {producer}")),
            None => {
                (!holds).then(|| format!("ended with {own} give or take {:?}, and the readings give {row}", item.error))
            }
        }
    })
}
