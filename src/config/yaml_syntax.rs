//! YAML, and so JSON, to a tree.
//!
//! Built from the parser's events, because serde would lose duplicate keys, a scalar's spelling and block positions.

use std::collections::{HashMap, HashSet};
use std::rc::Rc;

use serde_saphyr::granit_parser::{ErrorKind, Event, Marker, Parser, ScalarStyle, ScanError};

use super::budget::{Budget, Counted};
use super::tree::{Field, Mistake, Node, Position, Value, check_depth, too_deep};

/// The most anchors in a text. Each takes as much memory as several values.
const MAX_ANCHORS: usize = 15_000;

/// A list or map whose end is still to come.
struct Open {
    at: Position,
    anchor: usize,
    budget_before: Budget,
    children: Vec<Node>,
    height: usize,
}

struct Anchored {
    node: Node,
    values: usize,
    bytes: usize,
    height: usize,
}

/// One copy of each of a file's first scalars. The keys and most values come again in every entry.
#[derive(Default)]
struct Texts(HashSet<Rc<str>>);

impl Texts {
    const MOST: usize = 256;

    fn shared(&mut self, text: &str) -> Rc<str> {
        self.0.get(text).cloned().unwrap_or_else(|| {
            let text = Rc::<str>::from(text);
            self.0.extend((self.0.len() < Self::MOST).then(|| text.clone()));
            text
        })
    }
}

/// One node for each document. `place` turns a position in `text` into one in the user's file.
pub fn parse(text: &str, budget: &mut Budget, place: &dyn Fn(Position) -> Position) -> Result<Vec<Node>, Mistake> {
    let locate = |marker: &Marker| place(Position { line: marker.line(), column: marker.col() + 1 });
    let mut documents = Vec::new();
    let mut open: Vec<Open> = Vec::new();
    let mut anchors: HashMap<usize, Anchored> = HashMap::new();
    let mut texts = Texts::default();
    for event in Parser::new_from_str(text) {
        let (event, span) = event.map_err(|error| locate(error.marker()).mistake(explain(&error)))?;
        let at = locate(&span.start);
        let budget_before = *budget;
        let (mut node, anchor, budget_before, height) = match event {
            Event::SequenceStart { anchor_id, .. } | Event::MappingStart { anchor_id, .. } => {
                budget.grow(1, 0, at)?;
                open.push(Open { at, anchor: anchor_id, budget_before, children: Vec::new(), height: 0 });
                check_depth(open.len(), at)?;
                continue;
            }
            Event::SequenceEnd { .. } | Event::MappingEnd { .. } => {
                let Some(Open { at, anchor, budget_before, children, height }) = open.pop() else { continue };
                let anchored = children.iter().any(|child| child.anchored);
                let is_list = matches!(event, Event::SequenceEnd { .. });
                let value = if is_list { Value::List(children.into()) } else { map(&children)? };
                (Node { at, value, anchored }, anchor, budget_before, height + 1)
            }
            Event::Scalar { value, style, anchor_id, .. } => {
                budget.grow(1, value.len(), at)?;
                (Node::new(at, scalar(&value, style, &mut texts)), anchor_id, budget_before, 0)
            }
            Event::Alias { anchor_id, .. } => {
                let target = anchors.get(&anchor_id);
                let target = target.ok_or_else(|| at.mistake("this alias is inside its own anchor; remove it"))?;
                budget.grow(target.values, target.bytes, at)?;
                check_depth(open.len() + target.height, at)?;
                (Node { anchored: false, ..target.node.clone() }, 0, budget_before, target.height)
            }
            _ => continue,
        };
        if anchor != 0 {
            node.anchored = true;
            let [values, bytes] =
                [Counted::Values, Counted::TextBytes].map(|it| budget.spent(it) - budget_before.spent(it));
            anchors.insert(anchor, Anchored { node: node.clone(), values, bytes, height });
            if anchors.len() > MAX_ANCHORS {
                return Err(at.mistake(format!("too large: more than {MAX_ANCHORS} anchors; use fewer")));
            }
        }
        match open.last_mut() {
            Some(parent) => {
                parent.height = parent.height.max(height);
                parent.children.push(node);
            }
            None => documents.push(node),
        }
    }
    Ok(documents)
}

fn scalar(text: &str, style: ScalarStyle, texts: &mut Texts) -> Value {
    match style {
        ScalarStyle::Plain { .. } if ["", "~", "null", "Null", "NULL"].contains(&text) => Value::Null,
        ScalarStyle::Plain { .. } if text == "<<" => Value::Merge,
        ScalarStyle::Literal { .. } => Value::Block(text.into()),
        _ => Value::Text(texts.shared(text)),
    }
}

/// Pairs keys with values. Keys merged in with `<<` yield to the map's own, and to earlier merges.
fn map(children: &[Node]) -> Result<Value, Mistake> {
    let mut fields = Vec::with_capacity(children.len() / 2);
    let mut merged = Vec::new();
    for [key, node] in children.as_chunks().0 {
        let name = match &key.value {
            Value::Text(name) | Value::Block(name) => name.clone(),
            Value::Null => Rc::from(""),
            Value::Merge => {
                merged.extend(node.items());
                continue;
            }
            _ => {
                return Err(key
                    .at
                    .mistake("expected a key, found a list or a map; if this is a template, render it first"));
            }
        };
        fields.push(Field { key: name, at: key.at, node: node.clone() });
    }
    if merged.is_empty() {
        return Ok(Value::Map(fields.into()));
    }
    let mut taken: HashSet<Rc<str>> = fields.iter().map(|field| field.key.clone()).collect();
    for source in merged {
        let Value::Map(offered) = &source.value else { return Err(source.expected("a map to merge with `<<`")) };
        fields.extend(offered.iter().filter(|field| !taken.contains(&field.key)).cloned());
        taken.extend(offered.iter().map(|field| field.key.clone()));
    }
    Ok(Value::Map(fields.into()))
}

fn explain(error: &ScanError) -> String {
    let hint = match error.kind() {
        ErrorKind::RecursionLimitExceeded => return too_deep(),
        ErrorKind::TabNotAllowed
        | ErrorKind::TabInBlockIndentation
        | ErrorKind::TabInIndentation
        | ErrorKind::TabInPlainScalar => "indent with spaces",
        ErrorKind::UnknownAnchor => "define the anchor (&name) above its alias (*name)",
        _ => "check the indentation, quotes and brackets here and just above",
    };
    format!("not valid YAML or JSON: {}; {hint}", error.info())
}
