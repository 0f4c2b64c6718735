//! Reading a module, checking it against the ABI, and laying its globals open.

use std::borrow::Cow;

use hourglass_model::{decode_text, excerpt, format_size};
use sha2::{Digest, Sha256};
use wasm_encoder::{Encode, ExportKind, RawSection, SectionId};
use wasmi::{CompilationMode, Config, EnforcedLimits, Engine, ExternType, FuncType, ValType};
use wasmparser::{Operator, Parser, Payload};

pub const MAX_MODULE_BYTES: usize = 4 << 20;
pub(crate) const WASM_PAGE: u64 = 64 << 10;
const HASH_PREFIX: &str = "sha256:";
pub(crate) const HOST: &str = "hourglass";
/// The name and the number of results of each function that a module may import. Each takes an address and a length.
const IMPORTS: [(&str, usize); 4] = [("read", 1), ("producer", 1), ("emit", 0), ("fail", 0)];

/// Compiled, and known to fit the ABI.
#[derive(Clone)]
pub struct Module {
    pub(crate) engine: Engine,
    pub(crate) compiled: wasmi::Module,
    /// The names under which its mutable globals have been exported.
    pub(crate) globals: Vec<String>,
}

/// A module in the binary format, from that or from the text format.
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
        // The first line has the cause, and the second the place. The rest draws the source, at any length.
        let message = error.to_string();
        let mut lines = message.lines();
        let (cause, place) = (excerpt(lines.next().unwrap_or_default()), lines.next().unwrap_or_default());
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
        config.compilation_mode(CompilationMode::Eager).enforced_limits(EnforcedLimits::strict());
        let engine = Engine::new(&config);
        let invalid = |error: wasmi::Error| format!("the module is not valid: {}", excerpt(&error.to_string()));
        wasmi::Module::validate(&engine, binary).map_err(invalid)?;
        let (opened, globals) = lay_open(binary)?;
        let module = Module { compiled: wasmi::Module::new(&engine, opened).map_err(invalid)?, engine, globals };
        module.check_abi().map(|()| module)
    }

    /// The bytes of memory that it starts with.
    pub fn least_memory(&self) -> u64 {
        let pages = self.compiled.exports().filter_map(|export| Some(export.ty().memory()?.minimum())).max();
        pages.unwrap_or(0).saturating_mul(WASM_PAGE)
    }

    /// It has promised that what it gives for an item depends on nothing but that item and its `config`.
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
        Err(match () {
            () if memory.is_none_or(|it| it.memory().is_none()) => "the module must export its memory as `memory`",
            () if on_item.is_none_or(|it| !is_function(&it, &[ValType::I32, ValType::I32, ValType::I64], 0)) => {
                "the module must export a function `on_item` (input: i32, length: i32, time: i64)"
            }
            () if init.is_some_and(|it| !is_function(&it, &[ValType::I32], 0)) => {
                "the module's `init` must be a function (length: i32)"
            }
            () => return Ok(()),
        }
        .to_owned())
    }
}

/// The same module with every mutable global exported. One that could keep state anywhere else is refused.
fn lay_open(binary: &[u8]) -> Result<(Vec<u8>, Vec<String>), String> {
    let garbled = |error: wasmparser::BinaryReaderError| format!("the module is not valid: {}", error.message());
    let unsaved = |what: &str| format!("the module {what}, which could not be saved; keep all state in memory");
    let (mut opened, mut globals) = (wasm_encoder::Module::new(), Vec::new());
    for payload in Parser::new(0).parse_all(binary) {
        let payload = payload.map_err(garbled)?;
        match &payload {
            Payload::GlobalSection(section) => {
                // One that imports a global is refused anyway, so these are all.
                for (index, global) in (0u32..).zip(section.clone()) {
                    match global.map_err(garbled)?.ty {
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
                for operator in body.get_operators_reader().map_err(garbled)? {
                    use Operator::*;
                    match operator.map_err(garbled)? {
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
