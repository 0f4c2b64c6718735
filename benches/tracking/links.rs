//! A core and four edges in the emulator, and the bytes on their links.

use std::time::Duration;

use hourglass_emulation::network::Shape;
use hourglass_emulation::simulated::World;
use hourglass_hcdl::{Circuit, HcdlLimits};
use hourglass_model::items::Items;
use hourglass_model::{LeaseTerm, PayloadKind};
use hourglass_provider::api::{Announcement, Answer, CircuitState, Request};
use hourglass_provider::{Role, Settings};

use crate::Outcome;
use crate::readings::{SITES, of_site, packed};

const SETTLING: Duration = Duration::from_secs(3);

/// Each site posts so many times, so many readings, so far apart.
#[derive(Clone, Copy)]
pub struct Pace {
    pub posts: u64,
    pub readings: usize,
    pub millis: u64,
}

pub fn query(sql: &str) -> String {
    format!("<query><sql>{sql}</sql></query>")
}

fn ask(world: &mut World, host: &str, request: Request) -> Outcome<Answer> {
    Ok(world.call(host, request).ok_or("there was no answer")?.map_err(|problem| problem.detail)?)
}

fn start(world: &mut World, name: &str, settings: Settings) -> Outcome<()> {
    world.add(name, settings);
    world.shape(name, Shape { latency: Duration::from_millis(5), ..Shape::default() });
    Ok(world.start(name)?)
}

pub fn tracked_bytes(input: &str, pace: Pace) -> Outcome<f64> {
    let mut streams = Vec::from_iter((0..SITES).map(of_site));
    link_bytes(input, pace, |site| packed(PayloadKind::Json, streams[site].by_ref().take(pace.readings)))
}

/// Both ways, with headers, from opening a circuit with this input until all is delivered.
pub fn link_bytes(input: &str, pace: Pace, mut next_post: impl FnMut(usize) -> Vec<Items>) -> Outcome<f64> {
    let (mut world, edges) = (World::with_seed(1), Vec::from_iter((0..SITES).map(|site| format!("edge-{site}"))));
    start(&mut world, "core", Settings::new("core".parse()?))?;
    for edge in &edges {
        let Answer::Secret(invite) =
            ask(&mut world, "core", Request::Invite { name: edge.parse()?, role: Role::Edge })?
        else {
            return Err("there was no invite".into());
        };
        start(&mut world, edge, Settings { join: Some(invite.parse()?), ..Settings::new(edge.parse()?) })?;
        let announcement =
            Announcement { topics: vec!["r".parse()?], lease: Some(LeaseTerm::Forever), ..Default::default() };
        ask(&mut world, edge, Request::Announce { name: "mote".parse()?, announcement })?;
    }
    world.run_for(SETTLING);
    let (before, hcdl) =
        (world.carried_bytes(), format!(r#"<circuit lease="forever"><consumer>{input}</consumer></circuit>"#));
    let circuit =
        Box::new(Circuit::parse(&hcdl, &HcdlLimits::default()).map_err(|diagnostics| diagnostics.to_string())?);
    ask(&mut world, "core", Request::OpenCircuit { name: Some("c".to_owned()), circuit })?;
    let began = world.now();
    for post in 1..=pace.posts {
        for (site, edge) in edges.iter().enumerate() {
            let batches = next_post(site);
            if !batches.is_empty() {
                ask(&mut world, edge, Request::Accept { name: "mote".parse()?, batches, key: None })?;
            }
        }
        world.run_for((began + Duration::from_millis(post * pace.millis)).saturating_sub(world.now()));
    }
    world.run_for(SETTLING);
    match ask(&mut world, "core", Request::Circuit { circuit: "c".to_owned() })? {
        Answer::Circuit(view) if view.state == CircuitState::Running && view.links.iter().all(|it| it.backlog == 0) => {
            Ok((world.carried_bytes() - before) as f64)
        }
        _ => Err(format!("{input} has failed, or is behind").into()),
    }
}
