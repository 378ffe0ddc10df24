//! A running job on standard error: a live bar on a terminal, and a line for each phase elsewhere.

use std::sync::{Mutex, PoisonError};
use std::time::Duration;

use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};

use super::reply::tell;
use super::view::text;
use crate::model::{Phase, Progress};

const BAR_STEPS: u64 = 1000;
const REDRAW_INTERVAL: Duration = Duration::from_millis(100);
const TEMPLATE: &str = "{spinner:.cyan} {prefix:13.bold} [{bar:16.cyan}] {elapsed:>3} {wide_msg}";

pub struct Meter {
    bar: ProgressBar,
    quiet: bool,
    last_phase: Mutex<Option<Phase>>,
}

impl Meter {
    pub fn new(quiet: bool) -> Self {
        let style = ProgressStyle::with_template(TEMPLATE).unwrap_or_else(|_| ProgressStyle::default_bar());
        let bar = ProgressBar::new(BAR_STEPS).with_style(style.progress_chars("=> ").tick_chars("-\\|/ "));
        Self { bar: bar.with_finish(ProgressFinish::AndClear), quiet, last_phase: Mutex::new(None) }
    }

    pub fn show(&self, progress: &Progress) {
        if self.quiet || progress.phase == Phase::Done {
            return;
        }
        let activity = text::line(&progress.activity);
        let previous = self.last_phase.lock().unwrap_or_else(PoisonError::into_inner).replace(progress.phase);
        if !self.bar.is_hidden() {
            self.bar.set_prefix(progress.phase.as_str());
            self.bar.set_message(activity);
            self.bar.set_position((progress.fraction * BAR_STEPS as f64) as u64);
            if previous.is_none() {
                self.bar.enable_steady_tick(REDRAW_INTERVAL);
            }
        } else if previous != Some(progress.phase) && progress.phase != Phase::Plan {
            tell(format!("job {}: {:13} {activity}", progress.id, progress.phase).trim_end());
        }
    }

    pub fn say(&self, line: &str) {
        if !self.quiet {
            self.bar.suspend(|| tell(line));
        }
    }
}
