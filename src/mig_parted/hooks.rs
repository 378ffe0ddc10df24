//! Runs the commands of a hooks file before and after a job. The client runs them as its own user, never the daemon.

use std::ffi::OsString;
use std::io::{self, PipeWriter};
use std::path::{Path, PathBuf};
use std::process::Stdio;
use std::time::Duration;

use rustix::fs::{Access, access};
use rustix::process::{Pid, Signal, kill_process_group};
use tokio::process::{Child, Command};
use tokio::signal::unix::{SignalKind, signal};
use tokio::time::timeout;

use super::flags;
use super::hook_file::{self, EXIT, Hook, PRE_CONFIG, PRE_MODE, STAGES, START, Stages};
use super::hook_output::HookOutput;
use super::packaged::{self, StopClients};
use crate::api::{Client, Endpoint};
use crate::model::{Fault, FaultKind, GpuPlan, JobReport, JobResult, Request, Step};
use crate::terminal::job::{self, Interrupts, JobError};
use crate::terminal::reply::{Reply, tell};
use crate::terminal::view::text;

/// The time limit of a hook that has no `timeout`. It is long enough to drain a node.
const DEFAULT_TIMEOUT: Duration = Duration::from_secs(60 * 60);
/// How long a hook gets to end after each signal.
const TIME_TO_END: Duration = Duration::from_secs(5);

/// The hooks of one command, and the environment variables that they receive.
#[derive(Default)]
pub struct Hooks {
    stages: Stages,
    variables: Vec<(&'static str, OsString)>,
    /// `None` unless the file is a packaged one.
    stop_clients: Option<StopClients>,
    root: PathBuf,
    show_output: bool,
}

/// The results of a job and of the `apply-exit` hooks, which run even if the job failed.
pub struct Ending {
    pub job: Result<JobReport, JobError>,
    pub exit_hook: Result<(), Fault>,
}

impl Ending {
    /// Builds migctl's output. A failed `apply-exit` hook makes a job `degraded`, like a client that fails to restart.
    pub fn reply(self) -> Reply {
        match (self.job, self.exit_hook) {
            (Ok(mut report), Err(fault)) => {
                report.unit_errors.push(fault.message);
                if report.result.is_success() {
                    report.result = JobResult::Degraded;
                }
                job::reply(&report)
            }
            (Ok(report), Ok(())) => job::reply(&report),
            (Err(error), Err(fault)) => error.reply().error(fault.message),
            (Err(error), Ok(())) => error.reply(),
        }
    }
}

impl Hooks {
    /// Reads a hooks file. With no path there are no hooks.
    pub fn load(path: Option<&Path>, endpoint: &Endpoint) -> Result<Self, Fault> {
        let Some(path) = path else { return Ok(Self::default()) };
        if matches!(endpoint, Endpoint::Simulate(_)) {
            let message = "hooks would run on the real host; leave out -k with --simulate";
            return Err(Fault::new(FaultKind::InvalidArgs, message));
        }
        let root = packaged::root(endpoint);
        let is_packaged = packaged::is_hooks(path, &root);
        let mut stages = if is_packaged && !path.exists() { Stages::new() } else { hook_file::read(path)? };
        let stop_clients = is_packaged.then(|| StopClients::of(path, &stages));
        for (stage, hooks) in &mut stages {
            hooks.retain(|hook| !(is_packaged && hook.is_stock()));
            if !STAGES.contains(&stage.as_str()) {
                let (path, known) = (path.display(), STAGES.join(", "));
                tell(&text::line(&format!("warning: {path}: {stage:?} never runs; the hooks are {known}")));
            }
        }
        Ok(Self {
            stages,
            variables: vec![(flags::HOOKS_FILE.variable, path.into())],
            stop_clients,
            root,
            show_output: false,
        })
    }

    pub fn for_apply(mut self, config_file: Option<&Path>, request: &Request) -> Self {
        self.variables.extend([
            (flags::CONFIG_FILE.variable, config_file.map(OsString::from).unwrap_or_default()),
            (flags::SELECTED.variable, request.layout().map_or("", |layout| &layout.name).into()),
            (flags::SKIP_RESET.variable, request.skip_reset.to_string().into()),
            (flags::MODE_ONLY.variable, request.is_mode_only().to_string().into()),
        ]);
        self
    }

    pub fn for_restore(mut self, checkpoint: &Path, mode_only: bool) -> Self {
        self.variables.push((flags::CHECKPOINT.variable, checkpoint.into()));
        self.variables.push((flags::MODE_ONLY.variable, mode_only.to_string().into()));
        self
    }

    pub fn showing_output(self, show_output: bool) -> Self {
        Self { show_output, ..self }
    }

    pub fn is_packaged(&self) -> bool {
        self.stop_clients.is_some()
    }

    /// Whether there is no command to run.
    pub fn is_empty(&self) -> bool {
        STAGES.iter().all(|stage| self.hooks(stage).is_empty())
    }

    /// Whether nvidia-mig-parted would stop the clients, given this hooks file on this host.
    pub async fn stops_clients(&self, client: &dyn Client) -> Result<bool, Fault> {
        if self.stop_clients != Some(StopClients::BeforeHopper) {
            return Ok(self.stop_clients == Some(StopClients::Always));
        }
        // The old package looks only at the first GPU. Of the GPUs with MIG, only Ampere needs a reset for a new mode.
        let gpus = client.status().await?.gpus;
        Ok(gpus.iter().find_map(|each| each.gpu.mig.as_ref()).is_none_or(|mig| mig.mode_needs_reset))
    }

    /// Runs `job`, with the hooks before and after it.
    pub async fn around(
        &self,
        client: &dyn Client,
        request: &Request,
        job: impl Future<Output = Result<JobReport, JobError>>,
    ) -> Ending {
        // As in nvidia-mig-parted, `apply-exit` does not run if `apply-start` failed.
        if let Err(fault) = self.start().await {
            return Ending { job: Err(fault.into()), exit_hook: Ok(()) };
        }
        let job = match self.prepare(client, request).await {
            Ok(()) => job.await,
            Err(fault) => Err(fault.into()),
        };
        Ending { job, exit_hook: self.run_stage(EXIT).await }
    }

    async fn start(&self) -> Result<(), Fault> {
        if !self.is_empty() {
            survive_hangup()?;
        }
        self.run_stage(START).await
    }

    /// Runs the `pre-apply` hooks that the plan calls for.
    async fn prepare(&self, client: &dyn Client, request: &Request) -> Result<(), Fault> {
        if self.hooks(PRE_MODE).is_empty() && self.hooks(PRE_CONFIG).is_empty() {
            return Ok(());
        }
        let mut interrupts = Interrupts::catch()?;
        let plan = tokio::select! {
            plan = client.plan(request) => plan?,
            () = interrupts.next() => return Err(Fault::new(FaultKind::Cancelled, "interrupted; no GPU was changed")),
        };
        let is_mode = |step: &Step| matches!(step, Step::SetMode { .. });
        let changes_instances =
            |gpu: &GpuPlan| gpu.enabled_after && (gpu.provisional || !gpu.steps.iter().all(is_mode));
        if plan.gpus.iter().any(|gpu| gpu.steps.iter().any(is_mode)) {
            self.run_stage(PRE_MODE).await?;
        }
        if !request.is_mode_only() && plan.gpus.iter().any(changes_instances) {
            self.run_stage(PRE_CONFIG).await?;
        }
        Ok(())
    }

    fn hooks(&self, stage: &str) -> &[Hook] {
        self.stages.get(stage).map_or(&[], Vec::as_slice)
    }

    async fn run_stage(&self, stage: &str) -> Result<(), Fault> {
        for hook in self.hooks(stage) {
            let interrupts = Interrupts::catch()?;
            let cause = self
                .run_hook(hook, interrupts)
                .await
                .unwrap_or_else(|error| Some(format!("could not start: {error}; check its command and workdir")));
            if let Some(cause) = cause {
                return Err(self.failure(stage, hook, &cause));
            }
        }
        Ok(())
    }

    /// Runs one hook, and returns the reason if it failed.
    async fn run_hook(&self, hook: &Hook, mut interrupts: Interrupts) -> io::Result<Option<String>> {
        let (mut output, writer) = HookOutput::open()?;
        let mut child = self.spawn(hook, writer)?;
        let limit = hook.timeout.unwrap_or(DEFAULT_TIMEOUT);
        let wait = async {
            let cause = tokio::select! {
                ended = timeout(limit, child.wait()) => match ended {
                    Ok(status) => match status? {
                        status if status.success() => return Ok(None),
                        status => format!("failed ({status})"),
                    },
                    Err(_) => format!("did not end within {}; raise its `timeout`", humantime::format_duration(limit)),
                },
                () = interrupts.next() => "was interrupted".to_owned(),
            };
            end(&mut child).await;
            io::Result::Ok(Some(cause))
        };
        let cause = tokio::select! {
            cause = wait => cause?,
            never = output.read() => never,
        };
        let printed = output.finish();
        Ok(cause.map(|cause| match printed.trim_end() {
            "" => cause,
            printed => format!("{cause}. It printed:\n{printed}"),
        }))
    }

    fn spawn(&self, hook: &Hook, output: PipeWriter) -> io::Result<Child> {
        let mut command = Command::new(find_program(&hook.command));
        command.args(hook.args.iter().flatten()).stdin(Stdio::null()).process_group(0);
        command.env_clear().envs(hook.envs.iter().flatten()).envs(self.variables.iter().cloned());
        if let Some(dir) = hook.workdir.as_ref().filter(|dir| !dir.as_os_str().is_empty()) {
            command.current_dir(dir);
        }
        if !self.show_output {
            command.stdout(output.try_clone()?).stderr(output);
        }
        command.spawn()
    }

    /// Builds the fault of a failed hook. If the hook needs a script of the old package, it says what to do instead.
    fn failure(&self, stage: &str, hook: &Hook, cause: &str) -> Fault {
        let fault = Fault::new(FaultKind::Vetoed, format!("the {stage} hook `{hook}` {cause}"));
        match packaged::missing_script(&fault.message, &self.root) {
            Some(script) => fault.and(format!(
                "nvidia-mig-manager's {script} is not installed, because migd saves the layout and stops the clients \
                 itself. Take the calls to it out of your hooks, move the rest into /{}/{}, and pass that file with -k",
                packaged::DIR,
                packaged::HOOKS
            )),
            None => fault,
        }
    }
}

/// Keeps this process alive when its terminal closes, so that it can still run `apply-exit` after the job.
fn survive_hangup() -> Result<(), Fault> {
    // Tokio keeps its handler installed after the stream is dropped.
    let caught = signal(SignalKind::hangup()).map(drop);
    caught.map_err(|error| Fault::new(FaultKind::Storage, format!("cannot catch signals: {error}")))
}

/// Finds a hook's program. The hook's environment has no `PATH`, so a bare name is looked up in the caller's `PATH`.
fn find_program(name: &str) -> PathBuf {
    if name.contains('/') {
        return name.into();
    }
    let search = std::env::var_os("PATH").unwrap_or_default();
    let mut candidates = std::env::split_paths(&search).filter(|dir| dir.is_absolute()).map(|dir| dir.join(name));
    candidates.find(|path| path.is_file() && access(path, Access::EXEC_OK).is_ok()).unwrap_or_else(|| name.into())
}

/// Terminates a hook that is still running, together with its process group.
async fn end(child: &mut Child) {
    let Some(group) = child.id().and_then(|id| Pid::from_raw(id.try_into().ok()?)) else { return };
    for signal in [Signal::TERM, Signal::KILL] {
        // This fails only if every process of the group has already exited.
        let _ = kill_process_group(group, signal);
        let _ = timeout(TIME_TO_END, child.wait()).await;
    }
}
