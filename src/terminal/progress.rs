//! A running job on standard error: a live bar on a terminal, and a line for each phase elsewhere.

use std::mem;
use std::sync::{Mutex, PoisonError};
use std::time::Duration;

use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};

use super::reply::tell;
use super::view::text;
use crate::model::{Phase, Progress};

const BAR_STEPS: u64 = 1000;
const REDRAW_INTERVAL: Duration = Duration::from_millis(100);
const TEMPLATE: &str = "{spinner:.cyan} {prefix:13.bold} [{bar:16.cyan}] {elapsed:>3} {wide_msg}";

/// The display of one job's progress.
pub struct Meter {
    bar: ProgressBar,
    quiet: bool,
    last_line: Mutex<String>,
}

impl Meter {
    pub fn new(quiet: bool) -> Self {
        let style = ProgressStyle::with_template(TEMPLATE).unwrap_or_else(|_| ProgressStyle::default_bar());
        let bar = ProgressBar::new(BAR_STEPS).with_style(style.progress_chars("=> ").tick_chars("-\\|/ "));
        Self { bar: bar.with_finish(ProgressFinish::AndClear), quiet, last_line: Mutex::default() }
    }

    pub fn show(&self, progress: &Progress) {
        if self.quiet || progress.phase == Phase::Done {
            return;
        }
        let activity = text::line(&progress.activity);
        // A log needs no line for each driver call, but should say what a long wait is for.
        let line = match progress.phase {
            Phase::Before | Phase::WaitIdle if !activity.is_empty() => format!("job {}: {activity}", progress.id),
            phase => format!("job {}: {phase}", progress.id),
        };
        let previous = mem::replace(&mut *self.last_line.lock().unwrap_or_else(PoisonError::into_inner), line.clone());
        if !self.bar.is_hidden() {
            self.bar.set_prefix(progress.phase.into_str());
            self.bar.set_message(activity);
            self.bar.set_position((progress.fraction * BAR_STEPS as f64) as u64);
            if previous.is_empty() {
                self.bar.enable_steady_tick(REDRAW_INTERVAL);
            }
        } else if previous != line && progress.phase != Phase::Plan {
            tell(&line);
        }
    }

    pub fn say(&self, line: &str) {
        if !self.quiet {
            self.bar.suspend(|| tell(line));
        }
    }
}
