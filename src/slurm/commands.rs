//! Runs Slurm's commands and systemctl.

use std::collections::BTreeMap;
use std::process::Stdio;
use std::time::Duration;

use crate::model::{Fault, FaultKind};

/// Longer than systemd gives a unit to stop, and than Slurm's commands try to connect.
const DEADLINE: Duration = Duration::from_secs(120);

/// What a command printed.
pub struct Output {
    pub stdout: String,
    pub stderr: String,
    /// Set unless it succeeded.
    pub failure: Option<Fault>,
}

impl Output {
    pub fn checked(self) -> Result<String, Fault> {
        self.failure.map_or(Ok(self.stdout), Err)
    }
}

/// What is added to a command's environment, such as where Slurm's configuration is.
pub type Variables = BTreeMap<String, String>;

pub async fn run(variables: &Variables, program: &str, arguments: &[&str]) -> Output {
    let mut command = tokio::process::Command::new(program);
    command.args(arguments).env("SLURM_TIME_FORMAT", "%s").envs(variables);
    let failure = |cause: &str| {
        let message = format!("`{program} {}` failed: {}", arguments.join(" "), cause.trim().replace('\n', "; "));
        Some(Fault::new(FaultKind::Vetoed, message))
    };
    let silent = |cause: &str| Output { stdout: String::new(), stderr: String::new(), failure: failure(cause) };
    match tokio::time::timeout(DEADLINE, command.stdin(Stdio::null()).kill_on_drop(true).output()).await {
        Ok(Ok(output)) => {
            let [stdout, stderr] =
                [output.stdout, output.stderr].map(|bytes| String::from_utf8_lossy(&bytes).into_owned());
            let cause = if stderr.is_empty() { &stdout } else { &stderr };
            Output { failure: failure(cause).filter(|_| !output.status.success()), stdout, stderr }
        }
        Ok(Err(error)) => silent(&format!("{error}; put it on the PATH of the migd-slurm units")),
        Err(_) => silent(&format!("it did not end within {}", humantime::format_duration(DEADLINE))),
    }
}
