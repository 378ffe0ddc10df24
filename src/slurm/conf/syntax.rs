//! Parses the syntax that `slurm.conf` and `gres.conf` share. Each part keeps its byte range, so that an edit leaves
//! the rest of the file as it is.

use std::ops::Range;

use super::text_file::TextFile;
use crate::model::join;

/// The most names that a list is expanded to. It is far more than a cluster has, and still fits in memory.
const MOST_NAMES: usize = 1 << 20;

/// One `Key=value`.
pub struct Pair<'t> {
    pub key: &'t str,
    /// The value, without its quotes.
    pub value: &'t str,
    pub value_at: Range<usize>,
    /// The whole pair, as the file has it.
    pub text: &'t str,
}

/// One line, with those that a backslash joins to it.
pub struct Line<'t> {
    /// Its byte range, with the final line break.
    pub at: Range<usize>,
    pub pairs: Vec<Pair<'t>>,
    /// The offset of the end of its last word, before any comment.
    pub end_of_words: usize,
    /// The file that it includes.
    pub include: Option<&'t str>,
}

impl<'t> Line<'t> {
    /// The pair with this key. As in Slurm, the key's case is ignored, and the last of several pairs counts.
    pub fn pair(&self, key: &str) -> Option<&Pair<'t>> {
        self.pairs.iter().rfind(|pair| pair.key.eq_ignore_ascii_case(key))
    }

    pub fn value(&self, key: &str) -> Option<&'t str> {
        self.pair(key).map(|pair| pair.value)
    }
}

pub fn lines(text: &str) -> Vec<Line<'_>> {
    let mut lines = Vec::new();
    let mut open: Option<Line<'_>> = None;
    let mut start = 0;
    for physical in text.split_inclusive('\n') {
        let content = before_comment(physical).trim_ascii_end();
        let words = content.strip_suffix('\\');
        let fresh = || Line { at: start..start, pairs: Vec::new(), end_of_words: start, include: None };
        let mut line = open.take().unwrap_or_else(fresh);
        read_words(&mut line, text, start..start + words.unwrap_or(content).len());
        start += physical.len();
        line.at.end = start;
        match words {
            Some(_) => open = Some(line),
            None => lines.push(line),
        }
    }
    lines.extend(open);
    lines
}

/// The lines of a file and of those that it includes, as Slurm reads them. `files` is in the order of inclusion.
pub fn all_lines(files: &[TextFile]) -> Vec<(&TextFile, Line<'_>)> {
    fn read<'t>(files: &mut std::slice::Iter<'t, TextFile>, found: &mut Vec<(&'t TextFile, Line<'t>)>) {
        let Some(file) = files.next() else { return };
        for line in lines(&file.text) {
            match line.include {
                Some(_) => read(files, found),
                None => found.push((file, line)),
            }
        }
    }
    let mut found = Vec::new();
    read(&mut files.iter(), &mut found);
    found
}

/// The text, with a line break at its end unless it is empty.
pub fn ended(mut text: String) -> String {
    text.extend((!text.is_empty() && !text.ends_with('\n')).then_some('\n'));
    text
}

fn before_comment(line: &str) -> &str {
    let comment = line.match_indices('#').map(|(at, _)| at).find(|at| !line[..*at].ends_with('\\'));
    &line[..comment.unwrap_or(line.len())]
}

fn read_words<'t>(line: &mut Line<'t>, text: &'t str, within: Range<usize>) {
    let find =
        |from: usize, stop: fn(char) -> bool| text[from..within.end].find(stop).map_or(within.end, |at| from + at);
    let next_word = |from| find(from, |letter| !letter.is_ascii_whitespace());
    let mut start = next_word(within.start);
    while start < within.end {
        let key = &text[start..find(start, |letter| letter == '=' || letter.is_ascii_whitespace())];
        let after_key = next_word(start + key.len());
        if !text[after_key..within.end].starts_with('=') {
            if key.eq_ignore_ascii_case("include") {
                line.include = Some(text[after_key..within.end].trim_matches('"'));
            }
            start = after_key;
            continue;
        }
        let first = next_word(after_key + 1);
        let (value_at, end) = if text[first..within.end].starts_with('"') {
            let quote = find(first + 1, |letter| letter == '"');
            (first + 1..quote, within.end.min(quote + 1))
        } else {
            let end = find(first, |letter| letter.is_ascii_whitespace());
            (first..end, end)
        };
        line.pairs.push(Pair { key, value: &text[value_at.clone()], value_at, text: &text[start..end] });
        line.end_of_words = end;
        start = next_word(end);
    }
}

/// Splits at the commas that stand outside brackets and parentheses.
pub fn split_list(list: &str) -> impl Iterator<Item = &str> {
    let mut depth = 0_usize;
    let is_separator = move |letter: char| {
        match letter {
            '[' | '(' => depth += 1,
            ']' | ')' => depth = depth.saturating_sub(1),
            _ => {}
        }
        letter == ',' && depth == 0
    };
    list.split(is_separator).filter(|item| !item.is_empty())
}

/// The numbers of a list such as `0-2,05`, as they are written.
pub fn numbers(ranges: &str) -> impl Iterator<Item = String> {
    bounds(ranges)
        .flat_map(|(first, last, width)| (first..=last).map(move |number| format!("{number:0width$}")))
        .take(MOST_NAMES)
}

/// The first and the last number of each range, and the width that they are padded to.
fn bounds(ranges: &str) -> impl Iterator<Item = (u64, u64, usize)> {
    ranges.split(',').filter_map(|range| {
        let (first, last) = range.split_once('-').unwrap_or((range, range));
        Some((first.parse().ok()?, last.parse().ok()?, first.len()))
    })
}

/// Whether a list contains this name. The list is not expanded, because a job's owner may have written a huge one.
pub fn contains(list: &str, name: &str) -> bool {
    split_list(list).any(|pattern| matches(pattern, name))
}

fn matches(pattern: &str, name: &str) -> bool {
    let Some((prefix, ranges, rest)) = first_bracket(pattern) else { return pattern == name };
    let Some(name) = name.strip_prefix(prefix) else { return false };
    (1..=name.bytes().take_while(u8::is_ascii_digit).count()).map(|at| name.split_at(at)).any(|(digits, tail)| {
        let is_it = |number: u64, width: usize| digits.len() == width.max(number.to_string().len());
        let has = |number| {
            bounds(ranges).any(|(first, last, width)| (first..=last).contains(&number) && is_it(number, width))
        };
        digits.parse().is_ok_and(has) && matches(rest, tail)
    })
}

/// Splits a pattern into the text before its first brackets, inside them, and after them.
fn first_bracket(pattern: &str) -> Option<(&str, &str, &str)> {
    let (prefix, rest) = pattern.split_once('[')?;
    rest.split_once(']').map(|(ranges, rest)| (prefix, ranges, rest))
}

/// The names of a list such as `gpu[01-04],login`.
pub fn expand(list: &str) -> Vec<String> {
    split_list(list).flat_map(expand_one).take(MOST_NAMES).collect()
}

fn expand_one(mut pattern: &str) -> Vec<String> {
    let mut names = vec![String::new()];
    while let Some((prefix, ranges, rest)) = first_bracket(pattern) {
        let longer = names.iter().flat_map(|name| numbers(ranges).map(move |number| format!("{name}{prefix}{number}")));
        names = longer.take(MOST_NAMES).collect();
        pattern = rest;
    }
    names.into_iter().map(|name| name + pattern).collect()
}

/// A list with one name taken out. Only the part that had the name is written anew.
pub fn without(list: &str, name: &str) -> String {
    let rest = |pattern: &str| match matches(pattern, name) {
        true => abridge(expand_one(pattern).iter().map(String::as_str).filter(|other| *other != name)),
        false => pattern.to_owned(),
    };
    join(split_list(list).map(rest).filter(|pattern| !pattern.is_empty()), ",")
}

/// Writes names as a list such as `gpu[01,03-04],login`, in their order.
pub fn abridge<'n>(names: impl IntoIterator<Item = &'n str>) -> String {
    let parts = |name: &'n str| name.split_at(name.trim_end_matches(|letter: char| letter.is_ascii_digit()).len());
    let names: Vec<(&str, &str)> = names.into_iter().map(parts).collect();
    let number = |digits: &str| digits.parse::<u32>().ok().map(u64::from);
    let is_alike = |a: &(&str, &str), b: &(&str, &str)| a.0 == b.0 && number(a.1).and(number(b.1)).is_some();
    let follows =
        |a: &(&str, &str), b: &(&str, &str)| a.1.len() == b.1.len() && number(a.1).map(|a| a + 1) == number(b.1);
    let range = |run: &[(&str, &str)]| match run {
        [(_, first), .., (_, last)] => format!("{first}-{last}"),
        _ => run.iter().map(|(_, digits)| *digits).collect(),
    };
    let pattern = |group: &[(&str, &str)]| match group {
        [(prefix, _), _, ..] => format!("{prefix}[{}]", join(group.chunk_by(follows).map(range), ",")),
        _ => group.iter().flat_map(|(prefix, digits)| [*prefix, *digits]).collect(),
    };
    join(names.chunk_by(is_alike).map(pattern), ",")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_line_goes_on_after_a_backslash_and_ends_at_a_comment() {
        let text = "nodename = a \\ # first\r\n  Reason=\"no \\# 1\" GRES=gpu:2 # Gres=gpu:3\r\nInclude nodes.conf\nx";
        let lines = lines(text);
        assert_eq!(lines[0].value("NodeName"), Some("a"));
        assert_eq!(lines[0].value("reason"), Some("no \\# 1"));
        assert_eq!(&text[lines[0].pair("Gres").unwrap().value_at.clone()], "gpu:2");
        assert_eq!((lines[1].include, lines.len()), (Some("nodes.conf"), 3));
    }

    #[test]
    fn a_list_of_names_is_expanded() {
        assert_eq!(expand("r[1-2]n[08-09,11],x"), ["r1n08", "r1n09", "r1n11", "r2n08", "r2n09", "r2n11", "x"]);
        assert_eq!(expand("a[1"), ["a[1"]);
    }

    proptest::proptest! {
        #![proptest_config(proptest::test_runner::Config {
            rng_seed: proptest::test_runner::RngSeed::Fixed(1),
            failure_persistence: None,
            ..Default::default()
        })]
        #[test]
        fn a_list_contains_just_the_names_that_it_expands_to(
            list in "(n?(\\[0?[0-2](-1?[0-3])?(,[01])?\\]|1){0,2},?){1,2}",
            name in "n?[0-2]{1,3}",
        ) {
            let names = expand(&list);
            proptest::prop_assert_eq!(contains(&list, &name), names.contains(&name));
            proptest::prop_assert!(names.iter().all(|name| contains(&list, name)));
            for gone in &names {
                let rest: Vec<String> = names.iter().filter(|name| *name != gone).cloned().collect();
                proptest::prop_assert_eq!(expand(&without(&list, gone)), rest);
            }
        }

        #[test]
        fn the_lines_cover_any_text(text in "[a=\" \\\\#\r\né]{0,40}") {
            let joined: String = lines(&text).into_iter().map(|line| &text[line.at]).collect();
            proptest::prop_assert_eq!(joined, text);
        }
    }
}
