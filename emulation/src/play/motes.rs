//! A simulated mote network's serial line, read as a proxy reads it.

use hourglass_sensor_proxies::mote::{Event, Layouts, MoteSession, Platform, Protocol, SimulatedNetwork, Simulation};

pub(super) struct Motes {
    network: SimulatedNetwork,
    dialogue: MoteSession,
}

impl Motes {
    pub(super) fn new(simulation: Simulation, seed: u64) -> Motes {
        let dialogue =
            MoteSession::new(Protocol::Frames, Some(Platform::TELOSB), simulation.sensor, Layouts::default());
        Motes { network: SimulatedNetwork::new(Simulation { seed, ..simulation }), dialogue }
    }

    pub(super) fn next_reading(&mut self) -> Option<String> {
        loop {
            match self.dialogue.poll() {
                Some(Event::Item(item)) => return Some(item.json),
                Some(_) => {}
                None => self.dialogue.feed(self.network.deadline(), &self.network.step()).ok()?,
            }
        }
    }
}
