//! migctl under the name `nvidia-mig-parted`. It prints that tool's success lines, and exits with 1 on any failure.

use std::env;
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use clap::ArgMatches;

use super::advice::{Advice, MigctlCommand};
use super::checkpoint::{self, Checkpoint};
use super::export::{self, FileFormat};
use super::flags::{self, PROGRAM};
use super::hooks::Hooks;
use super::packaged;
use crate::api::{Client, Connector, Endpoint};
use crate::config;
use crate::model::{Change, Fault, FaultKind, JobResult, LayoutRequest, RebootPolicy, Request};
use crate::terminal::job;
use crate::terminal::layout_file::LayoutFile;
use crate::terminal::reply::Reply;
use crate::terminal::session::Session;
use crate::terminal::view::text;

/// Whether this process was started under the name `nvidia-mig-parted`.
pub fn is_called() -> bool {
    env::args_os().next().is_some_and(|program| Path::new(&program).file_name().is_some_and(|name| name == PROGRAM))
}

pub async fn run(connector: &dyn Connector) -> ExitCode {
    let mut command = flags::command();
    let args = flags::with_double_dashes(&command, env::args_os());
    let matches = match command.try_get_matches_from_mut(args) {
        Ok(matches) => matches,
        Err(error) => return exit_code(error.print().is_ok() && !error.use_stderr()),
    };
    let Some((name, matches)) = matches.subcommand() else { return exit_code(command.print_help().is_ok()) };
    let root = env::var_os("MIGD_ROOT").filter(|root| !root.is_empty()).map(PathBuf::from);
    // nvidia-mig-parted shows progress only with -d. A session in JSON mode hides the progress.
    let session = Session::new(connector, Endpoint::BusOrDirect { root }, !flags::DEBUG.is_on(matches));
    let reply = dispatch(&session, name, matches).await.unwrap_or_else(|fault| Reply::failure(&fault));
    exit_code(reply.send(false) == ExitCode::SUCCESS)
}

fn exit_code(success: bool) -> ExitCode {
    if success { ExitCode::SUCCESS } else { ExitCode::FAILURE }
}

fn say(line: &str) -> Reply {
    Reply::new(&(), line)
}

async fn dispatch(session: &Session<'_>, command: &str, matches: &ArgMatches) -> Result<Reply, Fault> {
    match command {
        "apply" => apply(session, matches).await,
        "assert" if flags::VALID.is_on(matches) => validate(session, matches).await,
        "assert" => assert(session, matches).await,
        "export" => {
            let label = flags::LABEL.text(matches).unwrap_or_else(|| export::DEFAULT_LABEL.to_owned());
            export::export(session, flags::FORMAT.choice(matches, "yaml")?, &label, &Default::default(), false).await
        }
        "generate-config" => {
            let format: FileFormat = flags::FORMAT.choice(matches, "yaml")?;
            export::generate(session, format.into(), flags::OUTPUT_FILE.path(matches).as_deref()).await
        }
        "checkpoint" => {
            checkpoint::save(session, &flags::CHECKPOINT.required_path(matches)?).await?;
            Ok(say("MIG configuration checkpointed successfully"))
        }
        _ => restore(session, matches).await,
    }
}

/// The layout that `-f` and `-c` name.
struct Choice {
    path: PathBuf,
    /// `None` if the packaged file is missing.
    file: Option<LayoutFile>,
    name: String,
    /// False if the packaged file lacks the name. The engine then looks in `layouts.d` and the generated layouts.
    is_in_file: bool,
}

impl Choice {
    fn read(session: &Session<'_>, matches: &ArgMatches) -> Result<Self, Fault> {
        let path = flags::CONFIG_FILE.required_path(matches)?;
        let is_packaged = packaged::is_config(&path, &packaged::root(&session.endpoint));
        let file = if is_packaged && !path.exists() { None } else { Some(LayoutFile::read(&path)?) };
        let name = match (flags::SELECTED.text(matches), &file) {
            (Some(name), _) => name,
            (None, Some(file)) => file.document.only()?.name,
            (None, None) => return Err(Fault::new(FaultKind::InvalidArgs, "no layout was given; name one with -c")),
        };
        let is_in_file = file.as_ref().and_then(|file| file.document.layout(&name)).transpose()?.is_some();
        if !is_in_file
            && !is_packaged
            && let Some(file) = &file
        {
            return Err(config::unknown_layout(&name, &file.document.names()).within(path.display()));
        }
        Ok(Self { path, file, name, is_in_file })
    }

    fn request(&self, matches: &ArgMatches) -> LayoutRequest {
        let request = match &self.file {
            Some(file) if self.is_in_file => file.request(&self.name),
            _ => LayoutRequest::new(&self.name),
        };
        LayoutRequest { mode_only: flags::MODE_ONLY.is_on(matches), ..request }
    }

    /// Builds the migctl command that names the same layout.
    async fn migctl(&self, client: &dyn Client, verb: &'static str, matches: &ArgMatches) -> MigctlCommand {
        let command = MigctlCommand::new(client, verb).await.option("-f", self.is_in_file.then_some(&self.path));
        command.option("-c", Some(&self.name)).switch("-m", flags::MODE_ONLY.is_on(matches))
    }
}

async fn apply(session: &Session<'_>, matches: &ArgMatches) -> Result<Reply, Fault> {
    let choice = Choice::read(session, matches)?;
    let layout = choice.request(matches);
    let request = Request {
        skip_reset: flags::SKIP_RESET.is_on(matches),
        force: flags::is_forced(matches),
        ..layout.clone().into()
    };
    let hooks = load_hooks(session, matches)?.for_apply(Some(&choice.path), &request);
    // The packaged hooks save the whole layout even with -m, and scripts expect the next boot to create its instances.
    let layout = LayoutRequest { defer_instances: layout.mode_only && hooks.is_packaged(), ..layout };
    let request = Request { change: Change::Layout(layout), ..request };
    let client = session.client().await?;
    let command = choice.migctl(&*client, "apply", matches).await.switch("-s", request.skip_reset);
    // The drop-in never reboots, so the command that it offers does not either.
    let command = command.switch("--reboot=never", true).option("-k", own_hooks_file(&hooks, matches));
    change(session, &*client, request, &hooks, command, "MIG configuration applied successfully").await
}

async fn restore(session: &Session<'_>, matches: &ArgMatches) -> Result<Reply, Fault> {
    let path = flags::CHECKPOINT.required_path(matches)?;
    let mode_only = flags::MODE_ONLY.is_on(matches);
    let saved = Checkpoint::read(&path)?;
    let hooks = load_hooks(session, matches)?.for_restore(&path, mode_only);
    let client = session.client().await?;
    let request =
        Request { force: flags::is_forced(matches), ..saved.request(&*client, mode_only, hooks.is_packaged()).await? };
    let command = MigctlCommand::new(&*client, "restore").await.option("-f", Some(&path));
    let command = command.switch("-m", mode_only).option("-k", own_hooks_file(&hooks, matches));
    change(session, &*client, request, &hooks, command, "MIG configuration restored successfully").await
}

fn load_hooks(session: &Session<'_>, matches: &ArgMatches) -> Result<Hooks, Fault> {
    let hooks = Hooks::load(flags::HOOKS_FILE.path(matches).as_deref(), &session.endpoint)?;
    Ok(hooks.showing_output(flags::DEBUG.is_on(matches)))
}

/// Returns the path of the hooks file, unless it has no command to run.
fn own_hooks_file(hooks: &Hooks, matches: &ArgMatches) -> Option<PathBuf> {
    flags::HOOKS_FILE.path(matches).filter(|_| !hooks.is_empty())
}

async fn change(
    session: &Session<'_>,
    client: &dyn Client,
    request: Request,
    hooks: &Hooks,
    command: MigctlCommand,
    success: &str,
) -> Result<Reply, Fault> {
    // nvidia-mig-parted itself neither saves the layout nor stops a client. Its packaged hooks do both.
    let (persist, manage_clients) = (hooks.is_packaged(), hooks.stops_clients(client).await?);
    let request = Request { persist, manage_clients, reboot: Some(RebootPolicy::Never), ..request };
    let advice = Advice { command, request: &request, has_own_hooks: !hooks.is_empty() };
    let ending = hooks.around(client, &request, job::run(session, client, &request)).await;
    let mut faults = Vec::new();
    let mut warnings = Vec::new();
    match ending.job {
        Err(error) => faults.push(Fault::from(error)),
        Ok(report) => {
            let left_pending =
                report.result == JobResult::RebootRequired && request.skip_reset && request.is_mode_only();
            match report.fault() {
                Some(fault) if left_pending => warnings.push(fault.message),
                Some(fault) => faults.push(fault),
                None if report.result.is_success() || left_pending => {}
                None => faults.push(Fault::new(FaultKind::Driver, format!("the job ended as {}", report.result))),
            }
            if report.result.is_success() && !persist {
                warnings.extend(unsaved_warning(client, &advice.command).await);
            }
            warnings.extend(report.forced.iter().map(|overridden| format!("--force overrode this: {overridden}")));
            warnings.extend(report.warnings);
        }
    }
    faults.extend(ending.exit_hook.err());
    let reply = say(if faults.is_empty() { success } else { "" }).warnings(&warnings);
    Ok(faults.into_iter().fold(reply, |reply, fault| reply.fault(&advice.reword(fault))))
}

/// Returns a warning if migd will replace the layout that was just applied and not saved.
async fn unsaved_warning(client: &dyn Client, command: &MigctlCommand) -> Option<String> {
    let status = client.status().await.ok()?;
    let undone = match status.layout {
        Some(saved) => {
            let differing = status.gpus.iter().filter(|each| !each.differences.is_empty());
            let gpus: Vec<u32> = differing.map(|each| each.gpu.index).collect();
            (!gpus.is_empty()).then(|| format!("brings GPU {} back to the saved {saved:?}", text::ranges(&gpus)))?
        }
        None => format!("applies {:?}, which its `layout` setting names", client.settings().await.ok()?.layout?),
    };
    Some(format!("this change is not saved: at the next boot migd {undone}\nto keep it, run `{}`", command.with(&[])))
}

async fn assert(session: &Session<'_>, matches: &ArgMatches) -> Result<Reply, Fault> {
    let choice = Choice::read(session, matches)?;
    let request = Request { persist: false, manage_clients: false, ..choice.request(matches).into() };
    let success = match request.is_mode_only() {
        true => "Selected MIG mode settings from configuration currently applied",
        false => "Selected MIG configuration currently applied",
    };
    let client = session.client().await?;
    let plan = client.plan(&request).await?;
    if plan.changes {
        let differing: Vec<u32> = plan.gpus.iter().filter(|gpu| !gpu.steps.is_empty()).map(|gpu| gpu.index).collect();
        let message = format!(
            "Assertion failure: selected configuration not currently applied (GPU {}); `{}` shows the differences",
            text::ranges(&differing),
            choice.migctl(&*client, "plan", matches).await.with(&[])
        );
        return Err(Fault::new(FaultKind::Mismatch, message));
    }
    Ok(say(success).warnings(&plan.warnings))
}

/// Runs `assert --valid-config`. Sites use it to check a whole file, so a mistake in any layout fails it.
async fn validate(session: &Session<'_>, matches: &ArgMatches) -> Result<Reply, Fault> {
    let choice = Choice::read(session, matches)?;
    choice.file.iter().flat_map(|file| file.document.layouts()).try_for_each(|(_, layout)| layout.map(drop))?;
    if !choice.is_in_file {
        let list = session.client().await?.layouts().await?;
        let known: Vec<&str> = list.layouts.iter().map(|known| known.layout.name.as_str()).collect();
        if !known.contains(&choice.name.as_str()) {
            return Err(config::unknown_layout(&choice.name, &known));
        }
    }
    Ok(say("Selected MIG configuration is valid"))
}
