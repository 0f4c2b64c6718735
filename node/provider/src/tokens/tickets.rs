//! Tickets, which stand for a token in a URL. A browser's `EventSource` can send no header, and URLs end up in logs.
//!
//! A ticket reads one circuit, until it expires or its token is revoked. It is signed with the token's hash, so nothing
//! is stored, and it gives the token itself away to nobody.

use std::collections::BTreeSet;

use base64::Engine;
use base64::engine::general_purpose::URL_SAFE_NO_PAD;
use hmac::{Hmac, KeyInit, Mac};
use hourglass_model::Timestamp;
use sha2::Sha256;

use super::{Scope, TokenTable};
use crate::random::digest;

/// So much of the token's hash is in the ticket, to find the token by.
const HINT_BYTES: usize = 4;

#[derive(Clone)]
pub struct Ticket {
    circuit: String,
    expires: Timestamp,
    hint: [u8; HINT_BYTES],
    signature: [u8; 32],
}

impl Ticket {
    pub fn issue(token: &str, circuit: &str, expires: Timestamp) -> Ticket {
        let key = digest(token.as_bytes());
        let signature = signer(&key, circuit, expires).finalize().into_bytes().into();
        Ticket { circuit: circuit.to_owned(), expires, hint: std::array::from_fn(|at| key[at]), signature }
    }

    /// Reads a ticket that is presented for `circuit`. Only [`TokenTable::holder_of`] checks it.
    pub fn parse(text: &str, circuit: &str) -> Option<Ticket> {
        let bytes = URL_SAFE_NO_PAD.decode(text).ok()?;
        let (hint, rest) = bytes.split_first_chunk()?;
        let (expires, signature) = rest.split_first_chunk()?;
        let expires = Timestamp::from_micros(i64::from_be_bytes(*expires));
        Some(Ticket { circuit: circuit.to_owned(), expires, hint: *hint, signature: signature.try_into().ok()? })
    }

    pub fn to_text(&self) -> String {
        URL_SAFE_NO_PAD.encode([&self.hint[..], &self.expires.as_micros().to_be_bytes(), &self.signature].concat())
    }

    pub fn expires(&self) -> Timestamp {
        self.expires
    }
}

impl TokenTable {
    /// The name and the scopes of the token that the ticket was issued for.
    pub fn holder_of(&self, ticket: &Ticket) -> Option<(&str, &BTreeSet<Scope>)> {
        let first: [u8; 32] = std::array::from_fn(|at| ticket.hint.get(at).copied().unwrap_or(0));
        let mut candidates = self.0.range(first..).take_while(|(key, _)| key.starts_with(&ticket.hint));
        let has_signed = |key| signer(key, &ticket.circuit, ticket.expires).verify_slice(&ticket.signature).is_ok();
        candidates.find(|(key, _)| has_signed(key)).map(|(_, token)| (token.name.as_str(), &token.scopes))
    }
}

fn signer(key: &[u8; 32], circuit: &str, expires: Timestamp) -> Hmac<Sha256> {
    let signer = Hmac::<Sha256>::new_from_slice(key).expect("HMAC takes a key of any length");
    signer.chain_update("hourglass ticket").chain_update(expires.as_micros().to_be_bytes()).chain_update(circuit)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::random::Random;
    use crate::testing::storage;

    #[test]
    fn a_ticket_holds_for_its_circuit_and_its_time_until_its_token_is_revoked() {
        let mut storage = storage();
        let mut tokens = TokenTable::default();
        let token =
            tokens.create("ward".into(), [Scope::Read].into(), &mut Random::new([1; 32]), &mut storage).unwrap();
        let text = Ticket::issue(&token, "one", Timestamp::from_micros(5)).to_text();
        let ticket = Ticket::parse(&text, "one").unwrap();
        assert_eq!(tokens.holder_of(&ticket).unwrap().0, "ward");
        assert!(tokens.holder_of(&Ticket::parse(&text, "two").unwrap()).is_none());
        assert!(tokens.holder_of(&Ticket { expires: Timestamp::MAX, ..ticket.clone() }).is_none());
        assert!(Ticket::parse(&text[..20], "one").is_none());

        tokens.revoke("ward", &mut storage).unwrap();
        assert!(tokens.holder_of(&ticket).is_none());
    }
}
