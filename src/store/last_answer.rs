//! `holders.json`, in the runtime folder: who had which device when the schedulers were last asked.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use super::error::StoreError;
use super::files::Store;
use super::format::Format;
use super::record::Record;
use crate::model::Allocations;

/// A scheduler's last answer. `status`, `top` and the metrics show it, so that readers put no load on a controller.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct LastAnswer {
    /// In microseconds since the Unix epoch.
    pub asked_usec: u64,
    pub allocated: Allocations,
}

/// The last answers by the scheduler's name.
pub type LastAnswers = BTreeMap<String, LastAnswer>;

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
struct AnswersFile {
    schedulers: LastAnswers,
}

impl Format for AnswersFile {
    const FILE: &str = "holders.json";
    const VERSION: u32 = 1;
}

impl Record for AnswersFile {}

impl Store {
    /// The last answers. A file that cannot be read counts as none, because no job relies on it.
    pub fn last_answers(&self) -> LastAnswers {
        self.record::<AnswersFile>().ok().flatten().unwrap_or_default().schedulers
    }

    pub fn set_last_answers(&self, schedulers: LastAnswers) -> Result<(), StoreError> {
        self.save_record(&AnswersFile { schedulers })
    }
}

#[cfg(test)]
mod tests {
    use std::fs;
    use std::sync::Arc;

    use super::*;
    use crate::model::Holder;
    use crate::store::{Paths, RealDisk};

    const FIXTURE: &str = include_str!("../../tests/fixtures/formats/v1/holders.json");

    #[test]
    fn the_fixture_is_what_is_written_and_read() {
        let root = tempfile::tempdir().unwrap();
        let store = Store::new(Arc::new(RealDisk), Paths::under(root.path()));
        let allocated = [("MIG-a".to_owned(), vec![Holder::Pod("pod lab/train".to_owned())])].into();
        let answers = LastAnswers::from([("kubelet".to_owned(), LastAnswer { asked_usec: 7, allocated })]);
        store.set_last_answers(answers.clone()).unwrap();
        assert_eq!(fs::read_to_string(root.path().join("run/migd/holders.json")).unwrap(), FIXTURE);
        assert_eq!(store.last_answers(), answers);
    }
}
