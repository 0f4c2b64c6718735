//! The origin of a web page.

use std::str::FromStr;

use hourglass_model::excerpt;
use hourglass_runtime::address::split_host;

/// The scheme, host and port of a web page. Two spellings of one origin are equal.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Origin {
    scheme: String,
    host: String,
    port: Option<u16>,
}

impl FromStr for Origin {
    type Err = String;

    fn from_str(text: &str) -> Result<Origin, String> {
        let read = || {
            let (scheme, rest) = text.split_once("://")?;
            let scheme = scheme.to_ascii_lowercase();
            let (host, port) = split_host(rest.strip_suffix('/').unwrap_or(rest))?;
            let port = port.filter(|port| !matches!((scheme.as_str(), port), ("http", 80) | ("https", 443)));
            scheme.starts_with(|first: char| first.is_ascii_alphabetic()).then_some(Origin { scheme, host, port })
        };
        read().ok_or_else(|| {
            let text = excerpt(text);
            format!("`{text}` is not an origin; name one, with no path or wildcard, such as `http://localhost:3000`")
        })
    }
}
