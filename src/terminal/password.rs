//! polkit's password prompt, for terminals that have no desktop agent behind them.

use std::process::Stdio;
use std::time::Duration;

use rustix::process::{Pid, Signal, geteuid, kill_process};
use tokio::io::AsyncReadExt;
use tokio::process::{Child, Command};

use crate::api::Endpoint;

const REGISTRATION_TIMEOUT: Duration = Duration::from_secs(5);

/// Answers polkit for this process until it is dropped.
pub struct PasswordAgent(Child);

impl PasswordAgent {
    /// Starts `pkttyagent`, where a prompt is possible. Without an agent the daemon's refusal says what to do, so a
    /// failure to start one is not reported.
    pub async fn start(endpoint: &Endpoint) -> Option<Self> {
        if *endpoint != (Endpoint::Bus { interactive: true }) || geteuid().is_root() {
            return None;
        }
        let mut command = Command::new("pkttyagent");
        command.args(["--fallback", "--notify-fd", "1"]).stdout(Stdio::piped()).stderr(Stdio::null());
        let mut agent = Self(command.spawn().ok()?);
        // It closes the descriptor once it has registered.
        let mut notice = agent.0.stdout.take()?;
        tokio::time::timeout(REGISTRATION_TIMEOUT, notice.read_to_end(&mut Vec::new())).await.ok()?.ok()?;
        Some(agent)
    }
}

impl Drop for PasswordAgent {
    fn drop(&mut self) {
        // SIGTERM lets it turn the terminal's echo back on.
        if let Some(pid) = self.0.id().and_then(|id| Pid::from_raw(id.try_into().ok()?)) {
            let _ = kill_process(pid, Signal::TERM);
        }
    }
}
