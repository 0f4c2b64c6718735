//! Distinguishes a file from a copy of it, as far as the file system allows.
//!
//! The device number is left out, since a reboot or a remount may change it. So is the file's own change time, which
//! `chown` and `chmod` set.

use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::{fs, io};

use hourglass_storage::disk::FileIdentity;

/// Where there are no birth times, the change time of `unchanging`, a file that a node never writes, stands in.
pub(super) fn identity_of(path: &Path, unchanging: &Path) -> io::Result<FileIdentity> {
    let found = fs::metadata(path)?;
    let inode = if has_stable_inodes(path) { found.ino() } else { 0 };
    let birth_time = birth_time(path).unwrap_or(0);
    let changed = |found: fs::Metadata| nanoseconds(found.ctime(), found.ctime_nsec());
    let installed_time = if birth_time == 0 { fs::metadata(unchanging).map_or(0, changed) } else { 0 };
    Ok(FileIdentity { inode, birth_time, installed_time })
}

fn nanoseconds(seconds: i64, fraction: i64) -> u64 {
    seconds.wrapping_mul(1_000_000_000).wrapping_add(fraction).cast_unsigned()
}

/// The standard library gives no birth time with musl.
#[cfg(target_os = "linux")]
fn birth_time(path: &Path) -> Option<u64> {
    use rustix::fs::{AtFlags, CWD, StatxFlags, statx};
    let found = statx(CWD, path, AtFlags::empty(), StatxFlags::BTIME).ok()?;
    let is_given = found.stx_mask & StatxFlags::BTIME.bits() != 0;
    is_given.then(|| nanoseconds(found.stx_btime.tv_sec, found.stx_btime.tv_nsec.into()))
}

#[cfg(not(target_os = "linux"))]
fn birth_time(path: &Path) -> Option<u64> {
    let age = fs::metadata(path).ok()?.created().ok()?.duration_since(std::time::UNIX_EPOCH).ok()?;
    u64::try_from(age.as_nanos()).ok()
}

/// FAT, overlays, FUSE and SMB may number their files anew at each mount, so only known file systems are trusted.
#[cfg(target_os = "linux")]
fn has_stable_inodes(path: &Path) -> bool {
    /// ext2 to ext4, XFS, Btrfs, F2FS, ZFS, UBIFS, JFFS2, NFS and tmpfs.
    const STABLE: [u32; 9] =
        [0xef53, 0x5846_5342, 0x9123_683e, 0xf2f5_2010, 0x2fc1_2fc1, 0x2405_1905, 0x72b6, 0x6969, 0x0102_1994];
    rustix::fs::statfs(path).is_ok_and(|found| STABLE.contains(&(found.f_type as u32)))
}

#[cfg(not(target_os = "linux"))]
fn has_stable_inodes(_: &Path) -> bool {
    true
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_file_keeps_its_identity_through_a_write_and_a_rename_and_its_copy_has_another() {
        let root = tempfile::tempdir().unwrap();
        let [key, file, renamed, copy] = ["key", "file", "renamed", "copy"].map(|name| root.path().join(name));
        for path in [&key, &file] {
            fs::write(path, "old").unwrap();
        }
        let before = identity_of(&file, &key).unwrap();
        fs::write(&file, "new").unwrap();
        fs::rename(&file, &renamed).unwrap();
        assert_eq!(identity_of(&renamed, &key).unwrap(), before);

        // File times advance in ticks of up to 10 ms.
        std::thread::sleep(std::time::Duration::from_millis(20));
        fs::copy(&renamed, &copy).unwrap();
        fs::write(&key, "old").unwrap();
        assert!(identity_of(&copy, &key).unwrap().differs_from(before));
    }
}
