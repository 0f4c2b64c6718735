//! A grant is a certificate, signed by a core, that binds a member's name and role to a key.

use bytes::Bytes;
use ed25519_dalek::{Signature, Signer as _, SigningKey, VerifyingKey};
use hourglass_model::ProviderName;
use serde::{Deserialize, Serialize};

use crate::driver::PublicKey;
use crate::settings::Role;

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Grant {
    pub(crate) name: ProviderName,
    pub(crate) role: Role,
    pub(crate) key: PublicKey,
    /// Of two grants for one name, the higher wins.
    pub(crate) version: u64,
    signature: Bytes,
}

impl Grant {
    pub(crate) fn issue(
        signer: &Signer,
        network: PublicKey,
        name: ProviderName,
        role: Role,
        key: PublicKey,
        version: u64,
    ) -> Grant {
        let unsigned = Grant { name, role, key, version, signature: Bytes::new() };
        Grant { signature: signer.sign(&unsigned.signed_bytes(network)), ..unsigned }
    }

    pub(crate) fn is_signed_by(&self, issuer: PublicKey, network: PublicKey) -> bool {
        verify(issuer, &self.signed_bytes(network), &self.signature)
    }

    /// Checks only the length of the signature, not who made it.
    pub(super) fn is_well_formed(&self) -> bool {
        self.signature.len() == Signature::BYTE_SIZE
    }

    pub(super) fn signed_bytes(&self, network: PublicKey) -> Vec<u8> {
        let role = [u8::from(self.role == Role::Core)];
        [
            b"hourglass grant\0",
            &network.0[..],
            &self.key.0,
            &self.version.to_le_bytes(),
            &role,
            self.name.as_str().as_bytes(),
        ]
        .concat()
    }
}

#[derive(Clone)]
pub(crate) struct Signer(SigningKey);

impl Signer {
    pub(crate) fn new(secret_key: &[u8; 32]) -> Signer {
        Signer(SigningKey::from_bytes(secret_key))
    }

    pub(crate) fn key(&self) -> PublicKey {
        PublicKey(self.0.verifying_key().to_bytes())
    }

    pub(crate) fn sign(&self, bytes: &[u8]) -> Bytes {
        Bytes::copy_from_slice(&self.0.sign(bytes).to_bytes())
    }
}

/// The public key that belongs to a secret key. Peers identify a provider by it.
pub fn public_key(secret_key: &[u8; 32]) -> PublicKey {
    Signer::new(secret_key).key()
}

pub(crate) fn verify(key: PublicKey, bytes: &[u8], signature: &[u8]) -> bool {
    let (Ok(key), Ok(signature)) = (VerifyingKey::from_bytes(&key.0), Signature::from_slice(signature)) else {
        return false;
    };
    key.verify_strict(bytes, &signature).is_ok()
}
