//! Asks slurmctld about this node, and changes its state there. `scontrol --json` needs plugins that many sites lack.

use std::collections::{BTreeMap, BTreeSet};
use std::time::{Duration, Instant};

use super::commands::{Variable, run};
use super::memory::Attributes;
use crate::model::{Fault, join};
use crate::slurm::conf::devices::{Counts, Entry, gpu_counts, gres_entries, is_share};
use crate::slurm::conf::syntax::{abridge, contains, without};

/// Begins each drain reason that migd gives.
const OWN_MARK: &str = "migd";
/// The word after `gres/NAME` or `gres/NAME:TYPE` in Slurm's own reasons, when a node registers other GRES.
const GRES_MARKS: [&str; 3] = ["count", "type", "GRES"];
/// The attributes that `scontrol show node` prints on a line of their own, and those that it prints among others.
const LINE_ATTRIBUTES: [&str; 4] = ["AvailableFeatures", "ActiveFeatures", "Comment", "Extra"];
const WORD_ATTRIBUTES: [&str; 4] = ["Weight", "CpuBind", "InstanceId", "InstanceType"];
/// More devices than a node has. A job's owner writes some of the text that lists them.
const MOST_INDEXES: usize = 4096;
/// Why Slurm itself sets a node down. `ReturnToService` may undo that at any registration.
pub const SILENT: &str = "Not responding";
/// How long a daemon that has been restarted gets to show up.
const PATIENCE: Duration = Duration::from_secs(60);
const POLL: Duration = Duration::from_millis(100);

/// The node as the controller has it.
#[derive(Debug, Default)]
pub struct Node {
    flags: BTreeSet<String>,
    pub reason: String,
    /// The value of `Gres=`.
    pub gres: String,
    gres_used: String,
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
    fn parse(text: &str) -> Self {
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

    /// Whether the controller gives out its GPUs in shares too.
    pub fn offers_shares(&self) -> bool {
        gres_entries(&self.gres).any(|entry| is_share(entry.name) && entry.count > 0)
    }

    /// Whether a job has a share of a GPU, and Slurm does not say of which.
    pub fn has_unplaced_shares(&self) -> bool {
        let mut shares = gres_entries(&self.gres_used).filter(|entry| is_share(entry.name) && entry.count > 0);
        shares.any(|entry| entry.indexes(self.device_count()).next().is_none())
    }
}

/// What runs on a node.
#[derive(Debug, Default)]
pub struct Jobs {
    pub ids: Vec<u64>,
    /// From Slurm's number for a device to the job that has it, where that is known.
    pub holders: BTreeMap<usize, Option<u64>>,
}

impl Jobs {
    /// Those that are known to have a device.
    pub fn with_devices(&self) -> Vec<u64> {
        self.ids.iter().copied().filter(|id| self.holders.values().any(|holder| *holder == Some(*id))).collect()
    }
}

pub fn name_jobs(ids: &[u64]) -> String {
    match ids {
        [] => "a Slurm job".to_owned(),
        [id] => format!("Slurm job {id}"),
        ids => format!("Slurm jobs {}", join(ids, ", ")),
    }
}

pub struct Controller<'a> {
    pub variable: Variable<'a>,
    pub node: &'a str,
}

impl Controller<'_> {
    /// `None` if the controller answers, and has no such node.
    pub async fn node(&self) -> Result<Option<Node>, Fault> {
        let shown = run(self.variable, "scontrol", &["--details", "show", "node", self.node]).await;
        match shown.failure {
            None => Ok(Some(Node::parse(&shown.stdout))),
            // scontrol reports on its standard output only what the controller has answered.
            Some(_) if !shown.stdout.is_empty() => Ok(None),
            Some(fault) => {
                Err(fault.within("Slurm's controller cannot be reached").and("check it with `scontrol ping`"))
            }
        }
    }

    /// The node, once the controller answers and it is ready.
    pub async fn await_node(&self, is_ready: impl AsyncFn(Option<&Node>) -> bool) -> Option<Node> {
        let began = Instant::now();
        while began.elapsed() < PATIENCE {
            let node = self.node().await.ok().flatten();
            if is_ready(node.as_ref()).await {
                return node;
            }
            tokio::time::sleep(POLL.max(began.elapsed() / 10)).await;
        }
        None
    }

    /// Read `node` after it was drained, or a job may have started since.
    pub async fn jobs(&self, node: &Node) -> Result<Jobs, Fault> {
        let states = "--states=RUNNING,SUSPENDED,STOPPED,CONFIGURING,COMPLETING";
        let arguments = ["--all", "--noheader", "--format=%A", states, "--nodelist", self.node];
        let listed = run(self.variable, "squeue", &arguments).await.checked()?;
        let mut jobs =
            Jobs { ids: listed.lines().filter_map(|id| id.trim().parse().ok()).collect(), ..Jobs::default() };
        jobs.ids.sort_unstable();
        jobs.holders.extend(gpu_indexes(&node.gres_used, node.device_count()).into_iter().map(|index| (index, None)));
        for id in &jobs.ids {
            if jobs.holders.values().all(Option::is_some) {
                break;
            }
            // It may have ended since. Its owner writes some of this text, so it only names what is known to be in use.
            let details = run(self.variable, "scontrol", &["--details", "show", "job", &id.to_string()]).await.stdout;
            for index in indexes_on(&details, self.node, node.device_count()) {
                jobs.holders.entry(index).and_modify(|holder| *holder = holder.or(Some(*id)));
            }
        }
        Ok(jobs)
    }

    /// Drains the node as migd.
    pub async fn drain(&self, node: &Node, why: &str) -> Result<(), Fault> {
        self.drain_as(node, &format!("{OWN_MARK}: {}", why.replace('\n', "; ").replace('"', "'"))).await
    }

    pub async fn drain_as(&self, node: &Node, reason: &str) -> Result<(), Fault> {
        if node.is_drained() && node.reason == reason {
            return Ok(());
        }
        self.change("update", &["State=DRAIN", &format!("Reason={reason}")]).await
    }

    pub async fn resume(&self) -> Result<(), Fault> {
        self.change("update", &["State=RESUME"]).await
    }

    /// Unlike `resume`, this leaves a node down, and keeps a request to reboot it.
    pub async fn undrain(&self) -> Result<(), Fault> {
        self.change("update", &["State=UNDRAIN"]).await
    }

    /// Updates the node with pairs such as `Weight=7`.
    pub async fn set(&self, pairs: &[String]) -> Result<(), Fault> {
        self.change("update", &Vec::from_iter(pairs.iter().map(String::as_str))).await
    }

    /// Adds the node to a partition, or takes it out. A partition that is gone is left so.
    pub async fn set_membership(&self, partition: &str, is_member: bool) -> Result<(), Fault> {
        let Some(shown) =
            self.show("partition").await?.into_iter().find(|it| word(it, "PartitionName") == Some(partition))
        else {
            return Ok(());
        };
        let name = format!("PartitionName={partition}");
        let step = format!("Nodes{}={}", if is_member { '+' } else { '-' }, self.node);
        if self.scontrol(&["update", &name, &step]).await.is_ok() {
            return Ok(());
        }
        // 22.05 takes only the whole list.
        let others = without(word(&shown, "Nodes").filter(|nodes| *nodes != "(null)").unwrap_or_default(), self.node);
        let nodes = [others.as_str(), if is_member { self.node } else { "" }].into_iter().filter(|it| !it.is_empty());
        self.scontrol(&["update", &name, &format!("Nodes={}", join(nodes, ","))]).await.map(drop)
    }

    /// The name of a reservation that has the node, now or later.
    pub async fn reservation(&self) -> Result<Option<String>, Fault> {
        let has_node = |line: &&String| word(line, "Nodes").is_some_and(|nodes| contains(nodes, self.node));
        let shown = self.show("reservation").await?;
        Ok(shown.iter().filter(has_node).find_map(|line| word(line, "ReservationName")).map(str::to_owned))
    }

    /// The list of the other nodes that have GPUs.
    pub async fn other_gpu_nodes(&self) -> Result<String, Fault> {
        let shown = self.show("node").await?;
        let with_gpus = shown.iter().filter(|line| word(line, "Gres").is_some_and(|gres| !gpu_counts(gres).is_empty()));
        Ok(abridge(with_gpus.filter_map(|line| word(line, "NodeName")).filter(|name| *name != self.node)))
    }

    /// Whether this node's `slurm.conf` differs from the one that the controller has read.
    pub async fn has_other_config(&self) -> Result<bool, Fault> {
        let shown = self.scontrol(&["show", "config"]).await?;
        Ok(shown.lines().any(|line| line.starts_with("HASH_VAL") && line.contains("Different")))
    }

    pub async fn reconfigure(&self) -> Result<(), Fault> {
        self.scontrol(&["reconfigure"]).await.map(drop)
    }

    /// A line for each thing of a kind, hidden ones too.
    async fn show(&self, kind: &str) -> Result<Vec<String>, Fault> {
        let shown = self.scontrol(&["--all", "--future", "--oneliner", "show", kind]).await?;
        Ok(shown.lines().map(str::to_owned).collect())
    }

    async fn scontrol(&self, arguments: &[&str]) -> Result<String, Fault> {
        run(self.variable, "scontrol", arguments).await.checked()
    }

    pub async fn delete(&self) -> Result<(), Fault> {
        self.change("delete", &[]).await
    }

    async fn change(&self, verb: &str, pairs: &[&str]) -> Result<(), Fault> {
        let node = format!("NodeName={}", self.node);
        self.scontrol(&[&[verb, &node], pairs].concat()).await.map(drop)
    }
}

/// The value of `key` among the words of a line.
fn word<'t>(line: &'t str, key: &str) -> Option<&'t str> {
    line.split_whitespace().find_map(|word| word.strip_prefix(key)?.strip_prefix('='))
}

/// The devices that are in use, whole or in shares.
fn gpu_indexes(list: &str, devices: usize) -> Vec<usize> {
    let is_used = |entry: &Entry<'_>| entry.is_gpu() || (is_share(entry.name) && entry.count > 0);
    let gpus: Vec<_> = gres_entries(list).filter(is_used).collect();
    gpus.iter().flat_map(|entry| entry.indexes(devices)).take(MOST_INDEXES).collect()
}

/// The devices that a job has on one node.
fn indexes_on(details: &str, node: &str, devices: usize) -> Vec<usize> {
    let shares = details.lines().filter_map(|line| line.trim().strip_prefix("Nodes=")?.split_once(' '));
    let own = shares.filter(|(nodes, _)| contains(nodes, node));
    own.filter_map(|(_, rest)| rest.split_once(" GRES="))
        .flat_map(|(_, list)| gpu_indexes(list, devices))
        .take(MOST_INDEXES)
        .collect()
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
    fn a_job_on_several_nodes_counts_only_with_its_share_of_this_one() {
        let details =
            "   Nodes=n[1,3] CPU_IDs=0 Mem=0 GRES=gpu:a:2(IDX:0,2)\n   Nodes=n2 CPU_IDs=0 Mem=0 GRES=gpu:a:1(IDX:5)\n";
        assert_eq!((indexes_on(details, "n3", 6), indexes_on(details, "n2", 6)), (vec![0, 2], vec![5]));
    }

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
