//! A request as the `a{sv}` of `Apply` and `Plan`, and back.

use std::collections::HashMap;
use std::time::Duration;

use zbus::{OwnedVariant, Variant};

use super::arguments::{CallOptions, MOST_ITEMS, MOST_OPTIONS, OptionValue};
use crate::config::parse_binding;
use crate::model::{
    Change, CheckedLayout, Fault, FaultKind, GpuRef, LayoutRequest, MAX_DOCUMENT_BYTES, MAX_GPUS, ParseError,
    RebootPolicy, Request, SmallChange, in_usec, parse_duration,
};

/// An `a{sv}` from the daemon, such as the properties of a job.
pub type Options = HashMap<String, OwnedVariant>;

const KNOWN: &str = "document (s), gpus (as), wait (b), reboot (s), mode-only (b), skip-reset (b), persist (b), \
                     manage-clients (b), defer-instances (b), expect-plan (s), wait-idle (s or t), \
                     keep-running (as), allocated (a{ss}), steered (b), force (b), hardware-only (b), \
                     document-name (s), reapply (b), undo (b), add (s), remove (s), working-pods (as), \
                     resize (s), name (s), units (as), maintenance (s), reason (s)";
/// The most bytes in a name. An inline layout is a name too, and every name ends up in the history and the journal.
const LONGEST_NAME: usize = 1024;
const LONGEST_PATH: usize = 4096;
const LIST_LIMIT: &str = "it takes at most 2048 strings of at most 1024 bytes each";

/// The arguments of `Apply` and `Plan`. Only the options that differ from their defaults are sent.
pub fn encode_request(request: &Request) -> (&str, HashMap<&'static str, Variant<'_>>) {
    let gpus: Vec<String> = request.gpus.iter().map(ToString::to_string).collect();
    let allocated: HashMap<String, String> = request.allocated.clone().into_iter().collect();
    let options = [
        ("gpus", (!gpus.is_empty()).then(|| gpus.into())),
        ("reboot", request.reboot.map(|policy| policy.into_str().into())),
        ("skip-reset", request.skip_reset.then(|| true.into())),
        ("persist", (!request.persist).then(|| false.into())),
        ("manage-clients", (!request.manage_clients).then(|| false.into())),
        ("expect-plan", request.expect_plan.as_deref().map(Variant::from)),
        ("wait-idle", request.wait_idle.map(|limit| in_usec(limit).into())),
        ("keep-running", (!request.keep_running.is_empty()).then(|| request.keep_running.clone().into())),
        ("working-pods", request.working_pods.clone().map(Variant::from)),
        ("allocated", (!allocated.is_empty()).then(|| allocated.into())),
        ("steered", request.steered.then(|| true.into())),
        ("force", request.force.then(|| true.into())),
        ("hardware-only", request.hardware_only.then(|| true.into())),
    ];
    let change = match &request.change {
        Change::Layout(layout) => vec![
            ("document", layout.document.as_deref().map(Variant::from)),
            ("document-name", layout.document_name.as_deref().map(Variant::from)),
            ("mode-only", layout.mode_only.then(|| true.into())),
            ("defer-instances", layout.defer_instances.then(|| true.into())),
        ],
        Change::Small(SmallChange::Reapply) => vec![("reapply", Some(true.into()))],
        Change::Small(SmallChange::Undo) => vec![("undo", Some(true.into()))],
        Change::Small(SmallChange::Add(profile, binding)) => vec![
            ("add", Some(profile.to_string().into())),
            ("name", binding.as_ref().map(|it| it.name.as_str().into())),
            ("units", binding.as_ref().map(|it| it.units.clone().into())),
        ],
        Change::Small(SmallChange::Resize(name, profile)) => {
            vec![("resize", Some(profile.to_string().into())), ("name", Some(name.as_str().into()))]
        }
        Change::Small(SmallChange::EndMaintenance) => vec![("maintenance", Some("end".into()))],
        Change::BeginMaintenance(reason) => {
            vec![("maintenance", Some("begin".into())), ("reason", Some(reason.as_str().into()))]
        }
        Change::Small(SmallChange::Remove(device)) => vec![("remove", Some(device.to_string().into()))],
        Change::SelfTest(test) => vec![("mode", Some(test.mode.into()))],
    };
    let options = options.into_iter().chain(change).filter_map(|(key, value)| Some((key, value?))).collect();
    (request.layout().map_or("", |layout| &layout.name), options)
}

/// Reads the arguments of `Apply` and `Plan` into the request and its `wait` option. An ignored safety option is
/// dangerous, so an unknown one is refused.
pub fn decode_options(layout: &str, options: CallOptions<'_>) -> Result<(Request, bool), Fault> {
    use OptionValue::{Flag, List, Map, Number, Text};

    if layout.len() > LONGEST_NAME {
        let message = format!("a layout name has at most {LONGEST_NAME} bytes; pass a file's text as `document`");
        return Err(invalid(message));
    }
    let (mut request, mut layout) = (Request::new(""), LayoutRequest::new(layout));
    let (mut wait, mut small_changes, mut details) = (false, Vec::new(), Details::default());
    let mut begins_maintenance = false;
    for (key, value) in entries(options)? {
        let bad = |cause: &dyn std::fmt::Display| in_option(key, cause);
        match (key, value) {
            ("document", Text(text)) if text.len() > MAX_DOCUMENT_BYTES => {
                let message =
                    format!("document is larger than the limit of {} MiB; split it", MAX_DOCUMENT_BYTES >> 20);
                return Err(Fault::new(FaultKind::InvalidLayout, message));
            }
            ("document", Text(text)) => layout.document = Some(text.to_owned()),
            (_, Text(text)) if text.len() > LONGEST_PATH => {
                return Err(bad(&format!("it has at most {LONGEST_PATH} bytes")));
            }
            ("document-name", Text(name)) => layout.document_name = Some(name.to_owned()),
            ("reapply", Flag(on)) => small_changes.extend(on.then_some(SmallChange::Reapply)),
            ("undo", Flag(on)) => small_changes.extend(on.then_some(SmallChange::Undo)),
            ("add", Text(name)) => {
                small_changes.push(SmallChange::Add(name.parse().map_err(|error| bad(&error))?, None))
            }
            ("resize", Text(name)) => {
                small_changes.push(SmallChange::Resize(String::new(), name.parse().map_err(|error| bad(&error))?));
            }
            ("maintenance", Text("end")) => small_changes.push(SmallChange::EndMaintenance),
            ("maintenance", Text("begin")) => begins_maintenance = true,
            ("maintenance", Text(_)) => return Err(bad(&"it is \"begin\" or \"end\"")),
            ("reason", Text(text)) if !is_short(text) => {
                return Err(bad(&format!("it has at most {LONGEST_NAME} bytes")));
            }
            ("reason", Text(text)) => details.reason = Some(text),
            ("name", Text(name)) => details.name = Some(name),
            ("remove", Text(name)) => {
                small_changes.push(SmallChange::Remove(name.parse().map_err(|error| bad(&error))?));
            }
            ("expect-plan", Text(digest)) => request.expect_plan = Some(digest.to_owned()),
            ("wait", Flag(on)) => wait = on,
            ("mode-only", Flag(on)) => layout.mode_only = on,
            ("defer-instances", Flag(on)) => layout.defer_instances = on,
            ("skip-reset", Flag(on)) => request.skip_reset = on,
            ("persist", Flag(on)) => request.persist = on,
            ("steered", Flag(on)) => request.steered = on,
            ("force", Flag(on)) => request.force = on,
            ("hardware-only", Flag(on)) => request.hardware_only = on,
            ("manage-clients", Flag(on)) => request.manage_clients = on,
            ("reboot", Text(policy)) => request.reboot = Some(policy.parse().map_err(|error| bad(&error))?),
            ("reboot", Flag(true)) => request.reboot = Some(RebootPolicy::IfIdle),
            ("reboot", Flag(false)) => request.reboot = Some(RebootPolicy::Never),
            ("wait-idle", Number(usec)) => request.wait_idle = Some(Duration::from_micros(usec)),
            ("wait-idle", Text(text)) => request.wait_idle = Some(parse_duration(text).map_err(|error| bad(&error))?),
            ("gpus", List(gpus)) => request.gpus = decode_gpus(&gpus).map_err(|fault| bad(&fault))?,
            (_, List(items)) if items.len() > MOST_ITEMS || !items.iter().all(|item| is_short(item)) => {
                return Err(bad(&LIST_LIMIT));
            }
            ("units", List(units)) => details.units = units,
            ("keep-running", List(units)) => request.keep_running = units.into_iter().map(str::to_owned).collect(),
            ("working-pods", List(pods)) => request.working_pods = Some(pods.into_iter().map(str::to_owned).collect()),
            ("allocated", Map(pairs)) => {
                if pairs.len() > MOST_ITEMS || !pairs.iter().all(|(uuid, holder)| is_short(uuid) && is_short(holder)) {
                    return Err(bad(&LIST_LIMIT));
                }
                request.allocated = pairs.into_iter().map(|(uuid, holder)| (uuid.into(), holder.into())).collect();
            }
            _ => return Err(bad(&unknown_option(KNOWN))),
        }
    }
    let is_layout = (small_changes.is_empty() && !begins_maintenance) || layout != LayoutRequest::default();
    let others = [
        begins_maintenance.then(|| Change::BeginMaintenance(String::new())),
        is_layout.then_some(Change::Layout(layout)),
    ];
    let mut changes = small_changes.into_iter().map(Change::Small).chain(others.into_iter().flatten());
    let (Some(change), None) = (changes.next(), changes.next()) else {
        return Err(invalid(
            "give only one of `reapply`, `undo`, `add`, `remove`, `resize` and `maintenance`, and no name, `document` or \
             `mode-only` with it",
        ));
    };
    let refusal = match &change {
        Change::Small(SmallChange::Undo) => Some("`undo` reverses the last change whole"),
        Change::Small(SmallChange::Resize(..)) => Some("`resize` finds the GPU by the name"),
        Change::Small(SmallChange::EndMaintenance) => Some("maintenance ends on all its GPUs at once"),
        _ => None,
    };
    if let Some(refusal) = refusal.filter(|_| !request.gpus.is_empty()) {
        return Err(invalid(format!("{refusal}; leave out `gpus`")));
    }
    Ok((Request { change: details.complete(change)?, ..request }, wait))
}

/// The options that belong to one kind of change.
#[derive(Default)]
struct Details<'a> {
    name: Option<&'a str>,
    units: Vec<&'a str>,
    reason: Option<&'a str>,
}

impl Details<'_> {
    /// Puts them into the change, and refuses any that it does not take.
    fn complete(self, change: Change) -> Result<Change, Fault> {
        Ok(match (change, self.name, &self.units[..], self.reason) {
            (Change::Small(SmallChange::Add(device, _)), Some(name), units, None) => {
                Change::Small(SmallChange::Add(device, Some(parse_binding(name, units).map_err(invalid)?)))
            }
            (Change::Small(SmallChange::Resize(_, device)), Some(name), [], None) => {
                Change::Small(SmallChange::Resize(name.to_owned(), device))
            }
            (Change::BeginMaintenance(_), None, [], reason) => {
                Change::BeginMaintenance(reason.unwrap_or_default().to_owned())
            }
            (change, None, [], None) if !matches!(change, Change::Small(SmallChange::Resize(..))) => change,
            _ => {
                let message = "`resize` needs a `name`, `add` takes a `name` and with it `units`, and only the beginning \
                               of `maintenance` takes a `reason`";
                return Err(invalid(message));
            }
        })
    }
}

/// Reads the arguments of `PlanEach`. With no name twice, a call costs no more than its layouts are long.
pub fn decode_plan_each(layouts: &[&str], options: CallOptions<'_>) -> Result<(Vec<String>, Request), Fault> {
    const MOST: usize = CheckedLayout::MOST_PER_CALL;
    let is_sound = |(at, name): (usize, &&str)| is_short(name) && !layouts[..at].contains(name);
    if layouts.len() > MOST || !layouts.iter().enumerate().all(is_sound) {
        return Err(invalid(format!("name at most {MOST} layouts, each once and in at most {LONGEST_NAME} bytes")));
    }
    let (request, _) = decode_options("", options)?;
    if request.layout().is_none() {
        return Err(invalid("`PlanEach` plans layouts; call `Plan` for a small change"));
    }
    Ok((layouts.iter().map(ToString::to_string).collect(), request))
}

/// The GPUs that a call names.
pub fn decode_gpus(gpus: &[&str]) -> Result<Vec<GpuRef>, Fault> {
    if gpus.len() > MAX_GPUS || !gpus.iter().all(|gpu| is_short(gpu)) {
        return Err(invalid(format!("name at most {MAX_GPUS} GPUs, each in at most {LONGEST_NAME} bytes")));
    }
    gpus.iter().map(|gpu| gpu.parse().map_err(|error: ParseError| invalid(error.to_string()))).collect()
}

/// A call's options, unless some had to be dropped unread.
pub fn entries(options: CallOptions<'_>) -> Result<Vec<(&str, OptionValue<'_>)>, Fault> {
    if options.0.len() > MOST_OPTIONS {
        return Err(invalid(format!("a call takes at most {MOST_OPTIONS} options; the others are unknown")));
    }
    Ok(options.0)
}

/// The refusal of the option `key`. A caller chooses the key, so only its start is quoted.
pub fn in_option(key: &str, cause: &dyn std::fmt::Display) -> Fault {
    invalid(format!("option \"{}\": {cause}", String::from_iter(key.escape_debug().take(64))))
}

pub fn unknown_option(known: &str) -> Fault {
    invalid(format!("unknown, or of the wrong type; the options are {known}"))
}

/// The refusal of an argument.
pub fn invalid(message: impl Into<String>) -> Fault {
    Fault::new(FaultKind::InvalidArgs, message)
}

fn is_short(text: &str) -> bool {
    text.len() <= LONGEST_NAME
}
