//! Compute instances: what a GPU instance offers, and where each goes.

use super::boards::{ComputeProfile, Profile, overlap};
use super::code::{self, Code};
use super::gpu::{Compute, ComputeRule, Gpu, MAX_ID};
use super::quirks::Quirk;

/// The slices of each profile index.
const WIDTHS: [u32; 7] = [1, 2, 3, 4, 7, 8, 6];
/// Shares the name `1c` with profile 0, and has more SMs.
const COMPUTE_1_SLICE_REV1: u32 = 7;
/// Shares the whole GPU's name with profile 4, and cannot be created.
const COMPUTE_7_SLICE_NVL: u32 = 8;
/// For a whole GPU instance of a width that today's header lacks.
const COMPUTE_UNHEARD_OF: u32 = 9;

impl ComputeRule {
    fn placements(self, width: u32, slices: u32) -> Vec<(u32, u32)> {
        let (size, step) = match self {
            Self::Counted => return Vec::new(),
            Self::Contiguous => (width, 1),
            Self::Aligned => (width.next_power_of_two(), width.next_power_of_two()),
        };
        (0..=slices - width).step_by(step as usize).map(|start| (start, size)).collect()
    }
}

impl Gpu {
    pub fn compute_profiles(&self, instance: u32) -> Result<Vec<ComputeProfile>, Code> {
        Ok(self.offered_in(self.profile(self.instance(instance)?.profile_id)?))
    }

    pub(super) fn offered_in(&self, parent: &Profile) -> Vec<ComputeProfile> {
        if !parent.compute.is_empty() {
            return parent.compute.clone();
        }
        let rule =
            self.compute_rule.unwrap_or(if self.is_ampere() { ComputeRule::Contiguous } else { ComputeRule::Aligned });
        let single = || self.table().iter().filter(|profile| profile.slices == 1).map(|profile| profile.sms);
        let lean = single().min().or(parent.sms.checked_div(parent.slices)).unwrap_or(0);
        let rich = single().max().unwrap_or(0);
        let offer = |id, slices, max_instances, sms: u32| {
            let sms = sms.saturating_sub(if slices == parent.slices && self.has(Quirk::WithholdsSms) { 2 } else { 0 });
            ComputeProfile { id, slices, max_instances, sms, placements: rule.placements(slices, parent.slices) }
        };
        let unheard_of = Some((COMPUTE_UNHEARD_OF, parent.slices)).filter(|(_, it)| *it > 0 && !WIDTHS.contains(it));
        let mut profiles = Vec::new();
        for (id, slices) in (0..).zip(WIDTHS).chain(unheard_of).filter(|(_, slices)| *slices <= parent.slices) {
            if slices == parent.slices || slices <= parent.slices.div_ceil(2).min(4) || self.has(Quirk::TakesAnyWidth) {
                let sms = if slices == parent.slices && slices > 1 { parent.sms } else { lean.saturating_mul(slices) };
                profiles.push(offer(id, slices, parent.slices / slices, sms));
            }
        }
        if (1..=2).contains(&parent.slices) && rich > lean && rich <= parent.sms {
            profiles.push(offer(COMPUTE_1_SLICE_REV1, 1, 1, rich));
        }
        if parent.slices == 7 && self.is_ampere() {
            profiles.push(offer(COMPUTE_7_SLICE_NVL, 7, 1, parent.sms));
        }
        profiles
    }

    pub(super) fn create_compute(&mut self, instance: u32, profile_id: u32) -> Result<u32, Code> {
        let offered = self.compute_profiles(instance)?;
        let new = offered.iter().find(|profile| profile.id == profile_id).ok_or(code::INVALID_ARGUMENT)?;
        if profile_id == COMPUTE_7_SLICE_NVL && self.is_ampere() {
            return Err(code::NOT_SUPPORTED);
        }
        let held = &self.instance(instance)?.compute;
        let parent = self.profile(self.instance(instance)?.profile_id)?;
        let total = |of: fn(&Compute) -> u32, more: u32| held.iter().map(of).fold(more, u32::saturating_add);
        let placement = choose(new, &offered, held);
        let fits = total(|it| it.slices, new.slices) <= parent.slices
            && total(|it| it.sms, new.sms) <= parent.sms
            && (placement.is_some() || new.placements.is_empty())
            && (held.is_empty() || !self.has(Quirk::RefusesSplits));
        let is_free = |id: &u32| (fits || self.has(Quirk::OverfillsCompute)) && held.iter().all(|it| it.id != *id);
        let id = (0..MAX_ID).find(is_free).ok_or(code::INSUFFICIENT_RESOURCES)?;
        let held = &mut self.instance_mut(instance)?.compute;
        held.push(Compute { id, profile_id, slices: new.slices, sms: new.sms, placement });
        held.sort_by_key(|compute| compute.id);
        Ok(id)
    }
}

/// The first free place of those that rule out the fewest others, as `kmigmgrGetFreeCTSId` chooses.
fn choose(new: &ComputeProfile, offered: &[ComputeProfile], held: &[Compute]) -> Option<(u32, u32)> {
    let is_free = |at: &&(u32, u32)| held.iter().filter_map(|it| it.placement).all(|taken| !overlap(**at, taken));
    let ruled_out = |at: &&(u32, u32)| {
        offered.iter().flat_map(|profile| &profile.placements).filter(is_free).filter(|it| overlap(**it, **at)).count()
    };
    new.placements.iter().filter(is_free).min_by_key(ruled_out).copied()
}
