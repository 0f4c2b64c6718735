//! Scopes. A route gets at the provider only by taking a [`Publisher`], a [`Reader`] or an [`Admin`].

use std::ops::Deref;
use std::sync::Arc;

use axum::extract::FromRequestParts;
use axum::http::request::Parts;
use axum::http::{Method, Uri};
use hourglass_provider::api::{self, Request, TypedRequest};
use hourglass_provider::{Scope, Ticket, TokenTable};

use super::body::Charge;
use super::{Api, Kind, Refusal};

const MAX_LOGGED_CHARS: usize = 300;
/// A request of up to this size is not worth a task of its own to hold its memory reservation.
const UNWATCHED_BYTES: usize = 16 << 10;

/// The client that the guard let in.
#[derive(Clone)]
pub(super) enum Caller {
    /// Needs no token for this request.
    Local,

    Bearer {
        secret: Arc<str>,
        name: Arc<str>,
    },
    /// Has a ticket of the token with this name. The guard takes one only for a read of the ticket's circuit.
    Ticket {
        ticket: Ticket,
        name: Arc<str>,
    },
}

impl Caller {
    pub(super) fn token_name(&self) -> Option<Arc<str>> {
        if let Caller::Bearer { name, .. } | Caller::Ticket { name, .. } = self { Some(name.clone()) } else { None }
    }
}

/// A caller's right to what one scope covers.
#[derive(Clone)]
pub(super) struct Access {
    pub(super) api: Arc<Api>,
    caller: Caller,
    scope: Scope,
}

impl Access {
    pub(super) async fn ask<R: TypedRequest>(&self, request: R) -> Result<R::Reply, Refusal> {
        let request = match request.into() {
            // Any publisher may post to any service, so the busiest requests need no caller.
            request @ (Request::Accept { .. } | Request::Service { .. }) => request,
            request => Request::By { caller: self.identity(), request: Box::new(request) },
        };
        Ok(R::reply(self.api.provider.ask(request).await?))
    }

    fn identity(&self) -> api::Caller {
        match &self.caller {
            Caller::Local => api::Caller::Local,

            Caller::Bearer { name, .. } | Caller::Ticket { name, .. } => {
                api::Caller::Token { name: name.clone(), is_admin: self.is_admin() }
            }
        }
    }

    /// Sends a request that holds a decoded body. The provider keeps the body until it is synced, even if the client
    /// has left, so its memory stays reserved until then.
    pub(super) async fn hand_over<R: TypedRequest>(&self, request: R, charge: Charge) -> Result<R::Reply, Refusal> {
        if charge.bytes() <= UNWATCHED_BYTES {
            return self.ask(request).await;
        }
        let access = self.clone();
        let asking = tokio::spawn(async move { (access.ask(request).await, charge).0 });
        asking.await.map_err(|_| Refusal::bug())?
    }

    /// Waits until the caller's token is revoked, which may be never.
    pub(super) async fn revoked(&self) {
        let _ = self.api.guard.tokens.clone().wait_for(|tokens| !self.holds(tokens)).await;
    }

    pub(super) fn is_admin(&self) -> bool {
        Access { api: self.api.clone(), caller: self.caller.clone(), scope: Scope::Admin }
            .holds(&self.api.guard.tokens.borrow())
    }

    fn holds(&self, tokens: &TokenTable) -> bool {
        let scopes = match &self.caller {
            Caller::Local => return true,
            Caller::Bearer { secret, .. } => tokens.scopes(secret),
            Caller::Ticket { ticket, .. } => tokens.holder_of(ticket).map(|(_, scopes)| scopes),
        };
        scopes.is_some_and(|scopes| scopes.contains(&self.scope) || scopes.contains(&Scope::Admin))
    }

    /// The token that the caller presented, if any.
    pub(super) fn token(&self) -> Option<&str> {
        if let Caller::Bearer { secret, .. } = &self.caller { Some(secret) } else { None }
    }

    fn grant(parts: &Parts, api: &Arc<Api>, scope: Scope, scope_name: &str) -> Result<Access, Refusal> {
        let caller = parts.extensions.get::<Caller>().ok_or_else(Refusal::bug)?.clone();
        let access = Access { api: api.clone(), caller, scope };
        if !access.holds(&api.guard.tokens.borrow()) {
            let fix = format!("make one that has it with `hourglass token create NAME --scope {scope_name}`");
            let refusal = Kind::Forbidden.because(format!("this token lacks the scope `{scope_name}`; {fix}"));
            log_refusal(&parts.method, &parts.uri, &access.identity().to_string(), &refusal);
            return Err(refusal);
        }
        Ok(access)
    }
}

/// Logs a request that never reached the provider, if it is administrative. The provider logs those that do.
pub(super) fn log_refusal(method: &Method, uri: &Uri, caller: &str, refusal: &Refusal) {
    let path = uri.path();
    let is_administrative = method == Method::DELETE
        || ["/v1/tokens", "/v1/invites", "/v1/members"].iter().any(|route| path.starts_with(route))
        || (method == Method::POST && (path == "/v1/modules" || path.ends_with("/move")));
    if is_administrative {
        let request: String = format!("{method} {path}").chars().take(MAX_LOGGED_CHARS).collect();
        tracing::warn!(request, by = caller, reason = refusal.detail(), "refused an administrative request");
    }
}

macro_rules! extractor {
    ($name:ident, $scope:ident, $scope_name:literal) => {
        pub(super) struct $name(pub(super) Access);

        impl FromRequestParts<Arc<Api>> for $name {
            type Rejection = Refusal;

            async fn from_request_parts(parts: &mut Parts, api: &Arc<Api>) -> Result<$name, Refusal> {
                Access::grant(parts, api, Scope::$scope, $scope_name).map($name)
            }
        }

        impl Deref for $name {
            type Target = Access;

            fn deref(&self) -> &Access {
                &self.0
            }
        }
    };
}

extractor!(Publisher, Publish, "publish");
extractor!(Reader, Read, "read");
extractor!(Admin, Admin, "admin");
