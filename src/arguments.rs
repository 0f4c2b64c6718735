//! Arguments that several commands share.

use std::collections::BTreeMap;
use std::path::PathBuf;

use clap::Args;
use hourglass_client::{Client, DEFAULT_API};
use hourglass_connector::Failure;
use hourglass_model::{Predicates, Value, excerpt};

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
    /// Takes whatever is not set here from the flags that came before the subcommand.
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

/// Collects every `-p`, and fails if two give one key different values.
pub(crate) fn predicates(pairs: &[(String, String)]) -> Result<BTreeMap<&str, &str>, Failure> {
    let mut predicates = BTreeMap::new();
    for (key, value) in pairs {
        if predicates.insert(key.as_str(), value.as_str()).is_some_and(|earlier| earlier != value) {
            return Err(Failure::bad_input(format!("-p gives `{}` two values; a predicate has one", excerpt(key))));
        }
    }
    Ok(predicates)
}

/// Every `-p` of a producer, each with the type that its text spells.
pub(crate) fn typed_predicates(pairs: &[(String, String)]) -> Result<Predicates, Failure> {
    Ok(predicates(pairs)?.into_iter().map(|(key, text)| (key.to_owned(), Value::from_text(text))).collect())
}

/// Where a command keeps what it needs to carry on after a restart.
pub(crate) fn state_folder(purpose: &str) -> Option<PathBuf> {
    let variable = |name| std::env::var_os(name).map(PathBuf::from).filter(|path| path.is_absolute());
    let state = variable("XDG_STATE_HOME").or_else(|| Some(variable("HOME")?.join(".local/state")))?;
    Some(state.join("hourglass").join(purpose))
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
