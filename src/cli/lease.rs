//! `migctl run`, `acquire`, `release`, `extend` and `leases`.

use std::ffi::OsString;
use std::time::Duration;

use clap::Args;
use serde_json::json;

use super::exec::{self, become_command};
use super::request::{GpuArgs, parse_duration};
use crate::api::Endpoint;
use crate::model::{self, Demand, Fault, FaultKind, Grant, Lease, LeaseName, LeaseRequest};
use crate::terminal::password::PasswordAgent;
use crate::terminal::reply::{Reply, tell};
use crate::terminal::session::Session;
use crate::terminal::view;

#[derive(Args)]
struct LeaseArgs {
    /// A profile such as 1g.10gb or 3g; a size, as 20gb in profile names or 20GiB of real memory; several, as 1g:2 or
    /// 3g,1g; or whole GPUs, as gpu or gpu:2
    profile: Demand,
    #[command(flatten)]
    only: GpuArgs,
    /// Queue for up to this long, or forever, if there is no room or the quota is used up
    #[arg(long, value_name = "DURATION", value_parser = |text: &str| model::parse_wait(text).map_err(|it| it.to_string()))]
    wait: Option<Duration>,
    /// Give the lease /run/migd/leases/NAME.env and the CDI device nvidia.com/migd=NAME
    #[arg(long)]
    name: Option<LeaseName>,
    /// How long the lease lasts, if nothing ends it sooner
    #[arg(long = "for", value_name = "DURATION", value_parser = parse_duration)]
    duration: Option<Duration>,
}

#[derive(Args)]
#[command(after_help = "\
Examples:
  migctl run 20gb -- python train.py
  migctl run gpu:2 --wait forever -- torchrun --nproc-per-node 2 train.py
  migctl run 1g

Exit status:
  125  There is no lease; the message says why
  126  The command cannot be executed
  127  The command is not found
  Any other is the command's own.")]
#[command(override_usage = "migctl run [OPTIONS] <PROFILE> [-- <COMMAND>...]")]
pub struct RunArgs {
    #[command(flatten)]
    lease: LeaseArgs,
    /// The command and its arguments; the default is $SHELL
    #[arg(trailing_var_arg = true, value_hint = clap::ValueHint::CommandWithArguments)]
    command: Vec<OsString>,
}

#[derive(Args)]
#[command(after_help = "\
Examples:
  migctl acquire 3g --name infer
  migctl acquire 20gb --for 4h --wait 10m")]
pub struct AcquireArgs {
    #[command(flatten)]
    lease: LeaseArgs,
    /// Make this user the owner, under that user's limits. You need the right to apply layouts
    #[arg(long, value_hint = clap::ValueHint::Username)]
    user: Option<String>,
}

#[derive(Args)]
#[command(after_help = "Examples:\n  migctl release infer\n  migctl release 12 --force")]
pub struct ReleaseArgs {
    /// The name or the id of a lease, or of a waiting request
    #[arg(value_name = "NAME|ID")]
    lease: String,
    /// Stop the lease's work: SIGTERM now, and SIGKILL after the `grace` setting
    #[arg(long)]
    force: bool,
}

#[derive(Args)]
#[command(after_help = "Examples:\n  migctl extend 12 4h")]
pub struct ExtendArgs {
    /// The lease's name or id
    #[arg(value_name = "NAME|ID")]
    lease: String,
    /// How long it is to last from now, within the `max-time` setting
    #[arg(value_parser = parse_duration_with_unit)]
    duration: Duration,
}

/// Refuses a bare number, which as seconds would cut a lease short that was meant to get hours.
fn parse_duration_with_unit(text: &str) -> Result<Duration, String> {
    match text.trim().parse::<u64>() {
        Ok(number) => Err(format!("expected a unit, as in {number}h or {number}m")),
        Err(_) => parse_duration(text),
    }
}

impl LeaseArgs {
    fn request(self) -> LeaseRequest {
        let Self { profile, only, wait, name, duration } = self;
        LeaseRequest { gpus: only.gpus(), wait: wait.unwrap_or_default(), name, duration, ..LeaseRequest::new(profile) }
    }
}

/// Leases devices for this process, and becomes the command. It returns only on a failure.
pub async fn run(session: &Session<'_>, RunArgs { lease, mut command }: RunArgs) -> Reply {
    if matches!(session.endpoint, Endpoint::Direct { .. }) {
        let message = "only the daemon can tell when a command has ended; leave out --direct, or use `migctl acquire`";
        return exec::refusal(&Fault::new(FaultKind::InvalidArgs, message));
    }
    match obtain(session, &LeaseRequest { bind: true, ..lease.request() }).await {
        Ok(lease) => {
            Reply::new(&(), "").warnings(&lease.warnings).send(false);
            if command.is_empty() {
                tell(&format!("This shell has lease {}: {}. Exit the shell to end it.", lease.id, lease.places()));
                command.push(std::env::var_os("SHELL").filter(|shell| !shell.is_empty()).unwrap_or("/bin/sh".into()));
            }
            become_command(&command, &Grant::of_lease(&lease))
        }
        Err(fault) => exec::refusal(&fault),
    }
}

pub async fn acquire(session: &Session<'_>, AcquireArgs { lease, user }: AcquireArgs) -> Result<Reply, Fault> {
    let lease = obtain(session, &LeaseRequest { user, ..lease.request() }).await?;
    Ok(Reply::new(&lease, view::leases::granted(&lease)).warnings(&lease.warnings))
}

pub async fn release(session: &Session<'_>, ReleaseArgs { lease, force }: ReleaseArgs) -> Result<Reply, Fault> {
    let client = session.client().await?;
    let before = client.leases().await.unwrap_or_default();
    with_password_if_refused(session, || client.release(&lease, force)).await?;
    let id = before.leases.iter().find(|it| it.is_called(&lease)).map(|it| it.id);
    let after = client.leases().await.unwrap_or_default().leases;
    let warnings: Vec<String> = after.into_iter().filter(|it| Some(it.id) == id).filter_map(|it| it.problem).collect();
    let text = match (id, warnings.is_empty()) {
        (None, _) if !before.waiting.is_empty() => format!("Removed request {lease} from the queue."),
        (_, true) => format!("Released lease {lease}."),
        (_, false) => format!("Released lease {lease}, but its instance has yet to go."),
    };
    Ok(Reply::new(&json!({ "result": "done", "warnings": warnings }), view::text::line(&text)).warnings(&warnings))
}

pub async fn extend(session: &Session<'_>, ExtendArgs { lease, duration }: ExtendArgs) -> Result<Reply, Fault> {
    let client = session.client().await?;
    let lease = with_password_if_refused(session, || client.extend(&lease, duration)).await?;
    Ok(Reply::new(&lease, view::leases::granted(&lease)))
}

pub async fn list(session: &Session<'_>, is_mine: bool) -> Result<Reply, Fault> {
    let (mut list, own) = (session.client().await?.leases().await?, rustix::process::geteuid().as_raw());
    list.leases.retain(|lease| !is_mine || lease.uid == own);
    list.waiting.retain(|request| !is_mine || request.uid == own);
    Ok(Reply::new(&list, view::leases::list(&list)))
}

/// Gets a lease, and shows its place in the queue meanwhile. Ctrl-C needs no handler, because the daemon removes the
/// request of a caller that has gone.
async fn obtain(session: &Session<'_>, request: &LeaseRequest) -> Result<Lease, Fault> {
    let show = |position: u32| {
        if !session.json {
            tell(&format!("Waiting for {}: number {position} in the queue. Ctrl-C leaves it.", request.demand));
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
