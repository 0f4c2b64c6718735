//! Times in several columns, in local zones, and in counts other than Unix time.

use hourglass_formats::Format;
use hourglass_model::Timestamp;
use jiff::tz::TimeZone;

use super::*;

fn options(field: &str, flag: &str) -> DecodeOptions {
    let spelling = Spelling { dates: flag.parse().ok(), utc_offset: flag.parse().ok(), ..Spelling::default() };
    DecodeOptions { time_field: Some(field.into()), spelling, ..DecodeOptions::default() }
}

#[track_caller]
fn times(format: Format, field: &str, flag: &str, input: &str) -> Vec<String> {
    let decoder = || Decoder::new(format, options(field, flag));
    decode_by(decoder, input.as_bytes(), |reading| reading.time.unwrap().to_string())
}

#[test]
fn columns_are_joined_into_one_time() {
    let cases = [
        ("Date,Time", "", "Date,Time,v\n2026-03-04,07:20:00,1"),
        ("Time, Date", "mdy", "Time,Date,v\n7:20 AM,03/04/2026,1"),
        ("YY,MM,DD,hh,mm", "", "#YY MM DD hh mm\n2026 03 04 07 20"),
        ("Day,Month,Year,Hour,Minute,Second", "", "Day,Month,Year,Hour,Minute,Second\n4,3,2026,7,20,0.0"),
        ("Year,DOY,Hour_Minute", "", "Year,DOY,Hour_Minute\n2026,63,720"),
        ("date,time", "", "date,time,v\n20260304,0720,1"),
        ("datetime,tz_cd", "", "datetime,tz_cd,v\n2026-03-04 02:20,EST,1"),
        ("Date, local,Time, GMT+01:00", "", "\"Date, local\",\"Time, GMT+01:00\",v\n2026-03-04,08:20,1"),
    ];
    for (field, flag, table) in cases {
        assert_eq!(times(Format::Csv, field, flag, table), ["2026-03-04T07:20:00.000Z"], "{field}");
    }
    let json = r#"{"date":"2026-03-04","at":{"time":"07:20"}}"#;
    assert_eq!(times(Format::Json, "date,at.time", "", json), ["2026-03-04T07:20:00.000Z"]);
    let xml = r#"<r date="2026-03-04"><time>07:20</time></r>"#;
    assert_eq!(times(Format::Xml, "date,time", "", xml), ["2026-03-04T07:20:00.000Z"]);
    assert_ends(times(Format::Csv, "date,time", "", "date,time\n2026-03-04,5"), "is not a time");
}

#[test]
fn a_part_of_a_time_is_refused_with_the_flag_that_gives_the_whole() {
    let cases = [
        ("Date", "Date,Time,v\n2026-03-04,07:20:00,1", "Date,Time"),
        ("Uhrzeit", "Datum;v;Uhrzeit\n14.03.2026;1;07:20", "Datum,Uhrzeit"),
        ("date", "date,hour,minute,v\n2026-03-04,7,20,1", "date,hour,minute"),
        ("YY", "#YY MM DD hh mm WSPD\n2026 03 04 07 20 5", "YY,MM,DD,hh,mm"),
        ("datetime", "datetime,tz_cd,v\n2026-03-04 02:20,EST,1", "datetime,tz_cd"),
        ("Date", "Date,Time,AM/PM,v\n2026-03-04,07:20,AM,1", "Date,Time,AM/PM"),
        ("Year", "Year,Month,Day,Time,v\n2026,3,4,7:20,1", "Year,Month,Day,Time"),
        ("Date", "Date,Hour,Min,v\n2026-03-04,7,20,1", "Date,Hour,Min"),
        ("Date,Time", "Date,Time,TZ,v\n2026-03-04,02:20,EST,1", "Date,Time,TZ"),
        ("YY,MM,DD", "#YY MM DD hh mm WSPD\n2026 03 04 07 20 5", "YY,MM,DD,hh,mm"),
        ("Date", "Date,Time,v\n2026-03-04,720,1", "Date,Time"),
        ("Date", "Date,Time,v\n2026-03-04,7:20a,1", "Date,Time"),
        ("Date", "Date;Uhrzeit;v\n2026-03-04;07.20.00;1", "Date,Uhrzeit"),
        ("Date", "Date,Time,v\n2026-03-04 00:00:00,07:20:00,1", "Date,Time"),
    ];
    for (field, table, whole) in cases {
        assert_ends(times(Format::Csv, field, "", table), &format!("--time-field '{whole}'"));
        assert!(times(Format::Csv, whole, "", table)[0].ends_with("T07:20:00.000Z"), "{whole}");
    }
    assert_ends(times(Format::Json, "date", "", r#"{"date":"2026-03-04","time":"07:20"}"#), "'date,time'");
    assert_ends(
        times(Format::Json, "d.date", "", r#"{"d":{"date":"2026-03-04","hour":7,"minute":20}}"#),
        "'d.date,d.hour,d.minute'",
    );
    assert_ends(times(Format::Xml, "date", "", "<r><date>2026-03-04</date><time>07:20</time></r>"), "'date,time'");
    assert_ends(times(Format::Json, "date,time", "", r#"{"date":"2026-03-04","time":""}"#), "is not a time");
    assert_ends(times(Format::Csv, "date,time", "", "date,time\n2026-03-04,0.25"), "is not a time");
    for (field, table) in [("Date,", "Date,Time\n2026-03-04,07:20"), ("Date", "Date,Sunrise\n2026-03-04,07:20")] {
        assert_eq!(times(Format::Csv, field, "", table), ["2026-03-04T00:00:00.000Z"]);
    }
}

#[test]
fn a_number_with_an_unlikely_year_is_refused_and_the_flag_that_is_named_reads_it() {
    for (number, flag) in [("134254872000000000", "filetime"), ("639166104000000000", "dotnet"), ("2026060914", "ymd")]
    {
        let table = format!("t,v\n{number},1\n");
        let refusal = times(Format::Csv, "t", "", &table).concat();
        assert!(refusal.contains(&format!("--dates {flag}")) && !refusal.contains("--dates unix"), "{refusal}");
        assert_eq!(times(Format::Csv, "t", flag, &table), ["2026-06-09T14:00:00.000Z"]);
    }
    assert_ends(times(Format::Json, "t", "", r#"{"t":3863858400}"#), "is in the year 2092");
    assert!(times(Format::Json, "t", "unix", r#"{"t":3863858400}"#)[0].starts_with("2092-"));
}

#[test]
fn local_times_of_any_steady_logger_are_read_rightly_across_both_changes() {
    let changes = [
        ("Europe/Berlin", "2026-10-25T01:00:00Z"),
        ("Europe/Berlin", "2026-03-29T01:00:00Z"),
        ("America/New_York", "2026-11-01T06:00:00Z"),
        ("Australia/Lord_Howe", "2026-04-04T15:00:00Z"),
    ];
    for_seeds(300, |rng| {
        let (zone, change) = rng.choice(changes).unwrap();
        let step = rng.choice([90, 300, 600, 900, 1800, 3600]).unwrap();
        let first = change.parse::<jiff::Timestamp>().unwrap().as_second() - 4 * 3600
            + rng.i64(0..step) * i64::from(rng.bool());
        let sensors = rng.usize(1..4);
        let mut seconds = Vec::from_iter((0..8 * 3600 / step).flat_map(|at| vec![first + at * step; sensors]));
        if rng.bool() {
            seconds.reverse();
        }
        let local =
            |second: &i64| TimeZone::get(zone).unwrap().to_datetime(jiff::Timestamp::from_second(*second).unwrap());
        let rows = String::from_iter(seconds.iter().map(|second| format!("{},1\n", local(second))));
        let wanted =
            Vec::from_iter(seconds.iter().map(|second| Timestamp::from_micros(second * 1_000_000).to_string()));
        // An hourly logger meets a repeated half hour only once, so nothing tells which pass that was.
        if zone != "Australia/Lord_Howe" || step < 3600 {
            assert_eq!(times(Format::Csv, "t", zone, &format!("t,v\n{rows}")), wanted, "{zone}, every {step} s");
        }
    });
}

#[test]
fn a_local_time_that_cannot_be_placed_is_refused_unless_it_is_live() {
    assert_ends(times(Format::Csv, "t", "Europe/Berlin", "t,v\n2026-03-29 02:30,1"), "never was in Europe/Berlin");
    let repeated = "t,v\n2026-10-25 02:30,1";
    assert_ends(times(Format::Csv, "t", "Europe/Berlin", repeated), "came twice");
    for now in ["2026-10-25T00:30:00.000Z", "2026-10-25T01:30:00.000Z"] {
        let decoder =
            || Decoder::new(Format::Csv, DecodeOptions { now: now.parse().ok(), ..options("t", "Europe/Berlin") });
        assert_eq!(decode_by(decoder, repeated.as_bytes(), |reading| reading.time.unwrap().to_string()), [now]);
    }
    let mut decoder = Decoder::new(Format::Csv, options("t", "+02:00"));
    decoder.feed(b"t,v\n2026-10-25 02:00,1\n2026-10-25 02:30,1\n2026-10-25 02:00,1\n", &mut |_| {}).unwrap();
    assert!(decoder.remarks().concat().starts_with("on line 4 the time goes back"));
}

#[test]
fn a_header_of_several_lines_gives_the_names_and_the_zone_of_the_time() {
    let cases = [
        ("time", "", "time,v\nUTC+1,degC\n2026-03-04 08:20,1"),
        ("Date,Time", "2", "\t\tTemp\tHi\nDate\tTime\tOut\tTemp\n2026-03-04\t7:20a\t50.1\t51.0"),
        ("Time", "5", ",Time,1\nS/N,,712345\nType,,TGP\nDescription,,Room\nProperty,,Heat\n1,2026-03-04 07:20:00,20.5"),
    ];
    for (field, header_rows, table) in cases {
        let mut options = options(field, "");
        options.spelling.header_rows = header_rows.parse().ok();
        let decoder = || Decoder::new(Format::Csv, options.clone());
        let times = decode_by(decoder, table.as_bytes(), |reading| reading.time.unwrap().to_string());
        assert_eq!(times, ["2026-03-04T07:20:00.000Z"], "{table}");
    }
}

#[test]
fn the_repeated_hour_is_settled_across_files() {
    let read = |earlier: &hourglass_formats::InheritedFormat, clocks: &[&str]| {
        let mut decoder = Decoder::new(Format::Csv, options("t", "Europe/Berlin")).after(earlier);
        let table = String::from("t,v\n") + &String::from_iter(clocks.iter().map(|it| format!("2026-10-25 {it},1\n")));
        let mut times = Vec::new();
        decoder.feed(table.as_bytes(), &mut |it| times.push(it.time.unwrap().to_string()[11..16].to_owned())).unwrap();
        (times, decoder.inherited_format())
    };
    let hourly = read(&Default::default(), &["01:00", "02:00"]).1;
    assert_eq!(read(&hourly, &["02:00", "03:00"]).0, ["01:00", "02:00"]);
    let saved_first = read(&Default::default(), &["01:30", "02:00", "02:30"]).1;
    assert_eq!(read(&saved_first.rewound(), &["02:00", "02:30", "02:00"]).0, ["00:00", "00:30", "01:00"]);
}
