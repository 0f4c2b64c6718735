//! A running module, and the four functions that are all that it sees of its host.

use std::ops::Range;

use hourglass_model::{excerpt, format_size};
use wasmi::errors::{MemoryError, TableError};
use wasmi::{Caller, Error, Global, Linker, Memory, ResourceLimiter, Store, TrapCode, TypedFunc};
use wasmi_core::LimiterError;

use crate::Module;
use crate::module::HOST;
use crate::snapshot::Pages;

/// The most output for one input item, unless the item size limit is larger. Each output counts as at least
/// [`LEAST_OUTPUT_BYTES`].
const MAX_OUTPUT_BYTES: usize = 4 << 20;
const LEAST_OUTPUT_BYTES: usize = 64;
const MAX_TABLE_ELEMENTS: usize = 100_000;
/// The rate that wasmi charges for `memory.copy`.
const BYTES_PER_FUEL: usize = 64;
const HOST_CALL_FUEL: u64 = 50;

#[derive(Clone, Copy, Debug)]
pub struct Limits {
    pub memory_bytes: u64,
    /// The fuel for each item, and for starting. One unit is about one instruction.
    pub fuel: u64,
    pub item_bytes: usize,
}

#[derive(Clone, Copy)]
pub struct Item<'a> {
    pub input: u32,
    pub producer: &'a str,
    /// In microseconds since the Unix epoch.
    pub time: i64,
    pub payload: &'a [u8],
}

/// A running module. After an error its state is undefined, and it must be dropped.
pub struct Instance {
    pub(crate) store: Store<Host>,
    pub(crate) memory: Memory,
    pub(crate) globals: Vec<Global>,
    pub(crate) pages: Pages,
    on_item: TypedFunc<(i32, i32, i64), ()>,
}

pub(crate) struct Host {
    limits: Limits,
    memory: Option<Memory>,
    payload: Vec<u8>,
    producer: Vec<u8>,
    outputs: Vec<Vec<u8>>,
    /// How many more outputs and bytes the current call may emit.
    allowance: (usize, usize),
    most_outputs: usize,
    /// Why the host stopped the module.
    stop_reason: Option<String>,
}

impl Instance {
    pub fn start(module: &Module, config: &str, limits: Limits) -> Result<Instance, String> {
        let most_outputs = if module.is_stateless() { 1 } else { usize::MAX };
        let host = Host {
            limits,
            memory: None,
            payload: config.into(),
            producer: Vec::new(),
            outputs: Vec::new(),
            allowance: (0, 0),
            most_outputs,
            stop_reason: None,
        };
        let mut store = Store::new(&module.engine, host);
        store.limiter(|host| host);
        let mut link = || -> Result<_, Error> {
            store.set_fuel(limits.fuel)?;
            let instance = linker(module)?.instantiate_and_start(&mut store, &module.compiled)?;
            let memory = instance.get_memory(&store, "memory").ok_or_else(|| Error::new("it has no memory"))?;
            store.data_mut().memory = Some(memory);
            if let Ok(init) = instance.get_typed_func::<i32, ()>(&store, "init") {
                init.call(&mut store, config.len() as i32)?;
            }
            let globals = module.globals.iter().filter_map(|name| instance.get_global(&store, name)).collect();
            Ok((memory, globals, instance.get_typed_func(&store, "on_item")?))
        };
        let (memory, globals, on_item) = link().map_err(|error| store.data_mut().explain(&error))?;
        let pages = Pages::of(if module.is_stateless() { &[] } else { memory.data(&store) });
        Ok(Instance { store, memory, globals, pages, on_item })
    }

    /// Runs the module on one item. Returns what it emitted, and the fuel that it used.
    pub fn consume(&mut self, item: Item<'_>) -> Result<(Vec<Vec<u8>>, u64), String> {
        let host = self.store.data_mut();
        item.payload.clone_into(&mut host.payload);
        item.producer.as_bytes().clone_into(&mut host.producer);
        host.allowance = (host.most_outputs, MAX_OUTPUT_BYTES.max(host.limits.item_bytes));
        let fuel = host.limits.fuel;
        let arguments = (item.input as i32, item.payload.len() as i32, item.time);
        let outcome = self.store.set_fuel(fuel).and_then(|()| self.on_item.call(&mut self.store, arguments));
        let left =
            outcome.and_then(|()| self.store.get_fuel()).map_err(|error| self.store.data_mut().explain(&error))?;
        Ok((std::mem::take(&mut self.store.data_mut().outputs), fuel - left))
    }

    pub fn memory_bytes(&self) -> u64 {
        self.memory.data_size(&self.store) as u64
    }
}

fn linker(module: &Module) -> Result<Linker<Host>, Error> {
    let mut linker = Linker::new(&module.engine);
    linker.func_wrap(HOST, "read", |caller: Caller<'_, Host>, at, room| {
        copy_to_guest(caller, at, room, |host| &host.payload)
    })?;
    linker.func_wrap(HOST, "producer", |caller: Caller<'_, Host>, at, room| {
        copy_to_guest(caller, at, room, |host| &host.producer)
    })?;
    linker.func_wrap(HOST, "emit", |mut caller: Caller<'_, Host>, at: u32, length: u32| {
        let (bytes, host) = guest_memory(&mut caller, at as usize..at as usize + length as usize)?;
        host.take_output(bytes)
    })?;
    linker.func_wrap(HOST, "fail", |mut caller: Caller<'_, Host>, at: u32, length: u32| -> Result<(), Error> {
        let (bytes, host) = guest_memory(&mut caller, at as usize..at as usize + length.min(1000) as usize)?;
        Err(host.stop(format!("it gave up: {}", excerpt(&String::from_utf8_lossy(bytes)))))
    })?;
    Ok(linker)
}

/// Copies as much of the text as fits in `room`, and returns the text's whole length.
fn copy_to_guest(mut caller: Caller<'_, Host>, at: u32, room: u32, text: fn(&Host) -> &Vec<u8>) -> Result<u32, Error> {
    let length = text(caller.data()).len();
    let (place, host) = guest_memory(&mut caller, at as usize..at as usize + length.min(room as usize))?;
    place.copy_from_slice(&text(host)[..place.len()]);
    Ok(length as u32)
}

/// Borrows a range of the module's memory, and charges the fuel for copying it.
fn guest_memory<'a>(
    caller: &'a mut Caller<'_, Host>,
    range: Range<usize>,
) -> Result<(&'a mut [u8], &'a mut Host), Error> {
    let left = caller.get_fuel()?.checked_sub(HOST_CALL_FUEL + (range.len() / BYTES_PER_FUEL) as u64);
    caller.set_fuel(left.ok_or(TrapCode::OutOfFuel)?)?;
    let memory =
        caller.data().memory.ok_or_else(|| Error::new("its start function calls the host; do that in `init`"))?;
    let (bytes, host) = memory.data_and_store_mut(caller);
    Ok((bytes.get_mut(range).ok_or(TrapCode::MemoryOutOfBounds)?, host))
}

impl Host {
    fn take_output(&mut self, bytes: &[u8]) -> Result<(), Error> {
        let (outputs, room) = self.allowance;
        let why = match room.checked_sub(bytes.len().max(LEAST_OUTPUT_BYTES)) {
            _ if bytes.len() > self.limits.item_bytes => {
                format!("it emitted more than --max-item-size of {}", format_size(self.limits.item_bytes as u64))
            }
            _ if self.producer.is_empty() => "it emitted in `init`, but only `on_item` may emit".into(),
            _ if outputs == 0 => "it is `stateless`, and so may emit only once for an item".into(),
            None => format!("it emitted more than {} for one item", format_size(MAX_OUTPUT_BYTES as u64)),
            Some(room) => {
                self.allowance = (outputs - 1, room);
                self.outputs.push(bytes.to_vec());
                return Ok(());
            }
        };
        Err(self.stop(why))
    }

    fn stop(&mut self, why: String) -> Error {
        self.stop_reason = Some(why);
        Error::new("refused")
    }

    pub(crate) fn explain(&mut self, error: &Error) -> String {
        match (self.stop_reason.take(), error.as_trap_code()) {
            (Some(stop_reason), _) => stop_reason,
            (None, Some(TrapCode::OutOfFuel)) => {
                format!("it burnt all of its fuel, --wasm-fuel of {}; does it loop for ever?", self.limits.fuel)
            }
            (None, _) => format!("it trapped: {}", excerpt(&error.to_string())),
        }
    }
}

/// Growth past a limit is a trap, and not a failed `memory.grow`, so that a module's output does not depend on the
/// limits of the provider that runs it.
impl ResourceLimiter for Host {
    fn memory_growing(&mut self, _: usize, desired: usize, own_limit: Option<usize>) -> Result<bool, LimiterError> {
        if own_limit.is_some_and(|limit| desired > limit) {
            return Ok(false);
        }
        if desired as u64 > self.limits.memory_bytes {
            self.stop(format!(
                "it wants more memory than --max-wasm-memory of {}",
                format_size(self.limits.memory_bytes)
            ));
            return Err(LimiterError::ResourceLimiterDeniedAllocation);
        }
        Ok(true)
    }

    fn memory_grow_failed(&mut self, error: &MemoryError) -> Result<(), LimiterError> {
        if matches!(error, MemoryError::OutOfSystemMemory) {
            self.stop("its provider has no more memory".into());
            return Err(LimiterError::ResourceLimiterDeniedAllocation);
        }
        Ok(())
    }

    fn table_growing(&mut self, _: usize, desired: usize, _: Option<usize>) -> Result<bool, LimiterError> {
        if desired > MAX_TABLE_ELEMENTS {
            self.stop(format!("it has a table of more than {MAX_TABLE_ELEMENTS} elements"));
        }
        Ok(desired <= MAX_TABLE_ELEMENTS)
    }

    fn table_grow_failed(&mut self, _: &TableError) -> Result<(), LimiterError> {
        Ok(())
    }

    fn instances(&self) -> usize {
        1
    }

    fn tables(&self) -> usize {
        4
    }

    fn memories(&self) -> usize {
        1
    }
}
