//! Bytes in, readings out. Every case is also fed in small chunks, which must change nothing.

mod dates;
mod formats;
mod guesses;
mod influx;
mod loggers;
mod packed;
mod senml;
mod skipping;
mod tables;
mod zones;

use fastrand::Rng;
use hourglass_formats::{DecodeOptions, Decoder, Reading, Spelling, Survey};

/// What `show` makes of each reading, and then the error if there is one.
#[track_caller]
fn decode_by(decoder: impl Fn() -> Decoder, input: &[u8], show: impl Fn(Reading<'_>) -> String) -> Vec<String> {
    let in_chunks = |size| {
        let mut seen = Vec::new();
        let mut decoder = decoder();
        let mut emit = |reading: Reading<'_>| seen.push(show(reading));
        let fed = input.chunks(size).try_for_each(|chunk| decoder.feed(chunk, &mut emit));
        let outcome = decoder.finish(&mut emit);
        assert!(fed.is_ok() || fed == outcome, "an error is final");
        seen.extend(outcome.err().map(|error| format!("{}{error}", if error.is_too_large() { "large " } else { "" })));
        seen
    };
    let whole = in_chunks(usize::MAX);
    for size in [1, 2, 3, 7] {
        assert_eq!(in_chunks(size), whole, "{}", input.escape_ascii());
    }
    whole
}

/// `PAYLOAD[@MICROS]`.
fn payload_and_time(reading: Reading<'_>) -> String {
    let time = reading.time.map(|time| format!("@{}", time.as_micros())).unwrap_or_default();
    format!("{}{time}", String::from_utf8_lossy(reading.payload))
}

/// As a file is read: surveyed first.
fn surveyed(decoder: Decoder, input: &str) -> Result<Spelling, String> {
    let mut survey = Survey::new(decoder);
    survey.feed(input.as_bytes()).and_then(|()| survey.finish()).map_err(|error| error.to_string())
}

fn timed(spelling: Spelling) -> DecodeOptions {
    DecodeOptions { time_field: Some("t".into()), spelling, ..DecodeOptions::default() }
}

#[track_caller]
fn assert_ends(seen: Vec<String>, wanted: &str) {
    assert!(seen.last().is_some_and(|last| last.contains(wanted)), "expected `{wanted}` at the end of {seen:?}");
}

/// Up to `most` times, drops a few bytes, or puts one of `pieces` in their place.
fn damage(rng: &mut Rng, input: &str, pieces: &[u8], most: usize) -> Vec<u8> {
    let mut bytes = input.as_bytes().to_vec();
    for _ in 0..rng.usize(1..=most) {
        let at = rng.usize(..=bytes.len());
        let piece = rng.choice(pieces).filter(|_| rng.u8(..3) > 0);
        bytes.splice(at..bytes.len().min(at + rng.usize(..3)), piece.copied());
    }
    bytes
}

/// Names the seed that fails.
fn for_seeds(count: u64, case: impl Fn(&mut Rng) + std::panic::RefUnwindSafe) {
    for seed in 0..count {
        assert!(std::panic::catch_unwind(|| case(&mut Rng::with_seed(seed))).is_ok(), "seed {seed}");
    }
}
