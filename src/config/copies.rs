//! Tells a backup by its name. Later files win, so a backup that was read would undo every edit of its original.

use std::collections::BTreeSet;

const EXTENSIONS: [&str; 4] = [".yaml", ".yml", ".json", ".toml"];
const BACKUP_WORDS: [&str; 12] =
    ["backup", "bak", "bk", "bkp", "copy", "of", "old", "orig", "original", "prev", "save", "saved"];
/// The fewest digits that are taken for a date. Fewer may number files that are meant to be read.
const DATE_DIGITS: usize = 6;

/// The one of `names` that `name` is a backup of.
pub fn original_of(name: &str, names: &BTreeSet<String>) -> Option<String> {
    let extension = EXTENSIONS.into_iter().find(|extension| name.ends_with(extension)).unwrap_or_default();
    let stem = name.strip_suffix(extension)?;
    // site.20270101 has lost the extension of its original.
    let extensions = if extension.is_empty() { &["", ".yaml", ".yml", ".json", ".toml"][..] } else { &[extension] };
    let existing = |stem: &str| extensions.iter().map(|it| format!("{stem}{it}")).find(|name| names.contains(name));
    stem.char_indices().skip(1).map(|(at, _)| stem.split_at(at)).find_map(|(start, end)| {
        // site.yaml.20270101, site.yaml-before
        if EXTENSIONS.iter().any(|extension| start.ends_with(extension)) && names.contains(start) {
            return Some(start.to_owned());
        }
        let is_inside = |class: fn(char) -> bool| start.ends_with(class) && end.starts_with(class);
        if is_inside(char::is_alphabetic) || is_inside(char::is_numeric) {
            return None;
        }
        // site_old.yaml, site (1).yaml; then Copy of site.yaml, old-site.yaml
        existing(start).filter(|_| marks_backup(end)).or_else(|| existing(end).filter(|_| marks_backup(start)))
    })
}

/// Whether this part of a name has only words for a backup, a date, or a number in brackets.
fn marks_backup(part: &str) -> bool {
    let part = part.to_ascii_lowercase();
    let mut words = part.split(|c: char| !c.is_alphabetic()).filter(|word| !word.is_empty()).peekable();
    match words.peek() {
        Some(_) => words.all(|word| BACKUP_WORDS.contains(&word)),
        None => part.contains('(') || part.bytes().filter(u8::is_ascii_digit).count() >= DATE_DIGITS,
    }
}
