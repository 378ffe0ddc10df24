//! Seeded random histories of applies, faults, kills, power cuts, busy instances and reboots, held to the promises:
//!
//! 1. Success is true.
//! 2. Nothing is touched before the whole plan is known to fit.
//! 3. Nobody loses a device that they hold.
//! 4. Only what differs changes.
//! 5. All or nothing, with the clients back.
//! 6. The layout is there before its clients start.
//! 7. At most one reboot for a layout, and never because a GPU is busy.
//! 8. Idle costs nothing.
//!
//! Each then meets some troubles, and ends by following the remedy that its status gives. One in four goes on under a
//! scheduler, one in eight to pools and leases, and one in eight to services on named instances.

mod goals;
mod history;
mod holders;
mod leases;
mod services;
mod troubles;

use std::collections::BTreeMap;
use std::ops::Range;
use std::panic::{AssertUnwindSafe, catch_unwind};

use history::History;

const HISTORIES: u64 = 10_000;
/// How many of them run where `MIGD_QUICK` is set.
const QUICK_HISTORIES: u64 = 2_500;
const THREADS: u64 = 2;
const ENDINGS: &str = "applied, unchanged, refused, rolled-back, reboot-required, rebooting, killed, boot, repair, \
    withdrawn, forget, reset-failed, cancel, damaged file, full disk, lost card, removed card, moved card, \
    swapped card, driver reload in mid-job, driver gone in mid-job, card lost in mid-job, disk full in mid-job, \
    cancel in mid-job, damage and kill, remedy: reapply, remedy: forget, remedy: reset-failed, remedy: reboot, \
    remedy: free the disk, remedy: load the driver, lease: asked, lease: given back, lease: work, lease: an hour, \
    lease: kill, lease: power cut, lease: driver error, lease: reload, lease: full disk, lease: refuses a job, \
    lease: beside a job, lease: boot, lease: served after a wait, lease: asked for GPUs, lease: clock step, \
    lease: fork, lease: stopped, lease: restart, lease: sick GPU, lease: pool of whole GPUs, \
    holders: refused, holders: forced, holders: beside a job, holders: killed, holders: repair, holders: no repair, \
    services: killed, services: rolled back for one, services: some restarted, services: boot, services: repair";

/// Counts how the events ended, and tells the story of the first few histories that break a promise.
fn run(seeds: impl Iterator<Item = u64>) -> (BTreeMap<&'static str, u32>, Vec<String>) {
    let mut endings = BTreeMap::new();
    let broken = seeds.filter_map(|seed| {
        let mut history = History::new(seed);
        let outcome = catch_unwind(AssertUnwindSafe(|| history.run(&mut endings)));
        outcome.is_err().then(|| format!("seed {seed}: {}", history.story()))
    });
    let broken = broken.take(4).collect();
    (endings, broken)
}

fn seeds() -> Range<u64> {
    let given = |name| std::env::var(name).ok().filter(|value| !value.is_empty());
    let Some(range) = given("MIGD_SEEDS") else {
        return 0..if given("MIGD_QUICK").is_some() { QUICK_HISTORIES } else { HISTORIES };
    };
    let (first, end) = range.split_once("..").expect("MIGD_SEEDS is a range, such as 7..8");
    first.parse().unwrap()..end.parse().unwrap()
}

#[test]
fn ten_thousand_histories_keep_the_promises() {
    let Range { start, end } = seeds();
    let histories = end - start;
    println!("{histories} histories");
    let share = |first| std::thread::spawn(move || run((start + first..end).step_by(THREADS as usize)));
    let threads: Vec<_> = (0..THREADS).map(share).collect();
    let (counts, broken): (Vec<_>, Vec<_>) = threads.into_iter().map(|thread| thread.join().unwrap()).unzip();
    assert!(broken.concat().is_empty(), "{}", broken.concat().join("\n\n"));

    for ending in ENDINGS.split(", ") {
        let count: u32 = counts.iter().filter_map(|counts| counts.get(ending)).sum();
        println!("{ending}: {count}");
        assert!(histories < QUICK_HISTORIES || u64::from(count) > histories / 1000, "the histories hardly reach it");
    }
}
