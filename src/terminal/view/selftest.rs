//! A self-test: what it will do, and what it found.

use console::{Term, style};

use super::table::Table;
use super::text;
use crate::model::{Check, Fate, GpuPlan, Plan, SelfTest};

const INDENT: usize = 6;

pub fn intention(plan: &Plan) -> String {
    let gpus = |is_meant: fn(&&GpuPlan) -> bool| {
        let indexes: Vec<u32> = plan.gpus.iter().filter(is_meant).map(|gpu| gpu.index).collect();
        (!indexes.is_empty()).then(|| text::gpus(indexes))
    };
    let existing = plan.gpus.iter().flat_map(|gpu| &gpu.instances).filter(|it| it.fate != Fate::New).count();
    let tested = gpus(|_| true).unwrap_or_default();
    let mut out = text::field("Test", &format!("make and destroy every profile at every placement on {tested}"));
    if existing > 0 {
        let count = text::count(existing, "GPU instance");
        out += &text::field("Instances", &format!("destroy {count} now, and make the same again at the end"));
    }
    out += &text::field(
        "MIG mode",
        &gpus(|gpu| gpu.changes_mode())
            .map_or("stays on; --mode tests it too, unless that could need a reboot".to_owned(), |gpus| {
                format!("turn it on and off on {gpus}, with a reset if that is needed; never reboot")
            }),
    );
    for (label, units) in [("Before", &plan.units.before), ("Stop", &plan.units.stop), ("After", &plan.units.after)] {
        out += &text::list_field(label, units);
    }
    out.extend(plan.warnings.iter().map(|warning| text::message_field("Warning", warning)));
    out
}

pub fn findings(found: &SelfTest) -> String {
    let line = |check: &Check| {
        let verdict = if check.passed { style("ok").green() } else { style("FAIL").red().bold() };
        let body = format!("{}: {}", style(text::line(&check.check)).bold(), text::lines(&check.detail));
        format!("{verdict:INDENT$}{}\n", text::hang(&body, INDENT, &Term::stdout()))
    };
    let mut out = String::new();
    for checks in found.checks.chunk_by(|a, b| a.gpu == b.gpu) {
        out.extend(checks.first().map(|first| format!("{}\n", style(format!("GPU {}", first.gpu)).bold())));
        out.extend(checks.iter().map(line).chain(["\n".to_owned()]));
    }
    let mut table = Table::new(["CALL", ">COUNT", ">MIN", ">MEDIAN", ">MAX", ""]);
    for it in &found.timings {
        let [min, median, max] =
            [it.min_seconds, it.median_seconds, it.max_seconds].map(|it| format!("{:.1}ms", it * 1e3));
        table.row([text::line(&it.call), it.count.to_string(), min, median, max, String::new()]);
    }
    let failed = found.checks.iter().filter(|check| !check.passed).count();
    format!("{out}{}\n{} passed, {failed} failed.\n", table.render(), text::count(found.checks.len() - failed, "check"))
}
