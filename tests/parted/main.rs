//! The shipped migctl as nvidia-mig-parted, and that tool's commands under migctl's name, on the simulated library.

mod advice;
mod apply;
mod checkpoint;
mod export;
mod hooks;
mod migrate;
#[path = "../support/mod.rs"]
mod support;

use std::fs;
use std::ops::Deref;
use std::os::unix::process::CommandExt;
use std::process::{Command, Stdio};

use support::Sim;

const LAYOUTS: &str = "\
version: v1
mig-configs:
  off: [{devices: all, mig-enabled: false}]
  halves: [{devices: all, mig-enabled: true, mig-devices: {3g.40gb: 2}}]
  whole: [{devices: [0], mig-enabled: true, mig-devices: {7g.80gb: 1}}]
  foreign: [{devices: all, mig-enabled: true, mig-devices: {2g.10gb: 3}}]
";

/// A root with simulated GPUs and `layouts.yaml`, which is also the working folder of every command.
struct Host(Sim);

#[derive(Debug)]
struct Outcome {
    code: Option<i32>,
    stdout: String,
    stderr: String,
}

impl Deref for Host {
    type Target = Sim;

    fn deref(&self) -> &Sim {
        &self.0
    }
}

impl Host {
    fn new(spec: &str) -> Self {
        let host = Self(Sim::new(spec));
        host.write("layouts.yaml", LAYOUTS);
        host
    }

    fn write(&self, path: &str, text: &str) {
        let path = self.root().join(path);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(path, text).unwrap();
    }

    fn read(&self, path: &str) -> String {
        fs::read_to_string(self.root().join(path)).unwrap_or_else(|error| panic!("{path}: {error}"))
    }

    fn has(&self, path: &str) -> bool {
        self.root().join(path).symlink_metadata().is_ok()
    }

    fn command(&self, name: &str, line: &str) -> Command {
        let mut command = Command::new(env!("CARGO_BIN_EXE_migctl"));
        command.arg0(name).args(line.split_whitespace()).current_dir(self.root()).stdin(Stdio::null());
        command.env_clear().env("PATH", "/usr/bin:/bin").env("MIGD_ROOT", self.root());
        // A daemon on the bus of the machine that runs the tests must never get these requests.
        command.env("DBUS_SYSTEM_BUS_ADDRESS", "unix:path=no-bus");
        command
    }

    fn parted_command(&self, line: &str) -> Command {
        self.command("/usr/bin/nvidia-mig-parted", line)
    }

    fn parted(&self, line: &str) -> Outcome {
        run(&mut self.parted_command(line))
    }

    fn migctl(&self, line: &str) -> Outcome {
        run(&mut self.command("migctl", &format!("--direct {line}")))
    }
}

fn run(command: &mut Command) -> Outcome {
    let output = command.output().unwrap();
    let text = |bytes| String::from_utf8(bytes).unwrap();
    Outcome { code: output.status.code(), stdout: text(output.stdout), stderr: text(output.stderr) }
}

impl Outcome {
    #[track_caller]
    fn ok(self) -> Self {
        assert_eq!(self.code, Some(0), "{self:?}");
        self
    }

    #[track_caller]
    fn prints(self, text: &str) {
        assert_eq!(self.ok().stdout.trim_end(), text.trim_end());
    }

    #[track_caller]
    fn warns(self, words: &str) -> Self {
        assert!(self.stderr.contains(words), "{self:?}");
        self
    }

    #[track_caller]
    fn fails(self, code: i32, words: &str) -> Self {
        assert_eq!(self.code, Some(code), "{self:?}");
        self.warns(words)
    }

    #[track_caller]
    fn json(self) -> serde_json::Value {
        serde_json::from_str(&self.ok().stdout).unwrap()
    }
}
