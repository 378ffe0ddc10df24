//! Each user's use of the pools, as a table with bars.

use super::table::Table;
use super::text;
use crate::model::Accounting;

/// The length of the largest user's bar.
const BAR: f64 = 30.0;

pub fn table(Accounting { since_usec, until_usec, users, .. }: &Accounting) -> String {
    let period = format!("from {} to {} UTC", text::minute(*since_usec), text::minute(*until_usec));
    if users.is_empty() {
        return format!("No lease was held {period}.\n");
    }
    let most = users.iter().map(|user| user.gpu_hours).fold(f64::MIN_POSITIVE, f64::max);
    let mut table = Table::new(["USER", ">GPU-HOURS", ">LEASES", ">MEAN WAIT", ""]);
    for user in users {
        table.row([
            text::line(&user.user),
            format!("{:.2}", user.gpu_hours),
            user.leases.to_string(),
            text::rough_time((user.mean_wait_seconds * 1e6) as u64),
            "#".repeat((user.gpu_hours / most * BAR).ceil() as usize),
        ]);
    }
    let total: f64 = users.iter().map(|user| user.gpu_hours).sum();
    format!("{}\n{total:.2} GPU-hours {period}\n", table.render())
}
