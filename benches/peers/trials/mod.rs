//! Each trial starts its systems afresh, one at a time, and adds its rows to the table.

pub mod backlog;
pub mod bytes;
pub mod limits;
pub mod registry;
pub mod scale;
pub mod slow_disk;
pub mod slow_link;
pub mod speed;
pub mod tracking;

use std::time::Instant;

use crate::Outcome;
use crate::network::Network;
use crate::systems::hourglass::{self, Setup};
use crate::systems::nats::{self, Tuning};
use crate::systems::{Running, mosquitto};

#[derive(Clone, Copy)]
enum System {
    Hourglass(Setup<'static>),
    Nats(Tuning),
    Mosquitto,
}

const HOURGLASS: System = System::Hourglass(Setup { is_over_mqtt: false, circuit: "", wrapper: &[] });

impl System {
    fn start(self) -> Outcome<Running> {
        self.start_on(Network::direct(false)?)
    }

    fn start_metered(self) -> Outcome<Running> {
        self.start_on(Network::direct(true)?)
    }

    fn start_on(self, network: Network) -> Outcome<Running> {
        match self {
            System::Hourglass(setup) => hourglass::start(network, setup),
            System::Nats(tuning) => nats::start(network, tuning),
            System::Mosquitto => mosquitto::start(network),
        }
    }
}

fn seconds(work: impl FnOnce() -> Outcome<()>) -> Outcome<f64> {
    let start = Instant::now();
    work().map(|()| start.elapsed().as_secs_f64())
}

/// From publishing one reading to having read it, in milliseconds.
fn one_reading(running: &mut Running) -> Outcome<f64> {
    let number = running.take(1);
    Ok(1e3 * seconds(|| running.producer.publish(number.clone()).and_then(|()| running.consumer.expect(number)))?)
}
