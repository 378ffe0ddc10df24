//! A GPU's memory slices as one row of blocks.

use std::collections::BTreeSet;

use console::{Style, style, truncate_str};

use super::text;
use crate::model::{PlacedInstance, ProfileName};

/// The width of a row. It has nine columns for each of eight slices: a bar, a mark and `1g.10gb`.
const MAP_COLUMNS: usize = 72;
const CAPTION_COLUMNS: usize = 7;

/// What a block says of its instance.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Mark {
    Plain,
    Kept,
    New,
    Removed,
    Resplit,
    Busy,
    Leased,
    InTheWay,
    NoCompute,
}

impl Mark {
    /// The sign, its meaning and its colour.
    fn look(self) -> (char, &'static str, Style) {
        let style = Style::new();
        match self {
            Self::Plain => (' ', "", style.cyan()),
            Self::Kept => ('=', "kept", style.cyan()),
            Self::New => ('+', "new", style.green()),
            Self::Removed => ('-', "removed", style.red()),
            Self::Resplit => ('~', "split anew", style.magenta()),
            Self::Busy => ('*', "busy", style.yellow()),
            Self::Leased => ('@', "leased", style.blue()),
            Self::InTheWay => ('!', "busy and in the way", style.red().bold()),
            Self::NoCompute => ('?', "no compute instance", style.magenta()),
        }
    }
}

/// One GPU instance in a row.
pub struct Block {
    pub instance: PlacedInstance,
    pub size: u32,
    pub mark: Mark,
}

/// Draws rows, and remembers their marks for the legend.
#[derive(Default)]
pub struct Map {
    marks: BTreeSet<Mark>,
    has_free: bool,
}

impl Map {
    pub fn row(&mut self, caption: &str, slices: u32, mut blocks: Vec<Block>) -> String {
        blocks.sort_by_key(|block| block.instance.start);
        let ends = blocks.iter().map(|block| block.instance.start.saturating_add(block.size));
        let slices = ends.fold(slices.max(1), u32::max);
        let column = |slice: u32| slice as usize * MAP_COLUMNS / slices as usize;
        let mut row = format!("{:CAPTION_COLUMNS$}", style(format!("  {caption}")).dim());
        let mut drawn = 0;
        for block in &blocks {
            let start = block.instance.start;
            let end = start.saturating_add(block.size);
            row += &self.free(column(start).saturating_sub(column(drawn)));
            row += &self.block(block, column(end) - column(start));
            drawn = end;
        }
        row + &self.free(MAP_COLUMNS - column(drawn)) + "|\n"
    }

    fn free(&mut self, columns: usize) -> String {
        let Some(inner) = columns.checked_sub(1) else { return String::new() };
        self.has_free = true;
        format!("|{}", style(".".repeat(inner)).dim())
    }

    fn block(&mut self, block: &Block, columns: usize) -> String {
        self.marks.insert(block.mark);
        let (sign, _, style) = block.mark.look();
        let room = columns.saturating_sub(2);
        format!("|{}", style.reverse().apply_to(format!("{sign}{:room$.room$}", label(&block.instance, room))))
    }

    pub fn legend(&self) -> String {
        let marks = self.marks.iter().filter(|mark| **mark != Mark::Plain).map(|mark| {
            let (sign, meaning, style) = mark.look();
            format!("{} {meaning}", style.apply_to(sign))
        });
        let entries: Vec<String> = marks.chain(self.has_free.then(|| ". free".to_owned())).collect();
        entries.chunks(4).map(|entries| format!("{:CAPTION_COLUMNS$}{}\n", "", entries.join("   "))).collect()
    }
}

/// The fullest label that fits. The memory is left out first, since the block's width shows it, and the name last.
fn label(instance: &PlacedInstance, room: usize) -> String {
    let PlacedInstance { profile, compute, .. } = instance;
    let short = ProfileName { memory_gb: None, ..profile.clone() };
    let split = match compute.as_slice() {
        [] => String::new(),
        [whole] if *whole == profile.slices => String::new(),
        widths => format!(" ({})", text::join(widths.iter().map(|width| format!("{width}c")), "+")),
    };
    if let Some(name) = instance.name.as_deref().map(text::line) {
        let labels = [format!("{name} {profile}{split}"), format!("{name} {profile}"), format!("{name} {short}")];
        return labels
            .into_iter()
            .find(|it| it.len() <= room)
            .unwrap_or_else(|| truncate_str(&name, room, "~").into_owned());
    }
    let names = [format!("{profile}{split}"), format!("{short}{split}"), profile.to_string()];
    names.into_iter().find(|name| name.len() <= room).unwrap_or_else(|| short.to_string())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn draw(slices: u32, blocks: &[(&str, u32, u32, &[u32])]) -> String {
        let blocks = blocks.iter().map(|&(name, start, size, compute)| Block {
            instance: PlacedInstance::new(name.parse().unwrap(), start, compute.to_vec()),
            size,
            mark: Mark::New,
        });
        console::strip_ansi_codes(&Map::default().row("", slices, blocks.collect())).trim().to_owned()
    }

    #[test]
    fn names_shrink_to_their_block() {
        assert_eq!(
            draw(8, &[("3g.40gb", 4, 4, &[2, 1]), ("1g.10gb+me", 0, 1, &[1]), ("1g.10gb", 3, 1, &[1])]),
            "|+1g+me  |.................|+1g.10gb|+3g.40gb (2c+1c)                   |"
        );
    }

    #[test]
    fn every_axis_has_the_same_width() {
        for slices in [0, 4, 7, 8, 12] {
            assert_eq!(draw(slices, &[("1g.24gb+me.all", 1, 1, &[1])]).len(), MAP_COLUMNS + 1, "{slices} slices");
        }
    }
}
