//! A layout file: its named layouts, each sound or broken by itself.

use std::collections::HashMap;

use super::budget::{Budget, Counted};
use super::manifest::{self, LAYOUTS_KEY};
use super::printable::is_printable;
use super::tree::{self, Field, Mistake, Node, Position, Value};
use super::{entry, files, foreign, pasted, suggest};
use crate::model::{Entry, Fault, FaultKind, Layout, ProfileName};

/// The longest layout name. Kubernetes allows no longer name anywhere.
const MAX_NAME_BYTES: usize = 253;

/// Tells from a layout's place in its file and from its name whether its entries are read.
type Wanted<'a> = &'a dyn Fn(usize, &str) -> bool;

/// A parsed layout file.
#[derive(Debug, Clone)]
pub struct Document {
    origin: String,
    /// In file order.
    definitions: Vec<Definition>,
}

#[derive(Debug, Clone)]
struct Definition {
    name: String,
    at: Position,
    entries: Result<Vec<Entry>, Mistake>,
    profiles: Box<[(ProfileName, Position)]>,
}

impl Document {
    /// Reads YAML, JSON or TOML. `origin` names the text in messages.
    /// A mistake inside a layout is not an error until that layout is asked for.
    pub fn parse(origin: &str, text: &str) -> Result<Self, Fault> {
        Self::parse_within(origin, text, &mut Budget::default())
    }

    /// Like `parse`, for one of several files that share the limits.
    pub(super) fn parse_within(origin: &str, text: &str, budget: &mut Budget) -> Result<Self, Fault> {
        Self::parse_some(origin, text, &|_, _| true, budget)
    }

    /// Like `parse`, but reads only the entries of the layout `name` and of the first, which `only` may return.
    /// The others keep just their names, because their entries take ten times the memory of their text.
    pub fn parse_for(origin: &str, text: &str, name: &str) -> Result<Self, Fault> {
        Self::parse_some(origin, text, &|index, found| found == name || index == 0, &mut Budget::default())
    }

    /// Like `parse`, but reads only the entries of the layouts `names`.
    pub fn parse_for_each(origin: &str, text: &str, names: &[String]) -> Result<Self, Fault> {
        Self::parse_some(origin, text, &|_, found| names.iter().any(|name| name == found), &mut Budget::default())
    }

    fn parse_some(origin: &str, text: &str, is_wanted: Wanted<'_>, budget: &mut Budget) -> Result<Self, Fault> {
        files::check_size(origin, text.len(), FaultKind::InvalidLayout)?;
        let tidied = pasted::tidied(text);
        let explain = |mistake| foreign::recognise(&tidied).unwrap_or_else(|| pasted::blame(text, mistake));
        let refuse = |mistake| explain(mistake).into_fault(FaultKind::InvalidLayout, origin);
        Ok(Self { origin: origin.to_owned(), definitions: definitions(&tidied, is_wanted, budget).map_err(refuse)? })
    }

    /// The layouts' names in file order, those of broken layouts included.
    pub fn names(&self) -> Vec<&str> {
        self.definitions.iter().map(|definition| definition.name.as_str()).collect()
    }

    pub fn layout(&self, name: &str) -> Option<Result<Layout, Fault>> {
        self.definitions.iter().find(|definition| definition.name == name).map(|definition| self.build(definition))
    }

    /// Every layout with its name, in file order.
    pub fn layouts(&self) -> impl Iterator<Item = (&str, Result<Layout, Fault>)> {
        self.definitions.iter().map(|definition| (definition.name.as_str(), self.build(definition)))
    }

    /// Like `layouts`, without copying them.
    pub fn into_layouts(self) -> impl Iterator<Item = (String, Result<Layout, Fault>)> {
        self.definitions
            .into_iter()
            .map(move |definition| (definition.name.clone(), definition.into_layout(&self.origin)))
    }

    /// The layout of a file that holds just one.
    pub fn only(&self) -> Result<Layout, Fault> {
        let holds = match self.definitions.as_slice() {
            [definition] => return self.build(definition),
            [] => format!("no layouts; add one under {LAYOUTS_KEY:?}, or name a generated one"),
            several => format!("{} layouts; name one of {}", several.len(), suggest::listed(&self.names())),
        };
        Err(Fault::new(FaultKind::InvalidArgs, format!("{} holds {holds}", self.origin)))
    }

    /// Adds the file, line and column to a fault that the planner found in this layout. Other faults pass through.
    pub fn locate(&self, name: &str, fault: Fault) -> Fault {
        let is_about_layout = matches!(fault.kind, FaultKind::InvalidLayout | FaultKind::DoesNotFit);
        let found = self.definitions.iter().find(|definition| is_about_layout && definition.name == name);
        let Some(definition) = found.filter(|definition| definition.entries.is_ok()) else { return fault };
        let blamed = &fault.details.profile;
        let mut places = definition.profiles.iter().filter(|(profile, _)| Some(profile) == blamed.as_ref());
        // On a mixed host the same profile may be right in one entry and wrong in another.
        let at = match (places.next(), places.next()) {
            (Some((_, at)), None) => *at,
            _ => definition.at,
        };
        fault.within(format_args!("{}:{at}", self.origin))
    }

    fn build(&self, definition: &Definition) -> Result<Layout, Fault> {
        definition.clone().into_layout(&self.origin)
    }
}

fn definitions(text: &str, is_wanted: Wanted<'_>, budget: &mut Budget) -> Result<Vec<Definition>, Mistake> {
    let mut definitions: Vec<Definition> = Vec::new();
    let mut index_of: HashMap<&str, usize> = HashMap::new();
    let files = manifest::layout_files(text, budget)?;
    for file in &files {
        for field in layout_fields(file)? {
            let name = layout_name(field)?;
            let index = *index_of.entry(name).or_insert(definitions.len());
            let (entries, profiles) = match is_wanted(index, name) {
                true => (counted_entries(field, budget)?, entry::profiles(field).into()),
                false => (Ok(Vec::new()), Box::default()),
            };
            match definitions.get_mut(index) {
                Some(first) => first.redefine(field.at, entries),
                None => definitions.push(Definition { name: name.to_owned(), at: field.at, entries, profiles }),
            }
        }
    }
    Ok(definitions)
}

/// A layout's entries or its own mistake. The outer error is that of a limit, which ends the whole file.
fn counted_entries(layout: &Field, budget: &mut Budget) -> Result<Result<Vec<Entry>, Mistake>, Mistake> {
    budget.spend(Counted::Entries, layout.node.items().len().max(1), layout.at)?;
    let entries = entry::entries(layout, budget);
    budget.spend(Counted::ListedGpus, 0, layout.at)?;
    budget.spend(Counted::BrokenLayouts, usize::from(entries.is_err()), layout.at)?;
    Ok(entries)
}

impl Definition {
    fn into_layout(self, origin: &str) -> Result<Layout, Fault> {
        let Self { name, entries, .. } = self;
        match entries {
            Ok(entries) => Ok(Layout { name, entries }),
            Err(Mistake { at, message }) => {
                Err(at.mistake(format!("layout {name:?}: {message}")).into_fault(FaultKind::InvalidLayout, origin))
            }
        }
    }

    /// Takes in a second definition of this name. Files in the wild repeat a layout word for word, which harms nobody.
    /// Of two that differ, neither is safe.
    fn redefine(&mut self, at: Position, again: Result<Vec<Entry>, Mistake>) {
        match (&self.entries, again) {
            (Ok(_), Err(mistake)) => self.entries = Err(mistake),
            (Ok(first), Ok(second)) if *first != second => {
                let line = self.at.line;
                let message =
                    format!("duplicate name, defined differently on line {line}; rename or remove one of them");
                self.entries = Err(at.mistake(message));
            }
            _ => {}
        }
    }
}

fn layout_fields(file: &Node) -> Result<&[Field], Mistake> {
    let layouts = file.get(LAYOUTS_KEY);
    // Beside the layouts there may be keys that exist only to hold anchors.
    let is_scaffold = |field: &&Field| {
        // An `all-` key is a layout that has lost its indent, and a generated one would silently take its place.
        let holds_anchor = field.node.anchored && !field.key.starts_with("all-");
        layouts.is_some() && *field.key != *LAYOUTS_KEY && (holds_anchor || field.key.starts_with("x-"))
    };
    tree::check_fields(file.fields().iter().filter(|field| !is_scaffold(field)), &["version", LAYOUTS_KEY])?;
    if let Some(version) = file.get("version").filter(|version| !is_v1(version)) {
        return Err(version.expected("version v1"));
    }
    let layouts = layouts.ok_or_else(|| file.at.mistake(format!("no layouts found; they go under {LAYOUTS_KEY:?}")))?;
    match &layouts.value {
        Value::Map(_) | Value::Null => Ok(layouts.fields()),
        _ => Err(layouts.expected("a map from each layout's name to its entries, with no \"-\" before a name")),
    }
}

fn is_v1(version: &Node) -> bool {
    version.text().is_some_and(|text| ["v1", "V1", "1"].contains(&text.trim()))
}

fn layout_name(field: &Field) -> Result<&str, Mistake> {
    let name = field.key.trim();
    if name.is_empty() || name.len() > MAX_NAME_BYTES || !is_printable(name) {
        let name = suggest::quoted(name);
        return Err(field
            .at
            .mistake(format!("{name} cannot name a layout; use 1 to {MAX_NAME_BYTES} printable characters")));
    }
    Ok(name)
}
