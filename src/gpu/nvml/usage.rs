//! Measures one GPU's instances. If a call fails, only its own figure is missing.

use std::collections::BTreeMap;

use super::ffi::{Device, Library, Sample};
use crate::gpu::Measurements;
use crate::gpu::answer::Code;
use crate::model::{Figures, PciAddress};

/// The first sample of each GPU instance, or of a whole GPU.
#[derive(Default)]
pub struct Samples<'a>(BTreeMap<(PciAddress, Option<u32>), Sample<'a>>);

impl<'a> Samples<'a> {
    /// Takes a GPU's first samples, and says whether it has performance counters.
    pub fn take(&mut self, library: &'a Library, address: PciAddress) -> Result<bool, Code> {
        let gpu = library.by_address(address)?;
        let has_counters = gpu.has_counters() == Ok(true);
        if has_counters {
            self.0.extend(parts(gpu)?.into_keys().filter_map(|id| Some(((address, id), gpu.sample(id).ok()?))));
        }
        Ok(has_counters)
    }

    pub fn measure(&mut self, library: &'a Library, address: PciAddress) -> Result<Measurements, Code> {
        let gpu = library.by_address(address)?;
        let measure = |(id, device): (Option<u32>, Device)| {
            let rates = self.0.remove(&(address, id)).and_then(|first| gpu.sample(id).ok()?.since(&first).ok());
            let [sm_percent, tensor_percent, bandwidth_percent] = rates.map_or([None; 3], |it| it.map(percent));
            let memory_used_mib = device.used_memory_mib().ok();
            (id, Figures { memory_used_mib, sm_percent, tensor_percent, bandwidth_percent })
        };
        Ok(parts(gpu)?.into_iter().map(measure).collect())
    }
}

/// A MIG device in each GPU instance that has one, by that instance's id; or with MIG off, the GPU.
fn parts(gpu: Device<'_>) -> Result<BTreeMap<Option<u32>, Device<'_>>, Code> {
    match gpu.mig_mode() {
        Ok((true, _)) => {
            let devices = (0..gpu.mig_slots()?).filter_map(|slot| gpu.mig_device(slot).ok());
            Ok(devices.filter_map(|device| Some((Some(device.mig_ids().ok()?.0), device))).collect())
        }
        Err(code) if !code.is_unoffered() => Err(code),
        _ => Ok([(None, gpu)].into()),
    }
}

/// A rate as a percentage. It is a quotient of counters: it can be a little above 100, and is no number if they did not
/// move.
fn percent(rate: Result<f64, Code>) -> Option<f64> {
    rate.ok().filter(|value| (0.0..=110.0).contains(value)).map(|value| value.min(100.0))
}
