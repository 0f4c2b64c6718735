//! SenML packs in, resolved records out.

use std::path::Path;

use hourglass_formats::Format;
use hourglass_formats::Format::{Senml, SenmlStream};
use hourglass_model::Timestamp;
use serde_json::Value;

use super::*;

const NOW: i64 = 1_500_000_000;
const PACK: &str = r#"[{"bn":"ward/3:","bt":1.7e9,"bu":"Cel","bv":20,"bs":100},
    {"n":"air","t":2,"v":1.5,"ut":60,"note":[1]},{"n":"door","t":1,"u":"/","vb":true},
    {"bt":-5,"bv":0,"n":"tag","vd":"aGk"},{"n":"used","s":2.5}]"#;

fn decoder(format: Format) -> Decoder {
    Decoder::new(format, DecodeOptions { now: Some(Timestamp::from_micros(NOW * 1_000_000)), ..Default::default() })
}

/// Each record's `t` must be its event time, as the node would read it.
#[track_caller]
fn resolve(format: Format, input: impl AsRef<[u8]>) -> Vec<String> {
    decode_by(
        || decoder(format),
        input.as_ref(),
        |reading| {
            let record = str::from_utf8(reading.payload).unwrap();
            let unix = Spelling { dates: Some(hourglass_formats::Dates::Unix), ..Spelling::default() };
            assert_eq!(hourglass_formats::check_json(record, &timed(unix)).unwrap().1, reading.time);
            record.into()
        },
    )
}

#[test]
fn base_fields_are_resolved_and_a_pack_is_put_in_time_order() {
    let [air, door, tag, used] = [
        r#"{"n":"ward/3:air","u":"Cel","t":1700000002,"v":21.5,"s":100,"ut":60}"#,
        r#"{"n":"ward/3:door","u":"/","t":1700000001,"vb":true,"s":100}"#,
        r#"{"n":"ward/3:tag","u":"Cel","t":1499999995,"vd":"aGk","s":100}"#,
        r#"{"n":"ward/3:used","u":"Cel","t":1499999995,"s":102.5}"#,
    ];
    assert_eq!(resolve(Senml, PACK), [tag, used, door, air]);
    assert_eq!(resolve(SenmlStream, PACK.strip_suffix(']').unwrap()), [air, door, tag, used]);
    let next_pack = resolve(Senml, format!("{PACK}\n[{{\"n\":\"a\",\"v\":1.50}}]"));
    assert_eq!(next_pack[4], r#"{"n":"a","t":1500000000,"v":1.50}"#);
}

#[test]
fn the_examples_of_the_rfc_resolve_as_given() {
    let Ok(folder) = Path::new(env!("CARGO_MANIFEST_DIR")).join("../../../shared/data/senml").read_dir() else {
        return eprintln!("skipped: ../shared/data/senml is not there");
    };
    let with_doubles = |mut record: Value| {
        let numbers = record.as_object_mut().unwrap().values_mut().filter(|value| value.is_number());
        for number in numbers {
            *number = number.as_f64().into();
        }
        record
    };
    let paths = folder.map(|entry| entry.unwrap().path().display().to_string());
    let examples: Vec<_> = paths.filter_map(|path| Some(path.strip_suffix(".resolved.json")?.to_owned())).collect();
    assert!(examples.len() >= 13);
    for example in examples {
        let read = |ending| std::fs::read(format!("{example}{ending}")).unwrap();
        let wanted: Vec<Value> = serde_json::from_slice(&read(".resolved.json")).unwrap();
        let seen = resolve(Senml, read(".json")).into_iter().map(|record| serde_json::from_str(&record).unwrap());
        assert_eq!(
            Vec::from_iter(seen.map(with_doubles)),
            Vec::from_iter(wanted.into_iter().map(with_doubles)),
            "{example}"
        );
    }
}

#[test]
fn a_pack_that_breaks_a_rule_is_refused_with_its_line() {
    for (record, wanted) in [
        (r#"{"v":1}"#, "no name"),
        (r#"{"n":"a b","v":1}"#, "the name `a b`"),
        (r#"{"n":"a"}"#, "it has 0"),
        (r#"{"n":"a","v":1,"vs":"x"}"#, "it has 2"),
        (r#"{"temp":21}"#, "no name"),
        (r#"{"n":"a","v":"1"}"#, "`v` is `\"1\"`; it must be a number"),
        (r#"{"n":"a","vd":"a+b="}"#, "base64"),
        (r#"{"n":"a","v":1,"x_":1}"#, "`x_`"),
        (r#"{"bver":11}"#, "up to 10"),
        (r#"{"bver":5},{"bver":6}"#, "from 5 to 6"),
        (r#"{"n":"a","v":1,"t":1798185600000}"#, "give it in seconds"),
        (r#"{"n":"a","bv":1e308,"v":1e308}"#, "more than a number can hold"),
        ("7", "a record is a JSON object"),
    ] {
        let refusal = resolve(Senml, format!("[\n{record}]")).concat();
        assert!(refusal.starts_with("line 2: invalid SenML") && refusal.contains(wanted), "{refusal}");
    }
    assert_ends(resolve(Senml, r#"{"n":"a","v":1}"#), "a pack is an array");
    assert_ends(resolve(Senml, r#"[{"n":"a","v":1}"#), "add its `]`");
    let with_no_clock = || Decoder::new(Senml, DecodeOptions::default());
    assert_ends(decode_by(with_no_clock, br#"[{"n":"a","v":1}]"#, payload_and_time), "counted from now");
}

#[test]
fn a_huge_pack_flows_before_it_ends_and_cannot_swell_without_bound() {
    let mut decoder = decoder(Senml);
    let mut count = 0;
    let start = format!(r#"[{{"bn":"{}"}}"#, "n".repeat(100_000));
    decoder.feed((start + &r#",{"v":1}"#.repeat(100)).as_bytes(), &mut |_| count += 1).unwrap();
    assert!(count > 0);
    let refusal = decoder.feed(r#",{"v":1}"#.repeat(1000).as_bytes(), &mut |_| {}).unwrap_err();
    assert!(refusal.to_string().contains("32 times"));
}

#[test]
fn a_damaged_pack_gives_only_records_that_resolve_to_themselves_however_it_is_chunked() {
    for_seeds(2000, |rng| {
        let damaged = damage(rng, PACK, b"{}[],:\"\\-.019ebnstuv_ \n\xff", 3);
        let seen = resolve(if rng.bool() { Senml } else { SenmlStream }, damaged);
        // A time before 1978 would be counted from now again.
        let is_absolute =
            |record: &&String| serde_json::from_str::<Value>(record).is_ok_and(|it| it["t"].as_f64() > Some(3e8));
        for record in seen.iter().filter(is_absolute) {
            assert_eq!(resolve(Senml, format!("[{record}]")), [record.as_str()]);
        }
    });
}
