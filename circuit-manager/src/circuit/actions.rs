//! What a circuit asks its manager to do.

use std::collections::VecDeque;

use hourglass_model::time::Time;
use hourglass_model::{ProviderName, ServiceName};
use hourglass_registry::{Listing, Query};

use crate::{Event, Order};

pub(crate) enum Action {
    /// Pass this on to the provider.
    Emit(Event),
    Registry(RegistryAction),
    /// Tick the circuit at this time, unless a tick is due sooner.
    WakeBy(Time),
    CancelWake,
    /// Tick the circuit in the manager's current or next run.
    WakeNow,
    /// Tick the circuit once its assignments no longer wait for the disk.
    WakeWhenSynced,
    /// The circuit has been deleted. This is its last action.
    Forget,
}

pub(crate) enum RegistryAction {
    /// The need has no lookup yet. With `watch`, the lookup goes on finding services as they are announced.
    Lookup {
        need: usize,
        query: Query,
        watch: bool,
    },
    /// Cancel the need's lookup, if it has one.
    CancelLookup(usize),
    Announce(Box<Listing>),
    Withdraw(ServiceName),
}

/// The actions that the manager has yet to carry out, in order.
#[derive(Default)]
pub(super) struct Actions(VecDeque<Action>);

impl Actions {
    pub(super) fn push(&mut self, action: Action) {
        self.0.push_back(action);
    }

    pub(super) fn pop(&mut self) -> Option<Action> {
        self.0.pop_front()
    }

    pub(super) fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub(super) fn emit(&mut self, event: Event) {
        self.push(Action::Emit(event));
    }

    pub(super) fn order(&mut self, to: ProviderName, order: Order) {
        self.emit(Event::Order { to, order });
    }

    pub(super) fn registry(&mut self, action: RegistryAction) {
        self.push(Action::Registry(action));
    }

    pub(super) fn wake_by(&mut self, time: Time) {
        self.push(Action::WakeBy(time));
    }

    pub(super) fn wake_now(&mut self) {
        self.push(Action::WakeNow);
    }
}
