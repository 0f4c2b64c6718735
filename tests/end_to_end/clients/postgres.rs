//! `to_postgres.py`, against a real PostgreSQL server.

use std::fs::{self, File};
use std::io::Write;
use std::net::TcpListener;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};

use rustix::process::{Pid, Signal, geteuid, kill_process};
use tempfile::TempDir;

use super::example::Example;
use super::proxy::{Fault, Proxy};
use super::{awkward_readings, hospital_and_ambulance, too_large, wait_for_ack};
use crate::support::{Background, noise, output_of, payloads_in, skip, stdout_of, wait_for};

/// PostgreSQL refuses to run as root, so root runs it as `nobody`.
const NOBODY: u32 = 65534;
/// On loopback, and used by no other test, so that a port that is found free stays free.
const HOST: &str = "127.0.54.32";

#[test]
fn every_reading_is_in_the_table_once_wherever_the_copier_is_killed() {
    let Some(copier) = Example::python_or_skip("to_postgres", "psycopg") else { return };
    let Some(postgres) = Postgres::or_skip() else { return };
    let (mut hospital, ambulance) = hospital_and_ambulance();
    let proxy = Proxy::to(&hospital);
    let token = hospital.create_token("copier", &["read"]).unwrap();
    let hcdl = r#"<circuit from="start"><consumer><producer topic="vitals" wait="true"/></consumer></circuit>"#;
    hospital.put_circuit("ward", hcdl).unwrap();
    let start = || copier.start_with(proxy.address, &token, |command| command.args(["ward", &postgres.url]));
    let stored = || postgres.query("SELECT count(*) FROM readings").parse::<usize>().unwrap();
    let readings = noise(1600, 400);
    let mut unsent = readings.chunks(200);
    let mut sent = 0;
    let mut send_more = || {
        ambulance.send("oximeter", unsent.next().unwrap());
        sent += 200;
        sent
    };

    let mut running = start();
    wait_for_ack(&hospital, send_more());

    // Killed within a transaction: before its rows, and between its rows and its position.
    for table in ["readings", "positions"] {
        let before = stored();
        let lock = postgres.lock(table);
        let sent = send_more();
        postgres.wait_for_lock(table, "NOT granted");
        drop(running);
        assert_eq!(stored(), before);
        running = start();
        drop(lock);
        wait_for_ack(&hospital, sent);
    }

    // Killed between a commit and its acknowledgement.
    proxy.set(Fault::LosePosts);
    send_more();
    wait_for("an acknowledgement to be lost", || proxy.faults(), |faults| *faults > 0);
    drop(running);
    assert!(stored() > hospital.circuit("ward").unwrap().acked_offset as usize);
    proxy.set(Fault::None);

    // Killed wherever it happens to be.
    for _ in 0..3 {
        let before = stored();
        let _running = start();
        send_more();
        wait_for("more rows", stored, |rows| *rows > before);
    }

    let _running = start();
    wait_for_ack(&hospital, send_more());
    hospital.node.restart().unwrap();
    let awkward = [awkward_readings(), vec![r#""'); DROP TABLE readings; -- %s é""#.into()]].concat();
    ambulance.send("oximeter", &[too_large(), awkward.clone()].concat());
    let others = [
        ("text/plain", &b"not JSON"[..]),
        ("application/octet-stream", b"\0\xff"),
        ("application/vnd.hourglass.timed+ndjson", br#"{"time":"0000-01-01T00:00:00Z","data":0}"#),
    ];
    for (media_type, body) in others {
        ambulance.post_items("oximeter", media_type, body, None).unwrap();
    }
    wait_for_ack(&hospital, readings.len() + 1 + awkward.len() + others.len());

    let expected = [readings, awkward, ["not JSON", "AP8=", "0"].map(String::from).into()].concat();
    assert_eq!(payloads_in(&postgres.query("SELECT line FROM readings ORDER BY line_offset")), expected);
    assert_eq!(postgres.query("SELECT count(DISTINCT data -> 'n') FROM readings"), "1600");
    assert_eq!(postgres.query("SELECT count(*) - count(data), count(*) - count(time) FROM readings"), "3|1");
    assert_eq!(postgres.query("SELECT data FROM readings WHERE type = 'text'"), r#""not JSON""#);
    assert_eq!(postgres.query("SELECT notice, producer, lost FROM notices"), "gap|ambulance/oximeter|1");

    // A circuit with an end has a position of its own, and the copier ends with it.
    hospital.put_circuit("so far", &hcdl.replace("from=", r#"until="now" from="#)).unwrap();
    let mut running = copier.start_with(proxy.address, &token, |command| command.args(["so far", &postgres.url]));
    assert!(running.process.wait_for_exit().success());
    assert_eq!(stored(), 2 * expected.len());
}

/// A server of the test's own. Dropping it stops it and removes its files.
struct Postgres {
    server: Child,
    programs: PathBuf,
    url: String,
    directory: TempDir,
}

impl Postgres {
    fn or_skip() -> Option<Postgres> {
        let Some(programs) = find_programs() else { return skip("PostgreSQL is not installed") };
        let directory = tempfile::tempdir().unwrap();
        let as_owner = |program| {
            let mut command = Command::new(programs.join(program));
            command.env_clear().current_dir(&directory).args(["-D", "data"]).stdin(Stdio::null());
            if geteuid().is_root() {
                std::os::unix::fs::chown(&directory, Some(NOBODY), Some(NOBODY)).unwrap();
                command.uid(NOBODY).gid(NOBODY);
            }
            command
        };
        let flags = ["--username=test", "--auth=trust", "--encoding=UTF8", "--no-locale", "--no-sync"];
        stdout_of(output_of(as_owner("initdb").args(flags)));

        let port = TcpListener::bind((HOST, 0)).unwrap().local_addr().unwrap().port().to_string();
        let log = File::create(directory.path().join("log")).unwrap();
        // No Unix socket, and no syncs: the server itself is never killed.
        let server = as_owner("postgres").args(["-h", HOST, "-p", &port, "-k", "", "-F"]).stderr(log).spawn().unwrap();
        let url = format!("postgresql://test@{HOST}:{port}/postgres?sslmode=disable");
        let postgres = Postgres { server, programs, url, directory };
        let ask = || output_of(postgres.psql().arg("--command=SELECT"));
        wait_for("PostgreSQL to start", ask, |answer| answer.status.success());
        Some(postgres)
    }

    fn psql(&self) -> Command {
        let mut command = Command::new(self.programs.join("psql"));
        command.env_clear().args(["--no-psqlrc", "--no-align", "--tuples-only", &self.url]).stdin(Stdio::null());
        command
    }

    #[track_caller]
    fn query(&self, sql: &str) -> String {
        stdout_of(self.psql().args(["--command", sql]).output().unwrap()).trim_end().into()
    }

    /// A session that keeps writers out of the table until it is dropped.
    fn lock(&self, table: &str) -> Background {
        let mut lock = Background::start(self.psql().stdin(Stdio::piped()).stdout(Stdio::null()));
        writeln!(lock.stdin.as_mut().unwrap(), "BEGIN; LOCK {table} IN EXCLUSIVE MODE;").unwrap();
        self.wait_for_lock(table, "granted AND mode = 'ExclusiveLock'");
        lock
    }

    #[track_caller]
    fn wait_for_lock(&self, table: &str, condition: &str) {
        let sql = format!("SELECT count(*) FROM pg_locks WHERE relation = '{table}'::regclass AND {condition}");
        wait_for(&sql, || self.query(&sql), |count| count != "0");
    }
}

impl Drop for Postgres {
    fn drop(&mut self) {
        // Its immediate shutdown. After SIGKILL it would leave its shared memory behind.
        let _ = (kill_process(Pid::from_child(&self.server), Signal::QUIT), self.server.wait());
        if std::thread::panicking() {
            let log = fs::read_to_string(self.directory.path().join("log")).unwrap_or_default();
            eprintln!("---- the log of PostgreSQL ----\n{log}");
        }
    }
}

/// Debian keeps the server's programs off the path, in a folder for each version.
fn find_programs() -> Option<PathBuf> {
    let versions = fs::read_dir("/usr/lib/postgresql").into_iter().flatten().flatten();
    let path = std::env::var_os("PATH").unwrap_or_default();
    let has_all = |place: &Path| ["initdb", "postgres", "psql"].iter().all(|program| place.join(program).is_file());
    versions.map(|version| version.path().join("bin")).chain(std::env::split_paths(&path)).find(|place| has_all(place))
}
