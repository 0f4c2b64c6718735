//! What `subscribe` and `query` share: the flags of a circuit, and the choice of a sink for what it delivers.

use std::io::{self, BufWriter, IsTerminal};

use clap::Args;
use hourglass_client::Circuit;
use hourglass_connector::{Context, Failure, consume};
use hourglass_model::{LeaseTerm, Priority, Start, Until};
use hourglass_sinks::text::{Format, TextOptions, TextSink};
use hourglass_sinks::webhook::{WebhookUrl, post_circuit};

use crate::arguments::state_folder;

/// The size of a pipe on Linux.
const OUTPUT_BUFFER_BYTES: usize = 64 << 10;

#[derive(Args, Debug)]
pub(crate) struct ConsumeArgs {
    /// Where to begin; a duration means that long ago [default: now]
    #[arg(long, value_name = "now|start|TIME|DUR")]
    pub from: Option<Start>,
    /// End once everything before this is printed; exit 1 if a producer is out of reach
    #[arg(long, value_name = "now|TIME")]
    pub until: Option<Until>,
    /// End after this many items or rows
    #[arg(long, value_name = "N")]
    pub count: Option<u64>,
    /// Which traffic goes first on a link [default: normal]
    #[arg(long, value_name = "alert|normal|bulk")]
    pub priority: Option<Priority>,
    /// Keep the circuit under this name; the same command then resumes where this one stops
    #[arg(long, value_name = "N")]
    pub name: Option<String>,
    /// How long the circuit lasts with nobody reading it [default: 60s, or 7d with --name]
    #[arg(long, value_name = "DUR|forever")]
    pub lease: Option<LeaseTerm>,
    /// Print each line with its offset, producer, seq, time and window, and print notices among them
    #[arg(long)]
    pub envelope: bool,
    /// How to print [default: one payload or row a line; for a query on a terminal, a table]
    #[arg(long, value_name = "FORMAT", ignore_case = true)]
    pub output: Option<Format>,
    /// Send the lines to this URL in place of printing them: in batches, each until it gets a 2xx
    #[arg(long, value_name = "URL", env = "HOURGLASS_POST", hide_env_values = true)]
    pub post: Option<String>,
}

impl ConsumeArgs {
    pub(crate) fn check(&self) -> Result<(), Failure> {
        self.webhook()?;
        Err(Failure::bad_input(match (self.from, self.until) {
            _ if self.post.is_some() && matches!(self.output, Some(Format::Csv | Format::Table)) => {
                "--post sends JSON lines; leave out either it or --output".into()
            }
            _ if self.envelope && matches!(self.output, Some(Format::Csv | Format::Table)) => {
                "--envelope prints JSON lines; leave out either it or --output".into()
            }
            (Some(Start::At(from)), Some(Until::At(until))) if until < from => {
                format!("--until {until} is before --from {from}; swap them")
            }
            _ => return Ok(()),
        }))
    }

    /// The URL is not parsed by clap, whose error would show it.
    fn webhook(&self) -> Result<Option<WebhookUrl>, Failure> {
        self.post.as_deref().map(str::parse).transpose().map_err(|error| Failure::bad_input(format!("--post: {error}")))
    }

    /// Prints or posts the circuit's lines until it ends.
    pub(crate) fn follow(
        &self,
        context: &Context,
        circuit: &Circuit,
        has_until: bool,
        shows_provisional: bool,
    ) -> Result<(), Failure> {
        let options = TextOptions {
            format: self.output,
            envelope: self.envelope,
            is_terminal: io::stdout().is_terminal(),
            shows_provisional,
            has_until,
            count: self.count,
        };
        if let Some(url) = self.webhook()? {
            return post_circuit(context, circuit, &url, options, state_folder("post").as_deref());
        }
        let stdout = BufWriter::with_capacity(OUTPUT_BUFFER_BYTES, io::stdout());
        consume(
            context,
            circuit,
            TextSink::new(stdout, options, context.reporter.clone()),
            has_until || self.count.is_some(),
        )
    }
}
