//! Names, endpoints, times, units, settings, values and encodings.

use std::time::Duration;

use hourglass_model::*;

#[track_caller]
fn assert_refused<T: std::fmt::Debug>(outcome: Result<T, impl std::fmt::Display>, wanted: &str) {
    match outcome {
        Ok(value) => panic!("expected `{wanted}`, but got {value:?}"),
        Err(error) => assert!(error.to_string().contains(wanted), "expected `{wanted}` in: {error}"),
    }
}

#[test]
fn names_are_validated_when_typed_and_when_deserialized() {
    assert_eq!("ward 3/pulsé".parse::<ServiceName>().unwrap().as_str(), "ward 3/pulsé");
    assert_refused("amb 7".parse::<ProviderName>(), "holds ' '");
    assert_refused("a".repeat(65).parse::<ProviderName>(), "limit is 64");
    assert_refused("..".parse::<ServiceName>(), "URL");
    assert_refused("a\u{1b}[2J".parse::<Topic>(), "`a\\u{1b}[2J`");
    assert_refused("a/#/b".parse::<TopicFilter>(), "last level");
    assert_refused("a+".parse::<TopicFilter>(), "whole level");
    assert_refused(serde_json::from_str::<Topic>("\"a/+\""), "wildcards");
}

#[test]
fn wildcards_match_as_in_mqtt() {
    let matches = |filter: &str, topic: &str| filter.parse::<TopicFilter>().unwrap().matches(&topic.parse().unwrap());
    for (filter, topic) in [("a/#", "a"), ("a/#", "a/b/c"), ("+/b", "a/b"), ("a/+", "a/"), ("$c/#", "$c/x")] {
        assert!(matches(filter, topic), "{filter} {topic}");
    }
    for (filter, topic) in [("a/+", "a"), ("+", "a/b"), ("#", "$c"), ("+/x", "$c/x"), ("a", "A"), ("a", "a/b")] {
        assert!(!matches(filter, topic), "{filter} {topic}");
    }
}

#[test]
fn endpoints_print_as_they_were_written() {
    for text in ["amb-7", "amb-7/ward/oximeter", "10.0.0.1:16800", "[::1]:16800/a:b"] {
        assert_eq!(text.parse::<EndpointRef>().unwrap().to_string(), text);
    }
    assert_refused("::1:16800".parse::<EndpointRef>(), "brackets");
    assert_refused("host:70000".parse::<EndpointRef>(), "port");
    assert_refused("amb-7".parse::<Endpoint>(), "PROVIDER/NAME");
}

#[test]
fn every_spelling_of_a_time_gives_the_same_instant() {
    for text in [
        "2026-12-25T08:00:01.250Z",
        "2026-12-25t09:30:01.250000999+01:30",
        "2026-12-25 03:00:01.25-0500",
        " 2026-12-25 08:00:01.25 ",
        "2026-12-25 08:00:01,25 UTC",
        "2026-12-25 09:00:01.2500000000001 +01",
        "1798185601.25",
        "1.79818560125e9",
        "1798185601250",
        "1798185601250000",
        "1798185601250000000",
    ] {
        assert_eq!(text.parse::<Timestamp>().unwrap().to_string(), "2026-12-25T08:00:01.250Z", "{text}");
    }
    assert_eq!("2000-02-29".parse(), Ok(Timestamp::from_micros(951_782_400_000_000)));
    assert_refused("2100-02-29".parse::<Timestamp>(), "day is out of range");
    assert_refused("1e400".parse::<Timestamp>(), "out of range");
    assert_refused("2026-12-25T08:00+24:00".parse::<Timestamp>(), "out of range");
    for text in ["25/12/2026", "2026-12-25 08-05", "2026-12-25T08:00[Europe/Paris]", "2026-12-25é"] {
        assert_refused(text.parse::<Timestamp>(), "RFC 3339");
    }
}

#[test]
fn any_timestamp_prints() {
    assert_eq!(Timestamp::from_micros(-1).to_string(), "1969-12-31T23:59:59.999999Z");
    assert_eq!(Timestamp::MIN.to_string(), "0000-01-01T00:00:00.000Z");
    assert_eq!(Timestamp::MAX.to_string(), "9999-12-31T23:59:59.999999Z");
}

#[test]
fn durations_and_sizes_read_as_people_write_them() {
    for (text, millis) in
        [("500ms", 500), ("5 Sec", 5000), ("2 minutes", 120_000), ("1h 30m", 5_400_000), ("0.1s", 100), ("0", 0)]
    {
        assert_eq!(parse_duration(text), Ok(Duration::from_millis(millis)), "{text}");
    }
    assert_eq!(format_duration(Duration::from_millis(5_400_250)), "1h30m250ms");
    assert_eq!(parse_duration("1y 2w 1d"), Ok(Duration::from_secs(380 * 86_400)));
    assert_refused(parse_duration("30"), "write `30s`");
    for text in ["", "-5s", "1h30", "s", "1.2.3s", "5 parsecs", "1,000s", "08:00:00", "5s ago", "1 month"] {
        assert_refused(parse_duration(text), "not a duration");
    }
    assert_refused(parse_duration(&format!("{}d", "9".repeat(60))), "too long");
    for (text, bytes) in [("64MB", 64_000_000), ("1GiB", 1 << 30), ("1 gb", 1_000_000_000), ("1.5KiB", 1536), ("7", 7)]
    {
        assert_eq!(parse_size(text), Ok(bytes), "{text}");
    }
    assert_refused(parse_size("16EiB"), "too large");
    assert_eq!(
        [0, 1 << 20, 64 << 20, 64_000_000, 1536, u64::MAX].map(format_size),
        ["0 B", "1 MiB", "64 MiB", "64 MB", "1.5 KiB", "16.0 EiB"]
    );
}

#[test]
fn a_wrong_setting_lists_the_choices() {
    assert_eq!("Best-Effort".parse(), Ok(Delivery::BestEffort));
    assert_eq!("10m".parse(), Ok(Start::Ago(Duration::from_secs(600))));
    assert_refused("high".parse::<Priority>(), "`alert` or `normal` or `bulk`");
    assert_refused("0s".parse::<LeaseTerm>(), "above zero");
    assert_refused("yesterday".parse::<Start>(), "`now`, `start`");
}

#[test]
fn predicate_values_keep_their_types_in_json_and_messagepack() {
    let json = r#"{"a":true,"b":-2,"c":18446744073709551615,"d":2.0,"e":"2"}"#;
    let predicates: Predicates = serde_json::from_str(json).unwrap();
    let carried: Predicates = rmp_serde::from_slice(&rmp_serde::to_vec(&predicates).unwrap()).unwrap();
    assert_eq!(serde_json::to_string(&carried).unwrap(), json);
    for json in ["null", "[1]", "{}"] {
        assert_refused(serde_json::from_str::<Value>(json), "a string, a finite number");
    }
}

#[test]
fn text_reads_the_same_in_each_encoding() {
    let marked = "\u{feff}<é😀>";
    let little: Vec<u8> = marked.encode_utf16().flat_map(u16::to_le_bytes).collect();
    let big: Vec<u8> = marked.encode_utf16().flat_map(u16::to_be_bytes).collect();
    for bytes in ["<é😀>".as_bytes(), marked.as_bytes(), &little, &big] {
        assert_eq!(decode_text(bytes).unwrap(), "<é😀>");
    }
    assert_eq!(decode_text(b"1,5 \xb5g/m\xb3").unwrap(), "1,5 µg/m³");
}

#[test]
fn text_that_would_be_misread_is_refused() {
    assert_refused(decode_text(b"a\r\n\xc3\xa9b\xff"), "line 2, column 3");
    assert_refused(decode_text(b"<\0a\0>\0"), "line 1, column 2");
    assert_refused(decode_text(b"ward = \xcf\xe0\xeb\xe0\xf2\xe0"), "line 1, column 8");
}

#[test]
fn the_calendar_covers_every_timestamp() {
    use timestamp::{DAY, date_of, days_of};
    assert_eq!([-1, 11_016, -719_528].map(date_of), [(1969, 12, 31), (2000, 2, 29), (0, 1, 1)]);
    for days in [i64::MIN / DAY, -146_098, 0, 146_097, i64::MAX / DAY] {
        let (year, month, day) = date_of(days);
        assert_eq!(days_of(year, month, day), days);
    }
}
