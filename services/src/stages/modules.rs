//! The code of the Wasm modules that this provider has, by hash. It was uploaded here, or fetched from the manager of a
//! circuit that runs it here.

use std::collections::BTreeSet;
use std::time::Duration;

use bytes::Bytes;
use hourglass_model::backoff::Backoff;
use hourglass_model::time::Time;
use hourglass_model::{ProviderName, ServiceName, format_size};
use hourglass_storage::{Storage, Table};
use hourglass_wasm::{MAX_MODULE_BYTES, Module, binary_of, hash_of};
use serde::{Deserialize, Serialize};

use super::Stages;
use super::module_room::{STORE_BYTES, room_for};
use crate::context::{Context, Event};

const PIECE_BYTES: usize = 32 << 10;
const FIRST_WAIT: Duration = Duration::from_secs(1);
const LAST_WAIT: Duration = Duration::from_secs(30);

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct ModuleRecord {
    pub hash: String,
    pub bytes: u64,
    pub is_stateless: bool,
    pub least_memory: u64,
    #[serde(rename = "came")]
    pub(super) added_at: Time,
    /// The token that first uploaded it, unless that was an admin's.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(super) token: Option<String>,
}

impl ModuleRecord {
    pub fn find(storage: &Storage, hash: &str) -> Option<ModuleRecord> {
        Table::Module.get(storage, hash).ok()?
    }

    pub(crate) fn all(storage: &Storage) -> Vec<ModuleRecord> {
        Table::Module.all(storage).unwrap_or_default()
    }
}

#[derive(Debug, thiserror::Error)]
pub enum ModuleError {
    #[error("{0}")]
    Invalid(String),
    #[error(
        "modules that circuits use, or that other tokens uploaded in the last day, fill the {} that there is for them \
         here; delete some of those circuits, or upload with an admin token",
        format_size(STORE_BYTES)
    )]
    Full,
}

/// Part of a module's code, on its way from a manager to a host.
#[derive(Debug, Serialize, Deserialize)]
pub struct ModulePiece {
    hash: String,
    offset: u64,
    total: u64,
    bytes: Bytes,
}

impl ModulePiece {
    pub(crate) fn read(storage: &Storage, hash: String, offset: u64) -> Option<ModulePiece> {
        let binary = Table::ModuleBytes.get_bytes(storage, &hash)?;
        let bytes = Bytes::copy_from_slice(binary.get(usize::try_from(offset).ok()?..)?.chunks(PIECE_BYTES).next()?);
        Some(ModulePiece { hash, offset, total: binary.len() as u64, bytes })
    }
}

pub(super) struct Fetch {
    bytes: Vec<u8>,
    ask_at: Time,
    backoff: Backoff,
    /// How many requests have been sent for lack of an answer.
    tries: usize,
}

impl Stages {
    /// Stores an uploaded module, and returns its record and whether it is new. `managed` are the hashes that this
    /// provider's own circuits use, wherever those run. `token` names the uploader, unless that is an admin.
    pub(crate) fn add_module(
        &mut self,
        cx: &mut Context,
        file: &[u8],
        token: Option<&str>,
        managed: BTreeSet<String>,
    ) -> Result<(ModuleRecord, bool), ModuleError> {
        let binary = binary_of(file).map_err(ModuleError::Invalid)?;
        let known = ModuleRecord::find(&cx.storage, &hash_of(&binary));
        let module = Module::compile(&binary).map_err(ModuleError::Invalid)?;
        let is_new = known.is_none();
        if is_new {
            let records = ModuleRecord::all(&cx.storage);
            let room = room_for(binary.len() as u64, token, &records, &self.hashes_in_use(managed), cx.now.time);
            if !room.is_enough {
                return Err(ModuleError::Full);
            }
            delete_modules(&mut cx.storage, &room.dropped);
        }
        let token = known.map_or(token.map(str::to_owned), |known| known.token);
        Ok((self.store_module(cx, binary.into_owned(), Some(&module), token), is_new))
    }

    /// `module` is `None` for fetched code that does not compile. It is stored all the same, so that its stage fails.
    fn store_module(
        &mut self,
        cx: &mut Context,
        binary: Vec<u8>,
        module: Option<&Module>,
        token: Option<String>,
    ) -> ModuleRecord {
        let record = ModuleRecord {
            hash: hash_of(&binary),
            bytes: binary.len() as u64,
            is_stateless: module.is_some_and(Module::is_stateless),
            least_memory: module.map_or(0, Module::least_memory),
            added_at: cx.now.time,
            token,
        };
        Table::Module.put(&mut cx.storage, &record.hash, &record);
        Table::ModuleBytes.put_bytes(&mut cx.storage, &record.hash, binary);
        self.fetches.remove(&record.hash);
        for (name, _) in self.modules.iter().filter(|(_, stage)| stage.hash() == record.hash) {
            self.module_timers.schedule_by(name, cx.now.time);
        }
        record
    }

    fn hashes_in_use(&self, mut managed: BTreeSet<String>) -> BTreeSet<String> {
        managed.extend(self.modules.values().map(|stage| stage.hash().to_owned()));
        managed
    }

    /// The compiled code of this hash, from another stage or else from the storage. `None` if it must be fetched.
    pub(super) fn find_code(&self, storage: &Storage, hash: &str) -> Option<Result<Module, String>> {
        let compiled =
            self.modules.values().filter(|stage| stage.hash() == hash).find_map(|stage| stage.code().cloned());
        compiled.map(Ok).or_else(|| Table::ModuleBytes.get_bytes(storage, hash).map(Module::compile))
    }

    /// Asks for the rest of a module's code, if that is due. Returns when to ask again.
    pub(super) fn fetch_code(&mut self, cx: &mut Context, hash: &str) -> Time {
        let now = cx.now.time;
        let managers = self.managers_using(hash);
        let fetch = self.fetches.entry(hash.to_owned());
        let fetch = fetch.or_insert(Fetch {
            bytes: Vec::new(),
            ask_at: now,
            backoff: Backoff::new(FIRST_WAIT, LAST_WAIT),
            tries: 0,
        });
        if fetch.ask_at <= now {
            // The managers are asked in turn, since any of them may be away or dead.
            let from = managers[fetch.tries % managers.len()].clone();
            cx.emit(Event::Fetch { from, hash: hash.to_owned(), offset: fetch.bytes.len() as u64 });
            fetch.ask_at = fetch.backoff.schedule(now);
            fetch.tries += 1;
        }
        fetch.ask_at
    }

    fn managers_using(&self, hash: &str) -> Vec<ProviderName> {
        let stages = self.modules.iter().filter(|(_, stage)| stage.hash() == hash).map(|(name, _)| name);
        let tenants =
            stages.flat_map(|name| self.tenants.circuits_of(name).map(|circuit| self.tenants.existing(circuit, name)));
        Vec::from_iter(BTreeSet::from_iter(tenants.map(|tenant| tenant.owner().manager.clone())))
    }

    /// How much of a stage's code has been fetched so far.
    pub(super) fn fetched_bytes(&self, name: &ServiceName) -> u64 {
        let fetch = self.modules.get(name).and_then(|stage| self.fetches.get(stage.hash()));
        fetch.map_or(0, |fetch| fetch.bytes.len() as u64)
    }

    /// Returns the hash and the offset to ask for next, if there is more. A piece that was not asked for is ignored.
    pub(crate) fn take_module_piece(
        &mut self,
        cx: &mut Context,
        piece: ModulePiece,
        managed: impl FnOnce() -> BTreeSet<String>,
    ) -> Option<(String, u64)> {
        let ModulePiece { hash, offset, total, bytes } = piece;
        let fetch = self.fetches.get_mut(&hash)?;
        if fetch.bytes.len() as u64 != offset || total > MAX_MODULE_BYTES as u64 || bytes.is_empty() {
            return None;
        }
        fetch.bytes.extend(bytes);
        fetch.ask_at = cx.now.time + fetch.backoff.current();
        if (fetch.bytes.len() as u64) < total {
            return Some((hash, fetch.bytes.len() as u64));
        }
        let binary = std::mem::take(&mut fetch.bytes);
        if hash_of(&binary) == hash {
            // A module that is to run here is kept even if there is no room. --max-operators bounds those.
            let records = ModuleRecord::all(&cx.storage);
            let room = room_for(total, None, &records, &self.hashes_in_use(managed()), cx.now.time);
            delete_modules(&mut cx.storage, &room.dropped);
            let module = Module::compile(&binary).ok();
            self.store_module(cx, binary, module.as_ref(), None);
        }
        None
    }
}

fn delete_modules(storage: &mut Storage, hashes: &[&str]) {
    for hash in hashes {
        Table::Module.delete(storage, hash);
        Table::ModuleBytes.delete(storage, hash);
    }
}
