//! What `subscribe` and `query` share: the flags of a circuit, and printing what it delivers.

mod output;
mod post;
mod reader;
mod remarks;
mod revisions;
mod rows;
mod session;
mod stalled;
mod xml;

use std::io::{self, BufWriter, IsTerminal};

use clap::Args;
use hourglass_client::{Circuit, Error};
use hourglass_model::{LeaseTerm, Priority, Start, Until};

pub(crate) use self::output::Format;
use self::output::Output;
use self::post::Poster;
pub(crate) use self::rows::fields_in_order;
pub(crate) use self::session::Session;
use crate::failure::Failure;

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
        self.post.as_deref().map(post::parse_url).transpose()?;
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

    /// Says how to go on where a circuit of that name is in the way.
    pub(crate) fn refusal(&self, error: Error) -> Failure {
        let Some(name) = self.name.as_deref().filter(|_| error.to_string().contains("circuit `")) else {
            return error.into();
        };
        let word = shell_word(name);
        let delete =
            format!("To start afresh, run `hourglass circuits {word} --delete`, which discards what it holds.");
        match error.status() {
            Some(409) => Failure::from(error)
                .with_note(format!(
                    "To resume it, give the arguments that made it; `hourglass circuits {word}` shows it."
                ))
                .with_note(delete),
            Some(410) => Failure::from(error).with_note(delete),
            _ => error.into(),
        }
    }

    /// Prints the circuit until it ends. `has_end` says whether it has an `until`.
    pub(crate) fn follow(
        &self,
        session: Session,
        circuit: &Circuit,
        has_end: bool,
        shows_provisional: bool,
    ) -> Result<(), Failure> {
        let is_standing = !has_end;
        let has_end = self.count.is_some() || has_end;
        if let Some(url) = &self.post {
            let poster = Poster::new(post::parse_url(url)?, circuit);
            let output = Output::new(
                poster.tray.clone(),
                Some(Format::Jsonl),
                self.envelope,
                false,
                shows_provisional,
                is_standing,
            );
            return session.run(circuit, output, Some(poster), self.count, has_end);
        }
        let stdout = BufWriter::with_capacity(OUTPUT_BUFFER_BYTES, io::stdout());
        let output =
            Output::new(stdout, self.output, self.envelope, io::stdout().is_terminal(), shows_provisional, is_standing);
        session.run(circuit, output, None, self.count, has_end)
    }
}

/// A name as it must be typed in a shell.
fn shell_word(name: &str) -> String {
    if name.chars().all(|c| c.is_alphanumeric() || "-_./".contains(c)) {
        name.to_owned()
    } else {
        format!("'{}'", name.replace('\'', r"'\''"))
    }
}
