//! Errors, as RFC 9457 problem documents.

use std::fmt::Display;

use axum::Json;
use axum::http::header::{CONTENT_TYPE, RETRY_AFTER, WWW_AUTHENTICATE};
use axum::http::{HeaderValue, StatusCode};
use axum::response::{IntoResponse, Response};
use hourglass_model::Diagnostics;
use hourglass_provider::api::{Problem, ProblemKind};
use serde::Serialize;
use utoipa::ToSchema;

/// Why a request was refused. `detail` names the cause and the fix.
#[derive(Debug)]
pub(super) struct Refusal {
    kind: Kind,
    detail: String,
    line: Option<u64>,
    faults: Vec<FaultView>,
}

/// A refusal's `detail`, which goes with its response so that it can be given in another form.
#[derive(Clone)]
pub(super) struct Detail(pub(super) String);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Kind {
    Invalid,
    Unauthorized,
    Forbidden,
    NotFound,
    MethodNotAllowed,
    Conflict,
    Gone,
    TooLarge,
    UnsupportedType,
    NoMatch,
    KeyReused,
    Internal,
    Unavailable,
    Full,
}

#[derive(Debug, Serialize, ToSchema)]
#[schema(as = Fault)]
struct FaultView {
    line: u32,
    column: u32,
    message: String,
}

#[derive(Serialize, ToSchema)]
#[schema(as = Problem)]
pub(super) struct Document {
    r#type: String,
    title: &'static str,
    status: u16,
    detail: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    line: Option<u64>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    faults: Vec<FaultView>,
}

impl Refusal {
    pub(super) fn invalid(cause: impl Display) -> Refusal {
        Kind::Invalid.because(cause.to_string())
    }

    /// For a failure that only a bug in the node can cause.
    pub(super) fn bug() -> Refusal {
        Kind::Internal.because("the request failed inside the node; please report this as a bug")
    }

    pub(super) fn detail(&self) -> &str {
        &self.detail
    }

    pub(super) fn kind(&self) -> Kind {
        self.kind
    }

    pub(super) fn at_line(self, line: u64) -> Refusal {
        Refusal { line: Some(line), ..self }
    }
}

impl Kind {
    pub(super) fn because(self, detail: impl Into<String>) -> Refusal {
        Refusal { kind: self, detail: detail.into(), line: None, faults: Vec::new() }
    }

    fn status_slug_and_title(self) -> (StatusCode, &'static str, &'static str) {
        match self {
            Kind::Invalid => (StatusCode::BAD_REQUEST, "invalid", "The request is not valid"),
            Kind::Unauthorized => (StatusCode::UNAUTHORIZED, "unauthorized", "A valid token is needed"),
            Kind::Forbidden => (StatusCode::FORBIDDEN, "forbidden", "Not allowed"),
            Kind::NotFound => (StatusCode::NOT_FOUND, "not-found", "Not found"),
            Kind::MethodNotAllowed => (StatusCode::METHOD_NOT_ALLOWED, "method-not-allowed", "Method not allowed"),
            Kind::Conflict => (StatusCode::CONFLICT, "conflict", "In conflict with what is there"),
            Kind::Gone => (StatusCode::GONE, "gone", "No longer there"),
            Kind::TooLarge => (StatusCode::PAYLOAD_TOO_LARGE, "too-large", "Over a limit"),
            Kind::UnsupportedType => (StatusCode::UNSUPPORTED_MEDIA_TYPE, "unsupported-type", "Unsupported body type"),
            Kind::NoMatch => (StatusCode::UNPROCESSABLE_ENTITY, "no-match", "No service matches"),
            Kind::KeyReused => (StatusCode::UNPROCESSABLE_ENTITY, "key-reused", "Idempotency key already used"),
            Kind::Internal => (StatusCode::INTERNAL_SERVER_ERROR, "internal", "A fault in the node"),
            Kind::Unavailable => (StatusCode::SERVICE_UNAVAILABLE, "unavailable", "Try again"),
            Kind::Full => (StatusCode::INSUFFICIENT_STORAGE, "full", "The buffer or the disk is full"),
        }
    }
}

impl From<Problem> for Refusal {
    fn from(problem: Problem) -> Refusal {
        let kind = match problem.kind {
            ProblemKind::Invalid => Kind::Invalid,
            ProblemKind::Forbidden => Kind::Forbidden,
            ProblemKind::NotFound => Kind::NotFound,
            ProblemKind::Conflict => Kind::Conflict,
            ProblemKind::Gone => Kind::Gone,
            ProblemKind::TooLarge => Kind::TooLarge,
            ProblemKind::NoMatch => Kind::NoMatch,
            ProblemKind::KeyReused => Kind::KeyReused,
            ProblemKind::Unavailable => Kind::Unavailable,
            ProblemKind::Full => Kind::Full,
        };
        problem.diagnostics.map_or_else(|| kind.because(problem.detail), Refusal::from)
    }
}

impl From<Diagnostics> for Refusal {
    fn from(faults: Diagnostics) -> Refusal {
        let refusal = Refusal::invalid(&faults);
        let faults = faults.0.into_iter().map(|fault| FaultView {
            line: fault.position.line,
            column: fault.position.column,
            message: fault.message,
        });
        Refusal { faults: faults.collect(), ..refusal }
    }
}

impl IntoResponse for Refusal {
    fn into_response(self) -> Response {
        let Refusal { kind, detail, line, faults } = self;
        let copy = Detail(detail.clone());
        let (status, slug, title) = kind.status_slug_and_title();
        let r#type = format!("urn:hourglass:problem:{slug}");
        let document = Json(Document { r#type, title, status: status.as_u16(), detail, line, faults });
        let mut response = (status, [(CONTENT_TYPE, "application/problem+json")], document).into_response();
        response.extensions_mut().insert(copy);
        match kind {
            Kind::Unauthorized => response.headers_mut().insert(WWW_AUTHENTICATE, HeaderValue::from_static("Bearer")),
            Kind::Unavailable => response.headers_mut().insert(RETRY_AFTER, HeaderValue::from_static("1")),
            _ => None,
        };
        response
    }
}
