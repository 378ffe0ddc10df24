//! Prints how many lease requests eight H100s refuse: under migd's placement, under first fit, and under a repacker
//! that may move running jobs, which is the limit. All three see the same arrivals, and a refused request is lost.

use std::collections::{BTreeSet, HashMap};

use migd::gpu::Driver;
use migd::gpu::sim::SimDriver;
use migd::model::{DeviceProfile, GpuProfile, Mig, Placement, Want};
use migd::plan::{Occupant, Offers, Pool, Tenure, place_lease, plan_gpu};

const GPUS: usize = 8;
const SLICES: f64 = 8.0 * GPUS as f64;
const ARRIVALS: usize = 200_000;
const PROFILES: [&str; 6] = ["1g.10gb", "1g.20gb", "2g.20gb", "3g.40gb", "4g.40gb", "7g.80gb"];
/// How often each profile is asked for.
const MIXES: [(&str, Counts); 4] = [
    ("uniform", [1, 1, 1, 1, 1, 1]),
    ("mostly small", [8, 4, 4, 2, 1, 1]),
    ("mostly large", [1, 1, 2, 4, 4, 4]),
    ("both ends", [8, 1, 1, 1, 1, 4]),
];

type Counts = [u8; PROFILES.len()];
/// A GPU, and a place on it.
type Place = (usize, Placement);

#[derive(Clone, Copy)]
struct Request {
    profile: usize,
    arrives: f64,
    ends: f64,
}

struct Board {
    mig: Mig,
    profiles: Vec<GpuProfile>,
    /// Every set that one GPU holds.
    sets: BTreeSet<Counts>,
}

fn main() {
    let board = Board::h100();
    println!("| Load | Mix | First fit | migd | Repacker | Fewer than first fit | Of the way to the repacker |");
    println!("{}|", "|---".repeat(7));
    for load in [0.6, 0.8] {
        let mut totals = [0.0; 3];
        for (seed, (name, mix)) in MIXES.iter().enumerate() {
            let requests = arrivals(&board, mix, load, seed as u64);
            let mut known = HashMap::new();
            let refused = [
                refusals(&requests, |held, profile| board.first_fit(held, profile)),
                refusals(&requests, |held, profile| board.migd(held, profile)),
                refusals(&requests, |held, profile| board.repack(held, profile, &mut known)),
            ];
            totals.iter_mut().zip(refused).for_each(|(total, share)| *total += share / MIXES.len() as f64);
            print_row(load, name, refused);
        }
        print_row(load, "all four", totals);
    }
}

fn print_row(load: f64, mix: &str, [first, own, limit]: [f64; 3]) {
    let (load, fewer, way) = (load * 100.0, (1.0 - own / first) * 100.0, (first - own) / (first - limit));
    println!("| {load:.0}% | {mix} | {first:.2}% | {own:.2}% | {limit:.2}% | {fewer:.0}% | {way:.2} |");
}

/// Poisson arrivals with exponential durations, which together ask for `load` of the memory slices.
fn arrivals(board: &Board, mix: &Counts, load: f64, seed: u64) -> Vec<Request> {
    let urn: Vec<usize> = mix.iter().enumerate().flat_map(|(profile, n)| vec![profile; usize::from(*n)]).collect();
    let slices: u32 = urn.iter().map(|profile| board.profiles[*profile].placements[0].size).sum();
    let rate = load * SLICES * urn.len() as f64 / f64::from(slices);
    let (mut random, mut now) = (fastrand::Rng::with_seed(seed), 0.0);
    let next = || {
        now -= (1.0 - random.f64()).ln() / rate;
        Request { profile: urn[random.usize(..urn.len())], arrives: now, ends: now - (1.0 - random.f64()).ln() }
    };
    std::iter::repeat_with(next).take(ARRIVALS).collect()
}

/// The percentage of the requests that `place` has no room for.
fn refusals<P>(requests: &[Request], mut place: impl FnMut(&[(Request, P)], usize) -> Option<P>) -> f64 {
    let (mut held, mut refused) = (Vec::<(Request, P)>::new(), 0.0);
    for request in requests {
        held.retain(|(running, _)| running.ends > request.arrives);
        match place(&held, request.profile) {
            Some(place) => held.push((*request, place)),
            None => refused += 1.0,
        }
    }
    100.0 * refused / requests.len() as f64
}

impl Board {
    fn h100() -> Self {
        let gpu = SimDriver::in_memory("H100-80GB").unwrap().open().unwrap().observe().unwrap().gpus.remove(0);
        let mig = gpu.mig.clone().unwrap();
        let find = |name: &str| mig.profiles.iter().find(|it| it.name.to_string() == name).unwrap().clone();
        let profiles = PROFILES.map(find).to_vec();
        let fits = |set: &Counts| {
            let counts = profiles.iter().zip(set).map(|(profile, count)| (profile.name.clone(), u32::from(*count)));
            plan_gpu(&gpu, &Want::Devices(counts.collect()), &[]).is_ok()
        };
        let (mut sets, mut open) = (BTreeSet::new(), vec![Counts::default()]);
        while let Some(set) = open.pop() {
            if fits(&set) && sets.insert(set) {
                open.extend((0..PROFILES.len()).map(|profile| counted(set, [profile])));
            }
        }
        Self { mig, profiles, sets }
    }

    fn first_fit(&self, held: &[(Request, Place)], profile: usize) -> Option<Place> {
        (0..GPUS).find_map(|gpu| {
            let here = || held.iter().filter(|(_, place)| place.0 == gpu);
            let set = counted(Counts::default(), here().map(|(request, _)| request.profile).chain([profile]));
            let is_free = |at: &&Placement| self.sets.contains(&set) && here().all(|(_, place)| !place.1.overlaps(at));
            Some((gpu, *self.profiles[profile].placements.iter().find(is_free)?))
        })
    }

    fn migd(&self, held: &[(Request, Place)], profile: usize) -> Option<Place> {
        let mut pools: Vec<Pool> = (0..GPUS).map(|_| Pool::new(&self.mig, Vec::new())).collect();
        for (request, (gpu, placement)) in held {
            let profile = DeviceProfile::Instance(self.profiles[request.profile].name.clone());
            pools[*gpu].occupants.push(Occupant { profile, placement: *placement, tenure: Tenure::Passing, serial: 0 });
        }
        let offers: Offers =
            (0..GPUS).map(|gpu| (gpu, DeviceProfile::Instance(self.profiles[profile].name.clone()))).collect();
        place_lease(&mut pools, &[offers])?.pop().map(|spot| (spot.pool, spot.placement))
    }

    fn repack(&self, held: &[(Request, ())], profile: usize, known: &mut HashMap<Counts, usize>) -> Option<()> {
        let all = counted(Counts::default(), held.iter().map(|(request, ())| request.profile).chain([profile]));
        (self.fewest_gpus(all, known) <= GPUS).then_some(())
    }

    /// Exact: some GPU holds one of the largest instances, so it tries each set that has one.
    fn fewest_gpus(&self, counts: Counts, known: &mut HashMap<Counts, usize>) -> usize {
        let Some(largest) = counts.iter().rposition(|count| *count > 0) else { return 0 };
        if let Some(fewest) = known.get(&counts) {
            return *fewest;
        }
        let rest = |set: &Counts| std::array::from_fn(|profile| counts[profile].saturating_sub(set[profile]));
        let sets = self.sets.iter().filter(|set| set[largest] > 0);
        let fewest = 1 + sets.map(|set| self.fewest_gpus(rest(set), known)).min().unwrap();
        known.insert(counts, fewest);
        fewest
    }
}

fn counted(mut counts: Counts, profiles: impl IntoIterator<Item = usize>) -> Counts {
    profiles.into_iter().for_each(|profile| counts[profile] += 1);
    counts
}
