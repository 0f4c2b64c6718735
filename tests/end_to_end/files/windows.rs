//! HCDL, configs and scenarios, as Notepad and PowerShell save them.

use super::*;
use crate::support::output_of;

/// With CRLF: as UTF-8 with a byte order mark, as UTF-16, and as Windows-1252. Each says so where it has `ENCODING`.
fn as_windows_saves(text: &str) -> [Vec<u8>; 3] {
    let declaring = |encoding| text.replace('\n', "\r\n").replace("ENCODING", encoding);
    let ansi = |character: char| if character == '€' { 0x80 } else { u8::try_from(character).unwrap() };
    [
        format!("\u{feff}{}", declaring("utf-8")).into(),
        format!("\u{feff}{}", declaring("utf-16")).encode_utf16().flat_map(u16::to_le_bytes).collect(),
        declaring("windows-1252").chars().map(ansi).collect(),
    ]
}

fn check(path: &str) -> Output {
    output_of(&mut command(&["check", path]))
}

#[test]
fn a_circuit_and_its_condition_mean_the_same_however_they_were_saved() {
    let desk = Desk::new();
    stdout_of(desk.publish("t", "{\"site\":\"Cafe\"}\n{\"site\":\"Café €\"}\n", &[]));
    let hcdl = "<?xml version=\"1.0\" encoding=\"ENCODING\"?>\n<circuit from=\"start\" until=\"now\"><consumer>\n\
                <filter where=\"site = 'Café €'\n AND true\"><producer topic=\"t\"/></filter></consumer></circuit>\n";
    for saved in as_windows_saves(hcdl) {
        let path = desk.save("WARD.XML", saved);
        assert!(stdout_of(check(&path)).contains("valid HCDL"));
        assert_eq!(stdout_of(desk.solo.run(&["subscribe", "--hcdl", &path])), "{\"site\":\"Café €\"}\n");
    }
    for saved in as_windows_saves("site = 'Café €' /* the café */\nAND true\n") {
        let condition = hourglass_model::decode_text(&saved).unwrap();
        let chosen = ["subscribe", "t", "--from", "start", "--until", "now", "--where", &condition];
        assert_eq!(stdout_of(desk.solo.run(&chosen)), "{\"site\":\"Café €\"}\n");
    }
}

#[test]
fn a_node_starts_from_a_config_however_it_was_saved() {
    let desk = Desk::new();
    for saved in as_windows_saves("# Café €\nmax-item-size = \"5000\"\n") {
        let path = desk.save("node.toml", saved);
        assert!(stdout_of(check(&path)).contains("a valid node config"));
        let configured = Provider::found_with("configured", &["--config", &path]);
        assert_eq!(configured.status().unwrap().limits.unwrap().item_bytes, 5000);
    }
    assert_refused(check(&desk.save("node.toml", r#"data-dir = "C:\Users\ann""#)), &["line 1", "`data-dir`"]);
}

#[test]
fn a_scenario_is_read_however_it_was_saved_and_a_backslash_in_a_path_is_named() {
    let desk = Desk::new();
    fs::create_dir(desk.path("data")).unwrap();
    desk.save("data/résumé.csv", "hr\n70\n");
    let scenario = |file: &str| {
        format!("duration = '1s'\n[[provider]]\nname = 'a'\n[[producer]]\nprovider = 'a'\ntopic = 't'\nfile = {file}\n")
    };
    for saved in as_windows_saves(&scenario("'data/résumé.csv'")) {
        assert!(stdout_of(check(&desk.save("ward.toml", saved))).contains("a valid scenario"));
    }
    for path in [r#""data\pulse.csv""#, r"'data\résumé.csv'", r#""data\résumé.csv""#] {
        assert_refused(check(&desk.save("ward.toml", scenario(path))), &["ward.toml:7:", "with `/`"]);
    }
}
