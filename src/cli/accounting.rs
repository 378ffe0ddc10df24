//! `migctl usage`.

use std::time::{Duration, SystemTime};

use clap::Args;

use crate::model::{Fault, FaultKind, in_usec};
use crate::terminal::reply::Reply;
use crate::terminal::session::Session;
use crate::terminal::view;

#[derive(Args)]
#[command(after_help = "\
Examples:
  migctl usage --since 7d
  migctl usage --since 2027-01-01 --until 2027-02-01 --json")]
pub struct UsageArgs {
    /// The start of the period: a time ago such as 7d, or a date in UTC such as 2027-01-01 or "2027-01-01 08:00"
    #[arg(long, value_name = "TIME", default_value = "30d", value_parser = parse_time)]
    since: u64,
    /// The end of the period, written in the same way; the default is now
    #[arg(long, value_name = "TIME", value_parser = parse_time)]
    until: Option<u64>,
}

pub async fn run(session: &Session<'_>, UsageArgs { since, until }: UsageArgs) -> Result<Reply, Fault> {
    if since > until.unwrap_or_else(|| in_usec(now())) {
        let message = "the period ends before it begins; give an earlier --since, which is 30d unless you set it";
        return Err(Fault::new(FaultKind::InvalidArgs, message));
    }
    let accounting = session.client().await?.accounting(since, until).await?;
    Ok(Reply::new(&accounting, view::accounting::table(&accounting)).warnings(&accounting.warnings))
}

/// Reads a time as microseconds since the epoch.
fn parse_time(text: &str) -> Result<u64, String> {
    let word = text.trim();
    let mut dates = ["", ":00", " 00:00:00", "-01 00:00:00"].into_iter().map(|rest| format!("{word}{rest}"));
    let date =
        dates.find_map(|date| humantime::parse_rfc3339_weak(&date).ok()?.duration_since(SystemTime::UNIX_EPOCH).ok());
    let ago = || humantime::parse_duration(word).ok().map(|ago| now().saturating_sub(ago));
    date.or_else(ago)
        .map(in_usec)
        .ok_or_else(|| "write a time ago such as 12h or 30d, or a date such as 2027-01-31".to_owned())
}

fn now() -> Duration {
    SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default()
}
