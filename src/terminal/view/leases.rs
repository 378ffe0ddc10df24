//! Leases, and the requests that wait for one.

use console::{Term, style};

use super::table::Table;
use super::text::{self, field};
use crate::model::{Lease, LeaseList};

pub fn granted(lease: &Lease) -> String {
    let name = lease.name.as_ref().map(|name| format!(" ({name})")).unwrap_or_default();
    let mut out = field("Lease", &text::line(&format!("{}{name}", lease.id)));
    out += &field("Instance", &format!("{} at {} on GPU {}", lease.profile, lease.start, lease.gpu));
    out += &field("UUID", &text::line(lease.uuid.as_deref().unwrap_or("-")));
    out.extend(lease.name.iter().map(|name| field("CDI", &text::line(&format!("nvidia.com/migd={name}")))));
    let release = format!("`migctl release {}`", lease.name.clone().unwrap_or(lease.id.to_string()));
    out + &field("Until", &text::line(&lease.expires_usec.map_or(release, |at| format!("{} UTC", text::time(at)))))
}

pub fn list(list: &LeaseList) -> String {
    let held = if list.leases.is_empty() { "No lease is held.\n".to_owned() } else { held(&list.leases) };
    if list.waiting.is_empty() {
        return held;
    }
    let mut table = Table::new([">WAITING", "NAME", "USER", "PROFILE", "SINCE (UTC)", "GIVES UP"]);
    for request in &list.waiting {
        table.row([
            request.position.to_string(),
            text::line(request.name.as_deref().unwrap_or("-")),
            text::line(&request.user),
            text::line(&request.profile),
            minute(request.since_usec),
            minute(request.until_usec),
        ]);
    }
    format!("{held}\n{}", table.render())
}

fn held(leases: &[Lease]) -> String {
    const INDENT: usize = 4;
    let mut table = Table::new([">ID", "NAME", "USER", "PROFILE", ">GPU", "SINCE (UTC)", "UNTIL"]);
    for lease in leases {
        let ends = lease.pid.map(|pid| format!("PID {pid} ends")).into_iter().chain(lease.expires_usec.map(minute));
        let until = Some(text::join(ends, ", or ")).filter(|until| !until.is_empty());
        table.row([
            lease.id.to_string(),
            text::line(lease.name.as_deref().unwrap_or("-")),
            text::line(&lease.user),
            lease.profile.to_string(),
            lease.gpu.to_string(),
            minute(lease.since_usec),
            until.unwrap_or_else(|| "no limit".to_owned()),
        ]);
        if let Some(problem) = &lease.problem {
            let note = text::hang(&text::lines(&format!("{}: {problem}", lease.state)), INDENT, &Term::stdout());
            table.note(format!("{:INDENT$}{}", "", style(note).yellow()));
        }
    }
    table.render()
}

fn minute(usec: u64) -> String {
    let time = text::time(usec);
    time.rsplit_once(':').map_or(time.clone(), |(minute, _)| minute.to_owned())
}
