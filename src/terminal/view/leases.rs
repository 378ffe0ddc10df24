//! Leases, the requests that wait for one, and what is free.

use std::time::SystemTime;

use console::{Style, measure_text_width, truncate_str};

use super::table::Table;
use super::text::{self, COLUMNS, field, rough_time};
use crate::model::{FreeDevices, Lease, LeaseList, Quota, WaitingRequest, in_usec};

/// Commands are cut short so that the table fits, but to no fewer columns than this.
const SHORTEST_COMMAND: usize = 12;

pub fn granted(lease: &Lease) -> String {
    let name = lease.name.as_ref().map(|name| format!(" ({name})")).unwrap_or_default();
    let mut out = field("Lease", &text::line(&format!("{}{name}", lease.id)));
    for device in &lease.devices {
        out += &field(if device.profile.instance().is_some() { "Instance" } else { "Device" }, &device.to_string());
        out += &field("UUID", &text::line(device.uuid.as_deref().unwrap_or("-")));
    }
    out.extend(lease.name.iter().map(|name| field("CDI", &text::line(&format!("nvidia.com/migd={name}")))));
    let ends = match lease.pid {
        Some(pid) => format!("PID {pid} exits"),
        None => format!("`migctl release {}`", lease.name.clone().unwrap_or(lease.id.to_string())),
    };
    out + &field("Until", &text::line(&lease.expires_usec.map_or(ends, |at| format!("{} UTC", text::time(at)))))
}

pub fn list(list: &LeaseList) -> String {
    let now = in_usec(SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default());
    let mut parts =
        vec![if list.leases.is_empty() { "No lease is held.\n".to_owned() } else { held(&list.leases, now) }];
    parts.extend((!list.waiting.is_empty()).then(|| waiting(&list.waiting, now)));
    parts.extend(
        list.free.as_deref().map(|devices| free(devices) + &list.quota.as_ref().map(quota).unwrap_or_default()),
    );
    parts.join("\n")
}

fn held(leases: &[Lease], now: u64) -> String {
    let bare = held_within(leases, now, None);
    let left = COLUMNS.saturating_sub(bare.lines().map(measure_text_width).min().unwrap_or(0) + 1);
    held_within(leases, now, Some(left.max(SHORTEST_COMMAND)))
}

/// The table with its commands cut to a width, or with one character in place of each.
fn held_within(leases: &[Lease], now: u64, command_width: Option<usize>) -> String {
    let mut table = Table::new([">ID", "NAME", "USER", "PROFILE", "GPU", ">HELD", ">LEFT", "COMMAND"]);
    for lease in leases {
        let mut gpus: Vec<u32> = lease.devices.iter().map(|device| device.gpu).collect();
        gpus.sort_unstable();
        gpus.dedup();
        let holder = lease.pid.map(|pid| format!("PID {pid}")).or(lease.job.map(|job| format!("Slurm job {job}")));
        let command = text::line(&lease.command.clone().or(holder).unwrap_or("-".to_owned()));
        table.row([
            lease.id.to_string(),
            text::line(lease.name.as_deref().unwrap_or("-")),
            text::line(&lease.user),
            lease.profiles(),
            text::ranges(&gpus),
            rough_time(now.saturating_sub(lease.since_usec)),
            time_left(lease.expires_usec, now),
            command_width.map_or("-".to_owned(), |width| truncate_str(&command, width, "...").into_owned()),
        ]);
        if let Some(problem) = lease.problem.as_ref().filter(|_| command_width.is_some()) {
            table.remark(&format!("{}: {problem}", lease.state), &Style::new().yellow());
        }
    }
    table.render()
}

fn waiting(requests: &[WaitingRequest], now: u64) -> String {
    let mut table = Table::new([">WAITING", ">ID", "NAME", "USER", "PROFILE", ">WAITED", ">GIVES UP IN", "FOR"]);
    for request in requests {
        table.row([
            request.position.to_string(),
            request.id.to_string(),
            text::line(request.name.as_deref().unwrap_or("-")),
            text::line(&request.user),
            text::line(&request.profile),
            rough_time(now.saturating_sub(request.since_usec)),
            time_left(request.until_usec, now),
            if request.is_over_quota { "quota" } else { "a place" }.to_owned(),
        ]);
    }
    table.render()
}

/// Profiles with a suffix, such as `+me`, are left to `--json`.
fn free(devices: &[FreeDevices]) -> String {
    let plain = devices.iter().filter(|it| it.profile.instance().is_none_or(|name| name.suffix.is_empty()));
    let counts = text::join(plain.map(|it| format!("{}:{}", it.profile, it.count)), " or ");
    text::message_field("Free", if counts.is_empty() { "nothing" } else { &counts })
}

fn quota(Quota { slices, max_slices, max_time_usec, .. }: &Quota) -> String {
    let limit = max_slices.map_or(", with no limit".to_owned(), |most| format!(" of {most}"));
    let time = max_time_usec.map(|most| format!(", for up to {} each", rough_time(most))).unwrap_or_default();
    field("Quota", &format!("you hold {slices} slices{limit}{time}; a GPU has 7"))
}

fn time_left(end_usec: Option<u64>, now: u64) -> String {
    end_usec.map_or("-".to_owned(), |end| rough_time(end.saturating_sub(now)))
}
