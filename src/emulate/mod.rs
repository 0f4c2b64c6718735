//! `hourglass emulate`, and `hourglass demo`, which is `examples/dispatch.toml` on real nodes.

mod display;

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::{fs, io};

use hourglass_connector::Failure;
use hourglass_emulation::play::{PlayError, play};
use hourglass_emulation::real::Processes;
use hourglass_emulation::report::{Mode, Report};
use hourglass_emulation::scenario::Scenario;
use hourglass_emulation::simulated::Simulation;
use signal_hook::consts::{SIGHUP, SIGINT, SIGQUIT, SIGTERM};

use self::display::Display;
use crate::scenario_file::ScenarioFile;
use crate::terminal;

const DISPATCH: &str = include_str!("../../examples/dispatch.toml");
const RECORDINGS: [(&str, &[u8]); 4] = [
    ("vitals/bidmc_19_Numerics.csv", include_bytes!("../../examples/vitals/bidmc_19_Numerics.csv")),
    ("vitals/bidmc_25_Numerics.csv", include_bytes!("../../examples/vitals/bidmc_25_Numerics.csv")),
    ("vitals/bidmc_41_Numerics.csv", include_bytes!("../../examples/vitals/bidmc_41_Numerics.csv")),
    ("vitals/bidmc_49_Numerics.csv", include_bytes!("../../examples/vitals/bidmc_49_Numerics.csv")),
];

#[derive(clap::Args)]
pub(crate) struct EmulateArgs {
    /// A scenario in TOML, such as examples/dispatch.toml; `-` is stdin
    scenario: PathBuf,
    /// Run real nodes on loopback, in real time, behind relays that shape their links
    #[arg(long)]
    real: bool,
    #[command(flatten)]
    options: Options,
}

#[derive(clap::Args)]
pub(crate) struct DemoArgs {
    /// No live display
    #[arg(long)]
    headless: bool,
    #[command(flatten)]
    options: Options,
}

#[derive(clap::Args)]
struct Options {
    /// In place of the scenario's own; on the virtual network one seed always gives the same output
    #[arg(long, value_name = "N")]
    seed: Option<u64>,
    /// Write report.html, with plots, report.json and figure.svg into this directory
    #[arg(long, value_name = "DIR")]
    report: Option<PathBuf>,
    /// Print the ledger and all other figures as JSON
    #[arg(long)]
    json: bool,
}

pub(crate) fn run(args: EmulateArgs) -> Result<(), Failure> {
    let mode = if args.real { Mode::Real } else { Mode::Virtual };
    emulate(&ScenarioFile::read(&args.scenario)?, mode, false, &args.options)
}

pub(crate) fn demo(args: DemoArgs) -> Result<(), Failure> {
    let recording = |name: &str| RECORDINGS.iter().find(|(known, _)| *known == name).map(|(_, bytes)| bytes.to_vec());
    let files = |name: &str| recording(name).ok_or(io::ErrorKind::NotFound.into());
    let file = ScenarioFile::parse("dispatch.toml", DISPATCH.to_owned(), &files)?;
    terminal::say("vital signs: BIDMC data set (Pimentel et al., PhysioNet; ODC-By 1.0)");
    emulate(&file, Mode::Real, args.headless, &args.options)
}

fn emulate(file: &ScenarioFile, mode: Mode, is_headless: bool, options: &Options) -> Result<(), Failure> {
    let scenario = &file.scenario;
    let seed = options.seed.unwrap_or(file.scenario.seed);
    if mode == Mode::Real {
        Processes::check(scenario).map_err(|diagnostics| file.refusal(&diagnostics))?;
    }
    // Check the directory first, so that a long run is not wasted.
    if let Some(directory) = &options.report {
        check_writable(directory).map_err(|error| Failure::bad_input(unwritable(directory, &error)))?;
    }
    let display = Display::new(scenario, mode, is_headless);
    let outcome = match mode {
        Mode::Virtual => {
            play(scenario, seed, mode, &Simulation::start(scenario, seed).map_err(Failure::bad_input)?, &display)
        }
        Mode::Real => play(scenario, seed, mode, &start_nodes(scenario, seed)?, &display),
    };
    let report = outcome.map_err(|error| match error {
        PlayError::Scenario(diagnostics) => file.refusal(&diagnostics),
        PlayError::Interrupted => Failure::other(error),
    })?;

    let json = serde_json::to_string(&report).map_err(Failure::other)?;
    terminal::print(&if options.json { json.clone() } else { report.text() })?;
    if let Some(directory) = &options.report {
        write(&report, json, directory).map_err(|error| Failure::other(unwritable(directory, &error)))?;
        terminal::say(format!("the report is {}", directory.join("report.html").display()));
    }
    if report.balanced { Ok(()) } else { Err(Failure::other("the ledger does not balance")) }
}

fn start_nodes(scenario: &Scenario, seed: u64) -> Result<Processes, Failure> {
    let interrupted = Arc::new(AtomicBool::new(false));
    for signal in [SIGINT, SIGTERM, SIGHUP, SIGQUIT] {
        signal_hook::flag::register(signal, Arc::clone(&interrupted)).map_err(Failure::other)?;
    }
    terminal::say(format!(
        "starting {} on loopback",
        hourglass_connector::counted(scenario.providers.len() as u64, "real node")
    ));
    let binary = std::env::current_exe().map_err(Failure::other)?;
    let processes = Processes::start(scenario, seed, &binary, Arc::clone(&interrupted)).map_err(|reason| {
        if interrupted.load(Ordering::SeqCst) { Failure::other(PlayError::Interrupted) } else { Failure::other(reason) }
    })?;
    if let Some(founder) = scenario.providers.iter().position(|provider| provider.home.is_none()) {
        terminal::say(format!("the console is at http://{}/", processes.api(founder)));
    }
    Ok(processes)
}

fn check_writable(directory: &Path) -> io::Result<()> {
    if directory.is_file() {
        return Err(io::Error::other("it is a file; name a directory"));
    }
    fs::create_dir_all(directory)?;
    let probe = directory.join(format!(".hourglass-{}", std::process::id()));
    fs::write(&probe, "").and_then(|()| fs::remove_file(&probe))
}

fn write(report: &Report, json: String, directory: &Path) -> io::Result<()> {
    let files = [("report.html", report.html()), ("report.json", json + "\n"), ("figure.svg", report.figure())];
    files.into_iter().try_for_each(|(name, text)| fs::write(directory.join(name), text))
}

fn unwritable(directory: &Path, error: &io::Error) -> String {
    format!("cannot write the report into {}: {error}", directory.display())
}
