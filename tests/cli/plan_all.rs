//! `plan --all` over many layouts.

use std::fs;

use crate::harness::{Daemon, Target};

#[test]
fn each_of_many_layouts_gets_its_own_answer_and_a_misfit_its_line() {
    let host = Daemon::new("A30");
    let layout = |nth: usize| {
        format!("  site-{nth}: [{{devices: all, mig-enabled: true, mig-devices: {{1g: {}}}}}]\n", 1 + nth % 5)
    };
    let file = host.sim.root().join("many.yaml");
    fs::write(&file, format!("mig-configs:\n{}", (0..600).map(layout).collect::<String>())).unwrap();
    let sessions = host.sim.counter("sessions");
    let answer = host.run(&format!("plan --all --json -f {}", file.display())).exits(2).json();
    let layouts = answer["layouts"].as_array().unwrap();
    assert_eq!(layouts.len(), 600);
    assert!(host.sim.counter("sessions") - sessions < 60, "the GPUs were read for each layout");
    for (nth, checked) in layouts.iter().enumerate() {
        assert_eq!(checked["layout"], format!("site-{nth}"));
        match checked["error"]["message"].as_str() {
            Some(message) => assert!(nth % 5 == 4 && message.contains(&format!("many.yaml:{}:", nth + 2)), "{message}"),
            None => assert_eq!(checked["plan"]["gpus"][0]["instances"].as_array().unwrap().len(), 1 + nth % 5),
        }
    }
}
