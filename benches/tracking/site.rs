//! How fast a real site takes updates: from opening a query over readings on its disk to the last row, with the edge,
//! the core and the consumer all on one processor.

use std::path::Path;
use std::time::{Duration, Instant};

use hourglass_client::{Announcement, Line, Position, SqlAnswer};
use hourglass_emulation::real::Node;
use rustix::thread::{CpuSet, sched_getcpu, sched_setaffinity};

use crate::readings::of_site;
use crate::{Outcome, QUERIES};

const READINGS: usize = 5_000_000;

pub fn run() -> Outcome<()> {
    let (mut one, binary) = (CpuSet::new(), Path::new(env!("CARGO_BIN_EXE_hourglass")));
    one.set(sched_getcpu());
    sched_setaffinity(None, &one)?;
    let core = Node::core(binary, &["--name=core"])?;
    let edge = Node::edge(binary, &["--join", &core.client().invite_edge("edge")?])?;
    let (consumer, producer, mut readings) = (core.client(), edge.client(), of_site(0));
    producer.announce("mote", &Announcement::new("r").lease_forever())?;
    for _ in 0..READINGS / 10_000 {
        let body = Vec::from_iter(readings.by_ref().take(10_000)).join("\n");
        producer.post_items("mote", "application/x-ndjson", body.as_bytes(), None)?;
    }
    for (title, select, [_, bound, ..]) in QUERIES {
        let (sql, mut times) = (format!("{select} WITHIN {bound}"), Vec::<Duration>::new());
        for _ in 0..3 {
            let start = Instant::now();
            let SqlAnswer::Circuit(circuit) = consumer.run_sql(None, &sql, &[("from", "start"), ("until", "now")])?
            else {
                return Err("no circuit".into());
            };
            match consumer.items(&circuit.id, &Position::default())?.last().transpose()? {
                Some(Line::Item(row)) if row.missing.is_empty() => times.push(start.elapsed()),
                _ => return Err(format!("{sql} gave no whole answer").into()),
            }
            consumer.delete_circuit(&circuit.id)?;
        }
        times.sort();
        // Where the two sides differ, a reading is an update to each.
        let updates = READINGS * if select.contains("tag + 1") { 2 } else { 1 };
        println!(
            "{title}: {:.0} updates a second from the disk to the consumer",
            updates as f64 / times[1].as_secs_f64()
        );
    }
    Ok(())
}
