//! The node that a connector runs inside. A call goes straight to the provider's queue, with no socket and no token.

use std::ops::Range;
use std::sync::Arc;

use hourglass_client::{Circuit, Line, Listing};
use hourglass_formats::DecodeOptions;
use hourglass_model::items::Items;
use hourglass_model::{ServiceName, Timestamp};
use hourglass_provider::api::{
    self, Caller, IdempotencyKey, Inbox, LineStyle, Problem, ProblemKind, Request, ServiceView, SqlRights,
    TypedRequest, request,
};
use hourglass_runtime::handle::ProviderHandle;
use tokio::runtime::Handle;

use crate::api::via_json;
use crate::timed::{self, Moment};
use crate::{
    Announcement, ApiError, Batch, Cursor, Discard, ErrorKind, Limits, NodeApi, PAGE_BYTES, Page, Pages, ServiceStatus,
    Stop,
};

#[derive(Clone)]
pub struct LocalNode {
    provider: ProviderHandle,
    runtime: Handle,
    limits: Limits,
    /// Who the provider records as the maker of a service or a circuit.
    caller: Caller,
    stop: Stop,
}

impl LocalNode {
    /// Must be called on the provider's runtime.
    pub fn new(provider: ProviderHandle, limits: Limits, caller: Caller) -> LocalNode {
        LocalNode { provider, runtime: Handle::current(), limits, caller, stop: Stop::default() }
    }

    /// The same node, with calls that `stop` interrupts and that are made as `caller`.
    pub fn acting_as(&self, caller: Caller, stop: &Stop) -> LocalNode {
        LocalNode { caller, stop: stop.clone(), ..self.clone() }
    }

    pub fn add_module(&self, file: Vec<u8>) -> Result<(), ApiError> {
        self.ask(request::AddModule { file }).map(drop)
    }

    /// Opens a circuit under a name, or finds the one that is open already.
    pub fn open_circuit(&self, name: &str, circuit: hourglass_hcdl::Circuit) -> Result<Circuit, ApiError> {
        Ok(via_json(&self.ask(request::OpenCircuit { name: Some(name.into()), circuit: Box::new(circuit) })?.circuit))
    }

    /// Like [`open_circuit`](Self::open_circuit), for a script of SQL. Returns `None` if the script has no SELECT.
    pub fn run_sql(&self, name: &str, script: hourglass_hcdl::Circuit) -> Result<Option<Circuit>, ApiError> {
        let request =
            request::RunSql { name: Some(name.into()), circuit: Box::new(script), rights: SqlRights::ChangeViews };
        match self.ask(request)? {
            request::SqlReply::Opened(opened) => Ok(Some(via_json(&opened.circuit))),
            request::SqlReply::Views { .. } => Ok(None),
        }
    }

    fn with_caller(&self, request: Request) -> Request {
        match request {
            // Any publisher may append to any service, so the busiest requests need no caller.
            Request::Accept { .. } | Request::Service { .. } => request,
            _ if self.caller == Caller::Node => request,
            _ => Request::By { caller: self.caller.clone(), request: Box::new(request) },
        }
    }

    fn ask<R: TypedRequest>(&self, request: R) -> Result<R::Reply, ApiError> {
        self.runtime.block_on(async {
            tokio::select! {
                biased;
                () = self.stop.requested() => Err(ApiError::stopped()),
                answer = self.provider.ask(self.with_caller(request.into())) => Ok(R::reply(answer?)),
            }
        })
    }

    fn service_view(&self, name: &str) -> Result<Box<ServiceView>, ApiError> {
        self.ask(request::Service { name: service_name(name)? })
    }

    /// The fingerprint is that of the body that HTTP would carry, so an append may be repeated by either way.
    fn accept(&self, name: &str, batches: Vec<Items>, key: &str, body: &[u8]) -> Result<(), ApiError> {
        let key = IdempotencyKey { key: key.into(), fingerprint: crc32fast::hash(body), is_numbered: true };
        self.ask(request::Accept { name: service_name(name)?, batches, key: Some(key) }).map(drop)
    }

    fn fetch(&self, id: &str, after: Cursor, wait: bool) -> Result<api::Page, ApiError> {
        self.ask(request::Read { inbox: Inbox::Circuit(id.into()), after: after.offset, log: after.log, wait })
    }
}

impl NodeApi for LocalNode {
    fn interruptible(&self, stop: &Stop) -> Arc<dyn NodeApi> {
        Arc::new(LocalNode { stop: stop.clone(), ..self.clone() })
    }

    fn limits(&self) -> Option<Limits> {
        Some(self.limits)
    }

    fn announce(&self, name: &str, announcement: &Announcement) -> Result<Listing, ApiError> {
        Ok(via_json(
            &self
                .ask(request::Announce { name: service_name(name)?, announcement: announcement.clone() })?
                .service
                .listing,
        ))
    }

    fn service(&self, name: &str) -> Result<ServiceStatus, ApiError> {
        Ok(via_json(&self.service_view(name)?))
    }

    fn end_service(&self, name: &str) -> Result<(), ApiError> {
        self.ask(request::EndService { name: service_name(name)? })
    }

    fn append(&self, name: &str, batch: &Batch, items: Range<usize>, key: &str) -> Result<(), ApiError> {
        self.accept(name, batch.packed(items.clone()), key, &batch.body(items))
    }

    fn append_timed(&self, name: &str, lines: &str, key: &str, uptime: f64, wall: Timestamp) -> Result<(), ApiError> {
        let now = Moment { uptime: Some(uptime), wall, is_wall_suspect: self.service_view(name)?.is_now_suspect };
        let Limits { max_item_bytes, max_depth, .. } = self.limits;
        let options = DecodeOptions { max_item_bytes, max_depth, ..DecodeOptions::default() };
        // The mote proxy wrote these lines itself, so they can only be over a limit.
        let batches = timed::pack(lines, now, &options).map_err(|error| ApiError::new(ErrorKind::TooLarge, error))?;
        self.accept(name, batches, key, lines.as_bytes())
    }

    fn report_discard(&self, discard: Discard) -> Result<(), ApiError> {
        self.ask(discard)
    }

    fn circuit(&self, id: &str) -> Result<Circuit, ApiError> {
        Ok(via_json(&self.ask(request::Circuit { circuit: id.into() })?))
    }

    /// Unlike a read over HTTP, this renews no lease. The circuits of a config have a lease of `forever`.
    fn read(&self, id: &str, after: &Cursor, follow: bool) -> Result<Pages, ApiError> {
        let fetched = self.fetch(id, after.clone(), false)?;
        let end = (!follow).then_some(fetched.head);
        let mut read = LocalRead { node: self.clone(), id: id.into(), fetched, end };
        Ok(Box::new(std::iter::from_fn(move || read.next_page().transpose())))
    }

    fn ack(&self, id: &str, through: &Cursor) -> Result<(), ApiError> {
        let offset = through.offset.unwrap_or(0);
        self.ask(request::Ack { circuit: id.into(), offset, log: through.log.clone() }).map(drop)
    }

    fn delete_circuit(&self, id: &str) -> Result<(), ApiError> {
        self.ask(request::DeleteCircuit { circuit: id.into() })
    }
}

struct LocalRead {
    node: LocalNode,
    id: String,
    /// What is left of the provider's last answer.
    fetched: api::Page,
    /// The offset at which the read ends, if it does not follow the circuit.
    end: Option<u64>,
}

impl LocalRead {
    fn next_page(&mut self) -> Result<Option<Page>, ApiError> {
        loop {
            let mut text = Vec::new();
            self.fetched.drain(LineStyle::Ndjson, &mut text, PAGE_BYTES);
            let lines = String::from_utf8_lossy(&text).lines().map(Line::parse).collect::<Result<Vec<_>, _>>()?;
            let log = Some(self.fetched.log.clone());
            if let Some(offset) = lines.last().map(Line::offset) {
                return Ok(Some(Page { lines, through: Cursor { offset: Some(offset), log } }));
            }
            if !self.fetched.is_empty() {
                continue;
            }

            let after = self.fetched.through;
            if self.fetched.last || self.end.is_some_and(|end| after >= end) {
                return Ok(None);
            }
            let follows = self.end.is_none();
            self.fetched = self.node.fetch(&self.id, Cursor { offset: Some(after), log }, follows)?;
            if !follows && self.fetched.through <= after {
                return Ok(None);
            }
        }
    }
}

fn service_name(name: &str) -> Result<ServiceName, ApiError> {
    name.parse().map_err(|error: hourglass_model::NameError| ApiError::new(ErrorKind::Invalid, error))
}

impl From<Problem> for ApiError {
    fn from(problem: Problem) -> ApiError {
        let kind = match problem.kind {
            ProblemKind::Invalid => ErrorKind::Invalid,
            ProblemKind::NotFound => ErrorKind::NotFound,
            ProblemKind::Conflict => ErrorKind::Conflict,
            ProblemKind::Gone => ErrorKind::Gone,
            ProblemKind::TooLarge => ErrorKind::TooLarge,
            ProblemKind::KeyReused => ErrorKind::KeyReused,
            ProblemKind::Unavailable => ErrorKind::Unavailable,
            ProblemKind::Full => ErrorKind::Full,
            ProblemKind::Forbidden | ProblemKind::NoMatch => ErrorKind::Other,
        };
        ApiError { kind, message: problem.detail, diagnostics: problem.diagnostics }
    }
}
