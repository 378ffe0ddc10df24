//! The node's `Gres=`: on its line of `slurm.conf`, or among the options of a dynamic node's slurmd.

use std::ops::Range;

use super::devices::{Device, describes, gres_value};
use super::syntax::{Line, all_lines, contains, ended, lines, without};
use super::text_file::TextFile;

/// The option that makes the controller create a dynamic node as drained. It is removed once the node exists.
const BORN_DRAINED: &str = "State=DRAIN Reason=migd ";
/// The keys that list a value for each node of their line.
const LISTS: [&str; 4] = ["NodeAddr", "NodeHostname", "BcastAddr", "Port"];
const KEY: &str = "gres=";

/// The file that holds the node's `Gres=`, as it would be for `devices`. It is taken out of a line that it shares
/// with other nodes. `None` if it has no line, or if that one also lists the nodes' addresses.
pub fn in_config(files: &[TextFile], node: &str, devices: &[Device]) -> Option<TextFile> {
    let (file, line, old) = line_of(files, node)?;
    if describes(old, devices) {
        return Some(file.clone());
    }
    let (names, mut text) = (line.pairs.first()?, file.text.clone());
    match line.pair("Gres") {
        Some(pair) => text.replace_range(pair.value_at.clone(), &gres_value(devices, old)),
        None => text.insert_str(line.end_of_words, &format!(" Gres={}", gres_value(devices, old))),
    }
    let others = without(names.value, node);
    if !others.is_empty() {
        if LISTS.iter().any(|key| line.value(key).is_some_and(|value| value.contains([',', '[', '-']))) {
            return None;
        }
        let (before, after) = (line.at.start..names.value_at.start, names.value_at.end..line.at.end);
        text.replace_range(names.value_at.clone(), node);
        text.insert_str(line.at.start, &ended([&file.text[before], &others, &file.text[after]].concat()));
    }
    Some(file.with_text(text))
}

/// The node's line with its file, and the value of `Gres=` that it has or inherits.
pub fn line_of<'t>(files: &'t [TextFile], node: &str) -> Option<(&'t TextFile, Line<'t>, &'t str)> {
    let mut inherited = "";
    for (file, line) in all_lines(files) {
        let Some(names) = line.pairs.first().filter(|pair| pair.key.eq_ignore_ascii_case("NodeName")) else { continue };
        let gres = line.value("Gres").unwrap_or(inherited);
        if names.value.eq_ignore_ascii_case("DEFAULT") {
            inherited = gres;
        } else if contains(names.value, node) {
            return Some((file, line, gres));
        }
    }
    None
}

/// The byte range of the value of `SLURMD_OPTIONS`.
fn options_value(text: &str) -> Option<Range<usize>> {
    let is_it = |line: &Line<'_>| line.pairs.first().is_some_and(|pair| pair.key == "SLURMD_OPTIONS");
    let line = lines(text).into_iter().rfind(is_it)?;
    let start = line.at.start + text[line.at.clone()].find('=')? + 1;
    Some(start..line.at.end)
}

fn words(value: &str) -> impl Iterator<Item = &str> {
    value
        .split(|letter: char| letter.is_ascii_whitespace() || "\"'=\\".contains(letter))
        .filter(|word| !word.is_empty())
}

/// The byte range of the value of `SLURMD_OPTIONS`, if those options make the node a dynamic one.
fn dynamic_options(text: &str) -> Option<Range<usize>> {
    options_value(text).filter(|value| words(&text[value.clone()]).any(|word| word == "-Z"))
}

/// The controller from which slurmd fetches its configuration.
pub fn conf_server(options: &TextFile) -> Option<String> {
    let value = &options.text[options_value(&options.text)?];
    words(value).skip_while(|word| *word != "--conf-server").nth(1).map(str::to_owned)
}

pub fn is_dynamic(options: &TextFile) -> bool {
    dynamic_options(&options.text).is_some()
}

/// The offset of the argument of `--conf`, and the byte range of the value of `Gres=` in it.
fn conf_gres(text: &str) -> Option<(usize, Range<usize>)> {
    let within = dynamic_options(text)?;
    let flags = text[within.clone()].rmatch_indices("--conf");
    let conf = flags.map(|(at, flag)| within.start + at + flag.len()).find(|at| !text[*at..].starts_with("-server"))?;
    let start = conf + text[conf..within.end].to_ascii_lowercase().rfind(KEY)? + KEY.len();
    let is_end = |letter: char| letter.is_ascii_whitespace() || "\"'\\".contains(letter);
    Some((conf, start..text[start..].find(is_end).map_or(text.len(), |length| start + length)))
}

pub fn gres_in_options(options: &TextFile) -> Option<&str> {
    conf_gres(&options.text).map(|(_, value)| &options.text[value])
}

/// slurmd's options as they would be for `devices`. `None` if they have no `--conf` with a `Gres=`.
pub fn in_options(options: &TextFile, devices: &[Device], born_drained: bool) -> Option<TextFile> {
    let mut text = options.text.replace(BORN_DRAINED, "");
    let (conf, Range { start, end }) = conf_gres(&text)?;
    let key = start - KEY.len();
    let old = &text[start..end];
    let value = if describes(old, devices) { old.to_owned() } else { gres_value(devices, old) };
    let mut new = format!("{}{value}", &text[key..start]);
    if born_drained {
        new.insert_str(0, BORN_DRAINED);
        if !text[conf..key].contains(['"', '\'']) {
            let quote = if text[dynamic_options(&text)?].starts_with('\'') { '"' } else { '\'' };
            new = format!("{quote}{new}{quote}");
        }
    }
    text.replace_range(key..end, &new);
    Some(options.with_text(text))
}

#[cfg(test)]
mod tests {
    use super::super::devices::sample;
    use super::*;

    fn file(text: &str) -> TextFile {
        TextFile { path: "file".into(), text: text.to_owned() }
    }

    #[test]
    fn only_the_gpus_of_the_nodes_own_line_change() {
        let edited = |text| in_config(&[file(text)], "n1", &[sample("a", "")]).map(|file| file.text);
        for (old, new) in [
            (
                "NodeName=n0 Gres=gpu:7\nNodeName=n1 gres=\"gpu:7,nic:1\" # x\n",
                "NodeName=n0 Gres=gpu:7\nNodeName=n1 gres=\"gpu:a:1,nic:1\" # x\n",
            ),
            (
                "NodeName=DEFAULT Gres=nic:1\r\nNodeName=n1 # x\r\n",
                "NodeName=DEFAULT Gres=nic:1\r\nNodeName=n1 Gres=gpu:a:1,nic:1 # x\r\n",
            ),
            ("NodeName=n[1-4] Gres=gpu:a", "NodeName=n[1-4] Gres=gpu:a"),
            ("NodeName=n[1-4] Gres=gpu:7", "NodeName=n[2-4] Gres=gpu:7\nNodeName=n1 Gres=gpu:a:1"),
        ] {
            assert_eq!(edited(old).as_deref(), Some(new));
        }
        assert_eq!(edited("NodeName=n[1-4] NodeAddr=ib[1-4] Gres=gpu:7"), None);
        assert_eq!(edited("#NodeName=n1\nNodeName=n10"), None);
    }

    #[test]
    fn an_included_line_has_the_default_that_stands_above_the_include() {
        let main = file("NodeName=DEFAULT Gres=nic:1\nInclude gpu.conf\nNodeName=DEFAULT Gres=fpga:2\n");
        let edited = in_config(&[main, file("NodeName=n1")], "n1", &[sample("a", "")]).unwrap();
        assert_eq!(edited.text, "NodeName=n1 Gres=gpu:a:1,nic:1");
    }

    #[test]
    fn a_dynamic_node_is_born_drained_however_its_options_are_quoted() {
        for (old, during, after) in [
            (
                r#""-Z --conf 'CPUs=2 Gres=gpu:7'""#,
                r#""-Z --conf 'CPUs=2 @Gres=gpu:a:1'""#,
                r#""-Z --conf 'CPUs=2 Gres=gpu:a:1'""#,
            ),
            (r#""--conf \"gres=gpu:7\" -Z""#, r#""--conf \"@gres=gpu:a:1\" -Z""#, r#""--conf \"gres=gpu:a:1\" -Z""#),
            (r#""-Z --conf=Gres=gpu:7 -v""#, r#""-Z --conf='@Gres=gpu:a:1' -v""#, r#""-Z --conf='Gres=gpu:a:1' -v""#),
            ("'-Z --conf Gres=gpu:7'", r#"'-Z --conf "@Gres=gpu:a:1"'"#, r#"'-Z --conf "Gres=gpu:a:1"'"#),
        ] {
            let whole =
                |value: &str| file(&format!("#SLURMD_OPTIONS=\nSLURMD_OPTIONS={}\n", value.replace('@', BORN_DRAINED)));
            assert_eq!(in_options(&whole(old), &[sample("a", "")], true), Some(whole(during)));
            assert_eq!(in_options(&whole(during), &[sample("a", "")], false), Some(whole(after)));
        }
        assert!(!is_dynamic(&file("#SLURMD_OPTIONS=-Z\nSLURMD_OPTIONS=-v")));
    }
}
