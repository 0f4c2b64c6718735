//! A scenario's providers in a [`World`], and the requests that its applications make of them.

use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::time::Duration;

use hourglass_client::{Line, Service};
use hourglass_model::items::ItemsBuilder;
use hourglass_model::{LeaseTerm, PayloadKind, ProviderName, Timestamp, json_field};
use hourglass_provider::api::{
    Announcement, Answer, IdempotencyKey, Inbox, LineStyle, ProblemKind, Request, ServiceRole, SqlRights, StatusView,
};
use hourglass_storage::disk::Disk;

use super::World;
use super::changes::Backup;
use super::tasks::Tasks;
use crate::backend::{Backend, Change, Copies, Refusal, RefusalKind, Status, TaskSet};
use crate::network::HostId;
use crate::report::Placed;
use crate::scenario::{Circuit, Offer, ProviderId, Scenario};

/// Longer than any answer should take, a circuit's set-up included.
const PATIENCE: Duration = Duration::from_secs(60);

pub struct Simulation<'a> {
    pub(super) scenario: &'a Scenario,
    pub(super) tasks: Tasks,
    pub(super) backups: RefCell<BTreeMap<usize, Backup>>,
}

#[derive(Default)]
pub struct Reader {
    pub(super) after: Option<u64>,
    pub(super) log: Option<String>,
    /// Known from the first page.
    lease: Option<LeaseTerm>,
}

impl<'a> Simulation<'a> {
    /// The error names the provider that could not join.
    pub fn start(scenario: &'a Scenario, seed: u64) -> Result<Simulation<'a>, String> {
        let tasks = Tasks::new(World::on(scenario.network(seed), seed));
        let simulation = Simulation { scenario, tasks, backups: RefCell::default() };
        let outcome = Cell::new(Ok(()));
        simulation.tasks.run([async { outcome.set(simulation.start_providers().await) }].into_iter());
        outcome.into_inner().map(|()| simulation)
    }

    pub(super) async fn ask(&self, provider: ProviderId, request: Request) -> Result<Answer, Refusal> {
        let unanswered = || Refusal { kind: RefusalKind::Away, detail: format!("no answer came within {PATIENCE:?}") };
        self.ask_within(provider, request, PATIENCE).await.ok_or_else(unanswered)?
    }

    async fn ask_within(&self, host: HostId, request: Request, limit: Duration) -> Option<Result<Answer, Refusal>> {
        Some(self.tasks.ask(host, request, limit).await?.map_err(|problem| {
            let kind = match problem.kind {
                ProblemKind::Unavailable => RefusalKind::Away,
                ProblemKind::Full => RefusalKind::Full,
                ProblemKind::NotFound => RefusalKind::NotFound,
                ProblemKind::Conflict => RefusalKind::Conflict,
                ProblemKind::Gone => RefusalKind::Gone,
                _ => RefusalKind::Other,
            };
            Refusal { kind, detail: problem.detail }
        }))
    }

    pub(super) async fn full_status(&self, provider: ProviderId) -> Result<StatusView, Refusal> {
        let Answer::Status(status) = self.ask(provider, Request::Status).await? else { return Err(mismatched()) };
        Ok(*status)
    }

    /// Each request renews the lease, so a read that has waited for a third of the lease is sent again.
    pub(super) async fn lines(&self, host: HostId, inbox: Inbox, reader: &mut Reader) -> Result<Vec<Line>, Refusal> {
        loop {
            let limit = match reader.lease {
                Some(LeaseTerm::For(term)) => (term / 3).max(Duration::from_millis(10)),
                _ => Duration::MAX,
            };
            let after = reader.after;
            let log = reader.log.clone();
            let wait = reader.lease.is_some();
            let read = Request::Read { inbox: inbox.clone(), after, log, wait };
            let Some(answer) = self.ask_within(host, read, limit).await else { continue };
            let Answer::Page(page) = answer? else { return Err(mismatched()) };
            let mut text = Vec::new();
            page.write(LineStyle::Ndjson, &mut text);
            *reader = Reader { after: Some(page.through), log: Some(page.log), lease: Some(page.lease) };
            if !text.is_empty() || page.last {
                let lines = String::from_utf8_lossy(&text).lines().map(Line::parse).collect::<Result<_, _>>();
                return lines.map_err(|error| Refusal { kind: RefusalKind::Other, detail: error.to_string() });
            }
        }
    }
}

pub(super) fn mismatched() -> Refusal {
    Refusal { kind: RefusalKind::Other, detail: "the answer was to another question".to_owned() }
}

impl Backend for Simulation<'_> {
    type Reader = Reader;

    fn run_tasks(&self, tasks: &impl TaskSet) {
        self.tasks.run((0..tasks.count()).map(|task| tasks.run_task(task, self)));
    }

    fn begin(&self) -> Timestamp {
        let world = &mut *self.tasks.world.borrow_mut();
        world.zero = world.now;
        world.start_traces();
        world.wall()
    }

    fn now(&self) -> Duration {
        self.tasks.now() - self.tasks.world.borrow().zero
    }

    async fn sleep_until(&self, time: Duration) {
        let zero = self.tasks.world.borrow().zero;
        self.tasks.sleep_until(zero.saturating_add(time)).await;
    }

    async fn announce(&self, offer: &Offer, is_operator: bool) -> Result<(), Refusal> {
        let announcement = Announcement {
            topics: vec![offer.topic.clone()],
            predicates: offer.predicates.clone(),
            lease: Some(LeaseTerm::Forever),
            role: if is_operator { ServiceRole::Operator } else { ServiceRole::Producer },
            time_field: offer.time_field.map(str::to_owned),
            allow: offer.allow.clone(),
            ..Announcement::default()
        };
        self.ask(offer.provider, Request::Announce { name: offer.name.clone(), announcement }).await.map(drop)
    }

    async fn post(&self, offer: &Offer, readings: &[String], key: u64) -> Result<(), Refusal> {
        // On a real node the HTTP layer makes this check.
        let limit = self.tasks.world.borrow().hosts[offer.provider].settings.max_item_bytes;
        if readings.iter().any(|reading| reading.len() > limit) {
            return Err(Refusal { kind: RefusalKind::Other, detail: "a reading is over its max_item_size".to_owned() });
        }
        let mut items = ItemsBuilder::default();
        for reading in readings {
            let time = offer.time_field.and_then(|field| json_field(reading, field)?.parse().ok());
            items.push(PayloadKind::Json, time, reading.as_bytes());
        }
        // Alternate, so that the fault search covers both kinds of idempotency key.
        let is_numbered = offer.provider.is_multiple_of(2);
        let key = Some(IdempotencyKey { key: key.to_string().into(), fingerprint: 0, is_numbered });
        let request = Request::Accept { name: offer.name.clone(), batches: items.finish(), key };
        self.ask(offer.provider, request).await.map(drop)
    }

    async fn end(&self, offer: &Offer) -> Result<(), Refusal> {
        self.ask(offer.provider, Request::EndService { name: offer.name.clone() }).await.map(drop)
    }

    async fn operate(&self, offer: &Offer, service: impl Service + Clone) -> String {
        self.run_operator(offer, &service).await
    }

    async fn open(&self, circuit: &Circuit) -> Result<(), Refusal> {
        for program in circuit.modules.values() {
            self.ask(circuit.provider, Request::AddModule { file: program.binary.clone() }).await?;
        }
        let name = Some(circuit.name.clone());
        let hcdl = circuit.hcdl.clone().into();
        let request = match circuit.plan {
            Some(_) => Request::RunSql { name, circuit: hcdl, rights: SqlRights::ChangeViews },
            None => Request::OpenCircuit { name, circuit: hcdl },
        };
        self.ask(circuit.provider, request).await.map(drop)
    }

    async fn read(&self, circuit: &Circuit, reader: &mut Reader) -> Result<Vec<Line>, Refusal> {
        self.lines(circuit.provider, Inbox::Circuit(circuit.name.clone()), reader).await
    }

    async fn acknowledge(&self, circuit: &Circuit, reader: &Reader) -> Result<(), Refusal> {
        let offset = reader.after.unwrap_or_default();
        let log = reader.log.clone();
        self.ask(circuit.provider, Request::Ack { circuit: circuit.name.clone(), offset, log }).await.map(drop)
    }

    async fn delete(&self, circuit: &Circuit) -> Result<(), Refusal> {
        self.ask(circuit.provider, Request::DeleteCircuit { circuit: circuit.name.clone() }).await.map(drop)
    }

    async fn placement(&self, circuit: &Circuit) -> Result<Vec<Placed>, Refusal> {
        let request = Request::Circuit { circuit: circuit.name.clone() };
        let Answer::Circuit(view) = self.ask(circuit.provider, request).await? else { return Err(mismatched()) };
        let operators = view.operators.into_iter();
        Ok(operators.map(|it| Placed { id: it.id, kind: it.kind.into(), provider: it.provider.to_string() }).collect())
    }

    async fn move_operator(&self, circuit: &Circuit, operator: &str, to: &ProviderName) -> Result<(), Refusal> {
        let request = Request::Move { circuit: circuit.name.clone(), operator: operator.to_owned(), to: to.clone() };
        self.ask(circuit.provider, request).await.map(drop)
    }

    async fn drain(&self, core: ProviderId, provider: &ProviderName, is_draining: bool) -> Result<Copies, Refusal> {
        let request = Request::Drain { provider: provider.clone(), is_draining };
        let Answer::Drain(view) = self.ask(core, request).await? else { return Err(mismatched()) };
        Ok(view
            .operators
            .into_iter()
            .filter(|it| it.kind == "wasm")
            .map(|it| (it.manager.to_string(), it.name))
            .collect())
    }

    async fn status(&self, provider: ProviderId) -> Result<Status, Refusal> {
        let StatusView {
            backlog_items,
            backlog_age_s,
            relayed_items,
            relayed_age_s,
            unclaimed_items,
            peers,
            warnings,
            ..
        } = self.full_status(provider).await?;
        Ok(Status {
            backlog_items,
            relayed_items,
            longest_wait: backlog_age_s.max(relayed_age_s),
            unclaimed_items,
            is_connected: peers.iter().any(|peer| peer.connected),
            warnings,
        })
    }

    async fn circuit_state(&self, provider: ProviderId) -> Result<(usize, usize), Refusal> {
        let listings = Request::Services { topic: "$circuits".parse().ok(), conditions: Vec::new() };
        match (self.ask(provider, Request::Circuits).await?, self.ask(provider, listings).await?) {
            (Answer::Circuits(fragments), Answer::Services(listed)) => Ok((fragments.len(), listed.listings.len())),
            _ => Err(mismatched()),
        }
    }

    async fn change(&self, change: Change) -> Result<(), String> {
        self.make(change).await
    }

    fn files(&self, provider: ProviderId) -> Option<Vec<Vec<u8>>> {
        let mut disk = self.tasks.world.borrow().hosts[provider].disk.clone();
        let names = disk.list().ok()?;
        names.into_iter().map(|(name, length)| disk.read_at(&name, 0, length as usize).ok()).collect()
    }

    fn take_failures(&self) -> Vec<(ProviderId, String)> {
        let hosts = &mut self.tasks.world.borrow_mut().hosts;
        hosts.iter_mut().enumerate().filter_map(|(id, host)| Some((id, host.fatal.take()?))).collect()
    }

    fn carried(&self) -> BTreeMap<(HostId, HostId), u64> {
        self.tasks.world.borrow().network.carried().clone()
    }
}
