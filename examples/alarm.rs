//! An operator that raises one alarm each time a patient's oxygen falls under 90%, not one for every low reading.
//!
//! With a node running, and each in a terminal of its own:
//!
//! ```sh
//! cargo run --example alarm
//! hourglass publish vitals examples/vitals.jsonl
//! echo '<circuit from="start"><consumer>
//!         <operator topic="alarms"><producer topic="vitals"/></operator>
//!       </consumer></circuit>' | hourglass subscribe --hcdl -
//! ```

use std::collections::BTreeSet;

use hourglass_client::{Announcement, Client, Item, Notice, Outputs, Payload, Runner, Service, ServiceError};
use serde_json::{Value, json};

struct Alarm {
    below: f64,
}

impl Service for Alarm {
    /// The (patient, circuit) pairs whose oxygen is low. The state is committed with the outputs, so a crash neither
    /// repeats nor skips an alarm.
    type State = BTreeSet<(String, String)>;

    fn consume(&self, low: &mut Self::State, item: &Item, outputs: &mut Outputs) -> Result<(), ServiceError> {
        let Some(spo2) = item.data.parse::<Value>().ok().and_then(|reading| reading["spo2"].as_f64()) else {
            return Ok(());
        };
        for circuit in &item.circuits {
            let patient = (item.producer.clone(), circuit.clone());
            if spo2 >= self.below {
                low.remove(&patient);
            } else if low.insert(patient) {
                let alarm = Payload::json(&json!({"patient": item.producer, "spo2": spo2}))?;
                outputs.produce(alarm).to([circuit]).at(&item.time);
            }
        }
        Ok(())
    }

    /// A gap may have hidden a low reading, so report it.
    fn notice(&self, _: &mut Self::State, notice: &Notice, _: &mut Outputs) -> Result<(), ServiceError> {
        eprintln!("{notice:?}");
        Ok(())
    }
}

fn main() -> Result<(), hourglass_client::Error> {
    Runner::new(&Client::from_env()?, "alarm", Announcement::new("alarms"), Alarm { below: 90.0 })
        .on_retry(|error| eprintln!("{error}"))
        .run()
}
