//! Files of format version 1, which every later migd must read. Never edit these fixtures: add a new folder.

use std::path::Path;

use migd::model::{HostState, JobResult};
use migd::store::{Guard, History, Ledger, Record};

use crate::world::*;

const CHOICE: &str = "/etc/migd/selected.toml";

fn fixture(name: &str) -> String {
    std::fs::read_to_string(Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/fixtures/formats/v1").join(name)).unwrap()
}

fn install<R: Record>(world: &World) -> String {
    let path = format!("/var/lib/migd/{}", R::FILE);
    world.disk.put(&path, &fixture(R::FILE));
    path
}

/// What is written back shows that nothing was lost in reading.
fn assert_read_whole<R: Record>() {
    let world = World::new("A30");
    let path = install::<R>(&world);
    world.store().save(&world.store().load::<R>().unwrap()).unwrap();
    let parse = |text: String| serde_json::from_str::<serde_json::Value>(&text).unwrap();
    assert_eq!(parse(world.disk.text(&path).unwrap()), parse(fixture(R::FILE)));
}

#[test]
fn every_file_is_read_whole() {
    assert_read_whole::<Ledger>();
    assert_read_whole::<Guard>();
    assert_read_whole::<History>();

    let world = World::new("A30");
    world.disk.put(CHOICE, &fixture("selected.toml"));
    world.store().save_choice(world.saved().as_ref()).unwrap();
    let parse = |text: String| text.parse::<toml::Table>().unwrap();
    assert_eq!(parse(world.disk.text(CHOICE).unwrap()), parse(fixture("selected.toml")));
}

#[test]
fn every_file_that_migd_keeps_has_a_fixture() {
    let world = World::new("A30");
    world.pass_through(Default::default());
    world.submit(&migd::model::Request::new("4g")).unwrap();
    world.reboot();
    let kept: Vec<String> = world.disk.files().into_iter().filter(|file| !file.starts_with("/run")).collect();
    assert_eq!(kept.len(), 4, "{kept:?}");
    kept.iter().for_each(|file| assert!(fixture(file.rsplit('/').next().unwrap()).contains("version")));
}

#[test]
fn a_saved_choice_boots() {
    let world = World::new("6xA100,A30");
    world.machine(|machine| machine.gpus[3].uuid = "GPU-5f1c0a52-7d3e-4b19-9c60-2e8a41b7d903".into());
    [3, 5].into_iter().for_each(|gpu| world.machine(|machine| machine.force_mode(gpu, true)).unwrap());
    world.disk.put(CHOICE, &fixture("selected.toml"));
    world.reboot();
    let expected = [
        "2g.20gb@0 1g.10gb@2 1g.10gb@3 3g.40gb@4",
        "3g.40gb@0=11 1g.10gb+me@5",
        "on",
        "off",
        "2g.20gb@2=1",
        "on",
        "1g.6gb@0 1g.6gb@1 1g.6gb@2 1g.6gb@3",
    ];
    assert_eq!((world.hardware(), world.state()), (expected.map(String::from).to_vec(), HostState::Ready));
}

#[test]
fn an_interrupted_job_is_recovered_and_the_history_goes_on() {
    let world = World::new("A100");
    install::<Ledger>(&world);
    install::<History>(&world);
    world.host.state().running.remove(KUBELET);
    assert_eq!(world.restart().unwrap().result, JobResult::RolledBack);
    assert_eq!(world.hardware(), ["3g.40gb@0=21 1g.10gb@6="]);
    assert_eq!(world.trace.count("restart resume.service"), 1);
    world.assert_clients_run();
    assert_eq!(world.engine().history().unwrap().iter().map(|job| job.id).collect::<Vec<_>>(), [7, 9]);
}
