//! Recordings of a bedside monitor, as readings to publish.

use serde_json::{Number, Value};

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
#[error("line {line} of a recording is not five numbers: time, heart rate, pulse, respiration and SpO2")]
pub struct VitalsError {
    line: usize,
}

/// Each row of a BIDMC `Numerics` table, which has one for each second, as a JSON object. `NaN` becomes null.
pub fn vital_signs(csv: &str) -> Result<Vec<String>, VitalsError> {
    let rows = (1..).zip(csv.lines()).skip(1).filter(|(_, row)| !row.trim().is_empty());
    rows.enumerate().map(|(second, (line, row))| reading(second, row).ok_or(VitalsError { line })).collect()
}

fn reading(second: usize, row: &str) -> Option<String> {
    let value = |cell: &str| match cell.trim() {
        "NaN" => Some(Value::Null),
        number => number.parse::<Number>().ok().map(Value::Number),
    };
    let [_, hr, pulse, resp, spo2] = &row.split(',').map(value).collect::<Option<Vec<_>>>()?[..] else { return None };
    Some(format!(r#"{{"second":{second},"hr":{hr},"pulse":{pulse},"resp":{resp},"spo2":{spo2}}}"#))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_missing_value_is_null_and_a_bad_row_is_named() {
        let table = "Time [s], HR, PULSE, RESP, SpO2\r\n-0,126,NaN,16,99\r\n\r\n";
        assert_eq!(vital_signs(table).unwrap(), [r#"{"second":0,"hr":126,"pulse":null,"resp":16,"spo2":99}"#]);
        assert_eq!(vital_signs(&format!("{table}1,126\n")), Err(VitalsError { line: 4 }));
    }
}
