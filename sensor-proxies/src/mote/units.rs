//! A TelosB's raw values in units, as TinyOS sets its converter up. Contiki's differ, and are in `collect_view`.

use std::str::FromStr;
use std::time::Duration;

use hourglass_hcdl::excerpt;

use super::item::rounded;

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
    pub(super) fn name(self) -> &'static str {
        NAMES.iter().find(|(_, sensor)| *sensor == self).map_or("raw", |(name, _)| name)
    }

    /// Humidity is corrected for the temperature in degrees Celsius, where that is known.
    pub(super) fn convert(self, raw: u16, temperature: Option<f64>) -> Option<f64> {
        let value = f64::from(Some(raw).filter(|raw| *raw != FAILED)?);
        Some(match self {
            Sensor::Voltage => rounded(value * 3.0 / 4096.0, 4),
            Sensor::Temperature => rounded(-39.6 + 0.01 * value, 2),
            Sensor::Humidity => {
                let linear = -4.0 + 0.0405 * value - 2.8e-6 * value * value;
                let correction = temperature.map_or(0.0, |degrees| (degrees - 25.0) * (0.01 + 0.00008 * value));
                rounded((linear + correction).clamp(0.0, 100.0), 3)
            }
            Sensor::Light => rounded(value * 2.2888, 3),
            Sensor::Solar => rounded(value * 0.28162, 3),
            Sensor::Raw => value,
        })
    }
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
