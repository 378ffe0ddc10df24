//! `migctl run`, `acquire`, `release` and `leases`.

use std::ffi::OsString;
use std::time::Duration;

use clap::Args;
use serde_json::json;

use super::exec::{self, become_command};
use super::request::{GpuArgs, parse_duration};
use crate::api::Endpoint;
use crate::model::{Fault, FaultKind, Grant, Lease, LeaseName, LeaseProfile, LeaseRequest, LeaseState};
use crate::terminal::password::PasswordAgent;
use crate::terminal::reply::{Reply, tell};
use crate::terminal::session::Session;
use crate::terminal::view;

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
    if matches!(session.endpoint, Endpoint::Direct { .. }) {
        let message = "only the daemon can tell when a command has ended; leave out --direct, or use `migctl acquire`";
        return exec::refusal(&Fault::new(FaultKind::InvalidArgs, message));
    }
    match obtain(session, &LeaseRequest { bind: true, ..instance.request() }).await {
        Ok(lease) => {
            Reply::new(&(), "").warnings(&lease.warnings).send(false);
            become_command(&command, &Grant::of_lease(&lease))
        }
        Err(fault) => exec::refusal(&fault),
    }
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
    with_password_if_refused(session, || client.release(lease)).await?;
    let problem = find().await.filter(|left| left.state == LeaseState::Releasing).and_then(|left| left.problem);
    let rest = if problem.is_some() { ", but its instance has yet to go" } else { "" };
    let warnings: Vec<String> = problem.into_iter().collect();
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
