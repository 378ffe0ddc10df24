//! The files of `migctl usage`: one for each day in UTC, with what each lease used on that day.
//!
//! A day that is over also has a summary with one line for each user, so that a year adds up quickly.

use std::collections::BTreeSet;
use std::path::PathBuf;

use serde::{Deserialize, Serialize};

use super::error::StoreError;
use super::files::Store;
use super::format::Format;

/// One lease's use of its devices for a time, or the sum of several of one user's.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Charge {
    /// The lease's id, or 0 in a sum.
    pub lease: u64,
    pub user: String,
    pub from_usec: u64,
    pub to_usec: u64,
    /// The share in parts of a GPU, times the microseconds.
    pub amount: u64,
    /// How many leases began, and for how long they had waited in all.
    pub leases: u64,
    pub waited_usec: u64,
}

/// A day's charges, or their summary.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct UsageDay {
    pub charges: Vec<Charge>,
}

/// One of a day's two files. Days count from 1970.
#[derive(Debug, Clone, Copy)]
pub enum UsageFile {
    Charges(u64),
    Summary(u64),
}

impl Format for UsageDay {
    const FILE: &str = "usage";
    const VERSION: u32 = 1;
}

impl Store {
    /// The days that have charges, and those that have a summary.
    pub fn usage_days(&self) -> (BTreeSet<u64>, BTreeSet<u64>) {
        let files = self.files_in(&self.state_path::<UsageDay>());
        let with = |ending: &str| {
            files.iter().filter_map(|path| path.file_name()?.to_str()?.strip_suffix(ending)?.parse().ok()).collect()
        };
        (with(".json"), with(".summary.json"))
    }

    pub fn usage(&self, file: UsageFile) -> Result<Option<UsageDay>, StoreError> {
        self.read_file(&self.usage_path(file))
    }

    pub fn save_usage(&self, file: UsageFile, day: &UsageDay) -> Result<(), StoreError> {
        self.write_file(&self.usage_path(file), day)
    }

    pub fn remove_usage(&self, file: UsageFile) -> Result<(), StoreError> {
        self.remove_file::<UsageDay>(&self.usage_path(file))
    }

    fn usage_path(&self, file: UsageFile) -> PathBuf {
        self.state_path::<UsageDay>().join(match file {
            UsageFile::Charges(day) => format!("{day}.json"),
            UsageFile::Summary(day) => format!("{day}.summary.json"),
        })
    }
}
