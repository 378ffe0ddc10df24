//! `nvidia-smi -L` and `nvidia-smi -r [-i GPUS]` on the simulated machine, with the real tool's exit codes.

use std::process::ExitCode;

use nvml_sim::caps::Capability;
use nvml_sim::machine::code::{self, Code};
use nvml_sim::machine::{Gpu, Machine, Store};
use nvml_sim::module::Module;
use nvml_sim::{act_out, is_root};

fn main() -> ExitCode {
    let arguments: Vec<String> = std::env::args().skip(1).collect();
    let arguments: Vec<&str> = arguments.iter().map(String::as_str).collect();
    let program = std::env::current_exe().unwrap_or_default();
    let store = nvml_sim::store(&program);
    let machine =
        Module::open(&program).and_then(|_| store.read(Machine::clone).map_err(|error| act_out(error.into())));
    let machine = match machine.and_then(|machine| machine.driver_status().map(|()| machine)) {
        Ok(machine) => machine,
        Err(code) => return complain("Failed to initialize NVML", code),
    };
    match arguments[..] {
        ["-L" | "--list-gpus"] => list(&machine),
        ["-r" | "--gpu-reset"] => reset(&store, machine.gpus.iter().map(Some)),
        ["-r" | "--gpu-reset", "-i", gpus] | ["-i", gpus, "-r" | "--gpu-reset"] => reset(
            &store,
            gpus.split(',')
                .map(|name| name.parse().map_or_else(|_| machine.find(name), |index: usize| machine.gpus.get(index))),
        ),
        _ => complain("The simulated nvidia-smi takes -L, or -r [-i GPUS]", code::INVALID_ARGUMENT),
    }
}

/// As root it also makes the device nodes, as every NVML client does.
fn list(machine: &Machine) -> ExitCode {
    let root = nvml_sim::driver_root(&std::env::current_exe().unwrap_or_default());
    for (index, gpu) in machine.gpus.iter().enumerate().filter(|(_, gpu)| !gpu.lost) {
        println!("GPU {index}: {} (UUID: {})", gpu.name, gpu.uuid);
        let devices = gpu.instances.iter().flat_map(|gi| gi.compute.iter().map(move |ci| (gi, ci)));
        for (number, (gi, ci)) in devices.enumerate() {
            let nodes = [None, Some(ci.id)].into_iter().filter_map(|ci| Capability::new(&root, gpu.minor, gi.id, ci));
            nodes.filter(|_| is_root()).for_each(|node| node.reset_node());
            let whole = gpu.profile(gi.profile_id).is_ok_and(|profile| profile.slices == ci.slices);
            let name = if whole { gi.profile.clone() } else { format!("{}c.{}", ci.slices, gi.profile) };
            println!("  MIG {name:<11} Device {number:>2}: (UUID: {})", gpu.mig_uuid(gi.id, ci.id));
        }
    }
    ExitCode::SUCCESS
}

fn reset<'a>(store: &Store, gpus: impl Iterator<Item = Option<&'a Gpu>>) -> ExitCode {
    let Some(gpus) = gpus.collect::<Option<Vec<_>>>() else {
        return complain("No devices were found", code::NOT_FOUND);
    };
    let named: Vec<u32> = gpus.iter().map(|gpu| gpu.slot).collect();
    let mut failure = None;
    for gpu in gpus {
        let address = format!("{:0>16}", gpu.address.to_uppercase());
        match store.reset_among(gpu.slot, &named, is_root()).map_err(act_out) {
            Ok(()) => println!("GPU {address} was successfully reset."),
            Err(code) => failure = failure.or(Some(complain(&format!("GPU {address} could not be reset"), code))),
        }
    }
    failure.unwrap_or(ExitCode::SUCCESS)
}

fn complain(what: &str, code: Code) -> ExitCode {
    let (reason, status) = match code {
        code::INVALID_ARGUMENT => ("Invalid Argument", 2),
        code::NOT_SUPPORTED => ("Not Supported", 3),
        code::NO_PERMISSION => ("Insufficient Permissions", 4),
        code::NOT_FOUND => ("Not Found", 6),
        code::DRIVER_NOT_LOADED => ("Driver Not Loaded", 9),
        code::GPU_IS_LOST => ("GPU is lost", 15),
        code::VERSION_MISMATCH => ("Driver/library version mismatch", 18),
        code::IN_USE => ("In use by another client", 255),
        _ => ("Unknown Error", 255),
    };
    println!("{what}: {reason}");
    ExitCode::from(status)
}
