//! `--follow`: sends a file's whole lines as they are written, through its rotations and anybody's restarts.

mod bookmark;
mod follower;
mod late;
mod losses;
mod reading;
mod rotated;
mod tail;

use std::path::Path;
use std::time::{Duration, Instant};

use hourglass_formats::Survey;

use self::bookmark::{Bookmark, Mark};
use self::follower::{Follower, Turn};
use self::late::LateLines;
use self::reading::{Chunk, Reading};
use self::tail::{POLL, Tail};
use super::producer::Producer;
use super::source::Source;
use crate::failure::Failure;
use crate::terminal::say;

/// After a signal, what the file already holds is still sent for this long.
const LAST_CALL: Duration = Duration::from_secs(3);

/// Returns after a signal, with how many lines were skipped. The producer must have been announced.
pub(super) fn send(mut source: Source, path: &Path, topic: &str, producer: &mut Producer<'_>) -> Result<u64, Failure> {
    let (bookmark, mut mark) = Bookmark::open(producer.endpoint(), topic, path)?;
    let unreported = mark.as_mut().map(|mark| std::mem::take(&mut mark.unreported)).unwrap_or_default();
    // Counted in another format, the place would be another.
    let mut mark =
        mark.filter(|mark| mark.format().is_some_and(|was| source.format.is_none_or(|format| format == was)));
    let opened = Tail::open(path, mark.as_ref());
    let (mut tail, is_marked) =
        opened.map_err(|error| Failure::bad_input(format!("cannot open {}: {error}", source.name)))?;
    match &mut mark {
        Some(Mark { line, .. }) if is_marked => {
            let (name, bookmark) = (&source.name, bookmark.path.display());
            say(format!("carrying on after line {line} of {name}; to start over, remove {bookmark}"));
        }
        Some(mark) => mark.restart(),
        None => check(&mut source, &tail, producer)?,
    }
    let mut late = LateLines::open(&source, path, &bookmark, mark.is_none(), &mut tail)?;
    let mut follower = Follower::new(source, tail, bookmark, Mark { unreported, ..mark.unwrap_or_default() });
    let outcome = follow_until_signal(&mut follower, &mut late, producer);
    follower.report(producer);
    late.report(producer);
    outcome.map(|()| follower.skipped_lines() + late.skipped_lines())
}

fn follow_until_signal(
    follower: &mut Follower,
    late: &mut LateLines,
    producer: &mut Producer<'_>,
) -> Result<(), Failure> {
    let mut stopping_since = None;
    loop {
        // Asked before the files are read, so that whatever was written before the signal is seen.
        let is_stopping = producer.stop().is_asked();
        let turn = match late.take_turn(producer)? {
            Turn::Busy => Turn::Busy,
            Turn::Idle => follower.take_turn(is_stopping, producer, &mut |file, mark| late.replace(file, mark))?,
        };
        match turn {
            Turn::Busy => {}
            Turn::Idle if is_stopping => {
                follower.tell_of_unfinished_line();
                return Ok(());
            }
            Turn::Idle => std::thread::sleep(POLL),
        }
        producer.keep_alive()?;
        if is_stopping && stopping_since.get_or_insert_with(Instant::now).elapsed() > LAST_CALL {
            return Err(Failure::other("stopped by a signal before the end of the file; run it again to carry on"));
        }
    }
}

/// What a file holds when it is first followed is checked as any file is.
fn check(source: &mut Source, tail: &Tail, producer: &mut Producer<'_>) -> Result<(), Failure> {
    let Some(current) = tail.current() else { return Ok(()) };
    let opened = current.file.try_clone().and_then(|file| Ok((file.metadata()?.len(), Reading::new(file)?)));
    let (length, mut file) = opened.map_err(|error| source.unreadable(error))?;
    let mut survey = None;
    producer.progress().checking(length);
    while file.offset() < length {
        let Chunk::Bytes(chunk) = file.next().map_err(|error| source.unreadable(error))? else { break };
        if survey.is_none() && source.can_tell_format(&chunk) {
            let format = source.format_of(&chunk)?;
            survey = Some((format, Survey::new(source.decoder(format))));
        }
        if let Some((format, survey)) = &mut survey {
            survey.feed(&chunk).map_err(|error| source.refusal(*format, &error))?;
        }
        producer.progress().advance(chunk.len());
        producer.stop().check()?;
        producer.keep_alive()?;
    }
    producer.progress().end();
    if let Some((format, survey)) = survey {
        source.options.spelling = survey.so_far().map_err(|error| source.refusal(format, &error))?;
    }
    Ok(())
}
