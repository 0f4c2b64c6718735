//! Each sync takes 10 ms longer, as on an SD card: many small producers must share syncs, and the link must hold.

use std::thread;

use super::{System, one_reading, seconds};
use crate::Outcome;
use crate::process::find_program;
use crate::systems::hourglass::{Setup, consumer, producer, status};
use crate::table::{Aim, Table, percentile};

const PRODUCERS: usize = 100;
const READINGS_EACH: u64 = 500;
/// With `-D` the node stays our child, and with the filter its other calls run at full speed.
const DELAYED: &[&str] = &[
    "strace",
    "-D",
    "-f",
    "--seccomp-bpf",
    "--output=/dev/null",
    "--trace=fsync,fdatasync",
    "--inject=fsync,fdatasync:delay_exit=10000",
];

pub fn run(table: &mut Table) -> Outcome<()> {
    find_program("strace", "STRACE").ok_or("`strace`, which delays the syncs, is missing; install it")?;
    let mut running = System::Hourglass(Setup { wrapper: DELAYED, ..Setup::default() }).start()?;
    let mut delays = (0..100).map(|_| one_reading(&mut running)).collect::<Outcome<Vec<_>>>()?;
    let alone = 100.0 / seconds(|| (1000..1100).try_for_each(|number| running.producer.publish(number..number + 1)))?;

    let pair = |index| {
        let topic = format!("small-{index}");
        Ok((producer(&running.network, &topic)?, consumer(&running.network, &topic, "")?))
    };
    let mut pairs = (0..PRODUCERS).map(pair).collect::<Outcome<Vec<_>>>()?;
    let (said, mut slowest) = (running.edge.log().len(), 0f64);
    let took = seconds(|| {
        thread::scope(|scope| {
            let threads = Vec::from_iter(pairs.iter_mut().map(|(producer, consumer)| {
                scope.spawn(|| {
                    (0..READINGS_EACH).try_for_each(|number| producer.publish(number..number + 1))?;
                    consumer.expect(0..READINGS_EACH)
                })
            }));
            while !threads.iter().all(thread::ScopedJoinHandle::is_finished) {
                let peer = &status(&running.network.edge)?["peers"][0];
                let round_trip = peer["rtt_ms"].as_f64().filter(|_| peer["connected"] == true);
                slowest = slowest.max(round_trip.ok_or("the link went down")?);
                thread::sleep(std::time::Duration::from_millis(50));
            }
            threads.into_iter().try_for_each(|thread| thread.join().map_err(|_| "a producer panicked")?)
        })
    })?;
    if let Some(line) = running.edge.log()[said..].lines().find(|line| line.contains("link")) {
        return Err(format!("the link did not hold: {line}").into());
    }
    let together = PRODUCERS as f64 * READINGS_EACH as f64 / took;
    let what = "Single readings a second from 100 producers, syncs of 10 ms";
    table.compare(what, together, ("from one", alone), Aim::AtLeast(25.0));
    table.note("The link's longest smoothed round trip meanwhile, ms", slowest);
    table.note("One reading at a time with those syncs, median ms", percentile(&mut delays, 50));
    Ok(())
}
