//! What a metered link would bill.

use std::thread::{self, sleep};
use std::time::{Duration, Instant};

use super::{HOURGLASS, System, one_reading};
use crate::Outcome;
use crate::packets::Tap;
use crate::systems::nats::Tuning;
use crate::systems::{Http, Running, hourglass};
use crate::table::{Aim, Table, percentile};

/// For what follows a start to die down.
const SETTLING: Duration = Duration::from_secs(10);
/// NATS pings every two minutes.
const IDLE: Duration = Duration::from_secs(240);
/// The Hourglass paper's figures.
const PAPERS_SETUP_BYTES: f64 = 12_912.0;
const PAPERS_HEARTBEAT_BYTES: f64 = 464.0;

fn bytes_of(running: &mut Running, work: impl FnOnce(&mut Running) -> Outcome<()>) -> Outcome<f64> {
    let before = running.network.link_bytes()?;
    work(running)?;
    Ok(running.network.link_bytes()? - before)
}

/// These wait far more than they work, and each has a network of its own.
fn side_by_side<T: Send, const N: usize>(cases: [T; N], measure: fn(T) -> Outcome<f64>) -> Outcome<[f64; N]> {
    let outcomes = thread::scope(|scope| cases.map(|case| scope.spawn(move || measure(case))).map(|it| it.join()));
    let figures = outcomes.into_iter().map(|outcome| outcome.map_err(|_| "a thread panicked")?);
    Ok(figures.collect::<Outcome<Vec<_>>>()?.try_into().map_err(|_| "a figure is missing")?)
}

pub fn bulk(table: &mut Table) -> Outcome<()> {
    let each = |system: System| Ok(bytes_of(&mut system.start_metered()?, |running| running.carry(200_000))? / 2e5);
    let [ours, nats]: [Outcome<f64>; 2] = [HOURGLASS, System::Nats(Tuning::Bytes)].map(each);
    table.compare("Link bytes a reading, in bulk", ours?, ("NATS with `s2_best`", nats?), Aim::AtMost(1.0 / 3.0));
    Ok(())
}

pub fn trickle(table: &mut Table) -> Outcome<()> {
    const READINGS: u32 = 240;
    let [ours, mosquitto] = side_by_side([HOURGLASS, System::Mosquitto], |system| {
        let mut running = system.start_metered()?;
        sleep(SETTLING);
        let start = Instant::now();
        let paced = |running: &mut Running| {
            (1..=READINGS).try_for_each(|count| {
                one_reading(running)?;
                sleep((Duration::from_millis(250) * count).saturating_sub(start.elapsed()));
                Ok(())
            })
        };
        Ok(bytes_of(&mut running, paced)? / f64::from(READINGS))
    })?;
    table.compare("Link bytes a reading, at four a second", ours, ("Mosquitto", mosquitto), Aim::AtMost(1.0));
    Ok(())
}

pub fn idle(table: &mut Table) -> Outcome<()> {
    let cases = [(HOURGLASS, 1), (HOURGLASS, 1000), (System::Nats(Tuning::Speed), 1), (System::Mosquitto, 1)];
    let [one, thousand, nats, mosquitto] = side_by_side(cases, |(system, circuits)| {
        let mut running = system.start_metered()?;
        for index in 1..circuits {
            running.network.core.run(|| Http::connect()?.open_circuit(&format!("c{index}"), "readings", ""))?;
        }
        sleep(SETTLING);
        let wait = |_: &mut Running| {
            sleep(IDLE);
            Ok(())
        };
        let bytes = bytes_of(&mut running, wait)?;
        // A node closes a client's connection after two idle minutes.
        if let System::Hourglass(_) = system {
            running.producer = hourglass::producer(&running.network, "readings")?;
        }
        one_reading(&mut running).map(|_| bytes * 60.0 / IDLE.as_secs_f64())
    })?;
    table.compare("Link bytes a minute, idle, 1 circuit", one, ("NATS", nats), Aim::AtMost(0.5));
    table.compare("The same with 1,000 circuits", thousand, ("NATS with one stream", nats), Aim::AtMost(0.5));
    table.note("Link bytes a minute, idle, for Mosquitto", mosquitto);
    Ok(())
}

/// All that TCP carried counts, the encryption's own bytes too.
pub fn messages(table: &mut Table) -> Outcome<()> {
    let running = HOURGLASS.start_metered()?;
    let tap = running.network.edge.run(Tap::open)?;
    sleep(SETTLING);
    tap.payloads();
    sleep(SETTLING);
    let heartbeat = tap.payloads().into_iter().max().ok_or("there was no heartbeat")?;

    // A circuit over a fresh link gains nothing from having been compressed before.
    let mut setups = Vec::new();
    for _ in 0..3 {
        let running = HOURGLASS.start_metered()?;
        hourglass::producer(&running.network, "smallest")?;
        sleep(Duration::from_secs(1));
        let tap = running.network.edge.run(Tap::open)?;
        running.network.core.run(|| Http::connect()?.open_circuit("smallest", "smallest", ""))?;
        sleep(Duration::from_secs(1));
        setups.push(tap.payloads().into_iter().sum::<usize>() as f64);
    }
    let (setup, tenth) = (percentile(&mut setups, 50), Aim::AtMost(0.1));
    table.compare("Message bytes to set up the smallest circuit", setup, ("the paper", PAPERS_SETUP_BYTES), tenth);
    table.compare("Message bytes of one heartbeat", heartbeat as f64, ("the paper", PAPERS_HEARTBEAT_BYTES), tenth);
    Ok(())
}
