//! What a request says in its path, its query and its headers.

use std::fmt::Display;
use std::str::FromStr;

use axum::extract::{FromRequestParts, Path, Query};
use axum::http::header::CONTENT_TYPE;
use axum::http::request::Parts;
use axum::http::{HeaderMap, HeaderName, Uri};
use hourglass_model::excerpt;

use super::Refusal;

pub(super) const LOG_HEADER: HeaderName = HeaderName::from_static("hourglass-log");
/// What curl sends when it is told no type.
pub(super) const FORM_TYPE: &str = "application/x-www-form-urlencoded";
pub(super) const NOT_UTF8: &str = "the name in the path is not UTF-8; percent-encode its UTF-8 bytes";

/// The name or id in a route's path.
pub(super) struct Named<T>(pub(super) T);

impl<S: Sync + Send, T: FromStr<Err: Display>> FromRequestParts<S> for Named<T> {
    type Rejection = Refusal;

    async fn from_request_parts(parts: &mut Parts, state: &S) -> Result<Named<T>, Refusal> {
        let Path(text) =
            Path::<String>::from_request_parts(parts, state).await.map_err(|_| Refusal::invalid(NOT_UTF8))?;
        text.parse().map(Named).map_err(Refusal::invalid)
    }
}

/// A query's parameters.
pub(super) struct Parameters(Vec<(String, String)>);

impl Parameters {
    /// Refuses an unknown parameter, since a misspelt one would otherwise change the answer silently.
    pub(super) fn of(uri: &Uri, known: &[&str]) -> Result<Parameters, Refusal> {
        let Parameters(pairs) = Parameters::any(uri)?;
        let Some((unknown, _)) = pairs.iter().find(|(key, _)| !known.contains(&key.as_str())) else {
            return Ok(Parameters(pairs));
        };
        let known = if known.is_empty() {
            "none".into()
        } else {
            format!("`{}`", known.join(if known.len() > 2 { "`, `" } else { "` and `" }))
        };
        Err(Refusal::invalid(format!("there is no parameter `{}`; this route takes {known}", excerpt(unknown))))
    }

    /// For a route that other programs call with parameters of their own.
    pub(super) fn any(uri: &Uri) -> Result<Parameters, Refusal> {
        Query::try_from_uri(uri).map(|Query(pairs)| Parameters(pairs)).map_err(Refusal::invalid)
    }

    /// An empty value counts as none, as a form sends it.
    pub(super) fn all(&self, key: &str) -> impl Iterator<Item = &str> {
        self.0.iter().filter(move |(name, value)| name == key && !value.is_empty()).map(|(_, value)| value.as_str())
    }

    pub(super) fn flag(&self, key: &str) -> Result<Option<bool>, Refusal> {
        let read = |text: &str| match text.trim().to_ascii_lowercase().as_str() {
            "true" | "1" => Ok(true),
            "false" | "0" => Ok(false),
            _ => Err(Refusal::invalid(format!("`{key}` is `{}`; write `true` or `false`", excerpt(text)))),
        };
        self.one(key)?.map(read).transpose()
    }

    pub(super) fn read<T, E: Display>(&self, key: &str, parse: fn(&str) -> Result<T, E>) -> Result<Option<T>, Refusal> {
        self.one(key)?.map(parse).transpose().map_err(|error| Refusal::invalid(format!("`{key}`: {error}")))
    }

    pub(super) fn parsed<T: FromStr<Err: Display>>(&self, key: &str) -> Result<Option<T>, Refusal> {
        self.read(key, str::parse)
    }

    pub(super) fn one(&self, key: &str) -> Result<Option<&str>, Refusal> {
        let mut values = self.all(key);
        match (values.next(), values.next()) {
            (value, None) => Ok(value),
            _ => Err(Refusal::invalid(format!("the parameter `{key}` is given twice; give it once"))),
        }
    }
}

pub(super) fn header(headers: &HeaderMap, name: HeaderName) -> Option<String> {
    let value = String::from_utf8_lossy(headers.get(name)?.as_bytes());
    Some(value.trim().to_owned()).filter(|value| !value.is_empty())
}

/// `Content-Type`, in lower case and without its parameters.
pub(super) fn media_type(headers: &HeaderMap) -> Option<String> {
    Some(header(headers, CONTENT_TYPE)?.split(';').next()?.trim().to_ascii_lowercase())
}

/// A parameter of `Content-Type`, such as its `charset`.
pub(super) fn media_parameter(headers: &HeaderMap, wanted: &str) -> Option<String> {
    let content_type = header(headers, CONTENT_TYPE)?;
    let mut parameters = content_type.split(';').filter_map(|part| part.split_once('='));
    Some(parameters.find(|(name, _)| name.trim().eq_ignore_ascii_case(wanted))?.1.trim().trim_matches('"').to_owned())
}
