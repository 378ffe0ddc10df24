//! Prints how long jobs wait on eight H100s: under migd's own queue and placer on a virtual clock, under the static
//! layout that is best in hindsight, and with a whole GPU for each job. All see the same jobs.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BinaryHeap};

use migd::gpu::Driver;
use migd::gpu::sim::SimDriver;
use migd::lease::queue::{Action, Claims, Done, Event, GpuTask, Outcome, Probe, Queue, Scope, Situation, Task, Wanted};
use migd::model::{
    Account, ComputeInstance, Counts, FOREVER, Gpu, GpuInstance, LeaseRequest, LeaseSettings, Observation, Selector,
    Want,
};
use migd::plan::plan_gpu;
use migd::store::{Choice, Device, SavedEntry};

const GPUS: usize = 8;
const JOBS: usize = 20_000;
const USERS: u32 = 8;
/// Each load, and its number of seeds. The one with a target has more, since the mean of five is too noisy to judge it.
const LOADS: [(f64, u64); 2] = [(0.65, 40), (0.8, 5)];
const HOUR: f64 = 3600e6;
const MEAN_HOURS: f64 = 2.0;
/// The profiles, and the part of a GPU that each counts as in the load.
const SIZES: [(&str, f64); 4] = [("1g.10gb", 1.0 / 7.0), ("2g.20gb", 2.0 / 7.0), ("3g.40gb", 0.5), ("7g.80gb", 1.0)];
const WHOLE: usize = 3;
/// How often each size is asked for, in percent, by day and by night.
const MIXES: [(&str, [[u32; 4]; 2]); 2] =
    [("steady", [[45, 20, 20, 15]; 2]), ("day and night", [[66, 20, 10, 4], [15, 15, 30, 40]])];

#[derive(Clone, Copy)]
struct Job {
    size: usize,
    uid: u32,
    arrives: u64,
    runs: u64,
}

/// Which instances of a static layout a job may take.
#[derive(Clone, Copy)]
enum Fit {
    /// Only those of its own profile, as with Slurm's types and Kubernetes' resources.
    Exact,
    /// Larger ones too.
    AtLeast,
}

impl Fit {
    fn allows(self, job: usize, instance: usize) -> bool {
        match self {
            Self::Exact => job == instance,
            Self::AtLeast => job <= instance,
        }
    }
}

/// How many instances of each size.
type Slots = [u32; SIZES.len()];

fn main() {
    let gpus = h100s();
    let layouts = static_layouts(&gpus[0]);
    println!("Minutes: the mean wait of all jobs / the 99th percentile of the 7g jobs' waits.\n");
    println!("| Load | Mix | A GPU each | Static | Static, larger allowed | migd | Of static | Of larger allowed |");
    println!("{}|", "|---".repeat(8));
    for ((load, seeds), (name, mix)) in LOADS.into_iter().flat_map(|load| MIXES.map(|mix| (load, mix))) {
        let runs: Vec<_> = std::thread::scope(|scope| {
            let (gpus, layouts) = (&gpus, &layouts);
            let start = |seed| scope.spawn(move || compare(&arrivals(&mix, load, seed), gpus, layouts));
            let threads: Vec<_> = (0..seeds).map(start).collect();
            threads.into_iter().map(|thread| thread.join().unwrap()).collect()
        });
        let minutes = |usec: f64| usec / 60e6 / seeds as f64;
        let figures = [0, 1, 2, 3].map(|column| {
            runs.iter().fold((0.0, 0.0), |sum, run| (sum.0 + minutes(run[column].0), sum.1 + minutes(run[column].1)))
        });
        let cells = figures.map(|(mean, p99)| format!("{mean:.1} / {p99:.0}")).join(" | ");
        let [_, exact, larger, own] = figures.map(|(mean, _)| mean);
        println!("| {:.0}% | {name} | {cells} | {:.3} | {:.2} |", load * 100.0, own / exact, own / larger);
    }
}

/// The mean wait and the whole-GPU jobs' 99th percentile, for each column of the table.
fn compare(jobs: &[Job], gpus: &[Gpu], layouts: &[Slots]) -> [(f64, f64); 4] {
    let best = |layouts: &[Slots], fit| {
        let all = layouts.iter().filter_map(|slots| static_waits(jobs, slots, fit));
        all.min_by_key(|waits| waits.iter().sum::<u64>()).unwrap()
    };
    let all = [
        best(&[[0, 0, 0, GPUS as u32]], Fit::AtLeast),
        best(layouts, Fit::Exact),
        best(layouts, Fit::AtLeast),
        migd_waits(jobs, gpus.to_vec()),
    ];
    all.map(|waits| (mean(&waits), whole_p99(jobs, &waits)))
}

fn mean(waits: &[u64]) -> f64 {
    waits.iter().sum::<u64>() as f64 / waits.len() as f64
}

fn whole_p99(jobs: &[Job], waits: &[u64]) -> f64 {
    let mut own: Vec<u64> =
        jobs.iter().zip(waits).filter(|(job, _)| job.size == WHOLE).map(|(_, wait)| *wait).collect();
    own.sort_unstable();
    own[own.len() * 99 / 100] as f64
}

/// Poisson arrivals with log-normal run times. Each half of the day asks for `load` of the GPUs.
fn arrivals(mix: &[[u32; 4]; 2], load: f64, seed: u64) -> Vec<Job> {
    let (mut random, mut now) = (fastrand::Rng::with_seed(seed), HOUR);
    let next = || {
        let shares = mix[(now / (12.0 * HOUR)) as usize % 2];
        let mean_size: f64 = shares.iter().zip(SIZES).map(|(share, (_, size))| f64::from(*share) / 100.0 * size).sum();
        now -= (1.0 - random.f64()).ln() * HOUR * MEAN_HOURS * mean_size / (load * GPUS as f64);
        let normal = (-2.0 * (1.0 - random.f64()).ln()).sqrt() * (std::f64::consts::TAU * random.f64()).cos();
        let drawn = random.u32(..100);
        let size = (0..SIZES.len()).find(|size| drawn < shares[..=*size].iter().sum()).unwrap();
        let runs = (HOUR * MEAN_HOURS * (normal - 0.5).exp()) as u64;
        Job { size, uid: 1000 + random.u32(..USERS), arrives: now as u64, runs }
    };
    std::iter::repeat_with(next).take(JOBS).collect()
}

fn h100s() -> Vec<Gpu> {
    let mut gpus = SimDriver::in_memory("8xH100-80GB").unwrap().open().unwrap().observe().unwrap().gpus;
    gpus.iter_mut().flat_map(|gpu| &mut gpu.mig).for_each(|mig| (mig.enabled, mig.pending) = (true, true));
    gpus
}

/// Every way to give the GPUs layouts to which nothing more can be added.
fn static_layouts(gpu: &Gpu) -> Vec<Slots> {
    let fits = |slots: &Slots| {
        let counts = SIZES.iter().zip(slots).map(|((name, _), count)| (name.parse().unwrap(), *count));
        plan_gpu(gpu, &Want::Devices(counts.collect()), &[]).is_ok()
    };
    let plus = |a: &Slots, b: &Slots| -> Slots { std::array::from_fn(|size| a[size] + b[size]) };
    let is_full =
        |slots: &Slots| (0..4).all(|more| !fits(&plus(slots, &std::array::from_fn(|size| u32::from(size == more)))));
    let sets = (0..8 * 4 * 3 * 2).map(|number| [number % 8, number / 8 % 4, number / 32 % 3, number / 96]);
    let full: Vec<Slots> = sets.filter(fits).filter(is_full).collect();
    (0..GPUS).fold(vec![Slots::default()], |layouts, _| {
        let mut next: Vec<Slots> = layouts.iter().flat_map(|layout| full.iter().map(|set| plus(layout, set))).collect();
        next.sort_unstable();
        next.dedup();
        next
    })
}

/// Each job takes the smallest free instance that holds it, and a freed instance takes the oldest job that it holds.
/// `None` if the layout has no instance for some size.
fn static_waits(jobs: &[Job], slots: &Slots, fit: Fit) -> Option<Vec<u64>> {
    let smallest_for = |job, free: &Slots| (0..SIZES.len()).find(|size| fit.allows(job, *size) && free[*size] > 0);
    let mut free = Some(*slots).filter(|slots| (0..SIZES.len()).all(|job| smallest_for(job, slots).is_some()))?;
    let (mut waits, mut running) = (vec![0; jobs.len()], BinaryHeap::<Reverse<(u64, usize)>>::new());
    let mut waiting: [std::collections::VecDeque<usize>; 4] = Default::default();
    for number in 0..=jobs.len() {
        let now = jobs.get(number).map_or(u64::MAX, |job| job.arrives);
        while let Some(Reverse((ends, size))) = running.peek().copied().filter(|Reverse((ends, _))| *ends <= now) {
            running.pop();
            let suited = waiting.iter_mut().enumerate().filter(|(job, it)| fit.allows(*job, size) && !it.is_empty());
            match suited.min_by_key(|(_, it)| it[0]).and_then(|(_, it)| it.pop_front()) {
                Some(next) => {
                    waits[next] = ends - jobs[next].arrives;
                    running.push(Reverse((ends + jobs[next].runs, size)));
                }
                None => free[size] += 1,
            }
        }
        let Some(job) = jobs.get(number) else { break };
        match smallest_for(job.size, &free) {
            Some(size) => {
                free[size] -= 1;
                running.push(Reverse((now + job.runs, size)));
            }
            None => waiting[job.size].push_back(number),
        }
    }
    Some(waits)
}

/// Whether each job's process has exited. Its PID is its number.
struct Processes(Vec<bool>);

impl Probe for Processes {
    fn start_time(&self, pid: u32) -> Option<u64> {
        (!self.0[pid as usize]).then_some(1)
    }

    fn is_stopped(&self, _pid: u32) -> bool {
        false
    }

    fn describe(&self, _pids: &[u32]) -> String {
        String::new()
    }

    fn is_layout_name(&self, _name: &str) -> bool {
        false
    }
}

fn migd_waits(jobs: &[Job], mut gpus: Vec<Gpu>) -> Vec<u64> {
    let pool = SavedEntry {
        layout: String::new(),
        selector: Selector::default(),
        want: Some(Want::Devices(Counts::new()).pooled()),
    };
    let (choice, settings, claims) =
        (Choice { entries: vec![pool], ..Choice::default() }, LeaseSettings::default(), Claims::default());
    let (mut queue, mut processes, mut waits) =
        (Queue::default(), Processes(vec![false; jobs.len()]), vec![u64::MAX; jobs.len()]);
    // Each job's arrival, and then its end.
    let mut due: BTreeMap<(u64, usize), bool> =
        jobs.iter().enumerate().map(|(number, job)| ((job.arrives, number), false)).collect();
    while let Some(((now_usec, number), has_ended)) = due.pop_first() {
        processes.0[number] = has_ended;
        let by = Account { uid: jobs[number].uid, user: jobs[number].uid.to_string(), pid: Some(number as u32) };
        let request = LeaseRequest {
            wait: FOREVER,
            bind: true,
            ..LeaseRequest::new(SIZES[jobs[number].size].0.parse().unwrap())
        };
        let mut events =
            vec![if has_ended { Event::Exited } else { Event::Asked(number as u64, by, Wanted::Acquire(request)) }];
        let at = Situation {
            now_usec,
            booted_usec: 0,
            settings: &settings,
            choice: &choice,
            choice_fault: None,
            claims: &claims,
            foreign_job: None,
            scope: Scope::All,
            is_leaving: false,
            probe: &processes,
        };
        while !events.is_empty() {
            for action in queue.step(std::mem::take(&mut events), &at) {
                match action {
                    Action::Grant(_, lease) => {
                        let number = lease.pid.unwrap() as usize;
                        waits[number] = now_usec - jobs[number].arrives;
                        due.insert((now_usec + jobs[number].runs, number), true);
                    }
                    Action::Answer(_, answer) => panic!("a job was refused: {answer:?}"),
                    Action::Start(task) => events.push(Event::Done(run(task, &mut gpus))),
                    _ => {}
                }
            }
        }
    }
    assert!(!waits.contains(&u64::MAX), "a job was never served");
    waits
}

/// Does a task at once, on GPUs that never fail.
fn run(task: Task, gpus: &mut [Gpu]) -> Done {
    match task {
        Task::ReadAll => Done::ReadAll(Ok(Observation { gpus: gpus.to_vec(), ..Observation::default() })),
        Task::OnGpu(address, task) => {
            let gpu = gpus.iter_mut().find(|gpu| gpu.address == address).unwrap();
            let instances = &mut gpu.mig.as_mut().unwrap().instances;
            match task {
                GpuTask::Make { devices, .. } => instances.extend(devices.iter().map(instance)),
                GpuTask::Destroy(device) => instances.retain(|instance| instance.placement != device.placement),
                GpuTask::Read | GpuTask::SetMode(_) => {}
            }
            Done::OnGpu(address, Outcome::Succeeded, Some(Ok(gpu.clone().into())))
        }
        Task::FindHolders { .. } => Done::Holders(Ok(Vec::new())),
        Task::Charge(charges) => Done::Charged(Ok(charges.len())),
        Task::LookUpOwners(_) => Done::Orphans(Vec::new()),
        other => panic!("no job calls for {other:?}"),
    }
}

fn instance(Device { gpu, profile, placement, .. }: &Device) -> GpuInstance {
    let profile = profile.instance().unwrap().clone();
    let compute = ComputeInstance {
        id: 0,
        profile_index: 0,
        slices: profile.slices,
        sms: 0,
        placement: None,
        uuid: Some(format!("MIG-{gpu}-{}", placement.start)),
        cap_minor: None,
        users: Vec::new(),
        allocated_to: Vec::new(),
    };
    GpuInstance {
        id: placement.start,
        profile,
        profile_id: 0,
        placement: *placement,
        memory_mib: 0,
        cap_minor: None,
        compute: vec![compute],
        compute_profiles: Vec::new(),
        lease: None,
        name: None,
    }
}
