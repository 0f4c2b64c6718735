//! Publishes small and large files of each format to a real node: `cargo bench --bench formats`. After `--`, a part of a
//! file's name chooses formats, and a number replaces the rows of the large file. `docs/reference/performance.md` has the
//! method and the figures.

use std::error::Error;
use std::fs::File;
use std::io::{BufWriter, Write};
use std::path::Path;
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

use flate2::write::GzEncoder;
use hourglass_emulation::real::{Node, peak_memory};
use hourglass_model::Timestamp;
use zip::write::SimpleFileOptions;

type Outcome<T> = Result<T, Box<dyn Error>>;

/// 2010-07-10, when the TelosB recording that these rows imitate was made.
const START_SECONDS: i64 = 1_278_720_000;
const MOTES: u64 = 4;
/// A sheet holds hardly more.
const LARGE_ROWS: u64 = 1_000_000;
const RELATIONS: &str = "http://schemas.openxmlformats.org/officeDocument/2006/relationships";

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

const LAYOUTS: [Layout; 11] = [
    Layout {
        file: "plain.csv",
        flags: &[],
        start: "reading,mote_id,indoor,humidity,temperature,label\n",
        row: |it| format!("{},{},{},{},{},0\n", it.number, it.mote, it.mote / 3, it.humidity, it.temperature),
        end: "",
    },
    Layout {
        file: "dated.csv",
        flags: &["--time-field", "time", "--dates", "dmy"],
        start: "time;mote_id;humidity;temperature\r\n",
        row: |it| {
            let iso = Timestamp::from_micros(it.seconds() * 1_000_000).to_string();
            let time = format!("{}.{}.{} {}", &iso[8..10], &iso[5..7], &iso[..4], &iso[11..19]);
            time + &format!(";{};{};{}\r\n", it.mote, it.humidity, it.temperature).replace('.', ",")
        },
        end: "",
    },
    Layout {
        file: "joined-local.csv",
        flags: &["--time-field", "Date,Time", "--utc-offset", "Asia/Kolkata"],
        start: "Date,Time,mote_id,temperature\n,,,°C\n",
        row: |it| {
            let iso = Timestamp::from_micros(it.seconds() * 1_000_000).to_string();
            format!("{},{},{},{}\n", &iso[..10], &iso[11..19], it.mote, it.temperature)
        },
        end: "",
    },
    Layout {
        file: "packed.csv.gz",
        flags: &[],
        start: "reading,mote_id,humidity,temperature\n",
        row: |it| format!("{},{},{},{}\n", it.number, it.mote, it.humidity, it.temperature),
        end: "",
    },
    Layout {
        file: "sheet.xlsx",
        flags: &["--time-field", "time"],
        start: r#"<worksheet><sheetData><row><c t="str"><v>time</v></c><c t="str"><v>mote_id</v></c><c t="str"><v>temperature</v></c></row>"#,
        row: |it| {
            let days = 25_569.0 + it.seconds() as f64 / 86_400.0;
            format!(r#"<row><c s="1"><v>{days}</v></c><c><v>{}</v></c><c><v>{}</v></c></row>"#, it.mote, it.temperature)
        },
        end: "</sheetData></worksheet>",
    },
    Layout {
        file: "points.lp",
        flags: &[],
        start: "",
        row: |it| {
            format!(
                "readings,mote={} humidity={},temperature={} {}000000000\n",
                it.mote,
                it.humidity,
                it.temperature,
                it.seconds()
            )
        },
        end: "",
    },
    Layout {
        file: "text.log",
        flags: &["--format", "lines"],
        start: "",
        row: |it| format!("mote {} reads {} degrees\n", it.mote, it.temperature),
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
    let arguments = Vec::from_iter(std::env::args().skip(1).filter(|argument| !argument.starts_with('-')));
    let (numbers, names): (Vec<_>, Vec<_>) = arguments.iter().partition(|argument| argument.parse::<u64>().is_ok());
    let large = numbers.first().map_or(Ok(LARGE_ROWS), |rows| rows.parse())?;
    let is_chosen = |layout: &&Layout| names.is_empty() || names.iter().any(|name| layout.file.contains(*name));
    for layout in LAYOUTS.iter().filter(is_chosen) {
        for rows in [large / 10, large] {
            measure(layout, rows)?;
        }
    }
    Ok(())
}

fn measure(layout: &Layout, rows: u64) -> Outcome<()> {
    let (binary, folder) = (Path::new(env!("CARGO_BIN_EXE_hourglass")), tempfile::tempdir()?);
    let path = folder.path().join(layout.file);
    let size = write(layout, rows, &path)?;
    // Nobody reads the items.
    let node = Node::core(binary, &[&format!("--buffer-limit={}", rows * 200 + (64 << 20))])?;

    let mut command = Command::new(binary);
    command
        .args(["publish", "readings", "--api", &node.api().to_string()])
        .arg(&path)
        .args(layout.flags)
        .stderr(Stdio::null());
    let (start, mut publish, mut peak) = (Instant::now(), command.spawn()?, 0);
    let status = loop {
        peak = peak_memory(publish.id()).unwrap_or(peak);
        match publish.try_wait()? {
            Some(status) => break status,
            None => std::thread::sleep(Duration::from_millis(2)),
        }
    };
    let seconds = start.elapsed().as_secs_f64();
    let accepted = node.client().service("readings")?.seq;
    if !status.success() || accepted != rows {
        return Err(format!("publish ended with {status}, and {accepted} of {rows} rows were accepted").into());
    }
    let megabytes = |bytes: u64| bytes as f64 / 1e6;
    println!(
        "{}: {:.1} MB, {rows} rows in {seconds:.2} s, {:.0} a second; peak MB: publish {:.1}, node {:.1}",
        layout.file,
        megabytes(size),
        rows as f64 / seconds,
        megabytes(peak),
        megabytes(node.peak_memory().ok_or("the node's memory is unknown")?),
    );
    Ok(())
}

/// Returns the size of the file.
fn write(layout: &Layout, rows: u64, path: &Path) -> Outcome<u64> {
    let mut file = File::create(path)?;
    match path.extension().and_then(|extension| extension.to_str()) {
        Some("gz") => _ = write_rows(layout, rows, GzEncoder::new(&mut file, Default::default()))?.finish()?,
        Some("xlsx") => {
            let relation = |kind: &str, target: &str| {
                format!(
                    r#"<Relationships><Relationship Id="a" Type="{RELATIONS}/{kind}" Target="{target}"/></Relationships>"#
                )
            };
            let parts = [
                ("_rels/.rels", relation("officeDocument", "xl/workbook.xml")),
                ("xl/_rels/workbook.xml.rels", relation("worksheet", "worksheets/a.xml")),
                (
                    "xl/workbook.xml",
                    format!(
                        r#"<workbook xmlns:r="{RELATIONS}"><sheets><sheet name="a" r:id="a"/></sheets></workbook>"#
                    ),
                ),
                (
                    "xl/styles.xml",
                    r#"<styleSheet><cellXfs><xf numFmtId="0"/><xf numFmtId="22"/></cellXfs></styleSheet>"#.into(),
                ),
                ("xl/worksheets/a.xml", String::new()),
            ];
            let mut archive = zip::ZipWriter::new(&mut file);
            for (name, xml) in parts {
                archive.start_file(name, SimpleFileOptions::default())?;
                archive.write_all(xml.as_bytes())?;
            }
            write_rows(layout, rows, archive)?.finish()?;
        }
        _ => _ = write_rows(layout, rows, &mut file)?,
    }
    // Or the node's first syncs would wait for this file.
    file.sync_all()?;
    Ok(file.metadata()?.len())
}

/// Each mote's readings wander as real ones do.
fn write_rows<W: Write>(layout: &Layout, rows: u64, file: W) -> Outcome<W> {
    let mut file = BufWriter::new(file);
    let mut random = fastrand::Rng::with_seed(7);
    let mut hundredths = [[4380, 3020]; MOTES as usize];
    file.write_all(layout.start.as_bytes())?;
    for at in 0..rows {
        let [humidity, temperature] = hundredths[(at % MOTES) as usize].each_mut().map(|value: &mut i32| {
            *value = (*value + random.i32(-3..=3)).clamp(2000, 6000);
            f64::from(*value) / 100.0
        });
        let row = (layout.row)(&Reading { number: at / MOTES + 1, mote: at % MOTES + 1, humidity, temperature });
        file.write_all(if at + 1 < rows { &row } else { row.trim_end_matches(',') }.as_bytes())?;
    }
    file.write_all(layout.end.as_bytes())?;
    Ok(file.into_inner().map_err(|error| error.into_error())?)
}
