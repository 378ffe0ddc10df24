//! Input with two readings: it is refused with both, and nothing changes.

use crate::harness::{Daemon, Simulated, Target};

const ONE_LAYOUT: &str = "mig-configs: {one: [{devices: all, mig-enabled: true, mig-devices: {7g: 1}}]}";

#[test]
fn an_inline_item_that_asks_for_nothing_destroys_nothing() {
    let host = Simulated::new("H100");
    host.run("apply all-balanced").exits(0);
    host.run("apply 4g.40gb:0").exits(2).complains("one instance at placement 0").complains("a count of zero");
    host.run("apply 4g.40gb:0,3g.40gb").exits(2).complains("write 4g.40gb for one");
    for with_empty_variable in ["3g,", ",3g", "3g,,1g"] {
        host.run(&format!("apply {with_empty_variable}")).exits(2).complains("a comma has no profile beside it");
    }
    host.run("assert all-balanced").exits(0);
}

#[test]
fn a_space_between_two_gpus_is_not_taken_for_a_layout_or_a_device() {
    let host = Simulated::new("6xH100");
    host.run("apply all-balanced").exits(0);
    let file = host.home.path().join("one.yaml");
    std::fs::write(&file, ONE_LAYOUT).unwrap();
    let file = file.display();
    for command in [&format!("apply -f {file}"), "apply", "plan", "assert", "add", "remove", "acquire"] {
        host.run(&format!("{command} --gpu 4 5")).exits(2).complains("`--gpu 4,5`").complains("put 5 before --gpu");
    }
    host.run("run 1g --gpu 4 5 -- true").exits(125).complains("`--gpu 4,5`");
    host.run(&format!("apply 5 -f {file} --gpu 4")).exits(2).complains("cannot be combined with a file");
    host.run("assert all-balanced").exits(0);

    host.run("apply 0").exits(2).complains("`--gpu 0` for that GPU");
    host.run("apply 5 --gpu 4").exits(0);
    host.run("assert --gpu 4 4g").exits(0);
}

#[test]
fn remove_takes_no_bare_number_and_gives_each_thing_that_it_could_mean() {
    let host = Daemon::new("H100");
    host.run("apply 3g,1g:4").exits(0);
    let status = host.run("status --json").json();
    let instances = status["gpus"][0]["mig"]["instances"].as_array().unwrap();
    let small = instances.iter().find(|instance| instance["id"] == 9).unwrap();
    assert_eq!(small["profile"], "1g.10gb");
    let (uuid, changes) = (small["compute"][0]["uuid"].as_str().unwrap(), host.sim.counter("changes"));

    host.run("remove 9").exits(2).complains("3g.40gb for the profile with the id 9").complains(uuid);
    host.run("remove 0").exits(2).complains("`--gpu 0`");
    host.run("remove 77").exits(2).complains("migctl status");
    assert_eq!(host.sim.counter("changes"), changes);
}

#[test]
fn a_new_device_is_not_named_by_a_bare_number() {
    let host = Simulated::new("H100");
    host.run("apply all-on-demand").exits(0);
    for (command, code) in [("run {} -- true", 125), ("acquire {}", 2), ("add {}", 2)] {
        let with = |word: &str| host.run(&command.replace("{}", word)).exits(code);
        with("20").complains("1g.10gb+me for the profile").complains("20gb for that much memory");
        with("0").complains("7g.80gb for the profile").complains("`--gpu 0`");
        with("3").complains("3g for that many compute slices");
        with("20G").complains("20gb").complains("20GiB");
    }
    assert_eq!(host.run("status --json").json()["gpus"][0]["devices"].to_string(), "{}");
}

#[test]
fn a_product_name_selects_no_other_product_that_contains_it() {
    let host = Simulated::new("H200,GH200,B200,GB200");
    let plan = |filter: &str| {
        let layout = format!("mig-configs: {{a: [{{devices: all, device-filter: {filter}, mig-enabled: false}}]}}");
        host.feed("plan -f - --json", &layout)
    };
    for (index, filter) in ["H200", "gh200", "B200", "NVIDIA GB200"].into_iter().enumerate() {
        let gpus = plan(filter).exits(0).json()["gpus"].clone();
        assert_eq!((gpus.as_array().unwrap().len(), &gpus[0]["index"]), (1, &index.into()), "{filter}");
    }
    plan("H20").exits(2).prints("no GPU");
}
