//! The real `sqlite3`, as the judge of what a query's rows are.

use std::io::Write;
use std::process::{Command, Stdio};

use serde_json::Value;

/// Whether `sqlite3` is installed. If not, prints that the test is skipped.
pub fn is_installed() -> bool {
    let is_installed = Command::new("sqlite3").arg("-version").output().is_ok();
    if !is_installed {
        assert!(std::env::var_os("HOURGLASS_NO_SKIPS").is_none(), "sqlite3 is not installed");
        // The test harness would swallow `eprintln!`.
        let test = std::thread::current().name().unwrap_or_default().to_owned();
        _ = writeln!(std::io::stderr(), "skipped {test}: sqlite3 is not installed");
    }
    is_installed
}

/// The rows of all of a script's SELECTs.
pub fn rows(script: &str) -> Vec<Value> {
    let mut file = tempfile::tempfile().unwrap();
    write!(file, "PRAGMA case_sensitive_like = ON;\n{script}").unwrap();
    std::io::Seek::rewind(&mut file).unwrap();
    let output =
        Command::new("sqlite3").args(["-json", "-bail", ":memory:"]).stdin(Stdio::from(file)).output().unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    serde_json::Deserializer::from_slice(&output.stdout).into_iter::<Vec<Value>>().flat_map(Result::unwrap).collect()
}

pub fn literal(value: &Value) -> String {
    value.as_str().map_or_else(|| value.to_string(), |text| format!("'{}'", text.replace('\'', "''")))
}

/// Floats may differ in their last digits, and `2` is `2.0`.
pub fn are_alike(one: &Value, other: &Value) -> bool {
    match (one, other) {
        (Value::Number(one), Value::Number(other)) => {
            let [one, other] = [one, other].map(|number| number.as_f64().unwrap());
            (one - other).abs() <= 1e-5 + 1e-10 * one.abs()
        }
        (Value::Object(one), Value::Object(other)) => {
            one.len() == other.len()
                && one.iter().all(|(key, value)| other.get(key).is_some_and(|it| are_alike(value, it)))
        }
        _ => one == other,
    }
}
