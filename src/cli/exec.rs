//! `migctl exec` and `env`, which give a command or a shell the devices of a name or of a lease.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::io::ErrorKind;
use std::os::unix::process::CommandExt;
use std::process::Command;

use clap::Args;

use crate::model::{Fault, FaultKind, Grant, Lease, LeaseState, NameStatus, Remedy, Status, join};
use crate::terminal::reply::Reply;
use crate::terminal::session::Session;

/// The exit code of a `run` or an `exec` that got no devices. Every other is left to its command, as with env(1).
pub const EXIT_NOT_STARTED: u8 = 125;
const EXIT_CANNOT_EXECUTE: u8 = 126;
const EXIT_NOT_FOUND: u8 = 127;

#[derive(Args)]
#[command(after_help = "\
Examples:
  migctl exec chat -- python benchmark.py
  migctl exec 12 -- nvidia-smi -L

Exit status:
  125  The instance cannot be had; the message says why
  126  The command cannot be executed
  127  The command is not found
  Any other is the command's own.")]
#[command(override_usage = "migctl exec [OPTIONS] <NAME|ID> -- <COMMAND>...")]
pub struct ExecArgs {
    /// A name from the layout, or a lease's name or id
    #[arg(value_name = "NAME|ID")]
    name: String,
    /// The command and its arguments
    #[arg(required = true, trailing_var_arg = true, value_hint = clap::ValueHint::CommandWithArguments)]
    command: Vec<OsString>,
}

/// Becomes the command. It returns only on a failure.
pub async fn exec(session: &Session<'_>, ExecArgs { name, command }: ExecArgs) -> Reply {
    match look_up(session, &name).await {
        Ok(grant) => become_command(&command, &grant),
        Err(fault) => refusal(&fault),
    }
}

pub async fn env(session: &Session<'_>, name: &str) -> Result<Reply, Fault> {
    let variables = look_up(session, name).await?.variables();
    let line = |(name, value): &(&str, String)| Ok(format!("export {name}={}\n", shlex::try_quote(value)?));
    let text: Result<String, shlex::QuoteError> = variables.iter().map(line).collect();
    let text = text.map_err(|error| Fault::new(FaultKind::Driver, format!("{error}; see `migctl status --json`")))?;
    Ok(Reply::new(&BTreeMap::from_iter(variables), text))
}

/// Replaces this process with a command that has these devices. It returns only on a failure.
pub fn become_command(command: &[OsString], grant: &Grant) -> Reply {
    let Some((program, arguments)) = command.split_first() else {
        return refusal(&Fault::new(FaultKind::InvalidArgs, "name a command after --"));
    };
    let error = Command::new(program).args(arguments).envs(grant.variables()).exec();
    let (code, next) = match error.kind() {
        ErrorKind::NotFound => (EXIT_NOT_FOUND, "check its name and PATH"),
        _ => (EXIT_CANNOT_EXECUTE, "check that it is an executable file"),
    };
    Reply::failure(&Fault::new(FaultKind::InvalidArgs, format!("cannot run {program:?}: {error}; {next}"))).code(code)
}

pub fn refusal(fault: &Fault) -> Reply {
    Reply::failure(fault).code(EXIT_NOT_STARTED)
}

async fn look_up(session: &Session<'_>, name: &str) -> Result<Grant, Fault> {
    let status = session.client().await?.status().await?;
    let leases = &status.leases.leases;
    if let Some(lease) = leases.iter().filter(|lease| !lease.has_ended()).find(|lease| lease.is_called(name)) {
        return of_lease(lease);
    }
    if let Some(named) = status.names.iter().find(|named| named.name == name) {
        return of_name(named, &status);
    }
    let own = leases
        .iter()
        .filter(|lease| is_ours(lease) && !lease.has_ended())
        .map(|it| it.name.clone().unwrap_or(it.id.to_string()));
    let known = join(status.names.iter().map(|named| named.name.clone()).chain(own), ", ");
    let next = match known.as_str() {
        "" => "name an instance in the layout, or lease one with `migctl acquire PROFILE --name NAME`".to_owned(),
        known => format!("choose from {known}"),
    };
    Err(Fault::new(FaultKind::NoLease, format!("there is no instance or lease {name:?}; {next}")))
}

fn of_name(NameStatus { name, devices, problem, .. }: &NameStatus, status: &Status) -> Result<Grant, Fault> {
    let maintenance = status.maintenance.as_ref().filter(|it| devices.iter().any(|device| it.covers(device.address)));
    let maintenance = maintenance.map(|it| format!("its GPU is in {}; {}", it.describe(), Remedy::EndMaintenance));
    match maintenance.or_else(|| problem.clone()) {
        Some(cause) => Err(Fault::new(FaultKind::InUse, format!("nothing can start on {name}: {cause}"))),
        None => Ok(Grant::new(None, name, devices.iter().flat_map(|device| device.uuids.clone()).collect())),
    }
}

fn of_lease(lease: &Lease) -> Result<Grant, Fault> {
    if !is_ours(lease) {
        let message = format!("{lease} is not yours; lease an instance of your own with `migctl acquire`");
        return Err(Fault::new(FaultKind::AccessDenied, message));
    }
    if lease.state != LeaseState::Active {
        let cause = lease.problem.as_deref().unwrap_or("try again in a moment");
        return Err(Fault::new(FaultKind::InUse, format!("{lease} is {}: {cause}", lease.state)));
    }
    Ok(Grant::of_lease(lease))
}

/// Whether a command of this user's would hold the lease.
fn is_ours(lease: &Lease) -> bool {
    Grant::of_lease(lease).is_held_by(rustix::process::getuid().as_raw())
}
