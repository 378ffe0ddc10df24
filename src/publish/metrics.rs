//! The status in Prometheus's text format, for node_exporter's textfile collector.

use std::collections::BTreeMap;

use strum::VariantArray;

use super::prometheus::{MetricsPage, labels};
use crate::model::{
    Counts, GpuStatus, HostState, JobKind, JobReport, JobResult, LeaseList, NameStatus, ProfileName, ServiceState,
    ServiceStatus, Status,
};

/// What the metrics say of jobs.
pub struct Jobs<'a> {
    /// Every job ever, by its result.
    pub totals: &'a BTreeMap<JobResult, u64>,
    /// The last ones, oldest first.
    pub ended: &'a [JobReport],
    /// The kind of the one under way, and when it began.
    pub running: Option<(JobKind, u64)>,
}

/// The file's text.
pub fn metrics(status: &Status, read_usec: Option<u64>, jobs: &Jobs<'_>) -> String {
    let mut page = MetricsPage::new("migd");
    let flag = f64::from;

    let states = HostState::VARIANTS
        .iter()
        .filter(|state| **state != HostState::Unknown)
        .map(|state| (labels(&[("state", state.into_str())]), flag(*state == status.state)));
    page.family("state", "1 for the state that the host is in.", states);
    let layout = status.layout.iter().map(|layout| (labels(&[("layout", layout)]), 1.0));
    page.family("layout_info", "The layout last saved.", layout);
    let layouts = status.gpus.iter().filter_map(|gpu| Some((of_gpu(gpu, &[("layout", gpu.layout.as_ref()?)]), 1.0)));
    page.family("gpu_layout_info", "The saved layout that manages a GPU.", layouts);
    let rebooting = flag(status.state == HostState::RebootRequired);
    page.single("reboot_required", "Whether a layout waits for a reboot.", rebooting);
    let drift = status.gpus.iter().map(|gpu| (of_gpu(gpu, &[]), flag(!gpu.differences.is_empty())));
    page.family("gpu_drifted", "Whether a GPU differs from the saved layout.", drift);
    let missing = status.missing_gpus.len() as f64;
    page.single("gpus_missing", "Managed GPUs that are lost or gone.", missing);
    let modes = status.gpus.iter().filter_map(|gpu| Some((of_gpu(gpu, &[]), flag(gpu.gpu.mig.as_ref()?.enabled))));
    page.family("gpu_mig_enabled", "Whether MIG is on.", modes);
    let instances = status.gpus.iter().flat_map(|gpu| {
        gpu.devices
            .iter()
            .map(|(profile, count)| (of_gpu(gpu, &[("profile", &profile.to_string())]), f64::from(*count)))
    });
    page.family("instances", "MIG devices that exist.", instances);
    let identified = status.gpus.iter().flat_map(identities).map(|labels| (labels, 1.0));
    page.family("instance_info", "Each MIG device, and each whole GPU that has a name.", identified);
    let by_profile = |count: fn(&GpuStatus) -> Vec<(ProfileName, u32)>| {
        let counts = status.gpus.iter().flat_map(|gpu| count(gpu).into_iter().map(move |each| (gpu, each)));
        counts
            .map(|(gpu, (name, count))| (of_gpu(gpu, &[("profile", &name.to_string())]), count.into()))
            .collect::<Vec<_>>()
    };
    page.family("instances_busy", "MIG devices that have a holder.", by_profile(|gpu| devices(gpu, true)));
    page.family("instances_free", "MIG devices that have none.", by_profile(|gpu| devices(gpu, false)));
    page.family("instances_room", "How many more GPU instances would fit, each profile taken alone.", by_profile(room));
    let holders = status.gpus.iter().flat_map(|gpu| {
        gpu.gpu.holdings().into_iter().map(|held| of_gpu(gpu, &[("kind", held.holder.kind().into_str())]))
    });
    page.family("holders", "The holders of a GPU's devices.", tally(holders));
    if let Some(usec) = status.allocated_usec {
        page.single("allocations_timestamp_seconds", "When the schedulers were last asked.", (usec / 1_000_000) as f64);
    }
    let read = read_usec.map(|usec| (usec / 1_000_000) as f64);
    page.single("read_timestamp_seconds", "When the GPUs were last read.", read);
    if status.gpus.iter().any(|gpu| gpu.on_demand) || status.leases != LeaseList::default() {
        let pools = status.gpus.iter().map(|gpu| (of_gpu(gpu, &[]), flag(gpu.on_demand)));
        page.family("gpu_on_demand", "Whether a GPU's free room is a pool.", pools);
        let leases = status.leases.leases.iter().map(|lease| {
            let (gpu, profile) = (lease.device.gpu.to_string(), lease.profiles());
            labels(&[("gpu", &gpu), ("profile", &profile), ("user", &lease.user), ("state", lease.state.into_str())])
        });
        page.family("leases", "Leases that are held.", tally(leases));
        let waiting = &status.leases.waiting;
        page.single("lease_requests_waiting", "Requests in the queue.", waiting.len() as f64);
        let oldest = waiting.iter().map(|request| request.since_usec).min().map(|usec| (usec / 1_000_000) as f64);
        page.single("lease_queue_head_timestamp_seconds", "When the first waiting request arrived.", oldest);
    }
    add_services(&mut page, status);
    add_jobs(&mut page, jobs);
    page.into_text()
}

fn add_services(page: &mut MetricsPage, status: &Status) {
    let maintenance = status.maintenance.as_ref();
    page.single("maintenance", "Whether any GPU is in maintenance.", f64::from(maintenance.is_some()));
    let by_service = |holds: &dyn Fn(&NameStatus, &ServiceStatus) -> bool| {
        let services = status.names.iter().flat_map(|name| name.units.iter().map(move |service| (name, service)));
        services
            .map(|(name, it)| (labels(&[("name", &name.name), ("unit", &it.unit)]), f64::from(holds(name, it))))
            .collect::<Vec<_>>()
    };
    let up = by_service(&|name, service| service.state == ServiceState::Active && !name.devices.is_empty());
    page.family("service_up", "Whether a bound unit is active, and its instance exists.", up);
    let is_kept_down = |name: &NameStatus| {
        maintenance.is_some_and(|it| it.is_for_whole_host() || name.devices.iter().any(|own| it.covers(own.address)))
    };
    let wanted = by_service(&|name, service| (service.enabled || service.state.has_failed()) && !is_kept_down(name));
    page.family("service_wanted", "Whether a bound unit is enabled or has failed, outside maintenance.", wanted);
}

fn add_jobs(page: &mut MetricsPage, Jobs { totals, ended, running }: &Jobs<'_>) {
    let total = |result| totals.get(result).copied().unwrap_or(0) as f64;
    let jobs = JobResult::VARIANTS
        .iter()
        .filter(|result| **result != JobResult::Unknown)
        .map(|result| (labels(&[("result", result.into_str())]), total(result)));
    page.family("jobs_total", "Jobs by result.", jobs);
    let outage = ended.iter().rfind(|job| !job.stopped.is_empty()).map_or(0.0, |job| job.outage_seconds);
    page.single("last_outage_seconds", "How long the clients were down in the last job that stopped any.", outage);
    let started = ended.iter().rfind(|job| job.kind.is_layout_job()).map(|job| (job.started_usec / 1_000_000) as f64);
    page.single("last_job_timestamp_seconds", "When the last job began.", started);
    let running = running.map(|(kind, usec)| (labels(&[("kind", &kind.to_string())]), (usec / 1_000_000) as f64));
    page.family("running_job_timestamp_seconds", "When the job that is under way began.", running);
}

fn of_gpu(gpu: &GpuStatus, more: &[(&str, &str)]) -> String {
    let (index, address) = (gpu.gpu.index.to_string(), gpu.gpu.address.to_string());
    labels(&[&[("gpu", index.as_str()), ("address", &address)], more].concat())
}

/// The labels of each MIG device, and of the whole GPU if it or its lease has a name.
fn identities(gpu: &GpuStatus) -> Vec<String> {
    let identity = |name: &str, gi_id: &str, uuid: &str, profile: &str| {
        of_gpu(gpu, &[("name", name), ("gi_id", gi_id), ("uuid", uuid), ("profile", profile)])
    };
    let whole_name = gpu.gpu.instance_name.as_ref().or_else(|| gpu.gpu.lease.as_ref()?.name.as_ref());
    let mut all = Vec::from_iter(whole_name.map(|name| identity(name, "", &gpu.gpu.uuid, "")));
    for instance in gpu.gpu.mig.iter().flat_map(|mig| &mig.instances) {
        let name = instance.name.as_deref().or_else(|| instance.lease.as_ref()?.name.as_deref()).unwrap_or_default();
        for compute in &instance.compute {
            let profile = instance.profile.with_compute(compute.slices).to_string();
            all.push(identity(name, &instance.id.to_string(), compute.uuid.as_deref().unwrap_or_default(), &profile));
        }
    }
    // Devices whose UUIDs the driver withholds would repeat a series, and node_exporter refuses such a file.
    all.sort();
    all.dedup();
    all
}

/// The MIG devices that are busy, or those that are not. A profile with only the other kind has 0.
fn devices(gpu: &GpuStatus, busy: bool) -> Vec<(ProfileName, u32)> {
    let mut counts = Counts::new();
    for instance in gpu.gpu.mig.iter().flat_map(|mig| &mig.instances) {
        for compute in &instance.compute {
            let is_busy = instance.live_lease().is_some() || compute.is_held();
            *counts.entry(instance.profile.with_compute(compute.slices)).or_default() += u32::from(is_busy == busy);
        }
    }
    counts.into_iter().collect()
}

fn room(gpu: &GpuStatus) -> Vec<(ProfileName, u32)> {
    // A pool turns MIG on again when an instance is next wanted.
    let is_idle_pool = gpu.gpu.is_off_for_leases && gpu.gpu.lease.is_none();
    let profiles = gpu.gpu.mig.iter().filter(|mig| mig.enabled || is_idle_pool).flat_map(|mig| &mig.profiles);
    let counts: Counts = profiles.map(|it| (it.name.clone(), gpu.room.get(&it.name).copied().unwrap_or(0))).collect();
    counts.into_iter().collect()
}

/// How often each set of labels occurs.
fn tally(sets: impl Iterator<Item = String>) -> BTreeMap<String, f64> {
    let mut counts = BTreeMap::new();
    sets.for_each(|labels| *counts.entry(labels).or_default() += 1.0);
    counts
}
