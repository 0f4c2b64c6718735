//! Runs an application's [`Service`] on a virtual provider, with the requests that the client's runner makes over HTTP.

use std::time::Duration;

use hourglass_client::{Line, Outputs, Payload, Service};
use hourglass_model::PayloadKind;
use hourglass_model::items::ItemsBuilder;
use hourglass_provider::api::{self, Answer, Commit, Inbox, Request};

use super::backend::{Reader, Simulation, mismatched};
use crate::backend::{Backend, Refusal, RefusalKind};
use crate::scenario::Offer;

const PAUSE: Duration = Duration::from_millis(250);

impl Simulation<'_> {
    pub(super) async fn run_operator(&self, offer: &Offer, service: &impl Service) -> String {
        loop {
            match self.serve(offer, service).await {
                Err(Refusal { kind: RefusalKind::Other, detail }) => return detail,
                _ => self.sleep_until(self.now() + PAUSE).await,
            }
        }
    }

    /// Loads the committed state, and consumes until a request fails or a commit is not accepted.
    async fn serve<S: Service>(&self, offer: &Offer, service: &S) -> Result<(), Refusal> {
        let host = offer.provider;
        let name = || offer.name.clone();
        self.announce(offer, true).await?;
        let Answer::Service(saved) = self.ask(host, Request::Service { name: name() }).await? else {
            return Err(mismatched());
        };
        let mut committed = saved.state.map(|state| state.get().to_owned());
        let state = committed.as_deref().map(serde_json::from_str::<S::State>).transpose().map_err(failed)?;
        let mut state = state.unwrap_or_default();
        let mut reader = Reader::default();
        reader.after = Some(saved.offset);
        loop {
            let after = reader.after;
            let mut outputs = Outputs::default();
            for line in self.lines(host, Inbox::Operator(name()), &mut reader).await? {
                match line {
                    Line::Item(item) => service.consume(&mut state, &item, &mut outputs).map_err(failed)?,
                    Line::Notice(notice) => service.notice(&mut state, &notice, &mut outputs).map_err(failed)?,
                    _ => {}
                }
            }
            let changed =
                Some(serde_json::to_string(&state).map_err(failed)?).filter(|it| Some(it) != committed.as_ref());
            loop {
                let offset = reader.after.unwrap_or_default();
                let log = reader.log.clone();
                let commit = Commit { after, offset, outputs: pack(&outputs), state: changed.clone(), log };
                match self.ask(host, Request::Commit { name: name(), commit }).await {
                    Ok(Answer::Committed { committed: true, .. }) => break,
                    Err(Refusal { kind: RefusalKind::Away | RefusalKind::Full, .. }) => {}
                    outcome => return outcome.map(drop),
                }
                self.sleep_until(self.now() + PAUSE).await;
            }
            committed = changed.or(committed);
        }
    }
}

fn failed(error: impl ToString) -> Refusal {
    Refusal { kind: RefusalKind::Other, detail: error.to_string() }
}

fn pack(outputs: &Outputs) -> Vec<api::Outputs> {
    let runs = outputs.as_slice().chunk_by(|one, next| one.circuits == next.circuits);
    let pack_run = |run: &[hourglass_client::Output]| {
        let mut items = ItemsBuilder::default();
        for output in run {
            let time = output.time.as_ref().and_then(|time| time.parse().ok());
            match &output.data {
                Payload::Json(json) => items.push(PayloadKind::Json, time, json.get().as_bytes()),
                Payload::Xml(xml) => items.push(PayloadKind::Xml, time, xml.as_bytes()),
                Payload::Bytes(bytes) => items.push(PayloadKind::Bytes, time, bytes),
                text => items.push(PayloadKind::Text, time, text.to_string().as_bytes()),
            }
        }
        api::Outputs { batches: items.finish(), circuits: run[0].circuits.clone() }
    };
    runs.map(pack_run).collect()
}
