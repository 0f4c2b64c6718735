//! Sending again, and running out of room.

use hourglass_client::{Announcement, NoticeKind};

use crate::support::{NDJSON, Provider, Reader, noise, refusal, vitals, wait_for};

#[test]
fn a_request_sent_again_under_its_key_is_accepted_once_across_a_kill() {
    let readings = vitals(25);
    let first = readings[..200].join("\n");
    let second = readings[200..].join("\n");
    let mut hospital = Provider::found("hospital");
    hospital.offer("monitor", Announcement::new("vitals"));
    let mut reader = Reader::on_topic(&hospital, "vitals");
    let client = hospital.node.client();
    let post = |key, body: &str| client.post_items("monitor", NDJSON, body.as_bytes(), Some(key));

    assert_eq!(post("first", &first).unwrap(), 200);
    assert_eq!(post("first", &first).unwrap(), 200);
    hospital.node.restart().unwrap();
    assert_eq!(post("first", &first).unwrap(), 200);
    refusal(post("first", &second), 422);
    // A refusal does not use the key up.
    refusal(post("second", "{"), 400);
    assert_eq!(post("second", &second).unwrap(), 281);
    reader.assert_whole(&hospital, "monitor", &readings);
}

/// An ambulance with room for a megabyte, cut off after its first reading has arrived.
fn cut_off_with_little_room(when_full: &str, first: &[String]) -> (Provider, Provider, Reader) {
    let hospital = Provider::found("hospital");
    let ambulance = hospital.add_edge_with("amb", &[], &["--buffer-limit", "1MiB", "--when-full", when_full]);
    ambulance.offer("monitor", Announcement::new("vitals"));
    let mut reader = Reader::on_topic(&hospital, "vitals");
    ambulance.send("monitor", first);
    reader.wait_for_items(first.len());
    ambulance.cut();
    (hospital, ambulance, reader)
}

#[test]
fn a_full_buffer_refuses_with_507_keeps_what_it_accepted_and_accepts_again_once_drained() {
    let readings = noise(3000, 1000);
    let (_hospital, mut ambulance, mut reader) = cut_off_with_little_room("refuse", &readings[..50]);
    let client = ambulance.node.client();
    let post =
        |from: usize| client.post_items("monitor", NDJSON, readings[from..from + 50].join("\n").as_bytes(), None);
    let accepted = (50..readings.len()).step_by(50).find(|from| post(*from).is_err()).expect("it should fill");
    assert!(accepted >= 500, "it was full after only {accepted} kB");
    let problem = refusal(post(accepted), 507);
    assert!(problem.detail.contains("buffer"), "{problem:?}");
    assert_eq!(ambulance.status().unwrap().buffer.held_by[0].circuit, reader.id);

    ambulance.node.restart().unwrap();
    ambulance.heal();
    reader.wait_for_items(accepted);
    wait_for("room", || post(accepted), Result::is_ok).unwrap();
    reader.assert_whole(&ambulance, "monitor", &readings[..accepted + 50]);
}

#[test]
fn dropping_the_oldest_keeps_the_newest_and_counts_the_rest_in_a_gap() {
    let readings = noise(3000, 1000);
    let (_hospital, ambulance, mut reader) = cut_off_with_little_room("drop-oldest", &readings[..50]);
    for request in readings[50..].chunks(50) {
        ambulance.send("monitor", request);
    }
    let buffer = ambulance.status().unwrap().buffer;
    assert!(buffer.used_bytes <= buffer.limit_bytes, "{buffer:?}");

    ambulance.heal();
    assert!(reader.finish(&ambulance, "monitor").ends_with(&readings[2500..]));
    assert!(reader.assert_accounts_for(&readings) > 0);
    let mut gaps = reader.notices().filter(|notice| notice.kind == NoticeKind::Gap);
    assert!(gaps.all(|gap| gap.reason.as_deref() == Some("buffer full")));
}

#[test]
fn a_numbered_series_of_keys_takes_no_room_and_its_latest_is_still_accepted_once() {
    let mut node = Provider::found_with("solo", &["--max-idempotency-keys=3"]);
    let mut reader = Reader::on_topic(&node, "pulse");
    node.offer("pulse", Announcement::new("pulse"));
    let post = |node: &Provider, key: &str, body: &str| {
        node.post_items_with("pulse", NDJSON, &[("numbered", "true")], body.as_bytes(), Some(key))
    };
    let mut readings = Vec::from_iter((0..20).map(|number| number.to_string()));
    for reading in &readings {
        post(&node, &format!("long-{reading}"), reading).unwrap();
    }
    node.node.restart().unwrap();
    assert_eq!(post(&node, "long-19", "19").unwrap(), 1);
    for (key, body, status) in [("long-19", "0", 422), ("long-9", "9", 422), ("long", "0", 400)] {
        refusal(post(&node, key, body), status);
    }

    for series in 'a'..='i' {
        post(&node, &format!("{series}1"), "true").unwrap();
        readings.push("true".into());
    }
    assert_eq!(post(&node, "long-19", "19").unwrap(), 1, "a series that is crowded out keeps its latest key");
    reader.assert_whole(&node, "pulse", &readings);
}
