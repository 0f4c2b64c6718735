//! InfluxDB line protocol in, JSON objects out.

use hourglass_formats::{Format, Measurement};
use serde_json::{Map, Value, json};

use super::*;

fn decoder(precision: &str) -> Decoder {
    let spelling = Spelling { precision: precision.parse().ok(), ..Spelling::default() };
    let measurement = Measurement::Unless("m".into());
    Decoder::new(Format::Influx, DecodeOptions { spelling, measurement, ..DecodeOptions::default() })
}

#[track_caller]
fn decode(precision: &str, input: &str) -> Vec<String> {
    decode_by(|| decoder(precision), input.as_bytes(), payload_and_time)
}

#[test]
fn tags_and_fields_become_one_object() {
    let cases = [
        (
            "m,room=3 t=21.50,n=-3i,u=4u,on=T,s=\"a b\" 1798185600000000000",
            r#"{"room":"3","t":21.50,"n":-3,"u":4,"on":true,"s":"a b"}@1798185600000000"#,
        ),
        ("  other  a=1.,b=.5,c=1e3,d=007  ", r#"{"_measurement":"other","a":1.0,"b":0.5,"c":1000.0,"d":7.0}"#),
        (
            r#"m,a\ b=c\,d\=e,path=C:\tmp,q=" v="\"x\" \\ \n""#,
            r#"{"a b":"c,d=e","path":"C:\\tmp","q":"\"","v":"\"x\" \\ \\n"}"#,
        ),
        ("# it's \"open\n\nm v=\"two\r\nlines\"", r#"{"v":"two\r\nlines"}"#),
        ("m,state=a,z=b state=1,z=2", r#"{"state_tag":"a","z_tag":"b","state":1,"z":2}"#),
    ];
    for (line, item) in cases {
        assert_eq!(decode("", line), [item]);
    }
    assert_eq!(decode("s", "m v=1 -2"), [r#"{"v":1}@-2000000"#]);
    assert_eq!(Format::guess(Some("metrics.out"), b"cpu,host=a idle=9 1798185600000000000\n"), Format::Influx);
    assert_eq!(Format::guess(None, b"started port=80\n"), Format::Lines);
}

#[test]
fn a_bad_point_is_named_with_its_line() {
    let cases = [
        ("m", "has no fields"),
        (",a=b v=1", "no measurement"),
        ("m,a v=1", "the tag `a`"),
        ("m v=1,", "the field ``"),
        ("m v=NaN", "`NaN`"),
        ("m v=1e999", "`1e999`"),
        ("m v=9223372036854775808i", "has the value"),
        ("m v=\"open\nm v=2", "is not closed"),
        ("m v=1,v=2", "twice"),
        ("m v=1 12:00", "not a timestamp"),
        ("m v=1 1798185600", "--precision s"),
        ("m v=1 1798185600000", "--precision ms"),
    ];
    for (line, wanted) in cases {
        let seen = decode("", &format!("m v=\"a\nb\"\n{line}\n"));
        assert!(seen.len() == 2 && seen[1].starts_with("line 3") && seen[1].contains(wanted), "{line}: {seen:?}");
    }
}

#[test]
fn any_point_that_is_written_is_read_back_and_damage_never_panics() {
    for_seeds(500, |rng| {
        let text = |rng: &mut Rng, alphabet: &str| {
            String::from_iter((0..rng.usize(1..6)).map(|_| rng.choice(alphabet.chars().collect::<Vec<_>>()).unwrap()))
        };
        let escaped = |name: &str| name.replace(',', "\\,").replace('=', "\\=").replace(' ', "\\ ");
        let mut wanted = Map::new();
        let mut line = "m".to_owned();
        let tags = rng.usize(..3);
        for at in 0..tags + rng.usize(1..4) {
            let key = format!("{}{at}", text(rng, "ab ,=\"é#"));
            let (written, value) = match rng.u8(..4) {
                _ if at < tags => Some(text(rng, "ab ,=\"é")).map(|it| (escaped(&it), json!(it))).unwrap(),
                0 => Some(rng.i64(..)).map(|it| (format!("{it}i"), json!(it))).unwrap(),
                1 => Some(f64::from(rng.i16(..)) + 0.25).map(|it| (it.to_string(), json!(it))).unwrap(),
                2 => Some(rng.bool()).map(|it| (it.to_string(), json!(it))).unwrap(),
                _ => {
                    let value = text(rng, "a ,=\"\\\n\ré");
                    (format!("\"{}\"", value.replace('\\', "\\\\").replace('"', "\\\"")), json!(value))
                }
            };
            line += &format!("{}{}={written}", if at == tags { ' ' } else { ',' }, escaped(&key));
            wanted.insert(key, value);
        }
        let input = format!("{line}\n{line}");
        let items =
            Vec::from_iter(decode("ns", &input).iter().map(|item| serde_json::from_str(item).unwrap_or(json!(item))));
        assert_eq!(items, vec![Value::Object(wanted); 2], "{input}");
        let is_json = |reading: Reading<'_>| serde_json::from_slice::<Value>(reading.payload).unwrap().to_string();
        decode_by(|| decoder("ns"), &damage(rng, &input, b"\\\", =\n#\0\xff", 4), is_json);
    });
}
