//! Measures each instance's use. The session stays open between two samples, so it ends as soon as a job begins.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::{Duration, Instant};

use super::status::status;
use crate::backoff::Backoff;
use crate::engine::context::Context;
use crate::engine::holders::mark_last_answers;
use crate::engine::leases;
use crate::engine::live::{Reading, busy};
use crate::engine::lock::lock_owner;
use crate::engine::processes::{name_owners, redact};
use crate::engine::reading::complete;
use crate::engine::saved::SavedChoice;
use crate::gpu::{Measurements, SAMPLE_WINDOW};
use crate::model::{
    Fault, FaultKind, Figures, Gpu, GpuInstance, GpuStatus, InstanceUsage, MeasuredGpu, Observation, PciAddress, Usage,
    Viewer,
};
use crate::store::LockKind;

/// How soon a measurement notices a job.
const JOB_POLL: Duration = Duration::from_millis(5);
/// How long to wait out a holder of the lock that is no job, such as a drift check.
const BRIEF_HOLD: Duration = Duration::from_millis(500);

/// What was measured beside a read.
#[derive(Default)]
struct Measured {
    gpus: BTreeMap<PciAddress, Measurements>,
    warnings: Vec<String>,
}

/// Measures every instance. While a job works, the instances are those of its latest read, with no figures.
pub fn usage(context: &Context) -> Result<Usage, Fault> {
    let (reading, Measured { gpus, mut warnings }) = match measure(context) {
        Ok((observation, measured)) => (Ok(observation), measured),
        Err(fault) if fault.kind == FaultKind::Busy => {
            let latest: Option<Reading> = context.live.shared().reading.clone();
            let warnings = vec!["nothing is measured while a job works on the GPUs".to_owned()];
            (latest.unwrap_or(Err(fault)), Measured { warnings, ..Measured::default() })
        }
        Err(fault) => return Err(fault),
    };
    let status = status(context, &reading);
    let mut observation = reading.unwrap_or_default();
    name_owners(&*context.host, &mut observation);
    mark_last_answers(context, &mut observation.gpus);
    warnings.extend(observation.lost.iter().map(ToString::to_string));
    let rows = |gpu: &Gpu| instances(gpu, gpus.get(&gpu.address).map_or(&[], Vec::as_slice));
    let names = |GpuStatus { gpu, layout, .. }| MeasuredGpu {
        index: gpu.index,
        address: gpu.address,
        uuid: gpu.uuid,
        supports_mig: gpu.mig.is_some(),
        layout,
    };
    Ok(Usage {
        state: status.state,
        layout: status.layout,
        job: status.job,
        read_usec: context.host.now_usec(),
        instances: observation.gpus.iter().flat_map(rows).collect(),
        gpus: status.gpus.into_iter().map(names).collect(),
        lost_gpus: observation.lost,
        warnings,
    })
}

/// Takes out what `/proc` would not show to `viewer`.
pub fn redact_usage(context: &Context, usage: &mut Usage, viewer: &Viewer) {
    redact(&*context.host, viewer, usage.instances.iter_mut().flat_map(|instance| &mut instance.users));
}

/// Reads and measures the GPUs, or gives `Busy` if a job is in the way.
fn measure(context: &Context) -> Result<(Observation, Measured), Fault> {
    let mut backoff = Backoff::new(BRIEF_HOLD);
    loop {
        // A user who may not take the lock gives way all the same.
        let lock = (!is_job_at_work(context)).then(|| context.store.try_lock(LockKind::DriverShared));
        if let Some(_lock @ (Ok(Some(_)) | Err(_))) = lock
            && let Some(outcome) = until_a_job(context, |stop| read(context, stop))
        {
            return outcome;
        }
        let is_announced = context.live.shared().progress.is_some();
        if is_announced && is_job_at_work(context) {
            return Err(busy());
        }
        std::thread::sleep(backoff.next_pause().ok_or_else(busy)?);
    }
}

fn is_job_at_work(context: &Context) -> bool {
    lock_owner(context).activity().is_some_and(|activity| !activity.is_waiting())
}

/// Runs `work` with a flag that is set once a job begins. `None` if one did.
fn until_a_job<T>(context: &Context, work: impl FnOnce(&Arc<AtomicBool>) -> T) -> Option<T> {
    let stop = &Arc::new(AtomicBool::new(false));
    let (working, ended) = mpsc::channel::<()>();
    let outcome = std::thread::scope(|scope| {
        scope.spawn(move || {
            while ended.recv_timeout(JOB_POLL) == Err(RecvTimeoutError::Timeout) {
                stop.fetch_or(is_job_at_work(context), Ordering::SeqCst);
            }
        });
        let _working = working;
        work(stop)
    });
    (!stop.load(Ordering::SeqCst)).then_some(outcome)
}

fn read(context: &Context, stop: &Arc<AtomicBool>) -> Result<(Observation, Measured), Fault> {
    let mut session = (context.driver)(&context.usable_settings()).open_until(stop.clone())?;
    let mut observation = leases::read_marked(context, || session.observe())?;
    let mut has_counters = false;
    for gpu in &observation.gpus {
        // What fails here fails again below, and is reported there.
        has_counters |= session.sample(gpu.address) == Ok(true);
    }
    let sampled = Instant::now();
    while has_counters && sampled.elapsed() < SAMPLE_WINDOW && !stop.load(Ordering::SeqCst) {
        std::thread::sleep(JOB_POLL);
    }
    let mut measured = Measured::default();
    for gpu in &observation.gpus {
        match session.measure(gpu.address) {
            Ok(figures) => drop(measured.gpus.insert(gpu.address, figures)),
            Err(error) => measured.warnings.push(error.message),
        }
    }
    drop(session);
    complete(context, &mut observation, SavedChoice::load(&context.store).or_empty());
    Ok((observation, measured))
}

fn instances(gpu: &Gpu, measured: &[(Option<u32>, Figures)]) -> Vec<InstanceUsage> {
    let row = |instance: Option<&GpuInstance>| {
        let figures = measured.iter().find(|(id, _)| *id == instance.map(|it| it.id));
        InstanceUsage {
            gpu: gpu.index,
            address: gpu.address,
            profile: instance.map(|it| it.profile.clone()),
            placement: instance.map(|it| it.placement),
            uuids: instance.iter().flat_map(|it| &it.compute).filter_map(|compute| compute.uuid.clone()).collect(),
            memory_mib: Some(instance.map_or(gpu.memory_mib, |it| it.memory_mib)).filter(|mib| *mib > 0),
            figures: figures.map(|(_, figures)| *figures).unwrap_or_default(),
            users: instance.map_or_else(|| gpu.users.clone(), |it| it.users().cloned().collect()),
            allocated_to: match instance {
                Some(it) => it.compute.iter().flat_map(|compute| compute.allocated_to.clone()).collect(),
                None => gpu.allocated_to.clone(),
            },
            lease: instance.map_or(gpu.lease.clone(), |it| it.lease.clone()),
            name: instance.map_or(gpu.instance_name.clone(), |it| it.name.clone()),
        }
    };
    match gpu.mig.as_ref().filter(|mig| mig.enabled) {
        Some(mig) => mig.instances.iter().map(Some).map(row).collect(),
        None => vec![row(None)],
    }
}
