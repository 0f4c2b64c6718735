//! One provider with no peers, driven through its typed requests.

use std::time::Duration;

use hourglass_hcdl::{Circuit, Query, Selector};
use hourglass_model::items::{Items, ItemsBuilder};
use hourglass_model::{PayloadKind, ServiceName};
use hourglass_storage::memory_disk::MemoryDisk;

use crate::api::request::{self, SqlReply};
use crate::api::{Announcement, Answer, Checkpoint, Discard, Inbox, Problem, ProblemKind, SqlRights, TypedRequest};
use crate::testing::{WALL, name};
use crate::{Clocks, Input, Output, Provider, RequestId, Resources, Role, Scope, Settings};

struct Driver {
    provider: Provider,
    disk: MemoryDisk,
    uptime: Duration,
    next_request: u64,
    replies: Vec<(RequestId, Result<Answer, Problem>)>,
}

impl Driver {
    fn start() -> Driver {
        let disk = MemoryDisk::new();
        let resources = Resources { disk: Box::new(disk.clone()), secret_key: [1; 32], seed: [2; 32] };
        let clocks = Clocks { uptime: Duration::ZERO, wall: WALL };
        let provider = Provider::open(Settings::new(name("core")), resources, clocks).unwrap();
        Driver { provider, disk, uptime: Duration::ZERO, next_request: 0, replies: Vec::new() }
    }

    /// Gives the provider an input, and runs it for a second.
    fn handle(&mut self, input: Input) {
        let mut inputs = vec![input];
        for _ in 0..100 {
            self.uptime += Duration::from_millis(10);
            let clocks = Clocks { uptime: self.uptime, wall: WALL };
            for input in inputs.drain(..) {
                self.provider.handle(clocks, input);
            }
            self.provider.turn(clocks);
            self.provider.check_invariants();
            while let Some(output) = self.provider.poll() {
                match output {
                    Output::Sync(job) => inputs.push(Input::Synced { lane: job.lane, result: self.disk.sync(&job) }),
                    Output::Reply { id, result } => self.replies.push((id, result)),
                    _ => {}
                }
            }
        }
        assert!(inputs.is_empty(), "the provider is still syncing");
    }

    fn send(&mut self, request: impl TypedRequest) -> RequestId {
        self.next_request += 1;
        let id = RequestId(self.next_request);
        self.handle(Input::Request { id, request: request.into() });
        id
    }

    fn reply_to(&mut self, id: RequestId) -> Option<Result<Answer, Problem>> {
        self.replies.extract_if(.., |(of, _)| *of == id).next().map(|(_, result)| result)
    }

    fn ask<R: TypedRequest>(&mut self, request: R) -> R::Reply {
        let id = self.send(request);
        R::reply(self.reply_to(id).expect("no reply came").unwrap())
    }

    /// Announces `meter`, opens the circuit `audit` that reads it, and starts a read that waits for its next line.
    fn wait_for_a_reading(&mut self) -> RequestId {
        let announcement = Announcement { topics: vec!["power".parse().unwrap()], ..Announcement::default() };
        assert!(self.ask(request::Announce { name: meter(), announcement }).created);
        let selector = Selector { topic: "power".parse().ok(), ..Selector::default() };
        let circuit = Box::new(Circuit::of_producers(selector, None, None));
        assert!(self.ask(request::OpenCircuit { name: Some("audit".into()), circuit }).created);
        let read = |after, wait| request::Read { inbox: Inbox::Circuit("audit".into()), after, log: None, wait };
        let through = self.ask(read(None, false)).through;
        let id = self.send(read(Some(through), true));
        assert!(self.reply_to(id).is_none());
        id
    }
}

fn meter() -> ServiceName {
    "meter".parse().unwrap()
}

fn reading() -> Vec<Items> {
    let mut items = ItemsBuilder::default();
    items.push(PayloadKind::Json, None, b"{\"watts\":60}");
    items.finish()
}

#[test]
fn an_accepted_reading_wakes_the_read_that_waits_for_it() {
    let mut driver = Driver::start();
    let read = driver.wait_for_a_reading();
    assert_eq!(driver.ask(request::Accept { name: meter(), batches: reading(), key: None }), 1);

    let page = request::Read::reply(driver.reply_to(read).unwrap().unwrap());
    assert!(!page.is_empty());
    assert_eq!(driver.ask(request::Ack { circuit: "audit".into(), offset: page.through, log: None }), page.through);
}

#[test]
fn a_stop_refuses_the_read_that_waits() {
    let mut driver = Driver::start();
    let read = driver.wait_for_a_reading();
    driver.handle(Input::Stop);
    assert_eq!(driver.reply_to(read).unwrap().unwrap_err().kind, ProblemKind::Unavailable);
}

#[test]
fn requests_about_services_and_circuits_get_the_replies_that_their_types_name() {
    let mut driver = Driver::start();
    driver.wait_for_a_reading();
    let audit = || "audit".to_owned();
    assert_eq!(driver.ask(request::Service { name: meter() }).name, meter());
    assert_eq!(driver.ask(request::Services { topic: None, conditions: Vec::new() }).listings.len(), 1);
    assert_eq!(driver.ask(request::Circuits).len(), 1);
    let id = driver.ask(request::Circuit { circuit: audit() }).id;
    assert_eq!(driver.ask(request::RenewCircuit { circuit: audit() }).id, id);
    driver.ask(request::RenewService { name: meter() });
    driver.ask(request::EndCircuit { circuit: audit() });
    driver.ask(request::DeleteCircuit { circuit: audit() });
    driver.ask(request::EndService { name: meter() });

    let sql = |text: &str| request::RunSql {
        name: None,
        circuit: Box::new(Circuit::of_query(Query { sql: text.into(), ..Query::default() })),
        rights: SqlRights::ChangeViews,
    };
    let created = driver.ask(sql("CREATE VIEW high AS SELECT * FROM power WHERE watts > 50"));
    assert!(matches!(created, SqlReply::Views { is_changed: true, .. }));
    assert!(matches!(driver.ask(sql("SELECT * FROM high")), SqlReply::Opened(_)));
}

#[test]
fn requests_of_admins_and_proxies_get_the_replies_that_their_types_name() {
    let mut driver = Driver::start();
    driver.ask(request::Readiness);
    let invite: crate::Invite = driver.ask(request::Invite { name: name("edge"), role: Role::Edge }).parse().unwrap();
    assert_eq!(driver.ask(request::Network), invite.network);
    driver.ask(request::Revoke { name: name("edge") });
    driver.ask(request::CreateToken { name: "ci".into(), scopes: [Scope::Read].into() });
    assert_eq!(driver.ask(request::Tokens).len(), 1);
    driver.ask(request::RevokeToken { name: "ci".into() });
    assert!(driver.ask(request::Drain { provider: name("core"), is_draining: true }).draining);
    assert!(driver.ask(request::Modules).is_empty());

    driver
        .ask(request::SaveCheckpoints { checkpoints: vec![Checkpoint { key: b"a".into(), value: Some(b"1".into()) }] });
    assert_eq!(driver.ask(request::Checkpoints { prefix: Vec::new() }), [(b"a".into(), b"1".into())]);
    assert!(driver.ask(request::Append { appends: Vec::new(), max_producers: 1 }).is_empty());
    assert!(driver.ask(request::Terms { name: None }).is_empty());
    assert_eq!(driver.ask(request::Tags { max_producers: 1 }).used, 0);
    driver.ask(request::Reject { batches: reading(), checkpoints: Vec::new() });
    driver.ask(Discard::new("log", "bad line", Some(2)));
    driver.ask(request::Warn { subject: "log".into(), message: Some("no such file".into()) });
    let status = driver.ask(request::Status);
    assert_eq!((status.rejected_items, status.discarded_items), (1, 2));
    assert!(status.warnings.contains(&"log: no such file".to_owned()));
}
