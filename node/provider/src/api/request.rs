//! Each request as a type of its own, which fixes the type of its reply.
//!
//! A struct here has the name and the fields of the [`Request`] or [`ProxyRequest`] variant that it becomes, and that
//! variant documents it. The untyped [`Request`] and [`Answer`] are what a driver passes to and from the provider.
//!
//! ```
//! use hourglass_provider::api::{Answer, Request, TypedRequest, request};
//!
//! fn ask<R: TypedRequest>(request: R, provider: impl FnOnce(Request) -> Answer) -> R::Reply {
//!     R::reply(provider(request.into()))
//! }
//!
//! let ack = request::Ack { circuit: "audit".into(), offset: 17, log: None };
//! let offset: u64 = ask(ack, |_| Answer::Acked { offset: 17 });
//! assert_eq!(offset, 17);
//! ```

use std::collections::BTreeSet;

use hourglass_expr::Condition;
use hourglass_model::items::Items;
use hourglass_model::{ProviderName, ServiceName, TopicFilter};

use super::{
    Announcement, Answer, Checkpoint, CircuitView, ConnectorAppend, Discard, DrainView, IdempotencyKey, Inbox,
    ListingView, ModuleView, Page, Problem, ProxyRequest, Request, ServiceView, SqlRights, StatusView, TagsReport,
    TokenView, ViewListing,
};
use crate::{PublicKey, Role, Scope};

pub trait TypedRequest: Into<Request> + Send + 'static {
    type Reply: Send + 'static;

    /// Unwraps the provider's answer to this request. Panics on an answer of another kind, which is a bug in the
    /// provider.
    fn reply(answer: Answer) -> Self::Reply;
}

/// For a caller that chooses its request at run time, or does not read the reply.
impl TypedRequest for Request {
    type Reply = Answer;

    fn reply(answer: Answer) -> Answer {
        answer
    }
}

impl From<ProxyRequest> for Request {
    fn from(request: ProxyRequest) -> Request {
        Request::Proxy(request)
    }
}

#[derive(Debug)]
pub struct Announced {
    pub created: bool,
    pub service: Box<ServiceView>,
}

#[derive(Debug)]
pub struct Listings {
    pub listings: Vec<ListingView>,
    /// Some of the registry was out of reach, so services may be missing.
    pub is_partial: bool,
}

#[derive(Debug)]
pub struct Committed {
    pub offset: u64,
    /// False for a repeat. `offset` is then the one that was committed before.
    pub committed: bool,
}

#[derive(Debug)]
pub struct Opened {
    pub created: bool,
    pub circuit: Box<CircuitView>,
}

#[derive(Debug)]
pub enum SqlReply {
    Opened(Opened),
    /// The script had no SELECT.
    Views {
        is_changed: bool,
        views: Vec<ViewListing>,
    },
}

#[derive(Debug)]
pub struct AddedModule {
    pub created: bool,
    pub module: ModuleView,
}

/// `typed!(Enum::Variant { fields } -> Reply, answer => reply, ..)` defines the struct `Variant`.
macro_rules! typed {
    ($enum:ident::$name:ident -> $($rest:tt)+) => {
        #[doc = concat!("[`", stringify!($enum), "::", stringify!($name), "`].")]
        #[derive(Debug)]
        pub struct $name;
        typed!(@impl $enum::$name {} -> $($rest)+);
    };
    ($enum:ident::$name:ident { $($field:ident: $type:ty),+ } -> $($rest:tt)+) => {
        #[doc = concat!("[`", stringify!($enum), "::", stringify!($name), "`].")]
        #[derive(Debug)]
        pub struct $name {
            $(pub $field: $type),+
        }
        typed!(@impl $enum::$name { $($field),+ } -> $($rest)+);
    };
    (@impl $enum:ident::$name:ident { $($field:ident),* } -> $reply:ty, $($answer:pat => $value:expr),+) => {
        impl From<$name> for Request {
            fn from($name { $($field),* }: $name) -> Request {
                $enum::$name { $($field),* }.into()
            }
        }

        impl TypedRequest for $name {
            type Reply = $reply;

            fn reply(answer: Answer) -> $reply {
                match answer {
                    $($answer => $value,)+
                    _ => wrong_answer(stringify!($name)),
                }
            }
        }
    };
}

/// The answer is left out of the message, since it may hold a secret.
fn wrong_answer(request: &str) -> ! {
    panic!("the provider's answer to `{request}` is of another kind")
}

typed!(Request::Announce { name: ServiceName, announcement: Announcement } -> Announced,
    Answer::Announced { created, service } => Announced { created, service });
typed!(Request::Service { name: ServiceName } -> Box<ServiceView>, Answer::Service(service) => service);
typed!(Request::RenewService { name: ServiceName } -> (), Answer::Done => ());
typed!(Request::EndService { name: ServiceName } -> (), Answer::Done => ());
typed!(Request::Services { topic: Option<TopicFilter>, conditions: Vec<Condition> } -> Listings,
    Answer::Services(listings) => listings);
typed!(Request::Accept { name: ServiceName, batches: Vec<Items>, key: Option<IdempotencyKey> } -> u64,
    Answer::Accepted { count } => count);
typed!(Request::AcceptTogether { parts: Vec<(ServiceName, Vec<Items>)> } -> u64, Answer::Accepted { count } => count);
typed!(Request::SetUnits { name: ServiceName, units: std::collections::BTreeMap<String, String> } -> (), Answer::Done => ());
typed!(Request::Commit { name: ServiceName, commit: super::Commit } -> Committed,
    Answer::Committed { offset, committed } => Committed { offset, committed });

typed!(Request::OpenCircuit { name: Option<String>, circuit: Box<hourglass_hcdl::Circuit> } -> Opened,
    Answer::Opened { created, circuit } => Opened { created, circuit });
typed!(Request::RunSql { name: Option<String>, circuit: Box<hourglass_hcdl::Circuit>, rights: SqlRights } -> SqlReply,
    Answer::Opened { created, circuit } => SqlReply::Opened(Opened { created, circuit }),
    Answer::Views { is_changed, views } => SqlReply::Views { is_changed, views });
typed!(Request::Circuits -> Vec<CircuitView>, Answer::Circuits(circuits) => circuits);
typed!(Request::Circuit { circuit: String } -> Box<CircuitView>, Answer::Circuit(circuit) => circuit);
typed!(Request::RenewCircuit { circuit: String } -> Box<CircuitView>, Answer::Circuit(circuit) => circuit);
typed!(Request::DeleteCircuit { circuit: String } -> (), Answer::Done => ());
typed!(Request::Read { inbox: Inbox, after: Option<u64>, log: Option<String>, wait: bool } -> Page,
    Answer::Page(page) => page);
typed!(Request::Ack { circuit: String, offset: u64, log: Option<String> } -> u64, Answer::Acked { offset } => offset);

typed!(Request::Move { circuit: String, operator: String, to: ProviderName } -> Box<CircuitView>,
    Answer::Circuit(circuit) => circuit);
typed!(Request::Drain { provider: ProviderName, is_draining: bool } -> DrainView, Answer::Drain(view) => view);
typed!(Request::AddModule { file: Vec<u8> } -> AddedModule,
    Answer::Module { created, module } => AddedModule { created, module });
typed!(Request::Modules -> Vec<ModuleView>, Answer::Modules(modules) => modules);

typed!(Request::Status -> Box<StatusView>, Answer::Status(status) => status);
typed!(Request::Providers -> super::ProvidersView, Answer::Providers(providers) => providers);
typed!(Request::Losses -> Vec<super::LossView>, Answer::Losses(losses) => losses);
typed!(Request::MarkLossesSeen { provider: Option<ProviderName>, shown: Option<Vec<super::SeenLoss>> } -> (), Answer::Done => ());
typed!(Request::Readiness -> (), Answer::Done => ());
typed!(Request::Invite { name: ProviderName, role: Role } -> String, Answer::Secret(invite) => invite);
typed!(Request::Revoke { name: ProviderName } -> (), Answer::Done => ());
typed!(Request::CreateToken { name: String, scopes: BTreeSet<Scope> } -> String, Answer::Secret(token) => token);
typed!(Request::Tokens -> Vec<TokenView>, Answer::Tokens(tokens) => tokens);
typed!(Request::RevokeToken { name: String } -> (), Answer::Done => ());

typed!(ProxyRequest::Append { appends: Vec<ConnectorAppend>, max_producers: usize } -> Vec<Result<(), Problem>>,
    Answer::Appended(results) => results);
typed!(ProxyRequest::Reject { batches: Vec<Items>, checkpoints: Vec<Checkpoint> } -> (), Answer::Done => ());
typed!(ProxyRequest::EndCircuit { circuit: String } -> (), Answer::Done => ());
typed!(ProxyRequest::Terms { name: Option<ServiceName> } -> Vec<(ServiceName, super::Terms)>,
    Answer::Terms(terms) => terms);
typed!(ProxyRequest::ChangeTerms { name: ServiceName, terms: super::Terms } -> (), Answer::Done => ());
typed!(ProxyRequest::Checkpoints { prefix: Vec<u8> } -> Vec<(Vec<u8>, Vec<u8>)>, Answer::Checkpoints(checkpoints) => checkpoints);
typed!(ProxyRequest::SaveCheckpoints { checkpoints: Vec<Checkpoint> } -> (), Answer::Done => ());
typed!(ProxyRequest::Warn { subject: String, message: Option<String> } -> (), Answer::Done => ());
typed!(ProxyRequest::Tags { max_producers: usize } -> TagsReport, Answer::Tags(report) => report);
typed!(ProxyRequest::Network -> PublicKey, Answer::Network(key) => key);

impl From<Discard> for Request {
    fn from(discard: Discard) -> Request {
        ProxyRequest::Discard(discard).into()
    }
}

impl TypedRequest for Discard {
    type Reply = ();

    fn reply(answer: Answer) {
        let Answer::Done = answer else { wrong_answer("Discard") };
    }
}
