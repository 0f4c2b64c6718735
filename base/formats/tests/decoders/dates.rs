//! The time field, as people spell it.

use hourglass_formats::{Decoder, Format, Spelling};
use hourglass_model::Timestamp;

use super::*;

fn spelled(dates: &str) -> Spelling {
    Spelling { dates: dates.parse().ok(), utc_offset: dates.parse().ok(), ..Spelling::default() }
}

/// The times of a table with these cells, read as a file is, or else the error.
#[track_caller]
fn times(given: &str, cells: &[&str]) -> Vec<String> {
    let table = format!("t;n\n{}", cells.iter().map(|cell| format!("\"{cell}\";1\n")).collect::<String>());
    let decoder = |spelling| Decoder::new(Format::Csv, timed(spelling));
    match surveyed(decoder(spelled(given)), &table) {
        Ok(spelling) => decode_by(|| decoder(spelling), table.as_bytes(), |reading| reading.time.unwrap().to_string()),
        Err(error) => vec![error],
    }
}

const AT_EIGHT: [&str; 36] = [
    "2026-12-25T08:00:00Z",
    "2026/12/25 08:00",
    "2026.12.25 8:00:00",
    "2026-12-25 8:00",
    "2026:12:25 08:00:00",
    "2026-12-25_08-00-00",
    "2026年12月25日 08:00",
    "25.12.2026 08:00:00",
    "25. 12. 2026 8.00",
    "25/12/2026 8h00",
    "25-12-2026, 08:00",
    "12/25/2026 8:00 AM",
    "12/25/2026, 8:00:00\u{202f}a.m.",
    "12/25/2026 1:00 PM +05:00",
    "12/25/2026 12:00 AM PST",
    "08:00:00 25/12/2026",
    "8:00 - 25-12-2026",
    "25-Dec-2026 08:00",
    "25DEC2026:08:00:00",
    "[25/Dec/2026:09:00:00 +0100]",
    "Dec 25, 2026 8am",
    "Friday, December 25th, 2026 at 8:00 AM",
    "Fri, 25 Dec 2026 03:00:00 -0500",
    "Fri, 25 Dec 2026 08:00:00 GMT",
    "25 Dec 2026 02:00 CST",
    "Fri Dec 25 09:00:00 CET 2026",
    "Fri Dec 25 03:00:00 -0500 2026",
    "Fri Dec 25 2026 09:00:00 GMT+0100 (Central European Standard Time)",
    "2026-12-25 13:30:00 +0530 IST",
    "2026-12-25T09:00:00+01:00[Europe/Berlin]",
    "2026-12-25 05:00 UTC-3",
    "2026-12-24 24:00 -08:00",
    "20261225T080000Z",
    "20261225T0900+0100",
    "20261225_080000",
    "20261225080000",
];

#[test]
fn every_usual_spelling_gives_the_same_time_in_a_table_in_json_and_in_xml() {
    let wanted = ["2026-12-25T08:00:00.000Z"];
    for text in AT_EIGHT {
        assert_eq!(times("", &[text]), wanted, "{text}");
        for (format, item) in
            [(Format::JsonLines, format!(r#"{{"t":"{text}"}}"#)), (Format::Xml, format!("<a t='{text}'/>"))]
        {
            let show = |reading: Reading<'_>| {
                assert_eq!(reading.payload, item.as_bytes(), "only a table is respelled");
                reading.time.unwrap().to_string()
            };
            assert_eq!(decode_by(|| Decoder::new(format, timed(Spelling::default())), item.as_bytes(), show), wanted);
        }
    }
    for text in [
        "25.12.2026 20:00:01,25",
        "12/25/2026 8:00:01.250 PM",
        "25/12/2026 8:00:01.25 p. m.",
        "2026-12-25 20:00:01:250",
        "20261225200001250",
    ] {
        assert_eq!(times("", &[text]), ["2026-12-25T20:00:01.250Z"], "{text}");
    }
}

#[test]
fn a_respelled_cell_is_written_as_the_clean_file_would_have_it() {
    for (given, cell, written) in [
        ("", "25.12.2026 08:00", r#""2026-12-25T08:00:00Z""#),
        ("", "25.12.2026 08:00:01,5", r#""2026-12-25T08:00:01.500Z""#),
        ("", "Dec 25, 2026", r#""2026-12-25""#),
        ("", "2026-12-25 08:00:00", r#""2026-12-25 08:00:00""#),
        ("", "1798185600", "1798185600"),
        ("serial", "46381,33333", r#""2026-12-25T08:00:00Z""#),
        ("serial-1904", "44919", r#""2026-12-25""#),
        ("ymd", "20261225", r#""2026-12-25""#),
        ("+01:00", "2026-12-25 09:00:00", r#""2026-12-25T08:00:00Z""#),
        ("+01:00", "2026-12-25T10:00:00+02:00", r#""2026-12-25T10:00:00+02:00""#),
        ("+05:30", "25 Dec 2026 13:30 IST", r#""2026-12-25T08:00:00Z""#),
    ] {
        let show = |reading: Reading<'_>| String::from_utf8_lossy(reading.payload).into_owned();
        let table = format!("t;seen\n{cell};1.2.2026");
        let seen = decode_by(|| Decoder::new(Format::Csv, timed(spelled(given))), table.as_bytes(), show);
        assert_eq!(seen, [format!(r#"{{"t":{written},"seen":"1.2.2026"}}"#)]);
    }
}

#[test]
fn what_is_ambiguous_is_refused_with_its_line_its_value_and_the_flag_that_settles_it() {
    for (cell, flag, day) in [
        ("03/04/2026", "--dates dmy", "2026-04-03"),
        ("03.04.2026", "--dates mdy", "2026-03-04"),
        ("25/12/26", "--dates dmy", "2026-12-25"),
        ("25/12/26", "--dates ymd", "2025-12-26"),
        ("25-Dec-99", "--dates dmy", "1999-12-25"),
        ("46381.25", "--dates serial", "2026-12-25"),
        ("46381.25", "--dates unix", "1970-01-01"),
        ("46381.25", "--dates serial-1904", "2030-12-26"),
        ("20261225", "--dates ymd", "2026-12-25"),
        ("202612250800", "--dates ymd", "2026-12-25"),
        ("2026122508", "--dates ymd", "2026-12-25"),
        ("25 Dec 2026 01:00 IST", "--utc-offset +05:30", "2026-12-24"),
        ("Fri Dec 25 01:00:00 CST 2026", "--utc-offset +05:30", "2026-12-24"),
    ] {
        let refusal = times("", &["2026-01-01", cell]).concat();
        assert!(
            refusal.starts_with("line 3: ")
                && refusal.contains(cell)
                && refusal.contains(flag.trim_end_matches(" +05:30")),
            "{refusal}"
        );
        assert!(times(flag.split_once(' ').unwrap().1, &[cell])[0].starts_with(day), "{cell} {flag}");
    }
}

#[test]
fn no_flag_is_suggested_for_a_time_that_has_lost_digits() {
    for (cell, advice) in [("261225080000", "write the whole date"), ("1.79819E+12", "export it again")] {
        let refusal = times("", &["2026-01-01", cell]).concat();
        assert!(refusal.contains(advice) && !refusal.contains("--"), "{refusal}");
    }
}

#[test]
fn a_day_over_twelve_anywhere_settles_the_order_and_two_orders_are_refused() {
    let days = |cells: &[&str]| times("", cells).iter().map(|time| time[5..10].to_owned()).collect::<Vec<_>>();
    assert_eq!(days(&["03/04/2026", "13/04/2026", "01/05/2026"]), ["04-03", "04-13", "05-01"]);
    assert_eq!(days(&["03/04/2026", "3/14/2026"]), ["03-04", "03-14"]);
    assert_eq!(days(&["04/04/2026"]), ["04-04"]);
    let mixed = ["03/04/2026", "13/04/2026", "04/14/2026"];
    assert_ends(times("", &mixed), "the other way round from `13/04/2026` on line 3");
    assert_ends(
        times("mdy", &mixed),
        "line 3: the time field `t` is unreadable: `13/04/2026` is not a date in the order mdy",
    );

    let piped =
        |table: &str| decode_by(|| Decoder::new(Format::Csv, timed(spelled(""))), table.as_bytes(), payload_and_time);
    assert_ends(piped("t,n\n13/04/2026,1\n03/04/2026,2"), r#""2026-04-03""#);
    assert_eq!(piped("t,n\n03/04/2026,1\n13/04/2026,2").len(), 1, "a pipe cannot look ahead");
}

#[test]
fn seconds_from_the_start_of_a_recording_stay_seconds() {
    let seen = times("", &["0", "0,5", "46381", "20261225"]);
    assert_eq!(seen[1..3], ["1970-01-01T00:00:00.500Z", "1970-01-01T12:53:01.000Z"]);
    assert!(seen[3].starts_with("1970-08"));
    let json = || Decoder::new(Format::JsonLines, timed(Spelling::default()));
    assert_ends(decode_by(json, br#"{"t":46381}"#, payload_and_time), "@46381000000");
    assert_ends(decode_by(json, br#"{"t":20261225}"#, payload_and_time), "@20261225000000");
}

#[test]
fn what_is_no_time_is_refused_with_the_reason() {
    for (cell, wanted) in [
        ("31.02.2026", "day is out of range"),
        ("13/13/2026", "month is out of range"),
        ("2026/25/12", "month is out of range"),
        ("25.12.2026 25:00", "hour is out of range"),
        ("12/25/2026 13:00 AM", "hour is out of range"),
        ("25.12.2026 08:60", "minute is out of range"),
        ("08:00:01", "which day"),
        ("Dec 25 08:00:01", "which year"),
        ("25.12.2026 8", "is not a time"),
        ("2026-12-25 08:00[Europe/Berlin]", "is not a time"),
        ("yesterday", "is not a time"),
    ] {
        assert_ends(times("", &[cell]), wanted);
    }
}

#[test]
fn any_instant_is_read_back_from_each_way_of_writing_it() {
    const MONTHS: &str = "JanFebMarAprMayJunJulAugSepOctNovDec";
    for_seeds(500, |rng| {
        let wanted = Timestamp::from_micros(rng.i64(0..3_100_000_000) * 1_000_000).to_string();
        let [y, m, d, h, rest] = [0..4, 5..7, 8..10, 11..13, 13..19].map(|part| &wanted[part]);
        let hour = h.parse::<u8>().unwrap();
        let month = &MONTHS[m.parse::<usize>().unwrap() * 3 - 3..][..3];
        let twelve = format!("{}{rest} {}", (hour + 11) % 12 + 1, if hour < 12 { "AM" } else { "PM" });
        for (given, text) in [
            ("dmy", format!("{d}.{m}.{} {h}{rest}", &y[2..])),
            ("mdy", format!("{}/{d}/{y} {twelve}", m.trim_start_matches('0'))),
            ("", format!("{month} {d}, {y} {twelve}")),
            ("", format!("{y}{m}{d}T{h}{}", rest.replace(':', ""))),
        ] {
            assert_eq!(times(given, &[&text]), [&*wanted], "{text}");
        }
    });
}

#[test]
fn a_damaged_date_is_refused_or_gives_a_cell_that_the_node_reads_as_the_same_time() {
    for_seeds(6000, |rng| {
        let clean = AT_EIGHT[rng.usize(..AT_EIGHT.len())];
        let table = [b"t;n\n", &damage(rng, clean, b"0123999-+/.,: TZape([\xc3", 3)[..], b";1"].concat();
        let spelling = spelled(["", "dmy", "mdy", "ymd", "serial", "unix", "-03:30"][rng.usize(..7)]);
        let show = |reading: Reading<'_>| {
            let again = hourglass_formats::check_json(str::from_utf8(reading.payload).unwrap(), &timed(spelling));
            assert_eq!(again.unwrap().1, reading.time, "{}", table.escape_ascii());
            payload_and_time(reading)
        };
        decode_by(|| Decoder::new(Format::Csv, timed(spelling)), &table, show);
    });
}
