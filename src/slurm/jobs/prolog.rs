//! The prolog: one lease on each GPU of which Slurm has given the job all or some shards.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use super::ending::{release, sweep};
use super::given::Given;
use super::variables::number_in;
use crate::model::{Fault, FaultKind, GpuRef, Lease, LeaseRequest, ParseError, join};
use crate::slurm::allocation::{Allocation, Part};
use crate::slurm::commands::run;
use crate::slurm::conf::devices::Shards;
use crate::slurm::controller::Controller;
use crate::slurm::daemons;
use crate::slurm::memory::{Offer, Remembered};
use crate::terminal::session::Session;

/// How long it waits for room, the daemon or the controller. By default Slurm gives up on a job's processes after 90 s.
pub const TIMEOUT: Duration = Duration::from_secs(5 * 60);
/// How long it waits for a GPU that migd is changing. The change may itself be waiting for this job.
const TIMEOUT_DURING_CHANGE: Duration = Duration::from_secs(30);
/// How long a request waits before the controller is asked whether the leases in its way still have jobs.
const ROUND: Duration = Duration::from_secs(5);
const PAUSE: Duration = Duration::from_secs(1);
/// How long it keeps Slurm waiting. `srun` gives up on a launch after 20 s by default, and waits far longer for its tasks.
const IN_FOREGROUND: Duration = Duration::from_secs(3);

/// Gives the job its devices. An error makes Slurm drain the node, so there is one only if the node is at fault.
pub async fn prolog(session: &Session<'_>, is_in_background: bool) -> Result<(), Fault> {
    let Some(offer) = Offer::load() else { return Ok(()) };
    let (job, uid, controller) = (number_in("SLURM_JOB_ID")?, number_in("SLURM_JOB_UID")?, offer.controller());
    let limit = if is_in_background { Duration::MAX } else { IN_FOREGROUND };
    let provided = tokio::time::timeout(limit, provide(session, &offer, job, uid)).await;
    let Err(fault) = (match provided {
        Ok(outcome) => outcome,
        Err(_) => go_on_in_background(&offer, job).await,
    }) else {
        return Ok(());
    };
    let is_nodes_fault = !matches!(fault.kind, FaultKind::Busy | FaultKind::NoPool | FaultKind::Vetoed);
    let reason = format!("no device for job {job}: {fault}");
    let drained = if is_nodes_fault { controller.drain_for(&reason).await } else { Ok(()) };
    if is_in_background || !is_nodes_fault {
        // Slurm requeues only a batch job. The tasks of any other fail with the note.
        let _ = controller.requeue(job).await;
    }
    let noted = Given::nothing(&fault.message).save(job);
    if !is_nodes_fault {
        let _ = daemons::start_follower().await;
        return noted;
    }
    Err(drained.err().into_iter().fold(fault, |fault, undrained| fault.and(undrained.message)))
}

/// Starts the prolog again as a unit of its own. The job's tasks wait for that one in their task prolog.
async fn go_on_in_background(offer: &Offer, job: u32) -> Result<(), Fault> {
    Given::unfinished().save(job)?;
    let variables = ["SLURM_JOB_ID", "SLURM_JOB_UID", "SLURM_JOB_GPUS"].into_iter();
    let passed = variables.filter_map(|name| Some(format!("--setenv={name}={}", std::env::var(name).ok()?)));
    let passed: Vec<String> = passed.collect();
    let command = ["--collect", "/usr/bin/migctl", "slurm", "prolog", "--in-background"];
    let arguments: Vec<&str> = passed.iter().map(String::as_str).chain(command).collect();
    run(&offer.variables, "systemd-run", &arguments).await.checked().map(drop)
}

async fn provide(session: &Session<'_>, offer: &Offer, job: u32, uid: u32) -> Result<(), Fault> {
    let (began, controller) = (Instant::now(), offer.controller());
    let mut requests = BTreeMap::new();
    for (index, part) in allocation(&controller, job, began).await?.parts(offer.devices.len()) {
        if let Some(shards) = offer.devices.get(index).and_then(|device| device.shards.as_ref()) {
            requests.insert(index, request(shards, part, job, uid)?);
        }
    }
    if requests.is_empty() {
        // A requeued job may have had devices in its last run.
        return if Given::exists(job) { Given::devices(BTreeMap::new()).save(job) } else { Ok(()) };
    }
    Given::unfinished().save(job)?;
    let mut leases = BTreeMap::new();
    while let Err(fault) = acquire(session, job, &requests, &mut leases).await {
        let timeout = match fault.kind {
            FaultKind::NoRoom | FaultKind::InUse | FaultKind::NoDaemon | FaultKind::TimedOut => TIMEOUT,
            FaultKind::Busy => TIMEOUT_DURING_CHANGE,
            _ => Duration::ZERO,
        };
        if began.elapsed() >= timeout {
            return Err(explain(session, fault).await);
        }
        if sweep(session, &controller).await.is_ok_and(|running| !running.contains(&job.into())) {
            return Ok(());
        }
        if fault.kind != FaultKind::NoRoom {
            tokio::time::sleep(PAUSE).await;
        }
    }
    let of_lease = |lease: Lease| lease.devices.into_iter().filter_map(|device| device.uuid).collect();
    Given::devices(leases.into_iter().map(|(index, lease)| (index, of_lease(lease))).collect()).save(job)
}

/// Asks the controller what the job has. The prolog's variables would not do: they do not tell shards from whole GPUs,
/// and name only the GPUs of one type.
async fn allocation(controller: &Controller<'_>, job: u32, began: Instant) -> Result<Allocation, Fault> {
    loop {
        match controller.allocation(job.into()).await {
            // A job that shows no sign of a GPU is not held up by a controller that is away.
            Err(_) if std::env::var_os("SLURM_JOB_GPUS").is_none() => return Ok(Allocation::default()),
            Err(_) if began.elapsed() < TIMEOUT => tokio::time::sleep(PAUSE).await,
            answer => return answer,
        }
    }
}

fn request(shards: &Shards, part: Part, job: u32, uid: u32) -> Result<LeaseRequest, Fault> {
    let demand = match part {
        Part::Whole => shards.whole.to_string(),
        Part::Shards(count) => format!("{}:{count}", shards.profile),
    };
    let demand = demand.parse().map_err(|error: ParseError| Fault::new(FaultKind::InvalidArgs, error.to_string()))?;
    let (gpus, user) = (vec![GpuRef::Address(shards.address)], Some(uid.to_string()));
    Ok(LeaseRequest { gpus, user, job: Some(job), wait: ROUND, ..LeaseRequest::new(demand) })
}

/// Asks for each lease that the job still lacks.
async fn acquire(
    session: &Session<'_>,
    job: u32,
    requests: &BTreeMap<usize, LeaseRequest>,
    leases: &mut BTreeMap<usize, Lease>,
) -> Result<(), Fault> {
    let client = &*session.client().await?;
    // The job's last run may have left some, and so may a daemon that stopped before it could answer.
    release(client, job, &Vec::from_iter(leases.values().map(|lease| lease.id))).await?;
    let missing = requests.iter().filter(|(index, _)| !leases.contains_key(index));
    let asked = missing.map(|(index, request)| async move { (*index, client.acquire(request, &|_| ()).await) });
    let mut outcome = Ok(());
    for (index, answer) in futures_util::future::join_all(asked).await {
        outcome = outcome.and(answer.map(|lease| drop(leases.insert(index, lease))));
    }
    outcome
}

/// Replaces the advice that a user of `migctl run` would get.
async fn explain(session: &Session<'_>, fault: Fault) -> Fault {
    let message = match fault.kind {
        FaultKind::Busy | FaultKind::NoPool => "the node's MIG layout was changing; submit the job again".to_owned(),
        FaultKind::NoRoom => {
            let listed = async { session.client().await?.leases().await }.await.unwrap_or_default();
            let held = listed.leases.iter().filter_map(|it| Some(format!("; {it}: {}", it.problem.as_ref()?)));
            format!("{}{}", fault.cause(), join(held, ""))
        }
        _ => return fault,
    };
    Fault::new(fault.kind, message)
}
