//! Streams of whole numbers: seeded ones, and real measurements in hundredths.

use std::path::Path;

use fastrand::Rng;

pub const SEEDED: [&str; 5] = ["uniform", "zipf", "sorted", "drifting", "shifting"];

/// Each seed has its own values, which tests the fixed hash functions as fresh ones would be tested.
pub fn seeded(kind: &str, seed: u64, length: usize) -> Vec<i64> {
    let mut random = Rng::with_seed(seed);
    let origin = random.i64(0..500);
    let zipf = |random: &mut Rng| 5000f64.powf(random.f64()) as i64;
    let value = |at: usize| match kind {
        "uniform" => random.i64(0..5000),
        "zipf" => zipf(&mut random),
        "sorted" => at as i64 / 3,
        "drifting" => zipf(&mut random) / 10 + (at * 2000 / length) as i64,
        _ => zipf(&mut random) + 700 * (at * 3 / length) as i64,
    };
    (0..length).map(value).map(|value| origin + value).collect()
}

/// A column of every CSV file in a folder, or nothing if the folder is not there.
pub fn recorded(folder: &str, column: usize) -> Vec<i64> {
    let Ok(entries) = Path::new(env!("CARGO_MANIFEST_DIR")).join("../../../shared/data").join(folder).read_dir() else {
        eprintln!("skipped: ../shared/data/{folder} is not there");
        return Vec::new();
    };
    let mut paths = Vec::from_iter(entries.map(|entry| entry.unwrap().path()));
    paths.retain(|path| path.extension().is_some_and(|extension| extension == "csv"));
    paths.sort();
    let text = String::from_iter(paths.iter().map(|path| std::fs::read_to_string(path).unwrap() + "\n"));
    let numbers = text.lines().filter_map(|line| line.split(',').nth(column)?.trim().parse::<f64>().ok());
    numbers.filter(|number| number.is_finite()).map(|number| (number.abs() * 100.0).round() as i64).collect()
}
