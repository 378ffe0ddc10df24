//! Files of each released format, which every later migd must read. Never edit these fixtures: add a new folder.

use std::path::Path;

use migd::gpu::sim::machine::{Call, Trap};
use migd::model::{
    Fate, FaultKind, HostState, JobKind, JobResult, Lease, Phase, Progress, Remedy, Request, Severity, Status, Viewer,
};
use migd::store::{
    FailureCause, Format, History, JobState, LastChange, Lasting, Ledger, Reboots, State, UsageDay, Waiting,
};
use serde_json::Value;

use crate::world::*;

const CHOICE: &str = "/etc/migd/selected.toml";

fn fixture_of(version: u32, name: &str) -> String {
    let folder = Path::new(env!("CARGO_MANIFEST_DIR")).join(format!("tests/fixtures/formats/v{version}"));
    std::fs::read_to_string(folder.join(name)).unwrap()
}

fn fixture(name: &str) -> String {
    fixture_of(1, name)
}

fn install<T: Format>(world: &World) {
    world.disk.put(&format!("/var/lib/migd/{}", T::FILE), &fixture(T::FILE));
}

/// What a fixture holds and what migd would write for it, both without their version.
fn read_and_written<T: Format>(version: u32) -> (Value, Value) {
    let (world, text) = (World::new("A30"), fixture_of(version, T::FILE));
    world.disk.put(&format!("/var/lib/migd/{}", T::FILE), &text);
    let loaded = world.store().load::<T>();
    assert_eq!(loaded.unreadable, None);
    let mut held: Value = serde_json::from_str(&text).unwrap();
    assert_eq!(held.as_object_mut().unwrap().remove("version"), Some(version.into()));
    (held, serde_json::to_value(loaded.value).unwrap())
}

/// What is written back shows that nothing was lost in reading.
fn assert_read_whole<T: Format>(version: u32) {
    let (held, written) = read_and_written::<T>(version);
    assert_eq!(written, held, "{} of version {version}", T::FILE);
}

#[test]
fn every_file_is_read_whole() {
    (2..=State::VERSION).for_each(assert_read_whole::<State>);
    assert_read_whole::<Reboots>(Reboots::VERSION);
    (1..=LastChange::VERSION).for_each(assert_read_whole::<LastChange>);
    (1..=History::VERSION).for_each(assert_read_whole::<History>);

    let world = World::new("A30");
    world.disk.put(CHOICE, &fixture("selected.toml"));
    world.save_choice(world.saved().as_ref());
    let parse = |text: String| text.parse::<toml::Table>().unwrap();
    let in_latest_format = fixture("selected.toml").replace("version = 1", "version = 4");
    assert_eq!(parse(world.disk.text(CHOICE).unwrap()), parse(in_latest_format));
}

#[test]
fn the_first_format_of_the_state_is_migrated_whole() {
    let (old, new) = read_and_written::<State>(1);
    for job in ["running", "parked"] {
        for (key, value) in old[job].as_object().unwrap() {
            match key.as_str() {
                "job" => assert_eq!(new[job]["id"], *value),
                "manage_clients" => assert_eq!(new[job]["permissions"][key], *value),
                "settled" => {}
                _ => assert_eq!(new[job][key], *value, "{job}.{key}"),
            }
        }
    }
    let state: State = serde_json::from_value(new).unwrap();
    assert_eq!([state.running, state.parked].map(|job| job.unwrap().state), [JobState::Changing, JobState::Parked]);
    let failure = state.failure.unwrap();
    assert_eq!((state.last_job, failure.cause), (9, FailureCause::Boot));
    assert_eq!(old["alarm"]["message"], failure.message);
}

#[test]
fn every_file_that_migd_keeps_has_a_fixture() {
    let world = World::new("A30");
    world.pass_through(Default::default());
    world.submit(&Request::new("4g")).unwrap();
    world.reboot();
    let kept: Vec<String> = world.disk.files().into_iter().filter(|file| !file.starts_with("/run")).collect();
    assert_eq!(kept.len(), 5, "{kept:?}");
    for file in kept {
        let text = world.disk.text(&file).unwrap();
        let version = text.split("version").nth(1).and_then(|rest| rest.chars().find_map(|c| c.to_digit(10)));
        assert!(fixture_of(version.unwrap(), file.rsplit('/').next().unwrap()).contains("version"));
    }
}

#[test]
fn a_client_reads_the_words_and_keys_of_a_later_daemon() {
    const WORDS: [&str; 7] = ["state", "phase", "result", "kind", "action", "fate", "severity"];
    fn from_the_future(value: &mut Value) {
        match value {
            Value::Array(items) => items.iter_mut().for_each(from_the_future),
            Value::Object(fields) => {
                if WORDS.iter().any(|key| fields.contains_key(*key)) {
                    fields.insert("novelty".to_owned(), 1.into());
                }
                for (key, field) in fields {
                    match key.as_str() {
                        key if WORDS.contains(&key) => *field = "novel".into(),
                        "phase_seconds" => field["novel"] = 0.5.into(),
                        _ => from_the_future(field),
                    }
                }
            }
            _ => {}
        }
    }
    fn later<T: serde::Serialize + serde::de::DeserializeOwned>(now: T) -> T {
        let mut value = serde_json::to_value(now).unwrap();
        from_the_future(&mut value);
        serde_json::from_value(value).unwrap()
    }

    let world = World::with("A30", "2g");
    world.plant(Trap::new(Call::Change, DRIVER_ERROR));
    let job = later(world.expect(&Request::new("4g"), JobResult::RolledBack));
    assert_eq!((job.result, job.kind, job.exit_code()), (JobResult::Unknown, JobKind::Unknown, 6));
    assert_eq!((job.error.unwrap().kind, job.gpus[0].instances[0].fate), (FaultKind::Unknown, Fate::Unknown));

    world.set_hardware(0, "on");
    let running = Progress { id: 1, layout: "4g".into(), phase: Phase::Plan, fraction: 0.0, activity: String::new() };
    let status = later(Status { job: Some(running), ..world.status() });
    assert_eq!((status.state, status.remedy), (HostState::Unknown, Some(Remedy::Unknown)));
    assert!(status.job.unwrap().phase == Phase::Unknown && !status.state.is_healthy());
    assert_eq!(later(world.engine().doctor(&world.engine().read(), &Viewer::Root))[0].severity, Severity::Unknown);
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
    install::<State>(&world);
    install::<History>(&world);
    world.host.state().running.remove(KUBELET);
    assert_eq!(world.restart().unwrap().result, JobResult::RolledBack);
    assert_eq!(world.hardware(), ["3g.40gb@0=21 1g.10gb@6="]);
    assert_eq!(world.trace.count("restart resume.service"), 1);
    world.assert_clients_run();
    assert_eq!(world.engine().history().unwrap().iter().map(|job| job.id).collect::<Vec<_>>(), [7, 9]);
}

#[test]
fn a_saved_pool_and_its_leases_come_back() {
    let world = World::new("2xH100");
    world.disk.put(CHOICE, &fixture_of(2, "selected.toml"));
    world.disk.put("/var/lib/migd/leases.json", &fixture("leases.json"));
    world.reboot();
    assert_eq!(world.hardware(), ["2g.20gb@0 3g.40gb@4", "1g.10gb@6"]);
    let terms = |lease: &Lease| (lease.id, lease.name.clone(), lease.uid, lease.expires_usec);
    let expected = [(1, Some("infer".to_owned()), 1000, None), (2, None, 1001, Some(1_800_003_600_000_000))];
    assert_eq!(Vec::from_iter(world.leases().iter().map(terms)), expected);
    assert!(world.acquire(7, request("1g")).unwrap().id > 2);
    world.save_choice(world.saved().as_ref());
    let parse = |text: String| text.parse::<toml::Table>().unwrap();
    assert_eq!(
        parse(world.disk.text(CHOICE).unwrap()),
        parse(fixture_of(2, "selected.toml").replace("version = 2", "version = 4"))
    );
}

#[test]
fn the_first_ledger_keeps_its_leases_and_its_queue() {
    let world = World::new("2xH100");
    world.disk.put(CHOICE, &fixture_of(2, "selected.toml"));
    world.disk.put("/var/lib/migd/leases.json", &fixture("leases.json"));
    world.reboot();
    world.machine(|machine| machine.create(1, "2g.20gb", Some(4), None)).unwrap();
    let mut text = fixture("ledger.json").replace("boot-0", "boot-1");
    for (gpu, start, old) in [(0, 0, "MIG-44a4a637"), (1, 6, "MIG-9c450b7f"), (1, 4, "MIG-be5e2581")] {
        let now = world.engine().read().unwrap().gpus[gpu].instance_at(start).unwrap().compute[0].uuid.clone();
        let at = text.find(old).unwrap();
        text.replace_range(at..at + 40, &now.unwrap());
    }
    world.disk.put("/run/migd/ledger.json", &text);
    world.restart();
    world.trace.clear();
    world.step();
    let list = world.lease_list(0);
    assert_eq!(Vec::from_iter(list.leases.iter().map(|it| (it.id, it.pid))), [(1, None), (2, None), (3, Some(1002))]);
    assert_eq!((world.actions(), world.state(), list.waiting[0].uid), (vec![], HostState::Ready, 1003));
    let _again = world.queue(1003, on_gpu(1, waiting("7g")));
    assert_eq!(Vec::from_iter(world.lease_list(0).waiting.iter().map(|it| it.id)), [list.waiting[0].id]);
}

#[test]
fn the_files_of_leases_are_read_whole() {
    fn assert_whole<T: Format>(name: &str) {
        let text = fixture_of(T::VERSION, name);
        let mut held: Value = serde_json::from_str(&text).unwrap();
        held.as_object_mut().unwrap().remove("version");
        assert_eq!(serde_json::to_value(T::parse(&text, T::VERSION).unwrap()).unwrap(), held, "{name}");
    }
    assert_whole::<Ledger>("ledger.json");
    assert_whole::<Lasting>("leases.json");
    assert_whole::<Waiting>("queue.json");
    assert_whole::<UsageDay>("usage.json");
}

#[test]
fn saved_names_come_back_and_so_does_maintenance() {
    let world = World::with_models("2xH100", &["chat", "large", "old"]);
    world.disk.put(CHOICE, &fixture_of(3, "selected.toml"));
    world.disk.put("/var/lib/migd/maintenance.json", &fixture("maintenance.json"));
    world.reboot();
    assert_eq!(world.services(), ["chat 0:3g.40gb@4"]);
    world.save_choice(world.saved().as_ref());
    assert_eq!(world.disk.text(CHOICE).unwrap(), fixture_of(3, "selected.toml").replace("version = 3", "version = 4"));
    for (path, version) in [("/var/lib/migd/maintenance.json", 1), ("/run/migd/names.json", 1)] {
        assert_eq!(world.disk.text(path).unwrap(), fixture_of(version, path.rsplit('/').next().unwrap()));
    }
    world.change(&end_maintenance());
    assert_eq!(world.services(), ["chat 0:3g.40gb@4", "large 1:whole"]);
}

#[test]
fn a_saved_pool_of_whole_gpus_comes_back() {
    let world = World::new("A100,T4");
    world.machine(|machine| machine.force_mode(0, true)).unwrap();
    world.disk.put(CHOICE, &fixture_of(4, "selected.toml"));
    world.reboot();
    assert_eq!(world.acquire(7, request("gpu:2")).unwrap().devices.len(), 2);
    world.save_choice(world.saved().as_ref());
    assert_eq!(world.disk.text(CHOICE).unwrap(), fixture_of(4, "selected.toml"));
}

#[test]
fn a_saved_pool_for_slurm_is_read_whole_beside_one_of_whole_gpus() {
    let (world, text) = (World::new("2xH100"), fixture_of(4, "selected-slurm.toml"));
    world.disk.put(CHOICE, &text);
    let saved = world.saved().unwrap();
    let wants: Vec<_> = saved.entries.iter().flat_map(|entry| &entry.want).collect();
    assert_eq!(wants[0].slurm_shard().unwrap().to_string(), "1g.10gb");
    assert!(wants[1].is_whole_pool());
    world.save_choice(Some(&saved));
    assert_eq!(world.disk.text(CHOICE).unwrap(), text);
}
