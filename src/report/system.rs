//! What a report takes from the operating system.

use std::collections::BTreeMap;
use std::fs;
use std::process::Stdio;
use std::time::Duration;

use tokio::process::Command;

use super::{Names, Part};
use crate::host::accounts::LocalAccounts;

const JOURNAL_DEADLINE: Duration = Duration::from_secs(30);

pub fn versions() -> BTreeMap<&'static str, String> {
    let release = read("/etc/os-release");
    let os = release.lines().find_map(|line| line.strip_prefix("PRETTY_NAME=")).unwrap_or_default().trim_matches('"');
    let versions = [
        ("migctl", env!("CARGO_PKG_VERSION").to_owned()),
        ("architecture", std::env::consts::ARCH.to_owned()),
        ("kernel", read("/proc/sys/kernel/osrelease")),
        ("os", os.to_owned()),
        // It differs from the library's after an upgrade without a reload, when NVML says nothing.
        ("kernel_module", read("/sys/module/nvidia/version")),
    ];
    versions.into_iter().filter(|(_, version)| !version.is_empty()).collect()
}

/// The host's names, its local accounts of people, and whoever runs this.
pub fn names() -> Names {
    let variables = |keys: &'static [&str]| keys.iter().filter_map(|key| std::env::var(key).ok());
    // In a pod, only the variable has the node's name.
    let full = [read("/proc/sys/kernel/hostname"), read("/etc/hostname")].into_iter().chain(variables(&["NODE_NAME"]));
    let hosts = full.flat_map(|name| [name.split('.').next().unwrap_or_default().to_owned(), name]).collect();
    let accounts = LocalAccounts::read();
    let users = accounts.people().map(str::to_owned).chain(variables(&["USER", "LOGNAME", "SUDO_USER"]));
    Names { hosts, users: users.filter(|name| name != "root").collect() }
}

/// The last lines of migd's units.
pub async fn journal() -> Part<Vec<String>> {
    journalctl(&["--lines=1000", "--unit=migd.service", "--unit=mig-ready.service", "--unit=mig-node-agent.service"])
        .await
}

/// The last Xid errors of the kernel module, from every boot: a GPU that fell off the bus is often rebooted first.
pub async fn xid() -> Part<Vec<String>> {
    let mut lines = journalctl(&["--lines=200", "--identifier=kernel", "--grep=NVRM: Xid"]).await?;
    // With a pattern, some versions print the newest first.
    lines.sort();
    Ok(lines)
}

async fn journalctl(matches: &[&str]) -> Part<Vec<String>> {
    let mut command = Command::new("journalctl");
    command.args(["--system", "--no-pager", "--no-hostname", "--utc", "--output=short-iso-precise"]).args(matches);
    let output = tokio::time::timeout(JOURNAL_DEADLINE, command.stdin(Stdio::null()).kill_on_drop(true).output()).await;
    let output = output.map_err(|_| format!("journalctl did not end within {} s", JOURNAL_DEADLINE.as_secs()))?;
    let output = output.map_err(|error| format!("cannot run journalctl: {error}"))?;
    let text = String::from_utf8_lossy(&output.stdout);
    let lines: Vec<String> = text.lines().filter(|line| !line.starts_with("-- ")).map(str::to_owned).collect();
    // It exits 1 when nothing matches, and 0 when there is no journal, so its complaint is what counts.
    match String::from_utf8_lossy(&output.stderr).lines().next_back() {
        Some(complaint) if lines.is_empty() => Err(format!("journalctl says: {}", complaint.trim())),
        _ => Ok(lines),
    }
}

fn read(path: &str) -> String {
    fs::read_to_string(path).unwrap_or_default().trim().to_owned()
}
