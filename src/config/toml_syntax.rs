//! TOML to a tree.

use std::collections::BTreeMap;

use toml::Spanned;
use toml::de::{DeTable, DeValue};

use super::tree::{Field, Mistake, Node, Position, Value, check_depth};

/// The most dots, commas and brackets in a file. The parser spends a kilobyte on a table, and two bytes (`a.`) can open
/// one.
const MAX_PUNCTUATION: usize = 15_000;
/// The largest text. The parser spends some fifty bytes on each token, and one byte can be a token.
const MAX_BYTES: usize = 256 << 10;

/// Whether the first statement is a `[table]` or a `key = value`. No layout in YAML or JSON starts with either.
pub fn is_toml(text: &str) -> bool {
    let mut statements = text.lines().map(|line| line.split('#').next().unwrap_or(line).trim());
    let Some(first) = statements.find(|line| !line.is_empty()) else { return false };
    let is_header = first.starts_with('[') && first.ends_with(']') && !first.contains(['{', ',']) && first != "[]";
    is_header || first.split_once('=').is_some_and(|(key, _)| !key.contains([':', '{']))
}

pub fn parse(text: &str) -> Result<Node, Mistake> {
    if text.len() > MAX_BYTES {
        let message = format!("too large: more than {} KiB of TOML; split the file, or use YAML", MAX_BYTES >> 10);
        return Err(Position::START.mistake(message));
    }
    if let Some((offset, _)) = text.match_indices(['.', '{', '[', ',']).nth(MAX_PUNCTUATION) {
        let message = format!("too large: more than {MAX_PUNCTUATION} dots, commas and brackets; split the file");
        return Err(position(text, offset).mistake(message));
    }
    let table = DeTable::parse(text).map_err(|error| {
        let hint = match error.message() {
            "duplicate key" => "; keep one of them",
            _ => "; check the brackets here, and that all text has straight quotes",
        };
        position_of(text, &error).mistake(format!("not valid TOML: {}{hint}", error.message()))
    })?;
    let root = Spanned::new(table.span(), DeValue::Table(table.into_inner()));
    node(&root, &Positions::new(text), 0)
}

pub fn position_of(text: &str, error: &toml::de::Error) -> Position {
    position(text, error.span().map_or(0, |span| span.start))
}

pub fn position(text: &str, offset: usize) -> Position {
    advance(Position::START, text.get(..offset).unwrap_or(text))
}

fn advance(from: Position, text: &str) -> Position {
    text.chars().fold(from, |at, character| match character {
        '\n' => Position { line: at.line + 1, column: 1 },
        _ => Position { column: at.column + 1, ..at },
    })
}

/// The position of every 64th character, so that a look-up does not count lines from the top of the file.
struct Positions<'a> {
    text: &'a str,
    marks: BTreeMap<usize, Position>,
}

impl<'a> Positions<'a> {
    fn new(text: &'a str) -> Self {
        let mut positions = Self { text, marks: BTreeMap::new() };
        for (offset, _) in text.char_indices().step_by(64) {
            positions.marks.insert(offset, positions.at(offset));
        }
        positions
    }

    fn at(&self, offset: usize) -> Position {
        let (start, from) = self.marks.range(..=offset).next_back().unwrap_or((&0, &Position::START));
        advance(*from, self.text.get(*start..offset).unwrap_or_default())
    }
}

fn node(spanned: &Spanned<DeValue<'_>>, positions: &Positions<'_>, depth: usize) -> Result<Node, Mistake> {
    let at = positions.at(spanned.span().start);
    check_depth(depth, at)?;
    let child = |value| node(value, positions, depth + 1);
    let value = match spanned.get_ref() {
        DeValue::String(text) => Value::Text(text.as_ref().into()),
        DeValue::Array(items) => Value::List(items.iter().map(child).collect::<Result<_, _>>()?),
        DeValue::Table(table) => {
            let mut pairs: Vec<_> = table.iter().collect();
            pairs.sort_by_key(|(key, _)| key.span().start);
            let fields = pairs.into_iter().map(|(key, value)| {
                Ok(Field {
                    key: key.get_ref().as_ref().into(),
                    at: positions.at(key.span().start),
                    node: child(value)?,
                })
            });
            Value::Map(fields.collect::<Result<_, Mistake>>()?)
        }
        _ => Value::Text(positions.text.get(spanned.span()).unwrap_or_default().replace('_', "").into()),
    };
    Ok(Node::new(at, value))
}
