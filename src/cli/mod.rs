//! migctl's commands. Each returns one [`Reply`].

mod accounting;
mod apply;
mod args;
mod check_settings;
mod completion;
mod docs;
mod exec;
mod lease;
mod manage;
mod plan_all;
mod preview;
mod query;
mod report;
mod request;
mod selftest;
mod slurm;
mod small_change;
mod top;

use std::process::ExitCode;

use clap::{CommandFactory, FromArgMatches};

use crate::api::Connector;
use crate::mig_parted;
use crate::model::{Fault, FaultKind, is_unprintable};
use crate::terminal::reply::{Reply, tell};
use crate::terminal::session::Session;
use args::{Cli, Command};

/// Runs the command that the process's arguments name.
pub async fn run(connector: &dyn Connector) -> ExitCode {
    if mig_parted::is_called() {
        return mig_parted::run(connector).await;
    }
    let parsed = Cli::command().try_get_matches().and_then(|it| Ok((Cli::from_arg_matches(&it)?, it)));
    let (cli, matches) = match parsed {
        Ok(parsed) => parsed,
        Err(error) => return usage(&error),
    };
    let json = cli.global.json;
    let reply = match request::refuse_spaced_gpus(&matches).and_then(|()| cli.global.endpoint()) {
        Ok(endpoint) => dispatch(cli.command, &Session::new(connector, endpoint, json)).await,
        Err(fault) => Ok(refusal(&fault)),
    };
    reply.unwrap_or_else(|fault| Reply::failure(&fault)).send(json)
}

async fn dispatch(command: Command, session: &Session<'_>) -> Result<Reply, Fault> {
    match command {
        Command::Apply(args) => apply::run(session, args).await,
        Command::Small(command) => command.run(session).await,
        Command::Run(args) => Ok(lease::run(session, args).await),
        Command::Exec(args) => Ok(exec::exec(session, args).await),
        Command::Env { name } => exec::env(session, &name).await,
        Command::Acquire(args) => lease::acquire(session, args).await,
        Command::Release(args) => lease::release(session, args).await,
        Command::Extend(args) => lease::extend(session, args).await,
        Command::Leases { mine } => lease::list(session, mine).await,
        Command::Usage(args) => accounting::run(session, args).await,
        Command::Plan(args) => preview::plan(session, args).await,
        Command::Assert(args) => preview::assert(session, args).await,
        Command::Status { brief, only } => Ok(query::status(session, brief, &only.gpus()).await),
        Command::Top(args) => top::run(session, args).await,
        Command::Layouts { file } => query::layouts(session, file.as_deref()).await,
        Command::Profiles { only } => query::profiles(session, &only.gpus()).await,
        Command::History { job, last } => query::history(session, job, last).await,
        Command::Wait { serving, timeout } => Ok(query::wait(session, serving, timeout).await),
        Command::Doctor { settings: None } => query::doctor(session).await,
        Command::Doctor { settings: Some(dir) } => check_settings::run(&dir),
        Command::Selftest(args) => selftest::run(session, args).await,
        Command::Report(args) => report::run(session, args).await,
        Command::Slurm(hook) => hook.run(session).await,
        Command::Cancel => manage::cancel(session).await,
        Command::Forget { only } => manage::forget(session, &only.gpus()).await,
        Command::ResetFailed => manage::reset_failed(session).await,
        Command::Compat(command) => command.run(session).await,
        Command::GenerateDocs { dir } => docs::generate(&dir),
        Command::Complete { line } => Ok(completion::complete(session, &line).await),
    }
}

/// Prints help, the version, or a usage error, which `--json` wants as an object like any other failure.
fn usage(error: &clap::Error) -> ExitCode {
    if error.use_stderr() && std::env::args_os().take_while(|arg| arg != "--").any(|arg| arg == "--json") {
        let text = error.to_string();
        let message = text.trim_start_matches("error: ").trim_end();
        return refusal(&Fault::new(FaultKind::InvalidArgs, message)).send(true);
    }
    if error.use_stderr() && std::env::args_os().any(|arg| arg.to_string_lossy().contains(is_unprintable)) {
        // clap quotes an argument as it is, and a shell pattern can make one of any file's name.
        tell(error.to_string().trim_end());
    } else {
        // Nobody is left to tell if the pipe is closed.
        let _ = error.print();
    }
    ExitCode::from(if error.use_stderr() { usage_code() } else { 0 })
}

fn refusal(fault: &Fault) -> Reply {
    Reply::failure(fault).code(usage_code())
}

/// The exit code of bad usage. `run` and `exec` have their own, so that it is not mistaken for their command's.
fn usage_code() -> u8 {
    let matches = Cli::command().ignore_errors(true).try_get_matches();
    let is_run = matches.is_ok_and(|matches| matches!(matches.subcommand_name(), Some("run" | "exec")));
    if is_run { exec::EXIT_NOT_STARTED } else { FaultKind::InvalidArgs.exit_code() }
}
