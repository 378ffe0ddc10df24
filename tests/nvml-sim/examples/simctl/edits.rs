//! The commands that edit the machine.

use nvml_sim::machine::{Call, Delays, Effect, Load, Machine, Passthrough, Trap, User, code};
use serde_json::Value;

use crate::options::Options;
use crate::usage::{Result, USAGE};

pub fn edit(machine: &mut Machine, arguments: &[&str]) -> Result<()> {
    match arguments {
        ["set", pairs @ ..] => {
            let mut options = Options::parse(pairs)?;
            if let Some(seconds) = options.take("driver_late")? {
                (machine.host.driver_late, machine.driver_started) = (seconds, machine.now);
            }
            machine.host = options.over(&machine.host)?;
        }
        ["delays", "baseline"] => machine.host.delays = Delays::BASELINE,
        ["delays", "none"] => machine.host.delays = Delays::default(),
        ["delays", pairs @ ..] => machine.host.delays = Options::parse(pairs)?.over(&machine.host.delays)?,
        ["fault", call, effect, pairs @ ..] => plant(machine, call, effect, Options::parse(pairs)?)?,
        ["clear-faults"] => machine.faults.clear(),
        ["release"] => machine.paused = None,
        ["reboot"] => machine.reboot(),
        ["reload"] => machine.reload_driver(),
        ["add", spec] => machine.add_gpus(spec)?,
        [command, gpus, rest @ ..] => {
            // Last first, so that a removal moves no index that is still to come.
            for index in select(machine, gpus)?.into_iter().rev() {
                edit_gpu(machine, index, command, rest)?;
            }
            machine.gpus.sort_by(|a, b| a.address.cmp(&b.address));
        }
        _ => return Err(USAGE.into()),
    }
    Ok(())
}

fn edit_gpu(machine: &mut Machine, index: usize, command: &str, arguments: &[&str]) -> Result<()> {
    let gpu = &mut machine.gpus[index];
    match (command, arguments) {
        ("gpu", pairs) => *gpu = Options::parse(pairs)?.over(gpu)?,
        ("passthrough", ["off"]) => gpu.passthrough = None,
        ("passthrough", pairs) => gpu.passthrough = Some(Options::parse(pairs)?.over(&Passthrough::default())?),
        ("profile", [name, pairs @ ..]) => {
            let mut table = gpu.table().to_vec();
            let profile = table.iter_mut().find(|it| it.name == *name).ok_or(format!("GPU {index} has no {name}"))?;
            *profile = Options::parse(pairs)?.over(profile)?;
            gpu.profiles = Some(table);
        }
        ("remove", []) => machine.remove_gpu(index)?,
        ("mode", [mode @ ("on" | "off")]) => machine.force_mode(index, *mode == "on")?,
        ("create", [names, pairs @ ..]) => {
            let mut options = Options::parse(pairs)?;
            let (at, compute) = (options.take("at")?, options.take::<Vec<u32>>("compute")?);
            options.finish()?;
            names.split(',').try_for_each(|name| machine.create(index, name, at, compute.as_deref()))?;
        }
        ("destroy", pairs) => {
            let mut options = Options::parse(pairs)?;
            let starts =
                options.take("at")?.map_or_else(|| gpu.instances.iter().map(|it| it.start).collect(), |at| vec![at]);
            options.finish()?;
            starts.into_iter().try_for_each(|at| machine.destroy(index, at))?;
        }
        ("busy", pairs) => drop(add_user(machine, index, Options::parse(pairs)?, 4_000_000)?),
        ("idle", []) => machine.users.retain(|user| user.slot != gpu.slot),
        _ => return Err(USAGE.into()),
    }
    Ok(())
}

pub fn add_user(machine: &mut Machine, index: usize, mut options: Options, default_pid: u32) -> Result<&mut User> {
    let (at, pid, kind, ci) = (options.take("at")?, options.take("pid")?, options.take("kind")?, options.take("ci")?);
    let load = options.over(&Load::default())?;
    let user = machine.add_user(index, at, pid.unwrap_or(default_pid), kind.unwrap_or_default())?;
    user.load = load;
    user.namespace = nvml_sim::processes::own_namespace();
    user.on = user.on.map(|(gi, first)| (gi, ci.unwrap_or(first)));
    Ok(user)
}

/// The indexes, in order, of `all` or of a list of indexes, PCI addresses and UUIDs.
pub fn select(machine: &Machine, gpus: &str) -> Result<Vec<usize>> {
    if gpus == "all" {
        return Ok((0..machine.gpus.len()).collect());
    }
    let find = |name: &str| {
        let gpu = name.parse().map_or_else(|_| machine.find(name), |index: usize| machine.gpus.get(index));
        gpu.and_then(|gpu| machine.index_of(gpu.slot).ok()).ok_or_else(|| format!("there is no GPU {name}\n\n{USAGE}"))
    };
    let indexes: std::collections::BTreeSet<usize> =
        gpus.split(',').map(find).collect::<std::result::Result<_, _>>()?;
    Ok(indexes.into_iter().collect())
}

fn plant(machine: &mut Machine, call: &str, effect: &str, mut options: Options) -> Result<()> {
    let call: Call = serde_json::from_value(call.into())?;
    let effect = match effect {
        "fail" => Effect::Code(options.take("code")?.unwrap_or(code::UNKNOWN)),
        other => {
            serde_json::from_value(other.into()).map_err(|_| "an effect is fail, ignore, held, hang, crash or pause")?
        }
    };
    let mut trap = Trap::new(call, effect);
    trap.nth = options.take("nth")?.unwrap_or(1);
    trap.after = options.take("after")?.unwrap_or(false);
    if let Some(times) = options.take::<Value>("times")? {
        trap.times = if times == "forever" { None } else { Some(serde_json::from_value(times)?) };
    }
    if let Some(index) = options.take("gpu")? {
        trap.slot = Some(machine.at_index(index)?.slot);
    }
    machine.faults.push(trap);
    options.finish()
}
