//! Follows a profile that a new driver calls by another size, such as `3g.39gb` for `3g.40gb`.

use std::collections::BTreeMap;

use crate::model::{Counts, Gpu, ListedInstance, PlacedInstance, ProfileName, Want};

/// From each saved name that a GPU no longer offers to the name that it has now.
#[derive(Default)]
pub struct Renames(BTreeMap<ProfileName, ProfileName>);

impl Renames {
    pub fn find(want: &Want, gpu: &Gpu) -> Self {
        let names: Vec<&ProfileName> = match want.fixed() {
            Want::Devices(counts) => counts.keys().chain(want.slurm_shard()).collect(),
            Want::Fill(profile) => vec![profile],
            Want::Placed(instances) => instances.iter().map(|instance| &instance.profile).collect(),
            Want::Listed(instances) => instances.iter().map(|instance| &instance.profile).collect(),
            _ => Vec::new(),
        };
        let renamed = |saved: ProfileName| Some((saved.clone(), gpu.mig.as_ref()?.renamed(&saved)?));
        Self(names.into_iter().map(ProfileName::gpu_instance).filter_map(renamed).collect())
    }

    pub fn want(&self, want: &Want) -> Want {
        match want {
            Want::Devices(counts) => {
                let mut renamed = Counts::new();
                counts.iter().for_each(|(name, count)| *renamed.entry(self.name(name)).or_default() += count);
                Want::Devices(renamed)
            }
            Want::Fill(profile) => Want::Fill(self.name(profile)),
            Want::Placed(instances) => Want::Placed(self.instances(instances)),
            Want::Listed(instances) => Want::listed(
                instances.iter().map(|it| ListedInstance { profile: self.name(&it.profile), ..it.clone() }),
            ),
            Want::SlurmShards(profile) => Want::SlurmShards(self.name(profile)),
            Want::Pool(fixed) => self.want(fixed).pooled(),
            other => other.clone(),
        }
    }

    pub fn instances(&self, instances: &[PlacedInstance]) -> Vec<PlacedInstance> {
        instances.iter().map(|each| PlacedInstance { profile: self.name(&each.profile), ..each.clone() }).collect()
    }

    pub fn warnings(&self) -> impl Iterator<Item = String> {
        self.0.iter().map(|(saved, now)| {
            format!(
                "this driver has renamed the saved profile {saved} to {now}, so migd uses the new name; write \
                 {now} in your layouts"
            )
        })
    }

    fn name(&self, device: &ProfileName) -> ProfileName {
        self.0.get(&device.gpu_instance()).map_or_else(|| device.clone(), |now| now.with_compute(device.width()))
    }
}
