//! Real TelosB readings, played in a loop, each with a seeded tag from a Zipf distribution over a million.

use fastrand::Rng;
use hourglass_model::PayloadKind;
use hourglass_model::items::{Items, ItemsBuilder};

const TELOSB: &str = include_str!("../peers/telosb.csv");
pub const SITES: usize = 4;

/// Each site is one of the four motes.
pub fn of_site(site: usize) -> impl Iterator<Item = String> {
    let rows = Vec::from_iter(TELOSB.lines().skip(1 + site).step_by(SITES).map(|line| Vec::from_iter(line.split(','))));
    let mut random = Rng::with_seed(site as u64).fork();
    (0..).map(move |seq: usize| {
        let (cells, tag) = (&rows[seq % rows.len()], 1e6f64.powf(random.f64()) as u32);
        format!(r#"{{"seq":{seq},"mote":{},"humidity":{},"temperature":{},"tag":{tag}}}"#, cells[1], cells[3], cells[4])
    })
}

pub fn packed<T: AsRef<[u8]>>(kind: PayloadKind, payloads: impl Iterator<Item = T>) -> Vec<Items> {
    let mut builder = ItemsBuilder::default();
    payloads.for_each(|payload| builder.push(kind, None, payload.as_ref()));
    builder.finish()
}
