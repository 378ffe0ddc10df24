//! `migctl reapply`, `undo`, `add`, `remove`, `resize` and `maintenance`.

use std::time::Duration;

use clap::Args;

use super::apply::run_job;
use super::preview;
use super::request::{ChangeArgs, GpuArgs, parse_duration};
use crate::config::parse_binding;
use crate::model::{Change, Fault, FaultKind, GpuRef, InstanceName, NewDevice, Request, SmallChange};
use crate::terminal::job::{self, JobError};
use crate::terminal::reply::Reply;
use crate::terminal::session::Session;

/// The flags that every small change takes.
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
    /// migd picks the first GPU that has room, among those of --gpu, or else among the managed GPUs that have MIG on.
    /// It saves that GPU's new layout. If there is no room, it says what would fit.
    #[command(after_help = "\
Examples:
  migctl add 1g --gpu 1                 One more 1g on GPU 1
  migctl add 3g.40gb --dry-run          See where it would go
  migctl add 2g --name asr --unit model@asr")]
    Add {
        /// The device's profile, such as 1g, 3g.40gb or 1c.3g.40gb, or a minimum memory size, such as 20gb
        profile: NewDevice,
        /// Name the instance, which creates /run/migd/instances/NAME.env and the CDI device nvidia.com/migd=NAME
        #[arg(long)]
        name: Option<String>,
        /// Bind this service to it; may be given several times
        #[arg(long = "unit", value_name = "UNIT", requires = "name")]
        units: Vec<String>,
        #[command(flatten)]
        only: GpuArgs,
        #[command(flatten)]
        job: JobArgs,
    },
    /// Remove one MIG device, and touch no other
    ///
    /// Given a profile, migd picks a device that has no name and is not in use. If you remove a named instance, its
    /// services stop and stay down. migd saves the GPU's new layout.
    #[command(after_help = "\
Examples:
  migctl remove asr                     The instance of that name
  migctl remove 1g --gpu 1              One 1g fewer on GPU 1
  migctl remove \"$CUDA_VISIBLE_DEVICES\"   The device with this UUID")]
    Remove {
        /// The device's name, its profile, or its UUID as `migctl status` lists it
        #[arg(value_name = "NAME|PROFILE|UUID")]
        device: InstanceName,
        #[command(flatten)]
        only: GpuArgs,
        #[command(flatten)]
        job: JobArgs,
    },
    /// Give a named instance another profile, and touch no other
    ///
    /// Only that instance's services restart. If a running service then fails to start, migd restores the old instance.
    /// If there is no room, it says what would fit.
    #[command(after_help = "\
Examples:
  migctl resize chat 4g --dry-run       See what would stop
  migctl resize chat 4g")]
    Resize {
        /// The instance's name, as `migctl status` lists it
        name: String,
        /// Its new profile, such as 4g or 3g.40gb, or a minimum memory size, such as 40gb
        profile: NewDevice,
        #[command(flatten)]
        job: JobArgs,
    },
    /// Stop the GPUs' services for a while, such as for a driver upgrade
    #[command(subcommand)]
    #[command(after_help = "\
Examples:
  migctl maintenance begin --reason 'driver upgrade'
  migctl maintenance end")]
    Maintenance(MaintenanceCommand),
    /// Return to the instances and the saved layout from before the last change
    ///
    /// migd recreates the instances at their old placements. A second undo reverses the first.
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
    /// Also restarts the units that failed after an earlier job. It needs no layout file or name.
    #[command(after_help = "\
Examples:
  migctl reapply --dry-run              See what differs from the saved layout
  migctl reapply                        Repair every GPU
  migctl reapply --gpu 3                Repair one GPU")]
    Reapply {
        #[command(flatten)]
        only: GpuArgs,
        #[command(flatten)]
        job: JobArgs,
    },
}

#[derive(clap::Subcommand)]
pub enum MaintenanceCommand {
    /// Stop the services on these GPUs; without --gpu, stop the clients too
    ///
    /// They stay down across reboots. Those GPUs get no repairs and no new leases. An apply still works, and starts no
    /// unit there.
    #[command(after_help = "Examples:\n  migctl maintenance begin --gpu 3 --reason 'Xid 94'")]
    Begin {
        #[command(flatten)]
        only: GpuArgs,
        /// The reason, which `migctl status` shows
        #[arg(long, value_name = "TEXT", default_value = "", hide_default_value = true)]
        reason: String,
        /// Go ahead although kubelet or Slurm has work on the node, or cannot be asked
        #[arg(long)]
        force: bool,
    },
    /// Reapply the saved layout, and start what maintenance has stopped
    #[command(after_help = "Examples:\n  migctl maintenance end && migctl wait --serving")]
    End,
}

impl Command {
    pub async fn run(self, session: &Session<'_>) -> Result<Reply, Fault> {
        match self {
            Self::Add { profile, name, units, only, job } => {
                let binding = name.map(|name| parse_binding(&name, &units)).transpose();
                let binding = binding.map_err(|message| Fault::new(FaultKind::InvalidArgs, message))?;
                run(session, SmallChange::Add(profile, binding), only.gpus(), job).await
            }
            Self::Resize { name, profile, job } => {
                run(session, SmallChange::Resize(name, profile), Vec::new(), job).await
            }
            Self::Maintenance(MaintenanceCommand::Begin { only, reason, force }) => {
                submit(session, &Request { gpus: only.gpus(), force, ..Change::BeginMaintenance(reason).into() }).await
            }
            Self::Maintenance(MaintenanceCommand::End) => {
                submit(session, &Request::small(SmallChange::EndMaintenance)).await
            }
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
    submit(session, &request).await
}

async fn submit(session: &Session<'_>, request: &Request) -> Result<Reply, Fault> {
    let client = session.client().await?;
    Ok(run_job(session, &*client, request).await.map_or_else(JobError::reply, |report| job::reply(&report)))
}
