//! What a job has on one node, as `scontrol --details show job` prints it.
//!
//! That text also has the job's name, comment and paths, in which its owner can imitate any line. So scontrol is told
//! to print each time with a mark that nobody can guess, and only the lines at their fixed place after it are read.

use std::collections::BTreeMap;

use super::conf::devices::gres_entries;
use super::conf::syntax::contains;

/// How much of a GPU a job has.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Part {
    Whole,
    Shards(usize),
}

/// A job's GRES.
#[derive(Debug, Default, PartialEq, Eq)]
pub struct Allocation {
    /// Its list on this node, such as `shard:a:1(0/7,1/2)`. Slurm empties it when the job ends.
    here: String,
    /// Whether it has shares of a GPU on any node, or had them until it ended.
    pub has_shares: bool,
}

/// A value of `SLURM_TIME_FORMAT`, which must have a `%` and fewer than 32 bytes, and the mark that it prints.
pub fn time_format() -> (String, String) {
    let mark = format!("{:016x}", fastrand::u64(..));
    (format!("{mark}%s"), mark)
}

impl Allocation {
    /// Reads the first record. For the id of an array or of a heterogeneous job, the other members follow it.
    pub fn parse(shown: &str, mark: &str, job: u64, node: &str) -> Self {
        let record = shown.strip_prefix(&format!("JobId={job} ")).unwrap_or_default();
        let (_, rest) = record.split_once(&format!("SubmitTime={mark}")).unwrap_or_default();
        let mut lines = rest.lines().map(str::trim).skip_while(|line| !line.starts_with("Socks/Node=")).skip(1);
        let Some(total) = lines.next().and_then(|line| line.strip_prefix("JOB_GRES=")) else { return Self::default() };
        let mut block = lines.map_while(|line| line.strip_prefix("Nodes=")?.split_once(' '));
        let own = block.find(|(nodes, _)| contains(nodes, node)).and_then(|(_, rest)| rest.split_once(" GRES="));
        let has_shares = gres_entries(total).any(|entry| entry.has_shares());
        Self { here: own.unwrap_or_default().1.to_owned(), has_shares }
    }

    /// The job's part of each GPU, by Slurm's numbers, on a node that has `devices`.
    pub fn parts(&self, devices: usize) -> BTreeMap<usize, Part> {
        let mut parts = BTreeMap::new();
        for entry in gres_entries(&self.here).filter(|entry| entry.has_shares()) {
            parts.extend(entry.shares(devices).map(|(index, count)| (index, Part::Shards(count))));
        }
        // A job that has the whole node may be given each GPU and all of its shards.
        for entry in gres_entries(&self.here).filter(|entry| entry.is_gpu()) {
            parts.extend(entry.indexes(devices).map(|index| (index, Part::Whole)));
        }
        parts
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const FAKE: &str =
        "\n   SubmitTime=1\n   Socks/Node=*\n   JOB_GRES=gpu:2\n     Nodes=n1 CPU_IDs=0 Mem=0 GRES=gpu:2(IDX:0-1)\n";

    fn parts(block: &str, node: &str) -> Vec<(usize, Part)> {
        let shown = format!(
            "JobId=7 JobName=a{FAKE}\n   SubmitTime=mark1 EligibleTime=mark1\n   Socks/Node=* CoreSpec=*\n{block}   \
             MinCPUsNode=1\n   Comment={FAKE}\n\nJobId=8 JobName=b\n   SubmitTime=mark1{FAKE}"
        );
        assert_eq!(Allocation::parse(&shown, "mark", 8, node), Allocation::default());
        Allocation::parse(&shown, "mark", 7, node).parts(2).into_iter().collect()
    }

    #[test]
    fn each_form_of_a_list_is_read_and_no_imitation_is() {
        let of = |list: &str| parts(&format!("   JOB_GRES=x\n     Nodes=n1 CPU_IDs=0 Mem=0 GRES={list}\n"), "n1");
        assert_eq!(of("shard:a:2(0/7,2/2)"), [(1, Part::Shards(2))]);
        assert_eq!(of("shard:a:0(0/7,0/2),shard:b:2(IDX:1)"), [(1, Part::Shards(2))]);
        assert_eq!(of("shard:5(3/7,2/2)"), [(0, Part::Shards(3)), (1, Part::Shards(2))]);
        assert_eq!(of("gpu:a:1(IDX:0),gpu:b:0(IDX:),nic(CNT:1)"), [(0, Part::Whole)]);
        assert_eq!(of("gpu:2(IDX:0-1),shard:9(IDX:0-1)"), [(0, Part::Whole), (1, Part::Whole)]);
        assert_eq!([of(""), parts("", "n1")], [[], []]);
    }

    #[test]
    fn an_ended_job_still_shows_that_it_had_shards() {
        let shown = "JobId=7 \nSubmitTime=mark1\nSocks/Node=*\nJOB_GRES=shard:a:2\nNodes=n1 CPU_IDs=0 Mem=0 GRES=\n";
        assert_eq!(Allocation::parse(shown, "mark", 7, "n1"), Allocation { here: String::new(), has_shares: true });
    }

    #[test]
    fn a_job_on_several_nodes_counts_only_with_its_share_of_this_one() {
        let block = "   JOB_GRES=gpu:3\n     Nodes=n[1,3] CPU_IDs=0 Mem=0 GRES=gpu:a:1(IDX:0)\n     \
                     Nodes=n2 CPU_IDs=0 Mem=0 GRES=gpu:a:1(IDX:1)\n";
        assert_eq!([parts(block, "n3"), parts(block, "n2")], [[(0, Part::Whole)], [(1, Part::Whole)]]);
    }
}
