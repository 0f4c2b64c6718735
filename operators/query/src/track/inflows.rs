//! The flows into a site or the coordinator, and which producers they vouch for.
//!
//! A site that is cut off is as silent as one whose prediction holds. So a producer counts as present only while each
//! link on its way has a heartbeat, and has delivered what was waiting when it came up.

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
    is_level: bool,
    has_ended: bool,
    /// Of the site's last message, unless one before it never came.
    serial: Option<u64>,
    expected: BTreeSet<Endpoint>,
    words: BTreeMap<Endpoint, Presence>,
}

impl Inflow {
    fn presence(&self, producer: &Endpoint) -> Presence {
        let own = if self.is_from_site { Presence::Missing } else { Presence::Present };
        match self.words.get(producer).copied().unwrap_or(own) {
            _ if self.has_ended => Presence::Ended,
            // One that had ended may have begun again, out of sight.
            _ if !self.is_level => Presence::Missing,
            word => word,
        }
    }
}

impl Inflows {
    /// Takes news of a flow, and gives whether anything changed.
    pub(super) fn update(&mut self, input: &Input) -> bool {
        let mut set = |flow: &u64, flag: fn(&mut Inflow) -> &mut bool, value: bool| {
            self.0.get_mut(flow).is_some_and(|flow| std::mem::replace(flag(flow), value) != value)
        };
        match input {
            Input::Reach { flow, reachable: false } => set(flow, |flow| &mut flow.is_level, false),
            Input::Level { flow } => set(flow, |flow| &mut flow.is_level, true),
            Input::Ended { flow } => set(flow, |flow| &mut flow.has_ended, true),
            Input::Gone { flow } => self.0.remove(flow).is_some(),
            Input::Expect { flow, input, producers, is_merged } => {
                let (is_new, expected) = (!self.0.contains_key(flow), BTreeSet::from_iter(producers.iter().cloned()));
                let fresh = || Inflow { input: *input, is_from_site: *is_merged, ..Inflow::default() };
                let flow = self.0.entry(*flow).or_insert_with(fresh);
                if !is_new && flow.expected == expected {
                    return false;
                }
                // A word may come before its producer is expected, or expected again.
                if flow.words.len() > expected.len() + MAX_DEPARTED {
                    flow.words.retain(|name, word| *word != Presence::Ended || expected.contains(name));
                }
                flow.expected = expected;
                true
            }
            _ => false,
        }
    }

    /// Gives whether a producer's presence may have changed, and the flow's input unless the message is of no use.
    /// After a gap, none is until the site starts afresh.
    pub(super) fn hear(&mut self, flow: u64, message: &mut Message) -> (bool, Option<u32>) {
        let Some(flow) = self.0.get_mut(&flow) else { return (false, None) };
        let follows = !message.is_afresh && message.serial == flow.serial.map(|serial| serial.wrapping_add(1));
        let changed = std::mem::take(&mut flow.has_ended) || !follows || !message.words.is_empty();
        if !follows {
            (flow.serial, flow.words) = Default::default();
        }
        if !follows && !message.is_afresh {
            return (changed, None);
        }
        flow.serial = message.serial;
        flow.words.extend(message.words.drain(..));
        (changed, Some(flow.input))
    }

    /// Of a producer with several flows, the worst.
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

    /// How many providers the producers are at.
    pub(super) fn sites(&self) -> usize {
        BTreeSet::from_iter(self.0.values().flat_map(|flow| &flow.expected).map(|producer| &producer.provider)).len()
    }
}
