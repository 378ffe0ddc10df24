//! Finds the layout files in a text: itself, or those in the `data` of ConfigMaps and Helm values.
//!
//! Argo CD, Flux and k3s hold Helm values as text inside a document of their own, so such a text is searched too.

use super::budget::Budget;
use super::tree::{Field, Mistake, Node, Position, Value};
use super::{suggest, toml_syntax, yaml_syntax};

pub const LAYOUTS_KEY: &str = "mig-configs";
/// How many texts may lie inside one another.
const MAX_TEXTS: usize = 4;
/// The fewest bytes that make a value in TOML.
const TOML_VALUE_BYTES: usize = 2;

/// The texts that a node lies in.
#[derive(Clone, Copy, Default)]
struct Nesting {
    depth: usize,
    /// One of them is quoted, and so has no lines of its own in the user's file.
    is_quoted: bool,
}

impl Nesting {
    fn enter(self, holder: &Node) -> Result<Self, Mistake> {
        if self.depth == MAX_TEXTS {
            return Err(holder.at.mistake(format!(
                "YAML is embedded in strings more than {MAX_TEXTS} levels deep; pass the inner document"
            )));
        }
        Ok(Self { depth: self.depth + 1, is_quoted: self.is_quoted || !matches!(holder.value, Value::Block(_)) })
    }
}

/// The top-level map of each layout file in `text`. There is at least one.
pub fn layout_files(text: &str, budget: &mut Budget) -> Result<Vec<Node>, Mistake> {
    let documents = match toml_syntax::is_toml(text) {
        true => {
            budget.grow(text.len() / TOML_VALUE_BYTES, text.len(), Position::START)?;
            vec![toml_syntax::parse(text)?]
        }
        false => yaml_syntax::parse(text, budget, &|at| at)?,
    };
    let mut files = Vec::new();
    search_documents(&documents, Nesting::default(), budget, &mut files)?;
    if !files.is_empty() {
        return Ok(files);
    }
    Err(match documents.iter().find(|document| !document.is_null()) {
        None => Position::START.mistake(format!("the file is empty; layouts go under a {LAYOUTS_KEY:?} key")),
        Some(first) => first.at.mistake(format!(
            "no layouts found; they go under a {LAYOUTS_KEY:?} key, at the top of the file or in a ConfigMap's data"
        )),
    })
}

/// Whether a text has a key that only a layout file has.
pub fn mentions_layouts(text: &str) -> bool {
    text.contains(LAYOUTS_KEY) || text.contains("mig-enabled")
}

/// Whether a map has the key of the layouts. A misspelt key counts, so that the schema gets to name it.
fn is_layout_file(node: &Node) -> bool {
    let is_misspelt = |key: &str| key.len() > LAYOUTS_KEY.len() - 3 && suggest::closest(key, &[LAYOUTS_KEY]).is_some();
    let holds_lists = |node: &Node| node.fields().iter().any(|layout| matches!(layout.node.value, Value::List(_)));
    node.fields()
        .iter()
        .any(|field| *field.key == *LAYOUTS_KEY || (holds_lists(&field.node) && is_misspelt(&field.key)))
}

fn search_documents(
    documents: &[Node],
    nesting: Nesting,
    budget: &mut Budget,
    files: &mut Vec<Node>,
) -> Result<(), Mistake> {
    for document in documents {
        if is_layout_file(document) {
            files.push(document.clone());
        } else {
            search(document, nesting, budget, files)?;
        }
    }
    Ok(())
}

fn search(node: &Node, nesting: Nesting, budget: &mut Budget, files: &mut Vec<Node>) -> Result<(), Mistake> {
    if let Value::List(items) = &node.value {
        return items.iter().try_for_each(|item| search(item, nesting, budget, files));
    }
    for field in node.fields() {
        if *field.key != *"data" {
            search_values(field, nesting, budget, files)?;
            search(&field.node, nesting, budget, files)?;
            continue;
        }
        for named in field.node.fields() {
            let (file, found) = (&named.node, files.len());
            search_values(named, nesting, budget, files)?;
            match file.text() {
                Some(text) if files.len() == found && looks_like_layouts(text) => {
                    files.extend(embedded(file, text, nesting.enter(file)?, budget)?)
                }
                None if is_layout_file(file) => files.push(file.clone()),
                _ => {}
            }
        }
    }
    Ok(())
}

/// Searches the text, or the list of texts, under a key such as `values`, `valuesContent` or `values.yaml`.
fn search_values(field: &Field, nesting: Nesting, budget: &mut Budget, files: &mut Vec<Node>) -> Result<(), Mistake> {
    if !field.key.to_ascii_lowercase().contains("values") {
        return Ok(());
    }
    for holder in field.node.items() {
        if let Some(text) = holder.text().filter(|text| mentions_layouts(text)) {
            let inner = nesting.enter(holder)?;
            search_documents(&embedded(holder, text, inner, budget)?, inner, budget, files)?;
        }
    }
    Ok(())
}

/// Tells a layout file, even a broken one, from the scripts and other files that share a ConfigMap with it.
fn looks_like_layouts(text: &str) -> bool {
    let is_json = text.trim_start().starts_with('{');
    let statements = text.split(|character| character == '\n' || (is_json && matches!(character, '{' | ',')));
    let mut keys = statements.map(|statement| statement.trim_start_matches([' ', '\t', '"', '\'', '[', '\u{feff}']));
    keys.any(|key| key.starts_with("mig-config") || key.starts_with("mig-enabled"))
}

/// Parses a text that lies inside another, with positions in the user's file.
fn embedded(holder: &Node, text: &str, nesting: Nesting, budget: &mut Budget) -> Result<Vec<Node>, Mistake> {
    let blank_lines = text.bytes().take_while(|byte| *byte == b'\n').count();
    let place = |at: Position| match nesting.is_quoted {
        false => Position {
            line: (holder.at.line + at.line).saturating_sub(blank_lines + 1),
            column: holder.at.column + at.column - 1,
        },
        true => holder.at,
    };
    if !toml_syntax::is_toml(text) {
        let documents = yaml_syntax::parse(text, budget, &place)?;
        return Ok(documents.into_iter().filter(|document| !document.is_null()).collect());
    }
    // Aliases can repeat the text, and each copy becomes a tree of its own.
    budget.grow(text.len() / TOML_VALUE_BYTES, 0, holder.at)?;
    let root = toml_syntax::parse(text).map_err(|mistake| place(mistake.at).mistake(mistake.message))?;
    Ok(vec![moved(&root, &place)])
}

fn moved(node: &Node, place: &dyn Fn(Position) -> Position) -> Node {
    let value = match &node.value {
        Value::List(items) => Value::List(items.iter().map(|item| moved(item, place)).collect()),
        Value::Map(fields) => Value::Map(
            fields
                .iter()
                .map(|field| Field { key: field.key.clone(), at: place(field.at), node: moved(&field.node, place) })
                .collect(),
        ),
        scalar => scalar.clone(),
    };
    Node::new(place(node.at), value)
}
