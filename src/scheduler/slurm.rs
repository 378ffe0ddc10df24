//! Slurm, as the daemon sees it. The daemon has no network, so the `migd-slurm@` units talk to the controller.

use std::path::{Path, PathBuf};
use std::time::Duration;

use super::contract::{Answer, Question, Scheduler, Site, SteeringUnits, Update};
use crate::host::{Host, RunningUnit, UnitWait, Verb, WorkKind};
use crate::model::{
    Fault, FaultKind, GATE_UNIT, Holder, Observation, Remedy, SLURM_FOLLOWER_UNIT, SLURMD_UNIT, Settings, SlurmAnswer,
    SlurmQuestion,
};

/// How long a reader waits. Slurm's commands give up sooner on a controller that refuses their connection.
const READ_TIMEOUT: Duration = Duration::from_secs(15);
/// Where packages and `make install` put slurmd.
const PROGRAMS: [&str; 2] = ["usr/sbin/slurmd", "usr/local/sbin/slurmd"];
/// Where the slurmd of a configless node keeps what the controller has sent it.
const CACHED_CONFIG: &str = "run/slurm/conf/slurm.conf";

pub struct Slurm {
    root: PathBuf,
}

impl Slurm {
    pub fn under(root: &Path) -> Self {
        Self { root: root.to_owned() }
    }

    fn has(&self, path: &Path) -> bool {
        self.root.join(path.strip_prefix("/").unwrap_or(path)).exists()
    }
}

impl Scheduler for Slurm {
    fn name(&self) -> &'static str {
        "Slurm"
    }

    /// A `slurm.conf` alone does not count, because a login node has one. Nor does a unit that only has slurmd's name.
    fn is_here(&self, Site { host, settings, .. }: Site<'_>) -> bool {
        let is_installed = PROGRAMS.iter().any(|program| self.has(program.as_ref()));
        settings.slurm.enabled
            || (is_installed && (self.has(&settings.slurm.config) || self.has(CACHED_CONFIG.as_ref())))
            || slurmd_runs(host)
    }

    fn ask(&self, site: Site<'_>, question: Question<'_>, observation: &Observation) -> Result<Answer, Fault> {
        let for_job = |cancel| UnitWait { cancel: Some(cancel), ..wait_for(site.settings.timeouts.unit) };
        let (question, wait) = match question {
            Question::Read => (SlurmQuestion::Read, wait_for(READ_TIMEOUT)),
            Question::Check(cancel) => (SlurmQuestion::Check, for_job(cancel)),
            Question::Close(cancel) => (SlurmQuestion::Drain, for_job(cancel)),
        };
        match ask_unit(site, question, &wait) {
            Ok(answer) => Ok(convert(answer, observation)),
            // With no slurmd and no step, the node has no job and can be given none.
            Err(_) if !site.settings.slurm.enabled && !runs(site) => Ok(Answer::default()),
            Err(fault) => Err(fault),
        }
    }

    fn reads_gpus(&self) -> bool {
        true
    }

    fn steering_units(&self, settings: &Settings) -> Option<SteeringUnits> {
        let units = || SteeringUnits { close: SlurmQuestion::Drain.unit(), update: SlurmQuestion::Update.unit() };
        settings.slurm.enabled.then(units)
    }

    fn harm_to_all(&self, _clients: &[RunningUnit]) -> Option<String> {
        Some("Slurm would lose track of its device if the node's list changed".to_owned())
    }

    fn drains(&self, answer: &Answer, holder: &Holder) -> bool {
        let is_in_step = |unit: &String| unit == SLURMD_UNIT || unit.contains("slurmstepd");
        match holder {
            // A job that is ending has given up its devices, and may still have a process on them.
            Holder::Process(process) => {
                !answer.keep_running.is_empty() && process.unit.as_ref().is_some_and(is_in_step)
            }
            _ => holder.is_of_slurm_job(),
        }
    }

    /// Leaves to the follower unit whatever cannot be done at once.
    fn update(&self, site: Site<'_>, when: Update) -> Vec<String> {
        let warning = match when {
            Update::Withheld => {
                return vec![format!(
                    "Slurm has not been told of this change; run `systemctl start {SLURM_FOLLOWER_UNIT}`"
                )];
            }
            Update::Later => None,
            Update::Now => match update_now(site) {
                Ok(answer) => return answer.warnings,
                Err(fault) => {
                    Some(format!("the Slurm node is not up to date, so {SLURM_FOLLOWER_UNIT} keeps trying: {fault}"))
                }
            },
        };
        let only_queued = wait_for(Duration::ZERO);
        site.host.change_units(Verb::Restart, &[SLURM_FOLLOWER_UNIT.to_owned()], &only_queued);
        Vec::from_iter(warning)
    }
}

fn update_now(site: Site<'_>) -> Result<SlurmAnswer, Fault> {
    if site.host.gate_is_closed() {
        return Err(Fault::new(FaultKind::Busy, format!("slurmd cannot start until {GATE_UNIT} has ended")));
    }
    ask_unit(site, SlurmQuestion::Update, &wait_for(site.settings.timeouts.unit))
}

fn wait_for<'a>(timeout: Duration) -> UnitWait<'a> {
    UnitWait { timeout, serial: false, cancel: None }
}

/// Runs the unit of a question, and reads the answer that it leaves.
fn ask_unit(site: Site<'_>, question: SlurmQuestion, wait: &UnitWait<'_>) -> Result<SlurmAnswer, Fault> {
    let verb = if question == SlurmQuestion::Read { Verb::Start } else { Verb::Restart };
    let (unit, path) = (question.unit(), question.answer_file());
    site.host.run_unit(verb, &unit, wait).map_err(|fault| fault.within("Slurm has not answered"))?;
    let answer = std::fs::read(&path).and_then(|bytes| Ok(serde_json::from_slice(&bytes)?));
    answer.map_err(|error| {
        Fault::new(FaultKind::Storage, format!("cannot read {}: {error}; see `journalctl -u {unit}`", path.display()))
    })?
}

fn convert(answer: SlurmAnswer, observation: &Observation) -> Answer {
    let SlurmAnswer { allocated, running, refusal, unready_for_shards, offers_gpus, in_service_as, warnings, findings } =
        answer;
    let objection = in_service_as.filter(|_| offers_gpus).map(|node| {
        let message = "this Slurm node is in service, and would go on offering the old devices";
        Fault::new(FaultKind::Vetoed, message).advise(Remedy::DrainSlurmNode { node })
    });
    Answer {
        allocated: allocated.into_iter().map(|(uuid, job)| (uuid, vec![Holder::SlurmJob(job)])).collect(),
        offered: observation.gpus.iter().filter(|_| offers_gpus).map(|gpu| gpu.address).collect(),
        is_open: objection.is_some(),
        objection,
        chore: offers_gpus.then(|| {
            "migd does not update this node's GRES, and slurmd can fail on the old ones; write what `migctl export -o \
             slurm` prints and restart slurmd, or set `enabled = true` under [slurm] and run `migctl reapply`"
                .to_owned()
        }),
        // A new slurmd would number the devices anew, under jobs that know theirs by number.
        keep_running: Vec::from_iter(running.as_ref().map(|_| SLURMD_UNIT.to_owned())),
        running,
        refusal,
        unready_for_shards,
        warnings,
        findings,
    }
}

fn runs(Site { host, .. }: Site<'_>) -> bool {
    slurmd_runs(host) || host.work().iter().any(|work| work.kind == WorkKind::SlurmStep)
}

fn slurmd_runs(host: &dyn Host) -> bool {
    host.main_process(SLURMD_UNIT).is_some_and(|process| process.command.as_deref() == Some("slurmd"))
}
