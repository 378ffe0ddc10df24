//! `migctl doctor`'s search for other things that set, or are meant to set, the MIG layout at boot.

use std::fs;
use std::path::Path;

use super::manager::{Manager, Unit, bus_fault};
use crate::model::{Fault, Finding, GATE_UNIT, Settings};

const CHECK: &str = "rival-managers";
const OLD_UNIT: &str = "nvidia-mig-manager.service";
const OLD_SELECTION: &str = "/etc/systemd/system/nvidia-mig-manager.service.d/override.conf";
/// If one of these exists, migd has a saved layout, or `migctl migrate` has run.
const TAKEN_OVER: [&str; 2] = ["/etc/migd/selected.toml", "/var/lib/migd/migration.json"];

/// The options with which nvidia-smi changes the MIG mode or an instance.
const CHANGING_OPTIONS: [&str; 10] = [
    "-mig",
    "--multi-instance-gpu",
    "-cgi",
    "--create-gpu-instance",
    "-dgi",
    "--destroy-gpu-instance",
    "-cci",
    "--create-compute-instance",
    "-dci",
    "--destroy-compute-instance",
];
/// A larger file is taken to be a compiled program, and is not read.
const MAX_SCRIPT_BYTES: u64 = 64 << 10;

pub async fn findings(manager: &Manager, settings: &Settings) -> Result<Vec<Finding>, Fault> {
    let mut findings = Vec::from_iter(old_service(manager, settings).await?);
    for unit in &manager.loaded(&["*.service".to_owned()]).await? {
        // A short-lived unit may be gone by now.
        if runs_nvidia_smi_to_change(manager, unit).await.unwrap_or(false) && is_pulled_in(manager, unit).await? {
            let name = &unit.name;
            findings.push(Finding::warning(
                CHECK,
                format!("{name} changes MIG with nvidia-smi at every boot"),
                format!("systemctl disable {name}; to have migd keep what it made: migctl export | migctl apply -f -"),
            ));
        }
    }
    if findings.is_empty() {
        findings.push(Finding::ok(CHECK, format!("{OLD_UNIT} does not run at boot")));
    }
    Ok(findings)
}

/// Finds a layout that is selected for nvidia-mig-manager: either that service applies it, or nothing does.
async fn old_service(manager: &Manager, settings: &Settings) -> Result<Option<Finding>, Fault> {
    if let Some(unit) = &manager.unit(OLD_UNIT).await?.filter(|unit| unit.loaded && unit.name == OLD_UNIT) {
        // migd-mig-parted ships a unit of this name that applies nothing. Only that one is ordered after the gate.
        if !manager.properties(unit).await?.units(&["After"]).iter().any(|name| name == GATE_UNIT) {
            let message = format!("{OLD_UNIT} is enabled, and applies its own layout at every boot");
            return Ok(is_pulled_in(manager, unit).await?.then(|| Finding::error(CHECK, message, "migctl migrate")));
        }
    }
    if settings.layout.is_some() || TAKEN_OVER.iter().any(|path| Path::new(path).exists()) {
        return Ok(None);
    }
    // The old package ships `all-disabled`, so that selection is not the site's.
    let selected = old_selection().filter(|name| name != "all-disabled");
    Ok(selected.map(|name| {
        Finding::error(CHECK, format!("{OLD_SELECTION} selects {name:?}, but nothing applies it"), "migctl migrate")
    }))
}

fn old_selection() -> Option<String> {
    let text = read_small_file(Path::new(OLD_SELECTION))?;
    let value = code_lines(&text).filter_map(|line| line.split_once("MIG_PARTED_SELECTED_CONFIG=")).last()?.1;
    value.split(['"', '\'', ' ']).find(|word| !word.is_empty()).map(str::to_owned)
}

/// Whether another unit starts this one, as a target starts an enabled unit.
async fn is_pulled_in(manager: &Manager, unit: &Unit) -> Result<bool, Fault> {
    Ok(!manager.properties(unit).await?.units(&["WantedBy", "RequiredBy"]).is_empty())
}

/// Whether a start command of the unit, or a script that one names, changes MIG with nvidia-smi.
async fn runs_nvidia_smi_to_change(manager: &Manager, unit: &Unit) -> Result<bool, Fault> {
    let service = manager.service(unit).await?;
    let commands = tokio::try_join!(service.exec_start_pre(), service.exec_start(), service.exec_start_post());
    let commands = <[_; 3]>::from(commands.map_err(bus_fault)?);
    Ok(commands.into_iter().flatten().any(|(program, arguments, ..)| {
        let line = arguments.join(" ");
        let paths = line.split_whitespace().chain([program.as_str()]).map(Path::new).filter(|path| path.is_absolute());
        changes_mig(&line) || paths.filter_map(read_small_file).any(|script| changes_mig(&script))
    }))
}

fn changes_mig(script: &str) -> bool {
    code_lines(&script.replace("\\\n", " ")).filter_map(|line| line.split_once("nvidia-smi")).any(|(_, rest)| {
        rest.split(|character: char| character.is_whitespace() || "=;\"'".contains(character))
            .any(|word| CHANGING_OPTIONS.contains(&word))
    })
}

fn code_lines(text: &str) -> impl Iterator<Item = &str> {
    text.lines().filter(|line| !line.trim_start().starts_with(['#', ';']))
}

/// Reads a regular text file. Files in /proc have a size of 0 and are skipped, since reading one can block.
fn read_small_file(path: &Path) -> Option<String> {
    let metadata = fs::metadata(path).ok()?;
    (metadata.is_file() && (1..=MAX_SCRIPT_BYTES).contains(&metadata.len())).then(|| fs::read_to_string(path).ok())?
}
