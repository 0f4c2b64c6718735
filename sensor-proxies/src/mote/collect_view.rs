//! One line of Contiki's collect-view: 30 unsigned 16-bit numbers, the first of which is 30.
//!
//! A saved log puts the host's Unix milliseconds before them, Cooja a time and `ID:n`, and a shell may put its prompt.

use std::time::Duration;

use hourglass_model::Timestamp;

use super::item::{MoteItem, Object, Taken, rounded};
use super::units::{FAILED, sht11_celsius};

const WORDS: usize = 30;
/// How many of the numbers come from the mote. The first of those is this count.
const NODE_WORDS: u16 = 22;
/// The words from here on are sensors.
const FIRST_SENSOR: usize = 20;
/// A line with this many numbers was meant to be a report.
const MANY_NUMBERS: usize = 8;
/// 1973, and the year 10000. An earlier stamp is Cooja's, which counts from the start of a simulation.
const UNIX_MILLISECONDS: std::ops::Range<i64> = 100_000_000_000..253_402_300_800_000;

pub(super) enum Line {
    Report(MoteItem),
    /// A damaged report that lost its line end, followed by a whole one.
    Joined(MoteItem),
    Damaged,
    /// A banner, a prompt or an echo.
    Other,
}

pub(super) fn read(line: &str, is_sky: bool) -> Line {
    let tokens: Vec<&str> = line.split_ascii_whitespace().collect();
    let is_number = |token: &&&str| token.bytes().all(|byte| byte.is_ascii_digit());
    let numbers = tokens.iter().filter(is_number).count();
    match report(&tokens, is_sky) {
        Some(item) if numbers >= WORDS + MANY_NUMBERS => Line::Joined(item),
        Some(item) => Line::Report(item),
        None if numbers >= MANY_NUMBERS => Line::Damaged,
        None => Line::Other,
    }
}

fn report(tokens: &[&str], is_sky: bool) -> Option<MoteItem> {
    let (before, words) = tokens.split_last_chunk::<WORDS>()?;
    let words: Vec<u16> = words.iter().map(|word| word.parse().ok()).collect::<Option<_>>()?;
    if (usize::from(words[0]), words[8]) != (WORDS, NODE_WORDS) {
        return None;
    }
    // The sink's own clock is its uptime until it is set, and real logs hold nonsense in it too.
    let stamp = before.first().and_then(|first| first.parse().ok()).filter(|stamp| UNIX_MILLISECONDS.contains(stamp));
    let taken = stamp.map_or(Taken::Ago(Duration::ZERO), |stamp: i64| Taken::At(Timestamp::from_micros(stamp * 1000)));
    let item = Object::new("collect-view", address(words[4])).with("hops", words[6]);
    let item = if is_sky { with_sky_units(item, &words) } else { item.with("raw", &words[FIRST_SENSOR..]) };
    let item = item
        .with("seq", words[5])
        .with("parent", Some(words[15]).filter(|parent| *parent != 0).map(address))
        .with("etx", f64::from(words[16]) / 8.0)
        .with("metric", words[17])
        .with("neighbors", words[18])
        .with("beacon_interval", words[19]);
    Some(item.taken(taken))
}

fn with_sky_units(item: Object, words: &[u16]) -> Object {
    let sensed = |index: usize, places, convert: fn(f64) -> f64| {
        Some(words[index]).filter(|raw| *raw != FAILED).map(|raw| rounded(convert(raw.into()), places))
    };
    let [cpu, sleep, transmit, listen] = [11, 12, 13, 14].map(|index| f64::from(words[index]));
    let milliwatts = 3.0 * (1.8 * cpu + 0.0545 * sleep + 17.7 * transmit + 20.0 * listen) / (cpu + sleep);
    item.with("temperature", sensed(24, 2, sht11_celsius))
        .with("humidity", sensed(25, 3, |raw| (-4.0 + 0.0405 * raw).min(100.0)))
        .with("voltage", sensed(20, 4, |raw| raw * 5.0 / 4096.0))
        .with("light", sensed(22, 3, |raw| raw * 10.0 / 7.0))
        .with("solar", sensed(23, 3, |raw| raw * 4.6))
        .with("power", rounded(milliwatts, 4))
}

fn address(word: u16) -> String {
    let [low, high] = word.to_le_bytes();
    format!("{low}.{high}")
}
