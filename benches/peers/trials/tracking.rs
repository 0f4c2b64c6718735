//! A tracked median beside a circuit of the readings, from four real edges that publish as fast as they can.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;
use std::thread::{self, sleep};
use std::time::Duration;

use hourglass_client::{Announcement, Client, Line, Position};

use crate::Outcome;
use crate::network::{CORE, Network};
use crate::process::{retry, scratch};
use crate::readings::Readings;
use crate::systems::hourglass::{edge_port, node};
use crate::table::{Aim, Table};

const SITES: u64 = 4;
const READINGS_A_POST: u64 = 1000;
const BOUND: f64 = 0.02;
const SETTLING: Duration = Duration::from_secs(2);

pub fn run(table: &mut Table) -> Outcome<()> {
    let query = format!("<query><sql>SELECT median(temperature) AS m FROM readings WITHIN {BOUND}</sql></query>");
    for (readings, aim) in [(800_000, 10.0), (20_000_000, 100.0)] {
        let (shipped, count, _) = link_bytes(readings, r#"<producer topic="readings"/>"#)?;
        let (tracked, _, last) = link_bytes(readings, &query)?;
        let rank = rank_of(last["m"].as_f64().ok_or("there was no median")?, readings)?;
        if count != readings || rank.0 > 0.5 + BOUND || rank.1 < 0.5 - BOUND {
            return Err(format!("{count} readings came, and the median {last} lies at {rank:?}").into());
        }
        let what = format!("Link kB for a circuit of {readings} readings");
        table.compare(&what, shipped / 1e3, ("their tracked median", tracked / 1e3), Aim::AtLeast(aim));
    }
    Ok(())
}

/// The shares of the readings that lie below a temperature, and up to it.
fn rank_of(temperature: f64, count: u64) -> Outcome<(f64, f64)> {
    let (mut readings, mut below, mut up_to) = (Readings::default(), 0.0, 0.0);
    for number in 0..count {
        let own = hourglass_model::json_field(str::from_utf8(readings.get(number))?, "temperature");
        let own: f64 = own.ok_or("a reading has no temperature")?.parse()?;
        (below, up_to) = (below + f64::from(own < temperature), up_to + f64::from(own <= temperature));
    }
    Ok((below / count as f64, up_to / count as f64))
}

/// From opening the circuit until all is delivered. Also gives how many items came, and the last.
fn link_bytes(readings: u64, input: &str) -> Outcome<(f64, u64, serde_json::Value)> {
    let (network, files) = (Network::direct(true)?, scratch()?);
    let _core = network.core.run(|| node(files.path(), "core", &["--name=core", &format!("--listen={CORE}:16800")]))?;
    let (core, mut edges) = (Client::new("127.0.0.1:16801")?, Vec::new());
    for site in 0..SITES as usize {
        let (name, api) = (format!("edge-{site}"), format!("127.0.0.1:{}", edge_port(site)));
        let invite = network.core.run(|| retry(|| Ok(core.invite_edge(&name)?)))?;
        let server = network.edge.run(|| node(files.path(), &name, &["--join", &invite, "--api", &api]))?;
        let (client, producer) = (Client::new(&api)?, Announcement::new("readings").lease_forever());
        network.edge.run(|| retry(|| Ok(client.announce("mote", &producer)?)))?;
        edges.push((server, client));
    }
    sleep(SETTLING);
    let before = network.link_bytes()?;
    let id =
        network.core.run(|| Ok(core.open_circuit(&format!("<circuit><consumer>{input}</consumer></circuit>"))?.id))?;
    let ((reader, stopper), is_over) = (core.stoppable(), AtomicBool::new(false));
    let consume = || {
        let (mut lines, mut count, mut last) = (reader.items(&id, &Position::default())?, 0, None);
        while let Some(line) = lines.next().filter(|_| !is_over.load(SeqCst)) {
            let Line::Item(item) = line? else { return Err("a notice came".into()) };
            (count, last) = (count + 1, Some(item));
            if count % 100_000 == 0 {
                core.ack(&id, lines.reached())?;
            }
        }
        Ok((count, serde_json::from_str(&last.ok_or("nothing came")?.data.to_string())?))
    };
    thread::scope(|scope| {
        let consumer = scope.spawn(|| network.core.run(consume));
        let producers = Vec::from_iter(edges.iter().zip(0..).map(|((_, client), site)| {
            let edge = &network.edge;
            scope.spawn(move || edge.run(|| publish(client, site, readings)))
        }));
        let posted = producers.into_iter().try_for_each(|it| it.join().map_err(|_| "a producer panicked")?);
        sleep(SETTLING);
        let bytes = network.link_bytes();
        // The consumer may be behind its own provider.
        let is_read = || Ok(core.status()?.unacked_items < 100_000);
        while posted.is_ok() && !network.core.run(is_read)? {
            sleep(SETTLING);
        }
        sleep(SETTLING);
        is_over.store(true, SeqCst);
        stopper.stop();
        let (count, last) = posted.and(consumer.join().map_err(|_| "the consumer panicked")?)?;
        Ok((bytes? - before, count, last))
    })
}

/// Each site is one of the four motes. It returns once its edge has passed everything on.
fn publish(client: &Client, site: u64, count: u64) -> Outcome<()> {
    let mut readings = Readings::default();
    for first in (0..count).step_by((SITES * READINGS_A_POST) as usize) {
        let mut body = Vec::new();
        for number in (first + site..first + SITES * READINGS_A_POST).step_by(SITES as usize) {
            body.extend_from_slice(readings.get(number));
            body.push(b'\n');
        }
        client.post_items("mote", "application/x-ndjson", &body, None)?;
    }
    while client.status()?.backlog_items > 0 {
        sleep(Duration::from_millis(50));
    }
    Ok(())
}
