//! `migctl selftest`.

use std::time::Duration;

use clap::Args;

use super::request::parse_duration;
use crate::model::{Change, Fault, FaultKind, Remedy, Request, SelfTestOptions, join};
use crate::terminal::gpu_list::GpuList;
use crate::terminal::question::{confirm, is_attended};
use crate::terminal::reply::{Reply, tell};
use crate::terminal::session::Session;
use crate::terminal::{job, view};

#[derive(Args)]
#[command(after_help = "\
Examples:
  migctl selftest --gpu 0                      Show the plan, ask, and test
  migctl selftest --gpu 0,1 --mode --yes       Also turn MIG off and on
  migctl --simulate H100 selftest --gpu 0 -y   See a passing run")]
pub struct SelfTestArgs {
    /// The GPUs to test: indexes, ranges such as 0-3, PCI addresses or UUIDs, with commas between
    #[arg(long = "gpu", value_name = "GPUS", value_delimiter = ',', required = true)]
    gpus: Vec<GpuList>,
    /// Also test changes of the MIG mode on GPUs where MIG is on
    #[arg(long)]
    mode: bool,
    /// Do not ask for confirmation
    #[arg(short, long)]
    yes: bool,
    /// Wait this long for the processes, leases, pods and Slurm jobs that hold the GPUs
    #[arg(long, value_name = "DURATION", value_parser = parse_duration)]
    wait_idle: Option<Duration>,
}

pub async fn run(session: &Session<'_>, args: SelfTestArgs) -> Result<Reply, Fault> {
    let gpus = GpuList::merge(&args.gpus);
    if gpus.is_empty() {
        let message = "a self-test destroys instances, so list the GPUs to test, as in --gpu 0-7";
        return Err(Fault::new(FaultKind::InvalidArgs, message));
    }
    let change = Change::SelfTest(SelfTestOptions { mode: args.mode });
    let request = Request { gpus, wait_idle: args.wait_idle, ..change.into() };
    let client = session.client().await?;
    let plan = client.plan(&request).await?;
    // With --yes a busy GPU is the job's to refuse, so that the reply lists the blockers.
    if plan.refusal.is_none() && (plan.blockers.is_empty() || request.wait_idle.is_some()) {
        if !session.json {
            tell(view::selftest::intention(&plan).trim_end());
        }
        if !args.yes && !is_attended(session) {
            let message = "a self-test destroys and remakes the GPUs' instances; add --yes to go ahead";
            return Err(Fault::new(FaultKind::InvalidArgs, message));
        }
        if !args.yes && !confirm("Run the self-test?").await {
            return Err(Fault::new(FaultKind::InvalidArgs, "the self-test was declined, and nothing has changed"));
        }
    } else if !args.yes {
        if let Some(refusal) = plan.refusal {
            return Err(refusal);
        }
        let message = format!("in use by:\n  {}", join(&plan.blockers, "\n  "));
        return Err(Fault::new(FaultKind::InUse, message).advise(Remedy::AwaitIdle));
    }
    Ok(job::run(session, &*client, &request).await.map_or_else(job::JobError::reply, |report| job::reply(&report)))
}
