//! `migctl apply`.

use std::path::PathBuf;
use std::time::Duration;

use clap::Args;
use console::Term;

use super::preview;
use super::request::{ChangeArgs, LayoutArgs, parse_duration};
use crate::api::Client;
use crate::mig_parted::Hooks;
use crate::model::{Fault, JobReport, RebootPolicy, Request};
use crate::terminal::job::{self, JobError};
use crate::terminal::question::{confirm, is_attended};
use crate::terminal::reply::{Reply, tell};
use crate::terminal::session::Session;
use crate::terminal::view::text;

#[derive(Args)]
#[command(after_help = "\
Examples:
  migctl apply all-1g.10gb              Fill every GPU with one profile
  migctl apply 3g,1g:4 --gpu 0,1        Change two GPUs, leave the rest
  migctl apply -f site.yaml research    A layout from a file
  migctl apply all-1g --wait-idle 2h    Let running work finish first
  migctl apply all-disabled             Turn MIG off")]
pub struct ApplyArgs {
    #[command(flatten)]
    layout: LayoutArgs,
    #[command(flatten)]
    change: ChangeArgs,
    /// Show the plan, and change nothing, as `migctl plan` does
    #[arg(short = 'n', long)]
    dry_run: bool,
    /// Refuse unless the plan still has this digest, as `migctl plan` printed it
    #[arg(long, value_name = "DIGEST")]
    expect_plan: Option<String>,
    /// Wait this long for the processes, leases, pods and Slurm jobs that are in the way
    #[arg(long, value_name = "DURATION", value_parser = parse_duration)]
    wait_idle: Option<Duration>,
    /// Run this nvidia-mig-parted hooks file around the change
    #[arg(short = 'k', long, value_name = "FILE")]
    hooks_file: Option<PathBuf>,
}

pub async fn run(session: &Session<'_>, args: ApplyArgs) -> Result<Reply, Fault> {
    let request = args.change.onto(args.layout.request()?);
    let request = Request { expect_plan: args.expect_plan, wait_idle: args.wait_idle, ..request };
    if args.dry_run {
        return preview::show(session, &request).await;
    }
    let hooks =
        Hooks::load(args.hooks_file.as_deref(), &session.endpoint)?.for_apply(args.layout.file.as_deref(), &request);
    let client = session.client().await?;
    Ok(hooks.around(&*client, &request, run_job(session, &*client, &request)).await.reply())
}

/// Runs a job. On a terminal it asks before any reboot.
pub async fn run_job(session: &Session<'_>, client: &dyn Client, request: &Request) -> Result<JobReport, JobError> {
    if is_attended(session) && request.reboot.is_none() {
        ask_before_reboot(session, client, request.clone()).await
    } else {
        job::run(session, client, request).await
    }
}

/// Runs a job, and asks before it reboots. It tries without a reboot first, so the question is put only when a reboot
/// is known to be needed.
async fn ask_before_reboot(
    session: &Session<'_>,
    client: &dyn Client,
    request: Request,
) -> Result<JobReport, JobError> {
    let report = job::run(session, client, &Request { reboot: Some(RebootPolicy::Never), ..request.clone() }).await?;
    if !report.reboot_helps {
        return Ok(report);
    }
    // The first job has checked the digest, and may have left a pending mode that changes it.
    let request = Request { expect_plan: None, ..request };
    let policy = client.plan(&request).await.map_or(RebootPolicy::Never, |plan| plan.reboot);
    if policy == RebootPolicy::Never || !confirm_reboot(&report, policy).await {
        return Ok(report);
    }
    job::run(session, client, &Request { reboot: Some(policy), ..request }).await
}

async fn confirm_reboot(report: &JobReport, policy: RebootPolicy) -> bool {
    if let Some(fault) = &report.error {
        tell(&text::hang(&text::lines(&fault.message), 0, &Term::stderr()));
    }
    let condition = if policy == RebootPolicy::Always { "even if work is running" } else { "if it is idle" };
    confirm(&format!("Reboot this host now, {condition}?")).await
}
