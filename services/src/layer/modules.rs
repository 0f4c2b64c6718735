//! The Wasm modules that this provider has, by hash: those that were uploaded here, and those that it fetched from the
//! managers of the circuits that it hosts.

use std::collections::BTreeSet;
use std::time::Duration;

use bytes::Bytes;
use hourglass_model::time::Time;
use hourglass_model::{ProviderName, ServiceName, format_size};
use hourglass_storage::{Storage, Table};
use hourglass_wasm::{MAX_MODULE_BYTES, Module, binary_of, hash_of};
use serde::{Deserialize, Serialize};

use super::module_room::{SHELF_BYTES, room_for};
use super::{Event, ServiceLayer};

const PIECE_BYTES: usize = 32 << 10;
const FIRST_WAIT: Duration = Duration::from_secs(1);
const LAST_WAIT: Duration = Duration::from_secs(30);

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct ModuleRecord {
    pub hash: String,
    pub bytes: u64,
    pub is_stateless: bool,
    pub least_memory: u64,
    pub(super) came: Time,
    /// The token that first uploaded it, unless that was an admin's.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(super) token: Option<String>,
}

#[derive(Debug, thiserror::Error)]
pub enum ModuleError {
    #[error("{0}")]
    Invalid(String),
    #[error(
        "modules that circuits use, or that other tokens uploaded in the last day, fill the {} that there is for them \
         here; delete some of those circuits, or upload with an admin token",
        format_size(SHELF_BYTES)
    )]
    Full,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct ModulePiece {
    hash: String,
    offset: u64,
    total: u64,
    bytes: Bytes,
}

pub(super) struct Fetch {
    bytes: Vec<u8>,
    ask_at: Time,
    wait: Duration,
    /// How often a manager has been asked.
    tries: usize,
}

impl ModuleRecord {
    pub fn find(storage: &Storage, hash: &str) -> Option<ModuleRecord> {
        Table::Module.get(storage, hash).ok()?
    }
}

impl ServiceLayer {
    pub fn modules(&self) -> Vec<ModuleRecord> {
        Table::Module.all(&self.storage).unwrap_or_default()
    }

    /// Also gives whether it is new. `managed` are the modules of this provider's own circuits, wherever those run.
    /// `token` names the uploader, unless that is an admin.
    pub fn add_module(
        &mut self,
        file: &[u8],
        token: Option<&str>,
        managed: BTreeSet<String>,
    ) -> Result<(ModuleRecord, bool), ModuleError> {
        let binary = binary_of(file).map_err(ModuleError::Invalid)?;
        let known = ModuleRecord::find(&self.storage, &hash_of(&binary));
        let module = Module::compile(&binary).map_err(ModuleError::Invalid)?;
        let is_new = known.is_none();
        if is_new {
            let modules = self.modules();
            let room = room_for(binary.len() as u64, token, &modules, &self.modules_in_use(managed), self.now.time);
            if !room.is_enough {
                return Err(ModuleError::Full);
            }
            self.drop_modules(&room.dropped);
        }
        let token = known.map_or(token.map(str::to_owned), |known| known.token);
        Ok((self.shelve(binary.into_owned(), Some(&module), token), is_new))
    }

    fn shelve(&mut self, binary: Vec<u8>, module: Option<&Module>, token: Option<String>) -> ModuleRecord {
        let (is_stateless, least_memory) = module.map(|it| (it.is_stateless(), it.least_memory())).unwrap_or_default();
        let record = ModuleRecord {
            hash: hash_of(&binary),
            bytes: binary.len() as u64,
            is_stateless,
            least_memory,
            came: self.now.time,
            token,
        };
        Table::Module.put(&mut self.storage, &record.hash, &record);
        Table::ModuleBytes.put_bytes(&mut self.storage, &record.hash, binary);
        self.fetches.remove(&record.hash);
        let users = Vec::from_iter(self.machines.keys().filter(|name| self.hash_at(name) == Some(&record.hash)));
        users.into_iter().for_each(|name| self.machine_timers.ring_by(name, self.now.time));
        record
    }

    fn modules_in_use(&self, mut managed: BTreeSet<String>) -> BTreeSet<String> {
        managed.extend(self.machines.keys().filter_map(|name| self.hash_at(name)).cloned());
        managed
    }

    fn drop_modules(&mut self, hashes: &[&str]) {
        for hash in hashes {
            Table::Module.delete(&mut self.storage, hash);
            Table::ModuleBytes.delete(&mut self.storage, hash);
        }
    }

    fn hash_at(&self, name: &ServiceName) -> Option<&String> {
        Some(&self.services.get(name)?.record.module.as_ref()?.hash)
    }

    /// Gets a stage its module, from the shelf or else from a manager that uses it. Gives when to look again.
    pub(super) fn find_module(&mut self, name: &ServiceName) -> Option<Time> {
        let (service, now) = (self.services.get(name)?, self.now.time);
        let (spec, tenants) = (service.record.module.clone()?, Vec::from_iter(service.tenants.iter().copied()));
        let alike = self.machines.iter().filter(|(other, _)| self.hash_at(other) == Some(&spec.hash));
        let compiled = alike.filter_map(|(_, machine)| machine.module.clone()).map(Ok).next();
        match compiled.or_else(|| Table::ModuleBytes.get_bytes(&self.storage, &spec.hash).map(Module::compile)) {
            Some(Ok(module)) if module.is_stateless() == spec.is_stateless => {
                self.machines.get_mut(name)?.module = Some(module);
                tenants
                    .iter()
                    .flat_map(|it| self.intakes_of(*it))
                    .collect::<Vec<_>>()
                    .into_iter()
                    .for_each(|flow| self.connect(flow));
            }
            Some(outcome) => self.fail_stage(
                name,
                &tenants,
                &outcome.err().unwrap_or("it is not the module that was asked for".into()),
            ),
            None => {
                let managers = self.managers_using(&spec.hash);
                let fresh = Fetch { bytes: Vec::new(), ask_at: now, wait: FIRST_WAIT, tries: 0 };
                let fetch = self.fetches.entry(spec.hash.clone()).or_insert(fresh);
                if fetch.ask_at <= now {
                    (fetch.ask_at, fetch.wait) = (now + fetch.wait, LAST_WAIT.min(fetch.wait * 2));
                    // Any of them may be away, or dead.
                    let (from, offset) = (managers[fetch.tries % managers.len()].clone(), fetch.bytes.len() as u64);
                    fetch.tries += 1;
                    self.events.push_back(Event::Fetch { from, hash: spec.hash, offset });
                }
                return Some(fetch.ask_at);
            }
        }
        Some(now)
    }

    fn managers_using(&self, hash: &String) -> Vec<ProviderName> {
        let stages = self.machines.keys().filter(|name| self.hash_at(name) == Some(hash));
        let circuits = stages.flat_map(|name| &self.services[name].tenants);
        Vec::from_iter(BTreeSet::from_iter(circuits.map(|circuit| self.parts[circuit].owner.manager.clone())))
    }

    pub(super) fn fetched_for(&self, name: &ServiceName) -> u64 {
        self.hash_at(name).and_then(|hash| self.fetches.get(hash)).map_or(0, |fetch| fetch.bytes.len() as u64)
    }

    pub(super) fn forget_unwanted_fetches(&mut self) {
        let mut fetches = std::mem::take(&mut self.fetches);
        fetches.retain(|hash, _| self.machines.keys().any(|name| self.hash_at(name) == Some(hash)));
        self.fetches = fetches;
    }

    pub fn module_piece(&self, hash: String, offset: u64) -> Option<ModulePiece> {
        let binary = Table::ModuleBytes.get_bytes(&self.storage, &hash)?;
        let bytes = Bytes::copy_from_slice(binary.get(usize::try_from(offset).ok()?..)?.chunks(PIECE_BYTES).next()?);
        Some(ModulePiece { hash, offset, total: binary.len() as u64, bytes })
    }

    /// Gives the hash and the offset to ask for next, if there is more.
    pub fn take_module_piece(
        &mut self,
        piece: ModulePiece,
        managed: impl FnOnce() -> BTreeSet<String>,
    ) -> Option<(String, u64)> {
        let ModulePiece { hash, offset, total, bytes } = piece;
        let is_next = |fetch: &&mut Fetch| {
            fetch.bytes.len() as u64 == offset && total <= MAX_MODULE_BYTES as u64 && !bytes.is_empty()
        };
        let fetch = self.fetches.get_mut(&hash).filter(is_next)?;
        fetch.bytes.extend(bytes);
        fetch.ask_at = self.now.time + fetch.wait;
        if (fetch.bytes.len() as u64) < total {
            return Some((hash, fetch.bytes.len() as u64));
        }
        let binary = std::mem::take(&mut fetch.bytes);
        if hash_of(&binary) == hash {
            // A module that is to run here is kept though the shelf be full. --max-operators bounds those.
            let modules = self.modules();
            self.drop_modules(&room_for(total, None, &modules, &self.modules_in_use(managed()), self.now.time).dropped);
            let module = Module::compile(&binary).ok();
            self.shelve(binary, module.as_ref(), None);
        }
        None
    }
}
