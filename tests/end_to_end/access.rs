//! Who may use a node's API, and its files.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use hourglass_client::Announcement;

use crate::support::{Provider, circuit, command, output_of, refusal, stderr_of, stdout_of, vitals};

#[test]
fn a_token_allows_only_its_scopes_and_nothing_once_it_is_revoked() {
    let mut hospital = Provider::found("hospital");
    let [publisher, reader, admin] = ["publish", "read", "admin"].map(|scope| {
        let token = stdout_of(hospital.run(&["token", "create", scope, "--scope", scope]));
        assert!(!hospital.node.log().contains(token.trim()));
        hospital.node.client().with_token(&token)
    });
    hospital.node.restart().unwrap();
    let announcement = Announcement::new("vitals");
    let hcdl = circuit("", r#"<producer topic="vitals"/>"#);

    publisher.announce("monitor", &announcement).unwrap();
    publisher.publish("monitor", &[1]).unwrap();
    refusal(publisher.open_circuit(&hcdl), 403);
    reader.open_circuit(&hcdl).unwrap();
    refusal(reader.announce("monitor", &announcement), 403);
    refusal(reader.publish("monitor", &[2]), 403);
    for lesser in [&publisher, &reader] {
        refusal(lesser.invite_edge("amb"), 403);
        refusal(lesser.create_token("more", &["admin"]), 403);
    }
    admin.invite_edge("amb").unwrap();
    refusal(hospital.node.client().with_token("not-a-token").status(), 401);

    admin.revoke_token("publish").unwrap();
    refusal(publisher.publish("monitor", &[3]), 401);
    hospital.node.restart().unwrap();
    refusal(publisher.publish("monitor", &[4]), 401);
    assert_eq!(admin.service("monitor").unwrap().seq, 1);
}

#[test]
fn a_web_page_cannot_reach_the_api_unless_it_is_allowed() {
    let flags = ["--allow-host", "gateway.test", "--allow-origin", "http://console.test"];
    let hospital = Provider::found_with("hospital", &flags);
    let own = format!("http://{}", hospital.node.api());
    for (service, header, status) in [
        ("a", ("Host", "other.test"), 403),
        ("b", ("Origin", "http://other.test"), 403),
        ("c", ("Origin", "null"), 403),
        ("d", ("Host", "gateway.test"), 201),
        ("e", ("Origin", "http://console.test"), 201),
        ("f", ("Origin", own.as_str()), 201),
    ] {
        let answer = hospital.http(&format!("PUT /v1/services/{service}"), &[header], r#"{"topics":["vitals"]}"#);
        assert_eq!(answer.0, status, "{header:?} gave {answer:?}");
    }
    hospital.wait_to_find("vitals", &["hospital/d", "hospital/e", "hospital/f"]);
}

fn everything_under(path: &Path) -> Vec<PathBuf> {
    let children = fs::read_dir(path).into_iter().flatten().flatten();
    children.flat_map(|child| everything_under(&child.path())).chain([path.to_owned()]).collect()
}

#[test]
fn keys_and_readings_are_readable_by_their_owner_alone() {
    let hospital = Provider::found("hospital");
    for mut provider in [hospital.add_edge("amb"), hospital] {
        provider.offer("monitor", Announcement::new("vitals"));
        provider.send("monitor", &vitals(25));
        provider.node.kill();
        let paths = everything_under(&provider.node.data_dir());
        assert!(paths.iter().any(|path| path.ends_with("identity.key")), "{paths:?}");
        for path in paths {
            assert_eq!(fs::metadata(&path).unwrap().permissions().mode() & 0o077, 0, "{path:?}");
        }
    }
}

#[test]
fn a_second_node_on_a_data_directory_exits_1_and_the_first_goes_on() {
    let hospital = Provider::found("hospital");
    let mut second = command(&["node", "--api", "127.0.0.1:0", "--listen", "127.0.0.1:0", "--data-dir"]);
    let message = stderr_of(output_of(second.arg(hospital.node.data_dir())), 1);
    assert!(message.contains("in use"), "{message}");
    hospital.offer("monitor", Announcement::new("vitals"));
    hospital.send("monitor", &vitals(25));
}
