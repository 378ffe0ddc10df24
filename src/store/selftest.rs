//! A self-test's findings, as the history stores them.

use serde::{Deserialize, Serialize};

use crate::model::{Check, SelfTest, Timing};

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct StoredSelfTest {
    /// The check, the GPU's index, whether it passed, and the detail.
    checks: Vec<(String, u32, bool, String)>,
    /// The call, the count, and the least, median and most seconds.
    timings: Vec<(String, usize, [f64; 3])>,
}

impl From<SelfTest> for StoredSelfTest {
    fn from(SelfTest { checks, timings }: SelfTest) -> Self {
        let timing = |it: Timing| (it.call, it.count, [it.min_seconds, it.median_seconds, it.max_seconds]);
        Self {
            checks: checks.into_iter().map(|it| (it.check, it.gpu, it.passed, it.detail)).collect(),
            timings: timings.into_iter().map(timing).collect(),
        }
    }
}

impl From<StoredSelfTest> for SelfTest {
    fn from(StoredSelfTest { checks, timings }: StoredSelfTest) -> Self {
        let timing = |(call, count, [min_seconds, median_seconds, max_seconds]): (_, _, [f64; 3])| Timing {
            call,
            count,
            min_seconds,
            median_seconds,
            max_seconds,
        };
        Self {
            checks: checks
                .into_iter()
                .map(|(check, gpu, passed, detail)| Check { check, gpu, passed, detail })
                .collect(),
            timings: timings.into_iter().map(timing).collect(),
        }
    }
}
