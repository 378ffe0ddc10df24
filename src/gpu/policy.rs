//! Choices that both drivers make alike.

use std::time::Duration;

use super::answer::Code;
use crate::model::{ComputeProfile, Placement, ProfileName};

/// Whether a step that names `wanted` applies to a GPU instance of the profile `found`.
pub fn means(wanted: &ProfileName, found: &ProfileName) -> bool {
    (wanted.slices, &wanted.suffix) == (found.slices, &found.suffix)
        && wanted.memory_gb.is_none_or(|size| found.memory_gb == Some(size))
}

/// A compute instance profile that a GPU instance offers.
#[derive(Debug, Clone)]
pub struct ComputeOffer {
    pub id: u32,
    pub profile: ComputeProfile,
}

/// What a read shows of the offers. An instance of one slice cannot be split, so they would only add bulk.
pub fn compute_profiles(parent: &ProfileName, offers: &[ComputeOffer]) -> Vec<ComputeProfile> {
    if parent.slices > 1 { offers.iter().map(|offer| offer.profile.clone()).collect() } else { Vec::new() }
}

/// What a read shows of a compute instance's place: nothing, unless the driver lists such places.
pub fn compute_placement(profiles: &[ComputeProfile], placement: Option<Placement>) -> Option<Placement> {
    if profiles.iter().any(|profile| !profile.placements.is_empty()) { placement } else { None }
}

/// Creates a compute instance of `slices` from the profile with that `index`, or else the best that the driver accepts.
pub fn create_compute(
    offers: &[ComputeOffer],
    slices: u32,
    index: Option<u32>,
    mut create: impl FnMut(u32) -> Result<(), Code>,
) -> Result<(), Code> {
    let mut offers: Vec<&ComputeOffer> = offers.iter().filter(|offer| offer.profile.slices == slices).collect();
    offers.retain(|offer| index.is_none_or(|index| offer.profile.index == index));
    offers.sort_by_key(|offer| offer.profile.rank());
    let mut result = Err(Code::NOT_SUPPORTED);
    for offer in offers {
        result = create(offer.id);
        if !result.is_err_and(Code::is_unoffered) {
            break;
        }
    }
    result
}

/// Destroys a GPU instance, which can stay in use for a moment after its last compute instance has gone.
pub fn destroy_instance(mut destroy: impl FnMut() -> Result<(), Code>, wait: fn(Duration)) -> Result<(), Code> {
    // About two seconds in all.
    for milliseconds in [4, 8, 16, 32, 64, 128, 256, 512, 1024] {
        match destroy() {
            Err(Code::IN_USE) => wait(Duration::from_millis(milliseconds)),
            result => return result,
        }
    }
    destroy()
}

/// Judges the activation status of a change to the mode `wanted`. `read` gives the current and the pending mode.
///
/// Any status but "in use" leaves the verdict to the caller's readback. That one is no failure if the mode is right
/// all the same, as it may be after a pending change was cancelled on a held GPU.
pub fn check_activation(status: u32, wanted: bool, read: impl FnOnce() -> Option<(bool, bool)>) -> Result<(), Code> {
    match Code(status) {
        Code::IN_USE => (read() == Some((wanted, wanted))).then_some(()).ok_or(Code::IN_USE),
        Code::NO_PERMISSION => Err(Code::NO_PERMISSION),
        _ => Ok(()),
    }
}
