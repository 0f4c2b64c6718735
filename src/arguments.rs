//! Arguments that several commands share.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::{self, Read};
use std::os::fd::AsFd;
use std::path::{Path, PathBuf};

use clap::Args;
use hourglass_client::{Client, DEFAULT_API};
use hourglass_model::{decode_text, excerpt, format_size};

use crate::failure::Failure;

/// Which node a client command talks to.
///
/// These are not clap's global arguments, since `node` has an `--api` of its own that means where to listen.
#[derive(Args, Clone, Debug)]
#[command(next_help_heading = "Connection")]
pub(crate) struct Connection {
    /// The node's API [env: HOURGLASS_API] [default: 127.0.0.1:16801]
    #[arg(long, value_name = "HOST:PORT|URL")]
    api: Option<String>,
    /// A token from `hourglass token create`, if the node asks for one [env: HOURGLASS_TOKEN]
    #[arg(long, allow_hyphen_values = true)]
    token: Option<String>,
}

impl Connection {
    /// Fills in from what was given further to the left.
    pub(crate) fn or(self, outer: Self) -> Self {
        Self { api: self.api.or(outer.api), token: self.token.or(outer.token) }
    }

    pub(crate) fn is_given(&self) -> bool {
        self.api.is_some() || self.token.is_some()
    }

    pub(crate) fn client(self) -> Result<Client, Failure> {
        let variable = |name| std::env::var(name).ok().filter(|value| !value.trim().is_empty());
        let client = Client::new(self.api.or_else(|| variable("HOURGLASS_API")).as_deref().unwrap_or(DEFAULT_API))?;
        Ok(match self.token.or_else(|| variable("HOURGLASS_TOKEN")) {
            Some(token) => client.with_token(&token),
            None => client,
        })
    }
}

/// Reads one `-p KEY=VALUE`.
pub(crate) fn key_value(text: &str) -> Result<(String, String), String> {
    match text.split_once('=').map(|(key, value)| (key.trim(), value.trim())) {
        Some((key, _)) if key.ends_with(['<', '>', '!']) => Err("-p only says that a key equals a value".into()),
        Some((key, value)) if !key.is_empty() => Ok((key.into(), value.into())),
        _ => Err("write KEY=VALUE, such as company=HMSAmbulance".into()),
    }
}

/// Every `-p`, unless two of them disagree.
pub(crate) fn predicates(pairs: &[(String, String)]) -> Result<BTreeMap<&str, &str>, Failure> {
    let mut predicates = BTreeMap::new();
    for (key, value) in pairs {
        if predicates.insert(key.as_str(), value.as_str()).is_some_and(|earlier| earlier != value) {
            return Err(Failure::bad_input(format!("-p gives `{}` two values; a predicate has one", excerpt(key))));
        }
    }
    Ok(predicates)
}

/// Where a command keeps what it needs to carry on after a restart.
pub(crate) fn state_folder(purpose: &str) -> Option<PathBuf> {
    let variable = |name| std::env::var_os(name).map(PathBuf::from).filter(|path| path.is_absolute());
    let state = variable("XDG_STATE_HOME").or_else(|| Some(variable("HOME")?.join(".local/state")))?;
    Some(state.join("hourglass").join(purpose))
}

/// A file named on the command line, where `-` is stdin.
pub(crate) struct Input {
    /// What messages call it.
    pub name: String,
    pub file: File,
}

impl Input {
    pub(crate) fn open(path: &Path) -> Result<Self, Failure> {
        let (name, file) = match path.to_str() {
            Some("-") => ("stdin".into(), io::stdin().as_fd().try_clone_to_owned().map(File::from)),
            _ => (path.display().to_string(), File::open(path)),
        };
        match file {
            Ok(file) if file.metadata().is_ok_and(|metadata| metadata.is_dir()) => {
                Err(Failure::bad_input(format!("{name} is a directory; name a file")))
            }
            Ok(file) => Ok(Self { name, file }),
            Err(error) => Err(Failure::bad_input(format!("cannot open {name}: {error}"))),
        }
    }

    /// All of it, from UTF-8 or UTF-16.
    pub(crate) fn text(&self, max_bytes: usize) -> Result<String, Failure> {
        let mut bytes = Vec::new();
        (&self.file).take(max_bytes as u64 + 1).read_to_end(&mut bytes).map_err(|error| self.unreadable(error))?;
        if bytes.len() > max_bytes {
            return Err(self.refusal(format!("it is larger than the limit of {}", format_size(max_bytes as u64))));
        }
        Ok(decode_text(&bytes).map_err(|error| self.refusal(error))?.into_owned())
    }

    pub(crate) fn refusal(&self, cause: impl std::fmt::Display) -> Failure {
        Failure::bad_input(format!("{}: {cause}", self.name))
    }

    pub(crate) fn unreadable(&self, error: io::Error) -> Failure {
        Failure::other(format!("cannot read {}: {error}", self.name))
    }
}

/// Of a file over the limit, just enough for the reader to refuse it.
pub(crate) fn read_named(path: &Path, limit: usize) -> io::Result<Vec<u8>> {
    // Opening a pipe would wait for ever.
    if !fs::metadata(path)?.is_file() {
        return Err(io::Error::other("it is a folder, a pipe or a device; name a regular file"));
    }
    let mut bytes = Vec::new();
    File::open(path)?.take(limit as u64 + 1).read_to_end(&mut bytes)?;
    Ok(bytes)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_predicate_is_cut_at_its_first_equals_sign() {
        assert_eq!(key_value("query = a=b").unwrap(), ("query".into(), "a=b".into()));
    }

    #[test]
    fn a_comparison_or_a_contradiction_is_not_taken_for_a_predicate() {
        for text in ["crew", "=2", "crew>=2", "crew != 2"] {
            assert!(key_value(text).is_err(), "{text}");
        }
        assert!(predicates(&[key_value("a=1").unwrap(), key_value("a=2").unwrap()]).is_err());
    }
}
