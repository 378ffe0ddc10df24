//! A simulated driver root for one test. Include it with `#[path = "../support/mod.rs"] mod support;`.

#![allow(dead_code, reason = "each test binary uses a part")]

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::LazyLock;

use serde_json::Value;
use tempfile::TempDir;

const FILES: [&str; 3] = ["usr/lib/libnvidia-ml.so.1", "usr/bin/nvidia-smi", "usr/bin/simctl"];

/// Built once for each test binary.
static INSTALLED: LazyLock<PathBuf> = LazyLock::new(|| {
    let root = Path::new(env!("CARGO_TARGET_TMPDIR")).join(concat!("nvml-sim-", env!("CARGO_CRATE_NAME")));
    let install = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/nvml-sim/install");
    assert!(Command::new(install).arg(&root).status().unwrap().success(), "cannot build the simulated driver");
    root
});

/// A temporary folder that is both a driver root with its own machine and a `--root` whose settings point at it.
pub struct Sim {
    folder: TempDir,
}

impl Sim {
    /// `spec` is as `2xH100-80GB,A30-24GB`.
    pub fn new(spec: &str) -> Self {
        let sim = Self { folder: TempDir::new_in(INSTALLED.parent().unwrap()).unwrap() };
        for folder in ["usr/lib", "usr/bin", "proc", "dev", "etc/migd/config.d"] {
            fs::create_dir_all(sim.root().join(folder)).unwrap();
        }
        // With this file the root has its own /proc, so a real driver's tables are never read.
        fs::write(sim.root().join("proc/devices"), "").unwrap();
        for file in FILES {
            fs::hard_link(INSTALLED.join(file), sim.root().join(file)).unwrap();
        }
        let setting = format!("driver-root = {}\n", Value::from(sim.root().to_str().unwrap()));
        fs::write(sim.root().join("etc/migd/config.d/00-simulator.toml"), setting).unwrap();
        sim.ctl(&format!("init {spec}"));
        sim
    }

    pub fn root(&self) -> &Path {
        self.folder.path()
    }

    /// A `simctl` command, split at spaces, that has not been started.
    pub fn simctl(&self, line: &str) -> Command {
        let mut command = Command::new(self.root().join("usr/bin/simctl"));
        command.args(line.split_whitespace());
        command
    }

    /// Runs a `simctl` command that must succeed, and gives its output.
    pub fn ctl(&self, line: &str) -> String {
        let output = self.simctl(line).output().unwrap();
        assert!(output.status.success(), "simctl {line}: {}", String::from_utf8_lossy(&output.stderr));
        String::from_utf8(output.stdout).unwrap()
    }

    pub fn show(&self) -> Value {
        serde_json::from_str(&self.ctl("show")).unwrap()
    }

    pub fn log(&self) -> Vec<Value> {
        serde_json::from_str(&self.ctl("log")).unwrap()
    }

    /// One of `sessions`, `changes`, `destroys`, `compute_destroys`, `resets` and `reboots`.
    pub fn counter(&self, name: &str) -> u64 {
        self.show()["counters"][name].as_u64().unwrap()
    }

    /// The GPU instances of one GPU in order of placement, each as `3g.40gb@4`.
    pub fn instances(&self, gpu: usize) -> Vec<String> {
        let describe = |it: &Value| format!("{}@{}", it["profile"].as_str().unwrap(), it["start"]);
        self.show()["gpus"][gpu]["instances"].as_array().unwrap().iter().map(describe).collect()
    }
}
