//! TLS for the API and MQTT, with certificates from OpenSSL, and curl and Mosquitto as clients.

use std::fs;
use std::path::Path;
use std::process::{Command, Output};

use hourglass_emulation::real::{Node, NodeError};

use crate::support::{binary, command, has_programs, noise, output_of, stdout_of};

/// As the manual has it. Makes `NAME.pem` and `NAME.key`.
fn make_certificate(folder: &Path, name: &str) {
    let flags = format!(
        "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 1 -subj /CN=node -keyout {name}.key -out {name}.pem \
         -addext subjectAltName=IP:127.0.0.1 -addext basicConstraints=critical,CA:FALSE"
    );
    stdout_of(output_of(Command::new("openssl").args(flags.split(' ')).current_dir(folder)));
}

fn start(folder: &Path, certificate: &str, key: &str) -> Result<Node, NodeError> {
    let flags =
        [("cert", certificate), ("key", key)].map(|(it, file)| format!("--tls-{it}={}", folder.join(file).display()));
    Node::core(binary(), &["--name=node", "--mqtt=127.0.0.1:0", &flags[0], &flags[1]])
}

fn trusting(certificate: &Path, node: &Node, arguments: &[&str]) -> Output {
    let mut command = command(arguments);
    command.env("SSL_CERT_FILE", certificate).env_remove("SSL_CERT_DIR");
    output_of(command.arg(format!("--api=https://{}", node.api())))
}

fn stderr(output: Output) -> String {
    assert!(!output.status.success());
    String::from_utf8(output.stderr).unwrap()
}

#[test]
fn readings_come_in_by_mqtt_and_go_out_by_http_and_nothing_plain_is_taken() {
    if !has_programs(&["openssl", "curl", "mosquitto_pub", "mosquitto_sub"]) {
        return;
    }
    let folder = tempfile::tempdir().unwrap();
    make_certificate(folder.path(), "node");
    let node = start(folder.path(), "node.pem", "node.key").unwrap();
    let certificate = folder.path().join("node.pem");
    let port = node.log().lines().find_map(|line| Some(line.split_once("mqtt 127.0.0.1:")?.1.to_owned())).unwrap();
    let mosquitto = |program: &str, flags: &[&str], is_secured: bool| {
        let mut command = Command::new(program);
        command
            .args(["-h", "127.0.0.1", "-p", &port, "-q", "1", "-t", "t"])
            .args(flags)
            .env("XDG_CONFIG_HOME", folder.path());
        output_of(command.args(is_secured.then_some([Path::new("--cafile"), &certificate]).into_iter().flatten()))
    };
    let reading = noise(1, 50_000).remove(0);
    let session = ["-c", "-i", "reader"];
    stdout_of(mosquitto("mosquitto_sub", &[&session[..], &["-E"]].concat(), true));
    assert!(!mosquitto("mosquitto_pub", &["-m", "plain"], false).status.success());
    stdout_of(mosquitto("mosquitto_pub", &["-m", &reading], true));
    assert_eq!(stdout_of(mosquitto("mosquitto_sub", &[&session[..], &["-C", "1"]].concat(), true)).trim(), reading);
    let read = trusting(&certificate, &node, &["subscribe", "t", "--from=start", "--until=now"]);
    assert_eq!(stdout_of(read).trim(), reading);

    let origin = format!("https://{}", node.api());
    let mut curl = Command::new("curl");
    curl.args([
        "-qfsS",
        "--noproxy",
        "*",
        "-H",
        &format!("Origin: {origin}"),
        &format!("{origin}/v1/status"),
        "--cacert",
    ]);
    assert!(stdout_of(output_of(curl.arg(&certificate))).contains(r#""name":"node""#));
    assert!(node.client().status().unwrap_err().to_string().contains("https://"));
}

#[test]
fn a_renewed_certificate_is_taken_up_and_a_wrong_one_is_named() {
    if !has_programs(&["openssl"]) {
        return;
    }
    let folder = tempfile::tempdir().unwrap();
    let file = |name: &str| folder.path().join(name);
    for name in ["node", "next"].iter() {
        make_certificate(folder.path(), name);
    }
    for (certificate, key, words) in [
        ("node.pem", "next.key", "is not the key of"),
        ("node.key", "node.key", "holds no certificate"),
        ("node.pem", "absent", "cannot read"),
    ] {
        let refusal = start(folder.path(), certificate, key).map(drop).unwrap_err().to_string();
        assert!(refusal.contains(words) && refusal.contains("status: 2"), "{refusal}");
    }
    let node = start(folder.path(), "node.pem", "node.key").unwrap();
    assert!(stderr(trusting(&file("next.pem"), &node, &["status"])).contains("certificate"));
    for kind in ["pem", "key"] {
        let saved_on_windows =
            format!("\u{feff}{}", fs::read_to_string(file(&format!("next.{kind}"))).unwrap().replace('\n', "\r\n"));
        fs::write(file(&format!("node.{kind}")), saved_on_windows).unwrap();
    }
    stdout_of(trusting(&file("next.pem"), &node, &["status"]));
}
