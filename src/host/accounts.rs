//! Users' names, for the history and the journal, and their groups.

use nix::unistd::{Uid, User};

/// A user as `uid 1000 (ada)`. Through sudo it is `uid 0 (root, logged in as ada)`. It may block on the network.
pub fn describe_user(uid: u32, pid: Option<u32>) -> String {
    let login = pid.and_then(|pid| procfs::process::Process::new(pid.try_into().ok()?).ok()?.loginuid().ok());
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

/// The supplementary groups of a process of `uid`. There are none if it has gone, and its PID is now another user's.
pub fn groups_of(pid: u32, uid: u32) -> Vec<u32> {
    let status = pid.try_into().ok().and_then(|pid| procfs::process::Process::new(pid).ok()?.status().ok());
    status.filter(|status| status.euid == uid).map(|status| status.groups).unwrap_or_default()
}
