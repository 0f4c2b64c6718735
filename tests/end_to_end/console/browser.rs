//! Chromium, driven through ChromeDriver.

use std::io::{BufRead, BufReader};
use std::path::Path;
use std::process::Command;

use base64::Engine;
use serde_json::{Value, json};
use tempfile::TempDir;
use ureq::Agent;

use crate::support::{Background, find_program, has_programs, wait_for};

/// WebDriver's codes for keys.
pub const CONTROL: char = '\u{e009}';
pub const ENTER: char = '\u{e007}';
pub const TAB: char = '\u{e004}';

pub struct Browser {
    agent: Agent,
    session: String,
    _driver: Background,
    _profile: TempDir,
}

impl Browser {
    pub fn or_skip() -> Option<Browser> {
        if !has_programs(&["chromium", "chromedriver"]) {
            return None;
        }
        let (said, pipe) = std::io::pipe().unwrap();
        let profile = tempfile::tempdir().unwrap();
        let driver = Background::start(Command::new("chromedriver").arg("--port=0").stdout(pipe));
        let port_in = |line: String| Some(line.split_once("successfully on port ")?.1.trim_end_matches('.').to_owned());
        let port = BufReader::new(said).lines().map(Result::unwrap).find_map(port_in).unwrap();
        let flags = "--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking \
            --disable-component-update --disable-sync --no-proxy-server --disable-dev-shm-usage";
        let mut flags = Vec::from_iter(flags.split_whitespace().map(String::from));
        flags.push("--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1".into());
        flags.push(format!("--user-data-dir={}", profile.path().display()));
        flags.extend(rustix::process::geteuid().is_root().then(|| "--no-sandbox".into()));
        let agent = Agent::config_builder().proxy(None).http_status_as_error(false).build().into();
        let session = format!("http://127.0.0.1:{port}/session");
        let mut browser = Browser { agent, session, _driver: driver, _profile: profile };
        let options = json!({"binary": find_program("chromium"), "args": flags});
        let wanted = json!({"goog:chromeOptions": options, "goog:loggingPrefs": {"browser": "SEVERE"}});
        let opened = browser.post("", json!({"capabilities": {"alwaysMatch": wanted}}));
        browser.session += &format!("/{}", opened["sessionId"].as_str().unwrap());
        browser.resize(1200, 800);
        Some(browser)
    }

    #[track_caller]
    fn post(&self, path: &str, body: Value) -> Value {
        let mut answer = self.agent.post(format!("{}{path}", self.session)).send(body.to_string()).unwrap();
        let value = serde_json::from_reader::<_, Value>(answer.body_mut().as_reader()).unwrap()["value"].take();
        assert!(answer.status().is_success(), "{path}: {}", value["message"]);
        value
    }

    pub fn devtools(&self, command: &str, parameters: Value) -> Value {
        self.post("/goog/cdp/execute", json!({"cmd": command, "params": parameters}))
    }

    pub fn resize(&self, width: u32, height: u32) {
        let metrics = json!({"width": width, "height": height, "deviceScaleFactor": 1, "mobile": width < 600});
        self.devtools("Emulation.setDeviceMetricsOverride", metrics);
    }

    pub fn open(&self, url: &str) {
        self.post("/url", json!({"url": url}));
    }

    pub fn evaluate(&self, expression: &str) -> Value {
        self.post("/execute/sync", json!({"script": format!("return {expression}"), "args": []}))
    }

    /// The text of all the elements that match, with single spaces.
    pub fn text(&self, selector: &str) -> String {
        let all = format!("[...document.querySelectorAll({})]", json!(selector));
        let text = self.evaluate(&format!("{all}.map(it => it.innerText ?? it.textContent).join(' ')"));
        Vec::from_iter(text.as_str().unwrap().split_whitespace()).join(" ")
    }

    #[track_caller]
    pub fn wait_to_read(&self, selector: &str, words: &str) {
        wait_for(&format!("`{words}` in {selector}"), || self.text(selector), |text| text.contains(words));
    }

    fn element(&self, selector: &str) -> String {
        let query = format!("document.querySelector({})", json!(selector));
        let found = wait_for(selector, || self.evaluate(&query), Value::is_object);
        format!("/element/{}", found.as_object().unwrap().values().next().unwrap().as_str().unwrap())
    }

    pub fn click(&self, selector: &str) {
        self.post(&(self.element(selector) + "/click"), json!({}));
    }

    pub fn press(&self, selector: &str, keys: &str) {
        self.post(&(self.element(selector) + "/value"), json!({"text": keys}));
    }

    pub fn fill(&self, selector: &str, keys: &str) {
        self.post(&(self.element(selector) + "/clear"), json!({}));
        self.press(selector, keys);
    }

    /// They are left in `target/tmp`, to be looked at.
    pub fn screenshot(&self, name: &str) {
        let shot = self.devtools("Page.captureScreenshot", json!({}));
        let png = base64::engine::general_purpose::STANDARD.decode(shot["data"].as_str().unwrap()).unwrap();
        std::fs::write(Path::new(env!("CARGO_TARGET_TMPDIR")).join(format!("console-{name}.png")), png).unwrap();
    }

    /// An answer with an error status is the node's refusal, and not a bug in the page.
    #[track_caller]
    pub fn assert_no_errors(&self) {
        let log = self.post("/se/log", json!({"type": "browser"}));
        let errors = Vec::from_iter(log.as_array().unwrap().iter().filter(|line| line["source"] != "network"));
        assert!(errors.is_empty(), "{errors:#?}");
    }
}

impl Drop for Browser {
    fn drop(&mut self) {
        let _ = self.agent.delete(&self.session).call();
    }
}
