//! A provider's life: recovering its disk, running, starting over when the disk fails it, and stopping.
//!
//! A journal write that fails leaves memory ahead of the disk. Rather than undo each change, the provider does what a
//! crash would: it refuses what was waiting, drops its links, and loads what was last synced.

use std::collections::VecDeque;
use std::time::Duration;

use hourglass_model::ProviderName;
use hourglass_model::time::Time;
use hourglass_storage::{Recovery, Storage, StorageOptions};

use crate::api::ProblemKind;
use crate::clock::Clock;
use crate::membership::{Identity, Signer};
use crate::node::{Node, Outset};
use crate::random::Random;
use crate::seam::{Clocks, Input, Output};
use crate::settings::{Addresses, Resources, Role, Settings, StartError};

/// Inputs that wait while the disk is being recovered, which takes one sync.
const MAX_WAITING_INPUTS: usize = 4096;
/// A power cut could undo a recovered group that no sync has confirmed, so nobody is shown it until the disk has failed for
/// this long. After that, letting the backlog drain matters more.
const CONFIRM_PATIENCE: Duration = Duration::from_secs(30);

/// [`open`](Provider::open) it, [`start`](Provider::start) it, and then for ever: [`handle`](Provider::handle) any inputs,
/// [`turn`](Provider::turn), [`poll`](Provider::poll) until `None`, and wait for an input or the
/// [`deadline`](Provider::deadline).
pub struct Provider {
    outset: Outset,
    clock: Clock,
    random: Random,
    life: Life,
    has_turned: bool,
    /// It is recovering, and tries again and again to sync what it found.
    awaits_disk: bool,
    waiting: VecDeque<Input>,
    outputs: VecDeque<Output>,
}

enum Life {
    Recovering(Box<Storage>),
    Running(Box<Node>),
    /// Its journal failed, and it waits for syncs under way before it reads the disk again.
    Broken(Box<Storage>),
    Over,
}

impl Provider {
    pub fn open(settings: Settings, resources: Resources, clocks: Clocks) -> Result<Provider, StartError> {
        let mut random = Random::new(resources.seed);
        let options = StorageOptions {
            segment_bytes: settings.policy(Role::Edge).segment_bytes(),
            // The journal is all that a restart must read, and on a small buffer it must not dwarf the limit.
            checkpoint_bytes: (settings.buffer_limit / 8).clamp(256 << 10, 16 << 20),
            // A page of flash, a block of most file systems, and eight sectors.
            block_bytes: 4096,
        };
        let (storage, recovery) = Storage::open(resources.disk, options, random.number())
            .map_err(|error| StartError::Storage(error.to_string()))?;
        let signer = Signer::new(&resources.secret_key);
        let identity = Identity::establish(&storage, &settings, &signer)?;
        let (instance, is_core) = (random.number(), identity.role == Role::Core);
        let mut provider = Provider {
            outset: Outset {
                settings,
                signer,
                identity,
                instance,
                addresses: Addresses::default(),
                share: Vec::new(),
                notes: Vec::new(),
                rollback: None,
            },
            clock: Clock::resume(storage.clock(), clocks, is_core),
            random,
            life: Life::Recovering(Box::new(storage)),
            has_turned: false,
            awaits_disk: false,
            waiting: VecDeque::new(),
            outputs: VecDeque::new(),
        };
        provider.note(recovery);
        Ok(provider)
    }

    fn note(&mut self, recovery: Recovery) {
        self.outset.rollback = recovery.rollback;
        for note in recovery.notes {
            tracing::warn!("{note}");
            if !self.outset.notes.contains(&note) {
                self.outset.notes.push(note);
            }
        }
    }

    pub fn name(&self) -> &ProviderName {
        &self.outset.identity.name
    }

    pub fn role(&self) -> Role {
        self.outset.identity.role
    }

    /// Gives back, before the start, one value that an [`Output::Share`] gave.
    pub fn restore_share(&mut self, value: &[u8]) {
        self.outset.share.push(value.to_vec());
    }

    pub fn start(&mut self, addresses: Addresses) {
        self.outset.addresses = addresses;
    }

    pub fn handle(&mut self, clocks: Clocks, input: Input) {
        match (&mut self.life, input) {
            (Life::Running(node), input) => {
                let outcome = node.handle(self.clock.read(clocks), input);
                if let Some((time, wall)) = node.take_home_clock() {
                    self.clock.compare_with(time, wall);
                }
                if let Err(failure) = outcome {
                    self.break_down(&failure);
                }
            }
            (Life::Recovering(storage) | Life::Broken(storage), Input::Synced { lane, result }) => {
                // A failure here leaves the storage failing, which the node then sees for itself.
                drop(storage.on_synced(lane, result));
            }
            (Life::Over, input) => self.turn_away(input),
            (_, input) if self.waiting.len() >= MAX_WAITING_INPUTS && !matches!(input, Input::Stop) => {
                self.turn_away(input)
            }
            (_, input) => self.waiting.push_back(input),
        }
    }

    fn turn_away(&mut self, input: Input) {
        match input {
            Input::Request { id, .. } => {
                let result =
                    Err(ProblemKind::Unavailable.because("the node is starting or stopping; try again in a moment"));
                self.outputs.push_back(Output::Reply { id, result });
            }
            Input::Connected { connection, .. } | Input::Received { connection, .. } => {
                self.outputs.push_back(Output::Close { connection });
                self.waiting
                    .retain(|input| !matches!(input, Input::Connected { connection: same, .. } if *same == connection));
            }
            _ => {}
        }
    }

    pub fn turn(&mut self, clocks: Clocks) {
        self.has_turned = true;
        self.awaits_disk = matches!(&self.life, Life::Recovering(storage) if storage.has_unconfirmed_group())
            && clocks.uptime < CONFIRM_PATIENCE;
        if self.awaits_disk
            && let Some(stop) = self.waiting.iter().position(|input| matches!(input, Input::Stop))
        {
            // The stop goes first, so that no request is answered from that group.
            self.waiting.remove(stop);
            self.waiting.push_front(Input::Stop);
            self.awaits_disk = false;
        }
        self.life = match std::mem::replace(&mut self.life, Life::Over) {
            Life::Broken(storage) if !storage.is_syncing() => match storage.reopen(self.random.number()) {
                Ok((storage, recovery)) => {
                    self.note(recovery);
                    Life::Recovering(Box::new(storage))
                }
                Err(error) => self.give_up(&error),
            },
            Life::Recovering(storage) if !storage.is_recovering() && !self.awaits_disk => {
                match Node::load(&mut self.outset, *storage, Random::new(self.random.bytes()), self.clock.read(clocks))
                {
                    Ok(node) => Life::Running(Box::new(node)),
                    Err(error) => self.give_up(&format!("the data directory cannot be read by this version: {error}")),
                }
            }
            life => life,
        };
        while matches!(self.life, Life::Running(_))
            && let Some(input) = self.waiting.pop_front()
        {
            self.handle(clocks, input);
        }
        match &mut self.life {
            Life::Running(node) => {
                if let Err(failure) = node.turn(self.clock.read(clocks)) {
                    self.break_down(&failure);
                }
            }
            Life::Recovering(storage) => {
                if self.awaits_disk && storage.is_failing() {
                    storage.flush(self.clock.read(clocks).time).expect("a storage that is failing only tries again");
                }
                self.outputs.extend(std::iter::from_fn(|| storage.poll_sync()).map(Output::Sync))
            }
            Life::Broken(_) | Life::Over => {}
        }
    }

    fn give_up(&mut self, reason: &dyn std::fmt::Display) -> Life {
        self.outputs.push_back(Output::Fatal(reason.to_string()));
        Life::Over
    }

    fn break_down(&mut self, failure: &dyn std::fmt::Display) {
        tracing::error!("{failure}; nothing more is accepted until the disk works again");
        if let Life::Running(node) = std::mem::replace(&mut self.life, Life::Over) {
            self.life = Life::Broken(Box::new(node.dismantle(&mut self.outset, &mut self.outputs, &mut self.waiting)));
        }
    }

    pub fn poll(&mut self) -> Option<Output> {
        self.outputs.pop_front().or_else(|| if let Life::Running(node) = &mut self.life { node.poll() } else { None })
    }

    /// The uptime at which to take another turn, though no input has come.
    pub fn deadline(&self) -> Duration {
        let time = match &self.life {
            Life::Running(node) => node.deadline(),
            Life::Broken(storage) if !storage.is_syncing() => Time::ZERO,
            Life::Recovering(storage) if self.awaits_disk && storage.is_failing() => {
                storage.deadline().unwrap_or(Time::NEVER)
            }
            Life::Recovering(storage) if !storage.is_recovering() || !self.has_turned => Time::ZERO,
            Life::Broken(_) | Life::Recovering(_) | Life::Over => Time::NEVER,
        };
        // A driver adds this to a moment of its own, which must not overflow.
        const FARTHEST: Duration = Duration::from_secs(100 * 365 * 24 * 60 * 60);
        self.clock.uptime_at(time).min(FARTHEST)
    }
}
