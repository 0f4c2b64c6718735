//! `hourglass salvage`: repairs a data directory that a node refuses.

use std::path::PathBuf;

use hourglass_connector::Failure;

use crate::terminal;

#[derive(clap::Args)]
pub(crate) struct SalvageArgs {
    /// The data directory, on which no node may be running
    #[arg(long, value_name = "D", default_value = "hourglass-data")]
    data_dir: PathBuf,
}

pub(crate) fn run(args: SalvageArgs) -> Result<(), Failure> {
    terminal::print(&hourglass_sinks::terminal::printable_lines(&hourglass_daemon::salvage(&args.data_dir)?.join("\n")))
}
