//! The `export` and `generate-config` commands.

use std::collections::BTreeSet;
use std::path::Path;

use clap::ValueEnum;
use serde_json::json;

use super::device_filter::DeviceFilter;
use super::snapshot::{Snapshot, write_output};
use crate::config::{self, Format};
use crate::model::{Entry, Fault, FaultKind, Filter, Gpu, GpuRef, Layout, ListedInstance, Mig, Selector, Want};
use crate::publish::{Gres, UsableDevice};
use crate::terminal::reply::Reply;
use crate::terminal::session::Session;
use crate::terminal::view::text;

pub const DEFAULT_LABEL: &str = "current";

#[derive(Clone, Copy, ValueEnum)]
pub enum FileFormat {
    Yaml,
    Json,
    Toml,
}

#[derive(Clone, Copy, ValueEnum)]
pub enum ExportFormat {
    Yaml,
    Json,
    Toml,
    Slurm,
    Env,
}

impl From<FileFormat> for Format {
    fn from(format: FileFormat) -> Self {
        match format {
            FileFormat::Yaml => Self::Yaml,
            FileFormat::Json => Self::Json,
            FileFormat::Toml => Self::Toml,
        }
    }
}

pub async fn export(
    session: &Session<'_>,
    format: ExportFormat,
    label: &str,
    filter: &DeviceFilter,
    with_names: bool,
) -> Result<Reply, Fault> {
    if !filter.is_empty() && !matches!(format, ExportFormat::Env) {
        return Err(Fault::new(FaultKind::InvalidArgs, "--gpu and --profile work only with `-o env`; add that"));
    }
    let snapshot = Snapshot::take(&*session.client().await?).await?;
    let gpus = &snapshot.gpus;
    let file = |format| {
        layout_file(&[Layout { name: label.to_owned(), entries: entries(&snapshot, with_names) }], format, None)
    };
    let reply = match format {
        _ if gpus.is_empty() => Err(Fault::new(FaultKind::NoDriver, "the driver finds no GPU; see `migctl doctor`")),
        ExportFormat::Yaml => file(Format::Yaml),
        ExportFormat::Json => file(Format::Json),
        ExportFormat::Toml => file(Format::Toml),
        ExportFormat::Slurm => slurm(&snapshot),
        ExportFormat::Env => cuda_variables(&filter.select(&snapshot)?),
    };
    Ok(reply?.warnings(&snapshot.warnings()).warnings(&omissions(&snapshot, format)))
}

/// Formats the GPUs as Slurm's GRES. A GPU that has a pool is left out, since migd hands out its instances.
fn slurm(Snapshot { gpus, pools, .. }: &Snapshot) -> Result<Reply, Fault> {
    let gpus: Vec<Gpu> = gpus.iter().filter(|gpu| !pools.contains(&gpu.address)).cloned().collect();
    let Gres { summary, lines } = Gres::of(&gpus)?;
    let text = format!("# slurm.conf, on this node's line:\nGres={summary}\n# gres.conf:\n{}", lines.join("\n"));
    Ok(Reply::new(&json!({ "gres": summary, "gres_conf": lines }), text))
}

/// Formats one `CUDA_VISIBLE_DEVICES` line for each device, because a CUDA process uses only one MIG device.
fn cuda_variables(selected: &[UsableDevice]) -> Result<Reply, Fault> {
    let mut lines = Vec::new();
    let mut devices = Vec::new();
    for device in selected {
        lines.push(format!("CUDA_VISIBLE_DEVICES={}", text::line(device.uuid()?)));
        devices.push(json!({ "gpu": device.gpu.index, "profile": device.profile(), "uuid": device.uuid()? }));
    }
    Ok(Reply::new(&json!({ "devices": devices }), lines.join("\n")))
}

pub async fn generate(session: &Session<'_>, format: Format, path: Option<&Path>) -> Result<Reply, Fault> {
    let client = session.client().await?;
    let snapshot = Snapshot::take(&*client).await?;
    let gpus = &snapshot.gpus;
    if gpus.iter().all(|gpu| gpu.mig.is_none()) {
        return Err(Fault::new(FaultKind::InvalidLayout, "no GPU of this host supports MIG; see `migctl status`"));
    }
    // A file in layouts.d can redefine a generated layout. Scripts still expect its name in the output.
    let known = client.layouts().await?.layouts;
    let mut layouts: Vec<Layout> = known
        .into_iter()
        .filter(|known| known.file.is_none() || known.layout.name.starts_with("all-"))
        .map(|known| known.layout.clone())
        // nvidia-mig-parted has no pools and no names.
        .filter(|layout| !layout.entries.iter().any(|entry| entry.want.is_pool() || entry.want.has_names()))
        .collect();
    layouts.sort_by(|a, b| a.name.cmp(&b.name));
    let unlisted = gpus.iter().find(|gpu| gpu.mig.as_ref().is_some_and(|mig| mig.profiles.is_empty()));
    let warning = unlisted.map(|gpu| {
        format!("this driver lists no profiles for GPU {} while MIG is off; apply all-enabled first", gpu.index)
    });
    Ok(layout_file(&layouts, format, path)?.warnings(&snapshot.warnings()).warnings(warning.as_slice()))
}

fn layout_file(layouts: &[Layout], format: Format, path: Option<&Path>) -> Result<Reply, Fault> {
    let text = config::render(layouts, format)?;
    let object: serde_json::Value = serde_json::from_str(&config::render(layouts, Format::Json)?)
        .map_err(|error| Fault::new(FaultKind::InvalidLayout, error.to_string()))?;
    match path {
        Some(path) => write_output(path, &text).map(|()| Reply::new(&object, "")),
        None => Ok(Reply::new(&object, text)),
    }
}

/// Describes the GPUs as layout entries. GPUs with the same mode and devices share an entry, as in nvidia-mig-parted.
/// That program reads no names, so the drop-in leaves them out.
fn entries(snapshot @ Snapshot { gpus, lost, .. }: &Snapshot, with_names: bool) -> Vec<Entry> {
    let mut groups: Vec<(Want, Vec<&Gpu>)> = Vec::new();
    for gpu in gpus {
        let is_named = with_names && gpu.names().next().is_some();
        let unplaced = |instance| ListedInstance { start: None, ..snapshot.with_name(gpu, instance) };
        let want = match gpu.mig.as_ref().filter(|mig| mig.enabled) {
            Some(mig) if is_named => Want::listed(mig.placed().into_iter().map(unplaced)),
            Some(mig) => Want::Devices(mig.devices()),
            None if is_named => snapshot.mig_off(gpu),
            None => Want::Disabled,
        };
        let want = if snapshot.pools.contains(&gpu.address) { want.pooled() } else { want };
        let want = snapshot.slurm_pool(gpu).unwrap_or(want);
        match groups.iter_mut().find(|(known, _)| *known == want) {
            Some((_, members)) => members.push(gpu),
            None => groups.push((want, vec![gpu])),
        }
    }
    let host_models: BTreeSet<u32> = gpus.iter().map(|gpu| gpu.device_id).collect();
    let needs_filters = groups.len() > 1 && host_models.len() > 1;
    let entry = |(want, members): (Want, Vec<&Gpu>)| {
        let models: BTreeSet<u32> = members.iter().map(|gpu| gpu.device_id).collect();
        let is_all =
            lost.is_empty() && gpus.iter().filter(|gpu| models.contains(&gpu.device_id)).count() == members.len();
        let devices = (!is_all).then(|| members.iter().map(|gpu| GpuRef::Index(gpu.index)).collect());
        let by_model = |device| Filter::PciId { device, subsystem: None };
        let filters = if needs_filters { models.into_iter().map(by_model).collect() } else { Vec::new() };
        Entry { selector: Selector { devices, filters }, want }
    };
    groups.into_iter().map(entry).collect()
}

/// Returns a warning for each thing that the export leaves out, such as a pending mode or an empty GPU instance.
fn omissions(Snapshot { gpus, pools, .. }: &Snapshot, format: ExportFormat) -> Vec<String> {
    let lists_devices = matches!(format, ExportFormat::Slurm | ExportFormat::Env);
    let mut warnings = Vec::new();
    let no_mig = Mig::default();
    for gpu in gpus {
        let mig = gpu.mig.as_ref().unwrap_or(&no_mig);
        let (index, is_empty) = (gpu.index, mig.instances.is_empty() && lists_devices);
        if mig.pending != mig.enabled {
            warnings.push(format!("GPU {index} changes its MIG mode at the next reset; this shows the present one"));
        }
        if pools.contains(&gpu.address) && (is_empty || matches!(format, ExportFormat::Slurm)) {
            warnings.push(format!("GPU {index} has a pool, so it is left out"));
        } else if is_empty && mig.enabled {
            warnings.push(format!("GPU {index} has MIG on and no instances, so it is left out"));
        }
        for instance in mig.instances.iter().filter(|instance| instance.compute.is_empty()) {
            let (profile, start) = (&instance.profile, instance.placement.start);
            warnings.push(format!("GPU {index}: {profile} at {start} has no compute instance, so it is left out"));
        }
    }
    warnings
}
