//! Text from files and their names, made safe for a terminal and the journal.

use std::path::Path;

/// The text with an escape for each character that is invisible, or steers a terminal or the direction of writing.
pub fn printable(text: &str) -> String {
    text.escape_debug().to_string().replace("\\'", "'").replace("\\\"", "\"").replace("\\\\", "\\")
}

/// Whether the text shows as what it is. East Asian text has a space of its own.
pub fn is_printable(text: &str) -> bool {
    text.split('\u{3000}').all(|part| printable(part) == part)
}

/// A path for a message.
pub fn shown(path: &Path) -> String {
    printable(&path.to_string_lossy())
}
