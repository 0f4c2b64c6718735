//! Finds what a followed file has been rotated to, among the files beside it.

use std::cmp::Reverse;
use std::ffi::OsStr;
use std::fs::{self, File};
use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use hourglass_formats::Gunzip;

use super::reading::Fingerprint;

const MARKS: [char; 3] = ['.', '-', '_'];

/// The file with this start, whatever it is now called in that folder, or else a copy of it with a name like `path`.
pub(super) fn find(start: Fingerprint, has_items: bool, path: &Path) -> Option<(PathBuf, File)> {
    let is_same = |found: &Path| has_inode(found, start.inode);
    // A compressed copy may keep the original's time only to the second.
    let earliest = start.written.and_then(|written| written.checked_sub(Duration::from_secs(1)));
    let earliest = |found: &Path| if is_compressed(found) { earliest } else { start.written };
    // Other sensors' files, and older ones of this sensor, start with the same header.
    let may_be_copy = |found: &Path| match has_items {
        true => is_named_after(found, path),
        false => is_surely_rotated(found, path) && modified(found) >= earliest(found),
    };
    let mut likely: Vec<_> = neighbours(path).filter(|found| is_same(found) || may_be_copy(found)).collect();
    likely.push(path.into());
    likely.sort_by_cached_key(|found| (!is_same(found), found != path, Reverse(modified(found))));
    // An empty fingerprint matches every file, so only the inode can identify that file.
    likely.retain(|found| found.is_file() && (start.length > 0 || is_same(found)));
    likely.into_iter().find_map(|found| {
        let file = open(&found).ok()?;
        start.is_start_of(&file).unwrap_or(false).then_some((found, file))
    })
}

/// The file with this inode and fingerprint, if it is still in the folder under another name.
pub(super) fn find_renamed(start: Fingerprint, path: &Path) -> Option<File> {
    let found = neighbours(path).find(|found| has_inode(found, start.inode))?;
    File::open(found).ok().filter(|file| start.is_start_of(file).unwrap_or(false))
}

/// Whether this file is kept beside `path` as a rotated one, or as the compressed copy of one.
pub(super) fn is_kept(file: Fingerprint, path: &Path) -> bool {
    let seconds = |time: Option<SystemTime>| Some(time?.duration_since(SystemTime::UNIX_EPOCH).ok()?.as_secs());
    let is_it = |found: &Path| {
        has_inode(found, file.inode) || (is_compressed(found) && seconds(modified(found)) == seconds(file.written))
    };
    neighbours(path).any(|found| is_surely_rotated(&found, path) && is_it(&found))
}

pub(super) fn has_inode(found: &Path, inode: u64) -> bool {
    fs::metadata(found).is_ok_and(|metadata| metadata.ino() == inode)
}

/// Unpacks a compressed file into a temporary one, which gets the same time of modification.
pub(super) fn open(found: &Path) -> io::Result<File> {
    let file = File::open(found)?;
    if !is_compressed(found) {
        return Ok(file);
    }
    let mut unpacked = tempfile::tempfile()?;
    io::copy(&mut Gunzip::new(&file), &mut unpacked)?;
    unpacked.set_modified(file.metadata()?.modified()?)?;
    Ok(unpacked)
}

pub(super) fn is_compressed(found: &Path) -> bool {
    found.extension().is_some_and(|extension| extension == "gz")
}

/// The files that are named like `path` and were last written after some time, the oldest first.
pub(super) fn since(time: Option<SystemTime>, path: &Path) -> Vec<PathBuf> {
    let mut found: Vec<_> = neighbours(path).filter(|it| is_named_after(it, path) && modified(it) > time).collect();
    found.sort_by_cached_key(|found| modified(found));
    found
}

/// Whether the name is like `ward.log.2`, `ward.log.3.gz` or `ward.log-20261225`. Any other may be a backup, or another
/// sensor's log.
pub(super) fn is_surely_rotated(found: &Path, path: &Path) -> bool {
    let name = text(if is_compressed(found) { found.file_stem() } else { found.file_name() });
    name.strip_prefix(&text(path.file_name())).is_some_and(|suffix| {
        suffix.starts_with(MARKS) && suffix.chars().all(|c| c.is_ascii_digit() || MARKS.contains(&c))
    })
}

/// The other files in its folder.
fn neighbours(path: &Path) -> impl Iterator<Item = PathBuf> {
    let folder = path.parent().filter(|folder| !folder.as_os_str().is_empty()).unwrap_or(Path::new("."));
    let entries = fs::read_dir(folder).into_iter().flatten().flatten();
    entries.map(|entry| path.with_file_name(entry.file_name())).filter(move |found| found != path && found.is_file())
}

/// Whether the name derives from that of `path`, as `ward.log.1`, `ward.log-20261225.gz` and `ward.1.log` do from
/// `ward.log`.
fn is_named_after(found: &Path, path: &Path) -> bool {
    let name = text(found.file_name());
    let has_infix = name.strip_prefix(&text(path.file_stem())).is_some_and(|rest| rest.starts_with(MARKS));
    name.starts_with(&text(path.file_name())) || (has_infix && found.extension() == path.extension())
}

fn text(part: Option<&OsStr>) -> String {
    part.unwrap_or_default().to_string_lossy().into_owned()
}

pub(super) fn modified(path: &Path) -> Option<SystemTime> {
    fs::metadata(path).and_then(|metadata| metadata.modified()).ok()
}

#[cfg(test)]
mod tests {
    use std::io::Write;

    use flate2::write::GzEncoder;

    use super::*;

    #[test]
    fn a_compressed_copy_that_is_dated_to_the_second_is_found_before_any_item_was_confirmed() {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("a.csv");
        let copy = folder.path().join("a.csv.1.gz");
        let second = SystemTime::UNIX_EPOCH + Duration::from_secs(1_800_000_000);
        fs::write(&path, "n\n1\n").unwrap();
        let mut start = Fingerprint::of_whole(&File::open(&path).unwrap()).unwrap();
        start.written = Some(second + Duration::from_millis(900));
        let mut packed = GzEncoder::new(File::create(&copy).unwrap(), Default::default());
        packed.write_all(b"n\n1\n2\n").unwrap();
        packed.finish().unwrap().set_modified(second).unwrap();
        fs::remove_file(&path).unwrap();
        assert_eq!(find(start, false, &path).map(|(found, _)| found), Some(copy));
    }
}
