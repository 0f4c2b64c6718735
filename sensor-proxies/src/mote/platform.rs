//! A mote's hardware, which decides what its raw values mean. No packet says which it is.

use std::fmt;
use std::str::FromStr;

use hourglass_model::excerpt;

use super::item::rounded;
use super::units::{FAILED, Sensor, sht11_celsius, sht11_humidity};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Platform {
    name: &'static str,
    baud: u32,
    board: Board,
}

/// As TinyOS's `VoltageC` and `DemoSensorC` have it for each platform.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Board {
    /// An MSP430 with an SHT11 and two photodiodes.
    Telos,
    /// It measures half its supply against 1.5 V, in 12 bits.
    Msp430,
    /// An ATmega measures its bandgap reference against its supply, in 10 bits, so the value rises as the battery falls.
    Atmega {
        bandgap_mv: u16,
    },
    Other,
}

const ATMEGA128: Board = Board::Atmega { bandgap_mv: 1223 };
const ATMEGA1281: Board = Board::Atmega { bandgap_mv: 1100 };
const PLATFORMS: [Platform; 15] = [
    Platform::TELOSB,
    Platform::new("telos", 115_200, Board::Telos),
    Platform::new("tmote", 115_200, Board::Telos),
    Platform::new("sky", 115_200, Board::Telos),
    Platform::new("epic", 115_200, Board::Msp430),
    Platform::new("tinynode", 115_200, Board::Msp430),
    Platform::new("shimmer", 115_200, Board::Msp430),
    Platform::new("mica", 19_200, ATMEGA128),
    Platform::new("mica2", 57_600, ATMEGA128),
    Platform::MICA2DOT,
    Platform::new("micaz", 57_600, ATMEGA128),
    Platform::new("iris", 57_600, ATMEGA1281),
    Platform::new("intelmote2", 115_200, Board::Other),
    Platform::new("ucmini", 115_200, Board::Other),
    Platform::new("eyesifx", 57_600, Board::Other),
];

impl Platform {
    pub const TELOSB: Platform = Platform::new("telosb", 115_200, Board::Telos);
    const MICA2DOT: Platform = Platform::new("mica2dot", 19_200, ATMEGA128);

    const fn new(name: &'static str, baud: u32, board: Board) -> Platform {
        Platform { name, baud, board }
    }

    pub(super) fn names() -> String {
        PLATFORMS.map(|platform| platform.name).join(", ")
    }

    pub(super) fn baud(self) -> u32 {
        self.baud
    }

    pub fn is_telos(self) -> bool {
        self.board == Board::Telos
    }

    /// What stock firmware samples. On a Mica2Dot that is a thermistor.
    pub fn stock_sensor(self) -> Sensor {
        if self == Platform::MICA2DOT || self.board == Board::Other { Sensor::Raw } else { Sensor::Voltage }
    }

    /// Whether it is known what this sensor's raw values mean here.
    pub fn converts(self, sensor: Sensor) -> bool {
        match sensor {
            Sensor::Raw => false,
            Sensor::Voltage => self.board != Board::Other,
            _ => self.is_telos(),
        }
    }

    /// `None` for a failed read, and for a sensor that it does not convert. Humidity is corrected for the temperature
    /// in degrees Celsius, where that is known.
    pub(super) fn convert(self, sensor: Sensor, raw: u16, temperature: Option<f64>) -> Option<f64> {
        let value = f64::from(Some(raw).filter(|raw| *raw != FAILED && self.converts(sensor))?);
        Some(match (sensor, self.board) {
            (Sensor::Voltage, Board::Atmega { bandgap_mv }) if (1..1024).contains(&raw) => {
                rounded(f64::from(bandgap_mv) * 1.024 / value, 4)
            }
            // The ADC cannot have produced this value.
            (Sensor::Voltage, Board::Atmega { .. }) | (Sensor::Raw, _) => return None,
            (Sensor::Voltage, _) => rounded(value * 3.0 / 4096.0, 4),
            (Sensor::Temperature, _) => rounded(sht11_celsius(value), 2),
            (Sensor::Humidity, _) => rounded(sht11_humidity(value, temperature), 3),
            (Sensor::Light, _) => rounded(value * 2.2888, 3),
            (Sensor::Solar, _) => rounded(value * 0.28162, 3),
        })
    }
}

impl FromStr for Platform {
    type Err = String;

    fn from_str(text: &str) -> Result<Platform, String> {
        let found = PLATFORMS.into_iter().find(|platform| platform.name.eq_ignore_ascii_case(text.trim()));
        found.ok_or_else(|| format!("`{}` is not a platform; write one of {}", excerpt(text), Platform::names()))
    }
}

impl fmt::Display for Platform {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.name)
    }
}
