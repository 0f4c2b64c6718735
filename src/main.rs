//! The `hourglass` command line. Data goes to stdout, and progress and errors to stderr.

mod arguments;
mod check;
mod connectors;
mod consume;
mod emulate;

mod listings;
mod losses;
mod members;

mod mote;
mod moving;
mod node;
mod publish;
mod query;
mod salvage;
mod scenario_file;
mod subscribe;
mod terminal;

use std::ffi::OsString;
use std::process::ExitCode;

use clap::{Arg, Args, CommandFactory, FromArgMatches, Parser, Subcommand};
use hourglass_connector::Failure;

use crate::arguments::Connection;

const GETTING_STARTED: &str = "\
To start, in three terminals:
  hourglass node
  hourglass subscribe vitals
  echo '{\"spo2\":97}' | hourglass publish vitals

Exit codes: 0 on success, 2 for bad arguments or bad input, 1 for anything else.";

/// Collects readings from sensors behind links that come and go. An accepted reading is never silently lost.
#[derive(Parser)]
#[command(name = "hourglass", version, after_help = GETTING_STARTED)]
struct Cli {
    #[command(subcommand)]
    command: Command,
    #[command(flatten)]
    connection: Connection,
}

#[derive(Subcommand)]
enum Command {
    /// Watch ambulances be dispatched to hospitals, as real nodes that lose their links and no readings
    Demo(emulate::DemoArgs),
    /// Run a provider; with no arguments, found a network of one
    Node(Box<node::NodeArgs>),
    /// Publish readings from a file or stdin
    #[command(after_help = publish::EXAMPLES)]
    Publish(Remote<publish::PublishArgs>),
    /// Publish the readings of a TinyOS or Contiki mote network
    #[command(after_help = mote::EXAMPLES)]
    Mote(Box<Remote<mote::MoteArgs>>),
    /// Run simulated TelosB motes behind a serial port, and print its name
    SimulateMotes(mote::SimulateArgs),
    /// Print the readings on a topic, or from a circuit written in HCDL
    #[command(after_help = subscribe::EXAMPLES)]
    Subscribe(Remote<subscribe::SubscribeArgs>),
    /// Run stream SQL near the sensors, and print its rows
    #[command(after_help = query::EXAMPLES)]
    Query(Remote<query::QueryArgs>),
    /// List the network's services
    Services(Remote<listings::ServicesArgs>),
    /// List a node's circuits, or show or delete one
    Circuits(Remote<listings::CircuitsArgs>),
    /// Show a node's backlog, buffer, peers and warnings
    Status(Remote<listings::StatusArgs>),
    /// List the readings that were lost, or mark them as seen
    Losses(Remote<losses::LossesArgs>),
    /// Move a running operator, with its code and state, to another provider
    Move(Remote<moving::MoveArgs>),
    /// Move the operators off a provider, for maintenance
    Drain(Remote<moving::DrainArgs>),
    /// Print an invite, with which one new provider can run `hourglass node --join INVITE`
    Invite(Remote<members::InviteArgs>),
    /// Put a provider out of the network
    Revoke(Remote<members::RevokeArgs>),
    /// Create, list or revoke the tokens for a node's API
    Token {
        #[command(subcommand)]
        command: members::TokenCommand,
        #[command(flatten)]
        connection: Connection,
    },
    /// Play a scenario of providers, links and errors, and check that no reading is lost
    Emulate(emulate::EmulateArgs),
    /// Check a file of HCDL or SQL, a scenario or a node's config, without touching the network
    Check(check::CheckArgs),
    /// Repair a data directory that a node refuses, keeping whatever is intact
    Salvage(salvage::SalvageArgs),
    /// Print a script that makes a shell complete these commands
    Completions { shell: clap_complete::Shell },
}

// The arguments of a command that talks to a node. (A doc comment here would become each command's help.)
#[derive(Args)]
struct Remote<A: Args> {
    #[command(flatten)]
    args: A,
    #[command(flatten)]
    connection: Connection,
}

impl<A: Args> Remote<A> {
    fn run(
        self,
        outer: Connection,
        command: fn(&hourglass_client::Client, A) -> Result<(), Failure>,
    ) -> Result<(), Failure> {
        command(&self.connection.or(outer).client()?, self.args)
    }
}

fn main() -> ExitCode {
    match run(parse(&Vec::from_iter(std::env::args_os())).unwrap_or_else(|error| error.exit())) {
        Ok(()) => ExitCode::SUCCESS,
        Err(failure) => {
            let message = failure.to_string();
            if !message.is_empty() {
                terminal::say(message);
            }
            ExitCode::from(if failure.is_bad_input() { 2 } else { 1 })
        }
    }
}

/// `-p a=1 b=2` and `--allow a b` are lists. A word after either is first tried as the topic or the file, so that the
/// flags may also come before those.
fn parse(words: &[OsString]) -> Result<Cli, clap::Error> {
    let list = |arg: Arg| if matches!(arg.get_id().as_str(), "predicates" | "allow") { arg.num_args(1..) } else { arg };
    Cli::try_parse_from(words).or_else(|error| {
        let with_lists = Cli::command().mut_subcommands(|command| command.mut_args(list));
        with_lists.try_get_matches_from(words).and_then(|matches| Cli::from_arg_matches(&matches)).map_err(|_| error)
    })
}

fn run(Cli { command, connection: outer }: Cli) -> Result<(), Failure> {
    match command {
        Command::Demo(args) => emulate::demo(args),
        Command::Emulate(args) => emulate::run(args),
        Command::Node(_) if outer.is_given() => Err(Failure::bad_input(
            "--api and --token before `node` would name a node to talk to; to say where this one listens, \
             write `hourglass node --api HOST:PORT`",
        )),
        Command::Node(args) => node::run(*args),
        Command::Publish(remote) => remote.run(outer, publish::run),
        Command::Mote(remote) => remote.run(outer, mote::run),
        Command::SimulateMotes(args) => mote::simulate(args),
        Command::Subscribe(remote) => remote.run(outer, subscribe::run),
        Command::Services(remote) => remote.run(outer, listings::services),
        Command::Circuits(remote) => remote.run(outer, listings::circuits),
        Command::Status(remote) => remote.run(outer, listings::status),
        Command::Losses(remote) => remote.run(outer, losses::run),
        Command::Invite(remote) => remote.run(outer, members::invite),
        Command::Revoke(remote) => remote.run(outer, members::revoke),
        Command::Token { command, connection } => members::token(connection.or(outer), command),
        Command::Check(args) => check::run(args),
        Command::Salvage(args) => salvage::run(args),
        Command::Completions { shell } => {
            let mut script = Vec::new();
            clap_complete::generate(shell, &mut Cli::command(), "hourglass", &mut script);
            terminal::print(&String::from_utf8_lossy(&script))
        }
        Command::Query(remote) => remote.run(outer, query::run),
        Command::Move(remote) => remote.run(outer, moving::move_operator),
        Command::Drain(remote) => remote.run(outer, moving::drain),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_two_arguments_clash() {
        Cli::command().debug_assert();
    }

    #[test]
    fn predicates_and_providers_may_be_listed_or_repeated() {
        let publish = |line: &str| match parse(&Vec::from_iter(line.split(' ').map(OsString::from))).unwrap().command {
            Command::Publish(remote) => format!("{:?}", remote.args),
            _ => panic!("{line} is no publish"),
        };
        let listed = publish("hourglass publish vitals f.jsonl -p a=1 b=2 --allow ward lab");
        assert_eq!(listed, publish("hourglass publish -p a=1 -p b=2 vitals --allow ward --allow lab f.jsonl"));
    }
}
