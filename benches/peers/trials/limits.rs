//! What the disk and the cipher allow, with no system around them.

use std::fs::File;
use std::io::{Read, Write};
use std::net::{TcpListener, TcpStream};
use std::thread;

use super::seconds;
use crate::Outcome;
use crate::network::{CORE, Network};
use crate::process::scratch;
use crate::readings::Readings;
use crate::systems::IN_FLIGHT;
use crate::table::{Table, percentile};

const BATCHES: u64 = 3000;
/// The cipher of a link, in records as long as it allows.
const NOISE: &str = "Noise_NN_25519_ChaChaPoly_SHA256";
const RECORD_BYTES: usize = 65_535;
const TAG_BYTES: usize = 16;

pub fn run(table: &mut Table) -> Outcome<()> {
    let (mut readings, files) = (Readings::default(), scratch()?);
    let batch: Vec<u8> = (0..IN_FLIGHT).flat_map(|number| readings.get(1_000_000 + number).to_vec()).collect();
    let mut file = File::create(files.path().join("log"))?;
    let mut append = |bytes: &[u8]| seconds(|| Ok(file.write_all(bytes).and_then(|()| file.sync_data())?));
    let mut singles = (0..BATCHES).map(|number| append(readings.get(number))).collect::<Outcome<Vec<_>>>()?;
    let appending = (0..BATCHES).map(|_| append(&batch)).sum::<Outcome<f64>>()?;
    let count = (BATCHES * IN_FLIGHT) as f64;
    table.note("Bytes of a reading", batch.len() as f64 / IN_FLIGHT as f64);
    table.note("A bare synced append of one reading, median ms", percentile(&mut singles, 50) * 1e3);
    table.note("Bare synced appends of 1,000, in readings a second", count / appending);
    table.note("A bare encrypted stream, in readings a second", count / stream(&batch)?);
    Ok(())
}

fn stream(batch: &[u8]) -> Outcome<f64> {
    let network = Network::direct(false)?;
    let listener = network.core.run(|| Ok(TcpListener::bind((CORE, 0))?))?;
    let mut sender = network.edge.run(|| Ok(TcpStream::connect(listener.local_addr()?)?))?;
    let mut receiver = listener.accept()?.0;

    let noise = || NOISE.parse().map(snow::Builder::new);
    let (mut first, mut second) = (noise()?.build_initiator()?, noise()?.build_responder()?);
    let (mut sealed, mut opened) = (vec![0; RECORD_BYTES], vec![0; RECORD_BYTES]);
    let length = first.write_message(&[], &mut sealed)?;
    second.read_message(&sealed[..length], &mut opened)?;
    let length = second.write_message(&[], &mut sealed)?;
    first.read_message(&sealed[..length], &mut opened)?;
    let (mut first, mut second) = (first.into_transport_mode()?, second.into_transport_mode()?);

    let records = || (0..BATCHES).flat_map(|_| batch.chunks(RECORD_BYTES - TAG_BYTES));
    let receive = move || {
        let mut buffer = vec![0; RECORD_BYTES];
        records().try_for_each(|record| -> Outcome<()> {
            receiver.read_exact(&mut buffer[..record.len() + TAG_BYTES])?;
            Ok(second.read_message(&buffer[..record.len() + TAG_BYTES], &mut opened).map(drop)?)
        })
    };
    seconds(|| {
        thread::scope(|scope| {
            let receiving = scope.spawn(receive);
            for record in records() {
                let length = first.write_message(record, &mut sealed)?;
                sender.write_all(&sealed[..length])?;
            }
            receiving.join().map_err(|_| "the receiver panicked")?
        })
    })
}
