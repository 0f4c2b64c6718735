//! This provider's name, role and grants, as derived from its data directory and its settings.

use hourglass_model::ProviderName;
use hourglass_storage::{Rollback, Storage, Table};
use serde::{Deserialize, Serialize};

use super::{Grant, Invite, Signer};
use crate::driver::PublicKey;
use crate::random::digest;
use crate::settings::{Role, Settings, StartError};

#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Identity {
    pub(super) name: ProviderName,
    pub(super) role: Role,
    pub(super) network: PublicKey,
    /// From the founder's grant to our own. Empty until we are first admitted.
    pub(super) chain: Vec<Grant>,
    /// An invite that no core has accepted yet.
    pending: Option<String>,
    used_invites: Vec<[u8; 32]>,
    /// The core that admitted us, with the addresses from our invite. They are kept because we may crash before that
    /// core has sent its current addresses.
    pub(super) issuer: Option<(PublicKey, Vec<String>)>,
    /// The core that an edge last used.
    pub(super) home: Option<ProviderName>,
    /// An earlier member had this name, and its circuits may still be running.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub(super) replaces_member: bool,
}

impl Identity {
    /// Works out the identity to run under, without changing anything on disk.
    pub(crate) fn establish(storage: &Storage, settings: &Settings, signer: &Signer) -> Result<Identity, StartError> {
        let stored: Option<Identity> =
            Table::Identity.get(storage, []).map_err(|error| StartError::Storage(error.to_string()))?;
        if stored.as_ref().and_then(|stored| stored.chain.last()).is_some_and(|own| own.key != signer.key()) {
            return Err(StartError::Storage(
                "the key in the data directory is not the one that its data belongs to; restore both from one backup"
                    .into(),
            ));
        }
        let is_unused = |invite: &&Invite| {
            stored.as_ref().is_none_or(|stored| !stored.used_invites.contains(&digest(&invite.secret)))
        };
        let identity = match (settings.join.as_ref().filter(is_unused), stored) {
            // Founding a new network would cut a former member off from its old network for good.
            (None, None) if storage.rollback() == Some(Rollback::Damaged) && settings.name.is_none() => {
                return Err(StartError::Storage(
                    "damage has destroyed this node's membership, and `hourglass salvage` cannot bring it back; \
                     start it with --join and a fresh invite for its name or, if it founded its network, with --name"
                        .into(),
                ));
            }
            (None, None) => Identity::founder(settings.name.as_ref().unwrap_or(&settings.default_name), signer),
            // A member that once got a fresh invite, and is started without it, keeps its old grant.
            (None, Some(stored)) => {
                Identity { pending: stored.pending.clone().filter(|_| stored.chain.is_empty()), ..stored }
            }
            (Some(invite), Some(stored)) if !stored.chain.is_empty() => stored.invited_again(invite)?,
            (Some(invite), _) => Identity::invited(invite),
        };
        if let Some(name) = settings.name.as_ref().filter(|name| **name != identity.name) {
            let source = if settings.join.is_some() && identity.pending.is_some() {
                "the invite is for"
            } else {
                "this data directory belongs to"
            };
            return Err(StartError::Settings(format!(
                "--name is `{name}`, but {source} `{}`; leave --name out",
                identity.name
            )));
        }
        if identity.role == Role::Edge && settings.max_disconnect.is_some_and(|interval| interval.is_zero()) {
            return Err(StartError::Settings(
                "--max-disconnect is 0, which only a core can promise; give a duration, or invite this provider with \
                 --core"
                    .into(),
            ));
        }
        Ok(identity)
    }

    fn founder(name: &ProviderName, signer: &Signer) -> Identity {
        let network = signer.key();
        let chain = vec![Grant::issue(signer, network, name.clone(), Role::Core, network, 1)];
        Identity {
            name: name.clone(),
            role: Role::Core,
            network,
            chain,
            pending: None,
            used_invites: Vec::new(),
            issuer: None,
            home: None,
            replaces_member: false,
        }
    }

    fn invited(invite: &Invite) -> Identity {
        let Invite { name, role, network, .. } = invite.clone();
        Identity {
            name,
            role,
            network,
            chain: Vec::new(),
            pending: Some(invite.to_string()),
            used_invites: Vec::new(),
            issuer: None,
            home: None,
            replaces_member: false,
        }
    }

    fn invited_again(self, invite: &Invite) -> Result<Identity, StartError> {
        let clash = if invite.network != self.network {
            "is for another network".to_owned()
        } else if invite.name != self.name {
            format!("is for `{}`", invite.name)
        } else if invite.role != self.role {
            "is for another role".to_owned()
        } else {
            return Ok(Identity { pending: Some(invite.to_string()), ..self });
        };
        Err(StartError::Settings(format!(
            "this data directory belongs to the member `{}`, and the invite {clash}; leave --join out, or give a new --data-dir",
            self.name
        )))
    }

    pub(crate) fn name(&self) -> &ProviderName {
        &self.name
    }

    pub(crate) fn role(&self) -> Role {
        self.role
    }

    pub(crate) fn chain(&self) -> &[Grant] {
        &self.chain
    }

    pub(crate) fn replaces_member(&self) -> bool {
        self.replaces_member
    }

    pub(crate) fn pending_invite(&self) -> Option<Invite> {
        self.pending.as_ref()?.parse().ok()
    }

    pub(super) fn admitted(&mut self, chain: Vec<Grant>) {
        self.used_invites.extend(self.pending_invite().map(|invite| digest(&invite.secret)));
        self.issuer = self.pending_invite().map(|invite| (invite.issuer, invite.addresses));
        self.chain = chain;
        self.pending = None;
    }

    /// Whether this provider was readmitted, while the storage still has its grant from before the revocation.
    pub(crate) fn is_readmission_unsaved(&self, storage: &Storage) -> bool {
        let stored: Option<Identity> = Table::Identity.get(storage, []).ok().flatten();
        stored.is_some_and(|stored| !stored.chain.is_empty() && stored.chain != self.chain)
    }

    /// A new grant is checkpointed at once, so that the membership survives the loss of the journal.
    pub(super) fn save(&self, storage: &mut Storage) {
        let stored: Option<Identity> = Table::Identity.get(storage, []).ok().flatten();
        Table::Identity.put(storage, [], self);
        if stored.is_none_or(|stored| stored.chain != self.chain) {
            storage.checkpoint();
        }
    }
}
