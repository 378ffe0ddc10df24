//! The keys of a settings file, and the values that each takes.

use std::path::PathBuf;
use std::sync::LazyLock;
use std::time::Duration;

use serde_json::Value as Json;

use super::printable::is_printable;
use super::tree::{Field, Mistake, Node, Value};
use super::{parse_inline, suggest, unit_name};
use crate::model::{DriftAction, LeaseName, NO_LIMIT, OnFailure, OnOverdue, RebootPolicy, Settings, UserSettings};

/// The shortest time in a setting. Less is a slip such as `5ms` for `5m`, which would keep a core busy or fail every
/// job.
const MIN_DURATION: Duration = Duration::from_secs(1);
/// The longest time in a setting: longer than anyone means, and short enough that no deadline overflows.
const MAX_DURATION: Duration = Duration::from_secs(365 * 24 * 60 * 60);
/// The most names in one list. A job asks systemd about each.
pub const MAX_LIST_ITEMS: usize = 256;
/// Before the key of a list, this makes a key that adds to the list.
pub const EXTEND: &str = "extend-";

/// Every key. As JSON the settings show them all, set or not.
static SCHEMA: LazyLock<Json> = LazyLock::new(|| {
    let mut schema = serde_json::to_value(Settings::default()).unwrap_or_default();
    for table in schema.as_object_mut().into_iter().flat_map(|root| root.values_mut()).filter_map(Json::as_object_mut) {
        let lists = table.iter().filter(|(_, value)| value.is_array());
        let extensions: Vec<_> = lists.map(|(key, value)| (format!("{EXTEND}{key}"), value.clone())).collect();
        table.extend(extensions);
    }
    schema
});

pub fn is_top_level_key(key: &str) -> bool {
    SCHEMA.get(key).is_some()
}

/// Finds the first unknown key or bad value of a file. The types of plain values are left to serde.
pub fn check(file: &Node) -> Result<(), Mistake> {
    check_table(file, "", &SCHEMA)
}

fn check_table(node: &Node, table: &str, schema: &Json) -> Result<(), Mistake> {
    if !matches!(node.value, Value::Map(_)) {
        return Err(node.expected(&format!("a table, written as [{table}]")));
    }
    for field in node.fields() {
        match schema.get(&*field.key) {
            None => return Err(unknown_key(field, schema)),
            Some(_) if (table, &*field.key) == ("leases", "users") => check_users(&field.node)?,
            Some(inner @ Json::Object(_)) => check_table(&field.node, &field.key, inner)?,
            Some(_) => check_value(table, field.key.trim_start_matches(EXTEND), &field.node)?,
        }
    }
    Ok(())
}

/// Checks `[leases.users]`, whose keys are the names of users.
fn check_users(users: &Node) -> Result<(), Mistake> {
    let schema = serde_json::to_value(UserSettings::default()).unwrap_or_default();
    let expected = "a table for each user, written as [leases.users.NAME]";
    for node in [users].into_iter().chain(users.fields().iter().map(|user| &user.node)) {
        if !matches!(node.value, Value::Map(_)) {
            return Err(node.expected(expected));
        }
    }
    users.fields().iter().try_for_each(|user| check_table(&user.node, "leases", &schema))
}

/// The mistake of a key that its table lacks. TOML puts a key into whichever table was opened last, so a known key
/// often lands in the wrong one.
fn unknown_key(field: &Field, schema: &Json) -> Mistake {
    let (key, root) = (&*field.key, &*SCHEMA);
    let mut tables = root.as_object().into_iter().flatten();
    let home = match tables.find(|(_, table)| table.get(key).is_some()) {
        Some((name, _)) => format!("under [{name}]"),
        None if root.get(key).is_some() => "to the top of the file, above every [table]".to_owned(),
        None => {
            let known: Vec<&str> = schema.as_object().into_iter().flatten().map(|(key, _)| key.as_str()).collect();
            return field.unknown(&known);
        }
    };
    field.at.mistake(format!("unknown key {key:?} in this table; move it {home}"))
}

fn check_value(table: &str, key: &str, node: &Node) -> Result<(), Mistake> {
    check_length(node.items().len(), node)?;
    if let Some(item) = node.items().iter().find(|item| table != "clients" && !item.text().is_none_or(is_printable)) {
        return Err(item.expected("only printable characters"));
    }
    match (table, key) {
        ("", "layout") => match node.text().and_then(parse_inline) {
            Some(Err(fault)) => Err(node.at.mistake(fault)),
            _ => Ok(()),
        },
        ("", "reboot") => node.parse::<RebootPolicy>("a word in quotes").map(drop),
        ("boot", "on-failure") => node.parse::<OnFailure>("a word in quotes").map(drop),
        ("drift", "action") => node.parse::<DriftAction>("a word in quotes").map(drop),
        ("publish", _) | ("leases", "max-time" | "max-slices-per-user") if node.text() == Some("") => Ok(()),
        ("leases", "max-time" | "max-slices-per-user") if node.text() == Some(NO_LIMIT) => Ok(()),
        ("leases", "max-slices-per-user") if node.text().is_some_and(|text| text.trim().parse::<u32>().is_err()) => {
            Err(node.expected("a number of slices, of which a GPU has 7, or \"none\""))
        }
        ("leases", "max-time") if node.text().is_some_and(|text| !text.contains(|it: char| it.is_ascii_digit())) => {
            Err(node.expected("a time such as \"8h\", or \"none\""))
        }
        ("leases", "on-overdue") => node.parse::<OnOverdue>("a word in quotes").map(drop),
        ("leases", "names") if matches!(node.value, Value::List(_)) => {
            node.items().iter().try_for_each(|name| name.parse::<LeaseName>("a lease name in quotes").map(drop))
        }
        ("leases", "restart") => check_units(node, false),
        ("", "driver-root") | ("publish", _) | ("slurm", "config") => check_path(node),
        ("slurm", "node") => match node.text() {
            Some(name) if name.chars().all(|it| it.is_ascii_alphanumeric() || "._-".contains(it)) => Ok(()),
            _ => Err(node.expected("the name of one node, such as \"gpu01\"")),
        },
        ("clients", "stop" | "stop-for-mode" | "gate-only") => check_units(node, true),
        ("clients", "refresh" | "before" | "after") => check_units(node, false),
        ("slurm", "types") if !matches!(node.value, Value::List(_)) => Err(node.expected("a list of names")),
        ("drift", "interval") => duration(node).map(drop),
        ("timeouts", _) | ("boot", "driver-timeout") | ("leases", "max-time" | "grace") => {
            match duration(node)?.is_zero() {
                true => Err(node.expected("a time above zero, such as \"2m\"")),
                false => Ok(()),
            }
        }
        _ => Ok(()),
    }
}

pub fn check_length(items: usize, list: &Node) -> Result<(), Mistake> {
    match items {
        ..=MAX_LIST_ITEMS => Ok(()),
        _ => Err(list.at.mistake(format!("more than {MAX_LIST_ITEMS} names for one list; use a pattern"))),
    }
}

fn check_path(node: &Node) -> Result<(), Mistake> {
    match node.text().map(PathBuf::from) {
        Some(path) if path.is_absolute() => Ok(()),
        _ => Err(node.expected("an absolute path")),
    }
}

fn check_units(node: &Node, allow_patterns: bool) -> Result<(), Mistake> {
    let Value::List(items) = &node.value else { return Err(node.expected("a list such as [\"kubelet.service\"]")) };
    items.iter().try_for_each(|item| {
        let name = item.text().ok_or_else(|| item.expected("a unit name"))?;
        unit_name::check(name, allow_patterns).map_err(|message| item.at.mistake(message))
    })
}

fn duration(node: &Node) -> Result<Duration, Mistake> {
    const WHAT: &str = "a time in quotes with its unit, such as \"90s\", \"5m\" or \"1h\"";
    let text = node.text().ok_or_else(|| node.expected(WHAT))?;
    if text.trim_end().ends_with('M') {
        return Err(node
            .at
            .mistake(format!("M means months; for minutes write {}", suggest::quoted(&text.to_lowercase()))));
    }
    match humantime::parse_duration(text) {
        Ok(time) if !time.is_zero() && time < MIN_DURATION => Err(node
            .at
            .mistake(format!("{} is less than a second; write s for seconds, m for minutes", suggest::quoted(text)))),
        Ok(time) if time <= MAX_DURATION => Ok(time),
        Ok(_) => Err(node.at.mistake(format!("{} is more than a year; give a shorter time", suggest::quoted(text)))),
        Err(_) => Err(node.expected(WHAT)),
    }
}
