//! Asks slurmctld about this node, and changes its state there. `scontrol --json` needs plugins that many sites lack.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use super::commands::{Variable, run};
use super::node::{Node, OWN_MARK, word};
use crate::model::{Fault, join};
use crate::slurm::conf::devices::{Entry, gpu_counts, gres_entries, is_share};
use crate::slurm::conf::syntax::{abridge, contains, without};

/// More devices than a node has. A job's owner writes some of the text that lists them.
const MOST_INDEXES: usize = 4096;
/// How long a daemon that has been restarted gets to show up.
const PATIENCE: Duration = Duration::from_secs(60);
const POLL: Duration = Duration::from_millis(100);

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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_job_on_several_nodes_counts_only_with_its_share_of_this_one() {
        let details =
            "   Nodes=n[1,3] CPU_IDs=0 Mem=0 GRES=gpu:a:2(IDX:0,2)\n   Nodes=n2 CPU_IDs=0 Mem=0 GRES=gpu:a:1(IDX:5)\n";
        assert_eq!((indexes_on(details, "n3", 6), indexes_on(details, "n2", 6)), (vec![0, 2], vec![5]));
    }
}
