//! The node as `scontrol show node` prints it.

use std::collections::BTreeSet;

use super::conf::devices::{Counts, gpu_counts, gres_entries, is_share};
use super::memory::Attributes;

/// Begins each drain reason that migd gives.
pub const OWN_MARK: &str = "migd";
/// The word after `gres/NAME` or `gres/NAME:TYPE` in Slurm's own reasons, when a node registers other GRES.
const GRES_MARKS: [&str; 3] = ["count", "type", "GRES"];
/// The attributes that `scontrol show node` prints on a line of their own, and those that it prints among others.
const LINE_ATTRIBUTES: [&str; 4] = ["AvailableFeatures", "ActiveFeatures", "Comment", "Extra"];
const WORD_ATTRIBUTES: [&str; 4] = ["Weight", "CpuBind", "InstanceId", "InstanceType"];
/// Why Slurm itself sets a node down. `ReturnToService` may undo that at any registration.
pub const SILENT: &str = "Not responding";

/// The node as the controller has it.
#[derive(Debug, Default)]
pub struct Node {
    flags: BTreeSet<String>,
    pub reason: String,
    /// The value of `Gres=`.
    pub gres: String,
    /// The value of `GresUsed=`.
    pub gres_used: String,
    /// When the slurmd that last registered was started, in seconds since the Unix epoch.
    pub slurmd_start: Option<u64>,
    pub attributes: Attributes,
}

/// Who keeps a node out of service.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Drain {
    Migd,
    /// Slurm, over the node's GPUs. From 23.02 that replaces whatever reason there was.
    Gres,
    /// An administrator, a health check, or Slurm for a cause that migd does not mend.
    Other,
}

impl Node {
    pub fn parse(text: &str) -> Self {
        let field = |key: &str| text.lines().find_map(|line| line.trim().strip_prefix(key)).unwrap_or_default();
        let first_word = |key| field(key).split(' ').next().unwrap_or_default();
        let reason = field("Reason=");
        let mut node = Self {
            flags: first_word("State=").split('+').map(str::to_owned).collect(),
            // Who gave it, and when, follows in brackets.
            reason: reason
                .rsplit_once(" [")
                .filter(|_| reason.ends_with(']'))
                .map_or(reason, |(text, _)| text)
                .to_owned(),
            gres: first_word("Gres=").to_owned(),
            gres_used: first_word("GresUsed=").to_owned(),
            slurmd_start: field("BootTime=").split_once("SlurmdStartTime=").and_then(|(_, time)| time.parse().ok()),
            attributes: Attributes::default(),
        };
        node.attributes.partitions.extend(first_word("Partitions=").split_terminator(',').map(str::to_owned));
        let has_free_text = |line: &&str| ["Reason=", "Comment=", "Extra="].iter().any(|key| line.starts_with(key));
        let plain: Vec<&str> = text.lines().map(str::trim).filter(|line| !has_free_text(line)).collect();
        let on_line = |key: &str| text.lines().find_map(|line| line.trim().strip_prefix(key)?.strip_prefix('='));
        let lines = LINE_ATTRIBUTES.map(|key| (key, on_line(key)));
        let words = WORD_ATTRIBUTES.map(|key| (key, plain.iter().find_map(|line| word(line, key))));
        let values = lines.into_iter().chain(words).filter_map(|(key, value)| Some((key, value?)));
        node.attributes.values.extend(values.map(|(key, value)| (key.to_owned(), value.replace("(null)", ""))));
        // 24.11 keeps a reason after a resume, and so may show migd's for a node that has since gone down.
        if !node.is_drained() && node.drain() == Some(Drain::Migd) {
            node.reason = SILENT.to_owned();
        }
        node
    }

    fn has_any(&self, flags: &[&str]) -> bool {
        flags.iter().any(|flag| self.flags.contains(*flag))
    }

    pub fn drain(&self) -> Option<Drain> {
        let drain = match self.reason.as_str() {
            // Slurm takes no drain from a person without a reason, and 22.05 drops that of a dynamic node's birth.
            "" if self.is_dynamic() && self.is_drained() => Drain::Migd,
            reason if reason.split(':').next() == Some(OWN_MARK) => Drain::Migd,
            reason if is_about_gres(reason) => Drain::Gres,
            _ => Drain::Other,
        };
        self.has_any(&["DRAIN", "DOWN", "FAIL"]).then_some(drain)
    }

    pub fn is_drained(&self) -> bool {
        self.has_any(&["DRAIN", "FAIL"])
    }

    /// Whether someone has asked Slurm to reboot it, and Slurm has not begun to.
    pub fn awaits_reboot(&self) -> bool {
        self.has_any(&["REBOOT_REQUESTED"])
    }

    pub fn is_rebooting(&self) -> bool {
        self.has_any(&["REBOOT_ISSUED"])
    }

    pub fn is_down(&self) -> bool {
        self.has_any(&["DOWN"])
    }

    pub fn is_dynamic(&self) -> bool {
        self.has_any(&["DYNAMIC_NORM"])
    }

    pub fn is_invalid(&self) -> bool {
        self.has_any(&["INVALID_REG"])
    }

    pub fn responds(&self) -> bool {
        !self.has_any(&["UNKNOWN", "NOT_RESPONDING"])
    }

    pub fn gpus(&self) -> Counts {
        gpu_counts(&self.gres)
    }

    pub fn device_count(&self) -> usize {
        self.gpus().values().sum()
    }

    /// Whether the controller gives out its GPUs in shares that are not migd's.
    pub fn offers_foreign_shares(&self) -> bool {
        gres_entries(&self.gres).any(|entry| entry.has_shares() && !entry.is_own_shard())
    }

    /// Whether a job has one of migd's shards. Only that job's own record says on which GPU.
    pub fn has_own_shards_in_use(&self) -> bool {
        gres_entries(&self.gres_used).any(|entry| entry.has_shares() && entry.is_own_shard())
    }

    /// Whether a job has another share of a GPU, and Slurm does not say of which.
    pub fn has_unplaced_shares(&self) -> bool {
        let mut shares = gres_entries(&self.gres_used).filter(|entry| entry.has_shares() && !entry.is_own_shard());
        shares.any(|entry| entry.indexes(self.device_count()).next().is_none())
    }
}

/// The value of `key` among the words of a line.
pub fn word<'t>(line: &'t str, key: &str) -> Option<&'t str> {
    line.split_whitespace().find_map(|word| word.strip_prefix(key)?.strip_prefix('='))
}

fn is_about_gres(reason: &str) -> bool {
    let mut words = reason.split(' ');
    let name = words.next().and_then(|subject| subject.strip_prefix("gres/")?.split(':').next());
    name.is_some_and(|name| name == "gpu" || is_share(name))
        && words.next().is_some_and(|word| GRES_MARKS.contains(&word))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_drain_is_migds_only_by_its_mark() {
        let drain = |state: &str, reason: &str| {
            Node::parse(&format!("  State={state} TmpDisk=0\n  Reason={reason} [root@1]")).drain()
        };
        assert_eq!(drain("IDLE+DRAIN", "migd: changing the MIG layout"), Some(Drain::Migd));
        assert_eq!(drain("IDLE+DRAIN", "migd is being upgraded"), Some(Drain::Other));
        assert_eq!(drain("DOWN+NOT_RESPONDING", "Not responding"), Some(Drain::Other));
        assert_eq!(drain("IDLE+DRAIN", "gres/gpu 3 has ECC errors"), Some(Drain::Other));
        assert_eq!(drain("IDLE+DRAIN", "gres/gpu count reported lower than configured (1 < 2)"), Some(Drain::Gres));
        assert_eq!(drain("IDLE+DRAIN", "gres/gpu:3g.40gb count too low (0 < 2)"), Some(Drain::Gres));
        assert_eq!(drain("IDLE+DRAIN", "gres/shard count too low (4 < 8)"), Some(Drain::Gres));
        assert_eq!(drain("IDLE+DRAIN", "gres/nic count too low (0 < 1)"), Some(Drain::Other));
        assert_eq!(drain("IDLE", "migd: stale"), None);
        assert_eq!(drain("DOWN+NOT_RESPONDING", "migd: stale"), Some(Drain::Other));
    }
}
