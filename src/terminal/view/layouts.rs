//! The layouts that have names.

use std::sync::Arc;

use console::style;

use super::table::Table;
use super::text;
use crate::model::{Counts, KnownLayout, ListedInstance, Selector, Want};

pub fn list(layouts: &[Arc<KnownLayout>]) -> String {
    if layouts.is_empty() {
        return "No layout is known. Put layout files in /etc/migd/layouts.d.".to_owned();
    }
    let sections = layouts.chunk_by(|a, b| a.file == b.file).map(|section| {
        let source = section.first().and_then(|known| known.file.as_deref());
        let mut table = Table::new(["LAYOUT", "GPUS", "ON EACH GPU"]);
        for KnownLayout { layout, .. } in section.iter().map(Arc::as_ref) {
            let mut name = text::line(&layout.name);
            for entry in &layout.entries {
                let mut selectors = selector(&entry.selector).into_iter();
                table.row([std::mem::take(&mut name), selectors.next().unwrap_or_default(), want(&entry.want)]);
                selectors.for_each(|more| table.row([String::new(), more, String::new()]));
            }
        }
        let title =
            source.map_or("Generated from the hardware".to_owned(), |file| format!("From {}", text::line(file)));
        format!("{}\n{}", style(title).bold(), table.render())
    });
    text::join(sections, "\n")
}

/// One line for each address, UUID or filter, which keeps the column narrow.
fn selector(selector: &Selector) -> Vec<String> {
    let named = selector.devices.as_deref().map(text::devices);
    let mut lines: Vec<String> = named.iter().flat_map(|names| names.split(", ")).map(str::to_owned).collect();
    lines.extend(selector.filters.iter().map(|filter| format!("type {}", text::line(&filter.to_string()))));
    if lines.is_empty() { vec!["all".to_owned()] } else { lines }
}

fn want(want: &Want) -> String {
    match want {
        Want::Disabled => "MIG off".to_owned(),
        Want::Whole(binding) => format!("MIG off, as {}", text::line(&binding.name)),
        Want::Listed(instances) => text::join(instances.iter().map(listed), ", "),
        Want::Keep => "MIG on, instances left alone".to_owned(),
        Want::Devices(counts) if counts.is_empty() => "MIG on, no instances".to_owned(),
        Want::Devices(counts) => text::counts(counts),
        Want::Fill(profile) => format!("as many {profile} as fit"),
        Want::Balanced => "2 x 1g, 1 x 2g, and 1 x 3g if it fits".to_owned(),
        Want::Pool(_) if want.is_whole_pool() => "whole GPUs on demand".to_owned(),
        Want::Pool(fixed) if **fixed == Want::Devices(Counts::new()) => "instances on demand".to_owned(),
        Want::Pool(fixed) => format!("{}, and the rest on demand", self::want(fixed)),
        Want::SlurmShards(profile) => format!("whole or as {profile}, for Slurm's jobs"),
        Want::Placed(placed) => {
            text::join(placed.iter().map(|each| format!("{} at {}", each.profile, each.start)), ", ")
        }
    }
}

fn listed(instance: &ListedInstance) -> String {
    let start = instance.start.map(|start| format!(" at {start}")).unwrap_or_default();
    let name = instance.name().map(|name| format!(" as {}", text::line(name))).unwrap_or_default();
    format!("{}{start}{name}", instance.profile)
}
