//! JSON, JSON Lines, XML, text and bytes.

use hourglass_formats::Format::{Bytes, Csv, Json, JsonLines, Lines, Xml};
use hourglass_formats::{Format, check_json, check_xml};

use super::*;

const PIECES: &[u8] = b"{}[]<>/!?&;:,\"'\\-+.0eu \n\r\0\xff\xd8";

/// A `LINE:PAYLOAD[@TIME]` for each reading, and then the error if there is one.
#[track_caller]
fn decode_with(format: Format, options: &DecodeOptions, input: impl AsRef<[u8]>) -> Vec<String> {
    let show = |reading: Reading<'_>| format!("{}:{}", reading.line, payload_and_time(reading));
    decode_by(|| Decoder::new(format, options.clone()), input.as_ref(), show)
}

#[track_caller]
fn decode(format: Format, input: impl AsRef<[u8]>) -> Vec<String> {
    decode_with(format, &DecodeOptions::default(), input)
}

const SAMPLES: [(Format, &str, &[&str]); 4] = [
    (JsonLines, " {\"b\":1.50, \"a\":\"é😀\"} \n\n[1e3]\n7", &["1:{\"b\":1.50, \"a\":\"é😀\"}", "3:[1e3]", "4:7"]),
    (
        Json,
        "[\n  {\n    \"a\": [1,\n 2],\n\n \"b\": \"é]\\\"\"\n  }, -0.0,[]\n]{}\"x\" null [] 7",
        &["2:{\"a\": [1,2],\"b\": \"é]\\\"\"}", "7:-0.0", "7:[]", "8:{}", "8:\"x\"", "8:null", "8:7"],
    ),
    (
        Xml,
        "<?xml version=\"1.0\"?>\n<!DOCTYPE a SYSTEM 'a>'><!-- <x> -->\n<a b='/>'>é\n<![CDATA[</a>]]><!--></a>--><a/></a>\n<b/>\n",
        &["3:<a b='/>'>é\n<![CDATA[</a>]]><!--></a>--><a/></a>", "5:<b/>"],
    ),
    (Lines, "one 😀\n\n two \nx", &["1:one 😀", "3: two ", "4:x"]),
];

#[test]
fn any_encoding_and_line_end_gives_the_same_readings() {
    for (format, clean, wanted) in SAMPLES {
        for (mark, line_end) in [("", "\n"), ("\u{feff}", "\r\n"), ("", "\r")] {
            let text = format!("{mark}{}", clean.replace('\n', line_end));
            assert_eq!(decode(format, &text), wanted);
            let text = format!("\u{feff}{}", clean.replace('\n', line_end));
            assert_eq!(decode(format, text.encode_utf16().flat_map(u16::to_le_bytes).collect::<Vec<_>>()), wanted);
            assert_eq!(decode(format, text.encode_utf16().flat_map(u16::to_be_bytes).collect::<Vec<_>>()), wanted);
        }
        assert!(decode(format, "").is_empty());
    }
    assert_eq!(decode(Bytes, "\u{feff}a\r\n"), ["1:\u{feff}a\r\n"]);
    assert!(decode(Bytes, "").is_empty());
}

#[test]
fn utf16_without_a_byte_order_mark_is_refused_and_never_misread() {
    let short_and_table = [(Lines, "1\n2\n"), (Csv, "a,b\n1,2\n")];
    for (format, text) in SAMPLES.map(|(format, text, _)| (format, text)).into_iter().chain(short_and_table) {
        for to_bytes in [u16::to_le_bytes, u16::to_be_bytes] {
            assert_ends(decode(format, Vec::from_iter(text.encode_utf16().flat_map(to_bytes))), "line ");
        }
    }
    assert_ends(decode(Lines, "u\0p\0"), "zero byte");
    assert_eq!(decode(Lines, "21.5\0"), ["1:21.5\0"]);
}

#[test]
fn a_complete_line_is_emitted_at_once() {
    for line in ["1\n", "1\r"] {
        let mut count = 0;
        Decoder::new(JsonLines, DecodeOptions::default()).feed(line.as_bytes(), &mut |_| count += 1).unwrap();
        assert_eq!(count, 1);
    }
}

#[test]
fn bad_input_is_refused_with_its_place_and_cause() {
    let cases: [(Format, &[u8], &str); 22] = [
        (JsonLines, b"1\r\n  {\"\xc3\xa9\":NaN}", "line 2, column 8: invalid JSON: `NaN` is not a number"),
        (JsonLines, b"[-Infinity]", "write null"),
        (JsonLines, b"{\"a\":1,}", "remove the comma"),
        (JsonLines, b"{\"a\":1}{}", "column 8"),
        (JsonLines, b"{'a':1}", "double quotes"),
        (JsonLines, b"1\n\"a\xff\"", "line 2, column 3: the text is not valid UTF-8"),
        (Lines, b"a\nb\xc3", "line 2, column 2: the text is not valid UTF-8"),
        (Lines, b"\xff\xfea\0\n\0\0\xdc", "line 2: the text is not valid UTF-16"),
        (Lines, b"\xff\xfea\0b", "not valid UTF-16"),
        (Json, b"[{\n  \"a\": 1\n  2}]", "line 3, column 3"),
        (Json, b"{\"a\":\"b\nc\"}", "closing quote"),
        (Json, b"// saved by hand\n[1]", "no comments"),
        (Json, b"[1,2", "add its `]`"),
        (Json, b"[1,]", "remove the comma"),
        (Json, b"{},{}", "between values"),
        (Xml, b"<a/>\n <a>\n<b></a>", "line 3, column 4: invalid XML: found `</a>` while `<b>` is open"),
        (Xml, b"<a>R&D</a>", "`&amp;`"),
        (Xml, b"<a>&nbsp;</a>", "`&nbsp;`"),
        (Xml, b"<a b='<'/>", "`&lt;`"),
        (Xml, b"<a>\x01</a>", "may not hold"),
        (Xml, b"<a/>b", "outside any element"),
        (Xml, b"<!DOCTYPE a [<!ENTITY b 'c'>]><a/>", "internal subset"),
    ];
    for (format, input, wanted) in cases {
        assert_ends(decode(format, input), wanted);
    }
}

#[test]
fn an_item_of_exactly_the_limit_is_taken_and_one_byte_more_is_not() {
    let limit = |max_item_bytes| DecodeOptions { max_item_bytes, ..DecodeOptions::default() };
    for (format, input) in [
        (JsonLines, "   \"12345678\"    \r\n"),
        (Json, "[ [\n  1234,\n  678] ]"),
        (Json, "1234567890 "),
        (Xml, "<!-- a long comment --><a>123</a>\n"),
        (Lines, "1234567890\r\n"),
        (Bytes, "1234567890"),
    ] {
        assert_eq!(decode_with(format, &limit(10), input), decode(format, input));
        assert_ends(
            decode_with(format, &limit(9), input),
            "large line 1: the item is larger than the item size limit of 9 B",
        );
    }
    assert_ends(
        decode_with(Json, &limit(30), format!("{{\"a\":1\n{}", "{\"a\":1}\n".repeat(9))),
        "line 2, column 1: invalid JSON",
    );
    assert_ends(decode_with(Xml, &limit(30), "<a><b></a>\n".repeat(9)), "line 1, column 7: invalid XML");
}

#[test]
fn nesting_is_taken_up_to_the_limit() {
    for (format, open, close) in [(JsonLines, "[", "]"), (Json, "{\"a\":", "}"), (Xml, "<a>", "</a>")] {
        let nested = |depth| format!("{}1{}", open.repeat(depth), close.repeat(depth));
        assert_eq!(decode(format, nested(64)), [format!("1:{}", nested(64))]);
        assert_ends(decode(format, nested(65)), "nesting limit of 64");
        assert_ends(decode(format, nested(20_000)), "nesting limit of 64");
    }
    let deep = format!("{}1{}", "{\"a\":[[".repeat(60), "]]}".repeat(60));
    assert!(check_json(&deep, &DecodeOptions { max_depth: 180, ..DecodeOptions::default() }).is_ok());
}

#[test]
fn a_named_time_field_must_be_there_and_readable() {
    let options = DecodeOptions { time_field: Some("a.t".into()), ..DecodeOptions::default() };
    for (format, input, wanted) in [
        (JsonLines, r#"{"a":{"t":1},"a.t":2.5}"#, "@2500000"),
        (Json, r#"[{"a":{"t":"1970-01-01 00:00:03"}}]"#, "@3000000"),
        (Xml, "<r a.t='4'/>", "@4000000"),
        (Xml, "<r><x><a.t>1</a.t></x><a.t> 5 </a.t>6</r>", "@5000000"),
        (JsonLines, "\n{}", "line 2: the item has no time field `a.t`"),
        (JsonLines, r#"{"a.t":null}"#, "`null` is not a time"),
        (Xml, "<r/>", "no time field"),
        (Lines, "x", "no fields"),
        (Bytes, "x", "no fields"),
    ] {
        assert_ends(decode_with(format, &options, input), wanted);
    }
}

#[test]
fn a_single_value_is_checked_as_an_item_of_a_stream_is() {
    let options = DecodeOptions::default();
    assert_eq!(check_json(" [\r\n  1.0,\n\t2\n] ", &options).unwrap().0, "[1.0,2]");
    assert_eq!(check_json("[1\n2]", &options).unwrap_err().line(), 2);
    assert_eq!(check_xml("<?xml version='1.0'?>\n<a>\r\n</a><!-- b -->", &options).unwrap().0, "<a>\n</a>");
    assert!(check_xml("<a/><a/>", &options).is_err() && check_json("", &options).is_err());
    let small = DecodeOptions { max_item_bytes: 3, ..options };
    assert!(
        check_xml("<a/>", &small).unwrap_err().is_too_large() && check_json("1234", &small).unwrap_err().is_too_large()
    );
}

#[test]
fn damaged_input_gives_only_valid_items_however_it_is_chunked() {
    for_seeds(3000, |rng| {
        let (format, clean, _) = SAMPLES[rng.usize(..SAMPLES.len())];
        let options = DecodeOptions { max_item_bytes: rng.usize(..120), ..DecodeOptions::default() };
        for item in
            decode_with(format, &options, damage(rng, clean, PIECES, 3)).iter().filter(|seen| !seen.starts_with('l'))
        {
            let (_, payload) = item.split_once(':').unwrap();
            match format {
                Xml => assert_eq!(check_xml(payload, &options).unwrap().0, payload),
                Lines => assert!(!payload.contains(['\n', '\r'])),
                _ => assert_eq!(check_json(payload, &options).unwrap().0, payload),
            }
        }
    });
}

#[test]
fn a_json_error_is_placed_inside_the_text_and_brackets_in_strings_do_not_nest() {
    for_seeds(20_000, |rng| {
        let bytes = damage(rng, r#"{"a":[-10.5e+3,0,true,null,{}],"b\u00e9\n":{"c":[[],false]}}"#, PIECES, 3);
        let text = String::from_utf8_lossy(&bytes);
        if let Err(error) = check_json(&text, &DecodeOptions::default()) {
            assert!(error.line() as usize <= text.split(['\n', '\r']).count(), "{text}");
        }
    });
    let shallow = DecodeOptions { max_depth: 2, ..DecodeOptions::default() };
    assert!(check_json(r#"[["[[\"[["],[],{}]"#, &shallow).is_ok());
    let too_deep = check_json(r#"["\\",[[]]]"#, &shallow).unwrap_err().to_string();
    assert!(too_deep.starts_with("line 1, column 8: the item is nested deeper"), "{too_deep}");
}

#[test]
fn a_format_is_told_by_content_type_extension_or_content() {
    for format in [JsonLines, Json, Csv, Format::Senml, Format::SenmlStream, Xml, Lines, Bytes] {
        let header = format!("{} ; Charset=\"UTF-8\"", format.content_type().to_uppercase());
        assert_eq!(Format::from_content_type(&header), format);
    }
    for header in ["application/senml+cbor", "image/svg+xml", "a/b", ""] {
        assert_eq!(Format::from_content_type(header), Bytes, "{header}");
    }
    assert_eq!(Format::guess(Some("a.b/C.XML"), b"{}"), Xml);
    assert_eq!(Format::guess(Some("a.tsv"), b""), Csv);
    assert_eq!(Format::guess(None, b"\xff\xfe<\0a\0/\0>\0"), Xml);
    for (start, format) in [
        ("\u{feff}{\"a\":1}\n{\"a", JsonLines),
        ("{\n \"a\"", Json),
        ("[{\"a\":1},{\"a", Json),
        ("[1,2]\n", Json),
        ("[1,2]\n[3,4]\n", JsonLines),
        ("1\n2\n", JsonLines),
        ("[2026-12-25 08:00] up\n", Lines),
        ("<13>up\n", Lines),
        ("1\nup\n", Lines),
        ("97}\n{\"a\":1}\n", JsonLines),
    ] {
        assert_eq!(Format::guess(Some("capture.log"), start.as_bytes()), format, "{start}");
    }
}
