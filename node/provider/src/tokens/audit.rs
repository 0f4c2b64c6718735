//! The log lines that say who did, or tried to do, something administrative.
//!
//! Whatever a user chose is logged as a field, which the log quotes and escapes, and never as part of the message.

use hourglass_model::excerpt;
use hourglass_sql::Change;

use crate::api::{Answer, Caller, Problem, ProblemKind, Request};
use crate::settings::Role;

/// Enough for the longest name, while a client cannot write much to the log with one request.
const MAX_NAME_BYTES: usize = 600;

pub(crate) struct AuditEvent {
    verb: &'static str,
    name: String,
    /// Routine requests are logged only when they are forbidden.
    is_routine: bool,
}

impl AuditEvent {
    fn new(verb: &'static str, name: &str) -> AuditEvent {
        let name = if name.len() > MAX_NAME_BYTES { excerpt(name).to_string() } else { name.to_owned() };
        AuditEvent { verb, name, is_routine: false }
    }

    fn routine(verb: &'static str, name: &str) -> AuditEvent {
        AuditEvent { is_routine: true, ..AuditEvent::new(verb, name) }
    }

    /// `None` for a request that is not administrative.
    pub(crate) fn of(request: &Request) -> Option<AuditEvent> {
        Some(match request {
            Request::Invite { name, role: Role::Core } => AuditEvent::new("invite a core", name.as_str()),
            Request::Invite { name, role: Role::Edge } => AuditEvent::new("invite an edge", name.as_str()),
            Request::Revoke { name } => AuditEvent::new("revoke a member", name.as_str()),
            Request::CreateToken { name, scopes } => AuditEvent::new("create a token", &format!("{name} {scopes:?}")),
            Request::RevokeToken { name } => AuditEvent::new("revoke a token", name),
            Request::Drain { provider, is_draining: true } => AuditEvent::new("drain a provider", provider.as_str()),
            Request::Drain { provider, is_draining: false } => {
                AuditEvent::new("stop draining a provider", provider.as_str())
            }
            Request::Move { circuit, operator, to } => {
                AuditEvent::new("move an operator", &format!("{operator} of {circuit} to {to}"))
            }
            Request::MarkLossesSeen { provider, .. } => {
                AuditEvent::new("mark losses as seen", provider.as_ref().map_or("this provider", |name| name.as_str()))
            }
            Request::DeleteCircuit { circuit } => AuditEvent::new("delete a circuit", circuit),
            Request::EndService { name } => AuditEvent::new("end a service", name.as_str()),
            Request::AddModule { file } => AuditEvent::new("add a module", &format!("{} bytes", file.len())),
            Request::Announce { name, .. } => AuditEvent::routine("announce a service", name.as_str()),
            Request::Ack { circuit, .. } => AuditEvent::routine("acknowledge a circuit", circuit),
            Request::Commit { name, .. } => AuditEvent::routine("commit for an operator", name.as_str()),
            _ => return None,
        })
    }

    pub(crate) fn of_view(change: &Change) -> AuditEvent {
        match change {
            Change::Define { name, .. } => AuditEvent::new("define a view", name),
            Change::Drop { name } => AuditEvent::new("drop a view", name),
        }
    }

    /// Fills in a module's hash, which is known only once the module is added.
    pub(crate) fn answered(self, answer: &Answer) -> AuditEvent {
        if let Answer::Module { module, .. } = answer { AuditEvent { name: module.hash.clone(), ..self } } else { self }
    }

    pub(crate) fn log(&self, caller: &Caller, refusal: Option<&Problem>) {
        let AuditEvent { verb, name, is_routine } = self;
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
