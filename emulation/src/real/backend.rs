//! The [`Backend`] of real nodes, which are used as any application uses them: through the `client` crate.

use std::collections::BTreeMap;
use std::time::Duration;

use hourglass_client::{Announcement, CircuitState, Client, Error, Line, Lines, Position, Runner, Service, SqlAnswer};
use hourglass_hcdl::NodeKind;
use hourglass_model::{ProviderName, Timestamp, format_duration};
use serde_json::json;

use super::lock;
use super::processes::{PAUSE, Processes};
use crate::backend::{Backend, Change, Copies, Refusal, Status, TaskSet};
use crate::network::HostId;
use crate::report::Placed;
use crate::scenario::{Circuit, Offer, ProviderId};

#[derive(Default)]
pub struct Reader {
    position: Position,
    stream: Option<Lines>,
}

impl Reader {
    /// Returns no lines if the stream has ended.
    fn read(&mut self, client: &Client, circuit: &str) -> Result<Vec<Line>, Error> {
        let mut stream = self.stream.take().map_or_else(|| client.items(circuit, &self.position), Ok)?;
        let mut lines = Vec::new();
        while lines.is_empty() || stream.has_buffered() {
            let Some(line) = stream.next() else { return Ok(lines) };
            lines.push(line?);
        }
        self.position = stream.reached().clone();
        self.stream = Some(stream);
        Ok(lines)
    }
}

impl Backend for Processes {
    type Reader = Reader;

    fn run_tasks(&self, tasks: &impl TaskSet) {
        self.threads.run(tasks.count(), async |task| {
            tasks.run_task(task, self).await;
            task == 0
        });
    }

    fn begin(&self) -> Timestamp {
        self.fabric.network(|network, now| network.start_traces(now));
        self.threads.begin();
        std::time::SystemTime::now().into()
    }

    fn now(&self) -> Duration {
        self.threads.now()
    }

    async fn sleep_until(&self, time: Duration) {
        self.threads.sleep_until(time).await;
    }

    async fn announce(&self, offer: &Offer, is_operator: bool) -> Result<(), Refusal> {
        let announcement = if is_operator { announcement(offer).operator() } else { announcement(offer) };
        self.call(offer.provider, |client| client.announce(offer.name.as_str(), &announcement)).await.map(drop)
    }

    async fn post(&self, offer: &Offer, readings: &[String], key: u64) -> Result<(), Refusal> {
        let name = offer.name.as_str();
        let body = readings.join("\n");
        let key = key.to_string();
        let post = |client: &Client| client.post_items(name, "application/x-ndjson", body.as_bytes(), Some(&key));
        self.call(offer.provider, post).await.map(drop)
    }

    async fn end(&self, offer: &Offer) -> Result<(), Refusal> {
        self.call(offer.provider, |client| client.end_service(offer.name.as_str())).await
    }

    async fn operate(&self, offer: &Offer, service: impl Service + Clone) -> String {
        let client = self.threads.client(self.api(offer.provider));
        loop {
            let runner = Runner::new(&client, offer.name.as_str(), announcement(offer), service.clone());
            self.threads.watch(runner.stopper());
            match runner.run() {
                Err(Error::Service(cause)) => return cause.to_string(),
                Err(Error::Json(cause)) => return format!("its state cannot be saved: {cause}"),
                // A runner gives up on a node that is rolled back repeatedly.
                _ => self.threads.sleep(PAUSE).await,
            }
        }
    }

    async fn open(&self, circuit: &Circuit) -> Result<(), Refusal> {
        if let Some(NodeKind::Query(query)) = circuit.hcdl.nodes().next().map(|node| &node.kind) {
            let durations = [
                ("lateness", query.lateness),
                ("idle", query.idle),
                ("max_wait", query.max_wait),
                ("revise", query.revise),
            ];
            let durations = durations.map(|(key, duration)| (key, duration.map(format_duration).unwrap_or_default()));
            let parameters = durations.iter().map(|(key, text)| (*key, text.as_str()));
            let parameters = Vec::from_iter(parameters.chain([("from", "start"), ("wait", "true")]));
            let run = |client: &Client| client.run_sql(Some(&circuit.name), &query.sql, &parameters);
            if let SqlAnswer::Circuit(opened) = self.call(circuit.provider, run).await? {
                lock(&self.opened).insert(opened.id);
            }
            return Ok(());
        }
        for program in circuit.modules.values() {
            self.call(circuit.provider, |client| client.add_module(&program.binary)).await?;
        }
        let hcdl = circuit.hcdl.to_string();
        let opened = self.call(circuit.provider, |client| client.put_circuit(&circuit.name, &hcdl)).await?;
        lock(&self.opened).insert(opened.id);
        Ok(())
    }

    async fn read(&self, circuit: &Circuit, reader: &mut Reader) -> Result<Vec<Line>, Refusal> {
        loop {
            let lines = self.call(circuit.provider, |client| reader.read(client, &circuit.name)).await?;
            if !lines.is_empty() {
                return Ok(lines);
            }
            if self.call(circuit.provider, |client| client.circuit(&circuit.name)).await?.state
                == CircuitState::Complete
            {
                // The circuit may have completed, with more lines, since the stream ended.
                return self.call(circuit.provider, |client| reader.read(client, &circuit.name)).await;
            }
            // A stream ends without saying why. Asking again gets the refusal, if there is one.
            self.threads.sleep(PAUSE).await;
        }
    }

    async fn acknowledge(&self, circuit: &Circuit, reader: &Reader) -> Result<(), Refusal> {
        self.call(circuit.provider, |client| client.ack(&circuit.name, &reader.position)).await.map(drop)
    }

    async fn delete(&self, circuit: &Circuit) -> Result<(), Refusal> {
        self.call(circuit.provider, |client| client.delete_circuit(&circuit.name)).await
    }

    async fn placement(&self, circuit: &Circuit) -> Result<Vec<Placed>, Refusal> {
        let operators = self.call(circuit.provider, |client| client.circuit(&circuit.name)).await?.operators;
        Ok(operators.into_iter().map(|it| Placed { id: it.id, kind: it.kind, provider: it.provider }).collect())
    }

    async fn move_operator(&self, circuit: &Circuit, operator: &str, to: &ProviderName) -> Result<(), Refusal> {
        self.call(circuit.provider, |client| client.move_operator(&circuit.name, operator, to.as_str())).await.map(drop)
    }

    async fn drain(&self, core: ProviderId, provider: &ProviderName, is_draining: bool) -> Result<Copies, Refusal> {
        let ask = if is_draining { Client::drain } else { Client::undrain };
        let operators = self.call(core, |client| ask(client, provider.as_str())).await?.operators;
        Ok(operators.into_iter().filter(|it| it.kind == "wasm").map(|it| (it.manager, it.name)).collect())
    }

    async fn status(&self, provider: ProviderId) -> Result<Status, Refusal> {
        let hourglass_client::Status {
            backlog_items,
            backlog_age_s,
            relayed_items,
            relayed_age_s,
            unclaimed_items,
            peers,
            warnings,
            ..
        } = self.call(provider, Client::status).await?;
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
        let ask = |client: &Client| Ok((client.circuits()?, client.services(Some("$circuits"), None)?));
        let (fragments, listed) = self.call(provider, ask).await?;
        let own = lock(&self.opened);
        let listed = listed.iter().filter_map(|listing| listing.endpoint.rsplit('/').next());
        Ok((
            fragments.iter().filter(|fragment| own.contains(&fragment.id)).count(),
            listed.filter(|id| own.contains(*id)).count(),
        ))
    }

    async fn change(&self, change: Change) -> Result<(), String> {
        self.apply(change).await
    }

    fn take_failures(&self) -> Vec<(ProviderId, String)> {
        // A member that is being changed is locked, and keeps its failures for the next call.
        let members = self.providers.iter().enumerate().filter_map(|(id, it)| Some((id, it.member.try_lock().ok()?)));
        members.flat_map(|(id, mut member)| member.take_failures().into_iter().map(move |why| (id, why))).collect()
    }

    fn carried(&self) -> BTreeMap<(HostId, HostId), u64> {
        self.fabric.network(|network, _| network.carried().clone())
    }
}

fn announcement(offer: &Offer) -> Announcement {
    let bare = Announcement::new(offer.topic.as_str()).lease_forever();
    let bare = offer.time_field.into_iter().fold(bare, Announcement::time_field);
    let bare = offer.allow.iter().fold(bare, |bare, allow| bare.allow(allow.iter().map(ProviderName::as_str)));
    offer.predicates.iter().fold(bare, |announcement, (key, value)| announcement.predicate(key, json!(value)))
}
