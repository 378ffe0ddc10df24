//! The simulator, with each call entered in the trace.

use std::path::PathBuf;
use std::sync::Arc;

use migd::gpu::sim::SimDriver;
use migd::gpu::{Driver, DriverError, Session};
use migd::model::{Access, Fault, Gpu, Observation, PciAddress, Step};

use super::Trace;

pub struct Traced<T>(pub T, pub Arc<Trace>);

impl Driver for Traced<SimDriver> {
    fn open(&self) -> Result<Box<dyn Session>, DriverError> {
        self.1.record("open".to_owned());
        Ok(Box::new(Traced(self.0.open()?, self.1.clone())))
    }

    fn reset(&self, gpus: &[PciAddress]) -> Result<(), DriverError> {
        self.1.record("gpu reset".to_owned());
        self.0.reset(gpus)
    }

    fn can_reset(&self) -> Result<(), DriverError> {
        self.0.can_reset()
    }

    fn create_device_nodes(&self, observation: &Observation) -> Result<(), DriverError> {
        self.1.record("nodes".to_owned());
        self.0.create_device_nodes(observation)
    }

    fn enforce_access(&self, access: &Access) -> Result<(), Fault> {
        self.1.enforce(access);
        self.0.enforce_access(access)
    }

    fn device_node(&self, name: &str) -> Option<PathBuf> {
        self.0.device_node(name)
    }
}

impl Session for Traced<Box<dyn Session>> {
    fn observe(&mut self) -> Result<Observation, DriverError> {
        self.1.record("read".to_owned());
        self.0.observe()
    }

    fn observe_gpu(&mut self, address: PciAddress) -> Result<Gpu, DriverError> {
        self.1.record("read".to_owned());
        self.0.observe_gpu(address)
    }

    fn sample(&mut self, gpu: PciAddress) -> Result<bool, DriverError> {
        self.0.sample(gpu)
    }

    fn measure(&mut self, gpu: PciAddress) -> Result<migd::gpu::Measurements, DriverError> {
        self.0.measure(gpu)
    }

    fn fabric(&mut self, gpu: PciAddress) -> Result<migd::gpu::Fabric, DriverError> {
        self.1.record("fabric".to_owned());
        self.0.fabric(gpu)
    }

    fn change(&mut self, gpu: PciAddress, step: &Step) -> Result<(), DriverError> {
        self.1.record(format!("gpu {step}"));
        self.0.change(gpu, step)
    }
}
