//! The keys `name` and `units` of an instance, or of an entry with MIG off.

use std::collections::HashMap;

use super::suggest::quoted;
use super::tree::{Mistake, Node, Position};
use super::unit_name::{check, with_type};
use crate::model::{Binding, GPU_PLACEHOLDER, MAX_GPUS, check_instance_name};

/// The most units that one name may have.
const MAX_UNITS: usize = 32;

/// The name and the units of a map, if it has a name.
pub fn binding(map: &Node) -> Result<Option<Binding>, Mistake> {
    let units = map.get("units").map_or(&[][..], Node::items);
    let Some(name) = map.get("name") else {
        let nameless =
            |unit: &Node| unit.at.mistake("units need a name for their instance; add one, such as name: chat");
        return units.first().map_or(Ok(None), |unit| Err(nameless(unit)));
    };
    let text = name.text().ok_or_else(|| name.expected("a name such as chat"))?.trim();
    check_name(text).map_err(|message| name.at.mistake(message))?;
    let unit = |node: &Node| {
        let text = node.text().ok_or_else(|| node.expected("a unit such as model@chat"))?;
        bound_unit(text.trim()).map_err(|message| node.at.mistake(message))
    };
    let units = units.iter().take(MAX_UNITS + 1).map(unit).collect::<Result<_, _>>()?;
    with_units(text, units).map(Some).map_err(|message| map.at.mistake(message))
}

/// The binding of a request's `--name` and `--unit`, or what is wrong with it.
pub fn parse_binding(name: &str, units: &[impl AsRef<str>]) -> Result<Binding, String> {
    check_name(name)?;
    with_units(name, units.iter().map(|unit| bound_unit(unit.as_ref())).collect::<Result<_, _>>()?)
}

/// Refuses a name or a unit that one entry has twice.
pub fn check_unique<'a>(bindings: impl Iterator<Item = (Position, &'a Binding)>) -> Result<(), Mistake> {
    let mut seen = HashMap::new();
    for (at, Binding { name, units }) in bindings {
        for word in [("name", name)].into_iter().chain(units.iter().map(|unit| ("unit", unit))) {
            if let Some(Position { line, .. }) = seen.insert(word, at) {
                let (kind, text) = (word.0, quoted(word.1));
                return Err(at.mistake(format!("the {kind} {text} occurs twice, first on line {line}; change one")));
            }
        }
    }
    Ok(())
}

fn with_units(name: &str, mut units: Vec<String>) -> Result<Binding, String> {
    units.sort();
    if units.len() > MAX_UNITS {
        return Err(format!("a name has at most {MAX_UNITS} units; list fewer"));
    }
    match units.windows(2).find(|pair| pair[0] == pair[1]) {
        Some(pair) => Err(format!("the unit {} occurs twice; list it once", quoted(&pair[0]))),
        None => Ok(Binding { name: name.to_owned(), units }),
    }
}

/// The text with the longest index in place of each `%g`. If that is valid, so is the text on any GPU.
fn filled(text: &str) -> String {
    text.replace(GPU_PLACEHOLDER, &(MAX_GPUS - 1).to_string())
}

fn check_name(text: &str) -> Result<(), String> {
    check_instance_name(&filled(text)).map_err(|error| format!("{} is not {}", quoted(text), error.expected))
}

/// A unit's full name. Only a service takes an environment file.
fn bound_unit(text: &str) -> Result<String, String> {
    let sample = filled(text);
    check(&sample, false).map_err(|message| message.replacen(&quoted(&sample), &quoted(text), 1))?;
    let unit = with_type(text);
    match unit.ends_with(".service") {
        true => Ok(unit),
        false => Err(format!("{} is not a service; list the services that use the instance", quoted(text))),
    }
}
