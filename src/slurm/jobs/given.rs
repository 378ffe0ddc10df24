//! What the prolog has given a job. The file is there from before the job's first lease until after its last.

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use serde::{Deserialize, Serialize};

use crate::model::Fault;
use crate::slurm::memory::write_json;

const FOLDER: &str = "/run/migd/slurm/jobs";
const VERSION: u32 = 1;
const UNFINISHED: &str = "its prolog did not finish";

/// A job's devices on this node. Its tasks read them here, so that they start while the daemon is down.
#[derive(Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Given {
    version: u32,
    /// From Slurm's number for a GPU to the UUIDs that the job has there.
    pub uuids: BTreeMap<usize, Vec<String>>,
    /// Why the job has no devices, if it has none.
    pub problem: Option<String>,
}

impl Given {
    pub fn devices(uuids: BTreeMap<usize, Vec<String>>) -> Self {
        Self { version: VERSION, uuids, problem: None }
    }

    pub fn nothing(problem: &str) -> Self {
        Self { problem: Some(problem.to_owned()), ..Self::devices(BTreeMap::new()) }
    }

    /// What stands for a job while its prolog runs.
    pub fn unfinished() -> Self {
        Self::nothing(UNFINISHED)
    }

    pub fn load(job: u32) -> Option<Self> {
        Self::parse(&fs::read(path(job)).ok()?)
    }

    fn parse(bytes: &[u8]) -> Option<Self> {
        serde_json::from_slice(bytes).ok().filter(|given: &Self| given.version <= VERSION)
    }

    pub fn save(&self, job: u32) -> Result<(), Fault> {
        write_json(&path(job), self)
    }

    pub fn exists(job: u32) -> bool {
        path(job).exists()
    }

    /// A file that cannot be removed is tried again by the next sweep.
    pub fn forget(job: u32) {
        let _ = fs::remove_file(path(job));
    }

    /// The jobs whose files were written before this time.
    pub fn jobs_before(time: SystemTime) -> Vec<u32> {
        let is_older = |file: &fs::DirEntry| file.metadata().and_then(|it| it.modified()).is_ok_and(|it| it < time);
        let files = fs::read_dir(FOLDER).into_iter().flatten().flatten().filter(is_older);
        files.filter_map(|file| file.file_name().to_str()?.strip_suffix(".json")?.parse().ok()).collect()
    }
}

fn path(job: u32) -> PathBuf {
    Path::new(FOLDER).join(format!("{job}.json"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn version_1_is_read() {
        let given = Given::parse(include_bytes!("../../../tests/fixtures/formats/v1/slurm/job.json"));
        assert_eq!(given, Some(Given::devices([(1, vec!["MIG-a".to_owned(), "MIG-b".to_owned()])].into())));
    }
}
