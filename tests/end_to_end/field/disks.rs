//! What a power cut leaves of real files, and a real disk that is full.

use std::io::{BufRead, BufReader};
use std::process::{Child, Command, Stdio};

use super::*;
use crate::support::{NDJSON, noise, refusal, skip};

#[test]
fn a_torn_or_zeroed_tail_and_empty_temporary_files_cost_only_the_body_in_flight() {
    let mut scene = Scene::new(&[]);
    let readings = noise(50, 100);
    let lost = noise(300, 1000);
    scene.ambulance.cut();
    for (round, accepted) in readings.chunks(10).enumerate() {
        scene.ambulance.send("monitor", accepted);
        let mut files = files_under(&scene.log_dir()).into_iter();
        let (journal, before) = files.rfind(|(_, bytes)| bytes.starts_with(b"HGLSjrnl")).unwrap();
        let synced = written_length(&before);
        let marker = fs::read(scene.log_dir().join("marker")).unwrap();
        // This simulates a body that was still being written, by removing the end of the write and the marker's record
        // of its sync.
        scene.ambulance.send("monitor", &lost);
        scene.ambulance.node.kill();
        let mut bytes = fs::read(&journal).unwrap();
        let length = bytes.len();
        let half_way = synced + 150_000;
        bytes.truncate([synced + 7, half_way, synced, half_way, half_way][round]);
        match round {
            2 | 3 => bytes.resize(length, 0),
            4 => bytes.resize(length, 0xa5),
            _ => bytes.resize(bytes.len().max(before.len()), 0),
        }
        fs::write(scene.log_dir().join("marker"), marker).unwrap();
        fs::write(journal, bytes).unwrap();
        fs::write(scene.log_dir().join("snapshot.tmp"), "").unwrap();
        fs::write(scene.ambulance.node.data_dir().join("identity.key.new"), "").unwrap();
        scene.ambulance.node.restart().unwrap();
    }
    scene.heal_and_assert_whole(&readings);
}

/// A file system of 8 MiB, mounted where only its holder sees it. That needs no root, where the system allows it at all.
struct SmallDisk {
    holder: Child,
    path: PathBuf,
}

impl SmallDisk {
    fn or_skip(on: &Path) -> Option<SmallDisk> {
        SmallDisk::mount(on).or_else(|| skip("this system does not let `unshare` mount a file system"))
    }

    fn mount(on: &Path) -> Option<SmallDisk> {
        let script = r#"mount -t tmpfs -o size=8m tmpfs "$0" && echo mounted && read -r line"#;
        let mut unshare = Command::new("unshare");
        unshare.args(["--map-root-user", "--mount", "sh", "-c", script]).arg(on);
        let holder = unshare.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().ok()?;
        let mut disk = SmallDisk { path: format!("/proc/{}/root{}", holder.id(), on.display()).into(), holder };
        BufReader::new(disk.holder.stdout.take()?).lines().next()?.ok()?;
        disk.path.is_dir().then_some(disk)
    }
}

impl Drop for SmallDisk {
    fn drop(&mut self) {
        // This closes its stdin first, which ends it.
        let _ = self.holder.wait();
    }
}

#[test]
fn a_full_disk_gives_507_across_a_restart_while_delivery_goes_on_and_accepting_resumes() {
    let mount_point = tempfile::tempdir().unwrap();
    let Some(disk) = SmallDisk::or_skip(mount_point.path()) else { return };
    let mut scene = Scene::new(&[]);
    let readings = noise(100, 20_000);
    scene.ambulance.cut();
    scene.ambulance.node.terminate().unwrap();
    let data = scene.ambulance.node.data_dir();
    // A move to another file system is a copy. These files would show that, and the consumer would get a gap.
    for (path, _) in files_under(&scene.log_dir()).into_iter().filter(|(_, bytes)| bytes.starts_with(b"HGLSmark")) {
        fs::remove_file(path).unwrap();
    }
    assert!(Command::new("mv").args([&data, &disk.path]).status().unwrap().success());
    std::os::unix::fs::symlink(disk.path.join("data"), data).unwrap();
    scene.ambulance.node.restart().unwrap();

    let client = scene.ambulance.node.client();
    let post = |n: usize| client.post_items("monitor", NDJSON, readings[n].as_bytes(), None);
    let fill = |name: &str| assert!(fs::write(disk.path.join(name), vec![1; 8 << 20]).is_err());
    scene.ambulance.send("monitor", &readings[..20]);
    let accepted = std::thread::scope(|scope| {
        scope.spawn(|| fill("video"));
        (20..99).find(|n| post(*n).map_err(|error| assert_eq!(error.status(), Some(507))).is_err()).unwrap_or(99)
    });
    for name in ["more video", "yet more"] {
        fill(name);
        assert!(refusal(post(accepted), 507).detail.contains("disk"));
        scene.ambulance.node.restart().unwrap();
    }
    refusal(post(accepted), 507);
    scene.ambulance.heal();
    scene.reader.wait_for_items(accepted);

    fs::remove_file(disk.path.join("video")).unwrap();
    wait_for("room", || post(accepted), Result::is_ok).unwrap();
    scene.heal_and_assert_whole(&readings[..=accepted]);
}
