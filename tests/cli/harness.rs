//! Ways to run migctl. None reaches the system bus or a real driver.

use std::io::Write;
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Output, Stdio};
use std::time::{Duration, Instant};

use rustix::process::{Pid, Signal, kill_process};
use serde_json::Value;
use tempfile::TempDir;

use crate::support::Sim;

pub const MIGCTL: &str = env!("CARGO_BIN_EXE_migctl");
pub const FIXTURES: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/fixtures");

#[derive(Debug)]
pub struct Ran {
    pub code: Option<i32>,
    pub out: String,
    pub err: String,
}

impl From<Output> for Ran {
    fn from(output: Output) -> Self {
        let text = |bytes| String::from_utf8(bytes).unwrap();
        Self { code: output.status.code(), out: text(output.stdout), err: text(output.stderr) }
    }
}

impl Ran {
    pub fn of(child: Child) -> Self {
        child.wait_with_output().unwrap().into()
    }

    #[track_caller]
    pub fn exits(self, code: i32) -> Self {
        assert_eq!(self.code, Some(code), "{}{}", self.out, self.err);
        self
    }

    #[track_caller]
    pub fn prints(self, text: &str) -> Self {
        assert!(self.out.contains(text), "no {text:?} in:\n{}", self.out);
        self
    }

    #[track_caller]
    pub fn complains(self, text: &str) -> Self {
        assert!(self.err.contains(text), "no {text:?} in:\n{}", self.err);
        self
    }

    /// Fails unless the output is exactly one object.
    #[track_caller]
    pub fn json(&self) -> Value {
        let value: Value = serde_json::from_str(&self.out).unwrap_or_else(|error| panic!("{error}: {self:?}"));
        assert!(value.is_object(), "{value}");
        value
    }
}

/// A program with no settings from the environment, and with the default action for each signal. A run in the
/// background or under nohup would otherwise pass its ignored signals on.
pub fn plain(program: &str) -> Command {
    let mut command = Command::new("/usr/bin/env");
    command.args(["--default-signal", program]);
    for name in ["MIGD_ROOT", "NO_COLOR", "CLICOLOR", "CLICOLOR_FORCE", "NOTIFY_SOCKET", "JOURNAL_STREAM"] {
        command.env_remove(name);
    }
    command.current_dir(FIXTURES).stdin(Stdio::null()).stdout(Stdio::piped()).stderr(Stdio::piped());
    command
}

pub trait Target {
    /// migctl with the flags that choose this target.
    fn migctl(&self) -> Command;

    fn command(&self, line: &str) -> Command {
        let mut command = self.migctl();
        command.args(line.split_whitespace());
        command
    }

    fn run(&self, line: &str) -> Ran {
        self.command(line).output().unwrap().into()
    }

    fn feed(&self, line: &str, input: &str) -> Ran {
        let mut child = self.command(line).stdin(Stdio::piped()).spawn().unwrap();
        child.stdin.take().unwrap().write_all(input.as_bytes()).unwrap();
        Ran::of(child)
    }
}

pub struct Simulated {
    pub spec: &'static str,
    pub home: TempDir,
}

impl Simulated {
    pub fn new(spec: &'static str) -> Self {
        Self { spec, home: TempDir::new().unwrap() }
    }
}

impl Target for Simulated {
    fn migctl(&self) -> Command {
        let mut command = plain(MIGCTL);
        command.args(["--simulate", self.spec]).env("XDG_STATE_HOME", self.home.path());
        command
    }
}

/// `--direct` on the simulated library.
impl Target for Sim {
    fn migctl(&self) -> Command {
        let mut command = plain(MIGCTL);
        command.arg("--direct").env("MIGD_ROOT", self.root());
        command
    }
}

pub struct Daemon {
    process: Child,
    pub sim: Sim,
}

impl Daemon {
    pub fn new(spec: &str) -> Self {
        Self::on(Sim::new(spec))
    }

    pub fn on(sim: Sim) -> Self {
        Self::logging_to(sim, Stdio::null())
    }

    pub fn logging_to(sim: Sim, log: Stdio) -> Self {
        let daemon = Self { process: serve(sim.root(), log), sim };
        daemon.run("wait --timeout 30");
        daemon
    }

    pub fn pid(&self) -> u32 {
        self.process.id()
    }

    pub fn kill(&mut self) {
        self.process.kill().unwrap();
        self.process.wait().unwrap();
    }

    pub fn start(&mut self) {
        self.process = serve(self.sim.root(), Stdio::null());
    }
}

impl Drop for Daemon {
    fn drop(&mut self) {
        self.kill();
    }
}

impl Target for Daemon {
    fn migctl(&self) -> Command {
        let mut command = plain(MIGCTL);
        command.arg("--address").arg(socket(self.sim.root()));
        command
    }
}

fn socket(root: &Path) -> PathBuf {
    root.join("run/migd/migd.sock")
}

fn serve(root: &Path, log: Stdio) -> Child {
    let mut command = plain(env!("CARGO_BIN_EXE_migd"));
    command.args(["--platform", "container", "--root"]).arg(root).stdout(Stdio::null()).stderr(log);
    let child = command.spawn().unwrap();
    until("migd listens", || UnixStream::connect(socket(root)).is_ok());
    child
}

pub fn until(what: &str, mut condition: impl FnMut() -> bool) {
    let deadline = Instant::now() + Duration::from_secs(30);
    while !condition() {
        assert!(Instant::now() < deadline, "timed out until {what}");
        std::thread::sleep(Duration::from_millis(5));
    }
}

pub fn signal(child: &Child, signal: Signal) {
    kill_process(Pid::from_child(child), signal).unwrap();
}

/// A host whose leases are not private, because only a test host can have a device filter.
pub fn open_to_all(spec: &str) -> Sim {
    let sim = Sim::new(spec);
    std::fs::write(sim.root().join("etc/migd/config.d/leases.toml"), "leases.private = false").unwrap();
    sim
}
