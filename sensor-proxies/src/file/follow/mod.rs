//! The source that sends a file's whole lines as they are written, across rotations of the file and restarts of either side.

mod alignment;
mod bookmark;
mod follower;
mod found;
mod item_hashes;
mod losses;
mod previous;
mod reading;
mod resave;
mod rotated;
mod tail;
mod watcher;

use hourglass_connector::{Failure, Polled, Producer, Progress, SendReport, Source, run_source};
use hourglass_formats::Survey;

pub use self::bookmark::Bookmarks;
use self::bookmark::Mark;
use self::follower::{Follower, Replacement, Turn};
use self::previous::PreviousFile;
use self::reading::{Chunk, Reading};
use self::tail::Tail;
use super::FileSettings;
use super::spec::InputSpec;

/// Runs until a stop is requested, and returns how many lines were skipped. The producer must have been announced.
pub(super) fn run(
    spec: InputSpec,
    settings: &FileSettings,
    bookmarks: &Bookmarks,
    producer: &mut Producer,
) -> Result<u64, Failure> {
    let mut source = FollowedFile::open(spec, settings, bookmarks, producer)?;
    run_source(&mut source, producer)?;
    source.current.report_unfinished_line();
    Ok(source.current.skipped_lines() + source.previous.skipped_lines())
}

struct FollowedFile {
    current: Follower,
    previous: PreviousFile,
}

impl FollowedFile {
    fn open(
        mut spec: InputSpec,
        settings: &FileSettings,
        bookmarks: &Bookmarks,
        producer: &mut Producer,
    ) -> Result<Self, Failure> {
        let path = &settings.file;
        let (bookmark, mut mark) =
            bookmarks.open(producer.endpoint(), settings.topic.as_str(), path, &spec.reporter)?;
        let unreported = mark.as_mut().map(|mark| std::mem::take(&mut mark.unreported)).unwrap_or_default();
        // A mark counts items, so it does not hold for another format.
        let mark = mark.filter(|mark| mark.format().is_some_and(|was| spec.format.is_none_or(|format| format == was)));

        let (mut tail, is_marked) = Tail::open(path, mark.as_ref(), &spec.reporter)
            .map_err(|error| Failure::bad_input(format!("cannot open {}: {error}", spec.name)))?;
        let is_replaced = mark.is_some() && !is_marked;
        match &mark {
            Some(Mark { line, .. }) if is_marked => spec.reporter.info(format!(
                "carrying on after line {line} of {}; to start over, remove {}",
                spec.name,
                bookmark.path.display()
            )),
            Some(_) => {}
            None => check(&mut spec, &tail, producer)?,
        }
        let previous = PreviousFile::open(&spec, path, &bookmark, mark.is_none(), &mut tail)?;
        let item_hashes = bookmark.open_item_hashes();
        let mut current =
            Follower::new(spec, tail, bookmark, Mark { unreported, ..mark.unwrap_or_default() }, item_hashes);
        if is_replaced {
            current.begin_comparison(Replacement::BeforeStart);
        }
        Ok(FollowedFile { current, previous })
    }
}

impl Source for FollowedFile {
    fn poll(&mut self, is_stopping: bool) -> Result<Polled<'_>, Failure> {
        match self.previous.poll()? {
            Turn::Items(batch) => return Ok(Polled::Items(batch, self.previous.checkpoint())),
            Turn::Busy => return Ok(Polled::Busy),
            Turn::Idle => {}
        }
        Ok(match self.current.poll(is_stopping, &mut |file, mark| self.previous.replace(file, mark))? {
            Turn::Items(batch) => Polled::Items(batch, &mut self.current),
            Turn::Busy => Polled::Busy,
            Turn::Idle => Polled::Idle,
        })
    }

    fn report_discards(&mut self, send: SendReport<'_>) {
        self.current.report_discards(send);
        self.previous.report_discards(send);
    }
}

/// Checks what a file holds when it is first followed, as a whole file is checked before it is sent.
fn check(spec: &mut InputSpec, tail: &Tail, producer: &mut Producer) -> Result<(), Failure> {
    let Some(current) = tail.current() else { return Ok(()) };
    let opened = current.file.try_clone().and_then(|file| Ok((file.metadata()?.len(), Reading::new(file)?)));
    let (length, mut file) = opened.map_err(|error| spec.unreadable(error))?;
    let mut survey = None;
    spec.reporter.progress(Progress::Checking { bytes: length });
    while file.offset() < length {
        let Chunk::Bytes(chunk) = file.next().map_err(|error| spec.unreadable(error))? else { break };
        if survey.is_none() && spec.can_guess_format(&chunk) {
            let format = spec.format_of(&chunk)?;
            survey = Some((format, Survey::new(spec.decoder(format))));
        }
        if let Some((format, survey)) = &mut survey {
            survey.feed(&chunk).map_err(|error| spec.refusal(*format, &error))?;
        }
        spec.reporter.progress(Progress::Advanced(chunk.len()));
        producer.check_stop()?;
        producer.keep_alive()?;
    }
    spec.reporter.progress(Progress::Finished);
    if let Some((format, survey)) = survey {
        spec.options.spelling = survey.so_far().map_err(|error| spec.refusal(format, &error))?;
    }
    Ok(())
}
