//! The log lines that say who did, or tried to do, something administrative.
//!
//! Whatever a user chose is logged as a field, which the log quotes and escapes, and never as part of the message.

use hourglass_model::excerpt;

use crate::api::{Answer, Caller, Problem, ProblemKind, Request};
use crate::settings::Role;

/// Enough for the longest name, while a client cannot write much to the log with one request.
const MAX_NAME_BYTES: usize = 600;

pub(crate) struct Act {
    verb: &'static str,
    name: String,
    /// Routine acts are logged only when they are forbidden.
    is_routine: bool,
}

impl Act {
    pub(crate) fn new(verb: &'static str, name: &str) -> Act {
        let name = if name.len() > MAX_NAME_BYTES { excerpt(name).to_string() } else { name.to_owned() };
        Act { verb, name, is_routine: false }
    }

    fn routine(verb: &'static str, name: &str) -> Act {
        Act { is_routine: true, ..Act::new(verb, name) }
    }

    /// `None` for a request that is not administrative.
    pub(crate) fn of(request: &Request) -> Option<Act> {
        Some(match request {
            Request::Invite { name, role: Role::Core } => Act::new("invite a core", name.as_str()),
            Request::Invite { name, role: Role::Edge } => Act::new("invite an edge", name.as_str()),
            Request::Revoke { name } => Act::new("revoke a member", name.as_str()),
            Request::CreateToken { name, scopes } => Act::new("create a token", &format!("{name} {scopes:?}")),
            Request::RevokeToken { name } => Act::new("revoke a token", name),
            Request::Drain { provider, is_draining: true } => Act::new("drain a provider", provider.as_str()),
            Request::Drain { provider, is_draining: false } => Act::new("stop draining a provider", provider.as_str()),
            Request::Move { circuit, operator, to } => {
                Act::new("move an operator", &format!("{operator} of {circuit} to {to}"))
            }
            Request::DeleteCircuit { circuit } => Act::new("delete a circuit", circuit),
            Request::EndService { name } => Act::new("end a service", name.as_str()),
            Request::AddModule { file } => Act::new("add a module", &format!("{} bytes", file.len())),
            Request::Announce { name, .. } => Act::routine("announce a service", name.as_str()),
            Request::Ack { circuit, .. } => Act::routine("acknowledge a circuit", circuit),
            Request::Commit { name, .. } => Act::routine("commit for an operator", name.as_str()),
            _ => return None,
        })
    }

    /// A module has a name only once it is added.
    pub(crate) fn answered(self, answer: &Answer) -> Act {
        if let Answer::Module { module, .. } = answer { Act { name: module.hash.clone(), ..self } } else { self }
    }

    pub(crate) fn log(&self, caller: &Caller, refusal: Option<&Problem>) {
        let Act { verb, name, is_routine } = self;
        match refusal {
            _ if *caller == Caller::Node => {}
            Some(Problem { kind: ProblemKind::Forbidden, detail, .. }) => {
                tracing::warn!(name, by = caller.to_string(), reason = detail, "refused to {verb}");
            }
            _ if *is_routine => {}
            Some(Problem { detail, .. }) => {
                tracing::info!(name, by = caller.to_string(), reason = detail, "refused to {verb}");
            }
            None => tracing::info!(name, by = caller.to_string(), "accepted a request to {verb}"),
        }
    }
}
