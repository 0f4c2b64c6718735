//! Reads a small file of settings, such as a config or a certificate.

use std::fs::File;
use std::io::Read;
use std::path::Path;

use hourglass_model::decode_text;

/// This is a thousand times a usual config. A larger file was named by mistake.
const MAX_FILE_BYTES: u64 = 1 << 20;

pub fn read(path: &Path) -> Result<String, String> {
    let mut bytes = Vec::new();
    let read = File::open(path).and_then(|file| file.take(MAX_FILE_BYTES + 1).read_to_end(&mut bytes));
    if read.map_err(|error| format!("cannot read it: {error}"))? as u64 > MAX_FILE_BYTES {
        return Err("it is over 1 MiB, which is too large for a config file".into());
    }
    Ok(decode_text(&bytes).map_err(|error| error.to_string())?.into_owned())
}
