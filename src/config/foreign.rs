//! Files that describe MIG for another tool. Each is named, with what to write instead.

use super::manifest::{LAYOUTS_KEY, mentions_layouts};
use super::tree::{Mistake, Position};
use crate::model::ProfileName;

/// Another tool's format.
struct Format {
    /// Text that only such a file holds.
    marks: &'static [&'static str],
    name: &'static str,
    /// What to do instead, given the first profile that the file names.
    advice: fn(&str) -> String,
}

const FORMATS: [Format; 6] = [
    Format {
        marks: &["resource.k8s.io/", "resource.nvidia.com/"],
        name: "a Kubernetes DRA claim or class, which asks for devices",
        advice: |profile| {
            format!(
                "make the devices that it asks for, as in `migctl apply all-{}`; if the DRA driver makes them \
                 itself, write a layout with `mig-devices: keep`",
                profile.replace('+', ".")
            )
        },
    },
    Format {
        marks: &["nos.nebuly.com/"],
        name: "a node's annotations or labels for nos",
        advice: |profile| {
            format!(
                "for `spec-gpu-0-{profile}: 2` write an entry with `devices: [0]` and `mig-devices: {{{profile}: 2}}`, \
                 or run `migctl apply {profile}:2 --gpu 0`"
            )
        },
    },
    Format {
        marks: &["kubelet-device-plugins"],
        name: "Bottlerocket's settings",
        advice: |profile| {
            format!(
                "its `mig.profile` fills each GPU with one profile, as `migctl apply all-{}` does; for one model \
                 alone, write a layout with a `device-filter`",
                profile.replace('+', ".")
            )
        },
    },
    Format {
        marks: &["migStrategy", "timeSlicing", "failRequestsGreaterThanOne", "deviceListStrategy", "renameByDefault"],
        name: "the config of NVIDIA's device plugin, which offers devices to pods and makes none",
        advice: |profile| {
            format!(
                "keep it for the plugin, and make the devices with a layout under {LAYOUTS_KEY:?}, or as in \
                 `migctl apply all-{}`",
                profile.replace('+', ".")
            )
        },
    },
    Format {
        marks: &["\"MigState\""],
        name: "a checkpoint",
        advice: |_| "bring it back with `migctl restore -f FILE`".to_owned(),
    },
    Format {
        marks: &["\"migd-report\""],
        name: "a report from `migctl report`",
        advice: |_| "print its host's layout with `migctl --simulate @FILE export`".to_owned(),
    },
];

/// Names the format of a text that holds no layouts, if it is a known one.
pub fn recognise(text: &str) -> Option<Mistake> {
    let lines = || text.lines().zip(1..).filter(|(line, _)| !line.trim_start().starts_with('#'));
    if lines().any(|(line, _)| mentions_layouts(line)) {
        return None;
    }
    FORMATS.iter().find_map(|Format { marks, name, advice }| {
        let at = lines().find_map(|(text, line)| {
            let start = marks.iter().find_map(|mark| text.find(mark))?;
            Some(Position { line, column: text[..start].chars().count() + 1 })
        })?;
        let profile = lines().find_map(|(line, _)| first_profile(line)).unwrap_or(ProfileName::plain(1));
        Some(at.mistake(format!("this is {name}, not a layout file; {}", advice(&profile.to_string()))))
    })
}

fn first_profile(line: &str) -> Option<ProfileName> {
    let words = line.split(|character: char| !character.is_ascii_alphanumeric() && !".+".contains(character));
    words.filter_map(|word| word.parse::<ProfileName>().ok()).find(|profile| profile.memory_gb.is_some())
}
