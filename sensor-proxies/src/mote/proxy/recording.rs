//! A saved log or capture, or a pipe, in the place of a device. It is read once, and never written to.

use std::fs::File;
use std::io::{ErrorKind, Read};
use std::os::unix::fs::FileTypeExt;
use std::path::PathBuf;

use hourglass_runtime::error::NodeError;
use tokio::task::spawn_blocking;

use super::Shared;
use crate::mote::{MoteSession, Protocol, Source};

const CHUNK_BYTES: usize = 16 << 10;
/// No device has these extensions, so a missing file with one is a mistake and is not waited for.
const EXTENSIONS: [&str; 5] = ["bin", "cap", "dat", "log", "txt"];

/// `None` if it is a device, or may turn out to be one.
pub(super) fn path_of(source: &Source) -> Result<Option<PathBuf>, String> {
    let Source::Path { path, .. } = source else { return Ok(None) };
    let is_named_as_one = path.extension().is_some_and(|it| EXTENSIONS.iter().any(|one| it.eq_ignore_ascii_case(one)));
    match path.metadata().map(|metadata| metadata.file_type()) {
        Ok(kind) if kind.is_dir() => Err(format!("{source} is a directory; name a device or a file")),
        Ok(kind) => Ok((kind.is_file() || kind.is_fifo()).then(|| path.clone())),
        Err(error) if is_named_as_one => Err(format!("cannot open {source}: {error}")),
        Err(_) => Ok(None),
    }
}

pub(super) async fn read(
    path: PathBuf,
    source: &Source,
    dialogue: &mut MoteSession,
    shared: &Shared,
) -> Result<(), NodeError> {
    // Opening a pipe waits for its writer.
    let opened = spawn_blocking(|| File::open(path)).await.unwrap_or_else(|error| Err(error.into()));
    let mut file = opened.map_err(|error| NodeError::Settings(format!("cannot open {source}: {error}")))?;
    let unreadable = |cause: String| NodeError::Failed(format!("cannot read {source}: {cause}"));
    loop {
        shared.backlog.wait_until_short().await;
        let mut chunk = vec![0; CHUNK_BYTES];
        let read = spawn_blocking(move || (file.read(&mut chunk), chunk, file));
        let (length, chunk, returned_file) = read.await.map_err(|error| unreadable(error.to_string()))?;
        file = returned_file;
        match length {
            Ok(0) => break,
            Ok(length) => {
                let now = shared.started.elapsed();
                dialogue.feed(now, &chunk[..length]).map_err(|error| unreadable(error.to_string()))?;
                shared.take_from(dialogue, true, |_| {});
            }
            Err(error) if error.kind() == ErrorKind::Interrupted => {}
            Err(error) => return Err(unreadable(error.to_string())),
        }
    }
    dialogue.closed(shared.started.elapsed());
    match source.protocol() {
        _ if dialogue.counts().good > 0 => Ok(()),
        Protocol::CollectView => Err(NodeError::Settings(format!(
            "{source} holds no collect-view report, which is a line of 30 numbers that starts with 30"
        ))),
        _ => Err(NodeError::Settings(format!(
            "{source} holds no TinyOS frame; it should be the bytes of a serial line, or for a Contiki log use contiki@"
        ))),
    }
}
