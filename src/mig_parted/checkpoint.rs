//! nvidia-mig-parted's checkpoint file. Its `ProfileID`s are NVML's indexes, not the ids that nvidia-smi shows.

use std::path::Path;

use serde::{Deserialize, Serialize};

use super::snapshot::{Snapshot, write_output};
use crate::api::Client;
use crate::config::{self, Format};
use crate::model::{
    Entry, Fault, FaultKind, Gpu, GpuInstance, GpuRef, Layout, LayoutRequest, Mig, PlacedInstance, ProfileName,
    Request, Selector, Want,
};
use crate::terminal::session::Session;

const VERSION: &str = "v1";
pub const LAYOUT_NAME: &str = "checkpoint";

/// The number of slices of each `NVML_COMPUTE_INSTANCE_PROFILE_*`, by its index.
const COMPUTE_SLICES: [u32; 9] = [1, 2, 3, 4, 7, 8, 6, 1, 7];
/// From this index on, each has the width of an earlier one.
const FIRST_VARIANT: u32 = 7;

/// The name of each `NVML_GPU_INSTANCE_PROFILE_*` without its memory size, for drivers that list no profiles while MIG
/// is off. Index 9, the 1g with double memory, is missing: only its memory size tells it from index 0.
const GPU_PROFILES: [&str; 9] = ["1g", "2g", "3g", "4g", "7g", "8g", "6g", "1g+me", "2g+me"];

/// A list in the file. Go writes an empty list as null.
type List<T> = Option<Vec<T>>;

/// A checkpoint file.
#[derive(Serialize, Deserialize)]
#[serde(rename_all = "PascalCase")]
pub struct Checkpoint {
    version: String,
    mig_state: State,
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "PascalCase")]
struct State {
    devices: List<SavedGpu>,
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "PascalCase")]
struct SavedGpu {
    #[serde(rename = "UUID")]
    uuid: String,
    mig_mode: u8,
    gpu_instances: List<SavedInstance>,
    /// Whether the GPU has a pool. migd adds this key, and nvidia-mig-parted ignores it.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    on_demand: bool,
}

#[derive(PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "PascalCase")]
struct SavedInstance {
    #[serde(rename = "ProfileID")]
    profile_index: u32,
    placement: SavedPlacement,
    compute_instances: List<SavedCompute>,
}

#[derive(PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "PascalCase")]
struct SavedPlacement {
    start: u32,
    size: u32,
}

#[derive(PartialEq, Serialize, Deserialize)]
struct SavedCompute {
    #[serde(rename = "ProfileID")]
    profile_index: u32,
    #[serde(rename = "EngProfileID", default)]
    engine_profile: u32,
}

fn list<T>(items: Vec<T>) -> List<T> {
    Some(items).filter(|items| !items.is_empty())
}

fn invalid(message: impl Into<String>) -> Fault {
    Fault::new(FaultKind::InvalidLayout, message)
}

/// Writes a checkpoint file, and returns the number of GPUs in it.
pub async fn save(session: &Session<'_>, path: &Path) -> Result<usize, Fault> {
    let snapshot = Snapshot::take(&*session.client().await?).await?;
    let has_pool = |gpu: &Gpu| snapshot.pools.contains(&gpu.address);
    let saved = snapshot.complete()?.iter().filter_map(|gpu| Some(saved_gpu(gpu, gpu.mig.as_ref()?, has_pool(gpu))));
    let saved: Vec<SavedGpu> = saved.collect::<Result<_, _>>()?;
    let count = saved.len();
    let checkpoint = Checkpoint { version: VERSION.to_owned(), mig_state: State { devices: list(saved) } };
    write_output(path, &serde_json::to_string(&checkpoint).map_err(|error| invalid(error.to_string()))?)?;
    Ok(count)
}

fn saved_gpu(gpu: &Gpu, mig: &Mig, on_demand: bool) -> Result<SavedGpu, Fault> {
    let saved_instance = |instance: &GpuInstance| {
        let profile = mig.profiles.iter().find(|profile| profile.id == instance.profile_id).ok_or_else(|| {
            let message = format!("GPU {} holds a {} that its driver does not list", gpu.index, instance.profile);
            Fault::new(FaultKind::Driver, message + "; compare `nvidia-smi mig -lgi` with `-lgip`")
        })?;
        let mut indexes: Vec<u32> = instance.compute.iter().map(|compute| compute.profile_index).collect();
        indexes.sort_unstable();
        let compute = indexes.into_iter().map(|profile_index| SavedCompute { profile_index, engine_profile: 0 });
        let placement = SavedPlacement { start: instance.placement.start, size: instance.placement.size };
        Ok(SavedInstance { profile_index: profile.index, placement, compute_instances: list(compute.collect()) })
    };
    let mut by_id: Vec<&GpuInstance> = mig.instances.iter().collect();
    by_id.sort_by_key(|instance| instance.id);
    let mut instances: Vec<SavedInstance> = by_id.into_iter().map(saved_instance).collect::<Result<_, Fault>>()?;
    // nvidia-mig-parted lists instances in this order, and its `restore` rebuilds every GPU if a file's order differs.
    instances.sort_by_key(|instance| instance.profile_index);
    Ok(SavedGpu { uuid: gpu.uuid.clone(), mig_mode: mig.enabled.into(), gpu_instances: list(instances), on_demand })
}

impl Checkpoint {
    pub fn read(path: &Path) -> Result<Self, Fault> {
        let refuse = |cause: String| invalid(format!("{}: {cause}", path.display()));
        let checkpoint: Self = serde_json::from_str(&config::read_document(path)?)
            .map_err(|error| refuse(format!("not a checkpoint: {error}; give a file that `checkpoint` wrote")))?;
        if checkpoint.version != VERSION {
            return Err(refuse(format!("version {:?} is unknown; this migctl reads {VERSION}", checkpoint.version)));
        }
        if checkpoint.mig_state.devices.as_ref().is_none_or(Vec::is_empty) {
            return Err(refuse("it holds no GPU, so there is nothing to restore".to_owned()));
        }
        Ok(checkpoint)
    }

    /// Builds the request that restores the saved placements. GPUs are matched by UUID.
    pub async fn request(&self, client: &dyn Client, mode_only: bool, persist: bool) -> Result<Request, Fault> {
        let mut snapshot = Snapshot::take(client).await?;
        if !persist {
            // Only a saved layout binds units, and the one that is saved goes on doing so.
            snapshot.bindings.iter_mut().for_each(|binding| binding.units.clear());
        }
        let entries = self.mig_state.devices.iter().flatten().map(|saved| saved.entry(&snapshot, mode_only));
        let layout = Layout { name: LAYOUT_NAME.to_owned(), entries: entries.collect::<Result<_, _>>()? };
        let document = Some(config::render(&[layout], Format::Json)?);
        Ok(Request { persist, ..LayoutRequest { document, mode_only, ..LayoutRequest::new(LAYOUT_NAME) }.into() })
    }
}

impl SavedGpu {
    fn entry(&self, snapshot @ Snapshot { gpus, pools, .. }: &Snapshot, mode_only: bool) -> Result<Entry, Fault> {
        let device = GpuRef::Uuid(self.uuid.clone());
        let found = gpus.iter().filter(|gpu| device.matches(gpu)).find_map(|gpu| Some((gpu, gpu.mig.as_ref()?)));
        let (gpu, mig) = found.ok_or_else(|| {
            invalid(format!(
                "the checkpoint names {:?}, which is not a MIG-capable GPU on this host; to copy a layout, use \
                 `export` and `apply`",
                self.uuid
            ))
        })?;
        let place = format!("the checkpoint for GPU {}", gpu.index);
        let want = match self.mig_mode {
            0 if !mode_only && (self.on_demand || snapshot.has_whole_pool(gpu)) => Want::Disabled.pooled(),
            0 => snapshot.mig_off(gpu),
            1 if mode_only => Want::Keep,
            1 => {
                let placed = self.gpu_instances.iter().flatten().map(|instance| instance.placed(mig));
                let placed: Vec<_> = placed.collect::<Result<_, _>>().map_err(|fault| fault.within(&place))?;
                // The file has no names, so an instance that stays keeps its own.
                let want = Want::listed(placed.into_iter().map(|instance| snapshot.with_name(gpu, instance)));
                // Files of nvidia-mig-parted cannot record a pool, so a GPU that matches the file keeps the one it has.
                let keeps_pool = pools.contains(&gpu.address)
                    && saved_gpu(gpu, mig, false)?.gpu_instances.unwrap_or_default()
                        == self.gpu_instances.as_deref().unwrap_or_default();
                match self.on_demand || keeps_pool {
                    true => snapshot.slurm_pool(gpu).filter(|_| !want.has_instances()).unwrap_or(want.pooled()),
                    false => want,
                }
            }
            other => return Err(invalid(format!("MigMode is {other}; it must be 0 or 1")).within(place)),
        };
        Ok(Entry { selector: Selector::of(vec![GpuRef::Address(gpu.address)]), want })
    }
}

impl SavedInstance {
    fn placed(&self, mig: &Mig) -> Result<PlacedInstance, Fault> {
        let width = |compute: &SavedCompute| {
            let index = compute.profile_index;
            let unknown = || invalid(format!("compute ProfileID {index} is unknown; take a new checkpoint"));
            COMPUTE_SLICES.get(index as usize).copied().ok_or_else(unknown)
        };
        let compute = self.compute_instances.iter().flatten().map(width).collect::<Result<_, _>>()?;
        let profile = self.profile(mig)?;
        // An instance of one slice always gets the compute profile with all of its SMs.
        let compute_profile = match self.compute_instances.as_deref() {
            Some([only]) if profile.slices > 1 => Some(only.profile_index).filter(|index| *index >= FIRST_VARIANT),
            _ => None,
        };
        Ok(PlacedInstance { compute_profile, ..PlacedInstance::new(profile, self.placement.start, compute) })
    }

    fn profile(&self, mig: &Mig) -> Result<ProfileName, Fault> {
        let index = self.profile_index;
        if mig.profiles.is_empty() {
            return GPU_PROFILES.get(index as usize).and_then(|name| name.parse().ok()).ok_or_else(|| {
                invalid(format!("this driver names ProfileID {index} only with MIG on; restore with --mode-only first"))
            });
        }
        let listed = mig.profiles.iter().find(|profile| profile.index == index);
        let unknown = || invalid(format!("this GPU has no ProfileID {index}; take a new checkpoint"));
        listed.map(|profile| profile.name.clone()).ok_or_else(unknown)
    }
}
