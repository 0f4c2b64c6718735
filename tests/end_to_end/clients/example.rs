//! Finds an example and what runs it, and keeps what it prints.

use std::ffi::OsString;
use std::fs;
use std::net::SocketAddr;
use std::process::{ChildStdin, Command, Stdio};

use tempfile::NamedTempFile;

use crate::support::{Background, binary, example, has_programs, skip};

#[derive(Clone, Copy)]
pub enum Language {
    Curl,
    Python,
    Rust,
}

/// A program and its first arguments.
pub struct Example(Vec<OsString>);

/// Dropping it is a `kill -9`. It prints its stderr if the test fails.
pub struct Running {
    pub process: Background,
    stdout: NamedTempFile,
    stderr: NamedTempFile,
}

impl Example {
    pub fn or_skip(language: Language, name: &str) -> Option<Example> {
        match language {
            Language::Curl => has_programs(&["bash", "curl", "jq"])
                .then(|| Example(vec!["bash".into(), example(&format!("curl/{name}.sh")).into()])),
            Language::Python => Example::python_or_skip(name, "json"),
            Language::Rust => match binary().with_file_name("examples").join(name) {
                built if built.is_file() => Some(Example(vec![built.into()])),
                _ => skip(&format!("the example {name} is not built; run `cargo build --examples`")),
            },
        }
    }

    /// Debian's modules are only for Debian's Python, which may not be the first on the path.
    pub fn python_or_skip(name: &str, module: &str) -> Option<Example> {
        let check = format!("import sys, {module}; assert sys.version_info >= (3, 11)");
        match ["/usr/bin/python3", "python3"].into_iter().find(|python| succeeds(python, &["-c", &check])) {
            Some(python) => Some(Example(vec![python.into(), example(&format!("python/{name}.py")).into()])),
            None => skip(&format!("Python 3.11 or later with {module} is not installed")),
        }
    }

    pub fn start(&self, api: SocketAddr, token: &str) -> Running {
        self.start_with(api, token, |command| command)
    }

    pub fn start_with(
        &self,
        api: SocketAddr,
        token: &str,
        adjust: impl FnOnce(&mut Command) -> &mut Command,
    ) -> Running {
        let [stdout, stderr] = [(); 2].map(|()| NamedTempFile::new().unwrap());
        let mut command = Command::new(&self.0[0]);
        command.args(&self.0[1..]).env("HOURGLASS_API", api.to_string()).env("HOURGLASS_TOKEN", token);
        command.env("PYTHONDONTWRITEBYTECODE", "1");
        command.stdin(Stdio::null()).stdout(stdout.reopen().unwrap()).stderr(stderr.reopen().unwrap());
        Running { process: Background::start(adjust(&mut command)), stdout, stderr }
    }
}

impl Running {
    pub fn stdin(&mut self) -> ChildStdin {
        self.process.stdin.take().unwrap()
    }

    pub fn stdout(&self) -> String {
        fs::read_to_string(&self.stdout).unwrap()
    }

    pub fn stderr(&self) -> String {
        fs::read_to_string(&self.stderr).unwrap()
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        if std::thread::panicking() {
            eprintln!("---- the example's stderr ----\n{}", self.stderr());
        }
    }
}

fn succeeds(program: &str, arguments: &[&str]) -> bool {
    Command::new(program).args(arguments).output().is_ok_and(|output| output.status.success())
}
