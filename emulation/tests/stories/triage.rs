//! An application's operator that the stories work by hand.

use hourglass_provider::api::{Announcement, Answer, Commit, Inbox, Outputs, Problem, Request, ServiceRole};

use crate::city::*;

pub const THROUGH_TRIAGE: &str = r#"<operator topic="triage"><producer topic="vitals" wait="true"/></operator>"#;

pub fn triage() -> Announcement {
    Announcement { role: ServiceRole::Operator, ..offer("triage") }
}

pub fn commit(city: &mut City, host: &str, offset: u64, outputs: Vec<Outputs>) -> Result<Answer, Problem> {
    let commit = Commit { after: None, offset, outputs, state: Some(offset.to_string()), log: None };
    city.ask(host, Request::Commit { name: "triage".parse().unwrap(), commit })
}

/// Passes each reading on to the circuits that it came on.
pub fn pass_on(city: &mut City, host: &str) -> Result<Answer, Problem> {
    let (lines, through, ..) = city.page(host, Inbox::Operator("triage".parse().unwrap()), None, None)?;
    let output = |line: &serde_json::Value| {
        let n = line["data"]["n"].as_u64()?;
        Some(Outputs {
            batches: readings(n..n + 1),
            circuits: serde_json::from_value(line["circuits"].clone()).unwrap(),
        })
    };
    commit(city, host, through, lines.iter().filter_map(output).collect())
}
