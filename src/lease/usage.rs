//! Who has used how much: writing the charges of leases into the files of their days, and adding them up.

use std::collections::{BTreeMap, BTreeSet};

use super::view;
use crate::model::{Accounting, Share, UserUsage};
use crate::store::{Charge, Ledger, Store, StoreError, UsageDay, UsageFile};

const DAY_USEC: u64 = 24 * 60 * 60 * 1_000_000;
const HOUR_USEC: f64 = 3600e6;
/// For how many days use is kept, and for how many of them lease by lease.
const KEPT_DAYS: u64 = 400;
const DETAILED_DAYS: u64 = 62;
/// The most leases that one day lists. Further ones are added up for each user.
const MOST_LEASES_OF_A_DAY: usize = 5000;

/// Adds charges to their days, sums up the days that are over, and removes the oldest. Adding a charge again changes
/// nothing, so a crash counts none twice.
pub fn record(store: &Store, charges: &[Charge], now_usec: u64) -> Result<(), StoreError> {
    let today = now_usec / DAY_USEC;
    for (day, new) in by_day(charges, today) {
        let known = match read_day(store, day, false) {
            Err(error) if error.is_damage() => {
                tracing::warn!("{error}; the use of that day so far is lost");
                Vec::new()
            }
            known => known?,
        };
        store.save_usage(UsageFile::Charges(day), &UsageDay { charges: merged(known, new) })?;
        if day < today {
            summarise(store, day)?;
        }
    }
    let (detailed, summarised) = store.usage_days();
    for day in detailed.iter().copied().filter(|day| *day < today) {
        let summary = if summarised.contains(&day) { Ok(()) } else { summarise(store, day) };
        // A damaged day stays, so that `usage` goes on naming it.
        if day + KEPT_DAYS < today || (summary.is_ok() && day + DETAILED_DAYS < today) {
            store.remove_usage(UsageFile::Charges(day))?;
        }
    }
    summarised
        .into_iter()
        .filter(|day| day + KEPT_DAYS < today)
        .try_for_each(|day| store.remove_usage(UsageFile::Summary(day)))
}

/// The use between two times, with that of the running leases up to now.
pub fn accounting(store: &Store, ledger: &Ledger, since_usec: u64, until_usec: u64, now_usec: u64) -> Accounting {
    let running = ledger.leases.iter().filter_map(|lease| view::uncharged(lease, now_usec));
    let mut unwritten = by_day(&Vec::from_iter(ledger.charges.iter().cloned().chain(running)), now_usec / DAY_USEC);
    let (detailed, summarised) = store.usage_days();
    let days: BTreeSet<u64> = detailed.into_iter().chain(summarised).chain(unwritten.keys().copied()).collect();
    let (mut sums, mut warnings) = (BTreeMap::<String, (f64, u64, f64)>::new(), Vec::new());
    for day in days.into_iter().filter(|day| (since_usec / DAY_USEC..=until_usec / DAY_USEC).contains(day)) {
        let (start, new) = (day.saturating_mul(DAY_USEC), unwritten.remove(&day).unwrap_or_default());
        let is_whole = new.is_empty() && since_usec <= start && start.saturating_add(DAY_USEC) <= until_usec;
        let known = read_day(store, day, is_whole).inspect_err(|error| warnings.push(error.to_string()));
        for charge in merged(known.unwrap_or_default(), new).iter().filter_map(|it| part(it, since_usec, until_usec)) {
            let (amount, leases, waited) = sums.entry(charge.user).or_default();
            *amount += charge.amount as f64;
            *leases = leases.saturating_add(charge.leases);
            *waited += charge.waited_usec as f64;
        }
    }
    let usage = |(user, (amount, leases, waited)): (String, (f64, u64, f64))| UserUsage {
        user,
        gpu_hours: amount / f64::from(Share::PARTS_OF_A_GPU) / HOUR_USEC,
        leases,
        mean_wait_seconds: waited / 1e6 / leases.max(1) as f64,
    };
    let mut users: Vec<UserUsage> = sums.into_iter().map(usage).collect();
    users.sort_by(|a, b| b.gpu_hours.total_cmp(&a.gpu_hours));
    Accounting { since_usec, until_usec, users, warnings }
}

/// A day's charges from the file that is preferred, or else from the other.
fn read_day(store: &Store, day: u64, prefers_summary: bool) -> Result<Vec<Charge>, StoreError> {
    let (summary, charges) = (UsageFile::Summary(day), UsageFile::Charges(day));
    let (first, second) = if prefers_summary { (summary, charges) } else { (charges, summary) };
    Ok(store.usage(first)?.map_or_else(|| store.usage(second), |found| Ok(Some(found)))?.unwrap_or_default().charges)
}

fn summarise(store: &Store, day: u64) -> Result<(), StoreError> {
    let mut charges = Vec::new();
    read_day(store, day, false)?.into_iter().for_each(|charge| add_to_sum(&mut charges, charge));
    store.save_usage(UsageFile::Summary(day), &UsageDay { charges })
}

/// Cuts charges at midnight.
fn by_day(charges: &[Charge], today: u64) -> BTreeMap<u64, Vec<Charge>> {
    let mut days: BTreeMap<u64, Vec<Charge>> = BTreeMap::new();
    for charge in charges {
        let last = charge.to_usec / DAY_USEC;
        for day in (charge.from_usec / DAY_USEC).max(today.max(last).saturating_sub(KEPT_DAYS))..=last {
            let of_day = part(charge, day * DAY_USEC, (day * DAY_USEC).saturating_add(DAY_USEC));
            of_day.into_iter().for_each(|of_day| days.entry(day).or_default().push(of_day));
        }
    }
    days
}

/// The part of a charge between two times. Its leases count at its start.
fn part(charge: &Charge, since_usec: u64, until_usec: u64) -> Option<Charge> {
    let (from_usec, to_usec) = (charge.from_usec.max(since_usec), charge.to_usec.min(until_usec));
    let has_start = (since_usec..until_usec).contains(&charge.from_usec);
    (has_start || from_usec < to_usec).then(|| {
        let length = charge.to_usec.saturating_sub(charge.from_usec).max(1);
        let amount = u128::from(charge.amount) * u128::from(to_usec.saturating_sub(from_usec)) / u128::from(length);
        let (leases, waited_usec) = if has_start { (charge.leases, charge.waited_usec) } else { (0, 0) };
        Charge { from_usec, to_usec, amount: amount as u64, leases, waited_usec, ..charge.clone() }
    })
}

/// A day's charges with more of them. One that goes on from an earlier one of its lease lengthens that.
fn merged(mut day: Vec<Charge>, new: Vec<Charge>) -> Vec<Charge> {
    for charge in new {
        let is_full = day.len() >= MOST_LEASES_OF_A_DAY;
        let goes_on =
            |old: &&mut Charge| old.lease == charge.lease && (old.from_usec..=old.to_usec).contains(&charge.from_usec);
        match day.iter_mut().rfind(goes_on) {
            Some(old) => {
                let rest = part(&charge, old.to_usec, u64::MAX).map_or(0, |rest| rest.amount);
                (old.amount, old.to_usec) = (old.amount.saturating_add(rest), old.to_usec.max(charge.to_usec));
            }
            None if is_full => add_to_sum(&mut day, charge),
            None => day.push(charge),
        }
    }
    day
}

fn add_to_sum(day: &mut Vec<Charge>, charge: Charge) {
    let Some(sum) = day.iter_mut().rfind(|sum| sum.lease == 0 && sum.user == charge.user) else {
        return day.push(Charge { lease: 0, ..charge });
    };
    (sum.from_usec, sum.to_usec) = (sum.from_usec.min(charge.from_usec), sum.to_usec.max(charge.to_usec));
    sum.amount = sum.amount.saturating_add(charge.amount);
    sum.leases = sum.leases.saturating_add(charge.leases);
    sum.waited_usec = sum.waited_usec.saturating_add(charge.waited_usec);
}
