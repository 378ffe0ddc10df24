//! How long the driver's calls take.

use std::collections::BTreeMap;
use std::time::Instant;

use crate::model::{Step, Timing};

/// Seconds, by kind of call.
#[derive(Default)]
pub struct Timings(BTreeMap<&'static str, Vec<f64>>);

impl Timings {
    pub fn time<T>(&mut self, call: &'static str, work: impl FnOnce() -> T) -> T {
        self.time_as(work, |_| call)
    }

    /// Times a change. A refusal is timed apart, since it does none of the change's work.
    pub fn time_change<E>(&mut self, step: &Step, work: impl FnOnce() -> Result<(), E>) -> Result<(), E> {
        self.time_as(work, |result| match step {
            _ if result.is_err() => "refusal",
            Step::SetMode { .. } => "set-mode",
            Step::CreateInstance { .. } => "create-instance",
            Step::DestroyInstance { .. } => "destroy-instance",
            Step::CreateCompute { .. } => "create-compute",
            Step::DestroyCompute { .. } => "destroy-compute",
        })
    }

    fn time_as<T>(&mut self, work: impl FnOnce() -> T, call: impl FnOnce(&T) -> &'static str) -> T {
        let started = Instant::now();
        let result = work();
        self.0.entry(call(&result)).or_default().push(started.elapsed().as_secs_f64());
        result
    }

    pub fn summarize(self) -> Vec<Timing> {
        let summary = |(call, mut seconds): (&str, Vec<f64>)| {
            seconds.sort_by(f64::total_cmp);
            Some(Timing {
                call: call.to_owned(),
                count: seconds.len(),
                min_seconds: *seconds.first()?,
                median_seconds: *seconds.get(seconds.len() / 2)?,
                max_seconds: *seconds.last()?,
            })
        };
        self.0.into_iter().filter_map(summary).collect()
    }
}
