//! This node's GPU lines in `gres.conf`.

use std::collections::{BTreeMap, BTreeSet};

use super::devices::Device;
use super::syntax::{Line, all_lines, contains, expand, lines};
use super::text_file::TextFile;
use crate::model::{Fault, FaultKind};

/// The keys on a GPU's line that are copied to the lines of its instances.
const CARRIED_KEYS: [&str; 4] = ["Cores", "CPUs", "Flags", "AutoDetect"];
/// The start of a comment line that keeps those keys for a GPU that has no device at present.
const UNUSED: &str = "#migd-unused ";

/// Whether slurmd finds this node's GPUs through NVML.
pub fn detects(files: &[TextFile], node: &str) -> Result<bool, Fault> {
    let lines: Vec<Line<'_>> = all_lines(files).into_iter().map(|(_, line)| line).collect();
    let mut settings: Vec<&Line<'_>> = lines.iter().filter(|line| applies(line, node)).collect();
    // A line that names the node overrides one that applies to all nodes.
    settings.sort_by_key(|line| line.pair("NodeName").is_some());
    match settings.iter().rev().find_map(|line| line.value("AutoDetect")).map(str::to_lowercase).as_deref() {
        Some("nvml") => Ok(true),
        Some("nvidia") => {
            Err(unusable("AutoDetect=nvidia sees no MIG device; write AutoDetect=nvml in gres.conf".into()))
        }
        _ => Ok(false),
    }
}

/// The files that have to change so that the node has a line for each of `devices`, and no other for a GPU.
pub fn edits(files: &[TextFile], node: &str, devices: &[Device]) -> Result<Vec<TextFile>, Fault> {
    let parsed: Vec<Vec<Line<'_>>> = files.iter().map(|file| lines(&file.text)).collect();
    let is_own = |line: &&Line<'_>| {
        applies(line, node)
            && line.value("Name").is_some_and(|name| name.eq_ignore_ascii_case("gpu"))
            && !paths(line).is_empty()
    };
    let own: Vec<&Line<'_>> = parsed.iter().flatten().filter(is_own).collect();
    let type_of = |line: &Line<'_>| line.value("Type").unwrap_or_default().to_lowercase();
    let listed: BTreeSet<_> =
        own.iter().flat_map(|line| paths(line).into_iter().map(|files| (type_of(line), files))).collect();
    if listed == devices.iter().map(|device| (device.type_name.clone(), device.files.clone())).collect() {
        return Ok(Vec::new());
    }
    if let Some(names) = own.iter().filter_map(|line| line.value("NodeName")).find(|names| expand(names).len() > 1) {
        return Err(unusable(format!("gres.conf has one GPU line for all of {names}; give {node} lines of its own")));
    }
    let unused = |file, line: &Line<'_>| commented_out(file, line).filter(|line| is_own(&line));
    let kept: Vec<Line<'_>> = all_lines(files).iter().filter_map(|(file, line)| unused(*file, line)).collect();
    let old: Vec<&Line<'_>> = own.into_iter().chain(&kept).collect();
    // Other nodes may read the same file, so the new lines name this node, unless an old GPU line had no `NodeName=`.
    let is_named = old.iter().all(|line| line.pair("NodeName").is_some());
    let mut new_lines =
        Some(lines_for(devices, &old, &if is_named { format!("NodeName={node} ") } else { String::new() }));

    let mut edits = Vec::new();
    for (file, lines) in files.iter().zip(&parsed) {
        let mut text = String::new();
        for line in lines {
            match is_own(&line) || unused(file, line).is_some() {
                true => text.extend(new_lines.take()),
                false => text.push_str(&file.text[line.at.clone()]),
            }
        }
        if let Some(new_lines) = new_lines.take_if(|_| old.is_empty()) {
            text.extend((!text.is_empty() && !text.ends_with('\n')).then_some('\n'));
            text.push_str(&new_lines);
        }
        edits.extend((text != file.text).then(|| file.with_text(text)));
    }
    Ok(edits)
}

fn applies(line: &Line<'_>, node: &str) -> bool {
    line.value("NodeName").is_none_or(|names| contains(names, node))
}

/// The device nodes of each device on a line.
fn paths(line: &Line<'_>) -> Vec<String> {
    match line.value("MultipleFiles") {
        Some(files) => vec![expand(files).join(",")],
        None => expand(line.value("File").or(line.value("Files")).unwrap_or_default()),
    }
}

fn commented_out<'t>(file: &'t TextFile, line: &Line<'_>) -> Option<Line<'t>> {
    lines(file.text[line.at.clone()].strip_prefix(UNUSED)?).pop()
}

/// Writes a line for each device, with the carried keys of its GPU's `old` lines. A GPU with no device left gets a
/// comment line with those keys.
fn lines_for(devices: &[Device], old: &[&Line<'_>], prefix: &str) -> String {
    let gpu_of = |files: &str| files.split(',').next().unwrap_or_default().to_owned();
    let mut carried = BTreeMap::new();
    for line in old {
        let pairs: String = CARRIED_KEYS.iter().filter_map(|key| Some(format!(" {}", line.pair(key)?.text))).collect();
        for files in paths(line) {
            carried.entry(gpu_of(&files)).or_insert(pairs.clone());
        }
    }
    let mut text = String::new();
    for Device { type_name, files, .. } in devices {
        let key = if files.contains(',') { "MultipleFiles" } else { "File" };
        let pairs = carried.get(&gpu_of(files)).map_or("", String::as_str);
        text += &format!("{prefix}Name=gpu Type={type_name} {key}={files}{pairs}\n");
    }
    carried.retain(|gpu, pairs| !pairs.is_empty() && devices.iter().all(|device| gpu_of(&device.files) != *gpu));
    text.extend(carried.iter().map(|(gpu, pairs)| format!("{UNUSED}{prefix}Name=gpu File={gpu}{pairs}\n")));
    text
}

fn unusable(message: String) -> Fault {
    Fault::new(FaultKind::InvalidSettings, message)
}

#[cfg(test)]
mod tests {
    use super::super::devices::sample;
    use super::*;

    fn file(text: &str) -> [TextFile; 1] {
        [TextFile { path: "gres.conf".into(), text: text.to_owned() }]
    }

    fn edited(text: &str) -> Result<Option<String>, Fault> {
        let devices = [sample("small", "/dev/nvidia0,/c1,/c2"), sample("a100", "/dev/nvidia1")];
        Ok(edits(&file(text), "n1", &devices)?.pop().map(|file| file.text))
    }

    #[test]
    fn only_this_nodes_gpu_lines_change() {
        let (before, after) = ("# caf\u{e9}\r\nNodeName=n[2-3] Name=gpu File=/dev/nvidia0\n", "Name=nic File=/dev/x");
        let new = edited(&format!("{before}nodename=n1 name=GPU \\\n File=/dev/nvidia[0-1] Cores=0-7\n{after}"))
            .unwrap()
            .unwrap();
        let own = "NodeName=n1 Name=gpu Type=small MultipleFiles=/dev/nvidia0,/c1,/c2 Cores=0-7\n\
                   NodeName=n1 Name=gpu Type=a100 File=/dev/nvidia1 Cores=0-7\n";
        assert_eq!(new, format!("{before}{own}{after}"));
        assert_eq!(edited(&new), Ok(None));
        assert!(edited("# none yet").unwrap().unwrap().starts_with("# none yet\nNodeName=n1 Name=gpu Type=small "));
    }

    #[test]
    fn a_gpu_keeps_its_cores_through_a_layout_in_which_it_has_no_device() {
        let first =
            edited("Name=gpu File=/dev/nvidia0 Cores=0-3\nName=gpu File=/dev/nvidia1 Cores=4-7\n").unwrap().unwrap();
        let pooled = edits(&file(&first), "n1", &[]).unwrap();
        assert!(pooled[0].text.lines().all(|line| line.starts_with('#')), "{pooled:?}");
        assert_eq!(edits(&pooled, "n1", &[]), Ok(Vec::new()));
        assert_eq!(edited(&pooled[0].text), Ok(Some(first)));
    }

    #[test]
    fn a_line_shared_with_other_nodes_is_refused() {
        assert!(edited("NodeName=n[1-2] Name=gpu File=/dev/nvidia0").unwrap_err().message.contains("n[1-2]"));
    }

    #[test]
    fn the_nodes_own_detection_beats_the_general_one() {
        let detects = |text| detects(&file(text), "n1");
        assert_eq!(detects("AutoDetect=NVML\nNodeName=n2 AutoDetect=off"), Ok(true));
        assert_eq!(detects("NodeName=n[1-2] AutoDetect=off\nAutoDetect=nvml"), Ok(false));
        assert!(detects("AutoDetect=nvidia").is_err());
    }
}
