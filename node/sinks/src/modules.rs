//! The module files that a circuit's `wasm` elements name.

use std::path::Path;

use hourglass_connector::input::read_named;
use hourglass_hcdl::Circuit;
use hourglass_model::{Diagnostic, Diagnostics, check_slashes, excerpt};
use hourglass_wasm::{MAX_MODULE_BYTES, Module, binary_of, hash_of, is_hash};

/// Replaces each module's file name with its hash, and returns the modules. Paths are relative to the folder of `hcdl`.
pub(crate) fn gather(circuit: &mut Circuit, hcdl: &Path) -> Result<Vec<Vec<u8>>, Diagnostics> {
    let mut binaries = Vec::new();
    let mut diagnostics = Vec::new();
    for (module, position) in circuit.modules_mut().into_iter().filter(|(module, _)| !is_hash(module)) {
        match read(module, hcdl.parent().unwrap_or(hcdl)) {
            Ok(binary) => {
                *module = hash_of(&binary);
                binaries.extend((!binaries.contains(&binary)).then_some(binary));
            }
            Err(cause) => diagnostics.push(Diagnostic { position, message: format!("`{}`: {cause}", excerpt(module)) }),
        }
    }
    diagnostics.reverse();
    if diagnostics.is_empty() { Ok(binaries) } else { Err(Diagnostics(diagnostics)) }
}

fn read(name: &str, folder: &Path) -> Result<Vec<u8>, String> {
    check_slashes(name).map_err(|error| error.to_string())?;
    let file = read_named(&folder.join(name), MAX_MODULE_BYTES).map_err(|error| format!("cannot read it: {error}"))?;
    let binary = binary_of(&file)?;
    Module::compile(&binary).map(|_| binary.into_owned())
}
