//! One real core with hundreds of real edges, at a tenth of the size and at the full size.
//!
//! All services have one topic, so only their predicates tell them apart.

use std::thread::{self, sleep};
use std::time::Duration;

use super::seconds;
use crate::Outcome;
use crate::network::Host;
use crate::process::scratch;
use crate::systems::Http;
use crate::systems::hourglass::{edge_port, node};
use crate::table::{Table, percentile};

const EDGES: usize = 200;
const SERVICES_EACH: usize = 500;
const CIRCUITS_EACH: usize = 50;
const CLIENTS: usize = 20;
const IDLE: Duration = Duration::from_secs(30);
/// A cost for each piece of work may grow this much by noise, and as more has to fit the processor's caches.
const LEVEL: f64 = 2.0;
/// What is measured, and how much it may grow.
const FIGURES: [(&str, f64); 8] = [
    ("Seconds to announce 100,000 services on 200 edges", 10.0 * LEVEL),
    ("Seconds to set up 10,000 circuits", 10.0 * LEVEL),
    ("Setting up one more, median ms", LEVEL),
    ("Looking one service up by predicate, median ms", LEVEL),
    ("Looking 20 up by a range, median ms", LEVEL),
    ("Seconds for a reading on each circuit", 10.0 * LEVEL),
    ("The core's peak MB", 10.0),
    ("The core idle, per cent of a processor", 10.0),
];

pub fn run(table: &mut Table) -> Outcome<()> {
    let [tenth, full] = [EDGES / 10, EDGES].map(|edges| Host::new()?.run(|| measure(edges)));
    for ((what, most), figures) in FIGURES.into_iter().zip(tenth?.into_iter().zip(full?)) {
        table.growth(what, figures.into(), most);
    }
    Ok(())
}

fn measure(edges: usize) -> Outcome<[f64; FIGURES.len()]> {
    let files = scratch()?;
    let core = node(files.path(), "core", &["--name=core", "--listen=127.0.0.1:16800"])?;
    let mut http = Http::connect()?;
    let join = |edge: usize| {
        let (name, api) = (format!("edge-{edge}"), format!("--api=127.0.0.1:{}", edge_port(edge)));
        let server = node(files.path(), &name, &["--join", &http.invite(&name)?, &api])?;
        Http::connect_to(edge_port(edge))?.json("GET /v1/status", "").map(|_| server)
    };
    let _edges = (0..edges).map(join).collect::<Outcome<Vec<_>>>()?;

    let announcing = for_each_edge(edges, |edge| {
        let mut http = Http::connect_to(edge_port(edge))?;
        ids(edge, SERVICES_EACH).try_for_each(|id| {
            let body = format!(r#"{{"topics":["vitals"],"predicates":{{"site":{edge},"id":{id}}},"lease":"forever"}}"#);
            http.json(&format!("PUT /v1/services/s{id}"), &body).map(drop)
        })
    })?;
    let setting_up = for_each_edge(edges, |edge| {
        let mut http = Http::connect()?;
        ids(edge, CIRCUITS_EACH).try_for_each(|id| open_circuit(&mut http, id))
    })?;
    let carrying = for_each_edge(edges, |edge| carry(edge, CIRCUITS_EACH))?;

    let mut http = Http::connect()?;
    let mut median = |work: &dyn Fn(&mut Http, usize) -> Outcome<()>| -> Outcome<f64> {
        let spread = (0..200).map(|turn| turn % edges * SERVICES_EACH + CIRCUITS_EACH + turn);
        Ok(1e3 * percentile(&mut spread.map(|id| seconds(|| work(&mut http, id))).collect::<Outcome<Vec<_>>>()?, 50))
    };
    let one = median(&|http, id| look_up(http, &format!("id%3D{id}"), 1))?;
    let range = median(&|http, id| look_up(http, &format!("id+BETWEEN+{id}+AND+{}", id + 19), 20))?;
    let one_more = median(&open_circuit)?;

    sleep(IDLE / 3);
    let worked = core.processor_time()?;
    sleep(IDLE);
    let idle = 100.0 * (core.processor_time()? - worked) / IDLE.as_secs_f64();
    if let Some(line) = core.log().lines().find(|line| line.contains("disconnected")) {
        return Err(format!("a link did not hold: {line}").into());
    }
    Ok([announcing, setting_up, one_more, one, range, carrying, core.peak_memory()?, idle])
}

/// The first so many of an edge's services.
fn ids(edge: usize, count: usize) -> std::ops::Range<usize> {
    edge * SERVICES_EACH..edge * SERVICES_EACH + count
}

/// Gives the seconds that it took, with as many clients at either size.
fn for_each_edge(edges: usize, work: impl Fn(usize) -> Outcome<()> + Sync) -> Outcome<f64> {
    let share = |client| (client..edges).step_by(CLIENTS).try_for_each(&work);
    seconds(|| {
        thread::scope(|scope| {
            let clients = Vec::from_iter((0..CLIENTS).map(|client| scope.spawn(move || share(client))));
            clients.into_iter().try_for_each(|client| client.join().map_err(|_| "a client panicked")?)
        })
    })
}

fn open_circuit(http: &mut Http, id: usize) -> Outcome<()> {
    let producer = format!(r#"<producer topic="vitals"><predicate id="{id}"/></producer>"#);
    let hcdl = format!("<circuit><consumer>{producer}</consumer></circuit>");
    http.call(&format!("PUT /v1/circuits/c{id}"), "application/xml", hcdl.as_bytes()).map(drop)
}

fn look_up(http: &mut Http, condition: &str, due: usize) -> Outcome<()> {
    match http.json(&format!("GET /v1/services?topic=vitals&where={condition}"), "")?.as_array().map(Vec::len) {
        Some(found) if found == due => Ok(()),
        found => Err(format!("`{condition}` found {found:?} services, and not {due}").into()),
    }
}

fn carry(edge: usize, circuits: usize) -> Outcome<()> {
    let mut http = Http::connect_to(edge_port(edge))?;
    for id in ids(edge, circuits) {
        http.json(&format!("POST /v1/services/s{id}/items"), &format!(r#"{{"from":{id}}}"#))?;
    }
    ids(edge, circuits).try_for_each(|id| match Http::connect()?.first_line_of(&format!("c{id}"))? {
        line if line.ends_with(&format!(r#"{{"from":{id}}}}}"#)) => Ok(()),
        line => Err(format!("the circuit from service {id} gave {line}").into()),
    })
}
