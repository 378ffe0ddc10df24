//! `export` and `generate-config`.

use serde_json::json;

use crate::Host;

fn mixed_host() -> Host {
    let host = Host::new("3xA100-80GB,A30-24GB,T4-16GB");
    host.ctl("create 0,2 3g.40gb at=4 compute=[1,2]");
    host
}

#[test]
fn equal_gpus_share_an_entry() {
    let host = Host::new("2xH100-80GB");
    host.parted("export").prints(
        "version: v1\nmig-configs:\n  current:\n  - devices: all\n    mig-enabled: false\n    mig-devices: {}\n",
    );
    let expected = json!({"version": "v1", "mig-configs": {"now": [
        {"device-filter": "0x20B210DE", "devices": [0, 2], "mig-enabled": true, "mig-devices": {"1c.3g.40gb": 1, "2c.3g.40gb": 1}},
        {"device-filter": ["0x1EB810DE", "0x20B210DE", "0x20B710DE"], "devices": [1, 3, 4], "mig-enabled": false, "mig-devices": {}},
    ]}});
    let host = mixed_host();
    assert_eq!(host.parted("export -o json -l now").json(), expected);
    assert_eq!(host.migctl("--json export -l now").json(), expected);
}

#[test]
fn what_is_exported_asserts_in_every_syntax() {
    let host = mixed_host();
    for format in ["yaml", "json", "toml"] {
        host.write("now", &host.migctl(&format!("export -o {format}")).ok().stdout);
        host.parted("assert -f now").ok();
    }
}

#[test]
fn an_incomplete_picture_is_not_exported_silently() {
    let host = Host::new("2xA100-80GB");
    host.ctl("create 0 3g.40gb at=4 compute=[]");
    host.migctl("export").ok().warns("3g.40gb at 4 has no compute instance");
    host.ctl("gpu 1 lost=true");
    let partial = host.migctl("export").ok().warns("GPU 1 cannot be read");
    assert!(partial.stdout.contains("devices: [0]"), "{partial:?}");
    host.migctl("checkpoint -f before.json").fails(7, "GPU 1 cannot be read");
    host.ctl("set driver=absent");
    host.migctl("export").fails(7, "driver");
}

#[test]
fn slurm_gets_types_and_device_minors() {
    let host = Host::new("2xA100-80GB");
    host.ctl("create 0 3g.40gb at=4 compute=[1,1]");
    host.migctl("export -o slurm").fails(7, "no device minor");
    host.ctl("caps");
    // GPU 0 is /dev/nvidia1, and the driver's table goes by that number.
    let (table, id) = (host.read("proc/driver/nvidia-caps/mig-minors"), &host.show()["gpus"][0]["instances"][0]["id"]);
    let cap = |part: &str| {
        let key = format!("gpu1/gi{id}/{part}access ");
        format!("/dev/nvidia-caps/nvidia-cap{}", table.lines().find_map(|line| line.strip_prefix(&key)).unwrap())
    };
    host.migctl("export -o slurm").prints(&format!(
        "# slurm.conf, on this node's line:\n\
         Gres=gpu:nvidia_a100-sxm4-80gb:1,gpu:nvidia_a100_1c.3g.40gb:2\n\
         # gres.conf:\n\
         Name=gpu Type=nvidia_a100_1c.3g.40gb MultipleFiles=/dev/nvidia1,{instance},{}\n\
         Name=gpu Type=nvidia_a100_1c.3g.40gb MultipleFiles=/dev/nvidia1,{instance},{}\n\
         Name=gpu Type=nvidia_a100-sxm4-80gb File=/dev/nvidia0",
        cap("ci0/"),
        cap("ci1/"),
        instance = cap(""),
    ));
}

#[test]
fn cuda_gets_the_uuids_that_nvidia_smi_lists() {
    let host = Host::new("2xH100-80GB");
    host.ctl("create 0 3g.40gb,3g.40gb");
    let listing = crate::run(std::process::Command::new(host.root().join("usr/bin/nvidia-smi")).arg("-L")).ok().stdout;
    let uuids = listing.split("UUID: ").skip(2).map(|rest| rest.split(')').next().unwrap());
    let mut expected: Vec<String> = uuids.map(|uuid| format!("CUDA_VISIBLE_DEVICES={uuid}")).collect();
    let mut lines: Vec<String> = host.migctl("export -o env").ok().stdout.lines().map(String::from).collect();
    expected.sort();
    lines.sort();
    assert_eq!((lines.len(), lines), (3, expected));
}

#[test]
fn a_generated_file_can_be_applied() {
    let host = Host::new("A100-80GB,A30-24GB");
    host.write("etc/migd/layouts.d/site.yaml", &crate::LAYOUTS.replace("off:", "all-disabled:"));
    host.parted("generate-config -f generated.yaml").prints("");
    host.parted("apply -f generated.yaml -c all-balanced").ok();
    assert_eq!((host.instances(0).len(), host.instances(1).len()), (4, 3));
    host.parted("apply -f generated.yaml -c all-disabled").ok();
    let layouts = &host.parted("generate-config -o json").json()["mig-configs"];
    assert_eq!(layouts["all-1g.10gb.me"][0]["mig-devices"], json!({"1g.10gb+me": 1}));
    assert_eq!(layouts.get("halves"), None);
}
