//! `migd --slurm STEP`, which the Slurm units run.

use std::path::Path;
use std::process::ExitCode;
use std::sync::Arc;

use clap::ValueEnum;

use super::wiring;
use crate::engine::Engine;
use crate::host::Standalone;
use crate::model::{Fault, Settings, SlurmQuestion};
use crate::slurm;
use crate::store::Paths;

#[derive(Clone, Copy, ValueEnum)]
pub enum Step {
    Read,
    Check,
    Drain,
    Update,
    Follow,
    Admit,
}

pub async fn run(step: Step) -> Result<ExitCode, Fault> {
    // It only reads, and does so itself: the daemon may be waiting for this very step, or be down.
    let root = Path::new("/");
    let parts = wiring::real(root, Paths::under(root), Arc::new(Standalone), Settings::default());
    let engine = Engine::new(parts, Box::new(drop));
    match step {
        Step::Read => slurm::answer(SlurmQuestion::Read, &engine).await?,
        Step::Check => slurm::answer(SlurmQuestion::Check, &engine).await?,
        Step::Drain => slurm::answer(SlurmQuestion::Drain, &engine).await?,
        Step::Update => slurm::answer(SlurmQuestion::Update, &engine).await?,
        Step::Follow => slurm::follow(&engine).await?,
        Step::Admit if slurm::admit(&engine).await? => {}
        Step::Admit => return Ok(ExitCode::FAILURE),
    }
    Ok(ExitCode::SUCCESS)
}
