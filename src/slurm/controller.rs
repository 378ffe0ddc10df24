//! Asks slurmctld about this node, and changes its state there. `scontrol --json` needs plugins that many sites lack.

use std::collections::{BTreeMap, BTreeSet};
use std::time::{Duration, Instant};

use super::commands::{Variable, run};
use crate::model::{Fault, join};
use crate::slurm::conf::devices::{Counts, gpu_counts, gres_entries};
use crate::slurm::conf::syntax::contains;

/// Begins each drain reason that migd gives.
const OWN_MARK: &str = "migd";
/// The word after `gres/gpu` or `gres/gpu:TYPE` in Slurm's own reasons, when a node registers other GPUs than expected.
const GRES_MARKS: [&str; 3] = ["count", "type", "GRES"];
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
        };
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
        self.has_any(&["DRAIN"])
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

    /// Whether a job has a share of some GPU. Slurm does not say of which.
    pub fn shares_gpus(&self) -> bool {
        gres_entries(&self.gres_used).any(|entry| matches!(entry.name, "mps" | "shard") && entry.count > 0)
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
        jobs.holders.extend(gpu_indexes(&node.gres_used).into_iter().map(|index| (index, None)));
        for id in &jobs.ids {
            if jobs.holders.values().all(Option::is_some) {
                break;
            }
            // It may have ended since. Its owner writes some of this text, so it only names what is known to be in use.
            let details = run(self.variable, "scontrol", &["--details", "show", "job", &id.to_string()]).await.stdout;
            for index in indexes_on(&details, self.node) {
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

    /// Unlike `resume`, this leaves a node down.
    pub async fn undrain(&self) -> Result<(), Fault> {
        self.change("update", &["State=UNDRAIN"]).await
    }

    pub async fn delete(&self) -> Result<(), Fault> {
        self.change("delete", &[]).await
    }

    async fn change(&self, verb: &str, pairs: &[&str]) -> Result<(), Fault> {
        let node = format!("NodeName={}", self.node);
        run(self.variable, "scontrol", &[&[verb, &node], pairs].concat()).await.checked().map(drop)
    }
}

fn gpu_indexes(list: &str) -> Vec<usize> {
    let gpus: Vec<_> = gres_entries(list).filter(|entry| entry.is_gpu()).collect();
    gpus.iter().flat_map(|entry| entry.indexes()).take(MOST_INDEXES).collect()
}

/// The devices that a job has on one node.
fn indexes_on(details: &str, node: &str) -> Vec<usize> {
    let shares = details.lines().filter_map(|line| line.trim().strip_prefix("Nodes=")?.split_once(' '));
    let own = shares.filter(|(nodes, _)| contains(nodes, node));
    own.filter_map(|(_, rest)| rest.split_once(" GRES="))
        .flat_map(|(_, list)| gpu_indexes(list))
        .take(MOST_INDEXES)
        .collect()
}

fn is_about_gres(reason: &str) -> bool {
    let mut words = reason.split(' ');
    words.next().and_then(|subject| subject.split(':').next()) == Some("gres/gpu")
        && words.next().is_some_and(|word| GRES_MARKS.contains(&word))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_job_on_several_nodes_counts_only_with_its_share_of_this_one() {
        let details =
            "   Nodes=n[1,3] CPU_IDs=0 Mem=0 GRES=gpu:a:2(IDX:0,2)\n   Nodes=n2 CPU_IDs=0 Mem=0 GRES=gpu:a:1(IDX:5)\n";
        assert_eq!((indexes_on(details, "n3"), indexes_on(details, "n2")), (vec![0, 2], vec![5]));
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
        assert_eq!(drain("IDLE", "migd: stale"), None);
        assert_eq!(drain("DOWN+NOT_RESPONDING", "migd: stale"), Some(Drain::Other));
    }
}
