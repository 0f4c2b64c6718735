//! The bearer tokens for this provider's API. Only their hashes are stored.

mod audit;
mod makers;
mod tickets;

use std::collections::{BTreeMap, BTreeSet};

use base64::Engine;
use base64::engine::general_purpose::URL_SAFE_NO_PAD;
use hourglass_model::codec::Corrupt;
use hourglass_storage::{Storage, Table};
use serde::{Deserialize, Serialize};

pub(crate) use self::audit::AuditEvent;
pub(crate) use self::makers::{Action, Ownership, Resource};
pub use self::tickets::Ticket;
use crate::api::{Problem, ProblemKind, TokenView, check_chosen_name};
use crate::random::{Random, digest};

const MAX_NAME_BYTES: usize = 64;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, utoipa::ToSchema)]
#[serde(rename_all = "lowercase")]
pub enum Scope {
    Publish,
    Read,
    Admin,
}

#[derive(Clone, Debug, Default)]
pub struct TokenTable(BTreeMap<[u8; 32], Token>);

#[derive(Clone, Debug, Serialize, Deserialize)]
struct Token {
    name: String,
    scopes: BTreeSet<Scope>,
    digest: [u8; 32],
}

impl TokenTable {
    pub fn scopes(&self, token: &str) -> Option<&BTreeSet<Scope>> {
        self.0.get(&digest(token.as_bytes())).map(|token| &token.scopes)
    }

    pub fn name(&self, token: &str) -> Option<&str> {
        self.0.get(&digest(token.as_bytes())).map(|token| token.name.as_str())
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn has_admin(&self) -> bool {
        self.0.values().any(|token| token.scopes.contains(&Scope::Admin))
    }

    pub(crate) fn load(storage: &Storage) -> Result<TokenTable, Corrupt> {
        Ok(TokenTable(Table::Token.all::<Token>(storage)?.into_iter().map(|token| (token.digest, token)).collect()))
    }

    pub(crate) fn views(&self) -> Vec<TokenView> {
        let mut views: Vec<_> =
            self.0.values().map(|token| TokenView { name: token.name.clone(), scopes: token.scopes.clone() }).collect();
        views.sort_by(|one, other| one.name.cmp(&other.name));
        views
    }

    pub(crate) fn create(
        &mut self,
        name: String,
        scopes: BTreeSet<Scope>,
        random: &mut Random,
        storage: &mut Storage,
    ) -> Result<String, Problem> {
        check_chosen_name("token", &name, MAX_NAME_BYTES)?;
        if scopes.is_empty() {
            return Err(ProblemKind::Invalid.because("a token needs a scope: publish, read or admin"));
        }
        if self.0.values().any(|token| token.name == name) {
            return Err(ProblemKind::Conflict
                .because(format!("there is already a token named `{name}`; revoke it first, or pick another name")));
        }
        let secret = format!("hgt_{}", URL_SAFE_NO_PAD.encode(random.bytes::<24>()));
        let token = Token { name, scopes, digest: digest(secret.as_bytes()) };
        Table::Token.put(storage, &token.name, &token);
        self.0.insert(token.digest, token);
        Ok(secret)
    }

    /// Returns the digest of the token.
    pub(crate) fn revoke(&mut self, name: &str, storage: &mut Storage) -> Result<[u8; 32], Problem> {
        let revoked = self.0.extract_if(.., |_, token| token.name == name).last().ok_or_else(|| {
            ProblemKind::NotFound
                .because(format!("there is no token named `{name}`; `hourglass token list` shows them"))
        })?;
        Table::Token.delete(storage, name);
        Ok(revoked.0)
    }

    /// Revokes each token whose digest `fits`, and returns their names.
    pub(crate) fn revoke_matching(&mut self, fits: impl Fn(&[u8; 32]) -> bool, storage: &mut Storage) -> Vec<String> {
        let names = Vec::from_iter(self.0.extract_if(.., |digest, _| fits(digest)).map(|(_, token)| token.name));
        for name in &names {
            Table::Token.delete(storage, name);
        }
        names
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::storage;

    #[test]
    fn a_token_works_across_restarts_until_it_is_revoked() {
        let mut storage = storage();
        let mut random = Random::new([1; 32]);
        let mut tokens = TokenTable::default();
        let mut create = || tokens.create("ci".into(), [Scope::Read].into(), &mut random, &mut storage);
        let secret = create().unwrap();
        assert_eq!(create().unwrap_err().kind, ProblemKind::Conflict);
        assert_eq!(TokenTable::load(&storage).unwrap().scopes(&secret), Some(&[Scope::Read].into()));

        tokens.revoke("ci", &mut storage).unwrap();
        assert_eq!(tokens.name(&secret), None);
        assert_eq!(TokenTable::load(&storage).unwrap().name(&secret), None);
    }
}
