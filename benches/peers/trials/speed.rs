//! With the link up: readings a second, and one reading at a time. The systems take turns, and the median round counts.

use super::{HOURGLASS, System, one_reading, seconds};
use crate::Outcome;
use crate::systems::hourglass::Setup;
use crate::systems::nats::Tuning;
use crate::table::{Aim, Table, percentile};

const ROUNDS: usize = 3;

/// For each system, the median of each figure.
fn medians<const S: usize, const F: usize, T: Copy>(
    systems: [T; S],
    measure: impl Fn(T) -> Outcome<[f64; F]>,
) -> Outcome<[[f64; F]; S]> {
    let turns = (0..ROUNDS).flat_map(|_| systems).map(measure).collect::<Outcome<Vec<_>>>()?;
    let median = |system, figure| {
        percentile(&mut Vec::from_iter(turns.iter().skip(system).step_by(S).map(|turn: &[f64; F]| turn[figure])), 50)
    };
    Ok(std::array::from_fn(|system| std::array::from_fn(|figure| median(system, figure))))
}

/// Readings a second, and microseconds of the two servers' processor time for each.
fn throughput((system, count): (System, u64)) -> Outcome<[f64; 2]> {
    let mut running = system.start()?;
    running.carry(count / 20)?;
    let worked = running.processor_time()?;
    let rate = count as f64 / seconds(|| running.carry(count))?;
    Ok([rate, (running.processor_time()? - worked) * 1e6 / count as f64])
}

pub fn rate(table: &mut Table) -> Outcome<()> {
    let best_effort = System::Hourglass(Setup { circuit: r#"delivery="best-effort""#, ..Setup::default() });
    let systems = [(HOURGLASS, 3_000_000), (System::Nats(Tuning::Speed), 500_000), (best_effort, 3_000_000)];
    let [ours, nats, best_effort] = medians(systems, throughput)?;
    table.compare("Readings a second, 1,000 in flight", ours[0], ("NATS, not syncing", nats[0]), Aim::AtLeast(5.0));
    table.note("Readings a second, `best-effort`", best_effort[0]);
    table.note("Processor time a reading, edge and core, in µs", ours[1]);
    table.note("The same for NATS", nats[1]);
    Ok(())
}

pub fn mqtt(table: &mut Table) -> Outcome<()> {
    let ours = System::Hourglass(Setup { is_over_mqtt: true, ..Setup::default() });
    let [ours, mosquitto] = medians([(ours, 1_000_000), (System::Mosquitto, 150_000)], throughput)?;
    table.compare("Readings a second, MQTT at QoS 1", ours[0], ("Mosquitto", mosquitto[0]), Aim::AtLeast(3.0));
    table.note("Processor time a reading over MQTT, in µs", ours[1]);
    table.note("The same for Mosquitto", mosquitto[1]);
    Ok(())
}

pub fn latency(table: &mut Table) -> Outcome<()> {
    let [ours, nats] = medians([HOURGLASS, System::Nats(Tuning::Synced)], |system| {
        let mut running = system.start()?;
        let mut delays = (0..3200).map(|_| one_reading(&mut running)).collect::<Outcome<Vec<_>>>()?.split_off(200);
        Ok([50, 99].map(|percent| percentile(&mut delays, percent)))
    })?;
    for (index, what) in ["One reading at a time, median ms", "The same, 99th percentile"].into_iter().enumerate() {
        table.compare(what, ours[index], ("NATS, syncing", nats[index]), Aim::AtMost(1.0));
    }
    Ok(())
}
