//! The data directory: its lock, its modes, and the node's identity key.
//!
//! Opening a directory that has been used before needs no write, so a node starts on a full disk.

use std::fs::{self, DirBuilder, File, OpenOptions, Permissions, TryLockError};
use std::io::{self, Read, Write};
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::thread;
use std::time::{Duration, Instant};

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use hourglass_model::decode_text;
use rustix::io::Errno;

const LOCK: &str = "lock";
/// A node that was killed a moment ago still holds the lock until its last sync has returned.
const LOCK_TIMEOUT: Duration = Duration::from_secs(1);
const KEY: &str = "identity.key";
const UNFINISHED_KEY: &str = "identity.key.new";
const KEY_COPY: &str = "copy-of-identity.key";
const MISSING: &str = "missing";
const LOG: &str = "log";
const REGISTRY: &str = "registry";
const CONNECTORS: &str = "standing";
/// A key file is this prefix, and then the secret and its CRC-32 in Base64. Any 32 bytes are a valid key, so only the
/// CRC shows corruption.
const KEY_PREFIX: &str = "hourglass-identity-1:";
/// Several times a key file's length, even in UTF-16.
const MAX_KEY_FILE_BYTES: u64 = 1024;

/// A data directory that this process alone is using.
pub(crate) struct DataDir {
    path: PathBuf,
    secret_key: [u8; 32],
    is_new: bool,
    _lock: File,
}

#[derive(Debug, thiserror::Error)]
pub(crate) enum DataDirError {
    #[error("the data directory {0} is in use by another node; stop that one, or choose another --data-dir")]
    InUse(PathBuf),
    #[error(
        "{0} is {1}, and this node cannot be itself without it; run `hourglass salvage` on the data directory, \
         restore the file from a backup, or move the data directory aside and join again with a fresh invite"
    )]
    NoKey(PathBuf, &'static str),
    #[error(
        "{0} is {1}, and there is no intact copy of it; restore it from a backup, \
         or move the data directory aside and join again with a fresh invite"
    )]
    NoKeyOrCopy(PathBuf, &'static str),
    #[error("{0} is in key format {1}, and this version of Hourglass reads format 1; run the version that wrote it")]
    KeyFormat(PathBuf, u32),
    #[error("cannot use {0}: {1}; mend that, or choose another --data-dir")]
    Io(PathBuf, io::Error),
}

impl DataDir {
    pub(crate) fn open(path: &Path) -> Result<DataDir, DataDirError> {
        create_directory(path).map_err(failed_at(path))?;
        DataDir::open_locked(path, lock(path)?)
    }

    /// Whether a node has ever written its data here.
    pub(super) fn exists(path: &Path) -> bool {
        fs::read_dir(path.join(LOG)).is_ok_and(|mut entries| entries.next().is_some()) || path.join(KEY).exists()
    }

    /// Restores a lost key from its copy, and opens the directory. Also returns a message if the key was restored.
    pub(super) fn open_restoring_key(path: &Path) -> Result<(DataDir, Option<String>), DataDirError> {
        let lock = lock(path)?;
        let key_path = path.join(KEY);
        let state = match load_key(&key_path) {
            Err(DataDirError::NoKey(_, state)) => state,
            Err(DataDirError::Io(_, error)) if error.raw_os_error() == Some(Errno::IO.raw_os_error()) => "unreadable",
            _ => return Ok((DataDir::open_locked(path, lock)?, None)),
        };
        let key = load_key(&path.join(KEY_COPY)).map_err(|_| DataDirError::NoKeyOrCopy(key_path.clone(), state))?;
        if key_path.exists() {
            let aside = (1..).map(|number| path.join(format!("aside-{number}-{KEY}"))).find(|name| !name.exists());
            fs::rename(&key_path, aside.expect("some number is unused")).map_err(failed_at(&key_path))?;
        }
        write_key(path, KEY, key).map_err(failed_at(&key_path))?;
        Ok((DataDir::open_locked(path, lock)?, Some(format!("`{KEY}` was {state}, and was restored from its copy."))))
    }

    fn open_locked(path: &Path, lock: File) -> Result<DataDir, DataDirError> {
        // A directory that holds other things too, such as a home directory, keeps its permissions.
        let is_ours = |name: &str| [LOCK, KEY, KEY_COPY, UNFINISHED_KEY, LOG, REGISTRY, CONNECTORS].contains(&name);
        let mut entries = fs::read_dir(path).map_err(failed_at(path))?.flatten();
        if entries.all(|entry| entry.file_name().to_str().is_some_and(is_ours)) {
            tighten(path);
        }
        let key_path = path.join(KEY);
        let log_path = path.join(LOG);
        create_directory(&log_path).map_err(failed_at(&log_path))?;
        let is_new = fs::read_dir(&log_path).map_err(failed_at(&log_path))?.next().is_none();
        let secret_key = match load_key(&key_path) {
            Err(DataDirError::NoKey(_, MISSING)) if is_new => create_key(path).map_err(failed_at(&key_path))?,
            outcome => outcome?,
        };
        for path in [key_path, path.join(KEY_COPY), log_path, path.join(REGISTRY)].iter() {
            tighten(path);
        }
        Ok(DataDir { path: path.into(), secret_key, is_new, _lock: lock })
    }

    /// Writes the backup copy of the key, which must be one that the provider has accepted as its own. A failure is not
    /// fatal.
    pub(crate) fn keep_copy_of_key(&self) {
        if load_key(&self.path.join(KEY_COPY)).ok() != Some(self.secret_key)
            && let Err(error) = write_key(&self.path, KEY_COPY, self.secret_key)
        {
            tracing::warn!("cannot write {}: {error}", self.path.join(KEY_COPY).display());
        }
    }

    pub(crate) fn key_path(&self) -> PathBuf {
        self.path.join(KEY)
    }

    pub(crate) fn secret_key(&self) -> [u8; 32] {
        self.secret_key
    }

    /// Whether no provider has written here yet.
    pub(crate) fn is_new(&self) -> bool {
        self.is_new
    }

    pub(crate) fn log(&self) -> PathBuf {
        self.path.join(LOG)
    }

    /// Where connectors keep their bookmarks, batches and spools. Its layout is that of `$XDG_STATE_HOME/hourglass`.
    pub(crate) fn connector_state(&self) -> PathBuf {
        self.path.join(CONNECTORS).join("hourglass")
    }

    pub(crate) fn registry(&self) -> PathBuf {
        self.path.join(REGISTRY)
    }
}

fn lock(path: &Path) -> Result<File, DataDirError> {
    let lock_path = path.join(LOCK);
    let lock = private_file().truncate(false).open(&lock_path).map_err(failed_at(&lock_path))?;
    let asked = Instant::now();
    while let Err(refusal) = lock.try_lock() {
        match refusal {
            TryLockError::WouldBlock if asked.elapsed() < LOCK_TIMEOUT => thread::sleep(LOCK_TIMEOUT / 50),
            TryLockError::WouldBlock => return Err(DataDirError::InUse(path.into())),
            TryLockError::Error(error) => return Err(DataDirError::Io(lock_path, error)),
        }
    }
    Ok(lock)
}

pub(super) fn private_file() -> OpenOptions {
    let mut options = OpenOptions::new();
    options.read(true).write(true).create(true).mode(0o600);
    options
}

fn failed_at(path: &Path) -> impl FnOnce(io::Error) -> DataDirError {
    move |error| DataDirError::Io(path.into(), error)
}

/// Syncs each new name, or a power cut could take the directory and all that was synced inside it.
fn create_directory(path: &Path) -> io::Result<()> {
    match fs::metadata(path) {
        Ok(found) if found.is_dir() => return Ok(()),
        Ok(_) => return Err(io::ErrorKind::NotADirectory.into()),
        Err(error) if error.kind() != io::ErrorKind::NotFound => return Err(error),
        Err(_) => {}
    }
    let parent = path.parent().filter(|parent| !parent.as_os_str().is_empty()).unwrap_or(Path::new("."));
    if parent != path {
        create_directory(parent)?;
    }
    DirBuilder::new().recursive(true).mode(0o700).create(path)?;
    File::open(parent)?.sync_all()
}

/// Some file systems, such as FAT on a memory card, have no modes; that is no reason not to start.
fn tighten(path: &Path) {
    let Ok(mode) = fs::metadata(path).map(|found| found.permissions().mode()) else { return };
    if mode & 0o077 != 0
        && let Err(error) = fs::set_permissions(path, Permissions::from_mode(mode & 0o700))
    {
        tracing::warn!("other users can read {}, and its mode cannot be changed: {error}", path.display());
    }
}

fn load_key(path: &Path) -> Result<[u8; 32], DataDirError> {
    match read_key(path) {
        Ok(text) => parse_key(&text, path),
        Err(error) if error.kind() == io::ErrorKind::NotFound => Err(DataDirError::NoKey(path.into(), MISSING)),
        Err(error) => Err(DataDirError::Io(path.into(), error)),
    }
}

fn read_key(path: &Path) -> io::Result<String> {
    let mut bytes = Vec::new();
    File::open(path)?.take(MAX_KEY_FILE_BYTES).read_to_end(&mut bytes)?;
    Ok(decode_text(&bytes).unwrap_or_default().trim().to_owned())
}

fn parse_key(text: &str, path: &Path) -> Result<[u8; 32], DataDirError> {
    let key = || {
        let decoded = STANDARD.decode(text.strip_prefix(KEY_PREFIX)?).ok()?;
        let (key, checksum) = decoded.split_first_chunk::<32>()?;
        (checksum == crc32fast::hash(key).to_le_bytes()).then_some(*key)
    };
    let format = || text.strip_prefix(KEY_PREFIX.trim_end_matches("1:"))?.split_once(':')?.0.parse().ok();
    key().ok_or_else(|| match format() {
        None | Some(1) => DataDirError::NoKey(path.into(), "damaged"),
        Some(format) => DataDirError::KeyFormat(path.into(), format),
    })
}

fn create_key(directory: &Path) -> io::Result<[u8; 32]> {
    let mut key = [0; 32];
    getrandom::fill(&mut key).map_err(io::Error::other)?;
    write_key(directory, KEY, key)?;
    Ok(key)
}

fn write_key(directory: &Path, name: &str, key: [u8; 32]) -> io::Result<()> {
    let encoded = STANDARD.encode([&key[..], &crc32fast::hash(&key).to_le_bytes()].concat());
    let mut file = private_file().truncate(true).open(directory.join(UNFINISHED_KEY))?;
    file.write_all(format!("{KEY_PREFIX}{encoded}\n").as_bytes())?;
    file.sync_all()?;
    fs::rename(directory.join(UNFINISHED_KEY), directory.join(name))?;
    File::open(directory)?.sync_all()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn mode(path: &Path) -> u32 {
        fs::metadata(path).unwrap().permissions().mode() & 0o777
    }

    fn refusal(path: &Path) -> String {
        DataDir::open(path).err().expect("a refusal").to_string()
    }

    #[test]
    fn a_directory_keeps_its_key_from_others_and_from_a_second_node() {
        let root = tempfile::tempdir().unwrap();
        let path = root.path().join("deep/data");
        let first = DataDir::open(&path).unwrap();
        assert_eq!([mode(&path), mode(&first.log()), mode(&path.join(KEY))], [0o700, 0o700, 0o600]);
        assert!(refusal(&path).contains("in use"));
        let key = first.secret_key();
        fs::create_dir_all(first.connector_state()).unwrap();
        drop(first);

        fs::set_permissions(&path, Permissions::from_mode(0o755)).unwrap();
        fs::set_permissions(path.join(KEY), Permissions::from_mode(0o644)).unwrap();
        assert_eq!(DataDir::open(&path).unwrap().secret_key(), key);
        assert_eq!([mode(&path), mode(&path.join(KEY))], [0o700, 0o600]);
    }

    #[test]
    fn a_directory_that_holds_other_things_keeps_its_mode() {
        let root = tempfile::tempdir().unwrap();
        fs::write(root.path().join("notes.txt"), "mine").unwrap();
        fs::set_permissions(root.path(), Permissions::from_mode(0o755)).unwrap();
        let data = DataDir::open(root.path()).unwrap();
        assert_eq!([mode(root.path()), mode(&data.log())], [0o755, 0o700]);
    }

    #[test]
    fn a_damaged_or_missing_key_is_never_replaced() {
        let root = tempfile::tempdir().unwrap();
        let key_path = root.path().join(KEY);
        fs::write(DataDir::open(root.path()).unwrap().log().join("journal"), "items").unwrap();
        let mut damaged = fs::read(&key_path).unwrap();
        damaged[KEY_PREFIX.len()] = if damaged[KEY_PREFIX.len()] == b'A' { b'B' } else { b'A' };
        for contents in [damaged, Vec::new()] {
            fs::write(&key_path, &contents).unwrap();
            assert!(refusal(root.path()).contains("identity.key is damaged"));
            assert_eq!(fs::read(&key_path).unwrap(), contents);
        }
        fs::remove_file(&key_path).unwrap();
        assert!(refusal(root.path()).contains("identity.key is missing"));
        assert!(!key_path.exists());
    }

    #[test]
    fn a_crash_while_the_key_was_being_made_does_not_stop_the_next_start() {
        let root = tempfile::tempdir().unwrap();
        fs::write(root.path().join(UNFINISHED_KEY), "hourglass-iden").unwrap();
        let key = DataDir::open(root.path()).unwrap().secret_key();
        assert_eq!(DataDir::open(root.path()).unwrap().secret_key(), key);
    }
}
