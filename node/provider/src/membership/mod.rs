//! Who belongs to the network.
//!
//! A network is named by its founder's key. A member holds a chain of grants from that key down to its own, each signed
//! by a core, so any core can admit it without having heard of it. Cores trust each other, and gossip what they know.
//! A grant never expires; a later grant for the same name replaces it, and a revocation ends it.

mod directory;
mod grant;
mod identity;
mod invite;
mod revocations;

pub(crate) use directory::{Directory, Member, Stranger, Whereabouts};
pub use grant::public_key;
pub(crate) use grant::{Grant, Signer, verify};
pub(crate) use identity::Identity;
pub use invite::{Invite, InviteError};
pub(crate) use invite::{IssuedInvite, Secret};
pub(crate) use revocations::{Digests, Revocation, Revocations, Subject};
