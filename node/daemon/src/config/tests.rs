use std::time::Duration;

use hourglass_model::WhenFull;

use super::*;

const FILE: &str = r#"
# The ward's gateway.
name = "ward-3"
data_dir = "data"
listen = "[::]:17000"
advertise = "ward-3.example.org:17000"
dial-via = "Core.example.org:16800 = [::1]:9000"
Allow-Host = ["gateway.local:8080", "::1"]
allow_origin = "HTTPS://console.example.org:443/"
retain = "2 days"
buffer-limit = 1_000_000
when-full = "drop-oldest"
max-depth = 0x10
"#;

fn load(bytes: &[u8]) -> (tempfile::TempDir, Result<Config, ConfigError>) {
    load_with(bytes, &[])
}

fn load_with(bytes: &[u8], flags: &[&str]) -> (tempfile::TempDir, Result<Config, ConfigError>) {
    let root = tempfile::tempdir().unwrap();
    std::fs::write(root.path().join("node.toml"), bytes).unwrap();
    let config = Config::load(Some(&root.path().join("node.toml")), &NodeOptions::from_flags(flags));
    (root, config)
}

#[test]
fn a_file_means_the_same_however_it_was_saved() {
    let windows = format!("\u{feff}{}\r\n\r\n", FILE.replace('\n', "\r\n"));
    let utf16: Vec<u8> = windows.encode_utf16().flat_map(u16::to_le_bytes).collect();
    for bytes in [FILE.as_bytes(), windows.as_bytes(), &utf16] {
        let (root, config) = load(bytes);
        let config = config.unwrap();
        assert_eq!(config.settings.name.as_ref().unwrap().as_str(), "ward-3");
        assert_eq!(config.data_dir, root.path().join("data"));
        assert_eq!(config.listen_address().to_string(), "[::]:17000");
        assert_eq!(config.advertise, ["ward-3.example.org:17000".parse().unwrap()]);
        assert_eq!(config.dial_via.route("core.example.org:16800".into()), "[::1]:9000");
        assert_eq!(config.dial_via.route("core.example.org:16802".into()), "core.example.org:16802");
        assert_eq!(config.allow_hosts, ["gateway.local", "::1"]);
        assert_eq!(config.allow_origins, ["https://console.example.org".parse().unwrap()]);
        assert_eq!(config.settings.retain, Duration::from_secs(2 * 86_400));
        assert_eq!((config.settings.buffer_limit, config.settings.when_full), (1_000_000, WhenFull::DropOldest));
        assert_eq!(config.max_depth, 16);
    }
}

#[test]
fn a_flag_that_is_given_replaces_the_files_value() {
    let config = load_with(FILE.as_bytes(), &["--allow-host", "a,b", "c", "--data-dir=here"]).1.unwrap();
    assert_eq!(config.allow_hosts, ["a", "b", "c"]);
    assert_eq!(config.data_dir, Path::new("here"));
    assert_eq!(config.max_depth, 16);
    let refusal = load_with(FILE.as_bytes(), &["--max-depth=257"]).1.unwrap_err();
    assert_eq!(refusal.to_string(), "--max-depth: `257` is not a whole number from 1 to 256");
}

#[test]
fn an_error_names_its_line_and_key() {
    for (line, expected) in [
        ("bufer-limit = '1GiB'", "`bufer-limit`: there is no such key; did you mean `buffer-limit`?"),
        ("[node]", "`node`: there is no such key"),
        ("mqtt = 1883", "`mqtt`: `1883` is not HOST:PORT"),
        ("[[mqtt.topic]]", "`match`: this [[mqtt.topic]] lacks it"),
        ("[[mqtt.topics]]", "`topics`: there is no such key; did you mean `topic`?"),
        ("[[mqtt.bridge]]", "`broker`: this [[mqtt.bridge]] lacks it"),
        ("mqtt.topic = 'a'", "`topic`: it cannot be a TOML string; write its keys under [[mqtt.topic]]"),
        ("retain = 24", "`retain`: `24` has no unit"),
        ("retain = 24h", "`retain`: this is not TOML"),
        ("retain = ['1h']", "`retain`: it cannot be a TOML array"),
        ("max_depth = 9", "`max_depth`: it is set twice"),
        ("max-depth = 9", "`max-depth`: this is not TOML (duplicate key)"),
        ("api = 16801", "`api`: `16801` is not HOST:PORT"),
        ("listen = '0.0.0.0:65536'", "`listen`: `0.0.0.0:65536` is not HOST:PORT"),
        ("advertise = '0.0.0.0:16800'", "`advertise`: nobody can dial"),
        ("dial-via = '127.0.0.1:9000'", "`dial-via`: `127.0.0.1:9000` is not CORE=OTHER"),
        ("allow-origin = '*'", "`allow-origin`: `*` is not an origin"),
        ("allow-host = 'http://a'", "`allow-host`: `http://a` is not a host"),
        ("max-item-size = '65MiB'", "`max-item-size`: it can be at most 64 MiB"),
        ("buffer-limit = 0", "`buffer-limit`: nothing would fit"),
        ("data-dir = \"d\\new\"", "`data-dir`: `d\\new` holds a control character"),
        ("join = 'nonsense'", "`join`: "),
    ] {
        let error = check_config(&format!("max-depth = 8\r\n\r\n{line}\r\n"), Path::new("")).unwrap_err().to_string();
        assert!(error.starts_with(&format!("line 3: {expected}")), "{line} gave {error}");
    }
}

#[test]
fn a_certificate_that_would_stop_a_start_is_an_error() {
    let error = |text| check_config(text, Path::new("")).unwrap_err().to_string();
    assert!(error("tls-cert = 'node.pem'").contains("go together"));
    assert!(error("tls-cert = 'absent.pem'\ntls-key = 'absent.pem'").contains("absent.pem: cannot read it"));
}

#[test]
fn nesting_in_a_file_cannot_overflow_the_stack() {
    assert!(check_config(&format!("name = {}", "[".repeat(100_000)), Path::new("")).is_err());
}

#[test]
fn a_founder_is_named_after_its_machine_where_that_can_be() {
    assert_eq!(values::name_of_host("gateway.example.org").as_str(), "gateway");
    assert_eq!(values::name_of_host("(none)").as_str(), "hourglass");
}

#[test]
fn mqtt_listens_by_a_key_a_section_or_a_flag_and_a_clash_is_explained() {
    let rule = "[[mqtt.topic]]\nMatch = 'a/+'\ntime-field = 'at'\n[mqtt.topic.predicates]\nward = -3\nload = 0.5\n";
    let listens = |config: &Config| (config.mqtt.listen.as_ref().unwrap().port, config.mqtt.rules.len());
    assert_eq!(listens(&load(b"mqtt = 'localhost:1'").1.unwrap()), (1, 0));
    assert_eq!(listens(&load(format!("[mqtt]\nlisten = 'localhost:2'\n{rule}").as_bytes()).1.unwrap()), (2, 1));
    let config = load_with(rule.as_bytes(), &["--mqtt=localhost:3"]).1.unwrap();
    assert_eq!(listens(&config), (3, 1));
    assert_eq!(serde_json::to_string(&config.mqtt.rules[0].plain_predicates).unwrap(), r#"{"load":0.5,"ward":-3}"#);

    let clash = check_config(&format!("mqtt = 'localhost:1'\n{rule}"), Path::new("")).unwrap_err().to_string();
    assert!(clash.starts_with("line 2: ") && clash.contains("`[mqtt]` and under it `listen"), "{clash}");
}

#[test]
fn an_error_in_a_section_names_its_line_and_key_and_no_password() {
    const RULE: &str = "[[mqtt.topic]]\nmatch = 'a/+'\ntime_field = 'at'";
    const BRIDGE: &str = "[[mqtt.bridge]]\nbroker = 'mqtt://localhost:1883'\nread = 'a'";
    for (section, line, expected) in [
        (RULE, "servise = 'a'", "`servise`: there is no such key; did you mean `service`?"),
        (RULE, "qos = 1", "`qos`: there is no such key; the keys of [[mqtt.topic]] are match, topic"),
        (RULE, "retain = '1h'", "`retain`: it stands under [[mqtt.topic]], but is a key of the node"),
        (RULE, "time-field = 'at'", "`time-field`: it is set twice"),
        (RULE, "topic = 'b/+'", "`topic`: `b/+` is not a valid topic"),
        (RULE, "service = '$b'", "`service`: `$b` begins with `$`"),
        (RULE, "service = 'b{2}'", "`service`: `b{2}` names a wildcard that `a/+` does not have"),
        (RULE, "predicates = { ward = '{ward}' }", "`predicates`: `{ward}` names a wildcard"),
        (RULE, "predicates = { ward = [3] }", "`predicates`: `ward` must be text in quotes"),
        (RULE, "predicates = ['ward=3']", "`predicates`: write them as a table"),
        (RULE, "allow = ['a b']", "`allow`: `a b` is not a valid provider name"),
        (RULE, "format = 'yaml'", "`format`: `yaml` is not a format"),
        ("[[mqtt.topic]]\nmatch = '#'\n[[mqtt.topic]]", "match = 'a'", "`match`: the rule for `#` comes first"),
        (BRIDGE, "password = 'hunter2'", "`password`: a broker takes one only with a `username`"),
        (BRIDGE, "password = hunter2", "`password`: this is not TOML"),
        (BRIDGE, "where = 'n > 1'", "`where`: it narrows `write`"),
        (BRIDGE, "hcdl = 'out.hcdl'", "`hcdl`: it takes the circuit itself"),
        (BRIDGE, "hcdl = '<circuit/>'", "`hcdl`: in its line 1, "),
        (
            BRIDGE,
            "[[mqtt.bridge]]\nbroker = 'localhost:1883'\nread = 'b'",
            "`name`: an earlier bridge goes the same way",
        ),
        ("[[mqtt.bridge]]\nbroker = 'a:1'\nwrite = 'a'", "where = 'n >'", "`where`: "),
        ("[[mqtt.bridge]]\n\n", "broker = 'mqtt://me:hunter2@a:1'", "`broker`: write only HOST:PORT"),
        ("[[mqtt.bridge]]\nbroker = 'a:1'\n", "write = '$rejected'", "`write`: `$rejected` never leaves this node"),
        ("[[mqtt.bridge]]\n\n", "broker = 'mqtts://a:8883'", "`broker`: TLS and WebSocket are not supported"),
    ] {
        let error = check_config(&format!("{section}\n{line}"), Path::new("")).unwrap_err().to_string();
        assert!(error.starts_with(&format!("line 4: {expected}")) && !error.contains("hunter2"), "{line} gave {error}");
    }
}
