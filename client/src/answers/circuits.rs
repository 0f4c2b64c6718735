//! Answers about circuits, their operators, and views.

use std::fmt;

use serde::Deserialize;

/// A circuit. The fields from `hcdl` on are empty unless the node that was asked is its manager.
#[derive(Clone, Debug, Deserialize)]
#[non_exhaustive]
pub struct Circuit {
    /// Its UUID.
    pub id: String,
    /// The name that it was put under.
    pub name: Option<String>,
    /// The provider of its consumer.
    pub manager: String,
    /// How far it has got.
    pub state: CircuitState,
    /// Where its operators run.
    pub operators: Vec<Operator>,
    /// How its items travel.
    pub links: Vec<Link>,
    /// The circuit's HCDL, with every endpoint that is known so far filled in.
    #[serde(default)]
    pub hcdl: String,
    /// A duration, or `forever`.
    #[serde(default)]
    pub lease: String,
    /// The producers that were asked for and do not exist yet, in words.
    #[serde(default)]
    pub waiting_for: Vec<String>,
    /// What it needs and cannot now reach: endpoints, or "the registry".
    #[serde(default)]
    pub unreachable: Vec<String>,
    /// The last line that was acknowledged.
    #[serde(default)]
    pub acked_offset: u64,
    /// How many gaps it has reported.
    #[serde(default)]
    pub gaps: u64,
    /// The latest of them, the oldest first.
    #[serde(default)]
    pub last_gaps: Vec<ReportedGap>,
    /// The last line that was delivered.
    #[serde(default)]
    pub last_offset: u64,
    /// From the farthest producer, by the measured links and operators on the way.
    #[serde(default)]
    pub predicted_delay_ms: Option<f64>,
    /// Where a query's operators run, drawn as a tree for people to read.
    #[serde(default)]
    pub plan: Option<String>,
    /// The problems that its queries have found in their input, as messages.
    #[serde(default)]
    pub warnings: Vec<String>,
}

/// The result of a script of SQL.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub enum SqlAnswer {
    /// It had a SELECT, whose rows are this circuit's items.
    Circuit(Box<Circuit>),
    /// It had none, and these are now the views.
    Views(Vec<View>),
}

/// A SQL view or static table.
#[derive(Clone, Debug, Deserialize)]
#[non_exhaustive]
pub struct View {
    /// What queries call it.
    pub name: String,
    /// Where it was made.
    pub providers: Vec<String>,
    /// Whether those providers run it, and hide the topics under it.
    pub exported: bool,
    /// Its CREATE statement.
    pub sql: String,
}

/// How far a circuit has got.
#[derive(Clone, Debug, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum CircuitState {
    /// It is being set up.
    Starting,
    /// It delivers items as they come.
    Running,
    /// `until` has passed, and all that can be reached is delivered, but something is out of reach.
    Incomplete,
    /// `until` has passed, and everything before it is delivered.
    Complete,
    /// A module or a query of it has stopped. Its warnings say why.
    Failed,
    /// Its lease ran out.
    Lapsed,
    /// A state that is newer than this library.
    #[serde(untagged)]
    Other(String),
}

impl fmt::Display for CircuitState {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Starting => "starting",
            Self::Running => "running",
            Self::Incomplete => "incomplete",
            Self::Complete => "complete",
            Self::Failed => "failed",
            Self::Lapsed => "lapsed",
            Self::Other(state) => state,
        })
    }
}

/// One operator of a circuit.
#[derive(Clone, Debug, Deserialize)]
#[non_exhaustive]
pub struct Operator {
    /// Its `id` in the HCDL.
    pub id: String,
    /// Its element in the HCDL, such as `filter`.
    pub kind: String,
    /// Where it runs.
    pub provider: String,
    /// Why it runs there, in words. Only the manager knows.
    pub reason: Option<String>,
}

/// What a provider still runs for circuits.
#[derive(Clone, Debug, Deserialize)]
#[non_exhaustive]
pub struct Drain {
    /// Whether it is refusing new operators and shedding the rest.
    pub draining: bool,
    /// How many of its operators are yet to move.
    pub remaining: u64,
    /// The first hundred operators, those that can move first.
    pub operators: Vec<Hosted>,
}

/// An operator, as the provider that runs it knows it.
#[derive(Clone, Debug, Deserialize)]
#[non_exhaustive]
pub struct Hosted {
    /// The UUID of its circuit.
    pub circuit: String,
    /// The name that the circuit was put under.
    pub name: Option<String>,
    /// The provider of the circuit's consumer.
    pub manager: String,
    /// Its element in the HCDL, such as `wasm`.
    pub kind: String,
    /// False for what is bound to its provider, such as a store.
    pub movable: bool,
}

/// One link of a circuit.
#[derive(Clone, Debug, Deserialize)]
#[non_exhaustive]
pub struct Link {
    /// The endpoint that sends.
    pub from: String,
    /// The provider that receives.
    pub to: String,
    /// `connecting`, `connected`, `disconnected`, `complete` or `refused`.
    pub state: String,
    /// Items waiting to cross.
    pub backlog: u64,
    /// Why it is in that state.
    pub detail: Option<String>,
}

/// A gap that a circuit has reported.
#[derive(Clone, Debug, Deserialize)]
#[non_exhaustive]
pub struct ReportedGap {
    /// When it was reported, in RFC 3339.
    pub time: String,
    /// Whose items are missing, if that is known.
    pub producer: Option<String>,
    /// Why.
    pub reason: String,
    /// How many, if that is known.
    pub lost: Option<u64>,
    /// The items were gone before the circuit was created, so this is no loss.
    #[serde(default)]
    pub history: bool,
}
