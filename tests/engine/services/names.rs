//! Which instance a name has, and which names are refused.

use migd::model::{
    Binding, Change, FaultKind, HostState, JobResult, LeaseRequest, NameFate, NameStatus, Request, SmallChange, Viewer,
};

use super::{LAYOUT, serving_host};
use crate::world::*;

fn places(world: &World) -> Vec<String> {
    let place = |name: NameStatus| format!("{} {}@{}", name.name, name.devices[0].gpu, name.devices[0].start.unwrap());
    world.status().names.into_iter().map(place).collect()
}

fn add_named(profile: &str, name: &str, units: &[&str]) -> Request {
    let binding = Binding { name: name.into(), units: units.iter().map(|unit| model(unit)).collect() };
    Change::Small(SmallChange::Add(profile.parse().unwrap(), Some(binding))).into()
}

#[test]
fn the_order_in_the_file_makes_no_difference() {
    let world = serving_host();
    let report = world.expect(&serve(&["1g:rerank 3g:chat 2g:asr", "1g:tts 2g:embed"]), JobResult::Unchanged);
    assert!(!report.changed && world.actions().is_empty());
}

#[test]
fn equal_instances_keep_their_names_through_changes_and_boots() {
    let world = World::with_models("H100", &["a", "m", "z"]);
    world.change(&serve(&["1g:z"]));
    world.change(&serve(&["1g:z 1g:m"]));
    world.change(&add_named("1g", "a", &["a"]));
    assert_eq!(world.stopped_models(), NOTHING);
    let before = world.services();
    world.reboot();
    assert_eq!(world.services(), before);
}

#[test]
fn two_names_do_not_swap_when_their_units_do() {
    let world = World::with_models("H100", &["a", "b"]);
    world.change(&serve(&["1g:a 1g:b"]));
    let before = places(&world);
    let crossed = entry_of(0, "1g:a 1g:b").replace("@a", "@x").replace("@b", "@a").replace("@x", "@b");
    assert_eq!(world.change(&from_file(&crossed)).driver_changes, 0);
    assert_eq!((places(&world), &world.serving()[&model("a")].name[..]), (before, "b"));
}

#[test]
fn a_name_that_must_move_is_the_one_without_a_running_service_and_the_plan_says_so() {
    let world = World::with_models("H100", &["chat", "asr"]);
    world.change(&serve(&["1g:_idle@0 1g:asr@4"]));
    let request = serve(&["1g:_idle 1g:asr 3g:chat"]);
    let plan = world.engine().plan(&request, &world.engine().read().unwrap(), &Viewer::Root).unwrap();
    let fates: Vec<_> = plan.names.iter().map(|it| (&it.name[..], it.fate)).collect();
    assert_eq!(fates, [("asr", NameFate::Kept), ("chat", NameFate::New), ("idle", NameFate::Moved)]);
    assert_says(plan.warnings.join("\n"), &["idle has to move"]);
    assert_eq!((plan.units.stop, plan.units.start), (vec![], vec![model("chat")]));
    world.change(&Request { expect_plan: Some(plan.digest), ..request });
    assert_eq!(world.stopped_models(), NOTHING);
}

#[test]
fn naming_what_exists_changes_no_gpu_and_a_unit_keeps_the_instance_that_it_runs_on() {
    let world = World::with_models("H100", &["a", "b", "c"]);
    world.apply("1g:7");
    for (name, at) in [("a", 5), ("b", 2), ("c", 2)] {
        world.host.run(&model(name));
        world.spawn(0, Some(at), migd::gpu::sim::machine::UserKind::Compute, "python", &model(name));
    }
    let report = world.change(&serve(&["1g:a 1g:b 1g:c 1g 1g 1g 1g"]));
    assert_eq!((report.driver_changes, world.stopped_models()), (0, vec!["c".to_owned()]));
    assert_eq!(places(&world)[..2], ["a 0@5", "b 0@2"]);
}

#[test]
fn a_service_is_not_put_on_an_instance_that_somebody_uses() {
    let world = World::with_models("H100", &["chat"]);
    world.apply("3g:2");
    world.occupy(0, Some(0));
    world.change(&serve(&["3g:chat 3g"]));
    assert_eq!(world.services(), ["chat 0:3g.40gb@4"]);
    let refusal = world.refusal(&serve(&["3g:chat@0 3g"]));
    assert_says(refusal, &["train.service", "would give that device to the units of chat"]);
}

#[test]
fn a_renamed_instance_keeps_its_service_running() {
    let world = serving_host();
    let renamed = entry_of(0, LAYOUT[0]).replace("name: chat", "name: talk");
    let report = world.expect(&from_file(&renamed), JobResult::Unchanged);
    assert!(report.changed && world.stopped_models().is_empty());
    assert!(world.disk.text("/run/migd/instances/chat.env").is_none());
    assert!(
        world.disk.text("/run/migd/instances/talk.env").unwrap().contains(&world.serving()[&model("chat")].uuids[0])
    );
}

#[test]
fn one_entry_serves_every_gpu_and_whole_gpus_share_a_name() {
    let world = World::with_models("4xH100", &["w0", "w1", "large"]);
    let whole = "{devices: [2, 3], mig-enabled: false, name: large, units: [model@large]}";
    world.change(&from_file(&format!("{}, {whole}", entry_of(0, "7g:w%g").replace("[0]", "all"))));
    assert_eq!(world.services(), ["large 2:whole 3:whole", "w0 0:7g.80gb@0", "w1 1:7g.80gb@0"]);
    assert_says(world.refusal(&resize("large", "3g")), &["whole GPUs"]);
    assert_says(world.refusal(&add(&[2], "1g")), &["belongs to large"]);
    assert_says(world.refusal(&on(&[3], "all-1g.10gb")), &["one of the GPUs of large", "2,3"]);
    world.change(&from_file(&format!("{}, {}", whole.replace("2, 3", "2"), entry_of(3, "7g"))));
    assert_eq!((&world.services()[0][..], world.stopped_models()), ("large 2:whole", vec!["large".to_owned()]));
}

#[test]
fn an_instance_with_several_devices_gives_all_of_them() {
    let world = World::with_models("H100", &["a"]);
    world.change(&from_file(&entry_of(0, "3g:a").replace("name:", "compute: [2, 1], name:")));
    assert_eq!(world.serving()[&model("a")].uuids.len(), 2);
}

#[test]
fn a_name_or_a_unit_that_occurs_twice_is_refused() {
    let world = serving_host();
    let twice = "{devices: [0], mig-enabled: false, name: x}, {devices: [1], mig-enabled: false, name: x}";
    for (request, words) in [
        (serve(&["1g:a 1g:a"]), "the name \"a\" occurs twice"),
        (serve(&["1g:a", "1g:a"]), "the name a would occur twice, on GPU 0 and on GPU 1"),
        (from_file(&entry_of(0, "1g:a").replace("[0]", "all")), "put %g in it"),
        (add_named("1g", "chat", &[]), "the name chat would occur twice on GPU 0; choose"),
        (serve(&["1g:tts"]), "the name tts would occur twice"),
        (add_named("1g", "other", &["chat"]), "the unit model@chat.service would occur twice"),
        (from_file(twice), "has the name x twice"),
        (serve(&["1g:3g"]), "reads as a profile"),
        (serve(&["1g:20gb"]), "reads as a size"),
        (serve(&["1g:_MIG-5f1c0a52-7d3e-4b19-9c60-2e8a41b7d903"]), "reads as a UUID"),
        (Request { persist: false, ..serve(&LAYOUT) }, "`units` needs a saved layout"),
        (Request { steered: true, ..serve(&["7g:chat"]) }, "kubelet would hand out"),
    ] {
        assert_says(world.refusal(&request), &[words]);
    }
}

#[test]
fn a_layout_and_a_lease_never_share_a_name() {
    let world = World::with_models("H100", &["chat"]);
    let pooled = |instances| from_file(&entry_of(0, instances).replace("mig-enabled", "on-demand: true, mig-enabled"));
    world.change(&pooled("3g:chat"));
    let lease = |name: &str| LeaseRequest { name: name.parse().ok(), ..request("1g") };
    assert_eq!(world.acquire(7, lease("chat")).unwrap_err().kind, FaultKind::InUse);
    world.acquire(7, lease("dev")).unwrap();
    assert_says(world.refusal(&pooled("3g:chat 1g:_dev")), &["lease 1 (dev)"]);
    world.change(&resize("chat", "2g"));
    assert!(world.status().gpus[0].on_demand && world.disk.text("/run/migd/leases/dev.env").is_some());
}

#[test]
fn a_small_change_keeps_the_other_names_and_never_takes_one_by_its_profile() {
    let world = serving_host();
    let before = world.services();
    world.change(&add(&[1], "1g"));
    world.change(&remove(&[1], "1g"));
    assert_says(world.refusal(&remove(&[1], "1g")), &["`migctl remove tts`"]);
    assert_says(world.refusal(&remove(&[], "chta")), &["did you mean chat?"]);
    assert_says(world.refusal(&resize("asr", "4g")), &["no room for asr as 4g", "It can be 1g.10gb"]);
    assert_eq!((world.services(), world.state()), (before.clone(), HostState::Ready));
    world.reboot();
    assert_eq!(world.services(), before);
}

#[test]
fn names_work_without_being_saved() {
    let world = World::with("H100", "7g");
    world.change(&Request { persist: false, ..serve(&["3g:_a 3g:_b"]) });
    assert_eq!(places(&world).len(), 2);
    world.change(&reapply());
    assert!(world.status().names.is_empty() && world.disk.text("/run/migd/instances/a.env").is_none());
}

#[test]
fn a_scheduler_that_would_hand_out_the_instance_refuses_its_units() {
    for manner in [Manner::Pods, Manner::Jobs, Manner::SteeredJobs] {
        let world = World::with_models("H100", &["chat"]);
        world.apply("7g");
        world.scheduler.state().manner = Some(manner);
        assert_says(world.refusal(&serve(&["7g:chat"])), &["would hand out the instances to which the layout binds"]);
        world.expect(&serve(&["7g:_chat"]), JobResult::Unchanged);
    }
}
