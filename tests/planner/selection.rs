//! Which GPUs a layout selects.

use migd::model::{Entry, Fault, FaultKind, GpuRef, Layout, LostGpu, Observation, Selector, Want};
use migd::plan::select;

use crate::support::Sim;

/// GPUs 0 and 1 are H100, 2 has no MIG, and 3 is an A30.
fn host() -> Observation {
    Sim::off("2xH100,T4,A30").observe()
}

fn list(devices: &str) -> Vec<GpuRef> {
    devices.split_whitespace().map(|device| device.parse().unwrap()).collect()
}

/// Entries are devices, a filter and whether MIG is on. Gives each GPU's index and mode, and the warnings.
fn run(host: &Observation, entries: &[(&str, &str, bool)], only: &str) -> Result<(String, Vec<String>), Fault> {
    let entry = |&(devices, filter, on): &(&str, &str, bool)| Entry {
        selector: Selector {
            devices: (devices != "all").then(|| list(devices)),
            filters: filter.parse().into_iter().collect(),
        },
        want: if on { Want::Keep } else { Want::Disabled },
    };
    let selection =
        select(&Layout { name: "test".into(), entries: entries.iter().map(entry).collect() }, &list(only), host)?;
    let modes = selection.wants.iter().map(|(address, want)| {
        format!("{}={}", host.gpu(*address).unwrap().index, if want.enabled() { "on" } else { "off" })
    });
    Ok((modes.collect::<Vec<_>>().join(" "), selection.warnings))
}

#[test]
fn what_is_selected_without_a_warning() {
    let host = host();
    let named = format!("{} {}", host.gpus[1].address, host.gpus[3].uuid);
    for (entries, only, expected) in [
        (&[("all", "", true)][..], "", "0=on 1=on 3=on"),
        (&[("all", "", true)], "3 0", "0=on 3=on"),
        (&[(&named, "", true)], "", "1=on 3=on"),
        (&[("1 2", "", false)], "", "1=off"),
        (&[("0 2", "", true)], "0", "0=on"),
        (&[("0 1 2 3", "a30", true)], "", "3=on"),
        (&[("all", "0x20B210DE", true), ("all", "0x20B710DE", false)], "", "3=off"),
    ] {
        assert_eq!(run(&host, entries, only).unwrap(), (expected.into(), vec![]), "{entries:?}");
    }
}

#[test]
fn overlaps_and_indexes_beyond_the_host_are_warnings() {
    let (selected, warnings) = run(&host(), &[("all", "", true), ("1 6 7", "", false)], "").unwrap();
    assert_eq!(selected, "0=on 1=off 3=on");
    let expected = [
        "the layout names GPUs 6, 7, which this host does not have",
        "more than one entry selects GPU 1; the last one wins",
    ];
    assert_eq!(warnings, expected);
}

#[test]
fn refusals() {
    use FaultKind::{InvalidArgs, InvalidLayout};
    for (entry, only, kind, words) in [
        (("all", "0x20B210DE", true), "", InvalidLayout, "\n  3  0000:4e:00.0  0x20B710DE  NVIDIA A30"),
        (("9", "", true), "", InvalidLayout, "selects no GPU"),
        (("0 0000:65:00.0", "", true), "", InvalidLayout, "names 0000:65:00.0, which is not on this host"),
        (("0 GPU-abc", "", true), "", InvalidLayout, "names GPU-abc, which is not"),
        (("0 2", "", true), "", InvalidLayout, "turns MIG on for GPU 2 (Tesla T4"),
        (("all", "", true), "0 9", InvalidArgs, "there is no GPU 9"),
        (("all", "", false), "2", InvalidArgs, "does not support MIG"),
        (("0", "", true), "0 1", InvalidArgs, "has no entry for GPU 1"),
    ] {
        let fault = run(&host(), &[entry], only).unwrap_err();
        assert!(fault.kind == kind && fault.message.contains(words), "{fault:?}");
    }
}

#[test]
fn a_lost_gpu_refuses_every_entry_that_could_cover_it() {
    let mut host = host();
    let gone = host.gpus.remove(1);
    for address in [Some(gone.address), None] {
        host.lost = vec![LostGpu { index: 1, address, error: "it fell off the bus".into() }];
        for devices in ["all", "0 1 3", &format!("0 3 {}", gone.address), &format!("0 3 {}", gone.uuid)] {
            let entries = [(devices, "", true)];
            let message = run(&host, &entries, "").unwrap_err().message;
            assert!(
                message.ends_with("it fell off the bus. Repair it, or name the others with --gpu 0,3"),
                "{message}"
            );
            assert_eq!(run(&host, &entries, "0 3").unwrap(), ("0=on 3=on".into(), vec![]));
            assert!(run(&host, &entries, "1").unwrap_err().message.contains("cannot read"));
        }
        assert_eq!(run(&host, &[("0", "", true)], "").unwrap().0, "0=on");
    }
}

#[test]
fn random_layouts_select_what_trying_every_entry_on_every_gpu_selects() {
    let host = Sim::off("2xH100,A30,H100,A100").observe();
    let names = ["0", "1", "4", "0000:47:00.0", &host.gpus[3].uuid.to_uppercase()];
    let mut random = fastrand::Rng::with_seed(1);
    for _ in 0..500 {
        let mut entry = |_| {
            let devices = random
                .bool()
                .then(|| (0..random.u8(1..4)).map(|_| random.choice(names).unwrap().parse().unwrap()).collect());
            let filters =
                (0..random.u8(..3)).map(|_| random.choice(["h100", "A30", "0x20B210DE"]).unwrap().parse().unwrap());
            let filters = filters.collect();
            Entry {
                selector: Selector { devices, filters },
                want: Want::Fill(format!("{}g", random.u16(1..)).parse().unwrap()),
            }
        };
        let layout = Layout { name: "random".into(), entries: (0..3).map(&mut entry).collect() };
        let last = |gpu| layout.entries.iter().rfind(|entry| entry.selector.matches(gpu));
        let expected = host.gpus.iter().filter_map(|gpu| Some((gpu.address, last(gpu)?.want.clone()))).collect();
        assert_eq!(select(&layout, &[], &host).unwrap_or_default().wants, expected, "{layout:?}");
    }
}
