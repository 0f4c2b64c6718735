//! Reads a module, checks it against the ABI, and exports its mutable globals so that they can be saved.

use std::borrow::Cow;

use hourglass_model::{decode_text, excerpt, format_size};
use sha2::{Digest, Sha256};
use wasm_encoder::{Encode, ExportKind, RawSection, SectionId};
use wasmi::{CompilationMode, Config, Engine, ExternType, FuncType, ValType};
use wasmparser::{Operator, Parser, Payload};

pub const MAX_MODULE_BYTES: usize = 4 << 20;
pub(crate) const WASM_PAGE: u64 = 64 << 10;
const HASH_PREFIX: &str = "sha256:";
pub(crate) const HOST: &str = "hourglass";
/// The name and the number of results of each function that a module may import. Each takes an address and a length.
const IMPORTS: [(&str, usize); 4] = [("read", 1), ("producer", 1), ("emit", 0), ("fail", 0)];

/// A module that is compiled, and known to fit the ABI.
#[derive(Clone)]
pub struct Module {
    pub(crate) engine: Engine,
    pub(crate) compiled: wasmi::Module,
    /// The names under which its mutable globals have been exported.
    pub(crate) globals: Vec<String>,
}

/// Returns a module in the binary format, given a file in the binary or the text format.
pub fn binary_of(file: &[u8]) -> Result<Cow<'_, [u8]>, String> {
    if file.len() > MAX_MODULE_BYTES {
        return Err(format!("a module is at most {}; strip it", format_size(MAX_MODULE_BYTES as u64)));
    }
    if file.starts_with(b"\0asm") {
        return Ok(file.into());
    }
    let text = decode_text(file).unwrap_or_else(|_| String::from_utf8_lossy(file));
    if !text.trim_start().starts_with(['(', ';']) {
        return Err("this is no WebAssembly module; give a .wasm file, or .wat text".into());
    }
    wat::parse_str(text).map(Cow::Owned).map_err(|error| {
        // The first line has the cause, and the second the position. The rest quotes the source, which may be of any
        // length.
        let message = error.to_string();
        let mut lines = message.lines();
        let cause = excerpt(lines.next().unwrap_or_default());
        let place = lines.next().unwrap_or_default();
        match place.trim().strip_prefix("--> <anon>:").and_then(|place| place.split_once(':')) {
            Some((line, column)) => format!("line {line}, column {column}: {cause}"),
            None => cause,
        }
    })
}

pub fn hash_of(binary: &[u8]) -> String {
    Sha256::digest(binary).iter().fold(HASH_PREFIX.to_owned(), |hash, byte| hash + &format!("{byte:02x}"))
}

pub fn is_hash(text: &str) -> bool {
    let is_digit = |byte: u8| matches!(byte, b'0'..=b'9' | b'a'..=b'f');
    text.strip_prefix(HASH_PREFIX).is_some_and(|digits| digits.len() == 64 && digits.bytes().all(is_digit))
}

impl Module {
    pub fn compile(binary: &[u8]) -> Result<Module, String> {
        let mut config = Config::default();
        config.consume_fuel(true).wasm_multi_memory(false).ignore_custom_sections(true);
        // Translating lazily would burn fuel at moments that differ between a run and its replay.
        config.compilation_mode(CompilationMode::Eager);
        let engine = Engine::new(&config);
        let invalid = |error: wasmi::Error| format!("the module is not valid: {}", excerpt(&error.to_string()));
        check_counts(binary)?;
        wasmi::Module::validate(&engine, binary).map_err(invalid)?;
        let (opened, globals) = export_globals(binary)?;
        let module = Module { compiled: wasmi::Module::new(&engine, opened).map_err(invalid)?, engine, globals };
        module.check_abi().map(|()| module)
    }

    /// The bytes of memory that the module starts with.
    pub fn least_memory(&self) -> u64 {
        let pages = self.compiled.exports().filter_map(|export| Some(export.ty().memory()?.minimum())).max();
        pages.unwrap_or(0).saturating_mul(WASM_PAGE)
    }

    /// Whether the module declares that its output for an item depends only on that item and its `config`.
    pub fn is_stateless(&self) -> bool {
        self.compiled.get_export("stateless").is_some()
    }

    fn check_abi(&self) -> Result<(), String> {
        let is_function = |found: &ExternType, parameters: &[ValType], results: usize| {
            found.func() == Some(&FuncType::new(parameters.iter().copied(), vec![ValType::I32; results]))
        };
        for import in self.compiled.imports() {
            let name = excerpt(&format!("{}.{}", import.module(), import.name()));
            match IMPORTS.iter().find(|(own, _)| (HOST, *own) == (import.module(), import.name())) {
                Some((_, results)) if is_function(import.ty(), &[ValType::I32; 2], *results) => {}
                Some((_, results)) => {
                    let result = if *results == 0 { "" } else { " -> i32" };
                    return Err(format!("the module must import `{name}` as a function (i32, i32){result}"));
                }
                None => {
                    return Err(format!(
                        "the module imports `{name}`, but there are only read, producer, emit and fail in `{HOST}`; \
                         build it for wasm32-unknown-unknown, without WASI"
                    ));
                }
            }
        }
        let [memory, on_item, init] = ["memory", "on_item", "init"].map(|name| self.compiled.get_export(name));
        if memory.is_none_or(|it| it.memory().is_none()) {
            return Err("the module must export its memory as `memory`".into());
        }
        if on_item.is_none_or(|it| !is_function(&it, &[ValType::I32, ValType::I32, ValType::I64], 0)) {
            return Err("the module must export a function `on_item` (input: i32, length: i32, time: i64)".into());
        }
        if init.is_some_and(|it| !is_function(&it, &[ValType::I32], 0)) {
            return Err("the module's `init` must be a function (length: i32)".into());
        }
        Ok(())
    }
}

fn corrupt(error: wasmparser::BinaryReaderError) -> String {
    format!("the module is not valid: {}", error.message())
}

/// Bounds the time and memory that compiling takes. `wasmi` has such limits too, but only together with a least average
/// size for functions, which ordinary modules fall below.
fn check_counts(binary: &[u8]) -> Result<(), String> {
    for payload in Parser::new(0).parse_all(binary) {
        let (count, limit, what) = match payload.map_err(corrupt)? {
            Payload::FunctionSection(section) => (section.count(), 50_000, "functions"),
            Payload::GlobalSection(section) => (section.count(), 1000, "globals"),
            Payload::TableSection(section) => (section.count(), 100, "tables"),
            Payload::ElementSection(section) => (section.count(), 1000, "element segments"),
            Payload::DataSection(section) => (section.count(), 1000, "data segments"),
            Payload::TypeSection(section) => {
                let types = section.into_iter_err_on_gc_types().map_while(Result::ok);
                let longest = types.map(|it| it.params().len().max(it.results().len())).max();
                (longest.unwrap_or(0) as u32, 32, "parameters or results in a function")
            }
            _ => continue,
        };
        if count > limit {
            return Err(format!("the module has {count} {what}, and the limit is {limit}"));
        }
    }
    Ok(())
}

/// Rewrites the module to export every mutable global, and returns their names. A module that could keep state anywhere
/// but in memory and globals is refused.
fn export_globals(binary: &[u8]) -> Result<(Vec<u8>, Vec<String>), String> {
    let unsaved = |what: &str| format!("the module {what}, which could not be saved; keep all state in memory");
    let mut opened = wasm_encoder::Module::new();
    let mut globals = Vec::new();
    for payload in Parser::new(0).parse_all(binary) {
        let payload = payload.map_err(corrupt)?;
        match &payload {
            Payload::GlobalSection(section) => {
                // A module that imports a global is refused anyway, so this section lists all its globals.
                for (index, global) in (0u32..).zip(section.clone()) {
                    match global.map_err(corrupt)?.ty {
                        kind if kind.mutable && kind.content_type.is_reference_type() => {
                            return Err(unsaved("has a mutable reference"));
                        }
                        kind if kind.mutable => globals.push((format!("{HOST}:{index}"), index)),
                        _ => {}
                    }
                }
            }
            Payload::ExportSection(section) => {
                let mut data = Vec::new();
                (section.count() + globals.len() as u32).encode(&mut data);
                data.extend(&binary[section.original_position()..section.range().end]);
                for (name, index) in &globals {
                    name.as_str().encode(&mut data);
                    ExportKind::Global.encode(&mut data);
                    index.encode(&mut data);
                }
                opened.section(&RawSection { id: SectionId::Export.into(), data: &data });
                continue;
            }
            Payload::CodeSectionEntry(body) => {
                for operator in body.get_operators_reader().map_err(corrupt)? {
                    use Operator::*;
                    match operator.map_err(corrupt)? {
                        TableSet { .. } | TableGrow { .. } | TableFill { .. } | TableCopy { .. } | TableInit { .. } => {
                            return Err(unsaved("changes a table"));
                        }
                        DataDrop { .. } => return Err(unsaved("drops a data segment")),
                        _ => {}
                    }
                }
            }
            _ => {}
        }
        if let Some((id, range)) = payload.as_section() {
            opened.section(&RawSection { id, data: &binary[range] });
        }
    }
    Ok((opened.finish(), globals.into_iter().map(|(name, _)| name).collect()))
}
