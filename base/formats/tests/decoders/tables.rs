//! Tables in, JSON objects out.

use hourglass_formats::Format;

use super::*;

/// A `PAYLOAD[@TIME]` for each row, and then the error if there is one.
#[track_caller]
fn decode_with(columns: &str, options: &DecodeOptions, input: impl AsRef<[u8]>) -> Vec<String> {
    let decoder = || match columns {
        "" => Decoder::new(Format::Csv, options.clone()),
        _ => Decoder::new(Format::Csv, options.clone())
            .with_columns(&columns.split(',').map(Into::into).collect::<Vec<_>>()),
    };
    decode_by(decoder, input.as_ref(), payload_and_time)
}

#[track_caller]
fn decode(input: impl AsRef<[u8]>) -> Vec<String> {
    decode_with("", &DecodeOptions::default(), input)
}

#[track_caller]
fn assert_refused(seen: Vec<String>, wanted: &str) {
    assert!(seen.last().is_some_and(|last| last.starts_with(wanted)), "expected `{wanted}` at the end of {seen:?}");
}

const CLEAN: &str = "id,temp,site\n1,21.5,Café\n2,,€\n";
const ITEMS: [&str; 2] = [r#"{"id":1,"temp":21.5,"site":"Café"}"#, r#"{"id":2,"temp":null,"site":"€"}"#];
const SAVED: [&str; 19] = [
    CLEAN,
    "\u{feff}id,temp,site\r\n1,21.5,Café\r2,NaN,€",
    "id;temp;site\n1;21,5;Café\n2;NA;€\n",
    "id\ttemp\tsite\n1\t21,5\tCafé\n2\t\t€\n",
    "id temp site\n1\t21.5\tCafé\n2\t\t€\n",
    "Ward log\n  id   temp  site \n   1   21.5  Café\n   2   NULL  \"€\"\n",
    "\"id\", \" temp\", \"site\"\n\"1\", \"21,5\", \"Café\"\n\"2\", \"\", \"€\"\n",
    "sep=:\nid:temp:site\n1:21.5:Café\n2::€\n",
    "Ward 3,,\n,,\nid,temp,site\n\n1,21.5,Café\n  \n2,,€\n,,\n",
    "Report for March\nExported,2026-03-01\nid,temp,site\n1,21.5,Café\n2,,€\n",
    "Site;Boston;;;\nRate;10;;;\nid;temp;site;;\n1;21,5;Café;;\n2;;€;;\n",
    "# by logger, v2, ward\n# id,temp,site\n1,21.5,Café\n2,,€\n",
    "id,temp,site,\n1,21.5,Café,\n2,,€\n",
    "id | temp | site\n1 | 21.5 | Café\n2 | | €\n",
    "id,temp,site\n1,21.5,Café\n\u{feff}id,temp,site\n2,,€\n",
    "#TYPE Selected.Reading\n\"id\",\"temp\",\"site\"\n1,21.5,Café\n2,,€\n",
    "id,temp,site\n1,21.5,Café\n# probe moved, door open, twice\n2,,€\n",
    "id,temp,site\n1,21.5,Café\n\"ID\", temp ,site\n2,,€\n",
    "```csv\nid,temp,site\n1,21.5,Café\n2,,€\n```\n",
];

#[test]
fn a_table_gives_the_same_items_however_it_was_saved() {
    for saved in SAVED {
        assert_eq!(decode(saved), ITEMS, "{saved}");
        let marked = format!("\u{feff}{}", saved.trim_start_matches('\u{feff}'));
        assert_eq!(decode(marked.encode_utf16().flat_map(u16::to_le_bytes).collect::<Vec<_>>()), ITEMS, "{saved}");
    }
    assert_eq!(decode(b"id,temp,site\n1,21.5,Caf\xe9\n2,,\x80\n"), ITEMS);
    assert_eq!(decode(b"\xb5g/m\xb3,b\n1,\xb15\n"), [r#"{"µg/m³":1,"b":"±5"}"#]);
    for empty in ["", "\n\n", "id,temp\n"] {
        assert_eq!(decode(empty), [""; 0]);
    }
}

#[test]
fn columns_name_a_table_that_has_no_header() {
    let named = |input| decode_with("id, temp,site", &DecodeOptions::default(), input);
    for saved in ["1,21.5,Café\n2,,€", "Ward three log\n1;21,5;Café\n2;;€", "1 21.5 Café\n2 NA €", CLEAN] {
        assert_eq!(named(saved), ITEMS, "{saved}");
    }
    assert_refused(named("A,ok\nB,ok,5\n"), "line 1: this may be a title");
    assert_eq!(named("id,temp,site\nA,failed,x\nB,5,x\n").len(), 2);
    assert_refused(named("x,,\n1,,"), "line 1: this row looks like a header");
    assert_refused(named("a,b,c\n1,2,3\n"), "line 1: this row looks like a header");
    assert_refused(named("1,2\n3,4\n"), "line 1: the row has 2 cells, but the table has 3 columns");
    assert_refused(named("1,2\n3,4,5\n"), "line 1: this may be a title");
    assert_eq!(decode_with("t", &DecodeOptions::default(), "21,5\n22"), [r#"{"t":21.5}"#, r#"{"t":22}"#]);
}

#[test]
fn a_cell_is_a_number_only_if_nothing_is_lost() {
    let value = |cell: &str| decode(format!("a,b\n0.5,\"{cell}\"")).concat().replace("{\"a\":0.5,\"b\":", "");
    for same in ["-0", "1.50", "1.234", "1E+3", "1e308", "18446744073709551615", "-9223372036854775808"] {
        assert_eq!(value(same), format!("{same}}}"));
    }
    for (cell, json) in
        [("+5", "5"), ("-.5", "-0.5"), ("5.", "5"), ("1,234", "1234"), ("1,234,567.5", "1234567.5"), ("n/a", "null")]
    {
        assert_eq!(value(cell), format!("{json}}}"));
    }
    let texts = "007 02115 18446744073709551616 +16175550100 12e999 1e 10.100.100.100 1,2,3 - . 0x1F Infinity true Na";
    for text in texts.split(' ') {
        assert_eq!(value(text), format!("\"{text}\"}}"));
    }
    assert_eq!(value(" a,\"\"b\"\"\r\n\\\u{1}"), r#"" a,\"b\"\r\n\\\u0001"}"#);
    assert_eq!(decode("a\tb\n1,234\t0,5"), [r#"{"a":1.234,"b":0.5}"#]);
    assert_eq!(decode("a;b\n1,234;1.234,5"), [r#"{"a":1.234,"b":1234.5}"#]);
}

#[test]
fn an_ambiguous_mark_is_settled_by_the_rest_of_the_file_or_by_the_user() {
    let read = |given: Option<&str>, table: &str| {
        let options = |spelling| DecodeOptions { spelling, ..DecodeOptions::default() };
        let given = Spelling { decimal: given.map(|mark| mark.parse().unwrap()), ..Spelling::default() };
        let spelling = surveyed(Decoder::new(Format::Csv, options(given)), table);
        spelling.map_or_else(|error| error, |spelling| decode_with("", &options(spelling), table).concat())
    };
    assert_eq!(read(None, "a\tb\nx\t1,234\ny\t0,5"), r#"{"a":"x","b":1.234}{"a":"y","b":0.5}"#);
    assert_eq!(read(None, "a\tb\nx\t1,234\ny\t0.5"), r#"{"a":"x","b":1234}{"a":"y","b":0.5}"#);
    assert_eq!(read(None, "a;b\n1;2.130\n2;0.5"), r#"{"a":1,"b":2.130}{"a":2,"b":0.5}"#);
    for doubtful in ["a\tb\nx\t1,234\ny\t5", "a\tb\nx\t1,234\n0.5\t0,5", "a;b\nx;1.234"] {
        let refusal = read(None, doubtful);
        assert!(refusal.starts_with("line 2: `1") && refusal.contains("--decimal comma"), "{refusal}");
    }
    assert_eq!(read(Some("comma"), "a;b\n1,234;\u{2212}1.234"), r#"{"a":1.234,"b":-1234}"#);
    assert_eq!(read(Some("point"), "a;b\n1,234;1.234"), r#"{"a":1234,"b":1.234}"#);
}

#[test]
fn a_cell_is_read_alike_whatever_plain_numbers_are_above_it() {
    for_seeds(1000, |rng| {
        let cell = String::from_utf8(damage(rng, "-120.25", b"0019.-", 4)).unwrap();
        let last = |above: &str| decode(format!("a,b\nx,{above}\nx,{cell}")).pop();
        assert_eq!(last("1"), last("0.5"), "{cell}");
    });
}

#[test]
fn a_separator_that_is_given_wins() {
    let spelling = Spelling { separator: Some(":".parse().unwrap()), ..Spelling::default() };
    let seen = decode_with("", &DecodeOptions { spelling, ..DecodeOptions::default() }, "a,b:c\n\"1:\n\":2,5");
    assert_eq!(seen, [r#"{"a,b":"1:\n","c":2.5}"#]);
}

#[test]
fn odd_tables_lose_nothing() {
    for (input, wanted) in [
        (",a,a,a_2,,b\n0,1,2,3,,5", r#"{"column_1":0,"a":1,"a_3":2,"a_2":3,"b":5}"#),
        ("Heart rate\n80\n81,5", r#"{"Heart rate":80}{"Heart rate":81.5}"#),
        ("full name\nA B\nC D", r#"{"full name":"A B"}{"full name":"C D"}"#),
        ("Doors\ndoor,state\nfront,open", r#"{"door":"front","state":"open"}"#),
        ("Ward\n\ntemp\n21", r#"{"temp":21}"#),
        ("# of beds,ward\n3,12E3", r##"{"# of beds":3,"ward":"12E3"}"##),
        ("a\n1\n\"\"\n2", r#"{"a":1}{"a":null}{"a":2}"#),
        ("a;b\nA;x\nB;M,N\nC;E, 7", r#"{"a":"A","b":"x"}{"a":"B","b":"M,N"}{"a":"C","b":"E, 7"}"#),
        ("state\nopen\nshut\n3", r#"{"state":"open"}{"state":"shut"}{"state":3}"#),
        ("a;b\n2\u{a0}130;1\u{202f}234,5", r#"{"a":2130,"b":1234.5}"#),
        ("a,b\n(0.5),(2)\n３２．５,7\n1.5-,(2)", r#"{"a":-0.5,"b":"(2)"}{"a":32.5,"b":7}{"a":-1.5,"b":-2}"#),
        ("a\u{a0}b\n1\t2", r#"{"a":1,"b":2}"#),
        ("kind,n\npart,1\ntotal,2", r#"{"kind":"part","n":1}{"kind":"total","n":2}"#),
        ("tag rssi\nab -50", r#"{"tag":"ab","rssi":-50}"#),
        ("a,b\n#1,5\" disk", r##"{"a":"#1","b":"5\" disk"}"##),
        ("a,b\n1,x;y", r#"{"a":1,"b":"x;y"}"#),
    ] {
        assert_eq!(decode(input).concat(), wanted);
    }
}

#[test]
fn an_empty_cell_in_a_lone_column_with_no_name_is_an_empty_object() {
    assert_eq!(decode("\u{2003}\n1\n\"\"\n"), [r#"{"column_1":1}"#, "{}"]);
}

#[test]
fn an_invalid_or_ambiguous_table_is_refused_with_its_line() {
    for (input, wanted) in [
        (&b"a,b\n1,\"x\ny\"\n2\n"[..], "line 4: the row has 1 cell, but the table has 2 columns"),
        (b"a,b,\n1,5,2\n3,5,4", "line 2: the row has 3 cells"),
        (b"a,b,c\n1,2,3\n4,5", "line 3: the row has 2 cells"),
        (b"a,b\n1,2\n3,\"x\n4,y\n", "line 3: a quote in this row is not closed"),
        (b"a,b\n1,2\n3,\"x\n4,\"y\"\n", "line 3: a cell goes on after its closing quote"),
        (b"1,2\n3,4\n", "line 1: the table seems to have no header"),
        (b"1 2\n3 4\n", "line 1: the table seems to have no header"),
        (b"08:00,open\n08:01,shut\n", "line 1: the table seems to have no header"),
        (b"1,2,3\na,b\n4,5", "line 1: this may be a title"),
        (b"time,temp\nstart,warm\n1,2\n", "line 2: this row has only words"),
        (b"a\tb\n1\t1,234", "line 2: `1,234` may be a fraction or thousands"),
        (b"a;b\n0,5;1.234", "line 2: `1.234` may be a fraction or thousands"),
        (b"a\tb\n1\t1.234\n2\t0,5", "line 3: `0,5` has another decimal mark than `1.234` on line 2"),
        (b"Ward 3, north\ntag,rssi\nE200A,-61", "line 2: this row has only words"),
        (b"id,st\nA8,ok\nid,st,v\nA9,ok,22", "line 1: this may be a title"),
        (b"a,b\n1,2\nb,a\n2,1", "line 3: this row is a new header"),
        (b"a,b\n1,2\na,c\n2,1", "line 3: this row is a new header"),
        (b"a,b\n1,\xcf\xe0\xeb\xe0\xf2\xe0", "line 2: the text is neither UTF-8 nor"),
        (b"a,b\n1,\xc3\xa9\n2,\xc3", "line 3: the text is not valid UTF-8"),
        (b"a;b\n1;2.130\n2;3", "line 2: `2.130` may be a fraction or thousands"),
        (b"t,n\n08:00,1\nTotal,1", "line 3: this row starts with `Total`"),
        (b"temp\nerror\n21", "line 2: this row has only words"),
        (b"name\nA 1\nB C\nD 2", "line 2: this may be a title"),
        (b"PK\x03\x04\0\0", "line 1: a zero byte cuts into this line"),
    ] {
        assert_refused(decode(input), wanted);
    }
}

#[test]
fn a_column_may_give_the_time() {
    let timed = |input| decode_with("", &DecodeOptions { time_field: Some("t".into()), ..Default::default() }, input);
    assert_eq!(timed("a; t\n1;2,5"), [r#"{"a":1,"t":2.5}@2500000"#]);
    assert_eq!(timed("t,a\n1970-01-01 00:00:03,x"), [r#"{"t":"1970-01-01 00:00:03","a":"x"}@3000000"#]);
    assert_refused(timed("t,a\n,1"), "line 2: the time field `t` is unreadable");
    assert_refused(timed("a,b\n1,2"), "line 2: the item has no time field `t`; the columns are `a`, `b`");
    assert_refused(timed("T,b\n1,2"), "line 2: the item has no time field `t`; did you mean `T`?");
}

#[test]
fn a_live_table_flows_from_its_first_row() {
    for (start, wanted) in [("a,b\n1,x\n", 1), ("a b\n1 2\r", 1), ("a\n1\n", 1), (&"a,b\nx,y\n".repeat(4), 4)] {
        let mut count = 0;
        Decoder::new(Format::Csv, DecodeOptions::default()).feed(start.as_bytes(), &mut |_| count += 1).unwrap();
        assert_eq!(count, wanted, "{start}");
    }
}

#[test]
fn a_short_table_of_words_flows_when_the_input_pauses_unless_it_may_be_a_title_and_a_header() {
    for (start, wanted) in [("door,state\nfront,open\n", 1), ("Ward 3, north\ntag,rssi\n", 0), ("a,b\n", 0)] {
        let mut count = 0;
        let mut decoder = Decoder::new(Format::Csv, DecodeOptions::default());
        decoder.feed(start.as_bytes(), &mut |_| count += 1).unwrap();
        decoder.pause(false, &mut |_| count += 1).unwrap();
        assert_eq!(count, wanted, "{start}");
    }
}

#[test]
fn a_skipped_title_and_an_assumed_encoding_are_remarked_on() {
    let mut decoder = Decoder::new(Format::Csv, DecodeOptions::default());
    decoder.feed(b"Ward\nMarch\n# by hand\na,b\n1,\xe9\n", &mut |_| {}).unwrap();
    let wanted = ["lines 1 to 2 were skipped as a title", "line 5 is not UTF-8, so the table was read as Windows-1252"];
    assert_eq!(decoder.remarks(), wanted);
}

#[test]
fn memory_is_bounded() {
    let limited = |max_item_bytes, input: &str| {
        decode_with("", &DecodeOptions { max_item_bytes, ..DecodeOptions::default() }, input)
    };
    assert_eq!(limited(13, "a,b\n1,2"), [r#"{"a":1,"b":2}"#]);
    assert_refused(limited(12, "a,b\n1,2"), "large line 2: the item is larger");
    assert_refused(limited(20, &format!("a,b\n1,\"x\n{}", "2,y\n".repeat(9))), "line 2: a quote");
    let swelling = format!("{}\n{}", "a".repeat(100_000), "1\n".repeat(1000));
    let fed = Decoder::new(Format::Csv, DecodeOptions::default()).feed(swelling.as_bytes(), &mut |_| {});
    assert!(fed.unwrap_err().to_string().contains("32 times"));
}

#[test]
fn millions_of_blank_lines_below_a_wide_header_give_no_rows() {
    let names = Vec::from_iter((0..40_000).map(|number| format!("c{number}")));
    let table = format!("{}\n{}{}", names.join(","), vec!["08:00"; names.len()].join(","), "\n".repeat(2_000_000));
    let mut count = 0;
    Decoder::new(Format::Csv, DecodeOptions::default()).feed(table.as_bytes(), &mut |_| count += 1).unwrap();
    assert_eq!(count, 1);
}

#[test]
fn only_a_plain_table_is_guessed_from_its_content() {
    for table in [CLEAN, SAVED[2], SAVED[4], SAVED[7], SAVED[8], "a b\n1 2\n"] {
        assert_eq!(Format::guess(None, table.as_bytes()), Format::Csv, "{table}");
    }
    for log in ["up, at last\ndown, again\n", "link up\nretry 3\n", "started\n1\n", "1,2\n3,4\n", "a,b\n"] {
        assert_eq!(Format::guess(None, log.as_bytes()), Format::Lines, "{log}");
    }
}

#[test]
fn a_damaged_table_gives_only_json_objects_however_it_is_chunked() {
    for_seeds(3000, |rng| {
        let saved = SAVED[rng.usize(..SAVED.len())];
        let bytes = damage(rng, saved, b",,;|\t\"\"\\#-+.001e \n\r\xa0\xff", 7);
        Format::guess(Some(["a", "a.txt", "a.json"][rng.usize(..3)]), &bytes);
        let options = DecodeOptions { max_item_bytes: rng.usize(..200), ..DecodeOptions::default() };
        let seen = decode_with(["", "", "a", "a,,c"][rng.usize(..4)], &options, bytes);
        for item in seen.iter().filter(|seen| !seen.starts_with('l')) {
            assert!(item.len() <= options.max_item_bytes);
            serde_json::from_str::<serde_json::Map<_, _>>(item).unwrap();
        }
    });
}
