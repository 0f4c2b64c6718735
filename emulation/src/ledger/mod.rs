//! The ledger checks a run from outside the nodes. It records only what producers were told, what consumers read, and
//! which faults were injected. From that and the scenario, it works out which readings each circuit was owed.

mod answers;
mod audit;
mod causes;
mod dates;
mod judge;
mod modules;
mod queries;
mod routes;
mod summary;
#[cfg(test)]
mod tests;
mod tracked;

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;
use std::time::Duration;

use hourglass_client::{Line, Notice, NoticeKind};
use hourglass_model::entry::GapReason;
use hourglass_model::{Timestamp, WhenFull};
use memchr::memmem;
use serde::Deserialize;

use crate::scenario::{FaultKind, Provider, ProviderId, Scenario};
use routes::Route;

pub(crate) struct Record<'a> {
    scenario: &'a Scenario,
    producers_by_endpoint: BTreeMap<String, usize>,
    origin: dates::Origin,
    /// By circuit.
    routes: Vec<Vec<Route<'a>>>,
    /// By circuit, the providers that had one of its modules when they lost or dropped data, or died.
    failed_module_hosts: BTreeMap<usize, Vec<ProviderId>>,
    /// By circuit, how often its provider began a set-up and did not report success.
    failed_set_ups: Vec<usize>,
    /// By producer.
    readings: Vec<Vec<Reading>>,
    /// By producer, when it was announced again after its pause. That is late if ending the service was slow.
    returns: BTreeMap<usize, Duration>,
    /// By circuit, with when each happened.
    events: Vec<Vec<(Duration, Event)>>,
    /// By circuit, for those that are queries.
    answers: BTreeMap<usize, answers::Answers>,
    /// By circuit, for those that have modules.
    outputs: BTreeMap<usize, modules::Outputs>,
    /// How many lines have gone into `answers` and `outputs`.
    answer_lines: usize,
    pub(crate) incidents: Vec<Incident>,
    /// By provider, the indexes of the incidents that hit the machine itself. Its link may have thousands more.
    machine_incidents: Vec<Vec<usize>>,
    pub(crate) accepted: u64,
    pub(crate) deliveries: u64,
    pub(crate) last_delivery: Duration,
}

struct Reading {
    text: Box<str>,
    /// The reading's index among its producer's readings.
    index: usize,
    event_time: Timestamp,
    /// When the reading was first posted, and when it was accepted.
    posted: Duration,
    accepted: Option<Duration>,
    /// Which of the town's patients it is about.
    patient: Option<u32>,
}

/// What a consumer saw.
#[derive(Clone, Debug)]
pub(crate) enum Event {
    Opened,
    /// The consumer's provider did not know the circuit any more.
    Vanished,
    /// The consumer's position was beyond what its provider had written, so the provider was rolled back.
    Rewound,
    Reading {
        producer: usize,
        index: usize,
        is_intact: bool,
    },
    /// A gap without a producer may concern any producer.
    Gap {
        producer: Option<usize>,
        lost: Option<u64>,
        reason: GapReason,
    },
    /// A provider was rolled back, and may have had a producer that the circuit never heard of.
    UnknownProducerGap {
        provider: ProviderId,
    },
}

/// A fault, with the times at which it was really injected and healed.
pub(crate) struct Incident {
    pub(crate) provider: ProviderId,
    pub(crate) kind: FaultKind,
    pub(crate) is_coverage: bool,
    pub(crate) from: Option<Duration>,
    pub(crate) until: Option<Duration>,
    /// When a revoked provider was first seen to have used its new invite.
    pub(crate) rejoined: Option<Duration>,
    /// For a restore, the span in which its backup was being taken.
    pub(crate) backup: Range<Duration>,
    /// The stamps that were in the provider's files just before it lost data, if those could be read.
    pub(crate) readings_on_disk: Option<BTreeSet<(usize, usize)>>,
}

#[derive(Deserialize)]
struct Stamp {
    /// The producer's index in the scenario, and the reading's index among that producer's readings.
    #[serde(rename = "_id")]
    id: (usize, usize),
}

/// Searches the raw bytes, so that the result does not depend on the storage code that is under test.
pub(crate) fn stamps_in(files: &[Vec<u8>]) -> BTreeSet<(usize, usize)> {
    const KEY: &[u8] = br#""_id":"#;
    let values = files.iter().flat_map(|file| memmem::find_iter(file, KEY).map(|at| &file[at + KEY.len()..]));
    values.filter_map(|value| serde_json::Deserializer::from_slice(value).into_iter().next()?.ok()).collect()
}

impl<'a> Record<'a> {
    pub(crate) fn new(scenario: &'a Scenario, incidents: Vec<Incident>) -> Record<'a> {
        let mut machine_incidents = vec![Vec::new(); scenario.providers.len()];
        for (index, incident) in incidents.iter().enumerate().filter(|(_, incident)| !incident.kind.is_link_fault()) {
            machine_incidents[incident.provider].push(index);
        }
        let endpoints = scenario.producers.iter().map(|producer| scenario.endpoint(&producer.offer));
        Record {
            scenario,
            producers_by_endpoint: endpoints.zip(0..).collect(),
            origin: dates::Origin::default(),
            routes: (0..scenario.circuits.len()).map(|circuit| routes::of(scenario, circuit)).collect(),
            failed_module_hosts: BTreeMap::new(),
            failed_set_ups: vec![0; scenario.circuits.len()],
            readings: scenario.producers.iter().map(|_| Vec::new()).collect(),
            returns: BTreeMap::new(),
            events: vec![Vec::new(); scenario.circuits.len()],
            answers: (0..scenario.circuits.len())
                .filter(|at| scenario.circuits[*at].plan.is_some())
                .map(|at| (at, Default::default()))
                .collect(),
            answer_lines: 0,
            outputs: BTreeMap::new(),
            incidents,
            machine_incidents,
            accepted: 0,
            deliveries: 0,
            last_delivery: Duration::ZERO,
        }
    }

    pub(crate) fn note_beginning(&mut self, began: Timestamp) {
        self.origin = dates::Origin::of(self.scenario, began);
    }

    /// Records a JSON object that is about to be posted, and returns it with a stamp that identifies it.
    pub(crate) fn stamp(&mut self, producer: usize, object: &str, patient: Option<usize>, now: Duration) -> String {
        let readings = &mut self.readings[producer];
        let fields = object.trim_start()[1..].trim_start();
        let comma = if fields.starts_with('}') { "" } else { "," };
        let time_field = self.scenario.producers[producer].offer.time_field;
        let date = self.origin.date(&self.scenario.producers[producer], readings.len(), now);
        let time = time_field.map(|field| format!(r#","{field}":{date}"#)).unwrap_or_default();
        let text = format!(r#"{{"_id":[{producer},{}]{time}{comma}{fields}"#, readings.len());
        let patient = patient.map(|patient| patient as u32);
        readings.push(Reading {
            text: text.as_str().into(),
            index: readings.len(),
            event_time: Timestamp::from_micros(date * 1000),
            posted: now,
            accepted: None,
            patient,
        });
        text
    }

    /// Marks the producer's last `count` readings as accepted.
    pub(crate) fn accept(&mut self, producer: usize, count: usize, now: Duration) {
        for reading in self.readings[producer].iter_mut().rev().take(count) {
            reading.accepted = Some(now);
        }
        self.accepted += count as u64;
    }

    /// Call when the host of one of the circuit's modules loses or drops data, or is dead. The scenario does not say
    /// which provider that is, since the manager places modules.
    pub(crate) fn note_module_host(&mut self, circuit: usize, host: ProviderId) {
        for route in self.routes[circuit].iter_mut() {
            route.via.push(host);
        }
        self.failed_module_hosts.entry(circuit).or_default().push(host);
    }

    pub(crate) fn note_return(&mut self, producer: usize, now: Duration) {
        self.returns.insert(producer, now);
    }

    pub(crate) fn note_failed_set_up(&mut self, circuit: usize) {
        self.failed_set_ups[circuit] += 1;
    }

    pub(crate) fn note_connected(&mut self, provider: ProviderId, now: Duration) {
        for index in &self.machine_incidents[provider] {
            let incident = &mut self.incidents[*index];
            if incident.kind == FaultKind::Revocation && incident.until.is_some() {
                incident.rejoined.get_or_insert(now);
            }
        }
    }

    pub(crate) fn lines(&self) -> usize {
        self.events.iter().map(Vec::len).sum::<usize>() + self.answer_lines
    }

    pub(crate) fn note(&mut self, circuit: usize, event: Event, now: Duration) {
        self.events[circuit].push((now, event));
    }

    fn provider_of_unknown(&self, notice: &Notice) -> Option<ProviderId> {
        let name = notice.producer.as_ref()?.strip_suffix("/$unknown")?;
        self.scenario.providers.iter().position(|provider| provider.name.as_str() == name)
    }

    /// The provider of the stage that a gap names, if its owner chose `drop-oldest`.
    fn dropping_stage_host(&self, gap: &Notice) -> Option<ProviderId> {
        let (name, _) = gap.producer.as_ref()?.split_once("/$")?;
        let is_it = |it: &Provider| it.name.as_str() == name && it.when_full == Some(WhenFull::DropOldest);
        self.scenario.providers.iter().position(is_it)
    }

    /// Records a line that a consumer has read. Returns false for an item that no producer of the scenario posted.
    pub(crate) fn read(&mut self, circuit: usize, line: &Line, now: Duration) -> bool {
        let is_output = self.read_output(circuit, line, now);
        let event = match line {
            _ if self.read_answer(circuit, line, now) => return true,
            Line::Item(item) => {
                let Ok(Stamp { id: (producer, index) }) = item.data.parse() else { return is_output };
                let Some(posted) = self.readings.get(producer).and_then(|all| all.get(index)) else { return is_output };
                self.deliveries += u64::from(!is_output);
                self.last_delivery = now;
                Event::Reading { producer, index, is_intact: is_output || item.data.to_string() == *posted.text }
            }
            Line::Notice(notice) if let Some(provider) = self.provider_of_unknown(notice) => {
                Event::UnknownProducerGap { provider }
            }
            Line::Notice(notice) if notice.kind == NoticeKind::Gap => {
                if let Some(host) = self.dropping_stage_host(notice) {
                    self.note_module_host(circuit, host);
                }
                let producer = notice.producer.as_ref().and_then(|name| self.producers_by_endpoint.get(name)).copied();
                Event::Gap {
                    producer,
                    lost: notice.lost,
                    reason: notice
                        .reason
                        .as_deref()
                        .and_then(GapReason::from_code)
                        .expect("a node gives a known reason"),
                }
            }
            _ => return true,
        };
        self.note(circuit, event, now);
        true
    }
}
