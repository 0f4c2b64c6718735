//! Data directories that an earlier version wrote, which this one must read. `tests/fixtures/make` says what they hold.

use std::fs;
use std::ops::Range;
use std::path::Path;
use std::process::Command;

use hourglass_client::Announcement;

use crate::modules::means;
use crate::support::{Provider, Reader, circuit, output_of, refusal, stdout_of, wait_for};

/// Where the edge remembers the core to be.
const ADVERTISED: &str = "127.0.0.1:16800";

fn spo2(n: u64) -> u64 {
    80 + n * n % 19
}

fn reading(n: u64) -> String {
    format!(r#"{{"taken":{},"spo2":{}}}"#, 1_577_836_800 + n, spo2(n))
}

fn readings(range: Range<u64>) -> Vec<String> {
    range.map(reading).collect()
}

fn minute(range: Range<u64>) -> String {
    format!(r#"{{"n":{},"total":{}}}"#, range.end - range.start, range.map(spo2).sum::<u64>())
}

/// A node on free ports, whose data directory is replaced by the fixture of the same name. The fixture also decides its
/// role.
fn revive(unpacked: &Path, name: &str, flags: &[&str]) -> Provider {
    let mut provider = Provider::found_with(name, flags);
    provider.node.kill();
    fs::remove_dir_all(provider.node.data_dir()).unwrap();
    fs::rename(unpacked.join(name), provider.node.data_dir()).unwrap();
    provider.node.restart().unwrap();
    provider
}

#[test]
fn a_core_and_an_edge_of_format_1_go_on_where_they_stopped() {
    let unpacked = tempfile::tempdir().unwrap();
    let archive = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/fixtures/format-1.tar.gz");
    stdout_of(output_of(Command::new("tar").args(["-xzf", archive, "--no-same-owner", "-C"]).arg(unpacked.path())));

    // Each runs alone at first, so that what it shows is from its own disk.
    let mut hospital = revive(unpacked.path(), "hospital", &[]);
    let [mut archive, mut smooth, mut minutes] =
        ["archive", "smooth", "minutes"].map(|name| Reader::of(&hospital, name.into()));
    archive.catch_up();
    assert_eq!(archive.payloads(), readings(10..90), "the first ten were acknowledged");
    let ward = hospital.node.client().with_token(&fs::read_to_string(unpacked.path().join("token")).unwrap());
    assert_eq!(ward.status().unwrap().role, "core");
    refusal(ward.announce("forged", &Announcement::new("vitals")), 403);
    hospital.node.terminate().unwrap();

    let via = format!("--dial-via={ADVERTISED}={}", hospital.node.listen().unwrap());
    let amb = revive(unpacked.path(), "amb", &[&via]);
    let oximeter = amb.service("oximeter").unwrap();
    assert_eq!((oximeter.seq, oximeter.backlog_items), (110, 20));

    hospital.node.restart().unwrap();
    amb.send("oximeter", &readings(110..130));
    amb.end_service("oximeter").unwrap();
    archive.wait_for_items(120);
    assert_eq!(archive.payloads(), readings(10..130));
    smooth.wait_for_items(130);
    assert_eq!(smooth.payloads(), means(&Vec::from_iter((0..130).map(spo2))));
    let final_rows = || {
        minutes.catch_up();
        Vec::from_iter(minutes.items().filter(|row| row.is_final).map(|row| row.data.to_string()))
    };
    // The second window was open, with half of its readings at the core.
    assert_eq!(wait_for("three windows", final_rows, |rows| rows.len() >= 3), [0..60, 60..120, 120..130].map(minute));
    for reader in [&archive, &smooth, &minutes] {
        assert_eq!(reader.notice_kinds(), []);
    }

    let low = stdout_of(hospital.run(&["query", "SELECT * FROM low", "--from", "start", "--until", "now"]));
    assert_eq!(Vec::from_iter(low.lines()), Vec::from_iter((0..130).filter(|&n| spo2(n) < 82).map(reading)));

    // The core still has the module's code, for a new circuit.
    let hash = &hospital.http("GET /v1/modules", &[], "").1[0][0]["hash"];
    let element = format!(r#"<wasm module={hash} config="spo2 8" at="hospital"><producer topic="vitals"/></wasm>"#);
    let mut again = Reader::open(&hospital, "again", &circuit(r#"from="start""#, &element));
    again.wait_for_items(130);
    assert_eq!(again.payloads(), smooth.payloads());
}
