//! Takes out of a report what would identify a host, its hardware or its users.
//!
//! Messages and journal lines are free text, so every string is searched, and taking out too much is the lesser harm.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;

use serde_json::Value;

use crate::model::{ProfileName, matches_unit};

/// The keys that describe a process.
const PROCESS_KEYS: [&str; 5] = ["command", "unit", "container", "pod", "holder"];
/// The keys whose values are the report's own words or the hardware's. A host may well be called `H100` or `ready`.
const PLAIN_KEYS: [&str; 9] =
    ["format", "name", "address", "profile", "driver_version", "state", "result", "kind", "check"];
const UUID_GROUPS: [usize; 5] = [8, 4, 4, 4, 12];
/// The length of the shortest id. A run of this many hexadecimal digits is a boot id, a machine id or a container id.
const ID_DIGITS: usize = 32;

/// The kinds of unit that people and programs name after their work.
const UNIT_ENDINGS: [&str; 5] = [".service", ".scope", ".socket", ".timer", ".path"];
/// How the units of migd, NVIDIA and the bus begin. Advice names them, and they say nothing of a site.
const PUBLIC_UNITS: [&str; 7] = ["migd.", "migd-", "mig-ready.", "mig-node-agent.", "nvidia-", "dbus.", "dbus-"];

/// What follows an instance's name in the journal, and in what a small change is called.
const AFTER_NAME: [&str; 5] = [" is MIG-", " is GPU-", " added)", " resized)", " removed)"];
/// What stands for the reason that was given for maintenance.
const REASON: &str = "<reason>";

/// Finds a private part of a line, given a position in it.
type Finder = fn(&str, usize) -> Option<Range<usize>>;

/// What is taken out of every line, in this order, each with what stands in its place.
const PRIVATE_PARTS: [(Finder, &str); 10] = [
    (lease_name, "<lease>"),
    (maintenance_reason, REASON),
    (pod_name, "<pod>"),
    (lease_user, "<user>"),
    (releasing_user, "<user>"),
    (account, "<user>"),
    (process_details, "<process>"),
    (|text, at| value_after(text, at, "name=", &[',', '\n']), "<process>"),
    (|text, at| value_after(text, at, "serial number: ", &[' ', '\n']), "<serial>"),
    (|text, at| value_after(text, at, "/home/", &['/', ' ', '\n']), "<user>"),
];

/// The names that a report must not hold.
#[derive(Debug, Default)]
pub struct Names {
    pub hosts: Vec<String>,
    pub users: Vec<String>,
}

pub fn redact(report: &mut Value, names: &Names) {
    let hosts = names.hosts.iter().map(|name| (name.clone(), "<host>"));
    let mut words: Vec<_> = hosts.chain(names.users.iter().map(|name| (name.clone(), "<user>"))).collect();
    take_processes(report, &mut words);
    if let Some(Value::Object(users)) = report.pointer_mut("/settings/leases/users") {
        for ((user, mut own), number) in std::mem::take(users).into_iter().zip(1..) {
            let names = own["names"].as_array_mut().into_iter().flatten();
            words.extend(
                names.filter_map(|name| Some((name.as_str()?.to_owned(), "<lease>"))).chain([(user, "<user>")]),
            );
            users.insert(format!("<user {number}>"), own);
        }
    }
    let instances = instance_names(report);
    words.extend(instances.iter().map(|name| (name.clone(), "<name>")));
    words.retain(|(word, _)| !word.is_empty());
    // Longest first, so that a host's short name does not split its full one.
    words.sort_by(|a, b| (b.0.len(), &b.0).cmp(&(a.0.len(), &a.0)));
    words.dedup();
    let lists = report["settings"]["clients"].as_object().into_iter().flat_map(|lists| lists.values());
    let listed = lists.filter_map(Value::as_array).flatten().filter_map(Value::as_str);
    let clients = listed.map(str::to_owned).collect();
    if let Some(Value::String(reason)) = report.pointer_mut("/status/maintenance/reason")
        && !reason.is_empty()
    {
        REASON.clone_into(reason);
    }
    Redactor { words, instances, clients, units: BTreeMap::new(), uuids: BTreeMap::new() }.visit(report, false);
}

/// Leaves only each process's PID. A scheduler's name for a user also stands alone in messages, so it joins `words`.
fn take_processes(value: &mut Value, words: &mut Vec<(String, &str)>) {
    match value {
        Value::Object(fields) if fields.contains_key("pid") => {
            let names = ["holder", "user"].iter().filter_map(|key| fields.get(*key)?.as_str());
            words.extend(names.filter(|name| *name != "root").map(|name| (name.to_owned(), "<user>")));
            // People name a lease after themselves, or after their work.
            if let Some(Value::String(name)) = fields.get_mut("name") {
                words.push((std::mem::replace(name, "<lease>".to_owned()), "<lease>"));
            }
            fields
                .iter_mut()
                .filter(|(key, _)| PROCESS_KEYS.contains(&key.as_str()))
                .for_each(|(_, it)| *it = Value::Null);
        }
        Value::Object(fields) => fields.values_mut().for_each(|field| take_processes(field, words)),
        Value::Array(items) => items.iter_mut().for_each(|item| take_processes(item, words)),
        _ => {}
    }
}

/// The names that instances have now, and the earlier ones that the history or the journal speaks of.
fn instance_names(report: &Value) -> BTreeSet<String> {
    let list = |pointer| report.pointer(pointer).and_then(Value::as_array).into_iter().flatten();
    let present = list("/status/names").filter_map(|named| named["name"].as_str());
    let texts = list("/history").map(|job| &job["layout"]).chain(list("/journal")).filter_map(Value::as_str);
    let earlier = texts.flat_map(|text| AFTER_NAME.iter().filter_map(|words| text.split_once(words)));
    let earlier = earlier.filter_map(|(before, _)| before.rsplit([' ', '(']).next());
    present.chain(earlier.filter(|word| word.parse::<ProfileName>().is_err())).map(str::to_owned).collect()
}

struct Redactor {
    /// Each with what stands in its place.
    words: Vec<(String, &'static str)>,
    /// The names of instances. They stand under the key `name`, as the hardware's own do.
    instances: BTreeSet<String>,
    /// The units and patterns in the settings, which stay.
    clients: Vec<String>,
    /// The number of each other unit.
    units: BTreeMap<String, usize>,
    /// The number of each UUID, so that a reader can still tell which two are the same.
    uuids: BTreeMap<String, usize>,
}

impl Redactor {
    fn visit(&mut self, value: &mut Value, is_plain: bool) {
        match value {
            Value::String(text) if is_plain => *text = self.without_units_and_ids(text),
            Value::String(text) => *text = text.split_inclusive('\n').map(|line| self.line(line)).collect(),
            Value::Array(items) => items.iter_mut().for_each(|item| self.visit(item, false)),
            Value::Object(fields) => {
                for (key, it) in fields {
                    let is_instance = key == "name" && it.as_str().is_some_and(|name| self.instances.contains(name));
                    self.visit(it, PLAIN_KEYS.contains(&key.as_str()) && !is_instance);
                }
            }
            _ => {}
        }
    }

    fn line(&mut self, line: &str) -> String {
        let mut line = self.without_units_and_ids(line);
        for (find, label) in PRIVATE_PARTS {
            line = replace(&line, find, |_| label.to_owned());
        }
        for (word, label) in &self.words {
            if line.to_ascii_lowercase().contains(&word.to_ascii_lowercase()) {
                line = replace(&line, |text, at| whole_word(text, at, word), |_| (*label).to_owned());
            }
        }
        line
    }

    fn without_units_and_ids(&mut self, text: &str) -> String {
        let text = replace(text, unit, |name| {
            let is_listed = |it: &String| matches_unit(it, name);
            if PUBLIC_UNITS.iter().any(|start| name.starts_with(start)) || self.clients.iter().any(is_listed) {
                return name.to_owned();
            }
            let next = self.units.len() + 1;
            format!("<unit-{}>", self.units.entry(name.to_owned()).or_insert(next))
        });
        replace(&text, id, |found| {
            let next = self.uuids.len() + 1;
            format!("<uuid-{}>", self.uuids.entry(found.to_ascii_lowercase().replace(['-', '_'], "")).or_insert(next))
        })
    }
}

/// Tries `find` at each character, and replaces the part that it gives.
fn replace(
    text: &str,
    find: impl Fn(&str, usize) -> Option<Range<usize>>,
    mut with: impl FnMut(&str) -> String,
) -> String {
    let (mut result, mut done) = (String::new(), 0);
    for (at, _) in text.char_indices() {
        if let Some(found) = (at >= done).then(|| find(text, at)).flatten() {
            result += &text[done..found.start];
            done = found.end;
            result += &with(&text[found]);
        }
    }
    result + &text[done..]
}

/// A UUID, also with the underscores of a cgroup's name; or a long hexadecimal id.
fn id(text: &str, at: usize) -> Option<Range<usize>> {
    let bytes = text.as_bytes();
    let digits = |from: usize| bytes.iter().skip(from).take_while(|byte| byte.is_ascii_hexdigit()).count();
    if digits(at) >= ID_DIGITS {
        return Some(at..at + digits(at));
    }
    let end = UUID_GROUPS.iter().try_fold(at, |from, length| {
        let from = if from == at { from } else { matches!(bytes.get(from), Some(b'-' | b'_')).then_some(from + 1)? };
        (digits(from) >= *length).then_some(from + length)
    });
    Some(at..end?)
}

/// A unit's name. A pattern such as `nvsm*.service` leaves no name before the ending, and so is none.
fn unit(text: &str, at: usize) -> Option<Range<usize>> {
    let is_part = |c: char| c.is_ascii_alphanumeric() || ":-_.@\\".contains(c);
    if text[..at].ends_with(is_part) {
        return None;
    }
    let word = text[at..].split(|c| !is_part(c)).next()?;
    let end = UNIT_ENDINGS.iter().filter_map(|ending| {
        let end = word.rfind(ending).filter(|stem| *stem > 0)? + ending.len();
        (!word[end..].starts_with(char::is_alphanumeric)).then_some(end)
    });
    Some(at..at + end.max()?)
}

/// What follows `lease 12`. The journal and the history speak of leases that have ended, which no other part lists.
fn after_lease(text: &str, at: usize) -> Option<&str> {
    let number = text[at..].strip_prefix("lease ").filter(|rest| rest.starts_with(|c: char| c.is_ascii_digit()))?;
    Some(number.trim_start_matches(|c: char| c.is_ascii_digit()))
}

/// The name in `lease 12 (name) of user`.
fn lease_name(text: &str, at: usize) -> Option<Range<usize>> {
    value_after(text, text.len() - after_lease(text, at)?.len(), " (", &[')', '\n'])
}

/// The user in `lease 12 (<lease>) of user`, or in `released by user`.
fn lease_user(text: &str, at: usize) -> Option<Range<usize>> {
    const ENDS: [char; 6] = [' ', ',', ';', ':', ')', '\n'];
    match after_lease(text, at) {
        Some(rest) => value_after(text, text.len() - rest.trim_start_matches(" (<lease>)").len(), " of ", &ENDS),
        None => value_after(text, at, "released by ", &ENDS),
    }
}

/// The user in `user has released it`. The name begins the text or follows a colon, and may have spaces in it.
fn releasing_user(text: &str, at: usize) -> Option<Range<usize>> {
    let clause = (at == 0 || text[..at].ends_with(": ")).then(|| text[at..].split(": ").next())??;
    Some(at..at + clause.find(" has released it")?)
}

/// What stands in brackets after `PID 12`. A process chooses its own name, so only the line's last bracket closes them.
fn process_details(text: &str, at: usize) -> Option<Range<usize>> {
    let number = text[at..].strip_prefix("PID ")?;
    Some(to_last_bracket(text, number.trim_start_matches(|c: char| c.is_ascii_digit()).strip_prefix(" (")?))
}

/// Where in `text` its ending `rest` lies, up to the last closing bracket.
fn to_last_bracket(text: &str, rest: &str) -> Range<usize> {
    let start = text.len() - rest.len();
    start..start + rest.rfind(')').unwrap_or(rest.trim_end().len())
}

/// What stands in brackets after `maintenance`. It is free text, so only the line's last bracket closes them.
fn maintenance_reason(text: &str, at: usize) -> Option<Range<usize>> {
    Some(to_last_bracket(text, text[at..].strip_prefix("maintenance (")?))
}

/// A pod's `namespace/name`. Findings and the journal name pods that no list in the report has.
fn pod_name(text: &str, at: usize) -> Option<Range<usize>> {
    value_after(text, at, "pod ", &[' ', ',', ';', '\n']).filter(|name| text[name.clone()].contains('/'))
}

/// What stands in brackets after `uid 1000`. It may name a network account, which no local file lists.
fn account(text: &str, at: usize) -> Option<Range<usize>> {
    let name = text[at..].strip_prefix("uid ")?.trim_start_matches(|c: char| c.is_ascii_digit()).strip_prefix(" (")?;
    value_after(text, text.len() - name.len(), "", &[')', '\n'])
}

fn value_after(text: &str, at: usize, label: &str, ends: &[char]) -> Option<Range<usize>> {
    let start = at + text.get(at..at + label.len()).filter(|found| found.eq_ignore_ascii_case(label))?.len();
    Some(start..text[start..].find(ends).map_or(text.len(), |length| start + length))
}

fn whole_word(text: &str, at: usize, word: &str) -> Option<Range<usize>> {
    let end = at + text.get(at..at + word.len()).filter(|found| found.eq_ignore_ascii_case(word))?.len();
    let is_label = text[..at].ends_with('<') && text[end..].starts_with('>');
    let is_whole = !text[..at].ends_with(char::is_alphanumeric) && !text[end..].starts_with(char::is_alphanumeric);
    (is_whole && !is_label).then_some(at..end)
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    const UUID: &str = "0b5e3a52-7c1d-4f6e-9a10-3d2c1b0a9f8e";

    fn redacted(mut value: Value) -> Value {
        let names = |names: &[&str]| names.iter().map(|name| (*name).to_owned()).collect();
        redact(&mut value, &Names { hosts: names(&["h100", "h100.lab.example"]), users: names(&["ana", "user", ""]) });
        value
    }

    #[test]
    fn every_form_of_a_secret_goes_and_the_words_around_it_stay() {
        for (text, expected) in [
            (format!("GPU-{UUID} is GPU-{}", UUID.to_uppercase()), "GPU-<uuid-1> is GPU-<uuid-1>"),
            (format!("kubepods-pod{}.slice", UUID.replace('-', "_")), "kubepods-pod<uuid-1>.slice"),
            (format!("boot {}, é", UUID.replace('-', "")), "boot <uuid-1>, é"),
            (
                "in use by:\n  PID 7 (a) b, unit x.service) on GPU 0\nwait (a bit)".into(),
                "in use by:\n  PID 7 (<process>) on GPU 0\nwait (a bit)",
            ),
            (
                "Xid (PCI:0000:07:00): 31, pid=9, name=train.py, Ch 08".into(),
                "Xid (PCI:0000:07:00): 31, pid=9, name=<process>, Ch 08",
            ),
            (
                "add acme@7.service to clients.stop; acme@7.service, run-x.scope and migd.service.".into(),
                "add <unit-1> to clients.stop; <unit-1>, <unit-2> and migd.service.",
            ),
            (
                "lease 3 (merger) of cy, 1g.10gb at 0: released by di; lease 4 of cy".into(),
                "lease 3 (<lease>) of <user>, 1g.10gb at 0: released by <user>; lease 4 of <user>",
            ),
            ("cy has released it, and it ends".into(), "<user> has released it, and it ends"),
            (
                "lease 3 of cy, 1g.10gb at 0: di ng@lab has released it".into(),
                "lease 3 of <user>, 1g.10gb at 0: <user> has released it",
            ),
            ("in maintenance (for (a) bank), so wait".into(), "in maintenance (<reason>), so wait"),
            ("GPU Board Serial Number: 1652922012345".into(), "GPU Board Serial Number: <serial>"),
            ("H100.lab.example, h100 and h1000".into(), "<host>, <host> and h1000"),
            ("by uid 0 (root, logged in as cy), PID 5".into(), "by uid 0 (<user>), PID 5"),
            (
                "ana-training in /home/bo/x, banana, by uid 0, PID 5".into(),
                "<user>-training in /home/<user>/x, banana, by uid 0, PID 5",
            ),
        ] {
            assert_eq!(redacted(json!([text])), json!([expected]));
        }
    }

    #[test]
    fn only_the_units_that_the_settings_list_keep_their_names() {
        let report = |other: &str| {
            let stopped = ["kubelet.service", "nvsm-core.service", other];
            json!({"settings": {"clients": {"stop": ["kubelet.service", "nvsm*.service"]}}, "stopped": stopped})
        };
        assert_eq!(redacted(report("merger.timer")), report("<unit-1>"));
    }

    #[test]
    fn the_names_of_instances_go_even_if_they_are_no_more() {
        let report = |[now, removed, old]: [&str; 3]| {
            json!({
                "status": {"names": [{"name": now}], "gpus": [{"name": "NVIDIA H100"}]},
                "history": [{"layout": format!("2g ({removed} removed)")}, {"layout": "2g,1g.10gb (1g.10gb added)"}],
                "journal": [format!("migd[4]: {old} is MIG-"), format!("{old} has to move")],
            })
        };
        assert_eq!(redacted(report(["chat", "asr", "merger"])), report(["<name>"; 3]));
    }

    #[test]
    fn a_process_keeps_its_pid_and_the_hardware_its_name() {
        let process = json!({"pid": 7, "command": "train", "unit": "a.service", "holder": "pod team/notebook"});
        let report = json!({"name": "NVIDIA H100", "users": [process], "error": "held by pod team/notebook"});
        let process = json!({"pid": 7, "command": null, "unit": null, "holder": null});
        assert_eq!(redacted(report), json!({"name": "NVIDIA H100", "users": [process], "error": "held by pod <pod>"}));
    }
}
