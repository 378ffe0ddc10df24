//! `config.toml` and `config.d/*.toml` to settings.

use std::collections::HashSet;
use std::path::{Path, PathBuf};
use std::time::Duration;

use serde_json::Value as Json;

use super::tree::{Field, Mistake, Node, Position, Value};
use super::{files, parse_inline, pasted, suggest, toml_syntax, unit_name};
use crate::model::{ClientSettings, DriftAction, Fault, FaultKind, OnFailure, RebootPolicy, SLURMD_UNIT, Settings};

const KIND: FaultKind = FaultKind::InvalidSettings;

/// The longest time in a setting: longer than anyone means, and short enough that no deadline overflows.
const MAX_DURATION: Duration = Duration::from_secs(365 * 24 * 60 * 60);

/// Reads `config.toml`, then `config.d/*.toml` in name order, over `defaults`. Tables merge and lists replace.
pub fn load_settings(dir: &Path, defaults: Settings) -> Result<Settings, Fault> {
    let mut settings = defaults;
    for path in settings_files(dir)? {
        let text = files::read_file(&path, KIND)?;
        settings = overlay(&settings, &pasted::tidied(&text))
            .map_err(|mistake| pasted::blame(&text, mistake).into_fault(KIND, &path.display().to_string()))?;
    }
    Ok(tidied(settings))
}

/// The keys that are sound, for a boot that must go on in spite of a mistake in another.
pub fn salvage_settings(dir: &Path, defaults: Settings) -> Settings {
    let read = |path: PathBuf| pasted::tidied(&files::read_file(&path, KIND).ok()?).parse::<toml::Table>().ok();
    let alone = |key: String, value: toml::Value| toml::Table::from_iter([(key, value)]);
    let keys =
        settings_files(dir).unwrap_or_default().into_iter().filter_map(read).flatten().flat_map(|(key, value)| {
            match value {
                toml::Value::Table(table) => {
                    table.into_iter().map(|(inner, value)| alone(key.clone(), alone(inner, value).into())).collect()
                }
                value => vec![alone(key, value)],
            }
        });
    tidied(keys.fold(defaults, |settings, key| overlay(&settings, &key.to_string()).unwrap_or(settings)))
}

fn settings_files(dir: &Path) -> Result<Vec<PathBuf>, Fault> {
    let main = Some(dir.join("config.toml")).filter(|path| path.is_symlink() || path.try_exists().unwrap_or(true));
    let mut fragments = files::files_in(&dir.join("config.d"), KIND)?;
    fragments.retain(|path| path.extension().is_some_and(|extension| extension == "toml"));
    Ok(main.into_iter().chain(fragments).collect())
}

fn overlay(settings: &Settings, text: &str) -> Result<Settings, Mistake> {
    let tree = toml_syntax::parse(text)?;
    // As JSON the settings show every key, set or not, so they double as the schema.
    let mut merged = serde_json::to_value(settings).map_err(|error| Position::START.mistake(error))?;
    check_table(&tree, "", &merged, &merged)?;
    let located = |error: toml::de::Error| toml_syntax::position_of(text, &error).mistake(error.message());
    // Only this pass knows where a value of the wrong type stands.
    toml::from_str::<Settings>(text).map_err(located)?;
    merge(&mut merged, toml::from_str(text).map_err(located)?);
    serde_json::from_value(merged).map_err(|error| Position::START.mistake(error))
}

fn merge(base: &mut Json, over: Json) {
    match (base, over) {
        (Json::Object(base), Json::Object(over)) => {
            over.into_iter().for_each(|(key, value)| merge(base.entry(key).or_insert(Json::Null), value));
        }
        // TOML has no null, so an empty string is how a later file unsets a value.
        (base, Json::String(text)) if text.is_empty() => *base = Json::Null,
        (base, over) => *base = over,
    }
}

fn check_table(node: &Node, table: &str, schema: &Json, root: &Json) -> Result<(), Mistake> {
    if !matches!(node.value, Value::Map(_)) {
        return Err(node.expected(&format!("a table, written as [{table}]")));
    }
    for field in node.fields() {
        match schema.get(&*field.key) {
            None => return Err(unknown_key(field, schema, root)),
            Some(inner @ Json::Object(_)) => check_table(&field.node, &field.key, inner, root)?,
            Some(_) => check_value(table, &field.key, &field.node)?,
        }
    }
    Ok(())
}

/// The mistake of a key that its table lacks. TOML puts a key into whichever table was opened last, so a known key
/// often lands in the wrong one.
fn unknown_key(field: &Field, schema: &Json, root: &Json) -> Mistake {
    let key = &*field.key;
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
    match (table, key) {
        ("", "layout") => match node.text().and_then(parse_inline) {
            Some(Err(fault)) => Err(node.at.mistake(fault)),
            _ => Ok(()),
        },
        ("", "reboot") => node.parse::<RebootPolicy>("a word in quotes").map(drop),
        ("boot", "on-failure") => node.parse::<OnFailure>("a word in quotes").map(drop),
        ("drift", "action") => node.parse::<DriftAction>("a word in quotes").map(drop),
        ("publish" | "leases", _) if node.text() == Some("") => Ok(()),
        ("", "driver-root") | ("publish", _) | ("slurm", "config") => check_path(node),
        ("slurm", "node") => match node.text() {
            Some(name) if name.chars().all(|it| it.is_ascii_alphanumeric() || "._-".contains(it)) => Ok(()),
            _ => Err(node.expected("the name of one node, such as \"gpu01\"")),
        },
        ("clients", "stop" | "stop-for-mode" | "gate-only") => check_units(node, true),
        ("clients", "refresh" | "before" | "after") => check_units(node, false),
        ("drift", "interval") => duration(node).map(drop),
        ("timeouts", _) | ("boot", "driver-timeout") | ("leases", "max-time") => match duration(node)?.is_zero() {
            true => Err(node.expected("a time above zero, such as \"2m\"")),
            false => Ok(()),
        },
        _ => Ok(()),
    }
}

fn check_path(node: &Node) -> Result<(), Mistake> {
    match node.text().map(PathBuf::from) {
        Some(path) if path.is_absolute() && !path.to_string_lossy().contains(char::is_control) => Ok(()),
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
        Ok(time) if time <= MAX_DURATION => Ok(time),
        Ok(_) => Err(node.at.mistake(format!("{} is more than a year; give a shorter time", suggest::quoted(text)))),
        Err(_) => Err(node.expected(WHAT)),
    }
}

fn tidied(mut settings: Settings) -> Settings {
    let ClientSettings { stop, stop_for_mode, gate_only, refresh, before, after, serial: _ } = &mut settings.clients;
    for units in [&mut *stop, &mut *stop_for_mode, gate_only, refresh, before, after] {
        let mut seen = HashSet::new();
        *units = units.iter().map(|name| unit_name::with_type(name)).filter(|name| seen.insert(name.clone())).collect();
    }
    // The Slurm integration restarts it at the right moment, so a job has to stop it only for a reset.
    if settings.slurm.enabled {
        stop_for_mode.extend(stop.extract_if(.., |unit| unit == SLURMD_UNIT));
    }
    settings
}
