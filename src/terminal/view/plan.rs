//! Plans: each GPU before and after, and what else an apply would do.

use console::{Term, style};

use super::map::{Block, Map, Mark};
use super::text::{self, field};
use crate::model::{
    CheckedLayout, Fate, GpuPlan, Holding, NameFate, Plan, PlannedInstance, PlannedName, RebootPolicy, SlurmQuestion,
    Step,
};

/// Captions for the rows before and after the change.
pub type Tense = [&'static str; 2];
pub const FUTURE: Tense = ["now", "plan"];
pub const PAST: Tense = ["was", "now"];

pub fn plan(plan: &Plan) -> String {
    let mut out = format!("{}\n", maps(&plan.gpus, FUTURE));
    out += &field("Layout", &text::line(&plan.layout));
    out += &field("Changes", &changes(plan));
    out += &names(&plan.names);
    out += &text::list_field("Before", &plan.units.before);
    out += &text::list_field("Stop", &plan.units.stop);
    out += &text::list_field("Refresh", &plan.units.refresh);
    out += &text::list_field("Start", &plan.units.start);
    out += &text::list_field("After", &plan.units.after);
    let reset: Vec<u32> =
        plan.gpus.iter().filter(|gpu| plan.reset.contains(&gpu.address)).map(|gpu| gpu.index).collect();
    if !reset.is_empty() {
        out += &field("Reset", &text::gpus(reset));
    }
    if plan.reboot_likely {
        let policy = match plan.reboot {
            RebootPolicy::Never => "left to you",
            RebootPolicy::IfIdle => "allowed if the host is idle",
            RebootPolicy::Always => "allowed even if work is running",
        };
        out += &field("Reboot", &format!("likely needed, and {policy}"));
    }
    out += &blockers(&plan.blockers);
    if !plan.blockers.is_empty() {
        let outlook = match plan.units.before.is_empty() {
            _ if plan.units.before.contains(&SlurmQuestion::Drain.unit()) => {
                "An apply drains the Slurm node and waits for Slurm's jobs among these; --wait-idle waits for all."
            }
            true => "An apply is refused while these hold their devices; --wait-idle waits for them.",
            false => "An apply first runs the Before units, which may drain these. It is refused only if one remains.",
        };
        out += &field("", outlook);
    }
    out.extend(plan.refusal.iter().map(|fault| text::message_field("Refusal", &fault.message)));
    out += &forced(&plan.forced);
    out + &field("Digest", &text::line(&plan.digest))
}

/// The names that do not keep their instance.
pub fn names(names: &[PlannedName]) -> String {
    let changing = names.iter().filter(|name| name.fate != NameFate::Kept);
    text::list_field(
        "Names",
        &changing.map(|PlannedName { name, fate }| format!("{name} ({fate})")).collect::<Vec<_>>(),
    )
}

pub fn blockers(blockers: &[Holding]) -> String {
    blockers.iter().map(|blocker| text::message_field("Blocker", &blocker.to_string())).collect()
}

/// What `--force` overrides.
pub fn forced(overridden: &[String]) -> String {
    overridden.iter().map(|line| text::message_field("Forced", line)).collect()
}

pub fn assertion(plan: &Plan) -> String {
    let layout = text::line(&plan.layout);
    let differing: Vec<GpuPlan> = plan.gpus.iter().filter(|gpu| !gpu.steps.is_empty()).cloned().collect();
    if !plan.differs() {
        return format!("{} {layout} is in place on {}.", style("Matches:").green().bold(), indexes(&plan.gpus));
    }
    if !plan.changes {
        return format!(
            "{}{} the instances have other names than in {layout}.",
            names(&plan.names),
            style("Differs:").red().bold()
        );
    }
    let verdict = format!("{} {layout} is not in place on {}.", style("Differs:").red().bold(), indexes(&differing));
    format!("{}\n{verdict}", maps(&differing, ["now", "want"]))
}

fn indexes(gpus: &[GpuPlan]) -> String {
    text::gpus(gpus.iter().map(|gpu| gpu.index))
}

/// The verdicts of `plan --all`.
pub fn checks(results: &[CheckedLayout]) -> String {
    const INDENT: usize = 9;
    let mut out = String::new();
    for CheckedLayout { layout, plan, error } in results {
        let name = text::line(layout);
        out += &match error {
            None if plan.as_ref().is_some_and(|plan| plan.provisional) => {
                format!("{:INDENT$}{name} (provisional)\n", style("ok").green())
            }
            None => format!("{:INDENT$}{name}\n", style("ok").green()),
            Some(fault) => {
                let why = text::hang(&format!("{name}\n{}", text::lines(&fault.message)), INDENT, &Term::stdout());
                format!("{:INDENT$}{why}\n", style("refused").red().bold())
            }
        };
    }
    let fitting = results.iter().filter(|checked| checked.error.is_none()).count();
    format!("{out}\n{fitting} of {} can be applied to these GPUs.", text::count(results.len(), "layout"))
}

fn changes(plan: &Plan) -> String {
    if !plan.changes {
        return if plan.saves { "none on the GPUs; the choice would be saved" } else { "none" }.to_owned();
    }
    let fated = |fate| plan.gpus.iter().flat_map(|gpu| &gpu.instances).filter(|each| each.fate == fate).count();
    let modes = plan.gpus.iter().filter(|gpu| gpu.steps.iter().any(|step| matches!(step, Step::SetMode { .. })));
    let parts = [
        ("set the mode of", modes.count(), "GPU"),
        ("remove", fated(Fate::Removed), "instance"),
        ("create", fated(Fate::New), "instance"),
        ("split", fated(Fate::Resplit), "instance"),
        ("keep", fated(Fate::Kept), "instance"),
    ];
    let parts = parts.iter().filter(|(_, number, _)| *number > 0);
    text::join(parts.map(|(verb, number, noun)| format!("{verb} {}", text::count(*number, noun))), ", ")
}

pub fn maps(gpus: &[GpuPlan], tense: Tense) -> String {
    let mut map = Map::default();
    let drawn = text::fold(gpus.iter().map(|gpu| (gpu.index, draw(&mut map, gpu, tense))), "");
    drawn + &map.legend()
}

fn draw(map: &mut Map, gpu: &GpuPlan, [before, after]: Tense) -> String {
    let mode = match (gpu.enabled_before, gpu.enabled_after) {
        (false, true) => ", MIG off -> on",
        (true, false) => ", MIG on -> off",
        (false, false) => ", MIG off",
        (true, true) => "",
    };
    let unchanged = if gpu.steps.is_empty() { ", no change" } else { "" };
    let pool = if gpu.on_demand { ", on demand" } else { "" };
    let name = gpu.instance_name.as_ref().map(|name| format!(", as {}", text::line(name))).unwrap_or_default();
    let leased = if gpu.lease.is_some() { ", leased" } else { "" };
    let mut out = format!("{}{mode}{name}{pool}{leased}{unchanged}\n", text::line(&gpu.name));
    let blocks = |without: Fate| gpu.instances.iter().filter(|each| each.fate != without).map(block).collect();
    if gpu.instances.iter().any(|each| each.fate == Fate::Removed) {
        out += &map.row(before, gpu.memory_slices, blocks(Fate::New));
    }
    if gpu.provisional {
        out += "       The driver lists no profiles until MIG is on; the rest is planned then.\n";
    } else if gpu.enabled_after {
        out += &map.row(after, gpu.memory_slices, blocks(Fate::Removed));
    }
    out
}

fn block(planned: &PlannedInstance) -> Block {
    let mark = match (planned.fate, planned.busy) {
        (Fate::Removed, true) => Mark::InTheWay,
        (Fate::Removed, false) => Mark::Removed,
        _ if planned.lease.is_some() => Mark::Leased,
        (Fate::Resplit, _) => Mark::Resplit,
        (Fate::New, _) => Mark::New,
        (Fate::Kept | Fate::Unknown, true) => Mark::Busy,
        (Fate::Kept | Fate::Unknown, false) => Mark::Kept,
    };
    Block { instance: planned.instance.clone(), size: planned.size, mark }
}
