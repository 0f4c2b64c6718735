//! Numbers, dates and SenML on their way through a real node, and replay.

use hourglass_client::Announcement;

use super::*;

fn pairs<const N: usize>(items: [(&str, &str); N]) -> [(String, String); N] {
    items.map(|(time, payload)| (time.into(), payload.into()))
}

#[test]
fn large_ids_keep_their_digits_and_stay_apart_and_a_nan_cell_is_null() {
    let desk = Desk::new();
    let ids = ["9007199254740992", "9007199254740993", "18446744073709551615"];
    let readings = ids.map(|id| format!("{{\"id\":{id}}}\n"));
    stdout_of(desk.publish("ids.jsonl", readings.concat(), &[]));
    stdout_of(desk.publish("ids.csv", format!("id\n{}", ids.join("\n")), &[]));
    for (id, reading) in ids.iter().zip(readings) {
        let chosen = ["subscribe", "+", "--from", "start", "--until", "now", "--where", &format!("id = {id}")];
        assert_eq!(stdout_of(desk.solo.run(&chosen)), reading.repeat(2));
    }
    stdout_of(desk.publish("pulse.csv", "n,hr\n1,80\n2,NaN\n3,82\n", &[]));
    assert_eq!(desk.payloads("pulse.csv"), [r#"{"n":1,"hr":80}"#, r#"{"n":2,"hr":null}"#, r#"{"n":3,"hr":82}"#]);
}

#[test]
fn a_windows_table_keeps_its_keys_and_times_under_a_title_and_a_bad_time_is_refused() {
    let desk = Desk::new();
    let flags = ["--time-field", "taken"];
    let table = "taken,note\r\n2026-12-25 08:00:00,\"two\r\nlines\"\r\n2026-12-25 08:00:01,one\r\n";
    let wanted = pairs([
        ("2026-12-25T08:00:00.000Z", r#"{"taken":"2026-12-25 08:00:00","note":"two\r\nlines"}"#),
        ("2026-12-25T08:00:01.000Z", r#"{"taken":"2026-12-25 08:00:01","note":"one"}"#),
    ]);
    for (name, title) in [("plain.csv", ""), ("titled.csv", "Ward 3 export\r\n")] {
        stdout_of(desk.publish(name, format!("\u{feff}{title}{table}"), &flags));
        assert_eq!(desk.items(name), wanted);
    }
    assert_refused(desk.publish("bad.csv", format!("\u{feff}{table}soon,late\r\n"), &flags), &["line 5", "`soon`"]);
    assert!(desk.solo.service("bad.csv").is_err());
}

#[test]
fn a_file_settles_the_order_of_its_dates_for_batches_that_would_not() {
    let desk = Desk::new();
    let padding = "x".repeat(600_000);
    let readings =
        ["03/04/2026", "04/04/2026", "05/04/2026", "13/04/2026"].map(|t| format!(r#"{{"t":"{t}","p":"{padding}"}}"#));
    let early = readings[..3].join("\n");
    assert_refused(desk.publish("a.jsonl", early, &["--time-field=t"]), &["line 1", "`03/04/2026`", "--dates dmy"]);
    stdout_of(desk.publish("a.jsonl", readings.join("\n"), &["--time-field=t", "--utc-offset", "-01:00"]));
    let (times, payloads): (Vec<_>, Vec<_>) = desk.items("a.jsonl").into_iter().unzip();
    assert_eq!(times, ["03", "04", "05", "13"].map(|day| format!("2026-04-{day}T01:00:00.000Z")));
    assert!(payloads == readings, "JSON arrives as it was sent");
}

#[test]
fn over_http_a_body_or_a_parameter_settles_what_is_ambiguous() {
    let desk = Desk::new();
    desk.solo.offer("s", Announcement::new("t").time_field("t"));
    let post = |query: &str, body: &str| {
        let (status, answer) =
            desk.solo.http(&format!("POST /v1/services/s/items{query}"), &[("Content-Type", "text/csv")], body);
        format!("{status} {}", answer[0]["detail"])
    };
    for (query, body, wanted) in [
        ("", "t,n\n03/04/2026,1", "--dates mdy (over HTTP, `--dates VALUE` is the parameter `?dates=VALUE`)"),
        ("?dates=mdy", "t\tn\n03/04/2026\t1,234", "--decimal comma (over HTTP, `--decimal VALUE` is"),
        ("", "2026-03-04,1", "--columns time,temp (over HTTP, `--columns VALUE` is"),
        ("", "t,n2026-03-04", "--data-binary"),
        ("?dates=soon", "", "`dmy`, `mdy`"),
        ("?date=dmy", "", "no parameter `date`"),
    ] {
        let answer = post(query, body);
        assert!(answer.starts_with("400") && answer.contains(wanted), "{answer}");
    }
    assert_eq!(
        post("?dates=mdy&decimal=comma&separator=tab&columns=t,n&utc-offset=+01:00", "03/04/26 1:00\t1,234"),
        "200 null"
    );
    assert_eq!(post("", "t,n\n03/04/2026,2\n13/04/2026,3"), "200 null");
    let wanted = pairs([
        ("2026-03-04T00:00:00.000Z", r#"{"t":"2026-03-04T00:00:00Z","n":1.234}"#),
        ("2026-04-03T00:00:00.000Z", r#"{"t":"2026-04-03","n":2}"#),
        ("2026-04-13T00:00:00.000Z", r#"{"t":"2026-04-13","n":3}"#),
    ]);
    assert_eq!(desk.items("s"), wanted);
}

#[test]
fn a_senml_record_is_an_item_with_its_own_time_from_a_file_and_over_http() {
    let desk = Desk::new();
    let pack = r#"[{"bn":"bed:","bt":1.7e9,"n":"hr","t":0.5,"v":80},{"n":"spo2","v":97},{"bt":0,"n":"on","vb":true}]"#;
    let before = hourglass_model::Timestamp::from(std::time::SystemTime::now()).to_string();
    stdout_of(desk.publish("pack.json", pack, &[]));
    desk.solo.offer("posted", Announcement::new("t"));
    assert_eq!(desk.solo.post_items("posted", "application/senml+json", pack.as_bytes(), None).unwrap(), 3);
    for name in ["pack.json", "posted"] {
        let items = desk.items(name);
        let wanted = pairs([
            ("2023-11-14T22:13:20.000Z", r#"{"n":"bed:spo2","t":1700000000,"v":97}"#),
            ("2023-11-14T22:13:20.500Z", r#"{"n":"bed:hr","t":1700000000.5,"v":80}"#),
        ]);
        assert_eq!(items[..2], wanted);
        assert!(items[2].0[..19] >= before[..19], "{items:?}");
    }
    assert_refused(desk.publish("bad.senml", r#"[{"v":1}]"#, &[]), &["line 1", "no name"]);
}

#[test]
fn a_replay_holds_each_item_until_it_is_due_and_a_signal_says_how_far_it_got() {
    let desk = Desk::new();
    let table = "t,n\n0,1\n1,2\n1000000,3\n";
    assert_refused(desk.publish("a.csv", table, &["--pace", "10x"]), &["--time-field", "10/s"]);
    let mut replay = desk.start("a.csv", &["--pace", "10x", "--time-field", "t"]);
    replay.wait_to_say("the item on line 4 is due in");
    assert!(replay.signal(Signal::INT).exits(1).contains("2 items accepted, the last from line 3"));
    assert!(desk.solo.service("a.csv").unwrap().listing.ended);
    assert_eq!(desk.items("a.csv")[1].0, "1970-01-01T00:00:01.000Z");

    let said = desk.publish("b.csv", table, &["--pace", "20/s"]).stderr;
    assert_eq!(said, b"hourglass: 3 items accepted as solo/b.csv\n", "there is no bar where there is no terminal");
}
