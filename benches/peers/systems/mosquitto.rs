//! Mosquitto: an edge broker that is bridged at QoS 1 to a core broker. An acknowledgement means "in memory".

use std::fs;
use std::path::PathBuf;
use std::process::Command;

use super::Running;
use super::mqtt::{Mqtt, PORT};
use crate::Outcome;
use crate::network::{CORE, Host, Network};
use crate::process::{Server, scratch};

pub fn program() -> Outcome<PathBuf> {
    super::peer("mosquitto", "MOSQUITTO", "Install Debian's or conda-forge's package of that name")
}

pub fn start(network: Network) -> Outcome<Running> {
    let files = scratch()?;
    // Its default queue of 1,000 would drop a backlog. The bridge has the shortest keep-alive and retry that it takes.
    let both = format!(
        "user root\nallow_anonymous true\npersistence true\nmax_queued_messages 0\nmax_inflight_messages 1000\n\
         set_tcp_nodelay true\nlistener {PORT}\n"
    );
    let bridge = format!(
        "connection up\naddress {CORE}:{PORT}\ntopic readings out 1\ncleansession false\nkeepalive_interval 5\n\
         restart_timeout 1\nnotifications false\n"
    );
    let broker = |host: &Host, name: &str, more: &str| {
        let folder = files.path().join(name);
        fs::create_dir(&folder)?;
        fs::write(folder.join("conf"), format!("{both}{more}"))?;
        host.run(|| {
            Server::start(Command::new(program()?).args(["-c", "conf"]).current_dir(&folder), &folder.join("log"))
        })
    };
    let core = broker(&network.core, "core", "")?;
    let consumer = Box::new(network.core.run(Mqtt::subscribe)?);
    let edge = broker(&network.edge, "edge", &bridge)?;
    let producer = Box::new(network.edge.run(Mqtt::connect)?);
    let mut running = Running { producer, consumer, edge, core, network, files, next: 0 };
    running.carry(1).map(|()| running)
}
