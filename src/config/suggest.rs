//! What a user probably meant.

use crate::model::{Fault, FaultKind};

const MAX_QUOTED_CHARS: usize = 80;
const MAX_LISTED_NAMES: usize = 16;

/// A user's text, made safe and short enough for a terminal or a log line.
pub fn quoted(text: &str) -> String {
    let start: String = text.chars().take(MAX_QUOTED_CHARS).collect();
    format!("{start:?}{}", if start.len() < text.len() { "..." } else { "" })
}

/// The nearest of `known`, if a slip of the hand could explain the difference.
pub fn closest<'a>(word: &str, known: &[&'a str]) -> Option<&'a str> {
    let word: String = word.chars().take(MAX_QUOTED_CHARS).collect::<String>().to_lowercase();
    let distances = known.iter().map(|name| (strsim::osa_distance(&word, &name.to_lowercase()), *name));
    let near = distances.filter(|(distance, name)| *distance <= name.len().max(word.len()).div_ceil(3));
    near.min_by_key(|(distance, _)| *distance).map(|(_, name)| name)
}

pub fn listed(names: &[&str]) -> String {
    let shown: Vec<&str> = names.iter().copied().take(MAX_LISTED_NAMES).collect();
    match names.len() - shown.len() {
        0 => shown.join(", "),
        more => format!("{} and {more} more", shown.join(", ")),
    }
}

/// The error for a name that is none of `known`.
pub fn unknown_layout(name: &str, known: &[&str]) -> Fault {
    let hint = match closest(name, known) {
        Some(meant) => format!("did you mean {meant:?}?"),
        None if known.is_empty() => "`migctl layouts` lists the names".to_owned(),
        None => format!("the layouts are {}", listed(known)),
    };
    Fault::new(FaultKind::UnknownLayout, format!("no layout is named {}; {hint}", quoted(name)))
}
