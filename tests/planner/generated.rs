//! Layouts that come from the hardware.

use migd::gpu::sim::machine::Host;
use migd::model::{Layout, Observation, Want};
use migd::plan::{generated_layout, generated_layouts, plan_gpu, select};

use crate::support::{Sim, devices, mig_boards};

fn entries(layout: &Layout) -> Vec<(String, Want)> {
    let filters =
        |entry: &migd::model::Entry| entry.selector.filters.iter().map(ToString::to_string).collect::<Vec<_>>();
    layout.entries.iter().map(|entry| (filters(entry).join(" "), entry.want.clone())).collect()
}

#[test]
fn names_parse_without_hardware() {
    let want = |name| generated_layout(name, &Observation::default()).map(|layout| layout.entries[0].want.clone());
    for (name, profile) in [
        ("all-1g", "1g"),
        ("all-1g.me", "1g+me"),
        ("all-1g.10gb.me", "1g.10gb+me"),
        ("all-1g.24gb.me.all", "1g.24gb+me.all"),
        ("all-1g.24gb-me", "1g.24gb-me"),
        ("all-1c.3g.40gb", "1c.3g.40gb"),
    ] {
        assert_eq!(want(name), Some(Want::Fill(profile.parse().unwrap())));
    }
    assert_eq!(want("all-enabled"), Some(devices("")));
    assert_eq!(want("all-disabled"), Some(Want::Disabled));
    for name in ["all-", "all-balanced-a30", "all-1g.10g", "1g.10gb", "research", "all-é.é"] {
        assert_eq!(want(name), None, "{name}");
    }
}

#[test]
fn a_listed_layout_gives_what_its_name_gives() {
    for board in mig_boards() {
        let sim = Sim::off(board);
        let host = sim.observe();
        let layouts = generated_layouts(&host);
        let profiles = &host.gpus[0].mig.as_ref().unwrap().profiles;
        let has_balanced = profiles.iter().any(|profile| profile.name.slices >= 4);
        assert_eq!(layouts.len(), 4 + usize::from(has_balanced) + profiles.len(), "{board}");
        for listed in layouts {
            let named = generated_layout(&listed.name, &host).unwrap();
            assert_eq!((&entries(&listed)[0].0[..], &entries(&named)[0].0[..]), ("", ""), "one model needs no filter");
            assert_eq!(sim.plan(&listed.entries[0].want), sim.plan(&named.entries[0].want), "{}", listed.name);
        }
    }
}

#[test]
fn a_mixed_host_gets_filters() {
    let layouts = generated_layouts(&Sim::off("A100-40GB,A100-80GB,H100,A30,T4").observe());
    let listed = |name| entries(layouts.iter().find(|layout| layout.name == name).unwrap());
    assert_eq!(listed("all-disabled"), [(String::new(), Want::Disabled)]);
    assert_eq!(
        listed("all-1g.10gb"),
        [("0x20B010DE".into(), devices("1g.10gb:4")), ("0x20B210DE 0x233010DE".into(), devices("1g.10gb:7"))]
    );
    assert_eq!(
        listed("all-balanced")[1..3],
        [
            ("0x20B210DE".into(), devices("1g.10gb:2 2g.20gb 3g.40gb")),
            ("0x20B710DE".into(), devices("1g.6gb:2 2g.12gb"))
        ]
    );
}

#[test]
fn a_name_selects_the_gpus_that_have_the_profile_or_else_all() {
    let sim = Sim::off("A100-80GB,A30,H100");
    let selected = |name| {
        let host = sim.observe();
        select(&generated_layout(name, &host).unwrap(), &[], &host).unwrap().wants
    };
    assert_eq!(["all-1g.10gb", "all-1g.6gb", "all-1g", "all-2g.10gb"].map(|name| selected(name).len()), [2, 1, 3, 3]);
    let (_, want) = selected("all-2g.10gb").pop_first().unwrap();
    assert!(plan_gpu(&sim.gpu(), &want, &[]).unwrap_err().message.contains("did you mean 2g.20gb?"));

    sim.steer(|machine| machine.host.version = Host::R535.into());
    assert_eq!(selected("all-1g.6gb").len(), 3, "a GPU that lists nothing may have it");
}

#[test]
fn all_balanced_leaves_out_a_board_of_two_slices() {
    let host = Sim::off("RTX-PRO-4500,H100").observe();
    let wants = select(&generated_layout("all-balanced", &host).unwrap(), &[], &host).unwrap().wants;
    assert_eq!(wants.into_keys().collect::<Vec<_>>(), [host.gpus[1].address]);
}
