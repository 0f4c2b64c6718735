//! What a browser's `EventSource` gets when it reconnects.

use hourglass_client::Announcement;

use crate::support::{Provider, vitals, wait_for};

/// Returns the status, and the id of each event.
fn read(node: &Provider, query: &str, last_id: Option<&str>) -> (u16, Vec<String>) {
    let mut headers = vec![("Accept", "text/event-stream")];
    headers.extend(last_id.map(|id| ("Last-Event-ID", id)));
    let (status, _, body) = node.http_text(&format!("GET /v1/circuits/ward/items?{query}"), &headers, "");
    (status, body.lines().filter_map(|line| line.strip_prefix("id: ")).map(Into::into).collect())
}

fn open(node: &Provider, attributes: &str, lines: u64) {
    let hcdl = format!(r#"<circuit {attributes}><consumer><producer topic="vitals"/></consumer></circuit>"#);
    node.put_circuit("ward", &hcdl).unwrap();
    wait_for("its lines", || node.circuit("ward").unwrap().last_offset, |last| *last == lines);
}

fn hospital_with_five_readings() -> Provider {
    let hospital = Provider::found("hospital");
    hospital.offer("monitor", Announcement::new("vitals"));
    hospital.send("monitor", &vitals(25)[..5]);
    hospital
}

#[test]
fn an_event_id_resumes_across_a_restart_but_not_in_a_circuit_that_was_made_again() {
    let mut hospital = hospital_with_five_readings();
    open(&hospital, r#"from="start""#, 5);
    let (_, ids) = read(&hospital, "follow=false", None);
    hospital.node.restart().unwrap();
    assert_eq!(read(&hospital, "follow=false", Some(&ids[2])), (200, ids[3..].to_vec()));
    assert_eq!(read(&hospital, "follow=false", Some("3")), (200, ids[3..].to_vec()));
    let before_any_event = read(&hospital, "follow=false&after=5", None);

    hospital.delete_circuit("ward").unwrap();
    open(&hospital, r#"from="start""#, 5);
    assert_eq!(read(&hospital, "follow=false", Some(&ids[2])).0, 409);
    assert_eq!(before_any_event, (200, ids[4..].to_vec()));
}

#[test]
fn a_complete_circuit_answers_204_once_every_event_is_read() {
    let hospital = hospital_with_five_readings();
    open(&hospital, r#"from="start" until="now""#, 5);
    let (status, ids) = read(&hospital, "", None);
    assert_eq!((status, ids.len()), (200, 5));
    assert_eq!(read(&hospital, "", Some(&ids[4])).0, 204);
}
