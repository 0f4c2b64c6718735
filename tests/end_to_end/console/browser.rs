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
    profile: TempDir,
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
        let mut browser = Browser { agent, session, _driver: driver, profile };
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

    pub fn count(&self, selector: &str) -> u64 {
        self.evaluate(&format!("document.querySelectorAll({}).length", json!(selector))).as_u64().unwrap()
    }

    /// The text of each element that matches.
    pub fn texts(&self, selector: &str) -> Vec<String> {
        let all = format!("[...document.querySelectorAll({})].map(it => it.textContent)", json!(selector));
        serde_json::from_value(self.evaluate(&all)).unwrap()
    }

    /// Clicks the first button in view that has this text.
    pub fn click_button(&self, text: &str) {
        let mark = format!(
            "document.querySelector('[data-wanted]')?.removeAttribute('data-wanted'), [...document.querySelectorAll('button')]
                .find(it => it.textContent == {} && it.checkVisibility())?.setAttribute('data-wanted', {0})",
            json!(text)
        );
        let selector = format!("[data-wanted={}]", json!(text));
        wait_for(text, || (self.evaluate(&mark), self.count(&selector)).1, |count| *count > 0);
        self.click(&selector);
    }

    /// Moves the pointer to a place in an element, given as shares of its width and height.
    pub fn hover(&self, selector: &str, across: f64, down: f64) {
        let element = format!("document.querySelector({})", json!(selector));
        let area =
            self.evaluate(&format!("{element}.scrollIntoView({{block: 'center'}}), {element}.getBoundingClientRect()"));
        let at = |start: &str, length: &str, share: f64| {
            area[start].as_f64().unwrap() + share * area[length].as_f64().unwrap()
        };
        let event = json!({"type": "mouseMoved", "x": at("x", "width", across), "y": at("y", "height", down)});
        self.devtools("Input.dispatchMouseEvent", event);
    }

    /// Opens a tab and goes to it. Returns its handle.
    pub fn new_tab(&self, url: &str) -> Value {
        let handle = self.post("/window/new", json!({"type": "tab"}))["handle"].take();
        self.go_to_tab(&handle);
        self.open(url);
        handle
    }

    pub fn current_tab(&self) -> Value {
        let mut answer = self.agent.get(format!("{}/window", self.session)).call().unwrap();
        serde_json::from_reader::<_, Value>(answer.body_mut().as_reader()).unwrap()["value"].take()
    }

    pub fn go_to_tab(&self, handle: &Value) {
        self.post("/window", json!({"handle": handle}));
    }

    /// Clicks a button that saves a file. Returns the file's name and text.
    pub fn download(&self, button: &str) -> (String, String) {
        let folder = tempfile::tempdir_in(self.profile.path()).unwrap();
        self.devtools("Browser.setDownloadBehavior", json!({"behavior": "allow", "downloadPath": folder.path()}));
        self.click_button(button);
        let names = || {
            Vec::from_iter(folder.path().read_dir().unwrap().map(|it| it.unwrap().file_name().into_string().unwrap()))
        };
        let name = wait_for("a file", names, |names| matches!(&names[..], [name] if name.ends_with(".csv"))).remove(0);
        let text = std::fs::read_to_string(folder.path().join(&name)).unwrap();
        (name, text)
    }

    /// Checks that the page fits a phone. With `HOURGLASS_SCREENSHOTS` set to a folder, it also leaves pictures of the
    /// page there: wide and narrow, in light and dark.
    #[track_caller]
    pub fn check_looks(&self, name: &str) {
        let folder = std::env::var_os("HOURGLASS_SCREENSHOTS");
        for width in [380, 1200] {
            self.resize(width, 800);
            wait_for(
                "the page to fit",
                || self.evaluate("document.documentElement.scrollWidth"),
                |it| it.as_u64() <= Some(width.into()),
            );
            let Some(folder) = &folder else { continue };
            // The page draws again within a second.
            std::thread::sleep(std::time::Duration::from_millis(1300));
            for scheme in ["dark", "light"] {
                let features = json!([{"name": "prefers-color-scheme", "value": scheme}]);
                self.devtools("Emulation.setEmulatedMedia", json!({"features": features}));
                let height = self.evaluate("Math.min(1600, document.documentElement.scrollHeight)");
                let clip = json!({"x": 0, "y": 0, "width": width, "height": height, "scale": 1});
                let shot =
                    self.devtools("Page.captureScreenshot", json!({"captureBeyondViewport": true, "clip": clip}));
                let png = base64::engine::general_purpose::STANDARD.decode(shot["data"].as_str().unwrap()).unwrap();
                std::fs::write(Path::new(folder).join(format!("{name}-{width}-{scheme}.png")), png).unwrap();
            }
        }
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
