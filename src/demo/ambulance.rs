//! An ambulance: a crew that publishes a patient's vital signs, and a road on which things go wrong.

use std::path::Path;
use std::time::{Duration, Instant};

use hourglass_client::{Announcement, Client};
use hourglass_emulation::real::{Direction, Node, Relay, vital_signs};

use super::DemoError;
use super::board::{Board, Link, Row};

pub(super) const SERVICE: &str = "monitor";
pub(super) const TOPIC: &str = "vitals";
/// Between a crew's requests.
const PUBLISH_PAUSE: Duration = Duration::from_millis(50);
/// How often the board is looked at during an outage, and so how exact its times are.
const WATCH_PAUSE: Duration = Duration::from_millis(5);

pub(super) const FLEET: [Plan; 4] = [
    Plan {
        name: "amb-1",
        recording: include_str!("../../examples/vitals/bidmc_25_Numerics.csv"),
        outage: Some(Outage { fault: Fault::Cut, from: 0.08, until: 0.40 }),
    },
    Plan {
        name: "amb-2",
        recording: include_str!("../../examples/vitals/bidmc_49_Numerics.csv"),
        outage: Some(Outage { fault: Fault::CutAndKill, from: 0.24, until: 0.76 }),
    },
    Plan {
        name: "amb-3",
        recording: include_str!("../../examples/vitals/bidmc_41_Numerics.csv"),
        outage: Some(Outage { fault: Fault::OneWayCut, from: 0.54, until: 0.88 }),
    },
    Plan { name: "amb-4", recording: include_str!("../../examples/vitals/bidmc_19_Numerics.csv"), outage: None },
];

pub(super) struct Plan {
    pub(super) name: &'static str,
    recording: &'static str,
    pub(super) outage: Option<Outage>,
}

/// Its times are shares of the replay. It lasts longer if the hospital has not yet noticed it.
#[derive(Clone, Copy)]
pub(super) struct Outage {
    pub(super) fault: Fault,
    from: f64,
    until: f64,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Fault {
    Cut,
    CutAndKill,
    /// Readings still arrive for a while, and their acknowledgements do not, so they are sent again.
    OneWayCut,
}

impl Fault {
    pub(super) fn name(self) -> &'static str {
        match self {
            Fault::Cut => "cut",
            Fault::CutAndKill => "cut and kill -9",
            Fault::OneWayCut => "one-way cut",
        }
    }
}

pub(super) struct Ambulance {
    pub(super) crew: Crew,
    pub(super) road: Road,
}

impl Ambulance {
    pub(super) fn start(index: usize, binary: &Path, hospital: &Node) -> Result<Ambulance, DemoError> {
        let relay = Relay::to(hospital.listen().expect("the hospital is a core"))?;
        let invite = hospital.client().invite_edge(FLEET[index].name)?;
        let node = Node::edge(binary, &["--join", &invite, &relay.flag()])?;
        let client = node.client();
        client.announce(SERVICE, &Announcement::new(TOPIC).lease_forever())?;
        let readings = vital_signs(FLEET[index].recording)?;
        Ok(Ambulance { crew: Crew { index, client, readings }, road: Road { index, node, relay } })
    }
}

pub(super) struct Crew {
    index: usize,
    client: Client,
    readings: Vec<String>,
}

impl Crew {
    /// Publishes each reading when it is due, ends the producer, and reports the backlog until all has arrived.
    pub(super) fn publish(&self, board: &Board) -> Result<(), DemoError> {
        let mut sent = 0;
        while sent < self.readings.len() {
            let share = board.elapsed().div_duration_f64(board.replay).min(1.0);
            let batch = &self.readings[sent..(share * self.readings.len() as f64) as usize];
            if !batch.is_empty() {
                // The key makes it safe to send again a request that the kill left unanswered.
                let (body, key) = (batch.join("\n"), format!("from-{sent}"));
                persist(board, || {
                    self.client.post_items(SERVICE, "application/x-ndjson", body.as_bytes(), Some(&key))
                })?;
                board.with_row(self.index, |row| row.account.accepted.extend_from_slice(batch));
                sent += batch.len();
            }
            board.pause(PUBLISH_PAUSE)?;
            self.report_backlog(board)?;
        }
        persist(board, || self.client.end_service(SERVICE))?;
        while self.report_backlog(board)? > 0 {
            board.pause(PUBLISH_PAUSE)?;
        }
        Ok(())
    }

    fn report_backlog(&self, board: &Board) -> Result<u64, DemoError> {
        let backlog = persist(board, || self.client.status())?.backlog_items;
        board.with_row(self.index, |row| (row.backlog, row.peak_backlog) = (backlog, row.peak_backlog.max(backlog)));
        Ok(backlog)
    }
}

/// Asks until the node is there to answer.
fn persist<T>(board: &Board, request: impl Fn() -> Result<T, hourglass_client::Error>) -> Result<T, DemoError> {
    loop {
        match request() {
            Err(error) if error.is_transient() => board.pause(PUBLISH_PAUSE)?,
            answer => return Ok(answer?),
        }
    }
}

pub(super) struct Road {
    index: usize,
    node: Node,
    relay: Relay,
}

impl Road {
    /// Stages this ambulance's outage, and times it as the hospital's application sees it.
    pub(super) fn drive(&mut self, board: &Board) -> Result<(), DemoError> {
        let Some(Outage { fault, from, until }) = FLEET[self.index].outage else { return Ok(()) };
        self.wait_for_share(board, from)?;
        self.wait_until(board, |row| !row.account.delivered.is_empty() && !row.is_disconnected)?;
        if fault == Fault::OneWayCut {
            self.relay.cut_one_way(Direction::Down);
            self.mark(board, Link::Cut, "link cut one way; it can send, but hears nothing");
        } else {
            self.relay.cut();
            self.mark(board, Link::Cut, "link cut; packets vanish, and neither end is told");
        }
        let noticed = self.wait_until(board, |row| row.is_disconnected)?;
        board.with_row(self.index, |row| row.noticed_after = Some(noticed));
        board.tell(self.index, format_args!("the hospital noticed, after {:.1} s", noticed.as_secs_f64()));

        if fault == Fault::CutAndKill {
            self.wait_for_share(board, from + (until - from) * 0.55)?;
            self.node.kill();
            let backlog = board.with_row(self.index, |row| row.backlog);
            self.mark(board, Link::Killed, &format!("node killed with -9, holding {backlog} readings"));
            self.wait_for_share(board, from + (until - from) * 0.75)?;
            self.node.restart()?;
            self.mark(board, Link::Cut, "node restarted, still cut off, and accepting again");
        }

        self.wait_for_share(board, until)?;
        let (before, backlog) = board.with_row(self.index, |row| (row.account.delivered.len(), row.backlog));
        self.relay.heal();
        self.mark(board, Link::Up, &format!("link healed, with {backlog} readings waiting"));
        let resumed = self.wait_until(board, |row| row.account.delivered.len() > before || row.has_ended)?;
        board.with_row(self.index, |row| row.resumed_after = Some(resumed));
        board.tell(self.index, format_args!("readings flow again, after {:.2} s", resumed.as_secs_f64()));
        Ok(())
    }

    fn mark(&self, board: &Board, link: Link, news: &str) {
        board.with_row(self.index, |row| row.link = link);
        board.tell(self.index, news);
    }

    fn wait_for_share(&self, board: &Board, share: f64) -> Result<(), DemoError> {
        self.wait_until(board, |_| board.elapsed() >= board.replay.mul_f64(share)).map(drop)
    }

    /// Gives how long it took.
    fn wait_until(&self, board: &Board, holds: impl Fn(&Row) -> bool) -> Result<Duration, DemoError> {
        let began = Instant::now();
        while !board.with_row(self.index, |row| holds(row)) {
            board.pause(WATCH_PAUSE)?;
        }
        Ok(began.elapsed())
    }
}
