//! What applications ask of a provider. The daemon maps HTTP onto this; an emulator calls it directly.

mod caller;
mod fleet_views;
mod page;
mod problem;
mod proxy;
pub mod request;
mod views;

use std::collections::{BTreeMap, BTreeSet};

use hourglass_expr::Condition;
use hourglass_hcdl::Circuit;
use hourglass_model::items::Items;
use hourglass_model::{LeaseTerm, Predicates, ProviderName, ServiceName, Topic, TopicFilter};
pub use hourglass_services::ServiceRole;
pub use hourglass_services::layer::TagsReport;
pub use hourglass_services::losses::SeenLoss;

use crate::driver::PublicKey;
use crate::settings::Role;
use crate::tokens::Scope;
pub use caller::Caller;
pub use fleet_views::{LossView, ProviderView, ProvidersView, SummaryView, WaitingView};
pub use page::{LineStyle, Page};
pub(crate) use problem::check_chosen_name;
pub use problem::{Problem, ProblemKind};
pub use proxy::{Checkpoint, ConnectorAppend, Discard, OwnerTag, ProxyRequest, Terms};
pub use request::TypedRequest;
pub use views::*;

/// Each variant names the [`Answer`] that it gets. The structs in [`request`] have the compiler check that.
///
/// A `circuit` that is a `String` is the circuit's UUID, or the name that it was created under.
#[derive(Debug)]
pub enum Request {
    /// [`Answer::Announced`].
    Announce { name: ServiceName, announcement: Announcement },
    /// [`Answer::Service`].
    Service { name: ServiceName },
    /// [`Answer::Done`]. Renews a lease that has not ended, as an open read of an operator's input does.
    RenewService { name: ServiceName },
    /// [`Answer::Done`].
    EndService { name: ServiceName },
    /// [`Answer::Services`].
    Services { topic: Option<TopicFilter>, conditions: Vec<Condition> },
    /// [`Answer::Accepted`], once all of the items are synced. With no batches it only renews the lease.
    Accept { name: ServiceName, batches: Vec<Items>, key: Option<IdempotencyKey> },
    /// [`Answer::Accepted`], once the items of all these services are synced. All are accepted, or none.
    AcceptTogether { parts: Vec<(ServiceName, Vec<Items>)> },
    /// [`Answer::Done`]. Changes only the units of a service's announcement.
    SetUnits { name: ServiceName, units: BTreeMap<String, String> },
    /// [`Answer::Committed`].
    Commit { name: ServiceName, commit: Commit },
    /// [`Answer::Opened`].
    OpenCircuit { name: Option<String>, circuit: Box<Circuit> },
    /// [`Answer::Opened`], or [`Answer::Views`] if there is no SELECT. The circuit is one query, whose SQL is a script.
    RunSql { name: Option<String>, circuit: Box<Circuit>, rights: SqlRights },
    /// [`Answer::Circuits`].
    Circuits,
    /// [`Answer::Circuit`].
    Circuit { circuit: String },
    /// [`Answer::Circuit`].
    RenewCircuit { circuit: String },
    /// [`Answer::Done`].
    DeleteCircuit { circuit: String },
    /// [`Answer::Circuit`], once the operator runs at `to`.
    Move { circuit: String, operator: String, to: ProviderName },
    /// [`Answer::Drain`], with the operators that are still there. It is idempotent.
    Drain { provider: ProviderName, is_draining: bool },
    /// [`Answer::Module`]. The file is Wasm, in the binary or the text format.
    AddModule { file: Vec<u8> },
    /// [`Answer::Modules`].
    Modules,
    /// [`Answer::Page`]. With `wait`, the answer comes only once there is a line or the circuit is complete. A read
    /// without `wait` revives an operator that has ended.
    Read { inbox: Inbox, after: Option<u64>, log: Option<String>, wait: bool },
    /// [`Answer::Acked`].
    Ack { circuit: String, offset: u64, log: Option<String> },
    /// [`Answer::Status`].
    Status,
    /// [`Answer::Providers`].
    Providers,
    /// [`Answer::Losses`].
    Losses,
    /// [`Answer::Done`]. Marks losses of this provider or, at a core, of another. With no `shown`, it marks them all.
    MarkLossesSeen { provider: Option<ProviderName>, shown: Option<Vec<SeenLoss>> },
    /// [`Answer::Done`] if items would now be accepted. It takes constant time.
    Readiness,
    /// [`Answer::Secret`].
    Invite { name: ProviderName, role: Role },
    /// [`Answer::Done`].
    Revoke { name: ProviderName },
    /// [`Answer::Secret`].
    CreateToken { name: String, scopes: BTreeSet<Scope> },
    /// [`Answer::Tokens`].
    Tokens,
    /// [`Answer::Done`].
    RevokeToken { name: String },
    /// Each [`ProxyRequest`] names its own answer.
    Proxy(ProxyRequest),
    /// Answered as the request inside is, if the caller may make it. A request without this wrapper comes from
    /// [`Caller::Node`].
    By { caller: Caller, request: Box<Request> },
}

#[derive(Debug)]
pub enum Answer {
    Done,
    Announced {
        created: bool,
        service: Box<ServiceView>,
    },
    Service(Box<ServiceView>),
    Services(request::Listings),
    Accepted {
        count: u64,
    },
    /// `committed` is false for a repeat, and `offset` is then the one that was committed before.
    Committed {
        offset: u64,
        committed: bool,
    },
    Opened {
        created: bool,
        circuit: Box<CircuitView>,
    },
    Views {
        is_changed: bool,
        views: Vec<ViewListing>,
    },
    Circuits(Vec<CircuitView>),
    Circuit(Box<CircuitView>),
    Drain(DrainView),
    Module {
        created: bool,
        module: ModuleView,
    },
    Modules(Vec<ModuleView>),
    Page(Page),
    Tags(TagsReport),
    Acked {
        offset: u64,
    },
    Status(Box<StatusView>),
    Providers(ProvidersView),
    Losses(Vec<LossView>),
    /// An invite or a token, which is never shown again.
    Secret(String),
    Tokens(Vec<TokenView>),
    /// The result of each [`ConnectorAppend`], in order.
    Appended(Vec<Result<(), Problem>>),
    Terms(Vec<(ServiceName, Terms)>),
    /// The key and the value of each [`Checkpoint`].
    Checkpoints(Vec<(Vec<u8>, Vec<u8>)>),
    /// The founder's key, which names the network.
    Network(PublicKey),
}

/// What a SQL script may do besides its SELECT.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum SqlRights {
    /// Nothing, because the script is in a `query` element.
    InCircuit,
    Read,
    ChangeViews,
}

#[derive(Clone, Debug, Default)]
pub struct Announcement {
    pub topics: Vec<Topic>,
    pub predicates: Predicates,
    pub lease: Option<LeaseTerm>,
    pub role: ServiceRole,
    pub schema: Option<String>,
    pub qos: Predicates,
    /// If there are none, the service keeps those that it has.
    pub units: BTreeMap<String, String>,
    pub time_field: Option<String>,
    pub allow: Option<BTreeSet<ProviderName>>,
}

#[derive(Clone, Debug)]
pub struct IdempotencyKey {
    pub key: Vec<u8>,
    /// A checksum of the request's body. The same key with another body is refused, not quietly dropped.
    pub fingerprint: u32,
    /// The key ends in a number that rises from body to body, and only the latest body is ever sent again.
    pub is_numbered: bool,
}

#[derive(Debug)]
pub struct Commit {
    /// The committed offset from which the operator resumed. If the stored one differs, another run has committed
    /// since.
    pub after: Option<u64>,
    pub offset: u64,
    pub outputs: Vec<Outputs>,
    /// JSON text. `None` keeps the last state.
    pub state: Option<String>,
    /// The `Hourglass-Log` that came with the input.
    pub log: Option<String>,
}

/// Consecutive outputs that go to the same circuits.
#[derive(Debug)]
pub struct Outputs {
    pub batches: Vec<Items>,
    /// `None` is every circuit that the operator is on.
    pub circuits: Option<Vec<String>>,
}

#[derive(Clone, Debug)]
pub enum Inbox {
    Circuit(String),
    Operator(ServiceName),
}
