//! The cases that change the MIG mode.

use super::instances::with_one_instance;
use super::rig::{Case, expect};
use super::slots;
use crate::model::{Gpu, Step, Want};

/// The first branch whose header says that profiles are listed in either mode.
const LISTS_WHILE_OFF: u32 = 550;
const OFF: Step = Step::SetMode { enabled: false };

pub fn off_and_on(_: &Gpu) -> Vec<Case> {
    vec![Case::new("off, then on", |rig| rig.reach(&Want::Disabled).and_then(|_| rig.hold(&[])).map(drop))]
}

pub fn profiles(gpu: &Gpu) -> Vec<Case> {
    let while_on: Vec<_> = slots::profiles(gpu).cloned().collect();
    vec![Case::new("with MIG off", move |rig| {
        let version = rig.read_all()?.driver_version;
        let is_old =
            version.split('.').next().and_then(|it| it.parse().ok()).is_some_and(|it: u32| it < LISTS_WHILE_OFF);
        let while_off = rig.reach(&Want::Disabled)?.mig.unwrap_or_default().profiles;
        expect(is_old || !while_off.is_empty(), || {
            format!("driver {version} lists no profiles, so plans are provisional")
        })?;
        if while_off.is_empty() {
            return Ok(());
        }
        let mut all = while_on.iter().chain(&while_off);
        let differing = all.find(|profile| !while_on.contains(profile) || !while_off.contains(profile));
        differing.map_or(Ok(()), |profile| expect(false, || format!("{} is not listed as with MIG on", profile.name)))
    })]
}

pub fn with_instances(gpu: &Gpu) -> Vec<Case> {
    with_one_instance(gpu, |rig, instance| {
        let held = [instance];
        rig.hold(&held)?;
        rig.attempt(&OFF)?;
        let mig = rig.mig()?;
        expect(mig.enabled && mig.placed() == held, || "turning MIG off destroyed it".to_owned())
    })
}

pub fn held(gpu: &Gpu) -> Vec<Case> {
    let is_ampere = gpu.mode_needs_reset();
    vec![Case::new("with a second client", move |rig| {
        let _other = rig.other_session()?;
        rig.attempt(&OFF)?;
        let mig = rig.mig()?;
        if !is_ampere {
            return expect(!mig.enabled, || {
                "MIG did not turn off; list monitors under clients.extend-stop-for-mode".to_owned()
            });
        }
        expect(mig.enabled, || "MIG turned off, although a reset needs an idle GPU".to_owned())?;
        expect(!mig.pending, || "the change was not left pending".to_owned())?;
        rig.attempt(&Step::SetMode { enabled: true })?;
        expect(rig.mig()?.pending, || "the pending change cannot be cancelled".to_owned())
    })]
}
