//! The host as it stands.

use console::{Style, Term, style};

use super::map::{Block, Map, Mark};
use super::table::Table;
use super::text::{self, field};
use super::{job, leases, names};
use crate::model::{
    ComputeInstance, Gpu, GpuInstance, GpuStatus, Holder, HostState, LeaseList, Placement, Process, Status,
};

pub fn status(status: &Status, brief: bool) -> String {
    let mut out = headline(status);
    out.extend(status.problems.iter().map(|problem| text::message_field("Problem", problem)));
    out.extend(status.remedy.iter().map(|remedy| text::message_field("Next", &remedy.to_string())));
    out += &names::notices(status);
    let gpus = text::count(status.gpus.len(), "GPU");
    let driver = status.driver_version.as_deref().map(|version| format!("{}, {gpus}", text::line(version)));
    out += &field("Driver", driver.as_deref().unwrap_or("unavailable"));
    if let Some(running) = &status.job {
        let (id, phase, percent) = (running.id, running.phase, running.fraction * 100.0);
        out += &field("Job", &text::line(&format!("{id}, {}: {phase}, {percent:.0}%", running.layout)));
    } else if let Some(last) = &status.last_job {
        let layout = text::line(&last.layout);
        out += &field("Last job", &format!("{}, {layout}: {}, {} UTC", last.id, job::result(last), job::started(last)));
    }
    if let Some(asked) = status.allocated_usec {
        out += &field("Holders", &format!("pods and jobs as of {} UTC; `migctl doctor` asks again", text::time(asked)));
    }
    let mut map = Map::default();
    let present = status.gpus.iter().map(|each| (each.gpu.index, draw(&mut map, each, status)));
    let lost = status.lost_gpus.iter().map(|gpu| {
        let address = gpu.address.map(|address| format!("{address}, ")).unwrap_or_default();
        (gpu.index, format!("{address}{}: {}\n", style("lost").red().bold(), text::line(&gpu.error)))
    });
    out += &format!("\n{}", text::fold(present.chain(lost), ""));
    out += &map.legend();
    out += &named_instances(status);
    if status.leases != LeaseList::default() {
        out += &format!("\n{}", leases::list(&status.leases));
    }
    if !brief && !status.gpus.is_empty() {
        out += &format!("\n{}", devices(&status.gpus));
    }
    out
}

/// The named instances and their services after a blank line, or nothing on a host that has none.
pub fn named_instances(status: &Status) -> String {
    if status.names.is_empty() { String::new() } else { format!("\n{}", names::table(&status.names)) }
}

pub fn headline(status: &Status) -> String {
    field("State", &state(status.state)) + &choices(status)
}

pub(super) fn state(state: HostState) -> String {
    let colour = match state {
        HostState::Ready => Style::new().green(),
        HostState::Unmanaged | HostState::Unknown => Style::new(),
        HostState::Applying | HostState::Drifted | HostState::RebootRequired => Style::new().yellow(),
        HostState::NoDriver | HostState::Degraded | HostState::Failed => Style::new().red(),
    };
    colour.bold().apply_to(state).to_string()
}

/// The saved layout, or a line for each where the GPUs have different ones.
fn choices(status: &Status) -> String {
    let none =
        if status.state == HostState::Degraded { "none known" } else { "none chosen; `migctl layouts` lists some" };
    if let (None, Some(setting)) = (&status.layout, &status.next_boot_layout) {
        return field("Layout", &format!("none yet; the `layout` setting names {}", text::line(setting)));
    }
    let Some(last) = &status.layout else { return field("Layout", none) };
    let manageable = status.gpus.iter().filter(|each| each.gpu.mig.is_some() || each.on_demand);
    layouts(manageable.map(|each| (each.gpu.index, each.layout.as_deref())), last)
}

/// The layout of these GPUs, or a line for each where they have different ones. `last` is the one last saved.
pub(super) fn layouts<'a>(gpus: impl Iterator<Item = (u32, Option<&'a str>)>, last: &str) -> String {
    let groups = text::group(gpus);
    match groups[..] {
        [] => return field("Layout", &text::line(last)),
        [(Some(layout), _)] => return field("Layout", &text::line(layout)),
        _ => {}
    }
    let labels = std::iter::once("Layout").chain(std::iter::repeat(""));
    let line = |((layout, indexes), label): (&(Option<&str>, Vec<u32>), &str)| {
        field(label, &format!("{} on GPU {}", text::line(layout.unwrap_or("none")), text::ranges(indexes)))
    };
    groups.iter().zip(labels).map(line).collect()
}

fn draw(map: &mut Map, each: &GpuStatus, status: &Status) -> String {
    let mut facts = vec![text::line(&each.gpu.name)];
    let leased = each.gpu.lease.as_ref().map(|lease| text::line(&lease.to_string()));
    let Some(mig) = &each.gpu.mig else {
        facts.push("no MIG support".to_owned());
        facts.extend(each.on_demand.then(|| "on demand".to_owned()).into_iter().chain(leased));
        return facts.join(", ") + "\n";
    };
    facts.extend(match (mig.enabled, mig.pending) {
        (true, true) => None,
        (false, false) => Some("MIG off".to_owned()),
        (true, false) => Some("MIG on, off after a reset".to_owned()),
        (false, true) => Some("MIG off, on after a reset".to_owned()),
    });
    if each.layout != status.layout {
        facts
            .push(each.layout.as_deref().map_or("unmanaged".to_owned(), |name| format!("layout {}", text::line(name))));
    }
    facts.extend(each.gpu.instance_name.as_ref().map(|name| format!("as {}", text::line(name))));
    facts.extend(each.on_demand.then(|| "on demand".to_owned()).into_iter().chain(leased));
    facts.extend(each.slurm_shard.iter().map(|profile| format!("Slurm shards of {profile}")));
    if each.gpu.holders().next().is_some() {
        facts.push(style("busy").yellow().to_string());
    }
    if !each.differences.is_empty() {
        facts.push(style("drifted").red().bold().to_string());
    }
    let row = mig.enabled.then(|| map.row("", mig.memory_slices(), mig.instances.iter().map(block).collect()));
    format!("{}\n{}", facts.join(", "), row.unwrap_or_default())
}

fn block(instance: &GpuInstance) -> Block {
    let mark = match instance.compute.iter().any(ComputeInstance::blocks_changes) {
        _ if instance.lease.is_some() => Mark::Leased,
        true => Mark::Busy,
        false if instance.compute.is_empty() => Mark::NoCompute,
        false => Mark::Plain,
    };
    Block { instance: instance.named(), size: instance.placement.size, mark }
}

fn devices(gpus: &[GpuStatus]) -> String {
    let mut table = Table::new([">GPU", "DEVICE", "AT", ">SMS", ">MiB", "UUID"]);
    for GpuStatus { gpu, .. } in gpus {
        let Gpu { index, address, memory_mib, uuid, .. } = gpu;
        let [index, address] = [index.to_string(), address.to_string()].map(|cell| style(cell).bold().to_string());
        table.row([index, address, String::new(), String::new(), memory_mib.to_string(), text::line(uuid)]);
        holders(&mut table, gpu.holders());
        for instance in gpu.mig.iter().flat_map(|mig| &mig.instances) {
            let row = |name: String, sms: String, uuid: String| {
                [String::new(), name, slices(instance.placement), sms, instance.memory_mib.to_string(), uuid]
            };
            if instance.compute.is_empty() {
                table.row(row(instance.profile.to_string(), "-".into(), "none: no compute instance".into()));
            }
            for compute in &instance.compute {
                let name = instance.profile.with_compute(compute.slices).to_string();
                table.row(row(name, compute.sms.to_string(), text::line(compute.uuid.as_deref().unwrap_or("-"))));
                holders(&mut table, gpu.holdings_of(instance, compute).map(|held| held.holder));
            }
        }
    }
    table.render()
}

fn holders<const N: usize>(table: &mut Table<N>, holders: impl Iterator<Item = Holder>) {
    const INDENT: usize = 7;
    for holder in holders {
        let owner = holder.process().and_then(Process::owner);
        let owned = owner.map_or(holder.to_string(), |owner| format!("{}: {holder}", text::line(&owner)));
        table.note(format!("{:>6} {}", style("*").yellow(), text::hang(&owned, INDENT, &Term::stdout())));
    }
}

pub(super) fn slices(placement: Placement) -> String {
    match placement.size {
        ..=1 => placement.start.to_string(),
        _ => format!("{}-{}", placement.start, placement.end() - 1),
    }
}
