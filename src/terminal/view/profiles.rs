//! What each GPU offers.

use super::table::Table;
use super::text;
use crate::model::GpuStatus;

pub fn offers(gpus: &[GpuStatus]) -> String {
    if gpus.is_empty() {
        return "The driver reports no GPU.".to_owned();
    }
    text::fold(gpus.iter().map(|each| (each.gpu.index, offer(each))), "\n")
}

fn offer(GpuStatus { gpu, room, .. }: &GpuStatus) -> String {
    let name = text::line(&gpu.name);
    let Some(mig) = &gpu.mig else { return format!("{name}, no MIG support\n") };
    if mig.profiles.is_empty() {
        return format!(
            "{name}, MIG off\nThis driver lists profiles only once MIG is on: `migctl apply all-enabled`.\n"
        );
    }
    let mut table =
        Table::new(["PROFILE", ">MiB", ">SMS", ">DEC", ">ENC", ">JPG", ">OFA", ">MAX", ">HAVE", ">ROOM", "STARTS AT"]);
    for profile in &mig.profiles {
        table.row([
            profile.name.to_string(),
            profile.memory_mib.to_string(),
            profile.sms.to_string(),
            profile.decoders.to_string(),
            profile.encoders.to_string(),
            profile.jpeg.to_string(),
            profile.ofa.to_string(),
            profile.max_instances.to_string(),
            mig.instances.iter().filter(|instance| instance.profile_id == profile.id).count().to_string(),
            room.get(&profile.name).unwrap_or(&0).to_string(),
            text::ranges(&profile.placements.iter().map(|placement| placement.start).collect::<Vec<_>>()),
        ]);
    }
    format!("{name}{}\n{}", if mig.enabled { "" } else { ", MIG off" }, table.render())
}
