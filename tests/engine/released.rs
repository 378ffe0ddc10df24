//! The files that release 0.1.0 leaves at each crash point, which every later migd must take over.
//!
//! That release's engine was killed ahead of each effect of a job. Each distinct scene was kept, with how that
//! release ended the job after a restart of the daemon and after a reboot. Times in the files were set to one value.
//! Never edit these fixtures.

use std::collections::BTreeMap;
use std::path::Path;

use migd::gpu::sim::machine::Passthrough;
use migd::model::{HostState, JobResult, RebootPolicy};
use serde::Deserialize;

use crate::world::*;

#[derive(Deserialize)]
struct Fixture {
    /// The contents of the files, each once.
    texts: Vec<String>,
    crashes: Vec<Crash>,
}

#[derive(Deserialize)]
struct Crash {
    killed_after: String,
    scene: Scene,
    after_restart: Ending,
    after_reboot: Ending,
}

#[derive(Deserialize)]
struct Scene {
    /// From a path to its place in `texts`.
    files: BTreeMap<String, usize>,
    hardware: Vec<String>,
    running: Vec<String>,
    boots: u32,
    reboot_asked: bool,
}

#[derive(Debug, PartialEq, Deserialize)]
struct Ending {
    hardware: Vec<String>,
    saved: Option<String>,
    state: HostState,
    running: Vec<String>,
    after_units_ran: bool,
    reboots: usize,
    last_result: Option<JobResult>,
}

/// The host of one fixture, with MIG off and no file of migd's.
fn host_of(name: &str) -> World {
    let needs_reboot = ["parked", "reboot", "boot-after-reboot"].contains(&name);
    let world = World::new(if needs_reboot { "A30" } else { "A100,H100" });
    ["drain.service", "resume.service"].into_iter().for_each(|unit| world.install(unit, false));
    world.configure(|settings| {
        settings.clients.before = vec!["drain.service".into()];
        settings.clients.after = vec!["resume.service".into()];
        settings.reboot = if name == "parked" { RebootPolicy::Never } else { RebootPolicy::IfIdle };
    });
    if needs_reboot {
        world.pass_through(Passthrough::default());
    }
    world
}

fn staged(name: &str, scene: &Scene, texts: &[String]) -> World {
    let world = host_of(name);
    world.disk.power_cut(Loss::Everything);
    scene.files.iter().for_each(|(path, text)| world.disk.put(path, &texts[*text]));
    scene.hardware.iter().enumerate().for_each(|(gpu, contents)| world.set_hardware(gpu, contents));
    let mut host = world.host.state();
    host.running = scene.running.iter().cloned().collect();
    (host.boots, host.reboot_asked) = (scene.boots, scene.reboot_asked);
    drop(host);
    world
}

/// What the daemon makes of the scene, its first drift check included.
fn ending(name: &str, world: &World, reboots: bool) -> Ending {
    if reboots {
        world.power_off(Loss::Nothing);
    }
    world.restart();
    if name == "repair" && world.state() == HostState::Drifted {
        world.engine().repair().unwrap();
    }
    if reboots || name == "boot-after-reboot" {
        world.open_gate();
    }
    Ending {
        hardware: world.hardware(),
        saved: world.saved().map(|choice| choice.layout),
        state: world.state(),
        running: world.running(),
        after_units_ran: world.trace.count("restart resume") > 0,
        reboots: world.trace.count("reboot"),
        last_result: world.engine().history().unwrap().last().map(|job| job.result),
    }
}

const JOBS: [&str; 7] = ["apply", "apply-unsaved", "rollback", "parked", "reboot", "boot-after-reboot", "repair"];

fn path_of(name: &str) -> std::path::PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join(format!("tests/fixtures/formats/v1/crashes/{name}.json"))
}

#[test]
fn every_crash_of_the_release_ends_as_that_release_ended_it() {
    for name in JOBS {
        let fixture: Fixture = serde_json::from_str(&std::fs::read_to_string(path_of(name)).unwrap()).unwrap();
        assert!(fixture.crashes.len() > 5, "{name}");
        for crash in &fixture.crashes {
            for (reboots, expected) in [(false, &crash.after_restart), (true, &crash.after_reboot)] {
                let found = ending(name, &staged(name, &crash.scene, &fixture.texts), reboots);
                assert_eq!(found, *expected, "{name}, killed after {:?}, reboots: {reboots}", crash.killed_after);
            }
        }
    }
}
