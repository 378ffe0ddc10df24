//! The drivers: the real NVML code on the simulated library, and the in-process simulator.

mod agreement;
mod child;
mod faults;
mod files;
mod lost;
mod modes;
mod processes;
mod profiles;
mod replay;
mod selftest;
mod simulator;
#[path = "../support/mod.rs"]
mod support;

use std::time::{Duration, Instant};

use migd::gpu::nvml::NvmlDriver;
use migd::gpu::sim::SimDriver;
use migd::gpu::{Driver, DriverError, DriverErrorKind, Session};
use migd::model::{Gpu, Mig, PciAddress, Placement, Step};
use support::Sim;

const GPU0: PciAddress = PciAddress { domain: 0, bus: 0x07, device: 0, function: 0 };
const GPU1: PciAddress = PciAddress { bus: 0x0f, ..GPU0 };
const ON: Step = Step::SetMode { enabled: true };
const OFF: Step = Step::SetMode { enabled: false };
const PATIENCE: Duration = Duration::from_secs(60);

fn nvml(sim: &Sim) -> NvmlDriver {
    nvml_within(sim, PATIENCE)
}

fn nvml_within(sim: &Sim, timeout: Duration) -> NvmlDriver {
    NvmlDriver::new(sim.root().to_owned(), timeout).with_child_program(env!("CARGO_BIN_EXE_migctl").into())
}

/// The in-process face of the machine that `simctl` steers.
fn in_process(sim: &Sim, spec: &str) -> SimDriver {
    SimDriver::persistent(spec, &sim.root().join("var/lib/nvml-sim/state.json")).unwrap()
}

/// Runs a test on a fresh machine through each face.
fn on_both(spec: &str, test: impl Fn(&Sim, &dyn Driver)) {
    println!("through NVML");
    let sim = Sim::new(spec);
    test(&sim, &nvml(&sim));
    println!("in-process");
    let sim = Sim::new(spec);
    test(&sim, &in_process(&sim, spec));
}

fn gpu(driver: &dyn Driver) -> Gpu {
    driver.open().unwrap().observe().unwrap().gpus.remove(0)
}

fn mig(driver: &dyn Driver) -> Mig {
    gpu(driver).mig.unwrap()
}

fn change(driver: &dyn Driver, step: &Step) -> Result<(), DriverError> {
    driver.open().unwrap().change(GPU0, step)
}

fn create(session: &mut dyn Session, name: &str, start: u32) -> Result<(), DriverError> {
    let profiles = session.observe().unwrap().gpus.remove(0).mig.unwrap().profiles;
    let found = profiles.into_iter().find(|profile| profile.name.to_string() == name).unwrap();
    let placement = Placement { start, size: found.placements[0].size };
    session.change(GPU0, &Step::CreateInstance { profile: found.name, profile_id: found.id, placement })
}

fn create_compute(name: &str, start: u32) -> Step {
    Step::CreateCompute { profile: name.parse().unwrap(), start, compute_profile: None }
}

fn destroy_compute(name: &str, start: u32) -> Step {
    Step::DestroyCompute { profile: name.parse().unwrap(), start, id: 0 }
}

fn destroy(name: &str, start: u32) -> Step {
    Step::DestroyInstance { profile: name.parse().unwrap(), start }
}

#[track_caller]
fn assert_fails<T>(result: Result<T, DriverError>, kind: DriverErrorKind, words: &str) {
    let Err(error) = result else { panic!("expected {kind:?}, but it succeeded") };
    assert_eq!(error.kind, kind, "{error}");
    assert!(error.message.contains(words), "{words:?} is not in: {error}");
}

#[track_caller]
fn wait_until(mut done: impl FnMut() -> bool) {
    let started = Instant::now();
    while !done() {
        assert!(started.elapsed() < PATIENCE, "the condition never held");
        std::thread::sleep(Duration::from_millis(10));
    }
}
