//! A request as the `a{sv}` of `Apply` and `Plan`, and back.

use std::collections::{BTreeMap, HashMap};
use std::time::Duration;

use zbus::{OwnedVariant, Variant};

use crate::model::{Fault, FaultKind, MAX_DOCUMENT_BYTES, MAX_GPUS, RebootPolicy, Request};

pub type Options = HashMap<String, OwnedVariant>;

const KNOWN: &str = "document (s), gpus (as), wait (b), reboot (s), mode-only (b), skip-reset (b), persist (b), \
                     manage-clients (b), defer-instances (b), expect-plan (s), wait-idle (s or t), \
                     keep-running (as), allocated (a{ss}), reapply (b), document-name (s)";
/// An inline layout is a name too, and every name ends up in the history and the journal.
const LONGEST_NAME: usize = 1024;
const LONGEST_PATH: usize = 4096;
/// Room for eight devices on each of the most GPUs that a host may have.
const MOST_ITEMS: usize = 8 * MAX_GPUS;
const LIST_LIMIT: &str = "it takes at most 2048 strings of at most 1024 bytes each";

/// Only what differs from the default is sent, so that an older daemon serves whatever it can.
pub fn encode_options(request: &Request) -> HashMap<&'static str, Variant<'_>> {
    let gpus: Vec<String> = request.gpus.iter().map(ToString::to_string).collect();
    let allocated: HashMap<String, String> = request.allocated.clone().into_iter().collect();
    let options = [
        ("document", request.document.as_deref().map(Variant::from)),
        ("document-name", request.document_name.as_deref().map(Variant::from)),
        ("reapply", request.reapply.then(|| true.into())),
        ("gpus", (!gpus.is_empty()).then(|| gpus.into())),
        ("reboot", request.reboot.map(|policy| policy.as_str().into())),
        ("mode-only", request.mode_only.then(|| true.into())),
        ("defer-instances", request.defer_instances.then(|| true.into())),
        ("skip-reset", request.skip_reset.then(|| true.into())),
        ("persist", (!request.persist).then(|| false.into())),
        ("manage-clients", (!request.manage_clients).then(|| false.into())),
        ("expect-plan", request.expect_plan.as_deref().map(Variant::from)),
        ("wait-idle", request.wait_idle.map(|limit| microseconds(limit).into())),
        ("keep-running", (!request.keep_running.is_empty()).then(|| request.keep_running.clone().into())),
        ("allocated", (!allocated.is_empty()).then(|| allocated.into())),
    ];
    options.into_iter().filter_map(|(key, value)| Some((key, value?))).collect()
}

pub fn microseconds(duration: Duration) -> u64 {
    duration.as_micros().try_into().unwrap_or(u64::MAX)
}

/// Returns the request and its `wait` option. An ignored safety option is dangerous, so an unknown one is refused.
pub fn decode_options(layout: String, options: Options) -> Result<(Request, bool), Fault> {
    let invalid = |message: String| Fault::new(FaultKind::InvalidArgs, message);
    if layout.len() > LONGEST_NAME {
        return Err(invalid(format!(
            "a layout name has at most {LONGEST_NAME} bytes; pass a file's text as `document`"
        )));
    }
    let mut request = Request::new(layout);
    let mut wait = false;
    for (key, value) in &options {
        let bad = |cause: &dyn std::fmt::Display| invalid(format!("option {key:?}: {cause}"));
        match (key.as_str(), &**value) {
            ("document", Variant::Str(text)) if text.len() > MAX_DOCUMENT_BYTES => {
                let message =
                    format!("document is larger than the limit of {} MiB; split it", MAX_DOCUMENT_BYTES >> 20);
                return Err(Fault::new(FaultKind::InvalidLayout, message));
            }
            ("document-name" | "expect-plan" | "reboot" | "wait-idle", Variant::Str(text))
                if text.len() > LONGEST_PATH =>
            {
                return Err(bad(&format!("it has at most {LONGEST_PATH} bytes")));
            }
            ("document-name", Variant::Str(name)) => request.document_name = Some(name.to_string()),
            ("reapply", Variant::Bool(on)) => request.reapply = *on,
            ("document", Variant::Str(text)) => request.document = Some(text.to_string()),
            ("expect-plan", Variant::Str(digest)) => request.expect_plan = Some(digest.to_string()),
            ("wait", Variant::Bool(on)) => wait = *on,
            ("mode-only", Variant::Bool(on)) => request.mode_only = *on,
            ("defer-instances", Variant::Bool(on)) => request.defer_instances = *on,
            ("skip-reset", Variant::Bool(on)) => request.skip_reset = *on,
            ("persist", Variant::Bool(on)) => request.persist = *on,
            ("manage-clients", Variant::Bool(on)) => request.manage_clients = *on,
            ("reboot", Variant::Str(policy)) => request.reboot = Some(policy.parse().map_err(|error| bad(&error))?),
            ("reboot", Variant::Bool(true)) => request.reboot = Some(RebootPolicy::IfIdle),
            ("reboot", Variant::Bool(false)) => request.reboot = Some(RebootPolicy::Never),
            ("wait-idle", Variant::U64(usec)) => request.wait_idle = Some(Duration::from_micros(*usec)),
            ("wait-idle", Variant::Str(text)) => {
                request.wait_idle = Some(humantime::parse_duration(text).map_err(|error| bad(&error))?);
            }
            ("gpus", Variant::Array(gpus)) if gpus.len() > MAX_GPUS => {
                return Err(bad(&format!("at most {MAX_GPUS} GPUs")));
            }
            ("gpus", Variant::Array(gpus)) => {
                for gpu in gpus.iter() {
                    let Variant::Str(gpu) = gpu else { return Err(bad(&"each GPU is a string")) };
                    request.gpus.push(gpu.parse().map_err(|error| bad(&error))?);
                }
            }
            ("keep-running", Variant::Array(units)) => {
                let names: Option<Vec<String>> = units.iter().take(MOST_ITEMS + 1).map(short_text).collect();
                request.keep_running =
                    names.filter(|names| names.len() <= MOST_ITEMS).ok_or_else(|| bad(&LIST_LIMIT))?;
            }
            ("allocated", Variant::Dict(devices)) => {
                let pair = |(uuid, holder)| short_text(uuid).zip(short_text(holder));
                let pairs: Option<BTreeMap<_, _>> = devices.iter().take(MOST_ITEMS + 1).map(pair).collect();
                request.allocated = pairs.filter(|pairs| pairs.len() <= MOST_ITEMS).ok_or_else(|| bad(&LIST_LIMIT))?;
            }
            _ => return Err(bad(&format!("unknown, or of the wrong type; the options are {KNOWN}"))),
        }
    }
    if request.reapply && (!request.layout.is_empty() || request.document.is_some() || request.mode_only) {
        return Err(invalid(
            "`reapply` takes the saved layout whole; leave out the name, `document` and `mode-only`".into(),
        ));
    }
    Ok((request, wait))
}

fn short_text(value: &Variant<'_>) -> Option<String> {
    match value {
        Variant::Str(text) if text.len() <= LONGEST_NAME => Some(text.to_string()),
        _ => None,
    }
}
