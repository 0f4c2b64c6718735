//! The dispatch service: an ordinary operator, which knows only what its circuits bring it.
//!
//! A doctor's circuit brings the service the ambulances' `vitals`, and also the `beds` of the doctor's own hospital,
//! from which it learns whose circuit that is. A crew's circuit brings the crew's `position`, and takes their orders
//! back.

use std::collections::{BTreeMap, BTreeSet, VecDeque};

use hourglass_client::{Item, Notice, NoticeKind, Outputs, Payload, Service, ServiceError};
use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;

use super::cached::Cached;
use super::messages::{Beds, Call, Order, Place, Position, Vitals};

/// How many patients an ambulance's vital signs may lag behind its position.
const REMEMBERED_PATIENTS: usize = 64;
const MAX_HELD_READINGS: usize = 100_000;
/// An operator is not told when a circuit ends. Beyond this many, a hospital's circuits are forgotten and learned
/// afresh.
const MAX_CIRCUITS: usize = 4096;

#[derive(Clone)]
pub(crate) struct Dispatch;

#[derive(Default, Serialize, Deserialize)]
pub(crate) struct Desk {
    hospitals: Cached<BTreeMap<String, Cached<Hospital>>>,
    /// Patients with no hospital yet, the longest waiting first.
    waiting: Vec<Case>,
    /// By ambulance, its latest patients' orders.
    orders: Cached<BTreeMap<String, Cached<VecDeque<Order>>>>,
}

#[derive(Default, Serialize, Deserialize)]
struct Hospital {
    beds: Beds,
    /// How many patients were ever sent here. Those that have not been admitted are on their way.
    sent: u64,
    is_out_of_reach: bool,
    circuits: BTreeSet<String>,
}

#[derive(Serialize, Deserialize)]
struct Case {
    ambulance: String,
    patient: u32,
    /// What the crew asked for, where they are, and their circuits. `None` if vital signs came before the request.
    request: Option<(Call, Place, Vec<String>)>,
    held: Vec<Held>,
}

#[derive(Serialize, Deserialize)]
struct Held {
    reading: Box<RawValue>,
    time: String,
    circuits: Vec<String>,
}

impl Service for Dispatch {
    type State = Desk;

    fn consume(&self, desk: &mut Desk, item: &Item, outputs: &mut Outputs) -> Result<(), ServiceError> {
        let provider = provider_of(&item.producer);
        match (item.topic.as_str(), &item.data) {
            ("beds", data) if let Ok(beds) = data.parse() => desk.note_beds(provider, beds, &item.circuits),
            ("position", data) if let Ok(Position { place, call: Some(call) }) = data.parse() => {
                match desk.order(provider, call.patient) {
                    // The crew has not received its order yet, or has lost it.
                    Some(order) => _ = outputs.produce(Payload::json(order)?).to(&item.circuits),
                    None => {
                        let patient = call.patient;
                        desk.case(provider, patient).request = Some((call, place, item.circuits.clone()));
                    }
                }
            }
            ("vitals", Payload::Json(reading)) if let Ok(Vitals { patient }) = item.data.parse() => {
                let held = Held { reading: reading.clone(), time: item.time.clone(), circuits: item.circuits.clone() };
                match desk.order(provider, patient).and_then(|order| desk.hospitals.get(&order.hospital)) {
                    Some(hospital) => hospital.forward(held, outputs),
                    None => desk.hold(provider, patient, held)?,
                }
                return Ok(());
            }
            _ => return Ok(()),
        }
        desk.place_patients(outputs)
    }

    fn notice(&self, desk: &mut Desk, notice: &Notice, _: &mut Outputs) -> Result<(), ServiceError> {
        let absent = notice.producer.as_deref().filter(|_| notice.kind == NoticeKind::Disconnected);
        if let Some(hospital) = absent.and_then(|producer| desk.hospitals.get_mut(provider_of(producer))) {
            hospital.is_out_of_reach = true;
        }
        Ok(())
    }
}

fn provider_of(endpoint: &str) -> &str {
    endpoint.split('/').next().unwrap_or_default()
}

impl Desk {
    fn note_beds(&mut self, name: &str, beds: Beds, circuits: &[String]) {
        let hospital: &mut Hospital = self.hospitals.entry(name.to_owned()).or_default();
        if hospital.circuits.len() > MAX_CIRCUITS {
            hospital.circuits.clear();
        }
        hospital.circuits.extend(circuits.iter().cloned());
        hospital.beds = beds;
        hospital.is_out_of_reach = false;
    }

    fn order(&self, ambulance: &str, patient: u32) -> Option<&Order> {
        self.orders.get(ambulance)?.iter().rev().find(|order| order.patient == patient)
    }

    fn case(&mut self, ambulance: &str, patient: u32) -> &mut Case {
        let known = self.waiting.iter().position(|case| case.ambulance == ambulance && case.patient == patient);
        let index = known.unwrap_or_else(|| {
            self.waiting.push(Case { ambulance: ambulance.to_owned(), patient, request: None, held: Vec::new() });
            self.waiting.len() - 1
        });
        &mut self.waiting[index]
    }

    fn hold(&mut self, ambulance: &str, patient: u32, reading: Held) -> Result<(), ServiceError> {
        if self.waiting.iter().map(|case| case.held.len()).sum::<usize>() >= MAX_HELD_READINGS {
            return Err(format!("{MAX_HELD_READINGS} readings are waiting for their patients to be placed").into());
        }
        self.case(ambulance, patient).held.push(reading);
        Ok(())
    }

    /// The nearest hospital that treats the need and has room. A crew that cannot wait gets the next best.
    fn choose(&self, call: &Call, place: Place) -> Option<String> {
        let fitting = self.hospitals.iter().filter(|(_, hospital)| hospital.beds.treats.contains(&call.need));
        let rank = |it: &Hospital| (it.is_out_of_reach, !it.has_room(), it.beds.place.metres_to(place) as u64);
        let (name, best) = fitting.min_by_key(|(_, hospital)| rank(hospital))?;
        (call.cannot_wait || best.has_room() && !best.is_out_of_reach).then(|| name.clone())
    }

    fn place_patients(&mut self, outputs: &mut Outputs) -> Result<(), ServiceError> {
        for case in std::mem::take(&mut self.waiting) {
            let choice =
                case.request.as_ref().and_then(|(call, place, crew)| Some((self.choose(call, *place)?, call, crew)));
            let Some((name, call, crew)) = choice else {
                self.waiting.push(case);
                continue;
            };
            let hospital = self.hospitals.entry(name.clone()).or_default();
            let order = Order { patient: call.patient, hospital: name, over_capacity: !hospital.has_room() };
            hospital.sent += 1;
            outputs.produce(Payload::json(&order)?).to(crew);
            for held in case.held {
                hospital.forward(held, outputs);
            }
            let orders = self.orders.entry(case.ambulance).or_default();
            orders.push_back(order);
            if orders.len() > REMEMBERED_PATIENTS {
                orders.pop_front();
            }
        }
        Ok(())
    }
}

impl Hospital {
    fn has_room(&self) -> bool {
        self.beds.free > self.sent.saturating_sub(self.beds.admitted) as i64
    }

    fn forward(&self, Held { reading, time, mut circuits }: Held, outputs: &mut Outputs) {
        circuits.retain(|circuit| self.circuits.contains(circuit));
        if !circuits.is_empty() {
            outputs.produce(Payload::Json(reading)).at(time).to(circuits);
        }
    }
}

#[cfg(test)]
mod tests {
    use hourglass_client::Line;
    use serde_json::{Value, json};

    use super::*;

    fn give(desk: &mut Desk, producer: &str, topic: &str, circuits: &[&str], data: Value) -> Value {
        let line = json!({"offset": 1, "producer": producer, "topic": topic, "circuits": circuits, "data": data});
        let Line::Item(item) = Line::parse(line.to_string()).unwrap() else { panic!() };
        let mut outputs = Outputs::default();
        Dispatch.consume(desk, &item, &mut outputs).unwrap();
        // The service must work from nothing but its committed state.
        *desk = serde_json::from_str(&serde_json::to_string(desk).unwrap()).unwrap();
        outputs.as_slice().iter().map(|it| json!([it.data.parse::<Value>().unwrap(), it.circuits])).collect()
    }

    fn beds(desk: &mut Desk, name: &str, lat: f64, treats: &str, free: i64, admitted: u64) -> Value {
        let beds = json!({"lat": lat, "lon": 0, "treats": [treats], "free": free, "admitted": admitted});
        give(desk, &format!("{name}/beds"), "beds", &[name], beds)
    }

    fn call(desk: &mut Desk, patient: u32, cannot_wait: bool) -> Value {
        let call = json!({"patient": patient, "need": "cardiac", "cannot_wait": cannot_wait});
        give(desk, "amb/gps", "position", &["crew"], json!({"lat": 0, "lon": 0, "call": call}))
    }

    fn order(patient: u32, hospital: &str, over_capacity: bool) -> Value {
        json!([{"patient": patient, "hospital": hospital, "over_capacity": over_capacity}, ["crew"]])
    }

    #[test]
    fn a_patient_goes_to_the_nearest_that_can_treat_and_has_room_and_so_does_the_backlog() {
        let desk = &mut Desk::default();
        beds(desk, "nearest", 0.01, "burns", 9, 0);
        beds(desk, "near", 0.02, "cardiac", 1, 0);
        beds(desk, "far", 0.05, "cardiac", 1, 0);
        let vitals = |desk: &mut Desk, patient: u32| {
            give(desk, "amb/monitor", "vitals", &["nearest", "near", "far"], json!({"patient": patient}))
        };
        assert_eq!(vitals(desk, 1), json!([]));
        assert_eq!(call(desk, 1, false), json!([order(1, "near", false), [{"patient": 1}, ["near"]]]));
        assert_eq!(call(desk, 2, false), json!([order(2, "far", false)]));
        assert_eq!(vitals(desk, 1), json!([[{"patient": 1}, ["near"]]]));

        assert_eq!(call(desk, 3, false), json!([]));
        assert_eq!(beds(desk, "far", 0.05, "cardiac", 0, 1), json!([]));
        assert_eq!(beds(desk, "far", 0.05, "cardiac", 1, 1), json!([order(3, "far", false)]));
        assert_eq!(call(desk, 4, true), json!([order(4, "near", true)]));
    }
}
