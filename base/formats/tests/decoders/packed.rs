//! Workbooks, gzip, other charsets, and files that are not text.

use std::io::{Cursor, Read, Write};
use std::ops::ControlFlow;

use flate2::write::GzEncoder;
use hourglass_formats::{Format, Gunzip, binary_kind, sheet_as_csv};
use zip::write::SimpleFileOptions;

use super::*;

/// Style 1 is a date, and style 2 a time of day.
fn workbook(is_1904: bool, sheets: &[(&str, &str)]) -> Vec<u8> {
    let each =
        |write: fn(usize, &str) -> String| String::from_iter(sheets.iter().enumerate().map(|(at, it)| write(at, it.0)));
    let names = each(|at, name| format!(r#"<sheet name="{name}" r:id="s{at}"/>"#));
    let kind = "http://schemas.openxmlformats.org/officeDocument/2006/relationships";
    let targets =
        each(|at, _| format!(r#"<Relationship Id="s{at}" Type="KIND/worksheet" Target="worksheets/{at}.xml"/>"#));
    let parts = [
        ("_rels/.rels", r#"<Relationships><Relationship Id="w" Type="KIND/officeDocument" Target="xl/workbook.xml"/></Relationships>"#.to_owned()),
        ("xl/workbook.xml", format!(r#"<workbook xmlns:r="KIND"><workbookPr date1904="{is_1904}"/><sheets>{names}</sheets></workbook>"#)),
        ("xl/_rels/workbook.xml.rels", format!("<Relationships>{targets}</Relationships>")),
        ("xl/styles.xml", r#"<styleSheet><cellXfs><xf numFmtId="0"/><xf numFmtId="22"/><xf numFmtId="21"/></cellXfs></styleSheet>"#.into()),
    ];
    let parts = parts.into_iter().map(|(name, xml)| (name.to_owned(), xml.replace("KIND", kind)));
    let sheets = sheets.iter().enumerate().map(|(at, (_, rows))| {
        (format!("xl/worksheets/{at}.xml"), format!("<worksheet><sheetData>{rows}</sheetData></worksheet>"))
    });
    let mut archive = zip::ZipWriter::new(Cursor::new(Vec::new()));
    for (name, xml) in parts.chain(sheets) {
        archive.start_file(name, SimpleFileOptions::default().compression_level(Some(6))).unwrap();
        archive.write_all(xml.as_bytes()).unwrap();
    }
    archive.finish().unwrap().into_inner()
}

/// Each cell is a text, a number, or `STYLE@NUMBER`. An empty one is left out.
fn row(number: usize, cells: &[&str]) -> String {
    let cell = |(column, text): (char, &&str)| match text.split_once('@') {
        _ if text.is_empty() => String::new(),
        Some((style, value)) => format!(r#"<c r="{column}{number}" s="{style}"><v>{value}</v></c>"#),
        None if text.parse::<f64>().is_ok() => format!(r#"<c r="{column}{number}"><v>{text}</v></c>"#),
        None => format!(r#"<c r="{column}{number}" t="inlineStr"><is><t>{text}</t></is></c>"#),
    };
    format!(r#"<row r="{number}">{}</row>"#, String::from_iter(('A'..).zip(cells).map(cell)))
}

fn items_of(file: &[u8], sheet: Option<&str>, time_field: &str) -> Vec<String> {
    let mut csv = Vec::new();
    let converted = sheet_as_csv(&mut Cursor::new(file), sheet, 1 << 20, &mut |chunk| {
        csv.extend(chunk);
        ControlFlow::Continue(())
    });
    let options = DecodeOptions { time_field: Some(time_field.into()), ..DecodeOptions::default() };
    match converted {
        Ok(_) => decode_by(|| Decoder::new(Format::Workbook, options.clone()), &csv, payload_and_time),
        Err(error) => vec![error.to_string()],
    }
}

#[test]
fn a_sheet_is_read_as_a_table_with_its_dates() {
    let rows = [
        row(1, &["Pond; north"]),
        row(3, &["day", "clock", "temp", "note"]),
        row(4, &["1@46381", "2@0.5", "1.234", "say \"a,b\""]),
        row(6, &["1@46382", "2@0.25", "", ""]),
        row(7, &["soon", "2@0.25", "1", ""]),
    ];
    let file = workbook(false, &[("Notes", &row(1, &["nothing"])), ("Data", &rows.concat())]);
    assert_eq!(Format::guess(None, &file), Format::Workbook);
    let seen = items_of(&file, Some("data"), "day,clock");
    assert_eq!(
        seen[0],
        r#"{"day":"2026-12-25","clock":"12:00:00","temp":1.234,"note":"say \"a,b\""}@1798200000000000"#
    );
    assert_eq!(seen[1], r#"{"day":"2026-12-26","clock":"06:00:00","temp":null,"note":null}@1798264800000000"#);
    assert!(seen[2].starts_with("line 7: "), "{seen:?}");
    assert_ends(items_of(&file, Some("Sheet1"), "t"), "its sheets are `Notes`, `Data`");
}

#[test]
fn any_date_cell_gives_its_second_and_a_damaged_workbook_never_panics() {
    for_seeds(100, |rng| {
        let is_1904 = rng.bool();
        let day = rng.i64(20_000..25_000) * 86_400;
        let seconds = Vec::from_iter([0, 1, 86_399, rng.i64(0..86_400)].map(|second| day + second));
        // A spreadsheet's arithmetic leaves a time a little short of its second.
        let serial = |second: &i64| {
            format!("1@{}", (*second as f64 - 1e-5) / 86_400.0 + if is_1904 { 24_107.0 } else { 25_569.0 })
        };
        let rows = (2..).zip(&seconds).map(|(number, second)| row(number, &[&serial(second), "1"]));
        let mut file = workbook(is_1904, &[("a", &(row(1, &["t", "v"]) + &String::from_iter(rows)))]);
        let times =
            Vec::from_iter(items_of(&file, None, "t").iter().map(|item| item.rsplit('@').next().unwrap().to_owned()));
        assert_eq!(times, Vec::from_iter(seconds.iter().map(|second| format!("{second}000000"))));
        let at = rng.usize(..file.len());
        file[at] ^= 1 << rng.u8(..8);
        assert!(!items_of(&file, None, "t").is_empty());
    });
}

#[test]
fn input_that_expands_too_far_or_is_cut_short_is_refused() {
    let mut member = GzEncoder::new(Vec::new(), Default::default());
    member.write_all(&vec![b'\n'; 1 << 20]).unwrap();
    let member = member.finish().unwrap();
    let unpack = |bytes: &[u8]| Gunzip::new(bytes).read_to_end(&mut Vec::new()).map_err(|error| error.to_string());
    assert_eq!(unpack(&member.repeat(3)), Ok(3 << 20));
    assert!(unpack(&member.repeat(1000)).unwrap_err().contains("expands past the limit"));
    assert!(unpack(&member[..member.len() - 9]).unwrap_err().contains("cut short"));
    assert_ends(items_of(&workbook(false, &[("a", &" ".repeat(60 << 20))]), None, "t"), "expands past the limit");
}

#[test]
fn a_named_charset_is_decoded() {
    for (name, bytes) in
        [("windows-1251", &b"\xf2\xe5\xf1\xf2\n"[..]), ("utf-16be", b"\x04\x42\x04\x35\x04\x41\x04\x42\0\n")]
    {
        let spelling = Spelling { charset: name.parse().ok(), ..Spelling::default() };
        let decoder = || Decoder::new(Format::Lines, DecodeOptions { spelling, ..DecodeOptions::default() });
        assert_eq!(decode_by(decoder, bytes, payload_and_time), ["тест"]);
    }
}

#[test]
fn an_image_or_an_archive_is_named_and_text_that_starts_like_one_is_not() {
    assert_eq!(binary_kind(b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR").as_deref(), Some("an image (png)"));
    assert_eq!(binary_kind(b"PK\x03\x04\x14\0\0\0\x08\0").as_deref(), Some("an archive (zip)"));
    assert_eq!(binary_kind(b"BMP280,temp\n1,2\n"), None);
}
