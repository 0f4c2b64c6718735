//! The flows into a site or the coordinator, and which producers are present behind them.
//!
//! A site that is cut off is as silent as one whose prediction holds. So a producer counts as present only while each
//! link on its path has a heartbeat, and has caught up since it came up.

use std::collections::{BTreeMap, BTreeSet};

use hourglass_model::Endpoint;
use hourglass_model::operator::Input;
use serde::{Deserialize, Serialize};

use super::message::{Message, Presence};
use crate::engine::MAX_DEPARTED;

#[derive(Default, Serialize, Deserialize)]
pub(super) struct Inflows(BTreeMap<u64, Inflow>);

#[derive(Default, Serialize, Deserialize)]
struct Inflow {
    input: u32,
    is_from_site: bool,
    #[serde(rename = "is_level")]
    is_caught_up: bool,
    has_ended: bool,
    /// The serial number of the site's last message, or `None` after a gap in the numbers.
    serial: Option<u64>,
    expected: BTreeSet<Endpoint>,
    #[serde(rename = "words")]
    presences: BTreeMap<Endpoint, Presence>,
}

impl Inflow {
    fn presence(&self, producer: &Endpoint) -> Presence {
        let own = if self.is_from_site { Presence::Missing } else { Presence::Present };
        match self.presences.get(producer).copied().unwrap_or(own) {
            _ if self.has_ended => Presence::Ended,
            // This applies even to a producer that had ended, since it may have restarted meanwhile.
            _ if !self.is_caught_up => Presence::Missing,
            presence => presence,
        }
    }
}

impl Inflows {
    /// Applies a change in a flow's state, and returns whether anything changed.
    pub(super) fn update(&mut self, input: &Input) -> bool {
        let mut set = |flow: &u64, flag: fn(&mut Inflow) -> &mut bool, value: bool| {
            let Some(flag) = self.0.get_mut(flow).map(flag) else { return false };
            let has_changed = *flag != value;
            *flag = value;
            has_changed
        };
        match input {
            Input::Reachability { flow, reachable: false } => set(flow, |flow| &mut flow.is_caught_up, false),
            Input::CaughtUp { flow } => set(flow, |flow| &mut flow.is_caught_up, true),
            Input::Ended { flow } => set(flow, |flow| &mut flow.has_ended, true),
            Input::Gone { flow } => self.0.remove(flow).is_some(),
            Input::Expect { flow, input, producers, is_merged } => {
                let is_new = !self.0.contains_key(flow);
                let expected = BTreeSet::from_iter(producers.iter().cloned());
                let fresh = || Inflow { input: *input, is_from_site: *is_merged, ..Inflow::default() };
                let flow = self.0.entry(*flow).or_insert_with(fresh);
                if !is_new && flow.expected == expected {
                    return false;
                }
                // Keep the presence of producers that are not expected, up to a limit, since it may arrive before they
                // are.
                if flow.presences.len() > expected.len() + MAX_DEPARTED {
                    flow.presences.retain(|name, presence| *presence != Presence::Ended || expected.contains(name));
                }
                flow.expected = expected;
                true
            }
            _ => false,
        }
    }

    /// Returns whether a producer's presence may have changed, and the flow's input number unless the message must be
    /// ignored. After a gap in the serial numbers, every message is ignored until the site resets.
    pub(super) fn receive(&mut self, flow: u64, message: &mut Message) -> (bool, Option<u32>) {
        let Some(flow) = self.0.get_mut(&flow) else { return (false, None) };
        let follows = !message.is_reset && message.serial == flow.serial.map(|serial| serial.wrapping_add(1));
        let changed = std::mem::take(&mut flow.has_ended) || !follows || !message.presences.is_empty();
        if !follows {
            flow.serial = Default::default();
            flow.presences = Default::default();
        }
        if !follows && !message.is_reset {
            return (changed, None);
        }
        flow.serial = message.serial;
        flow.presences.extend(message.presences.drain(..));
        (changed, Some(flow.input))
    }

    /// Each producer's presence. For a producer with several flows, the worst counts.
    pub(super) fn presences(&self) -> BTreeMap<Endpoint, Presence> {
        let mut presences = BTreeMap::new();
        for flow in self.0.values() {
            for producer in &flow.expected {
                let worst = presences.entry(producer.clone()).or_insert(Presence::Ended);
                *worst = flow.presence(producer).min(*worst);
            }
        }
        presences
    }

    /// The number of providers that have these producers.
    pub(super) fn sites(&self) -> usize {
        BTreeSet::from_iter(self.0.values().flat_map(|flow| &flow.expected).map(|producer| &producer.provider)).len()
    }
}
