//! The console's files, which are part of the binary. They hold no data, so they need no token.

use axum::http::header::{CONTENT_SECURITY_POLICY, CONTENT_TYPE, REFERRER_POLICY};
use axum::response::{IntoResponse, Response};

use super::params::Named;
use super::{Kind, Refusal};

/// Nothing runs or loads but these files, whatever a reading may hold, and no other page can frame them.
const POLICY: &str =
    "default-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'; object-src 'none'";

macro_rules! embedded {
    ($($name:literal),*) => { &[$(($name, include_str!(concat!("../console/", $name)))),*] };
}

const FILES: &[(&str, &str)] = embedded!(
    "api.js",
    "axes.js",
    "circuits.js",
    "clock.js",
    "console.css",
    "csv.js",
    "dom.js",
    "drawing.js",
    "editor.js",
    "fields.js",
    "follow.js",
    "icon.svg",
    "losses.js",
    "main.js",
    "map.js",
    "network.js",
    "notices.js",
    "own-circuits.js",
    "plot.js",
    "providers.js",
    "result-view.js",
    "result.js",
    "search.js",
    "services.js",
    "session.js",
    "table.js",
    "tail.js",
    "timers.js",
    "traces.js",
    "values.js",
    "words.js"
);

pub(super) async fn page() -> Response {
    serve("text/html; charset=utf-8", include_str!("../console/index.html"))
}

pub(super) async fn file(Named(name): Named<String>) -> Result<Response, Refusal> {
    let found = FILES.iter().find(|(known, _)| *known == name);
    let (_, text) = found.ok_or_else(|| Kind::NotFound.because("the console has no such file; it begins at /"))?;
    let media_type = match name.rsplit('.').next() {
        Some("css") => "text/css; charset=utf-8",
        Some("svg") => "image/svg+xml",
        _ => "text/javascript; charset=utf-8",
    };
    Ok(serve(media_type, text))
}

fn serve(media_type: &'static str, text: &'static str) -> Response {
    ([(CONTENT_TYPE, media_type), (CONTENT_SECURITY_POLICY, POLICY), (REFERRER_POLICY, "same-origin")], text)
        .into_response()
}
