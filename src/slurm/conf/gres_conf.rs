//! This node's lines for GPUs and their shards in `gres.conf`.

use std::collections::{BTreeMap, BTreeSet};

use super::devices::{Device, gpu_node, is_own_shard, is_share};
use super::syntax::{Line, all_lines, contains, ended, expand, lines, without};
use super::text_file::TextFile;
use crate::model::{Fault, FaultKind};

/// The keys on a GPU's line that are copied to the lines of its instances.
const CARRIED_KEYS: [&str; 4] = ["Cores", "CPUs", "Flags", "AutoDetect"];
/// The start of a comment line that keeps what the site wrote of a device that does not exist at present.
const UNUSED: &str = "#migd-unused ";

/// Whether slurmd finds this node's GPUs through NVML.
pub fn detects(files: &[TextFile], node: &str) -> Result<bool, Fault> {
    let lines: Vec<Line<'_>> = all_lines(files).into_iter().map(|(_, line)| line).collect();
    let mut settings: Vec<&Line<'_>> = lines.iter().filter(|line| applies(line, node)).collect();
    // A line that names the node overrides one that applies to all nodes.
    settings.sort_by_key(|line| line.pair("NodeName").is_some());
    match settings.iter().rev().find_map(|line| line.value("AutoDetect")).map(str::to_lowercase).as_deref() {
        // `full` tries NVML first.
        Some("nvml" | "full") => Ok(true),
        Some("nvidia") => Err(Fault::new(
            FaultKind::InvalidSettings,
            "AutoDetect=nvidia sees no MIG device; write AutoDetect=nvml in gres.conf",
        )),
        _ => Ok(false),
    }
}

/// Whether a line gives out this node's GPUs in shares that are not migd's.
pub fn has_foreign_shares(files: &[TextFile], node: &str) -> bool {
    let is_foreign = |line: &Line<'_>| line.value("Name").is_some_and(is_share) && !is_shard_line(line);
    all_lines(files).iter().any(|(_, line)| applies(line, node) && is_foreign(line))
}

pub fn has_own_shards(files: &[TextFile], node: &str) -> bool {
    !lines_of(files, node, is_shard_line).is_empty()
}

/// Whether a GPU line names no node, and so stands for every node that reads it.
pub fn has_unnamed_lines(files: &[TextFile], node: &str) -> bool {
    gpu_lines(files, node).iter().any(|own| own.line.pair("NodeName").is_none())
}

/// The files that have to change so that the node has a line for each of `devices`, and no other for a GPU.
///
/// `others` lists the other nodes that have GPUs. Each of them goes on reading what it read before.
pub fn edits(files: &[TextFile], node: &str, devices: &[Device], others: &str) -> Vec<TextFile> {
    let edited = with_shards(&with_gpus(files, node, devices, others), node, devices, others);
    edited.into_iter().zip(files).filter(|(new, old)| new != *old).map(|(new, _)| new).collect()
}

fn with_gpus(files: &[TextFile], node: &str, devices: &[Device], others: &str) -> Vec<TextFile> {
    let own = gpu_lines(files, node);
    let active = own.iter().filter(|own| own.is_active);
    let listed: BTreeSet<_> =
        active.flat_map(|own| paths(&own.line).into_iter().map(|files| (type_of(&own.line), files))).collect();
    if listed == devices.iter().map(|device| (device.type_name.clone(), device.files.clone())).collect() {
        return files.to_vec();
    }
    with_devices(&replaced(files, &own, |own| separate(own, node, others)), node, devices)
}

/// The files with a line for the shards of each device that has some, and no other line for migd's shards.
fn with_shards(files: &[TextFile], node: &str, devices: &[Device], others: &str) -> Vec<TextFile> {
    let spell = |type_name: &str, count: &str, file: &str| {
        format!("NodeName={node} Name=shard Type={type_name} Count={count} File={file}\n")
    };
    let of_device = |it: &Device| Some(spell(&it.type_name, &it.shards.as_ref()?.count.to_string(), &it.files));
    let (own, wanted) = (lines_of(files, node, is_shard_line), String::from_iter(devices.iter().filter_map(of_device)));
    let of_line = |OwnLine { line, .. }: &OwnLine<'_>| {
        spell(&type_of(line), line.value("Count").unwrap_or_default(), &paths(line).join(","))
    };
    if own.iter().map(of_line).collect::<String>() == wanted {
        return files.to_vec();
    }
    let separated = replaced(files, &own, |own| separate(own, node, others));
    let mut edited = replaced(&separated, &lines_of(&separated, node, is_shard_line), |_| String::new());
    if let Some(file) = edited.first_mut().filter(|_| !wanted.is_empty()) {
        file.text = ended(std::mem::take(&mut file.text)) + &wanted;
    }
    edited
}

fn is_shard_line(line: &Line<'_>) -> bool {
    is_own_shard(line.value("Name").unwrap_or_default(), &type_of(line))
}

/// A line that applies to this node, or one that migd has commented out.
struct OwnLine<'t> {
    file: &'t TextFile,
    /// Its byte range in the file.
    at: std::ops::Range<usize>,
    /// Its text without the mark of a comment. The offsets in `line` count from here.
    text: &'t str,
    line: Line<'t>,
    is_active: bool,
}

impl OwnLine<'_> {
    fn has_links(&self) -> bool {
        self.line.pair("Links").or(self.line.pair("Link")).is_some()
    }

    /// Whether it has something that the lines of other devices cannot take over.
    fn must_be_kept(&self) -> bool {
        self.has_links() || self.text.contains('#')
    }

    /// Its text as a comment. A line that backslashes have joined becomes one, with its comments at the end.
    fn commented_out(&self) -> String {
        if self.text.trim_end().lines().count() == 1 {
            return ended(format!("{UNUSED}{}", self.text));
        }
        let comments = self.text.lines().filter_map(|part| Some(&part[part.find('#')?..]));
        let words: Vec<&str> = self.line.pairs.iter().map(|pair| pair.text).chain(comments).collect();
        format!("{UNUSED}{}\n", words.join(" "))
    }
}

/// The node's GPU lines.
fn gpu_lines<'t>(files: &'t [TextFile], node: &str) -> Vec<OwnLine<'t>> {
    lines_of(files, node, |line| line.value("Name").is_some_and(|name| name.eq_ignore_ascii_case("gpu")))
}

fn lines_of<'t>(files: &'t [TextFile], node: &str, is_meant: fn(&Line<'_>) -> bool) -> Vec<OwnLine<'t>> {
    let of_file = |file: &'t TextFile| {
        lines(&file.text).into_iter().filter_map(move |Line { at, .. }| {
            let whole = &file.text[at.clone()];
            let text = whole.strip_prefix(UNUSED).unwrap_or(whole);
            Some(OwnLine { file, at, text, line: lines(text).pop()?, is_active: text == whole })
        })
    };
    let is_own = |OwnLine { line, .. }: &OwnLine<'_>| applies(line, node) && is_meant(line) && !paths(line).is_empty();
    files.iter().flat_map(of_file).filter(is_own).collect()
}

/// The files, with what `new` gives in the place of each of the lines.
fn replaced<'t>(files: &[TextFile], own: &[OwnLine<'t>], mut new: impl FnMut(&OwnLine<'t>) -> String) -> Vec<TextFile> {
    let edit = |file: &TextFile| {
        let (mut text, mut copied) = (String::new(), 0);
        for own in own.iter().filter(|own| std::ptr::eq(own.file, file)) {
            text = text + &file.text[copied..own.at.start] + &new(own);
            copied = own.at.end;
        }
        file.with_text(text + &file.text[copied..])
    };
    files.iter().map(edit).collect()
}

/// Splits a line that also applies to other nodes into one for them and one for this node.
fn separate(own: &OwnLine<'_>, node: &str, others: &str) -> String {
    let rest = own.line.value("NodeName").map_or_else(|| others.to_owned(), |names| without(names, node));
    if rest.is_empty() {
        return own.file.text[own.at.clone()].to_owned();
    }
    let of = |names: &str| match own.line.pair("NodeName") {
        Some(pair) => ended([&own.text[..pair.value_at.start], names, &own.text[pair.value_at.end..]].concat()),
        None => ended(format!("NodeName={names} {}", own.text)),
    };
    if own.is_active { of(&rest) + &of(node) } else { format!("{UNUSED}{}", of(node)) }
}

/// The files with a line for each device. A line that must be kept stays in its place, as a comment
/// while its devices do not exist.
fn with_devices(files: &[TextFile], node: &str, devices: &[Device]) -> Vec<TextFile> {
    let own = gpu_lines(files, node);
    // `Links` has a number for each device of the node, so it holds only for the list that it was written for.
    let linked: BTreeSet<String> = own.iter().filter(|own| own.has_links()).flat_map(|own| paths(&own.line)).collect();
    let links_hold = linked == devices.iter().map(|device| device.files.clone()).collect();
    let mut unlisted: Vec<&Device> = devices.iter().collect();
    let mut kept = Vec::new();
    for own in own.iter().filter(|own| own.must_be_kept()) {
        let revived = if links_hold || !own.has_links() { revive(own, &mut unlisted) } else { None };
        kept.push(revived.unwrap_or_else(|| own.commented_out()));
    }
    // Other nodes may read the same file, so the new lines name this node, unless an old GPU line had no `NodeName=`.
    let is_named = own.iter().all(|own| own.line.pair("NodeName").is_some());
    let prefix = if is_named { format!("NodeName={node} ") } else { String::new() };
    let (mut new_lines, mut kept) = (Some(lines_for(&unlisted, devices, &own, &prefix)), kept.into_iter());
    let mut edited = replaced(files, &own, |own| {
        new_lines.take().into_iter().chain(own.must_be_kept().then(|| kept.next()).flatten()).collect()
    });
    if let Some((file, new_lines)) = edited.first_mut().zip(new_lines) {
        file.text = ended(std::mem::take(&mut file.text)) + &new_lines;
    }
    edited
}

/// A line's text with the type of its devices, if all of them are among `unlisted`. They are taken from there.
fn revive(own: &OwnLine<'_>, unlisted: &mut Vec<&Device>) -> Option<String> {
    let paths = paths(&own.line);
    let type_at = |files: &String| Some(unlisted.iter().find(|device| device.files == *files)?.type_name.clone());
    let type_name = type_at(paths.first()?)?;
    if !paths.iter().all(|files| type_at(files).as_ref() == Some(&type_name)) {
        return None;
    }
    unlisted.retain(|device| !paths.contains(&device.files));
    let mut text = own.text.to_owned();
    match own.line.pair("Type") {
        _ if type_of(&own.line) == type_name => {}
        Some(pair) => text.replace_range(pair.value_at.clone(), &type_name),
        None => text.insert_str(own.line.end_of_words, &format!(" Type={type_name}")),
    }
    Some(ended(text))
}

/// Writes a line for each of `unlisted`, with the carried keys of its GPU's `old` lines. A GPU that has none of
/// `devices` gets a comment line with those keys.
fn lines_for(unlisted: &[&Device], devices: &[Device], old: &[OwnLine<'_>], prefix: &str) -> String {
    let mut carried = BTreeMap::new();
    let (active, unused): (Vec<_>, Vec<_>) = old.iter().partition(|own| own.is_active);
    for OwnLine { line, .. } in active.into_iter().chain(unused) {
        let pairs: String = CARRIED_KEYS.iter().filter_map(|key| Some(format!(" {}", line.pair(key)?.text))).collect();
        for files in paths(line) {
            carried.entry(gpu_node(&files).to_owned()).or_insert(pairs.clone());
        }
    }
    let mut text = String::new();
    for Device { type_name, files, .. } in unlisted {
        let key = if files.contains(',') { "MultipleFiles" } else { "File" };
        let pairs = carried.get(gpu_node(files)).map_or("", String::as_str);
        text += &format!("{prefix}Name=gpu Type={type_name} {key}={files}{pairs}\n");
    }
    carried.retain(|gpu, pairs| !pairs.is_empty() && devices.iter().all(|device| gpu_node(&device.files) != gpu));
    text.extend(carried.iter().map(|(gpu, pairs)| format!("{UNUSED}{prefix}Name=gpu File={gpu}{pairs}\n")));
    text
}

fn applies(line: &Line<'_>, node: &str) -> bool {
    line.value("NodeName").is_none_or(|names| contains(names, node))
}

fn type_of(line: &Line<'_>) -> String {
    line.value("Type").unwrap_or_default().to_lowercase()
}

/// The device nodes of each device on a line.
fn paths(line: &Line<'_>) -> Vec<String> {
    match line.value("MultipleFiles") {
        Some(files) => vec![expand(files).join(",")],
        None => expand(line.value("File").or(line.value("Files")).unwrap_or_default()),
    }
}

#[cfg(test)]
mod tests {
    use super::super::devices::{sample, sample_with_shards};
    use super::*;

    fn file(text: &str) -> [TextFile; 1] {
        [TextFile { path: "gres.conf".into(), text: text.to_owned() }]
    }

    fn edited_for(text: &str, devices: &[Device], others: &str) -> String {
        edits(&file(text), "n1", devices, others).pop().map_or(text.to_owned(), |file| file.text)
    }

    fn edited(text: &str) -> String {
        edited_for(text, &[sample("small", "/dev/nvidia0,/c1,/c2"), sample("a100", "/dev/nvidia1")], "")
    }

    #[test]
    fn only_this_nodes_gpu_lines_change() {
        let (before, after) = ("# caf\u{e9}\r\nNodeName=n[2-3] Name=gpu File=/dev/nvidia0\n", "Name=nic File=/dev/x");
        let new = edited(&format!("{before}nodename=n1 name=GPU \\\n File=/dev/nvidia[0-1] Cores=0-7\n{after}"));
        let own = "NodeName=n1 Name=gpu Type=small MultipleFiles=/dev/nvidia0,/c1,/c2 Cores=0-7\n\
                   NodeName=n1 Name=gpu Type=a100 File=/dev/nvidia1 Cores=0-7\n";
        assert_eq!(new, format!("{before}{own}{after}"));
        assert_eq!(edited(&new), new);
        assert!(edited("# none yet").starts_with("# none yet\nNodeName=n1 Name=gpu Type=small "));
    }

    #[test]
    fn a_gpu_keeps_its_cores_through_a_layout_in_which_it_has_no_device() {
        let first = edited("Name=gpu File=/dev/nvidia0 Cores=0-3\nName=gpu File=/dev/nvidia1 Cores=4-7\n");
        let pooled = edited_for(&first, &[], "");
        assert!(pooled.lines().all(|line| line.starts_with('#')), "{pooled:?}");
        assert_eq!(edited_for(&pooled, &[], ""), pooled);
        assert_eq!(edited(&pooled), first);
    }

    #[test]
    fn the_other_nodes_keep_a_line_that_they_shared() {
        let new = "NodeName=n[0,2-3] Name=gpu File=/dev/nvidia[0-1] Cores=0\n\
                   NodeName=n1 Name=gpu Type=a File=/dev/nvidia0 Cores=0\n\
                   #migd-unused NodeName=n1 Name=gpu File=/dev/nvidia1 Cores=0\n";
        for (names, others) in [("NodeName=n[0-3] ", "n9"), ("", "n[0,2-3]")] {
            let old = format!("{names}Name=gpu File=/dev/nvidia[0-1] Cores=0");
            assert_eq!(edited_for(&old, &[sample("a", "/dev/nvidia0")], others), new);
        }
    }

    #[test]
    fn links_and_comments_come_back_with_their_devices() {
        let whole = [sample("a100", "/dev/nvidia0"), sample("a100", "/dev/nvidia1")];
        let old = "Name=gpu Type=A100 File=/dev/nvidia0 Links=-1,2 # left\r\n# between\n\
                   Name=gpu Type=a100 File=/dev/nvidia1 Links=2,-1\n";
        let split = edited(old);
        assert!(split.lines().all(|line| line.starts_with('#') || !line.contains("Links")), "{split}");
        assert_eq!(edited_for(&edited_for(&split, &[], ""), &whole, ""), old);

        let joined = edited("Name=gpu \\ # both\n File=/dev/nvidia[0-1] # of them");
        assert_eq!(edited_for(&joined, &whole, ""), "Name=gpu File=/dev/nvidia[0-1] Type=a100 # both # of them\n");
    }

    #[test]
    fn shard_lines_come_and_go_and_only_the_sites_own_are_foreign() {
        let old = "NodeName=n2 Name=shard Count=4\nNodeName=n1 Name=gpu Type=a File=/dev/nvidia0\n";
        let devices = [sample_with_shards("3g.40gb", "/dev/nvidia0", 2)];
        let new = edited_for(old, &devices, "");
        assert!(
            new.ends_with("nvidia0\nNodeName=n1 Name=shard Type=a_by_3g.40gb Count=2 File=/dev/nvidia0\n"),
            "{new}"
        );
        assert_eq!(edited_for(&new, &devices, ""), new);
        assert_eq!(edited_for(&new, &[sample("a", "/dev/nvidia0")], ""), old);
        assert!(!has_foreign_shares(&file(&new), "n1") && has_foreign_shares(&file(&new), "n2"));
    }

    #[test]
    fn the_nodes_own_detection_beats_the_general_one() {
        let detects = |text| detects(&file(text), "n1");
        assert_eq!(detects("AutoDetect=NVML\nNodeName=n2 AutoDetect=off"), Ok(true));
        assert_eq!(detects("AutoDetect=full"), Ok(true));
        assert_eq!(detects("NodeName=n[1-2] AutoDetect=off\nAutoDetect=nvml"), Ok(false));
        assert!(detects("AutoDetect=nvidia").is_err());
    }
}
