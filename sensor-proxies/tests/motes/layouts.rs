//! Packet types that an owner describes.

use std::time::Duration;

use hourglass_sensor_proxies::mote::{Layouts, MoteSession, Protocol, Sensor, Taken};

use super::{Heard, frame, hear, hex, message};

pub const WEATHER: &str = r#"
[[packet]]
app = "weather"
type = 0x20
fields = [
  { name = "mote", type = "nx_uint16_t" },
  { name = "humidity", type = "u16", sensor = "humidity" },
  { name = "temperature", type = "u16", sensor = "temperature" },
  { skip = 1 },
  { name = "wind", type = "i16", scale = 0.1, missing = 0x8000 },
  { name = "rain", type = "f32" },
  { name = "flags", type = "i8", count = 2, missing = -1 },
  { name = "site \"a\"", type = "text", count = 4 },
  { name = "id", type = "u64" },
]

[[packet]]
app = "shake"
type = 0x21
byte-order = "little"
fields = [
  { name = "period", type = "u16" },
  { name = "x", type = "i16", count = 2, every = "period" },
  { name = "y", type = "u8", count = 2, every = "period" },
]
"#;

fn read(description: &str, bytes: &[u8]) -> Heard {
    hear(&mut MoteSession::new(Protocol::Frames, crate::TELOSB, Sensor::Voltage, description.parse().unwrap()), bytes)
}

#[test]
fn fields_are_read_converted_and_named_as_described() {
    let payload = hex("00 07 02 8a 19 5f 00 ff fd 41 ab 33 33 fe ff 61 22 00 00 ff ff ff ff ff ff ff ff");
    let item = r#"{"app":"weather","mote":7,"humidity":21.164,"temperature":25.35,"wind":-0.3,"rain":21.4,"flags":[-2,null],"site \"a\"":"a\"","id":18446744073709551615}"#;
    let from_windows = format!("\u{feff}{}", WEATHER.replace('\n', "\r\n"));
    assert_eq!(read(&from_windows, &message(0x20, &payload)).json(), [item]);

    let failed = [&payload[..4], &hex("ff ff 00 80 00 7f c0 00 00"), &payload[13..]].concat();
    assert!(read(WEATHER, &message(0x20, &failed)).json()[0].contains(r#""temperature":null,"wind":null,"rain":null"#));
    assert!(read(WEATHER, &message(0x20, &payload[1..])).json()[0].starts_with(r#"{"app":"unknown""#));
}

#[test]
fn a_series_gives_an_item_for_each_reading_also_inside_ctp() {
    let payload = hex("00 02 ff ff 01 00 05 06");
    let heard = read(WEATHER, &message(0x21, &payload));
    let items = [
        r#"{"app":"shake","mote":9,"period":512,"x":-1,"y":5}"#,
        r#"{"app":"shake","mote":9,"period":512,"x":1,"y":6}"#,
    ];
    assert_eq!(heard.json(), items);
    assert!(heard.items.iter().map(|item| item.taken).eq([1000, 500].map(Duration::from_millis).map(Taken::Ago)));
    let collected = read(WEATHER, &message(0x71, &[hex("00 01 00 0a 00 04 02 21"), payload].concat()));
    assert_eq!(collected.json()[0], items[0].replace('9', "4"));
}

#[test]
fn a_tinyos_1_packet_is_little_endian_unless_said_otherwise() {
    let description =
        "[[packet]]\napp = 'int'\ntype = 4\nfields = [{name='value', type='u16'}, {name='mote', type='u16'}]";
    assert_eq!(
        read(description, &frame(&hex("42 ff ff 04 7d 04 01 00 0a 00"))).json(),
        [r#"{"app":"int","mote":10,"value":1}"#]
    );
}

#[test]
fn an_error_names_its_line_and_its_cause() {
    for (old, new, fault) in [
        ("\"f32\"", "\"f16\"", "line 11: `f16` is not a type"),
        ("scale", "scales", "line 10: unknown field `scales`"),
        ("\"rain\"", "\"wind\"", "line 11: `wind`: the item has this name already"),
        (", count = 4", "", "line 13: `site \"a\"`: say how many bytes"),
        ("count = 4", "count = 240", "line 13: the fields come to more than the 247 bytes"),
        ("sensor = \"humidity\"", "sensor = \"damp\"", "line 7: `damp` is not a sensor"),
        ("skip = 1", "skip = 1, name = \"x\"", "line 9: `skip` stands alone"),
        ("\"u8\", count = 2", "\"u8\", count = 3", "line 24: `y`: all fields with `every` must agree"),
        ("name = \"period\"", "name = \"gap\"", "line 23: `every` is `period`"),
        ("0x21", "0x121", "line 19: "),
        (WEATHER, "# nothing", "line 1: it describes no packet"),
    ] {
        let error = WEATHER.replace(old, new).parse::<Layouts>().unwrap_err().to_string();
        assert!(error.starts_with(fault), "{error}");
    }
    assert!(
        WEATHER.repeat(2).parse::<Layouts>().unwrap_err().to_string().contains("`weather` has this type and length")
    );
}
