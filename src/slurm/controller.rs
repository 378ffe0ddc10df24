//! Asks slurmctld about this node, and changes its state there. `scontrol --json` needs plugins that many sites lack.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use super::allocation::{Allocation, time_format};
use super::commands::{Variables, run};
use super::conf::devices::{Entry, gpu_counts, gres_entries};
use super::conf::syntax::{abridge, contains, without};
use super::memory::Offer;
use super::node::{Node, OWN_MARK, word};
use crate::model::{Fault, FaultKind, join};

/// The states of a job to which Slurm has given its resources.
const ALLOCATED: &str = "RUNNING,SUSPENDED,STOPPED,CONFIGURING";
/// How long a daemon that has been restarted gets to show up.
const RESTART_TIMEOUT: Duration = Duration::from_secs(60);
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
    pub variables: Variables,
    pub node: &'a str,
}

impl Offer {
    pub fn controller(&self) -> Controller<'_> {
        Controller { variables: self.variables.clone(), node: &self.node }
    }
}

impl Controller<'_> {
    /// `None` if the controller answers, and has no such node.
    pub async fn node(&self) -> Result<Option<Node>, Fault> {
        let shown = run(&self.variables, "scontrol", &["--details", "show", "node", self.node]).await;
        match shown.failure {
            None => Ok(Some(Node::parse(&shown.stdout))),
            // scontrol reports on its standard output only what the controller has answered.
            Some(_) if !shown.stdout.is_empty() => Ok(None),
            Some(fault) => {
                Err(fault.within("Slurm's controller cannot be reached").and("check it with `scontrol ping`"))
            }
        }
    }

    /// The fault for a node that the controller should have, and lacks.
    pub fn no_such_node(&self) -> Fault {
        let message = format!("Slurm has no node {:?}; give this one's name in slurm.node", self.node);
        Fault::new(FaultKind::InvalidSettings, message)
    }

    /// The node, once the controller answers and it is ready.
    pub async fn await_node(&self, is_ready: impl AsyncFn(Option<&Node>) -> bool) -> Option<Node> {
        let began = Instant::now();
        while began.elapsed() < RESTART_TIMEOUT {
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
        let mut jobs = Jobs { ids: self.job_ids(&format!("{ALLOCATED},COMPLETING")).await?, ..Jobs::default() };
        jobs.holders.extend(gpu_indexes(&node.gres_used, node.device_count()).into_iter().map(|index| (index, None)));
        for id in &jobs.ids {
            if jobs.holders.values().all(Option::is_some) && !node.has_own_shards_in_use() {
                break;
            }
            // It may have ended since.
            for index in self.allocation(*id).await.unwrap_or_default().parts(node.device_count()).into_keys() {
                if node.has_own_shards_in_use() || jobs.holders.contains_key(&index) {
                    jobs.holders.entry(index).or_default().get_or_insert(*id);
                }
            }
        }
        Ok(jobs)
    }

    /// The jobs whose resources Slurm has not taken back.
    pub async fn allocated_jobs(&self) -> Result<Vec<u64>, Fault> {
        self.job_ids(ALLOCATED).await
    }

    /// The last job with shards, running or ended, that the controller remembers on this node.
    pub async fn last_job_with_shards(&self) -> Result<Option<u64>, Fault> {
        for id in self.job_ids("all").await?.into_iter().rev() {
            if self.allocation(id).await?.has_shares {
                return Ok(Some(id));
            }
        }
        Ok(None)
    }

    async fn job_ids(&self, states: &str) -> Result<Vec<u64>, Fault> {
        let arguments = ["--all", "--noheader", "--format=%A", "--states", states, "--nodelist", self.node];
        let listed = run(&self.variables, "squeue", &arguments).await.checked()?;
        let mut ids: Vec<u64> = listed.lines().filter_map(|id| id.trim().parse().ok()).collect();
        ids.sort_unstable();
        Ok(ids)
    }

    /// What a job has on this node. A job that the controller has forgotten has nothing.
    pub async fn allocation(&self, job: u64) -> Result<Allocation, Fault> {
        let (mut variables, (format, mark)) = (self.variables.clone(), time_format());
        variables.insert("SLURM_TIME_FORMAT".to_owned(), format);
        let shown = run(&variables, "scontrol", &["--all", "--details", "show", "job", &job.to_string()]).await;
        if shown.stderr.contains("Invalid job id") {
            return Ok(Allocation::default());
        }
        Ok(Allocation::parse(&shown.checked()?, &mark, job, self.node))
    }

    pub async fn requeue(&self, job: u32) -> Result<(), Fault> {
        self.scontrol(&["requeue", &job.to_string()]).await.map(drop)
    }

    /// Drains the node for a fault that a person has to mend, so that migd does not resume it. Another's reason stays.
    pub async fn drain_for(&self, fault: &str) -> Result<(), Fault> {
        match self.node().await?.filter(|node| !node.is_drained()) {
            Some(node) => self.drain_as(&node, &format!("{OWN_MARK} has {}", as_reason(fault))).await,
            None => Ok(()),
        }
    }

    /// Drains the node as migd.
    pub async fn drain(&self, node: &Node, why: &str) -> Result<(), Fault> {
        self.drain_as(node, &format!("{OWN_MARK}: {}", as_reason(why))).await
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
        run(&self.variables, "scontrol", arguments).await.checked()
    }

    pub async fn delete(&self) -> Result<(), Fault> {
        self.change("delete", &[]).await
    }

    async fn change(&self, verb: &str, pairs: &[&str]) -> Result<(), Fault> {
        let node = format!("NodeName={}", self.node);
        self.scontrol(&[&[verb, &node], pairs].concat()).await.map(drop)
    }
}

fn as_reason(text: &str) -> String {
    text.replace('\n', "; ").replace('"', "'")
}

/// The devices that are in use, whole or in shares.
fn gpu_indexes(list: &str, devices: usize) -> Vec<usize> {
    let is_used = |entry: &Entry<'_>| entry.is_gpu() || entry.has_shares();
    let gpus: Vec<_> = gres_entries(list).filter(is_used).collect();
    gpus.iter().flat_map(|entry| entry.indexes(devices)).collect()
}
