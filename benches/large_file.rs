//! Publishes a large file to a real node: `cargo bench --bench large_file`. After `--`, a size such as `200MB` takes the
//! place of 1 GB, and `all` adds the other formats. `docs/reference/performance.md` has the method and the figures.

use std::error::Error;
use std::fs::File;
use std::io::{BufWriter, Write};
use std::path::Path;
use std::process::Command;
use std::time::{Duration, Instant};

use hourglass_emulation::real::{Node, peak_memory};
use hourglass_model::{Timestamp, parse_size};

type Outcome<T> = Result<T, Box<dyn Error>>;

/// 2010-07-10, when the TelosB recording that these rows imitate was made.
const START_SECONDS: i64 = 1_278_720_000;
const MOTES: u64 = 4;

/// One way to save the readings.
struct Layout {
    file: &'static str,
    flags: &'static [&'static str],
    start: &'static str,
    row: fn(&Reading) -> String,
    end: &'static str,
}

struct Reading {
    number: u64,
    mote: u64,
    humidity: f64,
    temperature: f64,
}

const LAYOUTS: [Layout; 6] = [
    Layout {
        file: "plain.csv",
        flags: &[],
        start: "reading,mote_id,indoor,humidity,temperature,label\n",
        row: |it| format!("{},{},{},{},{},0\n", it.number, it.mote, it.mote / 3, it.humidity, it.temperature),
        end: "",
    },
    Layout {
        file: "dated.csv",
        flags: &["--time-field", "time"],
        start: "time;mote_id;humidity;temperature\r\n",
        row: |it| {
            let iso = Timestamp::from_micros(it.seconds() * 1_000_000).to_string();
            let time = format!("{}.{}.{} {}", &iso[8..10], &iso[5..7], &iso[..4], &iso[11..19]);
            time + &format!(";{};{};{}\r\n", it.mote, it.humidity, it.temperature).replace('.', ",")
        },
        end: "",
    },
    Layout { file: "lines.jsonl", flags: &[], start: "", row: |it| it.json() + "\n", end: "" },
    Layout { file: "one-line.json", flags: &[], start: "[", row: |it| it.json() + ",", end: "]" },
    Layout {
        file: "one-pack.senml",
        flags: &[],
        start: r#"[{"bn":"urn:dev:telosb:","bu":"Cel"},"#,
        row: |it| format!(r#"{{"n":"{}","t":{},"v":{}}},"#, it.mote, it.seconds(), it.temperature),
        end: "]",
    },
    Layout {
        file: "elements.xml",
        flags: &[],
        start: "",
        row: |it| format!("<reading n=\"{}\" mote=\"{}\">{}</reading>\n", it.number, it.mote, it.temperature),
        end: "",
    },
];

impl Reading {
    fn seconds(&self) -> i64 {
        START_SECONDS + 5 * self.number as i64
    }

    fn json(&self) -> String {
        let Self { number, mote, humidity, temperature } = self;
        format!(r#"{{"reading":{number},"mote_id":{mote},"humidity":{humidity},"temperature":{temperature}}}"#)
    }
}

fn main() -> Outcome<()> {
    let size = std::env::args().find_map(|argument| parse_size(&argument).ok()).unwrap_or(1_000_000_000);
    let count = if std::env::args().any(|argument| argument == "all") { LAYOUTS.len() } else { 1 };
    LAYOUTS[..count].iter().try_for_each(|layout| measure(layout, size))
}

fn measure(layout: &Layout, size: u64) -> Outcome<()> {
    let (binary, folder) = (Path::new(env!("CARGO_BIN_EXE_hourglass")), tempfile::tempdir()?);
    let path = folder.path().join(layout.file);
    let rows = write(layout, size, &path)?;
    // Nobody reads the items, and as JSON they are some four times the table.
    let node = Node::core(binary, &[&format!("--buffer-limit={}", size * 8)])?;

    let mut command = Command::new(binary);
    command.args(["publish", "readings", "--api", &node.api().to_string()]).arg(&path).args(layout.flags);
    let (start, mut publish, mut peak) = (Instant::now(), command.spawn()?, 0);
    let status = loop {
        peak = peak_memory(publish.id()).unwrap_or(peak);
        match publish.try_wait()? {
            Some(status) => break status,
            None => std::thread::sleep(Duration::from_millis(10)),
        }
    };
    let seconds = start.elapsed().as_secs_f64();
    let accepted = node.client().service("readings")?.seq;
    if !status.success() || accepted != rows {
        return Err(format!("publish ended with {status}, and {accepted} of {rows} rows were accepted").into());
    }
    let megabytes = |bytes: u64| bytes as f64 / 1e6;
    println!(
        "{}: {:.0} MB, {rows} rows in {seconds:.1} s, {:.0} a second; peak MB: publish {:.1}, node {:.1}; buffer {:.0} MB",
        layout.file,
        megabytes(size),
        rows as f64 / seconds,
        megabytes(peak),
        megabytes(node.peak_memory().ok_or("the node's memory is unknown")?),
        megabytes(node.client().status()?.buffer.used_bytes),
    );
    Ok(())
}

/// Each mote's readings wander as real ones do. Gives how many there are.
fn write(layout: &Layout, size: u64, path: &Path) -> Outcome<u64> {
    let (mut file, mut random) = (BufWriter::new(File::create(path)?), fastrand::Rng::with_seed(7));
    let mut hundredths = [[4380, 3020]; MOTES as usize];
    let (mut rows, mut written) = (0, 0);
    file.write_all(layout.start.as_bytes())?;
    while written < size {
        let [humidity, temperature] = hundredths[(rows % MOTES) as usize].each_mut().map(|value: &mut i32| {
            *value = (*value + random.i32(-3..=3)).clamp(2000, 6000);
            f64::from(*value) / 100.0
        });
        let row = (layout.row)(&Reading { number: rows / MOTES + 1, mote: rows % MOTES + 1, humidity, temperature });
        (rows, written) = (rows + 1, written + row.len() as u64);
        file.write_all(if written < size { &row } else { row.trim_end_matches(',') }.as_bytes())?;
    }
    file.write_all(layout.end.as_bytes())?;
    // Or the node's first syncs would wait for this file.
    file.into_inner()?.sync_all()?;
    Ok(rows)
}
