//! Finished jobs.

use console::{Style, truncate_str};

use super::table::Table;
use super::text::{self, field};
use super::{plan, selftest};
use crate::model::{JobKind, JobReport, JobResult};

const LAYOUT_COLUMNS: usize = 18;

/// What `apply` prints. The causes of a failure go to standard error.
pub fn outcome(report: &JobReport) -> String {
    let layout = text::line(&report.layout);
    let is_selftest = report.kind == JobKind::SelfTest;
    let (verdict, rest) = match report.result {
        JobResult::Unchanged if is_selftest => ("Passed", "the self-test; the GPUs are as they were".to_owned()),
        JobResult::RolledBack if report.failed_checks() => {
            ("Failed", "the self-test; the GPUs are as they were".to_owned())
        }
        JobResult::RolledBack if is_selftest => ("Ended", "the self-test early; the GPUs are as they were".to_owned()),
        JobResult::Refused if is_selftest => ("Refused", "the self-test; nothing was changed".to_owned()),
        JobResult::Degraded if is_selftest => ("Degraded", "by the self-test; see `migctl status`".to_owned()),
        JobResult::Applied | JobResult::Degraded if report.kind == JobKind::Maintenance => {
            ("Began", "maintenance; `migctl maintenance end` ends it".to_owned())
        }
        JobResult::Degraded if report.error.is_none() && !report.names.is_empty() => {
            ("Applied", format!("{layout}, but a unit did not come up; see `migctl status`"))
        }
        JobResult::Degraded
            if report.error.is_some() && report.rollback_error.is_none() && !report.names.is_empty() =>
        {
            ("Rolled back", format!("{layout}; the old layout is verified, but a unit did not come up"))
        }
        JobResult::Applied => ("Applied", format!("{layout}, and verified it")),
        JobResult::Unchanged if report.changed => ("Saved", format!("{layout}; the GPUs already had it")),
        JobResult::Unchanged => ("Unchanged:", format!("{layout} is already in place")),
        JobResult::Refused => ("Refused", format!("{layout}; nothing was changed")),
        JobResult::RolledBack => ("Rolled back", format!("{layout}; the old layout is verified")),
        JobResult::RebootRequired => ("Reboot required", format!("to finish {layout}")),
        JobResult::Rebooting => ("Rebooting", format!("to finish {layout}")),
        JobResult::Degraded => ("Degraded", format!("while applying {layout}; see `migctl status`")),
        JobResult::Failed => ("Failed", format!("to apply {layout} everywhere; see `migctl status`")),
        JobResult::Interrupted => ("Interrupted", format!("while applying {layout}; see `migctl status`")),
        JobResult::Unknown => ("Ended", format!("{layout} with a result that this migctl is too old to know")),
    };
    let maps = match report.result {
        JobResult::Applied if !report.gpus.is_empty() => plan::maps(&report.gpus, plan::PAST) + "\n",
        JobResult::Refused if !report.blockers.is_empty() && !report.gpus.is_empty() => {
            plan::maps(&report.gpus, plan::FUTURE) + "\n"
        }
        _ => report.selftest.iter().map(selftest::findings).collect(),
    };
    let verdict = colour(report.result).bold().apply_to(verdict);
    let headline = format!("{verdict} {rest} (job {}, {}).", report.id, text::seconds(report.seconds));
    let acted = report.driver_changes > 0 || !report.stopped.is_empty() || !report.started.is_empty();
    let details = if acted { details(report) } else { String::new() };
    format!("{maps}{}\n{details}", text::wrap(&headline, text::COLUMNS).join("\n"))
}

/// Everything that the history keeps of one job.
pub fn record(report: &JobReport) -> String {
    let mut out = field("Job", &format!("{} ({})", report.id, report.kind));
    out += &field("Layout", &text::line(&report.layout));
    out += &field("Started", &format!("{} UTC by {}", started(report), text::line(&report.requested_by)));
    out.extend(report.cancelled_by.iter().map(|by| field("Cancelled", &format!("by {}", text::line(by)))));
    out += &field("Result", &format!("{} after {}", result(report), text::seconds(report.seconds)));
    if report.kind.is_layout_job() || matches!(report.kind, JobKind::SelfTest | JobKind::Maintenance) {
        out += &details(report);
    }
    out += &plan::blockers(&report.blockers);
    out += &plan::forced(&report.forced);
    out.extend(report.warnings.iter().map(|warning| text::message_field("Warning", warning)));
    out.extend(report.fault().map(|fault| text::message_field("Error", &fault.message)));
    out.extend(report.selftest.iter().map(|found| format!("\n{}", selftest::findings(found))));
    out
}

fn details(report: &JobReport) -> String {
    if report.kind == JobKind::Maintenance {
        return text::list_field("Stopped", &report.stopped);
    }
    let phases = report.phase_seconds.iter().map(|(phase, seconds)| format!("{phase} {}", text::seconds(*seconds)));
    let outage = match report.stopped.as_slice() {
        [] => field("Outage", "none; no unit was stopped"),
        // They stay down, or an earlier job has stopped them.
        units if report.outage_seconds == 0.0 => text::list_field("Stopped", units),
        units => {
            field("Outage", &format!("{} for {}", text::seconds(report.outage_seconds), text::line(&units.join(", "))))
        }
    };
    field("Devices", &text::counts(&report.devices))
        + &plan::names(if report.result == JobResult::RolledBack { &[] } else { &report.names })
        + &text::list_field("Services", &report.started)
        + &field("Phases", &text::join(phases, ", "))
        + &outage
}

pub fn history(jobs: &[JobReport]) -> String {
    if jobs.is_empty() {
        return "No job has run yet.".to_owned();
    }
    let mut table = Table::new([">JOB", "STARTED (UTC)", "LAYOUT", "RESULT", ">TOOK", "BY"]);
    for job in jobs {
        let is_own = matches!(job.kind, JobKind::Boot | JobKind::Recovery | JobKind::Repair);
        let by = if is_own { job.kind.to_string() } else { text::line(&job.requested_by) };
        let is_named = job.kind.is_layout_job() || job.kind == JobKind::SelfTest;
        let what = if is_named { job.layout.clone() } else { format!("{} {}", job.kind, job.layout) };
        let what = text::line(what.trim_end());
        let short = truncate_str(&what, LAYOUT_COLUMNS, "...").into_owned();
        let is_cut = short != what;
        table.row([
            job.id.to_string(),
            text::minute(job.started_usec),
            short,
            result(job),
            text::seconds(job.seconds),
            by,
        ]);
        if is_cut {
            table.remark(&what, &Style::new().dim());
        }
    }
    table.render()
}

pub fn result(report: &JobReport) -> String {
    colour(report.result).apply_to(report.result).to_string()
}

pub fn started(report: &JobReport) -> String {
    text::time(report.started_usec)
}

fn colour(result: JobResult) -> Style {
    match result {
        JobResult::Applied | JobResult::Unchanged => Style::new().green(),
        JobResult::RebootRequired | JobResult::Rebooting | JobResult::Interrupted | JobResult::Unknown => {
            Style::new().yellow()
        }
        JobResult::Refused | JobResult::RolledBack | JobResult::Degraded | JobResult::Failed => Style::new().red(),
    }
}
