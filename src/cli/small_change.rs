//! `migctl reapply`, `undo`, `add` and `remove`.

use std::time::Duration;

use clap::Args;

use super::apply::run_job;
use super::preview;
use super::request::{ChangeArgs, GpuArgs, parse_duration};
use crate::model::{Fault, GpuRef, InstanceName, NewDevice, Request, SmallChange};
use crate::terminal::job::{self, JobError};
use crate::terminal::reply::Reply;
use crate::terminal::session::Session;

/// The flags that all four take.
#[derive(Args)]
pub struct JobArgs {
    /// Show the plan, and change nothing
    #[arg(short = 'n', long)]
    dry_run: bool,
    /// Refuse unless the plan still has this digest, as --dry-run printed it
    #[arg(long, value_name = "DIGEST")]
    expect_plan: Option<String>,
    /// Wait this long for the processes, leases, pods and Slurm jobs that are in the way
    #[arg(long, value_name = "DURATION", value_parser = parse_duration)]
    wait_idle: Option<Duration>,
    #[command(flatten)]
    change: ChangeArgs,
}

#[derive(clap::Subcommand)]
pub enum Command {
    /// Add one MIG device, and touch no other
    ///
    /// It goes on the first GPU that has room: of those named, or else of the managed ones that have MIG on. What that
    /// GPU then holds is saved. Where there is no room, the refusal says what would fit.
    #[command(after_help = "\
Examples:
  migctl add 1g --gpu 1                 One more 1g on GPU 1
  migctl add 3g.40gb --dry-run          See where it would go")]
    Add {
        /// The device's profile, such as 1g, 3g.40gb or 1c.3g.40gb, or its least memory, such as 20gb
        profile: NewDevice,
        #[command(flatten)]
        only: GpuArgs,
        #[command(flatten)]
        job: JobArgs,
    },
    /// Remove one MIG device, and touch no other
    ///
    /// Of several with that profile, one that nobody holds goes. What its GPU then holds is saved.
    #[command(after_help = "\
Examples:
  migctl remove 1g --gpu 1              One 1g fewer on GPU 1
  migctl remove \"$CUDA_VISIBLE_DEVICES\"   That very device, by its UUID")]
    Remove {
        /// The device's profile, or its UUID as `migctl status` lists it
        #[arg(value_name = "PROFILE|UUID")]
        device: InstanceName,
        #[command(flatten)]
        only: GpuArgs,
        #[command(flatten)]
        job: JobArgs,
    },
    /// Return to the instances and the saved layout from before the last change
    ///
    /// The instances come back at their old places. An undo is a change too, so a second one redoes the first.
    #[command(after_help = "\
Examples:
  migctl undo --dry-run                 See what would come back
  migctl undo")]
    Undo {
        #[command(flatten)]
        job: JobArgs,
    },
    /// Bring each GPU back to its own saved layout
    ///
    /// Also tries again the units that failed after an earlier job. It needs no layout file, and no name.
    #[command(after_help = "\
Examples:
  migctl reapply --dry-run              See what differs from the saved layout
  migctl reapply                        Mend that on every GPU
  migctl reapply --gpu 3                Or on one")]
    Reapply {
        #[command(flatten)]
        only: GpuArgs,
        #[command(flatten)]
        job: JobArgs,
    },
}

impl Command {
    pub async fn run(self, session: &Session<'_>) -> Result<Reply, Fault> {
        match self {
            Self::Add { profile, only, job } => run(session, SmallChange::Add(profile), only.gpus(), job).await,
            Self::Remove { device, only, job } => run(session, SmallChange::Remove(device), only.gpus(), job).await,
            Self::Undo { job } => run(session, SmallChange::Undo, Vec::new(), job).await,
            Self::Reapply { only, job } => run(session, SmallChange::Reapply, only.gpus(), job).await,
        }
    }
}

async fn run(session: &Session<'_>, change: SmallChange, gpus: Vec<GpuRef>, args: JobArgs) -> Result<Reply, Fault> {
    let JobArgs { expect_plan, wait_idle, .. } = args;
    let request = args.change.onto(Request { gpus, expect_plan, wait_idle, ..Request::small(change) });
    if args.dry_run {
        return preview::show(session, &request).await;
    }
    let client = session.client().await?;
    Ok(run_job(session, &*client, &request).await.map_or_else(JobError::reply, |report| job::reply(&report)))
}
