//! The driver root and the device nodes.

use std::fs;
use std::os::unix::fs::{FileTypeExt, MetadataExt};

use migd::gpu::DriverErrorKind::*;
use rustix::fs::{CWD, FileType, Mode, makedev, mknodat};

use super::*;

const LIBRARY: &str = "usr/lib/libnvidia-ml.so.1";

#[test]
fn the_library_is_found_where_distributions_and_talos_put_it() {
    for folder in ["usr/lib64", &format!("usr/lib/{}-linux-gnu", std::env::consts::ARCH), "usr/local/lib"] {
        let sim = Sim::new("H100");
        let folder = sim.root().join(folder);
        fs::create_dir_all(&folder).unwrap();
        fs::rename(sim.root().join(LIBRARY), folder.join("libnvidia-ml.so.1")).unwrap();
        assert_eq!(gpu(&nvml(&sim)).address, GPU0);
    }
}

#[test]
fn a_missing_or_broken_library_names_the_setting() {
    let sim = Sim::new("H100");
    fs::remove_file(sim.root().join(LIBRARY)).unwrap();
    assert_fails(nvml(&sim).open(), NotLoaded, "correct driver-root");
    fs::write(sim.root().join(LIBRARY), "not a library").unwrap();
    assert_fails(nvml(&sim).open(), NotLoaded, LIBRARY);
}

#[test]
fn without_nvidia_smi_there_is_no_reset() {
    let sim = Sim::new("A100");
    nvml(&sim).can_reset().unwrap();
    fs::remove_file(sim.root().join("usr/bin/nvidia-smi")).unwrap();
    assert_fails(nvml(&sim).can_reset(), Unsupported, "no nvidia-smi");
    assert_fails(nvml(&sim).reset(&[GPU0]), Unsupported, "no nvidia-smi");
}

#[test]
fn without_the_table_of_minors_no_node_is_needed() {
    let sim = Sim::new("H100");
    sim.ctl("create 0 3g.40gb");
    let observation = nvml(&sim).open().unwrap().observe().unwrap();
    nvml(&sim).create_device_nodes(&observation).unwrap();
    assert_eq!(fs::read_dir(sim.root().join("dev")).unwrap().count(), 0);
}

#[test]
fn nodes_follow_the_device_minor_or_the_error_names_the_missing_privilege() {
    let sim = Sim::new("H100");
    sim.ctl("caps");
    sim.ctl("create 0 3g.40gb");
    let observation = nvml(&sim).open().unwrap().observe().unwrap();
    let instance = &observation.gpus[0].mig.as_ref().unwrap().instances[0];
    // GPU 0 has minor 1, and its first half has id 1.
    assert_eq!((instance.cap_minor, instance.compute[0].cap_minor), (Some(147), Some(148)));

    let node = |minor: u32| sim.root().join(format!("dev/nvidia-caps/nvidia-cap{minor}"));
    fs::create_dir(sim.root().join("dev/nvidia-caps")).unwrap();
    let stale = mknodat(CWD, node(147), FileType::CharacterDevice, Mode::empty(), makedev(241, 147));
    let result = nvml(&sim).create_device_nodes(&observation);
    if stale.is_err() {
        return assert_fails(result, NoPermission, "CAP_MKNOD");
    }
    result.unwrap();
    nvml(&sim).create_device_nodes(&observation).unwrap();
    for minor in [147, 148] {
        let made = fs::metadata(node(minor)).unwrap();
        assert!(made.file_type().is_char_device());
        assert_eq!((made.rdev(), made.mode() & 0o777), (makedev(60, minor), 0o444));
        assert_eq!(sim.root().join(format!("dev/char/60:{minor}")).canonicalize().unwrap(), node(minor));
    }

    // What the kernel module asks for.
    let folder = sim.root().join("proc/driver/nvidia/capabilities/gpu1/mig/gi1");
    fs::create_dir_all(folder.join("ci0")).unwrap();
    fs::write(folder.join("access"), "DeviceFileMinor: 147\nDeviceFileMode: 256\nDeviceFileModify: 1\n").unwrap();
    fs::write(folder.join("ci0/access"), "DeviceFileMinor: 148\nDeviceFileMode: 292\nDeviceFileModify: 0\n").unwrap();
    fs::remove_file(node(148)).unwrap();
    nvml(&sim).create_device_nodes(&observation).unwrap();
    assert_eq!((fs::metadata(node(147)).unwrap().mode() & 0o777, node(148).exists()), (0o400, false));
    assert_eq!(sim.counter("sessions"), 1);
}
