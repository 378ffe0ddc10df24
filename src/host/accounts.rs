//! Users: their names, for the history and the journal, and which processes and groups are theirs.

use std::ops::RangeInclusive;

use nix::unistd::{Uid, User};
use procfs::process::Process;

use crate::model::{Fault, FaultKind};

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

/// The uid and the name of an account that is given by either. It may block on the network.
pub fn find_user(word: &str) -> Result<(u32, String), Fault> {
    let by_uid = || User::from_uid(Uid::from_raw(word.parse().ok()?)).ok()?;
    let unknown = format!("there is no user {word:?} on this host; give a name or a uid that `id` knows");
    let user =
        User::from_name(word).ok().flatten().or_else(by_uid).ok_or(Fault::new(FaultKind::InvalidArgs, unknown))?;
    // Two accounts may share a uid, and a lease has the name that its uid gives.
    Ok((user.uid.as_raw(), user_name(user.uid.as_raw()).unwrap_or(user.name)))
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

/// What `/etc/passwd` and `/etc/subuid` say. Unlike a lookup, reading them never waits for the network.
pub struct LocalAccounts {
    passwd: String,
    subuid: String,
}

impl LocalAccounts {
    pub fn read() -> Self {
        let read = |path| String::from_utf8_lossy(&std::fs::read(path).unwrap_or_default()).into_owned();
        Self { passwd: read("/etc/passwd"), subuid: read("/etc/subuid") }
    }

    /// The system accounts under which NVIDIA's services run. Debian calls nvidia-persistenced's `nvpd`.
    pub fn nvidias(&self) -> impl Iterator<Item = u32> {
        let own = self.all().filter(|(name, _)| name.starts_with("nvidia-") || *name == "nvpd");
        own.map(|(_, uid)| uid).filter(|uid| *uid < FIRST_PERSON)
    }

    /// The names of the accounts that belong to people.
    pub fn people(&self) -> impl Iterator<Item = &str> {
        const NOBODY: u32 = 65534;
        self.all().filter(|(_, uid)| (FIRST_PERSON..NOBODY).contains(uid)).map(|(name, _)| name)
    }

    fn all(&self) -> impl Iterator<Item = (&str, u32)> {
        self.passwd.lines().filter_map(|line| {
            let mut fields = line.split(':');
            Some((fields.next()?, fields.nth(1)?.parse().ok()?))
        })
    }

    /// A user's own uid, and then the subordinate ones that their rootless containers run as.
    pub fn uids_of(&self, uid: u32, name: &str) -> Vec<RangeInclusive<u32>> {
        let number = uid.to_string();
        let range = |line: &str| {
            let rest = [name, &number].iter().find_map(|owner| line.strip_prefix(owner)?.strip_prefix(':'))?;
            let (first, count) = rest.split_once(':')?;
            let (first, count): (u32, u32) = (first.parse().ok()?, count.parse().ok()?);
            Some(first..=first.checked_add(count.checked_sub(1)?)?)
        };
        [uid..=uid].into_iter().chain(self.subuid.lines().filter_map(range)).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::LocalAccounts;

    #[test]
    fn only_whole_lines_of_the_user_and_only_system_accounts_count() {
        let accounts = LocalAccounts {
            passwd: "nvidia-dcgm:x:998:1::/:\nnvidia-fan:x:1001:1::/:\nnvpd:x:105:1::/:\nnvpdx:x:106:1::/:\n".into(),
            subuid: "ada:100:10\nadam:200:10\n7:300:1\n70:400:1\nada:500:0\nada:4294967295:2\nada:x\n".into(),
        };
        assert_eq!(accounts.nvidias().collect::<Vec<_>>(), [998, 105]);
        assert_eq!(accounts.people().collect::<Vec<_>>(), ["nvidia-fan"]);
        assert_eq!(accounts.uids_of(7, "ada"), [7..=7, 100..=109, 300..=300]);
    }
}
