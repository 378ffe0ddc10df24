//! What copying from a web page or a chat does to a file.

use super::tree::{Mistake, Position};

/// The text with plain line ends and spaces, and no byte order mark. Lines and columns stay as an editor shows them.
pub fn tidied(text: &str) -> String {
    text.trim_start_matches('\u{feff}').replace("\r\n", "\n").replace('\r', "\n").replace('\u{a0}', " ")
}

/// The mistake to report for a text. A parser stumbles far from a line of another language, so that line is named in
/// place of its complaint.
pub fn blame(text: &str, mistake: Mistake) -> Mistake {
    let foreign = |(index, line): (usize, &str)| {
        let cause = match line.trim_start() {
            rest if rest.starts_with("```") => "this is a Markdown fence; remove it and the closing one",
            rest if rest.starts_with("//") => "// is not a comment in this format; remove the line, or start it with #",
            _ => return None,
        };
        let column = line.chars().take_while(|character| character.is_whitespace()).count() + 1;
        Some(Position { line: index + 1, column }.mistake(cause))
    };
    // Inside a YAML block such lines are ordinary text. JSON has no text that spans lines.
    if !text.trim_start().starts_with(['{', '`', '/']) {
        return mistake;
    }
    text.lines().enumerate().find_map(foreign).unwrap_or(mistake)
}
