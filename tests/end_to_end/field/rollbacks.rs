//! Journals that are lost or cut, directories that are restored from a backup, and `hourglass salvage`.

use std::process::{Command, Output};

use hourglass_client::Notice;

use super::*;
use crate::support::{command, noise, output_of, stderr_of, stdout_of};

impl Scene {
    /// The ambulance is cut off, with `readings` in its journal, ten to a group. Its circuit is in its snapshot.
    fn with_backlog(readings: &[String]) -> Scene {
        let mut scene = Scene::new(&[]);
        scene.ambulance.cut();
        scene.ambulance.node.terminate().unwrap();
        scene.ambulance.node.restart().unwrap();
        for body in readings.chunks(10) {
            scene.ambulance.send("monitor", body);
        }
        scene
    }

    fn newest_journal(&self) -> (PathBuf, Vec<u8>) {
        files_under(&self.log_dir()).into_iter().rfind(|(_, bytes)| bytes.starts_with(b"HGLSjrnl")).unwrap()
    }

    /// Runs shell commands in the folder that holds the ambulance's directory, `data`.
    #[track_caller]
    fn shell(&self, script: &str) {
        let data = self.ambulance.node.data_dir();
        stdout_of(output_of(Command::new("sh").args(["-ec", script]).current_dir(data.parent().unwrap())));
    }

    fn salvage(&self) -> Output {
        output_of(command(&["salvage", "--data-dir"]).arg(self.ambulance.node.data_dir()))
    }

    #[track_caller]
    fn assert_warns(&self, words: &str) {
        let warnings = self.ambulance.status().unwrap().warnings;
        assert!(warnings.iter().any(|warning| warning.contains(words)), "{warnings:?}");
        assert!(self.ambulance.node.log().contains(words));
    }

    /// Returns what the consumer has had once a reading that is sent now has reached it, without that reading. The
    /// consumer must also have had a gap with no count, for one of these reasons.
    #[track_caller]
    fn heal_and_drain(&mut self, reasons: &[&str]) -> Vec<String> {
        self.ambulance.heal();
        self.ambulance.offer("monitor", Announcement::new("vitals"));
        self.ambulance.send("monitor", &["0".into()]);
        let mut delivered = self.reader.finish(&self.ambulance, "monitor");
        assert_eq!(delivered.pop().as_deref(), Some("0"));
        let is_told =
            |gap: &Notice| gap.lost.is_none() && gap.reason.as_deref().is_some_and(|it| reasons.contains(&it));
        assert!(self.reader.notices().any(is_told), "{:?}", Vec::from_iter(self.reader.notices()));
        delivered
    }
}

#[test]
fn a_journal_that_is_deleted_emptied_cut_or_zeroed_is_reported_and_the_rest_is_delivered() {
    let readings = noise(100, 1000);
    for harm in ["deleted", "emptied", "cut in half", "cut between groups", "zeroed"] {
        let mut scene = Scene::with_backlog(&readings);
        scene.ambulance.node.kill();
        let (journal, mut bytes) = scene.newest_journal();
        let length = bytes.len();
        let half = written_length(&bytes) / 2;
        let boundary = || half + bytes[half..].windows(4).position(|tag| tag == b"open").unwrap();
        let kept = match harm {
            "deleted" | "emptied" => 0,
            "cut between groups" => boundary(),
            _ => half,
        };
        bytes.truncate(kept);
        bytes.resize(if harm == "zeroed" { length } else { kept }, 0);
        if harm == "deleted" { fs::remove_file(journal) } else { fs::write(journal, bytes) }.unwrap();

        scene.ambulance.node.restart().unwrap();
        scene.assert_warns("The data directory is damaged");
        let delivered = scene.heal_and_drain(&["damaged"]);
        assert!(readings.starts_with(&delivered), "{harm}");
        assert!(if kept == 0 { 0..1 } else { 30..70 }.contains(&delivered.len()), "{harm}: {}", delivered.len());
    }
}

#[test]
fn an_edge_that_loses_its_very_first_journal_is_still_a_member() {
    let mut scene = Scene::new(&[]);
    scene.ambulance.cut();
    scene.ambulance.wait_for_link(&scene.hospital, false);
    scene.ambulance.send("monitor", &noise(100, 100));
    scene.ambulance.node.kill();
    fs::remove_file(scene.newest_journal().0).unwrap();
    scene.ambulance.node.restart().unwrap();
    scene.assert_warns("is missing");
    assert!(scene.ambulance.status().unwrap().member);
    // The producer's own record is lost too, so its consumer may take it for one that was wiped.
    assert_eq!(scene.heal_and_drain(&["damaged", "wiped or restored"]), [""; 0]);
}

#[test]
fn a_backup_is_noticed_however_it_is_put_back() {
    let readings = noise(40, 100);
    for restore in [
        "rm -r data; mkdir data; tar -xf backup.tar -C data",
        "tar -xf backup.tar -C data",
        "cp -a backup/. data",
        "for file in data/log/*; do [ -e backup/${file#data/} ] || rm $file; done; cp -a backup/. data",
    ] {
        let mut scene = Scene::with_backlog(&readings[..20]);
        scene.ambulance.node.terminate().unwrap();
        scene.shell("cp -a data backup; tar -cf backup.tar -C data .");
        scene.ambulance.node.restart().unwrap();
        scene.ambulance.send("monitor", &readings[20..]);
        scene.ambulance.node.kill();
        scene.shell(restore);

        scene.ambulance.node.restart().unwrap();
        scene.assert_warns("restored from a backup");
        assert_eq!(scene.heal_and_drain(&["wiped or restored"]), readings[..20], "{restore}");
    }
}

#[test]
fn moving_a_directory_or_changing_its_owner_or_modes_is_no_restore() {
    let readings = noise(20, 100);
    let mut scene = Scene::with_backlog(&readings);
    scene.ambulance.node.kill();
    scene.shell("mv data moved; ln -s moved data; chown -R $(id -u) moved; chmod -R g+r moved; touch moved/log/*");
    scene.ambulance.node.restart().unwrap();
    assert!(!scene.ambulance.node.log().contains("restored"));
    scene.heal_and_assert_whole(&readings);
}

#[test]
fn salvage_starts_a_refused_directory_with_what_is_intact_and_keeps_the_damaged_files() {
    let readings = noise(100, 1000);
    for harm in ["snapshot deleted", "snapshot overwritten", "groups zeroed"] {
        let mut scene = Scene::with_backlog(&readings);
        assert!(stderr_of(scene.salvage(), 1).contains("in use"));
        scene.ambulance.node.kill();
        let sound = files_under(&scene.ambulance.node.data_dir());
        assert!(stdout_of(scene.salvage()).contains("nothing was changed"));
        assert!(sound == files_under(&scene.ambulance.node.data_dir()));

        let (journal, mut bytes) = scene.newest_journal();
        let snapshot = scene.log_dir().join("snapshot");
        let written = written_length(&bytes);
        match harm {
            "snapshot deleted" => fs::remove_file(snapshot).unwrap(),
            "snapshot overwritten" => fs::write(snapshot, [0xa5; 8192]).unwrap(),
            _ => {
                bytes[written * 2 / 5..written * 13 / 20].fill(0);
                fs::write(journal, bytes).unwrap();
            }
        }
        assert!(scene.refused_start("", 1).contains("hourglass salvage"), "{harm}");
        let mut damaged = files_under(&scene.log_dir());
        damaged.remove(&scene.log_dir().join("marker"));
        let report = stdout_of(scene.salvage());
        assert!(report.contains("Kept: ") && report.contains("Lost: ") && report.contains("aside-1-"), "{report}");

        let kept = Vec::from_iter(files_under(&scene.log_dir()).into_values());
        assert!(damaged.values().all(|bytes| kept.contains(bytes)), "{harm}");
        scene.ambulance.node.restart().unwrap();
        scene.assert_warns("was damaged");
        let delivered = scene.heal_and_drain(&["damaged"]);
        assert!(delivered.starts_with(&readings[..30]) && delivered.ends_with(&readings[70..]), "{harm}");
        assert_eq!(delivered == readings, harm != "groups zeroed");
    }
}

#[test]
fn items_whose_producer_salvage_could_not_keep_take_no_room() {
    let mut scene = Scene::with_backlog(&[]);
    scene.ambulance.offer("camera", Announcement::new("images"));
    for image in noise(10, 50_000).chunks(1) {
        scene.ambulance.send("camera", image);
    }
    scene.ambulance.node.kill();
    let (journal, mut bytes) = scene.newest_journal();
    bytes[..150_000].fill(0);
    fs::write(journal, bytes).unwrap();
    assert!(stdout_of(scene.salvage()).contains("Lost: groups"));
    scene.ambulance.node.restart().unwrap();
    assert!(scene.ambulance.status().unwrap().buffer.used_bytes < 50_000);
}

#[test]
fn salvage_restores_a_damaged_key_and_refuses_what_is_no_data_directory() {
    let readings = noise(20, 100);
    let mut scene = Scene::with_backlog(&readings);
    scene.ambulance.node.kill();
    scene.shell("echo spoiled > data/identity.key");
    assert!(scene.refused_start("", 1).contains("hourglass salvage"));
    assert!(stdout_of(scene.salvage()).contains("restored from its copy"));
    scene.shell("grep -q spoiled data/aside-1-identity.key");
    scene.ambulance.node.restart().unwrap();
    scene.heal_and_assert_whole(&readings);

    let absent = scene.scratch.path().join("absent");
    assert!(stderr_of(output_of(command(&["salvage", "--data-dir"]).arg(&absent)), 2).contains("--data-dir"));
    assert!(!absent.exists());
}
