//! Settings that are wrong, or lower than they were, and data from another release.

use hourglass_client::NoticeKind;

use super::*;
use crate::support::{NDJSON, noise, refusal};

#[test]
fn a_misspelt_key_touches_nothing_and_a_smaller_limit_refuses_until_there_is_room() {
    let mut scene = Scene::new(&[]);
    let readings = noise(301, 10_000);
    scene.ambulance.cut();
    scene.ambulance.send("monitor", &readings[..300]);
    scene.ambulance.node.kill();

    let config = scene.scratch.path().join("node.toml");
    fs::write(&config, "retain = \"1s\"\nbufer-limit = \"1MiB\"\n").unwrap();
    let words = scene.refused_start(&format!(r#"set -- "$@" --config '{}'"#, config.display()), 2);
    assert!(words.contains("line 2: `bufer-limit`"), "{words}");

    scene.restart_after(r#"set -- "$@" --buffer-limit 1MiB"#).unwrap();
    let post = || scene.ambulance.post_items("monitor", NDJSON, readings[300].as_bytes(), None);
    assert!(refusal(post(), 507).detail.contains("1 MiB"));
    assert_eq!(scene.ambulance.status().unwrap().backlog_items, 300);
    scene.ambulance.heal();
    wait_for("room", || post().map_err(|error| assert_eq!(error.status(), Some(507))), Result::is_ok).unwrap();
    scene.heal_and_assert_whole(&readings);
}

#[test]
fn an_item_past_a_limit_is_refused_or_becomes_a_gap_and_blocks_nothing() {
    let [largest, too_large, small] = [1 << 20, (1 << 20) + 1, 30].map(|bytes| reading_of(bytes, bytes));
    for (hospital_flags, lost) in [(&[][..], 0), (&["--max-item-size", "64KiB"], 1)] {
        let Scene { ambulance, reader, .. } = &mut Scene::new(hospital_flags);
        let post = |item: &str| ambulance.post_items("monitor", "application/json", item.as_bytes(), None);
        assert_eq!(post(&largest).unwrap(), 1);
        let detail = refusal(post(&too_large), 413).detail;
        assert!(detail.contains("1 MiB") && detail.contains("--max-item-size"), "{detail}");
        assert_eq!(post(&small).unwrap(), 1);

        reader.finish(ambulance, "monitor");
        assert_eq!(reader.assert_accounts_for(&[largest.clone(), small.clone()]), lost);
        let mut gaps = reader.notices().filter(|notice| notice.kind == NoticeKind::Gap);
        assert!(gaps.all(|gap| gap.reason.as_deref() == Some("item too large")));
        ambulance.wait_for_backlog(0);
    }
}

/// Has a file claim a format, in each header that it has.
fn claim_format(path: &Path, bytes: &[u8], format: u32) {
    let (mut bytes, magic) = (bytes.to_vec(), &bytes[..8]);
    for start in [0, bytes.len() / 2] {
        if let Some(header) = bytes.get_mut(start..start + 16).filter(|header| header.starts_with(magic)) {
            header[8..12].copy_from_slice(&format.to_le_bytes());
            let checksum = crc32fast::hash(&header[..12]);
            header[12..].copy_from_slice(&checksum.to_le_bytes());
        }
    }
    fs::write(path, bytes).unwrap();
}

#[test]
fn data_in_another_format_is_refused_naming_both_and_left_as_it_is() {
    let mut scene = Scene::new(&[]);
    let readings = noise(200, 100);
    scene.ambulance.cut();
    scene.ambulance.send("monitor", &readings[..100]);
    scene.ambulance.node.terminate().unwrap();
    scene.ambulance.node.restart().unwrap();
    scene.ambulance.send("monitor", &readings[100..]);
    scene.ambulance.node.kill();

    let files = files_under(&scene.log_dir());
    // A release that was rolled back at once may have written nothing but a journal.
    for (format, magic) in [(2, "HGLS"), (2, "HGLSjrnl"), (0, "HGLS")] {
        let changed = || files.iter().filter(|(_, bytes)| bytes.starts_with(magic.as_bytes()));
        for (path, bytes) in changed() {
            claim_format(path, bytes, format);
        }
        let words = scene.refused_start("", 1);
        assert!(words.contains(&format!("disk format {format}")) && words.contains("reads format 1"), "{words}");
        for (path, bytes) in changed() {
            fs::write(path, bytes).unwrap();
        }
    }
    let key_path = scene.ambulance.node.data_dir().join("identity.key");
    let key = fs::read_to_string(&key_path).unwrap();
    fs::write(&key_path, key.replace("identity-1:", "identity-2:")).unwrap();
    let words = scene.refused_start("", 1);
    assert!(words.contains("key format 2") && words.contains("reads format 1"), "{words}");
    fs::write(&key_path, key).unwrap();

    scene.restart_after("").unwrap();
    scene.heal_and_assert_whole(&readings);
}
