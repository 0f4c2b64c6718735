//! The sensors that motes have, and their units. What a raw value means also depends on the `platform`.

use std::str::FromStr;
use std::time::Duration;

use hourglass_model::excerpt;

/// A TinyOS "millisecond" is 1/1024 s.
const TICKS_A_SECOND: u32 = 1024;
/// What firmware reports for a sensor that it could not read.
pub(super) const FAILED: u16 = 0xffff;

/// Which sensor a value is from. No stock packet says.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Sensor {
    /// The supply, which is what stock firmware samples.
    #[default]
    Voltage,
    Temperature,
    Humidity,
    /// The S1087, for photosynthetic light.
    Light,
    /// The S1087-01, for total solar light.
    Solar,
    /// Any other. Its values are not converted.
    Raw,
}

const NAMES: [(&str, Sensor); 6] = [
    ("voltage", Sensor::Voltage),
    ("temperature", Sensor::Temperature),
    ("humidity", Sensor::Humidity),
    ("light", Sensor::Light),
    ("solar", Sensor::Solar),
    ("raw", Sensor::Raw),
];

impl Sensor {
    pub fn name(self) -> &'static str {
        NAMES.iter().find(|(_, sensor)| *sensor == self).map_or("raw", |(name, _)| name)
    }
}

pub(super) fn sht11_celsius(raw: f64) -> f64 {
    -39.6 + 0.01 * raw
}

pub(super) fn sht11_humidity(raw: f64, celsius: Option<f64>) -> f64 {
    let linear = -4.0 + 0.0405 * raw - 2.8e-6 * raw * raw;
    let correction = celsius.map_or(0.0, |degrees| (degrees - 25.0) * (0.01 + 0.00008 * raw));
    (linear + correction).clamp(0.0, 100.0)
}

impl FromStr for Sensor {
    type Err = String;

    fn from_str(text: &str) -> Result<Sensor, String> {
        let found = NAMES.iter().find(|(name, _)| name.eq_ignore_ascii_case(text.trim()));
        found.map(|(_, sensor)| *sensor).ok_or_else(|| {
            format!("`{}` is not a sensor; write one of {}", excerpt(text), NAMES.map(|(name, _)| name).join(", "))
        })
    }
}

pub(super) fn from_ticks(ticks: u32) -> Duration {
    Duration::from_secs(ticks.into()) / TICKS_A_SECOND
}

/// The nearest interval that a packet can hold.
pub(super) fn to_ticks(interval: Duration) -> u16 {
    (interval.as_secs_f64() * f64::from(TICKS_A_SECOND)).round().clamp(1.0, u16::MAX.into()) as u16
}
