//! A provider's life cycle: recovering its disk, running, starting over when its journal fails, and stopping.
//!
//! A journal write that fails leaves memory ahead of the disk. Rather than undo each change, the provider does what a
//! crash would: it refuses the waiting requests, drops its links, and loads what was last synced.

use std::collections::VecDeque;
use std::time::Duration;

use hourglass_model::ProviderName;
use hourglass_model::time::Time;
use hourglass_storage::{Recovery, Storage, StorageOptions};

use crate::api::ProblemKind;
use crate::clock::Clock;
use crate::driver::{Clocks, Input, Output, Outputs};
use crate::membership::{Identity, Profile, Signer};
use crate::node::{Node, Startup};
use crate::random::Random;
use crate::settings::{Addresses, Resources, Role, Settings, StartError};

/// The most inputs that are queued while the disk is being recovered, which takes one sync.
const MAX_QUEUED_INPUTS: usize = 4096;
/// A power cut could undo a recovered group that no sync has confirmed, so the node does not start until that sync
/// succeeds or has kept failing for this long. After that, letting the backlog drain matters more.
const CONFIRM_TIMEOUT: Duration = Duration::from_secs(30);

/// [`open`](Provider::open) it, [`start`](Provider::start) it, and then for ever: [`handle`](Provider::handle) any
/// inputs, [`turn`](Provider::turn), [`poll`](Provider::poll) until `None`, and wait for an input or the
/// [`deadline`](Provider::deadline).
pub struct Provider {
    startup: Startup,
    clock: Clock,
    random: Random,
    state: State,
    has_turned: bool,
    /// The provider is recovering, and keeps trying to sync the last group that it found in the journal.
    awaits_disk: bool,
    queued_inputs: VecDeque<Input>,
    outputs: Outputs,
}

enum State {
    Recovering(Box<Storage>),
    Running(Box<Node>),
    /// The journal has failed. The disk is read again once the syncs under way have ended.
    Broken(Box<Storage>),
    Ended,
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
        let is_core = identity.role() == Role::Core;
        let profile = Profile {
            identity,
            signer,
            addresses: Addresses::default(),
            parent: settings.parent.clone(),
            instance: random.number(),
        };
        let mut provider = Provider {
            startup: Startup {
                settings,
                profile,
                registry_share: Vec::new(),
                recovery_warnings: Vec::new(),
                rollback: None,
            },
            clock: Clock::resume(storage.clock(), clocks, is_core),
            random,
            state: State::Recovering(Box::new(storage)),
            has_turned: false,
            awaits_disk: false,
            queued_inputs: VecDeque::new(),
            outputs: Outputs::default(),
        };
        provider.on_recovered(recovery);
        Ok(provider)
    }

    fn on_recovered(&mut self, recovery: Recovery) {
        self.startup.rollback = recovery.rollback;
        for note in recovery.notes {
            tracing::warn!("{note}");
            if !self.startup.recovery_warnings.contains(&note) {
                self.startup.recovery_warnings.push(note);
            }
        }
    }

    pub fn name(&self) -> &ProviderName {
        self.startup.profile.identity.name()
    }

    pub fn role(&self) -> Role {
        self.startup.profile.identity.role()
    }

    /// Restores one value that an [`Output::Share`] of an earlier run held. Call it before the first turn.
    pub fn restore_share(&mut self, value: &[u8]) {
        self.startup.registry_share.push(value.to_vec());
    }

    pub fn start(&mut self, addresses: Addresses) {
        self.startup.profile.addresses = addresses;
    }

    pub fn handle(&mut self, clocks: Clocks, input: Input) {
        match (&mut self.state, input) {
            (State::Running(node), input) => {
                if let Err(failure) = node.handle(self.clock.read(clocks), input, &mut self.clock) {
                    self.on_journal_failure(&failure);
                }
            }
            (State::Recovering(storage) | State::Broken(storage), Input::Synced { lane, result }) => {
                // A failure here leaves the storage failing, which the node then sees for itself.
                drop(storage.on_synced(lane, result));
            }
            (State::Ended, input) => self.refuse(input),
            (_, input) if self.queued_inputs.len() >= MAX_QUEUED_INPUTS && !matches!(input, Input::Stop) => {
                self.refuse(input)
            }
            (_, input) => self.queued_inputs.push_back(input),
        }
    }

    fn refuse(&mut self, input: Input) {
        match input {
            Input::Request { id, .. } => {
                let result =
                    Err(ProblemKind::Unavailable.because("the node is starting or stopping; try again in a moment"));
                self.outputs.push(Output::Reply { id, result });
            }
            Input::Connected { connection, .. } | Input::Received { connection, .. } => {
                self.outputs.push(Output::Close { connection });
                self.queued_inputs
                    .retain(|input| !matches!(input, Input::Connected { connection: same, .. } if *same == connection));
            }
            _ => {}
        }
    }

    pub fn turn(&mut self, clocks: Clocks) {
        self.has_turned = true;
        self.awaits_disk = matches!(&self.state, State::Recovering(storage) if storage.has_unconfirmed_group())
            && clocks.uptime < CONFIRM_TIMEOUT;
        if self.awaits_disk
            && let Some(stop) = self.queued_inputs.iter().position(|input| matches!(input, Input::Stop))
        {
            // The stop goes first, so that no request is answered from the unconfirmed group.
            self.queued_inputs.remove(stop);
            self.queued_inputs.push_front(Input::Stop);
            self.awaits_disk = false;
        }
        let state = std::mem::replace(&mut self.state, State::Ended);
        self.state = match state {
            State::Broken(storage) if !storage.is_syncing() => match storage.reopen(self.random.number()) {
                Ok((storage, recovery)) => {
                    self.on_recovered(recovery);
                    State::Recovering(Box::new(storage))
                }
                Err(error) => self.give_up(&error),
            },
            State::Recovering(storage) if !storage.is_recovering() && !self.awaits_disk => {
                match Node::load(&mut self.startup, *storage, Random::new(self.random.bytes()), self.clock.read(clocks))
                {
                    Ok(node) => State::Running(Box::new(node)),
                    Err(error) => self.give_up(&format!("the data directory cannot be read by this version: {error}")),
                }
            }
            state => state,
        };
        while matches!(self.state, State::Running(_))
            && let Some(input) = self.queued_inputs.pop_front()
        {
            self.handle(clocks, input);
        }
        match &mut self.state {
            State::Running(node) => {
                if let Err(failure) = node.turn(self.clock.read(clocks)) {
                    self.on_journal_failure(&failure);
                }
            }
            State::Recovering(storage) => {
                if self.awaits_disk && storage.is_failing() {
                    storage.flush(self.clock.read(clocks).time).expect("a storage that is failing only tries again");
                }
                self.outputs.extend(std::iter::from_fn(|| storage.poll_sync()).map(Output::Sync))
            }
            State::Broken(_) | State::Ended => {}
        }
    }

    fn give_up(&mut self, reason: &dyn std::fmt::Display) -> State {
        self.outputs.push(Output::Fatal(reason.to_string()));
        State::Ended
    }

    fn on_journal_failure(&mut self, failure: &dyn std::fmt::Display) {
        tracing::error!("{failure}; nothing more is accepted until the disk works again");
        let state = std::mem::replace(&mut self.state, State::Ended);
        let State::Running(node) = state else { unreachable!("only a running node writes to the journal") };
        let storage = node.dismantle(&mut self.startup, &mut self.outputs, &mut self.queued_inputs);
        self.state = State::Broken(Box::new(storage));
    }

    pub fn poll(&mut self) -> Option<Output> {
        self.outputs.pop().or_else(|| if let State::Running(node) = &mut self.state { node.poll() } else { None })
    }

    /// Panics if the provider's parts disagree with each other. Call it only after a [`turn`](Provider::turn). Its cost
    /// is bounded, so an emulator can call it after every turn.
    pub fn check_invariants(&self) {
        if let State::Running(node) = &self.state {
            node.check_invariants();
        }
    }

    /// The uptime at which to take another turn, even if no input has come.
    pub fn deadline(&self) -> Duration {
        let time = match &self.state {
            State::Running(node) => node.deadline(),
            State::Broken(storage) if !storage.is_syncing() => Time::ZERO,
            State::Recovering(storage) if self.awaits_disk && storage.is_failing() => {
                storage.deadline().unwrap_or(Time::NEVER)
            }
            State::Recovering(storage) if !storage.is_recovering() || !self.has_turned => Time::ZERO,
            State::Broken(_) | State::Recovering(_) | State::Ended => Time::NEVER,
        };
        // A driver adds this to a moment of its own, which must not overflow.
        const FARTHEST: Duration = Duration::from_secs(100 * 365 * 24 * 60 * 60);
        self.clock.uptime_at(time).min(FARTHEST)
    }
}
