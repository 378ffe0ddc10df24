//! Merges one settings file over those before it.

use std::collections::{BTreeMap, HashSet};

use glob::Pattern;
use serde::Deserialize;
use serde_json::Value as Json;
use toml::de::{DeTable, DeValue, Deserializer};

use super::settings_schema::{self, EXTEND, MAX_LIST_ITEMS, check_length};
use super::tree::{Mistake, Node, Position};
use super::{toml_syntax, unit_name};
use crate::model::{ClientSettings, SLURMD_UNIT, Settings};

/// The most lines of a broken file that are left out to save the rest.
const MAX_SKIPPED_LINES: usize = 16;

/// A unit that a list of `[clients]` had, by default or from an earlier file, until a file replaced that list.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct DroppedUnit {
    /// The key, such as `stop`.
    pub list: &'static str,
    pub unit: String,
}

/// The defaults, with the files that have been merged over them so far.
#[derive(Debug, Clone)]
pub struct Layers {
    settings: Settings,
    /// What the `extend-` keys add to each list. It is added last, so that no later file drops it.
    extensions: BTreeMap<String, Vec<String>>,
    dropped: Vec<DroppedUnit>,
}

impl Layers {
    pub fn over(defaults: &Settings) -> Self {
        Self { settings: defaults.clone(), extensions: BTreeMap::new(), dropped: Vec::new() }
    }

    /// Merges a file: tables merge and lists replace. A file with a mistake changes nothing.
    pub fn add(&mut self, text: &str) -> Result<(), Mistake> {
        let tree = toml_syntax::parse(text)?;
        settings_schema::check(&tree)?;
        let settings = overlay(&self.settings, text)?;
        let fields = || tree.fields().iter().flat_map(|table| table.node.fields());
        let mut extensions = self.extensions.clone();
        for field in fields() {
            let Some(list) = field.key.strip_prefix(EXTEND) else { continue };
            let added = extensions.entry(list.to_owned()).or_default();
            added.extend(field.node.items().iter().filter_map(Node::text).map(str::to_owned));
            check_length(added.len(), &field.node)?;
        }
        for (list, before) in self.settings.clients.lists() {
            match fields().find(|field| *field.key == *list).map(|field| field.node.items()) {
                None => {}
                // An empty list drops its units on purpose, so they need no warning.
                Some([]) => self.dropped.retain(|dropped| dropped.list != list),
                Some(_) => self.dropped.extend(before.iter().map(|unit| DroppedUnit { list, unit: unit.clone() })),
            }
        }
        (self.settings, self.extensions) = (settings, extensions);
        Ok(())
    }

    /// Merges a file without the keys that have a mistake.
    pub fn add_sound_keys(&mut self, text: &str) {
        if self.add(text).is_ok() {
            return;
        }
        let alone = |key: &String, value: toml::Value| toml::Table::from_iter([(key.clone(), value)]);
        for (key, value) in readable_part(text).unwrap_or_default() {
            let parts = match value {
                toml::Value::Table(table) => table.into_iter().map(|(key, it)| alone(&key, it).into()).collect(),
                value => vec![value],
            };
            parts.into_iter().for_each(|part| _ = self.add(&alone(&key, part).to_string()));
        }
    }

    /// The settings, with full unit names, and the dropped units that no other list covers.
    pub fn finish(self) -> (Settings, Vec<DroppedUnit>) {
        let Self { mut settings, mut extensions, dropped } = self;
        settings.slurm.types.extend(extensions.remove("types").unwrap_or_default());
        let restart = [std::mem::take(&mut settings.leases.restart), extensions.remove("restart").unwrap_or_default()];
        settings.leases.restart = full_names(&restart.concat());
        for (list, units) in settings.clients.lists_mut() {
            let added = full_names(&extensions.remove(list).unwrap_or_default());
            *units = [full_names(units), added].concat();
            // A second mention in `gate-only` shows that the administrator has named a unit of the default list.
            if list != "gate-only" {
                *units = full_names(units);
            }
        }
        let ClientSettings { stop, stop_for_mode, .. } = &mut settings.clients;
        // The Slurm integration restarts it at the right moment, so a job has to stop it only for a reset.
        if settings.slurm.enabled {
            stop_for_mode.extend(stop.extract_if(.., |unit| unit == SLURMD_UNIT));
        }
        let mut seen = HashSet::new();
        let named = dropped.into_iter().map(|it| DroppedUnit { unit: unit_name::with_type(&it.unit), ..it });
        let dropped = named.filter(|it| !is_covered(it, &settings.clients) && seen.insert(it.unit.clone()));
        let dropped = dropped.take(MAX_LIST_ITEMS).collect();
        (settings, dropped)
    }
}

/// A file without the keys and table headers that are not TOML. Bad syntax on any other line loses the whole file: it
/// may be in a list that spans lines, whose rest must not replace a complete list.
fn readable_part(text: &str) -> Option<toml::Table> {
    let mut lines: Vec<&str> = text.lines().collect();
    for _ in 0..=MAX_SKIPPED_LINES {
        let text = lines.join("\n");
        let Err(mistake) = toml_syntax::parse(&text) else { return text.parse().ok() };
        let is_statement = |line: &&mut &str| line.contains('=') || line.trim_start().starts_with('[');
        *lines.get_mut(mistake.at.line - 1).filter(is_statement)? = "";
    }
    None
}

fn full_names(units: &[String]) -> Vec<String> {
    let mut seen = HashSet::new();
    units.iter().map(|name| unit_name::with_type(name)).filter(|name| seen.insert(name.clone())).collect()
}

/// Whether a unit is still in its list, or in one that does as much.
fn is_covered(DroppedUnit { list, unit }: &DroppedUnit, clients: &ClientSettings) -> bool {
    let is_gate_or_stop = ["stop", "stop-for-mode", "gate-only"].contains(list);
    let lists =
        clients.lists().into_iter().filter(|(key, _)| key == list || is_gate_or_stop && key.starts_with("stop"));
    let covers = |name: &String| name == unit || Pattern::new(name).is_ok_and(|pattern| pattern.matches(unit));
    lists.flat_map(|(_, names)| names).any(covers)
}

/// `settings` with the keys of a file, less its `extend-` keys.
fn overlay(settings: &Settings, text: &str) -> Result<Settings, Mistake> {
    let located = |error: toml::de::Error| {
        let written = error.span().and_then(|span| text.get(span)).unwrap_or_default();
        let bare = written.trim_matches(['"', '\'']).trim().to_ascii_lowercase();
        let needs_no_quotes = bare != written && (bare.parse::<u32>().is_ok() || bare.parse::<bool>().is_ok());
        let hint = if needs_no_quotes { format!("; write {bare}, without quotes") } else { String::new() };
        toml_syntax::position_of(text, &error).mistake(format!("{}{hint}", error.message()))
    };
    let mut root = DeTable::parse(text).map_err(located)?;
    for (_, table) in root.get_mut().iter_mut() {
        if let DeValue::Table(table) = table.get_mut() {
            *table = std::mem::take(table).into_iter().filter(|(key, _)| !key.get_ref().starts_with(EXTEND)).collect();
        }
    }
    // Only this pass knows where a value of the wrong type stands.
    Settings::deserialize(Deserializer::from(root.clone())).map_err(located)?;
    let mut merged = serde_json::to_value(settings).map_err(|error| Position::START.mistake(error))?;
    merge(&mut merged, Json::deserialize(Deserializer::from(root)).map_err(located)?);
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
