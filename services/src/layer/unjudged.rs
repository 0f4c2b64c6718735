//! Warning a circuit of the items that its filters could not judge. The source counts them, and tells the sink.

use std::time::Duration;

use hourglass_model::time::Time;
use hourglass_model::{CircuitId, FlowId, ProviderName};

use super::select::Tallies;
use super::{Event, ServiceLayer};
use crate::flow::{Signal, Tally};

/// A count that keeps rising is sent no more often than this.
const INTERVAL: Duration = Duration::from_secs(10);

/// A feed's count. It is not kept through a restart.
#[derive(Default)]
pub(super) struct Unjudged {
    tally: Tally,
    /// Items before this position may be read again, and are not counted again.
    counted_to: u64,
    /// What was last sent, on which handle, and when.
    sent: Option<(Tally, u32, Time)>,
}

impl Unjudged {
    fn add(&mut self, tally: &Tally, end: u64) {
        if end > self.counted_to {
            self.tally.add(tally);
            self.counted_to = end;
        }
    }

    /// When the receiver is to be sent the count, if it lacks it.
    fn due(&self, handle: u32) -> Option<Time> {
        let report = self.tally.report();
        match self.sent.as_ref().filter(|(_, own, _)| *own == handle) {
            Some((sent, _, at)) => (*sent != report).then_some(*at + INTERVAL),
            None => (report != Tally::default()).then_some(Time::ZERO),
        }
    }
}

impl ServiceLayer {
    /// The flows' filters have run on the items before `end`.
    pub(super) fn count_unjudged(&mut self, flows: &[FlowId], tallies: &Tallies, end: u64) {
        for flow in flows {
            let feed = self.feeds.get_mut(flow).expect("only a feed's filters are run");
            tallies.get(&feed.sieve).into_iter().for_each(|tally| feed.unjudged.add(tally, end));
            self.send_unjudged(*flow);
        }
    }

    pub(super) fn send_unjudged(&mut self, flow: FlowId) {
        let (Some(tap), Some(feed)) = (self.taps.get(&flow), self.feeds.get_mut(&flow)) else { return };
        let Some(due) = feed.unjudged.due(tap.handle) else { return };
        if due > self.now.time && tap.next < feed.progress.end() {
            return self.flow_timers.ring_by(&flow, due);
        }
        let (tally, handle) = (feed.unjudged.tally.report(), tap.handle);
        feed.unjudged.sent = Some((tally.clone(), handle, self.now.time));
        self.signal(&tap.peer.clone(), Signal::Unjudged { handle, tally });
    }

    pub(super) fn on_unjudged(&mut self, peer: &ProviderName, handle: u32, tally: Tally) {
        let Some(flow) = self.intake_at(peer, handle) else { return };
        let intake = self.intakes.get_mut(&flow).expect("it was just found");
        intake.unjudged = Some(Box::new(tally));
        match intake.target() {
            Some(_) => self.events.push_back(Event::WarningsChanged(flow.circuit)),
            None => self.pass_on_unjudged(flow),
        }
    }

    pub(super) fn pass_on_unjudged(&mut self, flow: FlowId) {
        if let Some((tap, tally)) = self.taps.get(&flow).zip(self.intakes.get(&flow).and_then(|it| it.unjudged.clone()))
        {
            self.signal(&tap.peer.clone(), Signal::Unjudged { handle: tap.handle, tally: *tally });
        }
    }

    pub(super) fn filter_warnings(&self, circuit: CircuitId) -> Vec<String> {
        let sinks = self.intakes.range(circuit.flows()).map(|(_, intake)| intake).filter(|it| it.target().is_some());
        let mut total = Tally::default();
        sinks.filter_map(|intake| intake.unjudged.as_deref()).for_each(|tally| total.add(tally));
        total.warnings()
    }
}
