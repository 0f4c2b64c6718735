//! A file that is followed: a bad line is skipped, and the next file inherits this file's header and spelling.

use hourglass_formats::Format::{Csv, JsonLines, Lines};
use hourglass_formats::{Format, InheritedFormat, Skipped};

use super::*;

/// Each payload, `FIRST-LAST` for skipped lines, and then the error if there is one.
#[track_caller]
fn follow(decoder: impl Fn() -> Decoder, input: &[u8]) -> (Vec<String>, InheritedFormat) {
    let in_chunks = |size| {
        let mut seen = Vec::new();
        let mut decoder = decoder();
        let mut emit = |found: Result<Reading<'_>, Skipped>| {
            seen.push(found.map_or_else(|it| format!("{}-{}", it.error.line(), it.last_line), payload_and_time));
        };
        let fed = input.chunks(size).try_for_each(|chunk| decoder.feed_skipping_errors(chunk, &mut emit));
        let outcome = fed.and_then(|()| decoder.finish_skipping_errors(&mut emit));
        seen.extend(outcome.err().map(|error| error.to_string()));
        (seen, decoder.inherited_format())
    };
    let whole = in_chunks(usize::MAX);
    for size in [1, 3] {
        assert_eq!(in_chunks(size), whole, "{}", input.escape_ascii());
    }
    whole
}

fn small(format: Format) -> impl Fn() -> Decoder {
    move || Decoder::new(format, DecodeOptions { max_item_bytes: 20, ..DecodeOptions::default() })
}

#[test]
fn a_bad_line_a_long_line_and_a_last_line_with_no_end_are_skipped_by_number() {
    let long = "9".repeat(30);
    let json = format!("1\n{{oops\r\n{long}\r\n4\n5");
    assert_eq!(follow(small(JsonLines), json.as_bytes()).0, ["1", "2-2", "3-3", "4", "5-5"]);
    let table = format!("a,b\n1,2\n3\n{long}\r\n\0\n6,\"x\ny\",z\n8,\"\n{long}\n10,0\n11,");
    let wanted = [r#"{"a":1,"b":2}"#, "3-3", "4-4", "6-7", "8-9", r#"{"a":10,"b":0}"#, "11-11"];
    assert_eq!(follow(small(Csv), table.as_bytes()).0, wanted);
    assert_ends(follow(small(Csv), b"a\tb\n1\t2\n3\t1,234\n4\t5\n").0, "--decimal");
}

#[test]
fn a_stray_quote_costs_only_its_line_and_a_new_header_stops_the_table() {
    let table = || Decoder::new(Csv, DecodeOptions::default());
    let row = |a| format!(r#"{{"a":{a},"b":"x"}}"#);
    assert_eq!(follow(table, b"a,b\n1,x\n2,\"x\n3,x\n4,x\n").0, [row(1), "3-3".into(), row(3), row(4)]);
    assert_eq!(follow(table, b"a,b\n1,x\n2,\"x\n3,\"x\"\n").0, [row(1), "3-3".into(), row(3)]);
    assert_ends(follow(table, b"a,b\n1,x\nb,a\nx,2\n").0, "line 3: this row is a new header");

    let (_, titled) = follow(table, b"Saved,2026-03-01,\nby Ann\na,b,c\n1,x,y\n");
    let next = follow(|| table().after(&titled), b"Saved,2026-03-02,\nby Ann\na,b,c\n2,x,y\n").0;
    assert_eq!(next, [r#"{"a":2,"b":"x","c":"y"}"#]);
}

#[test]
fn the_next_file_has_its_own_header_or_else_the_last_one_and_the_same_order_of_dates() {
    let first = || Decoder::new(Csv, timed(Spelling::default()));
    let (_, precedent) = follow(first, b"t;n\n13.01.1970;1\n");
    let next = |input: &str| follow(|| first().after(&precedent), input.as_bytes()).0.concat();
    assert_eq!(next("02.01.1970;2\n"), r#"{"t":"1970-01-02","n":2}@86400000000"#);
    assert_eq!(next("t;n\n02.01.1970;2\n"), r#"{"t":"1970-01-02","n":2}@86400000000"#);
    assert_eq!(next("m;t\n2;02.01.1970\n"), r#"{"m":2,"t":"1970-01-02"}@86400000000"#);

    let (_, words) = follow(|| Decoder::new(Csv, DecodeOptions::default()), b"door,state\nfront,open\n");
    let next = follow(|| Decoder::new(Csv, DecodeOptions::default()).after(&words), b"back,shut\n").0;
    assert_eq!(next, [r#"{"door":"back","state":"shut"}"#]);
}

#[test]
fn a_damaged_line_costs_only_itself() {
    for_seeds(1500, |rng| {
        let (format, start, line) =
            [(JsonLines, "", "{\"a\":[1,\"b\"]}"), (Lines, "", "link up"), (Csv, "a,b\n", "21.5,x")][rng.usize(..3)];
        let damaged = damage(rng, line, b"{}[],:\\-.0e \0\xff", 9);
        let input = [format!("{start}{line}\n").as_bytes(), &damaged, format!("\n{line}\n").as_bytes()].concat();
        let (seen, _) = follow(small(format), &input);
        assert!(matches!(&seen[..], [first, last] | [first, _, last] if first == last), "{seen:?}");
    });
}
