//! Opens and reads the files that a user names.

use std::fs::{self, File};
use std::io::{self, Read};
use std::os::fd::AsFd;
use std::path::Path;

use hourglass_model::{decode_text, format_size};

use crate::Failure;

/// A file named on the command line, where `-` is stdin.
pub struct Input {
    /// The name that messages use for the file.
    pub name: String,
    pub file: File,
}

impl Input {
    pub fn open(path: &Path) -> Result<Self, Failure> {
        let (name, file) = match path.to_str() {
            Some("-") => ("stdin".into(), io::stdin().as_fd().try_clone_to_owned().map(File::from)),
            _ => (path.display().to_string(), File::open(path)),
        };
        match file {
            Ok(file) if file.metadata().is_ok_and(|metadata| metadata.is_dir()) => {
                Err(Failure::bad_input(format!("{name} is a directory; name a file")))
            }
            Ok(file) => Ok(Self { name, file }),
            Err(error) => Err(Failure::bad_input(format!("cannot open {name}: {error}"))),
        }
    }

    /// Reads the whole file as UTF-8 or UTF-16.
    pub fn text(&self, max_bytes: usize) -> Result<String, Failure> {
        let mut bytes = Vec::new();
        (&self.file).take(max_bytes as u64 + 1).read_to_end(&mut bytes).map_err(|error| self.unreadable(error))?;
        if bytes.len() > max_bytes {
            return Err(self.refusal(format!("it is larger than the limit of {}", format_size(max_bytes as u64))));
        }
        Ok(decode_text(&bytes).map_err(|error| self.refusal(error))?.into_owned())
    }

    pub fn refusal(&self, cause: impl std::fmt::Display) -> Failure {
        Failure::bad_input(format!("{}: {cause}", self.name))
    }

    pub fn unreadable(&self, error: io::Error) -> Failure {
        Failure::other(format!("cannot read {}: {error}", self.name))
    }
}

/// Reads at most `limit + 1` bytes, which is enough for the caller to see that a file is over the limit.
pub fn read_named(path: &Path, limit: usize) -> io::Result<Vec<u8>> {
    // Check the type first, since opening a pipe would block for ever.
    if !fs::metadata(path)?.is_file() {
        return Err(io::Error::other("it is a folder, a pipe or a device; name a regular file"));
    }
    let mut bytes = Vec::new();
    File::open(path)?.take(limit as u64 + 1).read_to_end(&mut bytes)?;
    Ok(bytes)
}
