//! Seeded operations, kills, power cuts, full disks and failed syncs, against the model.

use std::collections::{BTreeMap, BTreeSet};

use fastrand::Rng;
use proptest::collection::vec;
use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use super::model::{Model, ModelLog, end, size};
use super::*;
use crate::disk::SyncJob;

/// One event of a run. The details of each come from its own seed, so removing an event leaves the others as they are,
/// and a failing run shrinks to the few events that matter.
#[derive(Clone, Copy, Debug)]
enum Event {
    WalkStep,
    ChangeTheDisk,
    Crash,
}

fn options() -> impl Strategy<Value = StorageOptions> {
    (8..20, 10..21, 0..13).prop_map(|(segment, checkpoint, block)| StorageOptions {
        segment_bytes: 1u64 << segment,
        checkpoint_bytes: 1u64 << checkpoint,
        block_bytes: 1u64 << block,
    })
}

/// Some 400 events, of which one in 30, 100 or 400 is a crash, and as many change the disk.
fn events() -> impl Strategy<Value = Vec<(Event, u64)>> {
    let with_calm = |steps: u32| {
        let event =
            prop_oneof![steps => Just(Event::WalkStep), 1 => Just(Event::ChangeTheDisk), 1 => Just(Event::Crash)];
        vec((event, any::<u64>().no_shrink()), 0..800)
    };
    prop_oneof![with_calm(28), with_calm(98), with_calm(398)]
}

fn config() -> ProptestConfig {
    ProptestConfig {
        cases: std::env::var("HOURGLASS_STORAGE_SEEDS").map_or(300, |count| count.parse().unwrap()),
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..ProptestConfig::default()
    }
}

proptest! {
    #![proptest_config(config())]

    #[test]
    fn everything_synced_survives_and_each_group_is_all_or_nothing(
        options in options(),
        run in any::<u64>().no_shrink(),
        events in events(),
    ) {
        World::run(options, run, &events);
    }
}

struct World {
    rng: Rng,
    rig: Rig,
    jobs: Vec<SyncJob>,
    model: Model,
    /// The state after the last synced group, and after each later one.
    commits: BTreeMap<Commit, Model>,
    /// States that a crash may still bring back: a failed group, or those from before a recovery not yet synced.
    undecided: Vec<Model>,
    forfeited: Forfeited,
}

/// By log, the first positions of the frames that were dropped while failing, when files go before the change is
/// durable.
type Forfeited = BTreeMap<LogId, BTreeSet<u64>>;

impl World {
    fn run(options: StorageOptions, run: u64, events: &[(Event, u64)]) {
        let mut world = World {
            rig: Rig::open(&MemoryDisk::new(), options, run),
            rng: Rng::with_seed(run),
            jobs: Vec::new(),
            model: Model::default(),
            commits: BTreeMap::from([(Commit::default(), Model::default())]),
            undecided: Vec::new(),
            forfeited: Forfeited::new(),
        };
        for &(event, seed) in events {
            world.rng = Rng::with_seed(seed);
            world = match event {
                Event::Crash => world.crash(),
                Event::ChangeTheDisk => world.change_the_disk(),
                Event::WalkStep => world.step(),
            };
        }
        world.heal_and_demand_progress();
    }

    fn step(mut self) -> World {
        let dying = self.rng.u8(..150) == 0;
        if dying {
            self.rig.faults.borrow_mut().changes_left = Some(self.rng.u32(..5));
        }
        let outcome = match self.rng.u8(..10) {
            0..3 => self.finish_a_job(),
            3..5 => self.flush(),
            _ if dying || self.rig.storage.is_recovering() => self.flush(),
            _ => {
                self.operate();
                Ok(())
            }
        };
        match outcome {
            _ if dying => self.crash(),
            Ok(()) => self,
            Err(_) if self.rng.u8(..5) == 0 => self.crash(),
            Err(_) => self.reopen(),
        }
    }

    fn flush(&mut self) -> Result<(), Failure> {
        self.rig.now = self.rig.now + Duration::from_millis(self.rng.u64(..400));
        self.commits.insert(self.rig.storage.pending_commit(), self.model.clone());
        self.rig.storage.flush(self.rig.now)
    }

    fn finish_a_job(&mut self) -> Result<(), Failure> {
        let storage = &mut self.rig.storage;
        self.jobs.extend(std::iter::from_fn(|| storage.poll_sync()));
        assert_eq!(storage.is_syncing(), !self.jobs.is_empty());
        if self.jobs.is_empty() {
            return Ok(());
        }
        let job = self.jobs.swap_remove(self.rng.usize(..self.jobs.len()));
        let heads = |storage: &Storage| Vec::from_iter(self.model.logs.keys().map(|&id| (id, storage.synced_head(id))));
        let commit = storage.synced_commit();
        let recovering = storage.is_recovering();
        let before = heads(storage);
        let grown = storage.on_synced(job.lane, self.rig.disk.sync(&job))?;
        let changed = heads(storage).into_iter().filter(|head| !before.contains(head));
        assert_eq!(grown, Vec::from_iter(changed.map(|(id, _)| id)));

        let synced = storage.synced_commit();
        if synced > commit || (recovering && !storage.is_failing()) {
            self.undecided.clear();
            let state = self.commits.range(..=synced).next_back().unwrap().1.clone();
            for (id, log) in state.logs.iter().filter(|(id, _)| self.model.logs.contains_key(id)) {
                assert_eq!(storage.synced_head(*id), log.head);
            }
            self.commits.retain(|commit, _| *commit > synced);
            self.commits.insert(synced, state);
        }
        Ok(())
    }

    fn operate(&mut self) {
        let rng = &mut self.rng;
        let storage = &mut self.rig.storage;
        let key = vec![rng.u8(..6)];
        match rng.u8(..30) {
            0..3 => {
                let value = body(rng.u64(..), rng.usize(..300)).to_vec();
                storage.put(key.clone(), value.clone());
                self.model.values.insert(key, value);
            }
            3 => {
                storage.delete(&key);
                self.model.values.remove(&key);
            }
            4 => storage.checkpoint(),
            _ if rng.usize(..=self.model.logs.len().pow(4) * 4) == 0 => {
                let first = rng.u64(..5);
                let id = storage.create_log(first);
                let lineage = vec![EpochStart { epoch: storage.next_epoch(id), first }];
                let log = ModelLog { base: first, head: first, lineage, ..ModelLog::default() };
                assert!(self.model.logs.insert(id, log).is_none());
            }
            _ => {
                let id = *rng.choice(self.model.logs.keys()).unwrap();
                match rng.u8(..100) {
                    0..45 => self.append(id),
                    45..65 => self.drop_and_note_frames(id),
                    _ => self.query(id),
                }
            }
        }
        assert!(self.model.describes(&self.rig.storage));
    }

    fn append(&mut self, id: LogId) {
        let rng = &mut self.rng;
        let storage = &mut self.rig.storage;
        let length = if rng.u8(..25) == 0 { rng.usize(..200_000) } else { rng.usize(..700) };
        let body = body(rng.u64(..), length);
        let shared = rng.u8(..4) == 0;
        for (&id, log) in self.model.logs.iter_mut().filter(|(other, _)| shared || **other == id) {
            if storage.has_room(length as u64) {
                let epoch = storage.next_epoch(id);
                if log.lineage.last().unwrap().epoch != epoch {
                    log.lineage.push(EpochStart { epoch, first: log.head });
                }
                let stamp = [log.head as i64, rng.i64(-50..50), log.head as i64 + rng.i64(-20..20)].into();
                let frame = Frame { first: log.head, span: rng.u32(1..4), stamp, body: body.clone() };
                storage.append(id, frame.span, stamp, body.clone());
                log.head = end(&frame);
                log.frames.push_back(frame);
            }
        }
    }

    fn drop_and_note_frames(&mut self, id: LogId) {
        let firsts = |model: &Model| {
            BTreeSet::from_iter(model.logs.get(&id).into_iter().flat_map(|log| &log.frames).map(|frame| frame.first))
        };
        let before = firsts(&self.model);
        self.drop_frames(id);
        if self.rig.storage.is_failing() {
            self.forfeited.entry(id).or_default().extend(&before - &firsts(&self.model));
        }
    }

    fn drop_frames(&mut self, id: LogId) {
        let rng = &mut self.rng;
        let storage = &mut self.rig.storage;
        let log = self.model.logs.get_mut(&id).unwrap();
        let start = rng.u64(log.base..log.head + 2);
        let synced_head = storage.synced_head(id);
        match rng.u8(..20) {
            0 => {
                storage.remove_log(id);
                self.model.logs.remove(&id);
            }
            1..10 => {
                let before = start.min(log.base + rng.u64(..12));
                storage.trim(id, before);
                log.trim(before.min(synced_head));
            }
            _ => {
                let range = start..start + rng.u64(..15);
                let held = size(&log.frames);
                let freed = storage.free(id, range.clone());
                if start == log.base {
                    log.trim(range.end.min(synced_head));
                } else {
                    // Which frames go depends on where segments end, but none may lie outside the range.
                    let inside = log.frames.iter().filter(|frame| frame.first >= start && end(frame) <= range.end);
                    let mut is_gone = |first: &u64| matches!(storage.read(id, *first, 0), Ok(Read::Freed { .. }));
                    let gone = BTreeSet::from_iter(inside.map(|frame| frame.first).filter(&mut is_gone));
                    log.discard(|frame| gone.contains(&frame.first));
                    log.frames.retain(|frame| !gone.contains(&frame.first));
                }
                assert_eq!(freed, held - size(&log.frames));
            }
        }
    }

    fn query(&mut self, id: LogId) {
        let rng = &mut self.rng;
        let storage = &mut self.rig.storage;
        let log = &self.model.logs[&id];
        let position = rng.u64(log.base.saturating_sub(2)..log.head + 2);
        let bytes = [rng.u64(..size(&log.frames) + 50), log.bytes_from(position)][rng.usize(..2)];
        let expected = log.read(position, bytes, storage.synced_head(id));
        assert!(storage.read(id, position, bytes as usize).unwrap() == expected, "read from {position}");
        assert_eq!(storage.bytes_from(id, position), log.bytes_from(position));
        assert_eq!(storage.position_keeping(id, bytes), log.position_keeping(bytes));
        assert_eq!(storage.oldest(id), log.frames.front().map(|frame| frame.stamp));
        let wall = rng.i64(-60..60);
        let passes = |stamp: &Stamp| stamp.latest_event.as_micros() > position as i64 && stamp.wall.as_micros() > wall;
        assert_eq!(storage.seek(id, &passes), log.seek(&passes));
    }

    fn change_the_disk(mut self) -> World {
        let fault = self.rng.u8(..5);
        self.rig.disk.fail_syncs(fault == 0);
        let spare = [0, self.rng.u64(..2000), self.rng.u64(..900_000)][self.rng.usize(..3)];
        let capacity = (self.rig.disk.used_bytes() + spare).saturating_sub(self.rng.u64(..2) * 130_000);
        self.rig.disk.set_capacity((fault == 1).then_some(capacity));
        self
    }

    fn crash(mut self) -> World {
        // A job may have run without being reported.
        self.jobs.extend(std::iter::from_fn(|| self.rig.storage.poll_sync()));
        for job in self.jobs.drain(..) {
            if self.rng.u8(..4) == 0 && self.rig.faults.borrow().changes_left.is_none() {
                self.rig.disk.sync(&job).ok();
            }
        }
        if self.rng.bool() {
            self.rig.disk.power_cut(&mut self.rng);
        }
        self.rig = self.rig.restart();
        self.undecided.extend(std::mem::take(&mut self.commits).into_values());
        let recovered = self.undecided.iter().rev().find(|model| self.rig.holds(model, &self.forfeited));
        let recovered = recovered.expect("the recovered state is not that after any group since the last sync").clone();
        let world = self.resume(recovered);
        if world.rng.clone().u8(..4) == 0 { world.step().step().crash() } else { world }
    }

    fn reopen(mut self) -> World {
        while self.rig.storage.is_syncing() {
            self.finish_a_job().unwrap();
        }
        let synced = self.commits[&self.rig.storage.synced_commit()].clone();
        self.undecided.extend(std::mem::take(&mut self.commits).into_values());
        self.rig = self.rig.reopen();
        assert!(self.rig.storage.is_failing() && self.rig.holds(&synced, &self.forfeited));
        self.resume(synced)
    }

    fn resume(mut self, recovered: Model) -> World {
        assert!(self.rig.storage.is_recovering());
        assert_eq!(self.rig.rollback, None, "{:?}", self.rig.notes);
        self.commits.insert(self.rig.storage.synced_commit(), recovered.clone());
        self.model = recovered;
        for (id, forfeited) in &mut self.forfeited {
            self.rig.storage.remove_log(*id);
            // As with any other drop, a failing disk may lose the frames before the removal is durable.
            if let Some(log) = self.model.logs.remove(id)
                && self.rig.storage.is_failing()
            {
                forfeited.extend(log.frames.iter().map(|frame| frame.first));
            }
        }
        self
    }

    fn heal_and_demand_progress(mut self) {
        self.rig.disk.fail_syncs(false);
        self.rig.disk.set_capacity(None);
        self.flush().unwrap();
        while self.rig.storage.is_syncing() {
            self.finish_a_job().unwrap();
        }
        self.rig.wait(3);
        assert!(self.rig.storage.has_room(1 << 20));
        self.rig.checkpoint();
        let segments: usize = self.rig.storage.logs.iter().map(|(_, log)| log.segments.len()).sum();
        assert!(files(&self.rig.disk, "segment").len() == segments && files(&self.rig.disk, "freed").is_empty());
        self.rig.disk.power_cut(&mut self.rng);
        assert!(self.rig.restart().holds(&self.model, &Forfeited::new()));
    }
}

impl Rig {
    /// A forfeited frame may be there, freed or damaged. Every other frame of the model must be there.
    fn holds(&mut self, model: &Model, forfeited: &Forfeited) -> bool {
        let mut model = model.clone();
        for (&id, log) in &mut model.logs {
            let mut freed = BTreeSet::new();
            for frame in &log.frames {
                let is_forfeited = forfeited.get(&id).is_some_and(|firsts| firsts.contains(&frame.first));
                match self.storage.read(id, frame.first.max(log.base), 0).unwrap() {
                    Read::Freed { .. } if is_forfeited => _ = freed.insert(frame.first),
                    Read::Damaged { .. } if is_forfeited => {}
                    read if read == Read::Frames(vec![frame.clone()]) => {}
                    _ => return false,
                }
            }
            log.discard(|frame| freed.contains(&frame.first));
            log.frames.retain(|frame| !freed.contains(&frame.first));
            if !freed.is_empty() {
                let first_kept = log.frames.front().map_or(log.head, |frame| frame.first.max(log.base));
                log.base = self.storage.base(id).clamp(log.base, first_kept);
            }
        }
        model.describes(&self.storage)
    }
}
