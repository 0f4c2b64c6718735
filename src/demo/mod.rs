//! `hourglass demo`: a hospital and four ambulances as real nodes, whose links are cut while they send vital signs.
//!
//! It knows only what any application could: it starts processes, and talks to them through the client library. One
//! thread plays the hospital's application, two play each ambulance, and this one shows what they write on the board.

mod ambulance;
mod board;
mod display;
mod hospital;
mod ledger;
mod report;

use std::sync::Arc;
use std::thread;
use std::time::Duration;

use hourglass_emulation::real::{Node, NodeError, VitalsError};
use signal_hook::consts::{SIGHUP, SIGINT, SIGTERM};

use self::ambulance::{Ambulance, FLEET};
use self::board::Board;
use self::display::Display;
use self::report::Report;
use crate::failure::Failure;
use crate::terminal;

/// How long the eight minutes of each recording take to replay: slow enough to follow, or just long enough for outages.
const LIVE_REPLAY: Duration = Duration::from_secs(28);
const HEADLESS_REPLAY: Duration = Duration::from_secs(14);
/// After the replay, this long without the last readings is a failure. It keeps a headless run under a minute.
const OVERTIME: Duration = Duration::from_secs(35);

#[derive(clap::Args)]
pub(crate) struct DemoArgs {
    /// No live display, and half as long
    #[arg(long)]
    headless: bool,
    /// Print the ledger as JSON
    #[arg(long)]
    json: bool,
}

#[derive(Debug, thiserror::Error)]
enum DemoError {
    #[error("the demo was interrupted; its nodes are stopped and their files removed")]
    Interrupted,
    #[error("the demo gave up {OVERTIME:?} after its last reading was due")]
    Overdue,
    #[error("the demo cannot run here: {0}")]
    Io(#[from] std::io::Error),
    #[error(transparent)]
    Node(#[from] NodeError),
    #[error("a node of the demo failed: {0}")]
    Client(#[from] hourglass_client::Error),
    #[error(transparent)]
    Vitals(#[from] VitalsError),
}

pub(crate) fn run(args: DemoArgs) -> Result<(), Failure> {
    let board = Board::new(if args.headless { HEADLESS_REPLAY } else { LIVE_REPLAY });
    for signal in [SIGINT, SIGTERM, SIGHUP] {
        signal_hook::flag::register(signal, Arc::clone(&board.interrupted)).map_err(Failure::other)?;
    }
    let outcome = stage(&board, Display::new(args.headless));
    // A run that stalled still has a ledger, which shows what is missing.
    if let Ok(()) | Err(DemoError::Overdue) = outcome {
        let report = Report::of(&board.sheet());
        terminal::print(&if args.json {
            serde_json::to_string(&report).map_err(Failure::other)?
        } else {
            report.text()
        })?;
        if !report.balanced {
            return Err(Failure::other("the ledger does not balance"));
        }
    }
    outcome.map_err(Failure::other)
}

/// Every node is stopped, and its files are removed, by the time that this returns.
fn stage(board: &Board, mut display: Display) -> Result<(), DemoError> {
    terminal::say("starting a hospital and four ambulances, each a real node on loopback");
    terminal::say("vital signs: BIDMC data set (Pimentel et al., PhysioNet; ODC-By 1.0)");
    let binary = std::env::current_exe()?;
    let hospital = Node::core(&binary, &["--name", "hospital"])?;
    let mut ambulances = Vec::new();
    for index in 0..FLEET.len() {
        board.check()?;
        ambulances.push(Ambulance::start(index, &binary, &hospital)?);
    }
    let (application, stopper) = hospital.client().stoppable();
    hospital::open_circuit(&application)?;

    board.begin();
    thread::scope(|scope| {
        let mut actors = vec![scope.spawn(|| board.play(|| hospital::consume(&application, board)))];
        for Ambulance { crew, road } in &mut ambulances {
            actors.push(scope.spawn(|| board.play(|| crew.publish(board))));
            actors.push(scope.spawn(|| board.play(|| road.drive(board))));
        }
        while !actors.iter().all(|actor| actor.is_finished()) && board.pause(display::FRAME).is_ok() {
            display.show(board);
        }
        stopper.stop();
    });
    display.show(board);
    board.outcome()
}
