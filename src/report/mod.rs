//! The file that `migctl report` writes: all that a bug report needs. The simulator can replay its `driver`.

mod redact;
pub mod system;

use std::collections::BTreeMap;

use serde::Serialize;
use serde_json::{Value, json};

use crate::gpu::sim::machine::{REPORT_FORMAT, REPORT_VERSION};
use crate::model::{Finding, JobReport, Observation, Settings, Status};
pub use redact::Names;

/// A part of the report, or why it could not be had.
pub type Part<T> = Result<T, String>;

/// What a report is made of.
pub struct Parts {
    /// Of the programs, the kernel and the distribution, by name.
    pub versions: BTreeMap<&'static str, String>,
    /// Whether the daemon answered. Without it, the status is this process's own read.
    pub daemon: Part<()>,
    pub status: Part<Status>,
    pub findings: Part<Vec<Finding>>,
    pub history: Part<Vec<JobReport>>,
    pub settings: Part<Settings>,
    pub journal: Part<Vec<String>>,
    pub xid: Part<Vec<String>>,
}

/// Puts the report together. With `private`, it holds none of those names, and no UUID, serial number or command.
pub fn assemble(mut parts: Parts, private: Option<Names>) -> Value {
    let driver = parts.status.as_ref().map_err(Clone::clone).and_then(observation);
    parts.versions.extend(driver.iter().map(|driver| ("driver", driver.driver_version.clone())));
    let selftest = parts.history.as_ref().map_err(Clone::clone).and_then(|jobs| {
        let last = jobs.iter().rfind(|job| job.selftest.is_some());
        last.ok_or_else(|| "none has run; see `migctl selftest --help`".to_owned())
    });
    let mut report = json!({
        "format": REPORT_FORMAT,
        "version": REPORT_VERSION,
        "full": private.is_none(),
        "created": humantime::format_rfc3339_seconds(std::time::SystemTime::now()).to_string(),
        "versions": parts.versions,
        "missing": {},
    });
    if let Err(why) = parts.daemon {
        report["missing"]["daemon"] = why.into();
    }
    add(&mut report, "driver", &driver);
    add(&mut report, "status", &parts.status);
    add(&mut report, "findings", &parts.findings);
    add(&mut report, "selftest", &selftest);
    add(&mut report, "history", &parts.history);
    add(&mut report, "settings", &parts.settings);
    add(&mut report, "journal", &parts.journal);
    add(&mut report, "xid", &parts.xid);
    if let Some(names) = private {
        redact::redact(&mut report, &names);
    }
    report
}

fn add(report: &mut Value, key: &str, part: &Part<impl Serialize>) {
    let value =
        part.as_ref().map_err(Clone::clone).and_then(|it| serde_json::to_value(it).map_err(|it| it.to_string()));
    report[key] = value.unwrap_or_else(|why| {
        report["missing"][key] = why.into();
        Value::Null
    });
}

fn observation(status: &Status) -> Part<Observation> {
    let Some(driver_version) = status.driver_version.clone() else {
        let causes: Vec<&str> = status.problems.iter().chain(&status.warnings).map(String::as_str).collect();
        return Err(format!("the driver has not been read: {}", causes.join("; ")));
    };
    let gpus = status.gpus.iter().map(|each| each.gpu.clone()).collect();
    Ok(Observation { driver_version, gpus, lost: status.lost_gpus.clone(), lost_leases: Vec::new() })
}
