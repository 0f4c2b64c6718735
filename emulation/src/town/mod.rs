//! The world outside the network, in which ambulances drive and hospitals fill. A crew learns where to go only from an
//! order that reaches it on a circuit.
//!
//! Times are on the scenario's clock. The constants are on the town's clock, which runs faster by the town's `pace`.

mod cached;
mod dispatch;
mod messages;

use std::f64::consts::TAU;
use std::ops::Range;
use std::time::Duration;

pub(crate) use dispatch::Dispatch;
pub(crate) use messages::Order;
use messages::{Beds, Call, Place, Position};

use crate::report::PatientReport;
use crate::scenario::{ProviderId, Scenario};

/// 40 km/h, as the crow flies.
const METRES_A_SECOND: f64 = 11.0;
const METRES_TO_A_SCENE: Range<f64> = 300.0..1500.0;
const SECONDS_ON_SCENE: f64 = 120.0;
/// After this long a crew takes a hospital that is full.
const SECONDS_OF_PATIENCE: f64 = 300.0;
const SECONDS_BETWEEN_CALLS: Range<f64> = 120.0..900.0;
const SECONDS_IN_A_BED: Range<f64> = 1200.0..3600.0;

pub(crate) struct Town<'a> {
    scenario: &'a Scenario,
    ambulances: Vec<Ambulance>,
    /// By hospital, when each patient that it has admitted leaves.
    discharges: Vec<Vec<Duration>>,
    patients: Vec<Patient>,
}

struct Ambulance {
    random: fastrand::Rng,
    trip: Trip,
    /// Indexes into the town's patients, of those that this ambulance has carried.
    patients: Vec<usize>,
    is_carrying: bool,
}

/// The ambulance stands at `from` before it leaves, and at `to` after it arrives.
#[derive(Clone, Copy)]
struct Trip {
    from: Place,
    to: Place,
    leaves: Duration,
    arrives: Duration,
}

struct Patient {
    report: PatientReport,
    picked_up: Duration,
    hospital: Option<usize>,
    recording: usize,
    /// Where in the recording the monitor was attached.
    first_row: usize,
}

impl<'a> Town<'a> {
    pub(crate) fn new(scenario: &'a Scenario, random: &mut fastrand::Rng) -> Town<'a> {
        let discharges = vec![Vec::new(); scenario.town.hospitals.len()];
        let mut town = Town { scenario, ambulances: Vec::new(), discharges, patients: Vec::new() };
        for _ in &scenario.town.ambulances {
            let mut random = random.fork();
            let station = town.place_of(random.usize(..town.discharges.len()));
            let trip = town.trip(station, scene_near(station, &mut random), Duration::ZERO);
            town.ambulances.push(Ambulance { random, trip, patients: Vec::new(), is_carrying: false });
        }
        town
    }

    pub(crate) fn beds(&self, hospital: usize, now: Duration) -> String {
        let plan = &self.scenario.town.hospitals[hospital];
        let discharges = &self.discharges[hospital];
        let free = i64::from(plan.beds) - discharges.iter().filter(|leaves| **leaves > now).count() as i64;
        json(&Beds {
            place: self.place_of(hospital),
            treats: plan.treats.clone(),
            free,
            admitted: discharges.len() as u64,
        })
    }

    pub(crate) fn position(&mut self, ambulance: usize, now: Duration) -> String {
        let patience = self.seconds(SECONDS_OF_PATIENCE);
        let end = self.scenario.duration;
        let call = self.aboard(ambulance, now).filter(|patient| patient.hospital.is_none()).map(|patient| Call {
            patient: patient.report.patient,
            need: patient.report.need.clone(),
            cannot_wait: now >= end.min(patient.picked_up + patience),
        });
        let Trip { from, to, leaves, arrives } = self.ambulances[ambulance].trip;
        let share = if now < arrives { now.saturating_sub(leaves).div_duration_f64(arrives - leaves) } else { 1.0 };
        json(&Position { place: from.towards(to, share), call })
    }

    /// The next reading of the patient aboard, and that patient's index in the town.
    pub(crate) fn vitals(&mut self, ambulance: usize, now: Duration) -> Option<(String, usize)> {
        let recordings = &self.scenario.town.ambulances[ambulance].recordings;
        let Patient { report, recording, first_row, .. } = self.aboard(ambulance, now)?;
        let recording = &recordings[*recording];
        let signs = &recording[(*first_row + report.readings as usize) % recording.len()];
        report.readings += 1;
        let reading = format!(r#"{{"patient":{},"signs":{signs}}}"#, report.patient);
        Some((reading, *self.ambulances[ambulance].patients.last()?))
    }

    /// Call when an order has been read at this provider. Returns a line of news if the crew acts on the order.
    pub(crate) fn hear(&mut self, provider: ProviderId, order: &Order, now: Duration) -> Option<String> {
        let Scenario { town, providers, .. } = self.scenario;
        let ambulance = town.ambulances.iter().position(|ambulance| ambulance.provider == provider)?;
        let hospital = town.hospitals.iter().position(|it| providers[it.provider].name.as_str() == order.hospital)?;
        let from = self.ambulances[ambulance].trip.to;
        let to = self.place_of(hospital);
        let on_scene = self.seconds(SECONDS_ON_SCENE);
        let patient = self.aboard(ambulance, now);
        let patient = patient.filter(|it| it.report.patient == order.patient && it.hospital.is_none())?;

        let report = &mut patient.report;
        let kilometres = (from.metres_to(to) / 100.0).round() / 10.0;
        report.ordered_s = Some(now.as_secs_f64());
        report.hospital = Some(order.hospital.clone());
        report.distance_km = Some(kilometres);
        report.over_capacity = order.over_capacity;
        let news =
            format!("{}: takes its {} patient to {}, {kilometres} km", report.ambulance, report.need, order.hospital);
        patient.hospital = Some(hospital);
        let leaves = now.max(patient.picked_up + on_scene);
        self.ambulances[ambulance].trip = self.trip(from, to, leaves);
        Some(news)
    }

    /// For each patient, the hospital that its crew was told.
    pub(crate) fn destinations(&self) -> Vec<Option<usize>> {
        self.patients.iter().map(|patient| patient.hospital).collect()
    }

    pub(crate) fn into_reports(mut self) -> Vec<PatientReport> {
        self.patients.sort_by_key(|patient| patient.picked_up);
        self.patients.into_iter().map(|patient| patient.report).collect()
    }

    /// Advances an ambulance to `now`, and returns the patient aboard. The town stands still once the scenario is over.
    fn aboard(&mut self, index: usize, now: Duration) -> Option<&mut Patient> {
        while self.ambulances[index].trip.arrives <= now.min(self.scenario.duration) {
            let Ambulance { patients, is_carrying, .. } = &self.ambulances[index];
            match patients.last().filter(|_| *is_carrying).map(|last| (*last, self.patients[*last].hospital)) {
                None => self.pick_up(index),
                Some((patient, Some(hospital))) => self.hand_over(index, patient, hospital),
                Some((_, None)) => break,
            }
        }
        let Ambulance { patients, is_carrying, .. } = &self.ambulances[index];
        patients.last().filter(|_| *is_carrying).map(|last| &mut self.patients[*last])
    }

    fn pick_up(&mut self, index: usize) {
        let Scenario { town, providers, .. } = self.scenario;
        let Ambulance { random, trip, patients, is_carrying } = &mut self.ambulances[index];
        let plan = &town.ambulances[index];
        patients.push(self.patients.len());
        *is_carrying = true;
        let treats = &town.hospitals[random.usize(..town.hospitals.len())].treats;
        let report = PatientReport {
            ambulance: providers[plan.provider].name.to_string(),
            patient: patients.len() as u32,
            need: treats[random.usize(..treats.len())].clone(),
            picked_up_s: trip.arrives.as_secs_f64(),
            ..PatientReport::default()
        };
        let recording = random.usize(..plan.recordings.len());
        let first_row = random.usize(..plan.recordings[recording].len());
        self.patients.push(Patient { report, picked_up: trip.arrives, hospital: None, recording, first_row });
    }

    fn hand_over(&mut self, index: usize, patient: usize, hospital: usize) {
        let Ambulance { random, trip, is_carrying, .. } = &mut self.ambulances[index];
        *is_carrying = false;
        let stay = draw(SECONDS_IN_A_BED, random);
        let pause = draw(SECONDS_BETWEEN_CALLS, random);
        let here = trip.to;
        let scene = scene_near(trip.to, random);
        let now = trip.arrives;
        self.patients[patient].report.arrived_s = Some(now.as_secs_f64());
        let discharge = now + self.seconds(stay);
        self.discharges[hospital].push(discharge);
        self.ambulances[index].trip = self.trip(here, scene, now + self.seconds(pause));
    }

    fn trip(&self, from: Place, to: Place, leaves: Duration) -> Trip {
        Trip { from, to, leaves, arrives: leaves + self.seconds(1.0 + from.metres_to(to) / METRES_A_SECOND) }
    }

    fn place_of(&self, hospital: usize) -> Place {
        let [lat, lon] = self.scenario.town.hospitals[hospital].position;
        Place { lat, lon }
    }

    fn seconds(&self, of_the_town: f64) -> Duration {
        Duration::from_millis((of_the_town / self.scenario.town.pace * 1e3).ceil() as u64)
    }
}

fn scene_near(place: Place, random: &mut fastrand::Rng) -> Place {
    place.moved(draw(METRES_TO_A_SCENE, random), draw(0.0..TAU, random))
}

fn draw(range: Range<f64>, random: &mut fastrand::Rng) -> f64 {
    range.start + (range.end - range.start) * random.f64()
}

fn json(message: &impl serde::Serialize) -> String {
    serde_json::to_string(message).expect("a message has only text and numbers, under names")
}
