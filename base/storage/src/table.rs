//! Every kind of durable record in a provider's key-value map. A key is its table's byte followed by the record's name.
//! A value is MessagePack, except for a proxy's checkpoint and a module's bytes, which are stored as given.

use hourglass_model::codec;
use hourglass_model::codec::Corrupt;
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::Storage;

/// The bytes are part of the disk format.
#[derive(Clone, Copy, Debug)]
#[repr(u8)]
pub enum Table {
    Service = b's',
    ServiceProgress = b'S',
    OperatorState = b'o',
    SendCursor = b'f',
    SendProgress = b'F',
    Receiver = b'i',
    ReceiverProgress = b'I',
    Inbox = b'b',
    IdempotencyLog = b'k',
    Circuit = b'c',
    CircuitLease = b'C',
    CircuitBranch = b'r',
    Identity = b'd',
    Member = b'm',
    Invite = b'v',
    Token = b't',
    Clock = b'w',
    ConnectorCheckpoint = b'n',
    EngineState = b'e',
    EngineInput = b'E',
    EngineArchive = b'A',
    View = b'V',
    Stage = b'g',
    Module = b'u',
    ModuleBytes = b'U',
    Draining = b'D',
    GapCounts = b'l',
    Loss = b'L',
    LastHeard = b'h',
    Rollback = b'R',
    Discard = b'x',
    Revocation = b'X',
    Maker = b'M',
    Start = b'a',
}

impl Table {
    fn key(self, name: &[u8]) -> Vec<u8> {
        [&[self as u8], name].concat()
    }

    pub fn put<T: Serialize>(self, storage: &mut Storage, name: impl AsRef<[u8]>, record: &T) {
        storage.put(self.key(name.as_ref()), codec::encode(record));
    }

    pub fn put_bytes(self, storage: &mut Storage, name: impl AsRef<[u8]>, value: Vec<u8>) {
        storage.put(self.key(name.as_ref()), value);
    }

    pub fn get_bytes(self, storage: &Storage, name: impl AsRef<[u8]>) -> Option<&[u8]> {
        storage.get(&self.key(name.as_ref()))
    }

    /// The names that begin with `prefix`, each with its value.
    pub fn bytes_under(self, storage: &Storage, prefix: &[u8]) -> Vec<(Vec<u8>, Vec<u8>)> {
        storage.scan(&self.key(prefix)).map(|(key, value)| (key[1..].to_vec(), value.to_vec())).collect()
    }

    pub fn delete(self, storage: &mut Storage, name: impl AsRef<[u8]>) {
        storage.delete(&self.key(name.as_ref()));
    }

    pub fn get<T: DeserializeOwned>(self, storage: &Storage, name: impl AsRef<[u8]>) -> Result<Option<T>, Corrupt> {
        storage.get(&self.key(name.as_ref())).map(|value| self.decode(value)).transpose()
    }

    pub fn all<T: DeserializeOwned>(self, storage: &Storage) -> Result<Vec<T>, Corrupt> {
        storage.scan(&[self as u8]).map(|(_, value)| self.decode(value)).collect()
    }

    fn decode<T: DeserializeOwned>(self, value: &[u8]) -> Result<T, Corrupt> {
        codec::decode(value).map_err(|error| Corrupt(format!("a record of the kind {self:?} cannot be read: {error}")))
    }
}
