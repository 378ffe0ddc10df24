//! Layouts that need no file: `all-disabled`, `all-enabled`, `all-on-demand`, `all-balanced` and `all-<profile>`.

use std::collections::{BTreeMap, BTreeSet};

use super::board::Board;
use super::{names, search};
use crate::model::{Counts, Entry, Filter, Layout, Observation, ProfileName, Selector, Want};

/// The layout of that name, with counts left to the planner: a driver may list no profiles until MIG is on.
pub fn generated_layout(name: &str, observation: &Observation) -> Option<Layout> {
    let want = match name.strip_prefix("all-")? {
        "disabled" => Want::Disabled,
        "enabled" => Want::Devices(Counts::new()),
        "on-demand" => Want::Devices(Counts::new()).pooled(),
        "balanced" => Want::Balanced,
        profile => Want::Fill(parse_profile(profile)?),
    };
    let models = models(observation);
    let may_hold = |board: &Board| board.shapes.is_empty() || counts(board, &want).is_some();
    let able: Vec<u32> = models.iter().filter(|(_, board)| may_hold(board)).map(|(id, _)| *id).collect();
    // Where no model has the profile this leaves no filter either, and the planner's refusal suggests the right name.
    let filters = if able.len() < models.len() { able } else { Vec::new() };
    Some(Layout { name: name.to_owned(), entries: vec![entry(&filters, want)] })
}

/// Every generated layout that this host is known to hold, with its counts.
pub fn generated_layouts(observation: &Observation) -> Vec<Layout> {
    let models = models(observation);
    let profiles: BTreeSet<&ProfileName> = models.values().flat_map(|board| &board.shapes).map(|it| it.name).collect();
    let fills = [ProfileName::plain(1)].into_iter().chain(profiles.into_iter().cloned());
    let fills = fills.map(|profile| (format!("all-{profile}").replace('+', "."), Want::Fill(profile)));

    let counted = [("all-balanced".to_owned(), Want::Balanced)].into_iter().chain(fills).filter_map(|(name, want)| {
        let mut groups: Vec<(Counts, Vec<u32>)> = Vec::new();
        for (id, board) in &models {
            let Some(counts) = counts(board, &want) else { continue };
            // As in mig-parted, `all-balanced` has an entry for each model, and the others one for each count.
            match groups.iter_mut().find(|(known, _)| *known == counts && want != Want::Balanced) {
                Some((_, ids)) => ids.push(*id),
                None => groups.push((counts, vec![*id])),
            }
        }
        if want != Want::Balanced {
            groups.sort();
        }
        let to_entry =
            |(counts, ids): (_, Vec<u32>)| entry(if models.len() > 1 { &ids } else { &[] }, Want::Devices(counts));
        (!groups.is_empty()).then(|| Layout { name, entries: groups.into_iter().map(to_entry).collect() })
    });
    let modes = ["all-disabled", "all-enabled", "all-on-demand"]
        .into_iter()
        .filter_map(|name| generated_layout(name, observation));
    modes.chain(counted).collect()
}

/// The profile in a layout's name. Layout names write a profile's `+` as a dot: `1g.10gb.me`.
fn parse_profile(text: &str) -> Option<ProfileName> {
    text.parse().ok().or_else(|| {
        let (stem, suffix) = text.match_indices('.').find_map(|(at, _)| {
            let (stem, suffix) = (text.get(..at)?, text.get(at + 1..)?);
            suffix.starts_with(char::is_alphabetic).then_some((stem, suffix))
        })?;
        format!("{stem}+{suffix}").parse().ok()
    })
}

/// One board for each PCI id with MIG, taken from a GPU that lists its profiles if any does.
fn models(observation: &Observation) -> BTreeMap<u32, Board<'_>> {
    let mut models: BTreeMap<u32, Board> = BTreeMap::new();
    for gpu in &observation.gpus {
        if let Some(mig) = &gpu.mig
            && models.get(&gpu.device_id).is_none_or(|board| board.shapes.is_empty())
        {
            models.insert(gpu.device_id, Board::new(mig));
        }
    }
    models
}

/// The devices that `want` comes to on a board. `None` if the board lacks a profile that it takes, or the room.
fn counts(board: &Board, want: &Want) -> Option<Counts> {
    match want {
        Want::Fill(profile) => names::fill(board, profile).ok(),
        Want::Balanced => names::balanced(board).ok().filter(|counts| search::fits(board, counts)),
        _ => Some(Counts::new()),
    }
}

fn entry(device_ids: &[u32], want: Want) -> Entry {
    let filters = device_ids.iter().map(|id| Filter::PciId { device: *id, subsystem: None }).collect();
    Entry { selector: Selector { devices: None, filters }, want }
}
