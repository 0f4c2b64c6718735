//! The real recordings in `../shared/data`, each checked against a plain reading of its own quirks.

use serde_json::{Map, json};

use super::*;

const RFID_COLUMNS: &str = "time,frontal,vertical,lateral,antenna,rssi,phase,frequency,activity";

/// The data files of a folder. None if it is not there.
fn files_of(folder: &str) -> Vec<PathBuf> {
    let Ok(entries) = Path::new(env!("CARGO_MANIFEST_DIR")).join("../shared/data").join(folder).read_dir() else {
        eprintln!("skipped: ../shared/data/{folder} is not there");
        return Vec::new();
    };
    entries.map(|entry| entry.unwrap().path()).filter(|path| !path.ends_with("LICENSE.txt")).collect()
}

/// Each item's event time and payload.
#[track_caller]
fn published(desk: &Desk, path: &Path, flags: &[&str]) -> Vec<(String, Value)> {
    let name = path.file_name().unwrap().to_str().unwrap();
    stdout_of(desk.solo.run(&[&["publish", name, path.to_str().unwrap()], flags].concat()));
    desk.items(name).into_iter().map(|(time, payload)| (time, serde_json::from_str(&payload).unwrap())).collect()
}

/// For a table of only numbers and `NaN`.
fn rows_of(table: &str) -> Vec<Value> {
    let mut lines = table.lines().map(|line| line.split([',', '\t']).map(str::trim));
    let names: Vec<_> = lines.next().unwrap().collect();
    let value = |cell: &str| serde_json::from_str(&cell.replace("NaN", "null")).unwrap();
    lines.map(|cells| Map::from_iter(names.iter().map(ToString::to_string).zip(cells.map(value))).into()).collect()
}

#[track_caller]
fn assert_timed_rows(items: Vec<(String, Value)>, table: &str, time_field: &str) {
    for (time, row) in &items {
        let micros = (row[time_field].as_f64().unwrap() * 1e6).round() as i64;
        assert_eq!(time.parse(), Ok(hourglass_model::Timestamp::from_micros(micros)));
    }
    assert!(items.into_iter().map(|(_, row)| row).eq(rows_of(table)));
}

#[test]
fn the_telosb_readings_publish_from_csv_json_and_text() {
    let desk = Desk::new();
    for path in files_of("telosb") {
        let text = fs::read_to_string(&path).unwrap();
        let wanted = match path.extension().unwrap().to_str().unwrap() {
            "json" => serde_json::from_str(&text).unwrap(),
            _ => rows_of(&text.replace(' ', "\t")),
        };
        assert!(matches!(wanted.len(), 4690 | 18_760));
        assert!(published(&desk, &path, &[]).into_iter().map(|(_, row)| row).eq(wanted), "{path:?}");
    }
}

#[test]
fn the_vital_signs_publish_with_their_relative_times() {
    let desk = Desk::new();
    for path in files_of("vitals") {
        let items = published(&desk, &path, &["--time-field", "Time [s]"]);
        assert_timed_rows(items, &fs::read_to_string(path).unwrap(), "Time [s]");
    }
}

#[test]
fn the_rfid_reads_are_refused_without_their_columns_and_publish_with_them() {
    let desk = Desk::new();
    for path in files_of("rfid") {
        assert_refused(desk.solo.run(&["publish", "t", path.to_str().unwrap()]), &["line 1", "no header", "--columns"]);
        let items = published(&desk, &path, &["--columns", RFID_COLUMNS, "--time-field", "time"]);
        assert_timed_rows(items, &format!("{RFID_COLUMNS}\n{}", fs::read_to_string(path).unwrap()), "time");
    }
}

#[test]
fn the_hospitals_publish_with_their_line_breaks_and_nulls() {
    let desk = Desk::new();
    for path in files_of("hospitals") {
        let rows: Vec<_> = published(&desk, &path, &[]).into_iter().map(|(_, row)| row).collect();
        let location = "170 MORTON ST\nROSLINDALE, MA 02130\n(42.30025000839615, -71.10737910445549)";
        let first = json!({
            "NAME": "Lemuel Shattuck Hospital", "AD": "170 MORTON ST", "ZIPCODE": 2130, "NEIGH": "ROSLINDALE",
            "XCOORD": 71106033, "YCOORD": 42300022, "Location": location,
        });
        assert_eq!((rows.len(), &rows[0]), (26, &first));
        assert_eq!(rows.iter().filter(|row| row["XCOORD"].is_null() && row["YCOORD"].is_null()).count(), 2);
        assert!(rows.iter().all(|row| row["Location"].as_str().unwrap().lines().count() == 3));
    }
}
