//! A backlog over 2 Mbit/s with a round trip of 300 ms, and alerts that have to pass it.

use std::thread::{self, sleep};
use std::time::{Duration, Instant};

use super::{HOURGLASS, seconds};
use crate::Outcome;
use crate::network::Network;
use crate::systems::hourglass::{consumer, producer};
use crate::table::{Aim, Table};

const BITS_A_SECOND: f64 = 2e6;
/// Most of a minute's worth.
const BACKLOG: u64 = 1_500_000;

pub fn run(table: &mut Table) -> Outcome<()> {
    let mut running = HOURGLASS.start_on(Network::slow(BITS_A_SECOND, Duration::from_millis(150))?)?;
    let mut alarm = producer(&running.network, "alerts")?;
    let mut pager = consumer(&running.network, "alerts", r#"priority="alert""#)?;
    running.network.set_cut(true)?;
    sleep(Duration::from_secs(8));
    let numbers = running.take(BACKLOG);
    running.producer.publish(numbers.clone())?;
    running.network.set_cut(false)?;

    running.consumer.expect(numbers.start..numbers.start + 1)?;
    let (start, before, mut slowest) = (Instant::now(), running.network.bytes_at_core()?, 0f64);
    let (took, bytes) = thread::scope(|scope| -> Outcome<_> {
        let draining = scope.spawn(|| -> Outcome<_> {
            running.consumer.expect(numbers.start + 1..numbers.end)?;
            Ok((start.elapsed().as_secs_f64(), running.network.bytes_at_core()? - before))
        });
        for number in (0..).take_while(|_| !draining.is_finished()) {
            let alert = number..number + 1;
            slowest = slowest.max(seconds(|| alarm.publish(alert.clone()).and_then(|()| pager.expect(alert)))?);
            sleep(Duration::from_millis(430));
        }
        draining.join().map_err(|_| "the consumer panicked")?
    })?;
    let link = ("the link's", BITS_A_SECOND / 1e3);
    table.compare("kbit/s of a backlog, round trip 300 ms", bytes * 8.0 / took / 1e3, link, Aim::AtLeast(0.9));
    table.compare("Seconds for the slowest alert meanwhile", slowest, ("the aim", 1.0), Aim::AtMost(1.0));
    table.note("Readings a second over that link", BACKLOG as f64 / took);
    Ok(())
}
