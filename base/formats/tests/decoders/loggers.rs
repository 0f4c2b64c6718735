//! Tables as loggers write them: with units, short rows and the traces of power cuts.

use hourglass_formats::{Format, Units};

use super::*;

fn decoder(header_rows: &str) -> Decoder {
    let spelling = Spelling { header_rows: header_rows.parse().ok(), ..Spelling::default() };
    Decoder::new(Format::Csv, DecodeOptions { spelling, ..DecodeOptions::default() })
}

#[track_caller]
fn decode(input: &str) -> Vec<String> {
    decode_by(|| decoder(""), input.as_bytes(), payload_and_time)
}

fn fed(mut decoder: Decoder, input: &str) -> Decoder {
    decoder.feed(input.as_bytes(), &mut |_| {}).and_then(|()| decoder.finish(&mut |_| {})).unwrap();
    decoder
}

const ITEMS: [&str; 2] = [r#"{"n":1,"temp":4.5,"rh":80}"#, r#"{"n":2,"temp":5.5,"rh":81}"#];

#[test]
fn rows_under_the_names_are_not_readings_and_give_the_units() {
    let headers = [
        ("n,temp,rh\n,°C,%\n", ",", "°C"),
        ("n;temp;rh\n[-];[degC];[%]\n", ";", "degC"),
        ("Station 5\n\nn,temp,rh\n1,degree_C,percent\n", ",", "degree_C"),
        ("# n temp rh\n# - degC %\n", " ", "degC"),
        ("#n temp rh\n#no degC %\n", " ", "degC"),
        ("#\n# made up\nn\ttemp\trh\n5s\t14n\t14n\n", "\t", ""),
        (
            "\"TOA5\",\"x\",\"1\",\"2\"\n\"n\",\"temp\",\"rh\"\n\"RN\",\"whatever\",\"1\"\n\"\",\"Avg\",\"Smp\"\n",
            ",",
            "whatever",
        ),
        ("\"TOA5\",\"x\",\"1\"\n\"n\",\"temp\",\"rh\"\n\"\",\"\",\"\"\n\"\",\"Avg\",\"Smp\"\n", ",", ""),
    ];
    for (header, separator, unit) in headers {
        let [first, second] = ["1,4.5,80\n", "2,5.5,81\n"].map(|row| row.replace(',', separator));
        assert_eq!(decode(&format!("{header}{first}{second}")), ITEMS, "{header}");
        assert_eq!(decode(header), [""; 0], "{header}");
        let units = fed(decoder(""), &format!("{header}{first}")).units();
        assert_eq!(units.get("temp").map_or("", String::as_str), unit, "{header}");
        if !header.starts_with("Station") {
            assert_eq!(decode(&format!("{header}{first}{header}{second}")), ITEMS, "{header} twice");
        }
    }
}

#[test]
fn a_header_that_waits_for_its_first_reading_sends_nothing() {
    for header in ["n,temp,rh\ns,C,g\n", "n,temp,rh\n,°C,%\nSmp,Avg,Avg\n", "TOA5,x\nn,temp,rh\na,b,x\nd,e,y\n"] {
        let mut decoder = decoder("");
        let mut count = 0;
        decoder.feed(header.as_bytes(), &mut |_| count += 1).unwrap();
        decoder.pause(true, &mut |_| count += 1).unwrap();
        decoder.feed(b"1,4.5,80\n", &mut |_| count += 10).unwrap();
        assert_eq!(count, 10, "{header}");
    }
}

#[test]
fn other_rows_of_words_are_refused_until_the_user_says_what_they_are() {
    let table = "n,temp,rh\nindex,outside,inside\nraw,probe,probe\n1,4.5,80\n2,5.5,81\n";
    assert_ends(decode(table), "line 2: this row has only words above numbers; give --header-rows 3");
    assert_eq!(decode_by(|| decoder("3"), table.as_bytes(), payload_and_time), ITEMS);
    assert_eq!(decode_by(|| decoder("1"), table.as_bytes(), payload_and_time).len(), 4);
    assert_eq!(fed(decoder("1"), table).units(), Units::new());
    assert_eq!(decode("unit,factor\nkg,1\nm,2\n").len(), 2);
    assert_eq!(decode("grade,class\nA,B\n").len(), 1);
}

#[test]
fn a_row_may_lack_its_last_cells_unless_it_looks_like_something_else() {
    let short = r#"{"n":2,"temp":5.5,"rh":null}"#;
    assert_eq!(decode("n,temp,rh\n1,4.5,80\n2,5.5\n"), [ITEMS[0], short]);
    assert_eq!(decode("Plot: pond\nn,temp,rh\n2,5.5\n2,5.5\n1,4.5,80\n"), [short, short, ITEMS[0]]);
    assert_eq!(decode("n,temp,rh\n2,5.5\n2,5.5"), [short, short]);
    for bad in ["2,5.", "logger restarted\n", "Min,4.5\n", "2,open\n", "2\n"] {
        assert_ends(decode(&format!("n,temp,rh\n1,4.5,80\n{bad}")), "line 3: the row has");
    }
    assert_ends(decode("n temp rh\n1 4.5 80\n2 81\n"), "line 3: the row has");
}

#[test]
fn a_line_end_inside_quotes_is_kept_as_it_was() {
    assert_eq!(decode("n,note\r\n1,\"a\r\nb\nc\rd\"\r\n"), [r#"{"n":1,"note":"a\r\nb\nc\rd"}"#]);
}

#[test]
fn zero_bytes_between_lines_change_no_item_and_are_counted() {
    for_seeds(200, |rng| {
        let (format, lines) = rng
            .choice([
                (Format::Csv, ["n,temp\n", "1,4.5\r\n", "2,5.5\n"]),
                (Format::JsonLines, ["{}\n", "[1]\r\n", "2\n"]),
                (Format::Lines, ["a\n", "b\r\n", "c\n"]),
                (Format::Influx, ["m v=1\n", "m v=2\r\n", "m v=3\n"]),
            ])
            .unwrap();
        let decoder = || Decoder::new(format, DecodeOptions::default());
        let runs = [(); 4].map(|()| "\0".repeat(rng.usize(..3) * rng.usize(1..300)));
        let damaged =
            String::from_iter(runs.iter().zip(lines.into_iter().chain([""])).flat_map(|(run, line)| [run, line]));
        let decoded = |input: &str| decode_by(decoder, input.as_bytes(), payload_and_time);
        assert_eq!(decoded(&damaged), decoded(&lines.concat()));
        assert_eq!(
            fed(decoder(), &damaged).zero_runs().runs as usize,
            runs.iter().filter(|run| !run.is_empty()).count()
        );
    });
    assert_ends(decode("n,temp\n1,4.5\n2,5\0\0\x003,6.5\n"), "line 3: a zero byte cuts into this line");
}
