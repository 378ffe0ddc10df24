//! The node's devices as Slurm names and counts them.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use super::syntax::{numbers, split_list};
use crate::model::{DeviceProfile, Fault, Gpu, PciAddress, ProfileName, join};
use crate::plan;
use crate::publish::{UsableDevice, usable_devices};

/// How many devices there are of each type. Slurm's untyped `gpu` has the type "".
pub type Counts = BTreeMap<String, usize>;

/// Stands before the profile in the type of a GPU with shards. Without it, a job that asks for a `gpu` of an instance's
/// type could get a whole GPU.
const SHARDED_MARK: &str = "by_";
/// More devices than a node has.
const MOST_INDEXES: usize = 4096;

/// What Slurm gives to a job: a MIG device, a GPU with MIG off, or a GPU that is split for each job.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Device {
    #[serde(rename = "type")]
    pub type_name: String,
    /// Its device nodes, separated by commas. The first is the GPU's own node.
    pub files: String,
    pub uuid: String,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub shards: Option<Shards>,
}

/// How a GPU is split for jobs.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Shards {
    pub address: PciAddress,
    /// The instance that one shard stands for, and how many fit.
    pub profile: ProfileName,
    pub count: usize,
    /// What a job gets that has the whole GPU.
    pub whole: DeviceProfile,
}

/// How devices get their types.
#[derive(Debug, Clone, Copy)]
pub struct Naming<'a> {
    /// The type names that the site has chosen. Slurm accepts any substring of a detected type as a name for it.
    pub own_types: &'a [String],
    /// Whether to compute a profile's name from its memory, such as `3g.39gb`, as `AutoDetect=nvml` does before Slurm
    /// 23.02.6.
    pub from_memory: bool,
}

pub fn devices(gpus: &[Gpu], naming: Naming<'_>) -> Result<Vec<Device>, Fault> {
    let mut devices = Vec::new();
    for device in usable_devices(gpus) {
        let profile = match device.part {
            Some((instance, _)) if naming.from_memory => {
                Some(format!("{}g.{}gb", instance.profile.slices, (instance.memory_mib + 512) / 1024))
            }
            _ => device.profile().map(|profile| profile.to_string()),
        };
        devices.push(named(&device, profile, naming)?);
    }
    Ok(devices)
}

/// A GPU whose pool has `slurm-shard`. It is the same device whatever its jobs have made of it.
pub fn sharded(gpu: &Gpu, shard: &ProfileName, naming: Naming<'_>) -> Result<Device, Fault> {
    let plan::Split { profile, count, whole } = plan::split(gpu, shard)?;
    let device = named(&UsableDevice { gpu, part: None }, Some(format!("{SHARDED_MARK}{profile}")), naming)?;
    Ok(Device { shards: Some(Shards { address: gpu.address, profile, count: count as usize, whole }), ..device })
}

fn named(device: &UsableDevice<'_>, profile: Option<String>, naming: Naming<'_>) -> Result<Device, Fault> {
    let full = device.slurm_type_with(profile.clone());
    let mut own_types = naming.own_types.iter().map(|name| name.to_lowercase());
    let type_name = own_types.find(|name| stands_for(name, &full, profile.as_deref())).unwrap_or(full);
    Ok(Device { type_name, files: device.slurm_paths()?, uuid: device.uuid()?.to_owned(), shards: None })
}

/// Whether GRES of this name and type are shards that migd has written.
pub fn is_own_shard(name: &str, type_name: &str) -> bool {
    let ends_in_profile =
        type_name.rsplit_once(SHARDED_MARK).is_some_and(|(_, end)| end.parse::<ProfileName>().is_ok());
    name.eq_ignore_ascii_case("shard") && ends_in_profile
}

/// Whether the site's type `name` is short for the type `full`. A MIG device's name has to be an ending of `full` that
/// includes the whole profile. A GPU's may be any part of it.
fn stands_for(name: &str, full: &str, profile: Option<&str>) -> bool {
    match profile {
        Some(profile) => full.ends_with(name) && name.ends_with(profile),
        None => !name.is_empty() && full.contains(name),
    }
}

/// Whether both lists give the same lines in Slurm's files: the same types, with the same device nodes.
pub fn look_alike(these: &[Device], those: &[Device]) -> bool {
    let written = |device: &Device| (device.type_name.clone(), device.files.clone());
    these.iter().map(written).eq(those.iter().map(written))
}

/// The GPU's own node among the `files` of a device.
pub fn gpu_node(files: &str) -> &str {
    files.split(',').next().unwrap_or_default()
}

pub fn count(devices: &[Device]) -> Counts {
    let mut counts = Counts::new();
    devices.iter().for_each(|device| *counts.entry(device.type_name.clone()).or_default() += 1);
    counts
}

pub fn count_shards(devices: &[Device]) -> Counts {
    let mut counts = Counts::new();
    for (device, shards) in devices.iter().filter_map(|device| Some((device, device.shards.as_ref()?))) {
        *counts.entry(device.type_name.clone()).or_default() += shards.count;
    }
    counts
}

/// Whether a value of `Gres=` has the types and counts of these devices and of their shards.
pub fn describes(list: &str, devices: &[Device]) -> bool {
    gpu_counts(list) == count(devices) && own_shard_counts(list) == count_shards(devices)
}

/// The value of `Gres=` for these devices, followed by whatever `old` has besides GPUs and migd's shards.
///
/// Slurm numbers the devices in the order of these types. They are listed in the order of the GPUs, so that a change of
/// a later GPU does not renumber an earlier one's devices.
pub fn gres_value(devices: &[Device], old: &str) -> String {
    let mut entries = Vec::new();
    for (name, mut counts) in [("gpu", count(devices)), ("shard", count_shards(devices))] {
        let ordered = devices.iter().filter_map(|device| counts.remove_entry(&device.type_name));
        entries.extend(ordered.map(|(type_name, count)| format!("{name}:{type_name}:{count}")));
    }
    if entries.is_empty() {
        entries.push("gpu:0".to_owned());
    }
    let others = gres_entries(old).filter(|entry| !entry.is_gpu() && !entry.is_own_shard());
    entries.extend(others.map(|entry| entry.text.to_owned()));
    join(entries, ",")
}

/// One entry of a list such as `gpu:a100:2(IDX:0-1),nic:1`.
pub struct Entry<'t> {
    /// The entry's text, without the part in parentheses.
    text: &'t str,
    pub name: &'t str,
    type_name: &'t str,
    pub count: usize,
    details: &'t str,
}

impl Entry<'_> {
    pub fn is_gpu(&self) -> bool {
        self.name.eq_ignore_ascii_case("gpu")
    }

    pub fn is_own_shard(&self) -> bool {
        is_own_shard(self.name, self.type_name)
    }

    /// Whether it counts one or more shares of a GPU.
    pub fn has_shares(&self) -> bool {
        is_share(self.name) && self.count > 0
    }

    /// Slurm's numbers for the devices that are in use, on a node that has `devices`.
    pub fn indexes(&self, devices: usize) -> impl Iterator<Item = usize> {
        self.shares(devices).map(|(index, _)| index)
    }

    /// The same, each with the count that a job has of it. Before 23.11 a job's shares lie on one device.
    ///
    /// Slurm 24.11 writes shares as `1/4,0/4`, for each device of the entry's type. Those positions are Slurm's
    /// numbers only if they cover the node.
    pub fn shares(&self, devices: usize) -> Box<dyn Iterator<Item = (usize, usize)> + '_> {
        if let Some(ranges) = self.details.strip_prefix("IDX:") {
            return Box::new(numbers(ranges).take(MOST_INDEXES).filter_map(|it| Some((it.parse().ok()?, self.count))));
        }
        let covers = self.details.matches('/').count() == devices;
        let used = move |share: &str| share.split_once('/')?.0.parse().ok().filter(|used| covers && *used > 0);
        Box::new(self.details.split(',').enumerate().filter_map(move |(index, share)| Some((index, used(share)?))))
    }
}

/// Whether GRES of this name are shares of a GPU.
pub fn is_share(name: &str) -> bool {
    ["shard", "mps"].iter().any(|share| name.eq_ignore_ascii_case(share))
}

pub fn gres_entries(list: &str) -> impl Iterator<Item = Entry<'_>> {
    split_list(list).filter(|entry| *entry != "(null)").map(|entry| {
        let has_details = |(text, _): &(&str, &str)| !text.ends_with(':');
        let (text, details) =
            entry.strip_suffix(')').and_then(|it| it.rsplit_once('(')).filter(has_details).unwrap_or((entry, ""));
        let counted = text.rsplit_once(':').and_then(|(rest, count)| Some((rest, count.parse().ok()?)));
        let (named, count) = counted.unwrap_or((text, 1));
        let (name, type_name) = named.split_once(':').unwrap_or((named, ""));
        Entry { text, name, type_name, count, details }
    })
}

/// Counts the GPUs of each type in a value of `Gres=`.
pub fn gpu_counts(list: &str) -> Counts {
    counts_of(gres_entries(list).filter(Entry::is_gpu))
}

/// The same for migd's shards.
pub fn own_shard_counts(list: &str) -> Counts {
    counts_of(gres_entries(list).filter(Entry::is_own_shard))
}

fn counts_of<'t>(entries: impl Iterator<Item = Entry<'t>>) -> Counts {
    let mut counts = Counts::new();
    for entry in entries.filter(|entry| entry.count > 0) {
        let count = counts.entry(entry.type_name.to_lowercase()).or_default();
        *count = count.saturating_add(entry.count);
    }
    counts
}

#[cfg(test)]
pub fn sample(type_name: &str, files: &str) -> Device {
    Device { type_name: type_name.to_owned(), files: files.to_owned(), uuid: String::new(), shards: None }
}

#[cfg(test)]
pub fn sample_with_shards(profile: &str, files: &str, count: usize) -> Device {
    let (address, whole) = (PciAddress::default(), DeviceProfile::Whole);
    let shards = Some(Shards { address, profile: profile.parse().unwrap(), count, whole });
    Device { shards, ..sample(&format!("a_{SHARDED_MARK}{profile}"), files) }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_list_is_read_as_the_controller_and_the_files_write_it() {
        let counts = gpu_counts("gpu:A100:2(S:0,1),nic:4,gpu:1g.10gb+me,gpu:none:0,gpu:3");
        assert_eq!(counts, Counts::from([("a100".into(), 2), ("1g.10gb+me".into(), 1), (String::new(), 3)]));
        assert!(gpu_counts("(null)").is_empty() && gpu_counts("gpu:(null):0(IDX:N/A)").is_empty());
        let used: Vec<usize> = gres_entries("gpu:a:3(IDX:0-1,5),gpu:b:0(IDX:N/A)")
            .flat_map(|it| it.indexes(6).collect::<Vec<_>>())
            .collect();
        assert_eq!(used, [0, 1, 5]);
        let shared = gres_entries("shard:(null):1(0/4,1/4)").next().unwrap();
        assert_eq!((Vec::from_iter(shared.indexes(2)), shared.indexes(3).count()), (vec![1], 0));
    }

    #[test]
    fn a_sites_name_stands_only_for_what_it_means() {
        let mig = |name, profile| stands_for(name, &format!("nvidia_a100_{profile}"), Some(profile));
        assert!(mig("1g.10gb", "1g.10gb") && mig("a100_1g.10gb", "1g.10gb"));
        assert!(!mig("a100", "1g.10gb") && !mig("1g.10gb", "1g.10gb+me") && !mig("3g.40gb", "1c.3g.40gb"));
        let whole = |name| stands_for(name, "nvidia_a100-sxm4-80gb", None);
        assert!(whole("a100") && !whole("1g.10gb") && !whole(""));
    }

    #[test]
    fn a_new_value_keeps_what_is_no_gpu() {
        let devices = [sample("z", ""), sample("a", ""), sample("z", "")];
        assert_eq!(
            gres_value(&devices, "nic:1(S:0),gpu:7,bandwidth:lustre:4G"),
            "gpu:z:2,gpu:a:1,nic:1,bandwidth:lustre:4G"
        );
        assert_eq!(gres_value(&[], "gpu:7"), "gpu:0");
    }

    #[test]
    fn migds_shards_come_and_go_with_their_gpus() {
        let devices = [sample_with_shards("3g.40gb", "", 2), sample("z", ""), sample_with_shards("3g.40gb", "", 2)];
        let value = gres_value(&devices, "gpu:7,nic:1");
        assert_eq!(value, "gpu:a_by_3g.40gb:2,gpu:z:1,shard:a_by_3g.40gb:4,nic:1");
        assert!(describes(&value, &devices) && !describes("gpu:a_by_3g.40gb:2,gpu:z:1", &devices));
        assert_eq!(gres_value(&devices[1..2], &value), "gpu:z:1,nic:1");
    }
}
