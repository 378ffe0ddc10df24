//! Layouts to text, in the shape that mig-parted exports.

use std::collections::BTreeMap;

use serde::{Serialize, Serializer};
use serde_saphyr::FlowSeq;

use crate::model::{Binding, Entry, Fault, FaultKind, Filter, GpuRef, Layout, ListedInstance, ProfileName, Want};

/// The syntax of a layout file.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Format {
    Yaml,
    Json,
    Toml,
}

/// A layout file that `Document::parse` reads back as these layouts.
pub fn render(layouts: &[Layout], format: Format) -> Result<String, Fault> {
    let written = layouts.iter().map(|layout| {
        let entries = layout.entries.iter().map(|entry| written_entry(&layout.name, entry));
        Ok((layout.name.as_str(), entries.collect::<Result<_, Fault>>()?))
    });
    let file = WrittenFile { version: "v1", mig_configs: written.collect::<Result<_, Fault>>()? };
    let text = match format {
        Format::Yaml => serde_saphyr::to_string(&file).map_err(|error| error.to_string()),
        Format::Json => serde_json::to_string_pretty(&file).map(|text| text + "\n").map_err(|error| error.to_string()),
        Format::Toml => toml::to_string(&file).map_err(|error| error.to_string()),
    };
    text.map_err(|error| Fault::new(FaultKind::InvalidLayout, format!("cannot write the layouts: {error}")))
}

#[derive(Serialize)]
#[serde(rename_all = "kebab-case")]
struct WrittenFile<'a> {
    version: &'static str,
    #[serde(serialize_with = "as_map")]
    mig_configs: Vec<(&'a str, Vec<WrittenEntry<'a>>)>,
}

fn as_map<S: Serializer>(pairs: &[(&str, Vec<WrittenEntry<'_>>)], serializer: S) -> Result<S::Ok, S::Error> {
    serializer.collect_map(pairs.iter().map(|(name, entries)| (name, entries)))
}

#[derive(Serialize)]
#[serde(rename_all = "kebab-case")]
struct WrittenEntry<'a> {
    #[serde(skip_serializing_if = "Option::is_none")]
    device_filter: Option<WordOr<FlowSeq<&'a [Filter]>>>,
    devices: WordOr<FlowSeq<Vec<WordOr<u32>>>>,
    mig_enabled: bool,
    #[serde(skip_serializing_if = "Option::is_none")]
    mig_devices: Option<WordOr<BTreeMap<String, u32>>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    mig_instances: Option<Vec<WrittenInstance>>,
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    on_demand: bool,
    #[serde(skip_serializing_if = "Option::is_none")]
    slurm_shard: Option<&'a ProfileName>,
    #[serde(skip_serializing_if = "Option::is_none")]
    name: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    units: Option<FlowSeq<Vec<String>>>,
}

#[derive(Serialize)]
#[serde(untagged)]
enum WordOr<T> {
    Word(String),
    Other(T),
}

#[derive(Serialize)]
#[serde(rename_all = "kebab-case")]
struct WrittenInstance {
    profile: ProfileName,
    #[serde(skip_serializing_if = "Option::is_none")]
    start: Option<u32>,
    #[serde(skip_serializing_if = "Option::is_none")]
    compute: Option<FlowSeq<Vec<u32>>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    compute_profile: Option<u32>,
    #[serde(skip_serializing_if = "Option::is_none")]
    name: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    units: Option<FlowSeq<Vec<String>>>,
}

fn written_entry<'a>(layout: &str, entry: &'a Entry) -> Result<WrittenEntry<'a>, Fault> {
    let (mig_devices, mig_instances) = match entry.want.fixed() {
        Want::Disabled | Want::Whole(_) => (Some(WordOr::Other(BTreeMap::new())), None),
        Want::Keep => (Some(WordOr::Word("keep".to_owned())), None),
        Want::Devices(counts) => {
            (Some(WordOr::Other(counts.iter().map(|(profile, count)| (profile.to_string(), *count)).collect())), None)
        }
        Want::Placed(instances) => {
            (None, Some(instances.iter().map(|it| written_instance(it.clone().into())).collect()))
        }
        Want::Listed(instances) => (None, Some(instances.iter().cloned().map(written_instance).collect())),
        Want::Fill(_) | Want::Balanced | Want::Pool(_) | Want::SlurmShards(_) => {
            let message = format!(
                "layout {layout:?} has no counts yet, because this driver lists profiles only while MIG is on; \
                 apply all-enabled first"
            );
            return Err(Fault::new(FaultKind::InvalidLayout, message));
        }
    };
    let device_filter = match entry.selector.filters.as_slice() {
        [] => None,
        [only] => Some(WordOr::Word(only.to_string())),
        several => Some(WordOr::Other(FlowSeq(several))),
    };
    let devices = match &entry.selector.devices {
        None => WordOr::Word("all".to_owned()),
        Some(devices) => WordOr::Other(FlowSeq(devices.iter().map(written_device).collect())),
    };
    let (mig_enabled, on_demand) = (entry.want.enabled(), entry.want.is_pool());
    let (name, units) =
        written_binding(if let Want::Whole(binding) = &entry.want { Some(*binding.clone()) } else { None });
    let slurm_shard = entry.want.slurm_shard();
    Ok(WrittenEntry {
        device_filter,
        devices,
        mig_enabled,
        mig_devices,
        mig_instances,
        on_demand,
        slurm_shard,
        name,
        units,
    })
}

fn written_device(device: &GpuRef) -> WordOr<u32> {
    match device {
        GpuRef::Index(index) => WordOr::Other(*index),
        named => WordOr::Word(named.to_string()),
    }
}

fn written_instance(
    ListedInstance { binding, profile, start, compute, compute_profile }: ListedInstance,
) -> WrittenInstance {
    let (compute, (name, units)) =
        ((compute != [profile.slices]).then_some(FlowSeq(compute)), written_binding(binding));
    WrittenInstance { profile, start, compute, compute_profile, name, units }
}

fn written_binding(binding: Option<Binding>) -> (Option<String>, Option<FlowSeq<Vec<String>>>) {
    let (name, units) = binding.map(|binding| (binding.name, binding.units)).unzip();
    (name, units.filter(|units| !units.is_empty()).map(FlowSeq))
}
