//! Words, lists and paragraphs.

use std::time::{Duration, UNIX_EPOCH};

use console::{Term, measure_text_width, style};

use crate::model::{Counts, GpuRef, is_unprintable};
pub(crate) use crate::model::{join, printable as line, printable_lines as lines};

pub const COLUMNS: usize = 80;
const LABEL_COLUMNS: usize = 10;
/// The end of the year 9999, past which a time cannot be formatted.
const LATEST_USEC: u64 = 253_402_300_799_000_000;

/// A time in UTC, to the second.
pub fn time(usec: u64) -> String {
    let time = UNIX_EPOCH + Duration::from_micros(usec.min(LATEST_USEC));
    humantime::format_rfc3339_seconds(time).to_string().replace('T', " ").replace('Z', "")
}

/// A time in UTC, without its seconds.
pub fn minute(usec: u64) -> String {
    let time = time(usec);
    time.rsplit_once(':').map_or(time.clone(), |(minute, _)| minute.to_owned())
}

/// A length of time in its two largest units, such as `45s`, `12m`, `3h20m` or `2d4h`.
pub fn rough_time(usec: u64) -> String {
    let seconds = usec.saturating_add(500_000) / 1_000_000;
    let (minutes, hours) = (seconds / 60, seconds / 3600);
    let with_rest =
        |first: String, rest: u64, unit: &str| if rest == 0 { first } else { format!("{first}{rest}{unit}") };
    match seconds {
        ..60 => format!("{seconds}s"),
        60..3600 => format!("{minutes}m"),
        3600..86400 => with_rest(format!("{hours}h"), minutes % 60, "m"),
        _ => with_rest(format!("{}d", hours / 24), hours % 24, "h"),
    }
}

/// Escapes every control character but line breaks, tabs and, if `is_styled`, migctl's own styles. It uses JSON's
/// escapes, so that output which is JSON keeps its value.
pub fn for_terminal(output: &str, is_styled: bool) -> String {
    let mut shown = String::with_capacity(output.len());
    for (at, c) in output.char_indices() {
        if !is_unprintable(c) || matches!(c, '\n' | '\t') || (is_styled && starts_with_style(&output[at..])) {
            shown.push(c);
        } else {
            shown += &format!("\\u{:04x}", u32::from(c));
        }
    }
    shown
}

/// Whether text starts with the code for plain, bold, dim, reverse video or a basic colour.
fn starts_with_style(text: &str) -> bool {
    matches!(text.as_bytes(), [0x1b, b'[', b'0'..=b'2' | b'7', b'm', ..] | [0x1b, b'[', b'3', b'1'..=b'7', b'm', ..])
}

/// Text that starts at column `indent` and stays to the right of it. Only a terminal has it wrapped, so that
/// `grep` and the journal get whole messages.
pub fn hang(text: &str, indent: usize, term: &Term) -> String {
    let columns = term.size_checked().map_or(usize::MAX, |(_, columns)| COLUMNS.min(columns.into()));
    let wrapped: Vec<String> = text.lines().flat_map(|line| wrap(line, columns.saturating_sub(indent))).collect();
    wrapped.join(&format!("\n{:indent$}", ""))
}

/// Breaks at spaces. A longer word, such as a path, stays whole.
pub fn wrap(text: &str, columns: usize) -> Vec<String> {
    fill(text.split(' '), columns)
}

fn fill<'a>(words: impl Iterator<Item = &'a str>, columns: usize) -> Vec<String> {
    let mut rows: Vec<String> = Vec::new();
    for word in words {
        match rows.last_mut() {
            Some(row) if measure_text_width(row) + measure_text_width(word) < columns => *row += &format!(" {word}"),
            _ => rows.push(word.to_owned()),
        }
    }
    rows
}

/// A labelled line for standard output, with its line break. A list breaks between its items.
pub fn field(label: &str, value: &str) -> String {
    let columns = COLUMNS - LABEL_COLUMNS;
    let items = fill(value.split_inclusive(", ").map(str::trim_end), columns);
    let rows: Vec<String> = items.iter().flat_map(|row| wrap(row, columns)).collect();
    format!("{:LABEL_COLUMNS$}{}\n", style(label).bold(), rows.join(&format!("\n{:LABEL_COLUMNS$}", "")))
}

/// A field whose value is a message, which pipes get unwrapped.
pub fn message_field(label: &str, message: &str) -> String {
    format!("{:LABEL_COLUMNS$}{}\n", style(label).bold(), hang(&lines(message), LABEL_COLUMNS, &Term::stdout()))
}

/// A field of names, or nothing if there are none.
pub fn list_field(label: &str, names: &[String]) -> String {
    if names.is_empty() { String::new() } else { field(label, &line(&names.join(", "))) }
}

pub fn count(number: usize, noun: &str) -> String {
    format!("{number} {noun}{}", if number == 1 { "" } else { "s" })
}

/// Indexes as ranges: `0-3,6,7`.
pub fn ranges(indexes: &[u32]) -> String {
    let runs = indexes.chunk_by(|a, b| a.checked_add(1) == Some(*b)).map(|run| match run {
        [first, _, .., last] => format!("{first}-{last}"),
        short => join(short, ","),
    });
    join(runs, ",")
}

/// GPUs by their indexes: `GPU 0-3,6`.
pub fn gpus(indexes: impl IntoIterator<Item = u32>) -> String {
    format!("GPU {}", ranges(&Vec::from_iter(indexes)))
}

pub fn devices(devices: &[GpuRef]) -> String {
    let index = |device: &GpuRef| if let GpuRef::Index(index) = device { Some(*index) } else { None };
    devices.iter().map(index).collect::<Option<Vec<u32>>>().map_or_else(|| join(devices, ", "), |all| ranges(&all))
}

/// Devices with their counts: `1 x 3g.40gb, 4 x 1g.10gb`, largest first.
pub fn counts(counts: &Counts) -> String {
    if counts.is_empty() {
        return "none".to_owned();
    }
    join(counts.iter().rev().map(|(profile, count)| format!("{count} x {profile}")), ", ")
}

pub fn seconds(seconds: f64) -> String {
    match seconds {
        ..0.9995 => format!("{:.0}ms", seconds * 1000.0),
        ..59.95 => format!("{seconds:.1}s"),
        _ => format!("{}m{:02}s", seconds.round() as u64 / 60, seconds.round() as u64 % 60),
    }
}

/// Each distinct value with the indexes of the GPUs that have it, in order of first appearance.
pub fn group<T: PartialEq>(values: impl IntoIterator<Item = (u32, T)>) -> Vec<(T, Vec<u32>)> {
    let mut groups: Vec<(T, Vec<u32>)> = Vec::new();
    for (index, value) in values {
        match groups.iter_mut().find(|(known, _)| *known == value) {
            Some((_, indexes)) => indexes.push(index),
            None => groups.push((value, vec![index])),
        }
    }
    groups
}

/// Prints each distinct text once, headed by the GPUs that share it.
pub fn fold(texts: impl IntoIterator<Item = (u32, String)>, separator: &str) -> String {
    let headed = group(texts).into_iter().map(|(text, indexes)| {
        let (title, body) = text.split_once('\n').unwrap_or((&text, ""));
        let title = format!("{}  {title}", style(gpus(indexes)).bold());
        format!("{}\n{body}", wrap(&title, COLUMNS - 2).join("\n  "))
    });
    join(headed, separator)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn runs_of_three_become_ranges() {
        assert_eq!(ranges(&[0, 1, 2, 3, 5, 7, 8, u32::MAX]), "0-3,5,7,8,4294967295");
    }

    #[test]
    fn control_characters_are_spelt_out() {
        assert_eq!(line("a\x1b[2J\n\u{9b}é"), r"a\u{1b}[2J\n\u{9b}é");
        assert_eq!(line("a\u{202e}b\u{2066}\u{200f} עברית"), r"a\u{202e}b\u{2066}\u{200f} עברית");
        assert_eq!(lines("a\x07\nb"), "a\\u{7}\nb");
    }

    #[test]
    fn only_migctls_own_styles_reach_a_terminal() {
        let styled = format!("{}\n", style("ok").force_styling(true).green().bold());
        assert_eq!(for_terminal(&styled, true), styled);
        assert!(!for_terminal(&styled, false).contains('\x1b'));
        assert_eq!(for_terminal("\x1b[8m\x1b[2J\r\u{202e}", true), r"\u001b[8m\u001b[2J\u000d\u202e");
    }

    #[test]
    fn wrapping_keeps_long_words_and_indentation() {
        assert_eq!(wrap("  a bb /a/long/path c", 6), ["  a bb", "/a/long/path", "c"]);
    }

    #[test]
    fn durations_round_into_the_next_unit() {
        assert_eq!([0.0123, 0.9999, 59.99, 125.0].map(seconds), ["12ms", "1.0s", "1m00s", "2m05s"]);
    }
}
