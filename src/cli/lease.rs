//! `migctl run`, `acquire`, `release` and `leases`.

use std::ffi::OsString;
use std::io::ErrorKind;
use std::os::unix::process::CommandExt;
use std::process::Command;
use std::time::Duration;

use clap::Args;
use serde_json::json;

use super::request::{GpuArgs, parse_duration};
use crate::api::Endpoint;
use crate::model::{Fault, FaultKind, Lease, LeaseName, LeaseProfile, LeaseRequest, LeaseState};
use crate::publish::NamedDevices;
use crate::terminal::password::PasswordAgent;
use crate::terminal::reply::{Reply, tell};
use crate::terminal::session::Session;
use crate::terminal::view;

/// The exit code of a `run` that got no lease. It leaves every other exit code to its command, as `env` does.
pub const EXIT_RUN_FAILED: u8 = 125;
const EXIT_CANNOT_EXECUTE: u8 = 126;
const EXIT_NOT_FOUND: u8 = 127;

#[derive(Args)]
struct InstanceArgs {
    /// A profile such as 1g.10gb or 3g, or a size: 20gb as in profile names, or 20GiB of real memory
    profile: LeaseProfile,
    #[command(flatten)]
    only: GpuArgs,
    /// Queue for up to this long if there is no room
    #[arg(long, value_name = "DURATION", value_parser = parse_duration)]
    wait: Option<Duration>,
}

#[derive(Args)]
#[command(after_help = "\
Examples:
  migctl run 20gb -- python train.py
  migctl run 7g --wait 2h -- ./benchmark

Exit status:
  125  There is no lease; the message says why
  126  The command cannot be executed
  127  The command is not found
  Any other is the command's own.")]
#[command(override_usage = "migctl run [OPTIONS] <PROFILE> -- <COMMAND>...")]
pub struct RunArgs {
    #[command(flatten)]
    instance: InstanceArgs,
    /// The command and its arguments
    #[arg(required = true, trailing_var_arg = true, value_hint = clap::ValueHint::CommandWithArguments)]
    command: Vec<OsString>,
}

#[derive(Args)]
#[command(after_help = "\
Examples:
  migctl acquire 3g --name infer
  migctl acquire 20gb --for 4h --wait 10m")]
pub struct AcquireArgs {
    #[command(flatten)]
    instance: InstanceArgs,
    /// Gives it /run/migd/leases/NAME.env and the CDI device nvidia.com/migd=NAME
    #[arg(long)]
    name: Option<LeaseName>,
    /// End it after this long
    #[arg(long = "for", value_name = "DURATION", value_parser = parse_duration)]
    duration: Option<Duration>,
}

impl InstanceArgs {
    fn request(self) -> LeaseRequest {
        LeaseRequest { gpus: self.only.gpus(), wait: self.wait.unwrap_or_default(), ..LeaseRequest::new(self.profile) }
    }
}

/// Leases an instance for this process, and becomes the command. It returns only on a failure.
pub async fn run(session: &Session<'_>, RunArgs { instance, command }: RunArgs) -> Reply {
    let failure = |fault: Fault, code| Reply::failure(&fault).code(code);
    let Some((program, arguments)) = command.split_first() else {
        return failure(Fault::new(FaultKind::InvalidArgs, "name a command after --"), EXIT_RUN_FAILED);
    };
    if matches!(session.endpoint, Endpoint::Direct { .. }) {
        let message = "only the daemon can tell when a command has ended; leave out --direct, or use `migctl acquire`";
        return failure(Fault::new(FaultKind::InvalidArgs, message), EXIT_RUN_FAILED);
    }
    let lease = match obtain(session, &LeaseRequest { bind: true, ..instance.request() }).await {
        Ok(lease) => lease,
        Err(fault) => return failure(fault, EXIT_RUN_FAILED),
    };
    Reply::new(&(), "").warnings(&lease.warnings).send(false);
    let error = Command::new(program).args(arguments).envs(NamedDevices::of_lease(&lease).variables()).exec();
    let (code, next) = match error.kind() {
        ErrorKind::NotFound => (EXIT_NOT_FOUND, "check its name and PATH"),
        _ => (EXIT_CANNOT_EXECUTE, "check that it is an executable file"),
    };
    failure(Fault::new(FaultKind::InvalidArgs, format!("cannot run {program:?}: {error}; {next}")), code)
}

pub async fn acquire(
    session: &Session<'_>,
    AcquireArgs { instance, name, duration }: AcquireArgs,
) -> Result<Reply, Fault> {
    let lease = obtain(session, &LeaseRequest { name, duration, ..instance.request() }).await?;
    Ok(Reply::new(&lease, view::leases::granted(&lease)).warnings(&lease.warnings))
}

pub async fn release(session: &Session<'_>, lease: &str) -> Result<Reply, Fault> {
    let client = session.client().await?;
    let find = async || client.leases().await.unwrap_or_default().leases.into_iter().find(|it| it.is_called(lease));
    let holder = find().await.filter(|held| held.state == LeaseState::Active).and_then(|held| held.pid);
    with_password_if_refused(session, || client.release(lease)).await?;
    let problem = find().await.filter(|left| left.state == LeaseState::Releasing).and_then(|left| left.problem);
    let rest = if problem.is_some() { ", but its instance has yet to go" } else { "" };
    let orphan = holder.map(|pid| format!("PID {pid} still runs, and the UUID that it was given is no longer its own"));
    let warnings: Vec<String> = problem.into_iter().chain(orphan).collect();
    let text = view::text::line(&format!("Released lease {lease}{rest}."));
    Ok(Reply::new(&json!({ "result": "done", "warnings": warnings }), text).warnings(&warnings))
}

pub async fn list(session: &Session<'_>) -> Result<Reply, Fault> {
    let list = session.client().await?.leases().await?;
    Ok(Reply::new(&list, view::leases::list(&list)))
}

/// Gets a lease, and shows its place in the queue meanwhile. Ctrl-C needs no handler: a caller that has gone leaves the
/// queue.
async fn obtain(session: &Session<'_>, request: &LeaseRequest) -> Result<Lease, Fault> {
    let show = |position: u32| {
        if !session.json {
            tell(&format!("Waiting for {}: number {position} in the queue. Ctrl-C leaves it.", request.profile));
        }
    };
    let client = session.client().await?;
    with_password_if_refused(session, || client.acquire(request, &show)).await
}

/// Makes a call, and once more with a password agent if it is refused. Few of these calls need a password, and starting
/// its agent would delay them all.
async fn with_password_if_refused<T, F>(session: &Session<'_>, call: impl Fn() -> F) -> Result<T, Fault>
where
    F: Future<Output = Result<T, Fault>>,
{
    match call().await {
        Err(fault) if fault.kind == FaultKind::AccessDenied => match PasswordAgent::start(&session.endpoint).await {
            Some(_agent) => call().await,
            None => Err(fault),
        },
        answer => answer,
    }
}
