//! The traces, recordings, circuits and modules that a scenario names. Each is loaded and decoded once.

use std::collections::BTreeMap;
use std::io;
use std::path::{Component, Path, PathBuf};
use std::rc::Rc;
use std::sync::Arc;

use hourglass_formats::{DecodeError, DecodeOptions, Decoder, Format, Reading};
use hourglass_model::{PayloadKind, decode_text, excerpt, format_size, json_field};

use super::limits::{MAX_FILE_BYTES, Total};
use super::table::Table;
use super::value::{Read, Value};
use crate::network::Trace;
use crate::scenario::{Program, Recording};

pub(super) type Load<'a> = &'a dyn Fn(&str) -> io::Result<Vec<u8>>;

pub(super) struct Files<'a, T> {
    load: Load<'a>,
    decode: fn(&str, &[u8]) -> Read<T>,
    known: BTreeMap<PathBuf, Read<T>>,
}

#[derive(Clone)]
pub(super) struct Recorded {
    pub(super) readings: Recording,
    /// The bytes of the longest.
    pub(super) longest: usize,
}

impl<'a, T: Clone> Files<'a, T> {
    pub(super) fn new(load: Load<'a>, decode: fn(&str, &[u8]) -> Read<T>) -> Self {
        Self { load, decode, known: BTreeMap::new() }
    }

    pub(super) fn get(&mut self, table: &Table<'_>, path: &Value) -> Read<T> {
        let path = path.as_str()?;
        let read = || {
            let bytes = (self.load)(path).map_err(|error| match error.kind() {
                io::ErrorKind::NotFound => "there is no such file; a path starts at the scenario's folder".into(),
                _ => format!("it cannot be read: {error}"),
            })?;
            if bytes.len() > MAX_FILE_BYTES {
                return Err(format!("it is larger than the limit of {}", format_size(MAX_FILE_BYTES as u64)));
            }
            table.spend(Total::FileBytes, bytes.len() as u64).ok_or("")?;
            (self.decode)(path, &bytes)
        };
        let key = Path::new(path).components().filter(|part| *part != Component::CurDir).collect();
        self.known.entry(key).or_insert_with(read).clone().map_err(|cause| format!("{}: {cause}", excerpt(path)))
    }
}

pub(super) fn text(_: &str, bytes: &[u8]) -> Read<Rc<str>> {
    decode_text(bytes).map(Into::into).map_err(|error| error.to_string())
}

pub(super) fn module(_: &str, bytes: &[u8]) -> Read<(String, Arc<Program>)> {
    let binary = hourglass_wasm::binary_of(bytes)?.into_owned();
    let compiled = hourglass_wasm::Module::compile(&binary)?;
    Ok((hourglass_wasm::hash_of(&binary), Arc::new(Program { binary, compiled })))
}

pub(super) fn trace(path: &str, bytes: &[u8]) -> Read<Trace> {
    let text = text(path, bytes)?.replace("\r\n", "\n");
    let mut times: Vec<u32> = Vec::new();
    for (line, number) in text.split(['\n', '\r']).map(str::trim).zip(1..) {
        match (line.parse(), times.last()) {
            _ if line.is_empty() || line.starts_with('#') => {}
            (Ok(time), Some(&last)) if time < last => {
                return Err(format!("line {number}: {time} is less than the {last} before it; sort the times"));
            }
            (Ok(time), _) => times.push(time),
            (Err(_), _) => {
                let fix = "a Mahimahi trace has one whole number of milliseconds a line, below 2^32";
                return Err(format!("line {number}: `{}` is not a time; {fix}", excerpt(line)));
            }
        }
    }
    match times.last() {
        Some(1..) => Ok(times.into()),
        _ => Err("it has no time above 0; list the milliseconds at which the link can carry a packet".into()),
    }
}

pub(super) fn recording(path: &str, bytes: &[u8]) -> Read<Recorded> {
    let format = Format::guess(Some(path), bytes);
    // Lines of text cannot be replayed, so such a file is tried as a table.
    let format = if format == Format::Lines { Format::Csv } else { format };
    let mut readings = Vec::new();
    let mut unfit = None;
    let mut keep = |reading: Reading<'_>| {
        let text = String::from_utf8_lossy(reading.payload);
        let cause = match reading.kind {
            PayloadKind::Json if text.starts_with('{') => match json_field(&text, "_id").or(json_field(&text, "_at")) {
                Some(_) => "the reading has a key `_id` or `_at`, which the ledger adds to follow it; rename that key",
                None => return readings.push(text.into_owned()),
            },
            _ => "the reading is no JSON object, so the ledger cannot mark it; use objects, or a table with a header",
        };
        unfit.get_or_insert_with(|| format!("line {}: {cause}", reading.line));
    };
    let mut decoder = Decoder::new(format, DecodeOptions::default());
    let decoded = decoder.feed(bytes, &mut keep).and_then(|()| decoder.finish(&mut keep));
    let explain = |error: DecodeError| match error.suggested_flag() {
        Some("columns") => format!("{error}. A scenario has no such flag, so give the file a header line"),
        _ => error.to_string(),
    };
    unfit.map_or(decoded.map_err(explain), Err)?;
    let longest = readings.iter().map(String::len).max().ok_or("it holds no readings; add at least one")?;
    Ok(Recorded { readings: readings.into(), longest })
}
