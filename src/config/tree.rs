//! A parsed file of any syntax, with the position of every value.

use std::collections::HashMap;
use std::fmt;
use std::rc::Rc;
use std::str::FromStr;

use super::printable::printable;
use super::suggest;
use crate::model::{Fault, FaultKind, ParseError};

const MAX_DEPTH: usize = 64;

/// A line and a column. Both count from 1, and the column counts characters.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Position {
    pub line: usize,
    pub column: usize,
}

impl Position {
    pub const START: Self = Self { line: 1, column: 1 };

    pub fn mistake(self, message: impl fmt::Display) -> Mistake {
        Mistake { at: self, message: message.to_string() }
    }
}

impl fmt::Display for Position {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}:{}", self.line, self.column)
    }
}

/// What is wrong in a file, and where.
#[derive(Debug, Clone)]
pub struct Mistake {
    pub at: Position,
    pub message: String,
}

impl Mistake {
    pub fn into_fault(self, kind: FaultKind, origin: &str) -> Fault {
        // A parser's message may quote the file.
        let lines: Vec<String> = self.message.split('\n').map(printable).collect();
        Fault::new(kind, format!("{}:{}: {}", printable(origin), self.at, lines.join("\n")))
    }
}

/// A value with its position. It is cheap to clone, so an alias costs no memory.
#[derive(Debug, Clone)]
pub struct Node {
    pub at: Position,
    pub value: Value,
    /// Whether a YAML anchor is defined on it or inside it.
    pub anchored: bool,
}

/// A value in any of the syntaxes.
#[derive(Debug, Clone)]
pub enum Value {
    Null,
    /// YAML's unquoted `<<`.
    Merge,
    /// Any scalar, as written. The schema gives it a type, so quotes change nothing and `65:00.0` is no number.
    Text(Rc<str>),
    /// A YAML literal block, whose lines are those of the file. Its position is that of its first character.
    Block(Rc<str>),
    List(Rc<[Node]>),
    /// In file order, duplicates included.
    Map(Rc<[Field]>),
}

/// One key of a map, with its value.
#[derive(Debug, Clone)]
pub struct Field {
    pub key: Rc<str>,
    pub at: Position,
    pub node: Node,
}

impl Node {
    pub fn new(at: Position, value: Value) -> Self {
        Self { at, value, anchored: false }
    }

    pub fn is_null(&self) -> bool {
        matches!(self.value, Value::Null)
    }

    pub fn text(&self) -> Option<&str> {
        match &self.value {
            Value::Text(text) | Value::Block(text) => Some(text),
            _ => None,
        }
    }

    /// A map's fields, and none for any other value.
    pub fn fields(&self) -> &[Field] {
        match &self.value {
            Value::Map(fields) => fields,
            _ => &[],
        }
    }

    /// A list's items. Any other value but null stands for a list of one.
    pub fn items(&self) -> &[Node] {
        match &self.value {
            Value::List(items) => items,
            Value::Null => &[],
            _ => std::slice::from_ref(self),
        }
    }

    pub fn get(&self, key: &str) -> Option<&Node> {
        self.fields().iter().find(|field| *field.key == *key).map(|field| &field.node)
    }

    /// The value of a key, unless it is absent or null.
    pub fn given(&self, key: &str) -> Option<&Node> {
        self.get(key).filter(|node| !node.is_null())
    }

    pub fn expected(&self, what: &str) -> Mistake {
        let found = match &self.value {
            Value::Null => "nothing".to_owned(),
            Value::Text(text) | Value::Block(text) => suggest::quoted(text),
            Value::Merge => "<<".to_owned(),
            Value::List(_) => "a list".to_owned(),
            Value::Map(_) => "a map".to_owned(),
        };
        self.at.mistake(format!("expected {what}, found {found}"))
    }

    pub fn parse<T: FromStr<Err = ParseError>>(&self, what: &str) -> Result<T, Mistake> {
        parse_at(self.at, self.text().ok_or_else(|| self.expected(what))?)
    }

    /// Checks that this is a map of only the `known` keys, each at most once.
    pub fn check_keys(&self, what: &str, known: &[&str]) -> Result<(), Mistake> {
        match &self.value {
            Value::Map(fields) => check_fields(fields.iter(), known),
            _ => Err(self.expected(what)),
        }
    }
}

/// Refuses a value that is nested too deeply.
pub fn check_depth(depth: usize, at: Position) -> Result<(), Mistake> {
    if depth > MAX_DEPTH { Err(at.mistake(too_deep())) } else { Ok(()) }
}

pub fn too_deep() -> String {
    format!("nested more than {MAX_DEPTH} levels deep; check the brackets and the indentation")
}

pub fn parse_at<T: FromStr<Err = ParseError>>(at: Position, text: &str) -> Result<T, Mistake> {
    text.parse().map_err(|error: ParseError| at.mistake(format!("{} is not {}", suggest::quoted(text), error.expected)))
}

pub fn check_fields<'a>(fields: impl Iterator<Item = &'a Field>, known: &[&str]) -> Result<(), Mistake> {
    let mut seen = HashMap::new();
    for field in fields {
        if !known.contains(&&*field.key) {
            return Err(field.unknown(known));
        }
        if let Some(first) = seen.insert(&field.key, field.at) {
            return Err(field.duplicate(first));
        }
    }
    Ok(())
}

impl Field {
    pub fn unknown(&self, known: &[&str]) -> Mistake {
        let hint = match suggest::closest(&self.key, known) {
            Some(meant) => format!("did you mean {meant:?}?"),
            None => format!("the keys here are {}", known.join(", ")),
        };
        self.at.mistake(format!("unknown key {}; {hint}", suggest::quoted(&self.key)))
    }

    pub fn duplicate(&self, first: Position) -> Mistake {
        let key = suggest::quoted(&self.key);
        self.at.mistake(format!("duplicate key {key}, first given on line {}; keep one of them", first.line))
    }
}
