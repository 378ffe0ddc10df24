//! Users: their names, for the history and the journal, and which processes and groups are theirs.

use nix::unistd::{Uid, User};
use procfs::process::Process;

/// Distributions keep the uids below this one for the system's own accounts.
pub const FIRST_PERSON: u32 = 1000;

/// A user as `uid 1000 (ada)`. Through sudo it is `uid 0 (root, logged in as ada)`. It may block on the network.
pub fn describe_user(uid: u32, pid: Option<u32>) -> String {
    let login = pid.and_then(|pid| Process::new(pid.try_into().ok()?).ok()?.loginuid().ok());
    match (user_name(uid), login.filter(|login| ![uid, u32::MAX].contains(login)).and_then(user_name)) {
        (Some(name), Some(login)) => format!("uid {uid} ({name}, logged in as {login})"),
        (Some(name), None) => format!("uid {uid} ({name})"),
        (None, _) => format!("uid {uid}"),
    }
}

/// The name of an account. It may block on the network.
pub fn user_name(uid: u32) -> Option<String> {
    Some(User::from_uid(Uid::from_raw(uid)).ok()??.name)
}

/// The supplementary groups of a process of `uid`.
pub fn groups_of(pid: u32, uid: u32) -> Vec<u32> {
    process_of(pid, uid).and_then(|process| process.status().ok()).map(|status| status.groups).unwrap_or_default()
}

/// When a process of `uid` started, in clock ticks since the boot.
pub fn start_time_of(pid: u32, uid: u32) -> Option<u64> {
    Some(process_of(pid, uid)?.stat().ok()?.starttime)
}

/// A process of `uid`. There is none if it has gone, and its PID is now another user's.
fn process_of(pid: u32, uid: u32) -> Option<Process> {
    Process::new(pid.try_into().ok()?).ok().filter(|process| process.uid().is_ok_and(|owner| owner == uid))
}
