//! What a raw value means on each platform, and on one that is not known.

use hourglass_sensor_proxies::mote::{Layouts, MoteSession, Protocol, Sensor};

use crate::{hear, hex, message};

#[test]
fn a_value_is_converted_only_by_its_own_platforms_formula() {
    for (platform, sensor, raw, fields) in [
        ("micaz", "voltage", 417_u16, r#""raw":417,"voltage":3.0032}"#),
        ("mica2", "voltage", 569, r#""raw":569,"voltage":2.201}"#),
        ("iris", "voltage", 375, r#""raw":375,"voltage":3.0037}"#),
        ("micaz", "voltage", 0, r#""raw":0,"voltage":null}"#),
        ("micaz", "voltage", 4038, r#""raw":4038,"voltage":null}"#),
        ("tinynode", "voltage", 4038, r#""raw":4038,"voltage":2.9575}"#),
        ("tinynode", "light", 100, r#""raw":100}"#),
        ("micaz", "temperature", 500, r#""raw":500}"#),
        ("intelmote2", "voltage", 417, r#""raw":417}"#),
        ("not known", "voltage", 417, r#""raw":417}"#),
        ("not known", "humidity", 650, r#""raw":650}"#),
    ] {
        let mut dialogue =
            MoteSession::new(Protocol::Frames, platform.parse().ok(), sensor.parse().unwrap(), Layouts::default());
        let oscilloscope = message(0x93, &[&hex("00 00 01 00 00 07 00 03")[..], &raw.to_be_bytes()].concat());
        let radio_sense = message(7, &[[0, 0], raw.to_be_bytes()].concat());
        let heard = hear(&mut dialogue, &[oscilloscope, radio_sense].concat());
        assert!(heard.items.len() == 2 && heard.json().iter().all(|it| it.ends_with(fields)), "{platform}: {heard:?}");
    }
}

#[test]
fn an_owners_field_that_cannot_be_converted_is_named_as_raw() {
    let layouts = "[[packet]]\napp = 'a'\ntype = 32\nfields = [{ name = 'battery', type = 'u16', sensor = 'voltage' }, \
                   { name = 'air', type = 'u16', sensor = 'temperature' }]";
    for (platform, fields) in
        [("micaz", r#""battery":3.0032,"air_raw":500}"#), ("not known", r#""battery_raw":417,"air_raw":500}"#)]
    {
        let mut dialogue =
            MoteSession::new(Protocol::Frames, platform.parse().ok(), Sensor::Raw, layouts.parse().unwrap());
        let heard = hear(&mut dialogue, &message(32, &hex("01 a1 01 f4")));
        assert!(heard.json()[0].ends_with(fields), "{heard:?}");
    }
}

#[test]
fn collect_view_on_another_platform_than_the_sky_gives_raw_values() {
    let line = b"30 0 17 0 2 2 2 0 22 0 0 10 90 4 5 1 16 8 1 32 417 0 1 2 3 4 0 0 0 0\n";
    let mut dialogue = MoteSession::new(Protocol::CollectView, "micaz".parse().ok(), Sensor::Raw, Layouts::default());
    let heard = hear(&mut dialogue, line);
    assert!(heard.json()[0].contains(r#""hops":2,"raw":[417,0,1,2,3,4,0,0,0,0],"seq":2,"#), "{heard:?}");
}
