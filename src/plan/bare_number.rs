//! A bare number in the place of one device. `nvidia-smi` prints several kinds of small number, so it is refused.

use std::collections::BTreeSet;

use crate::model::{Fault, FaultKind, Gpu, ProfileName, join};

/// What a request does with the device that it names.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum DeviceUse {
    Create,
    Remove,
    Lease,
}

/// Refuses a device that is named by a number alone, with what to write for each of its meanings on these GPUs.
pub fn refuse_bare_number(device: &ProfileName, gpus: &[&Gpu], device_use: DeviceUse) -> Result<(), Fault> {
    let Some(number) = device.id else { return Ok(()) };
    let migs = || gpus.iter().filter_map(|gpu| Some((gpu.index, gpu.mig.as_ref()?)));
    let profiles = migs().flat_map(|(_, mig)| &mig.profiles);
    let named: BTreeSet<_> = profiles.clone().filter(|it| it.id == number).map(|it| &it.name).collect();
    let mut readings: Vec<String> =
        named.iter().map(|name| format!("{name} for the profile with the id {number}")).collect();
    if device_use == DeviceUse::Remove {
        for (index, mig) in migs() {
            for instance in mig.instances.iter().filter(|instance| instance.id == number) {
                let which = format!("for the {} with the instance id {number} on GPU {index}", instance.profile);
                let uuids = instance.compute.iter().flat_map(|compute| &compute.uuid);
                readings.extend(uuids.map(|uuid| format!("{uuid} {which}")));
            }
        }
    } else if number > 0 {
        readings.push(format!("{number}gb for that much memory"));
        readings.extend((device_use == DeviceUse::Lease).then(|| format!("gpu:{number} for that many whole GPUs")));
    }
    if profiles.clone().any(|profile| profile.name.slices == number) {
        readings.push(format!("{number}g for that many compute slices"));
    }
    if gpus.iter().any(|gpu| gpu.index == number) {
        readings.push(format!("a profile and `--gpu {number}` for that GPU"));
    }
    if readings.is_empty() {
        readings.push("a profile or a UUID, as `migctl status` lists them".to_owned());
    }
    let message = format!("the number {number} could mean several things; write\n  {}", join(readings, ", or\n  "));
    Err(Fault::new(FaultKind::InvalidArgs, message))
}
