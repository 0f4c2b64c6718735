//! A file is checked whole, and then read again and sent. Neither pass holds more than a few batches.

use std::cell::Cell;
use std::fs::File;
use std::io::{Read, Seek, SeekFrom};
use std::sync::mpsc::{self, SyncSender};
use std::thread;

use hourglass_client::Buffer;
use hourglass_formats::{Format, Reading, Survey, Tally};
use hourglass_model::format_size;

use super::batch::Batch;
use super::pace::Pacer;
use super::producer::Producer;
use super::source::{CHUNK_BYTES, Source};
use crate::failure::Failure;

/// A file of up to this size is read only once, which also suits the files of /sys that differ at each read.
const KEPT_BYTES: u64 = 1 << 20;

/// `buffer` is the node's, if it told.
pub(super) fn send(
    mut source: Source,
    mut file: &File,
    buffer: Option<&Buffer>,
    producer: &mut Producer<'_>,
) -> Result<(), Failure> {
    let mut head = Vec::new();
    file.take(KEPT_BYTES).read_to_end(&mut head).map_err(|error| source.unreadable(error))?;
    let after_head = file.stream_position().map_err(|error| source.unreadable(error))?;
    let is_whole = (head.len() as u64) < KEPT_BYTES;
    let size = file.metadata().map_err(|error| source.unreadable(error))?.len();
    // Whatever is appended meanwhile is left, since it would not have been checked.
    let rest = if is_whole { 0 } else { size.saturating_sub(after_head) };
    let format = source.format_of(&head)?;
    source.tell_of_guess(format, &head);

    let progress = producer.progress().clone();
    progress.checking(head.len() as u64 + rest);
    let mut survey = Survey::new(source.decoder(format));
    read_chunks(&source, &head, file, rest, |chunk| {
        progress.advance(chunk.len());
        survey.feed(chunk).map_err(|error| source.refusal(format, &error))
    })?;
    source.options.spelling = survey.finish().map_err(|error| source.refusal(format, &error))?;
    survey.remarks().iter().for_each(|remark| progress.say(format!("{}: {remark}", source.name)));
    buffer.and_then(|buffer| shortage(survey.tally(), buffer)).inspect(|warning| progress.say(warning));

    file.seek(SeekFrom::Start(after_head)).map_err(|error| source.unreadable(error))?;
    producer.stop().catch_signals()?;
    progress.sending(survey.tally().items);
    // The next batch is decoded while the node syncs the last.
    thread::scope(|scope| {
        let (sender, batches) = mpsc::sync_channel(1);
        let decoding = scope.spawn(|| decode(&source, format, (&head, file, rest), sender));
        let mut pacer = Pacer::new(source.pace);
        batches.into_iter().try_for_each(|batch| pacer.send(&batch, producer))?;
        decoding.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))
    })
}

/// The last batch may be empty.
fn decode(
    source: &Source,
    format: Format,
    (head, file, rest): (&[u8], &File, u64),
    batches: SyncSender<Batch>,
) -> Result<(), Failure> {
    let (mut decoder, new_batch) = (source.decoder(format), || Batch::new(format, source.options.spelling));
    let changed = |error| source.refusal(format, &error).with_note("It has changed since it was checked.");
    let (mut batch, is_wanted) = (new_batch(), Cell::new(true));
    let mut keep = |reading: Reading<'_>| {
        batch.push(reading);
        if batch.is_full() {
            is_wanted.set(batches.send(std::mem::replace(&mut batch, new_batch())).is_ok());
        }
    };
    read_chunks(source, head, file, rest, |chunk| match is_wanted.get() {
        true => decoder.feed(chunk, &mut keep).map_err(changed),
        false => Err(Failure::other("the sending has failed, and tells why")),
    })?;
    decoder.finish(&mut keep).map_err(changed)?;
    batches.send(batch).map_err(Failure::other)
}

/// The head, and then just `rest` bytes of the file.
fn read_chunks(
    source: &Source,
    head: &[u8],
    file: &File,
    rest: u64,
    mut take: impl FnMut(&[u8]) -> Result<(), Failure>,
) -> Result<(), Failure> {
    head.chunks(CHUNK_BYTES).try_for_each(&mut take)?;
    let (mut file, mut chunk) = (file.take(rest), vec![0; CHUNK_BYTES]);
    while file.limit() > 0 {
        match file.read(&mut chunk).map_err(|error| source.unreadable(error))? {
            0 => return Err(Failure::other(format!("{} was cut short while it was being read", source.name))),
            length => take(&chunk[..length])?,
        }
    }
    Ok(())
}

/// A table is far larger as items than it is as a file, so this may well come as a surprise.
fn shortage(tally: Tally, buffer: &Buffer) -> Option<String> {
    let (needed, limit) = (format_size(tally.payload_bytes), format_size(buffer.limit_bytes));
    (tally.payload_bytes > buffer.limit_bytes).then(|| {
        format!(
            "warning: the items come to {needed}, and the node's --buffer-limit is {limit}; it will be full unless a \
             circuit takes them as they come"
        )
    })
}
