//! An invite, as the line that a user copies and as its issuer remembers it.
//!
//! ```text
//! "hg1", then in URL-safe base64: network key, issuer's key, secret, role, "name address address..", CRC-32
//! ```

use std::fmt;
use std::str::FromStr;

use base64::Engine;
use base64::engine::general_purpose::URL_SAFE_NO_PAD;
use hourglass_model::ProviderName;
use hourglass_storage::{Storage, Table};
use serde::{Deserialize, Serialize};

use crate::driver::PublicKey;
use crate::settings::Role;

const PREFIX: &str = "hg1";

pub(crate) type Secret = [u8; 16];

#[derive(Clone, PartialEq, Eq)]
pub struct Invite {
    pub(crate) network: PublicKey,
    pub(crate) issuer: PublicKey,
    pub(crate) secret: Secret,
    pub(crate) role: Role,
    pub(crate) name: ProviderName,
    pub(crate) addresses: Vec<String>,
}

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum InviteError {
    #[error(
        "this is not an invite; use the line that `hourglass invite NAME` prints on a core, which begins with `{PREFIX}`"
    )]
    NotOne,
    #[error("this invite is cut short or mistyped; copy all of the line that `hourglass invite` printed")]
    Damaged,
}

/// The latest invite for one name. Only the core that issued it can redeem it.
#[derive(Serialize, Deserialize)]
pub(super) struct IssuedInvite {
    pub(super) digest: [u8; 32],
    pub(super) role: Role,
    /// A revocation of the name that is later than this also cancels the invite.
    pub(super) revoked_through: u64,
    /// The key that redeemed the invite. That key may redeem it again, since its first welcome may have been lost.
    pub(super) used_by: Option<PublicKey>,
    /// The version of the name's grant when the invite was issued, and the instance of the issuing core. If another
    /// instance finds a later grant signed by this core, the invite was used or replaced before a restore.
    #[serde(default)]
    pub(super) issued_after: Option<(u64, u64)>,
}

impl IssuedInvite {
    pub(super) fn load(name: &ProviderName, storage: &Storage) -> Option<IssuedInvite> {
        Table::Invite.get(storage, name.as_str()).ok().flatten()
    }
}

impl fmt::Display for Invite {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let role = [u8::from(self.role == Role::Core)];
        let words = format!("{} {}", self.name, self.addresses.join(" "));
        let mut bytes = [&self.network.0[..], &self.issuer.0, &self.secret, &role, words.as_bytes()].concat();
        bytes.extend(crc32fast::hash(&bytes).to_le_bytes());
        write!(out, "{PREFIX}{}", URL_SAFE_NO_PAD.encode(bytes))
    }
}

/// Leaves the secret out, so that it cannot reach a log.
impl fmt::Debug for Invite {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.debug_struct("Invite").field("name", &self.name).field("role", &self.role).finish_non_exhaustive()
    }
}

impl FromStr for Invite {
    type Err = InviteError;

    /// A long line gets wrapped and quoted on its way through mail and chat, so white space and quotes are ignored.
    fn from_str(text: &str) -> Result<Invite, InviteError> {
        let text: String = text.chars().filter(|c| !c.is_whitespace() && !"\"'`\u{feff}".contains(*c)).collect();
        let encoded = text.strip_prefix(PREFIX).ok_or(InviteError::NotOne)?;
        URL_SAFE_NO_PAD.decode(encoded).ok().and_then(|bytes| unpack(&bytes)).ok_or(InviteError::Damaged)
    }
}

fn unpack(bytes: &[u8]) -> Option<Invite> {
    let (body, _) = bytes.split_last_chunk().filter(|(body, sum)| crc32fast::hash(body).to_le_bytes() == **sum)?;
    let (network, rest) = body.split_first_chunk()?;
    let (issuer, rest) = rest.split_first_chunk()?;
    let (secret, rest) = rest.split_first_chunk()?;
    let (role, words) = rest.split_first()?;
    let mut words = std::str::from_utf8(words).ok()?.split_whitespace();
    Some(Invite {
        network: PublicKey(*network),
        issuer: PublicKey(*issuer),
        secret: *secret,
        role: if *role == 1 { Role::Core } else { Role::Edge },
        name: words.next()?.parse().ok()?,
        addresses: words.map(str::to_owned).collect(),
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_invite_survives_wrapping_and_shows_when_it_is_cut_short() {
        let invite = Invite {
            network: PublicKey([1; 32]),
            issuer: PublicKey([2; 32]),
            secret: [3; 16],
            role: Role::Edge,
            name: "amb-7".parse().unwrap(),
            addresses: vec!["core.example:16800".to_owned()],
        };
        let line = invite.to_string();
        assert_eq!(format!("\"{}\r\n {}\"\n", &line[..70], &line[70..]).parse(), Ok(invite));
        for length in PREFIX.len()..line.len() {
            assert_eq!(line[..length].parse::<Invite>(), Err(InviteError::Damaged));
        }
    }
}
