//! Simulated GPUs, in this process.

mod failures;
pub mod machine;
mod session;
mod view;

use std::path::{Path, PathBuf};
use std::sync::{Arc, LazyLock};
use std::time::Instant;

use failures::explain;
use machine::{Client, Machine, Store};
use session::SimSession;

use super::{Driver, DriverError, Session};
use crate::model::{Fault, FaultKind, Observation, PciAddress, ProfileName, Remedy};

/// The driver of a simulated machine. Clones share the machine.
#[derive(Clone)]
pub struct SimDriver {
    store: Arc<Store>,
}

impl SimDriver {
    /// Keeps the machine in `state_file`. A stored machine of other boards, or of another report, is replaced.
    pub fn persistent(spec: &str, state_file: &Path) -> Result<Self, Fault> {
        let machine = build(spec)?;
        let boards = machine.boards.clone();
        let store = Store::at(state_file, clock);
        if let Some(version) = store.later_version() {
            let message = format!("{} has format version {version}, which this migd cannot read", state_file.display());
            return Err(Fault::new(FaultKind::Storage, message).advise(Remedy::Upgrade));
        }
        store.install(machine, |stored| stored.boards == boards).map_err(|error| {
            let file = state_file.display();
            Fault::new(
                FaultKind::Storage,
                format!("cannot keep simulated GPUs in {file}: {error}; make its folder writable"),
            )
        })?;
        Ok(Self { store: Arc::new(store) })
    }

    /// The same text for any two specs or reports of the same host.
    pub fn identity(spec: &str) -> Result<String, Fault> {
        Ok(build(spec)?.boards.join(","))
    }

    pub fn in_memory(spec: &str) -> Result<Self, Fault> {
        Ok(Self { store: Arc::new(Store::in_memory(build(spec)?, clock)) })
    }

    /// Reads or edits the machine from outside, between driver calls.
    pub fn steer<T>(&self, edit: impl FnOnce(&mut Machine) -> T) -> Result<T, DriverError> {
        self.store.update(edit).map_err(|error| explain(error.into(), "steer the simulator"))
    }
}

impl Driver for SimDriver {
    fn open(&self) -> Result<Box<dyn Session>, DriverError> {
        let client = Client::init(self.store.clone(), is_root()).map_err(|failure| explain(failure, "start NVML"))?;
        Ok(Box::new(SimSession::new(client)))
    }

    fn reset(&self, gpus: &[PciAddress]) -> Result<(), DriverError> {
        // Like nvidia-smi, it tries every GPU and reports the first failure.
        let slot = |machine: &Machine, address: &PciAddress| machine.find(&address.to_string()).map(|gpu| gpu.slot);
        let reset = |address: &PciAddress| {
            let (own, named): (_, Vec<u32>) = self
                .store
                .read(|machine| (slot(machine, address), gpus.iter().filter_map(|gpu| slot(machine, gpu)).collect()))?;
            self.store.reset_among(own.ok_or(machine::code::GPU_IS_LOST)?, &named, is_root())
        };
        let results: Vec<_> = gpus
            .iter()
            .map(|gpu| reset(gpu).map_err(|failure| explain(failure, &format!("reset GPU {gpu}"))))
            .collect();
        results.into_iter().collect()
    }

    fn can_reset(&self) -> Result<(), DriverError> {
        Ok(())
    }

    /// Simulated GPUs have no device nodes.
    fn create_device_nodes(&self, _: &Observation) -> Result<(), DriverError> {
        Ok(())
    }

    fn device_node(&self, _: &str) -> Option<PathBuf> {
        None
    }
}

fn build(spec: &str) -> Result<Machine, Fault> {
    let refuse = |message| Fault::new(FaultKind::InvalidArgs, message);
    let machine = Machine::new(spec).map_err(refuse)?;
    // The machine takes a report's names as text, because it shares no code with the model.
    for gpu in machine.gpus.iter().filter(|gpu| gpu.profiles.is_some()) {
        let names = gpu.table().iter().map(|profile| profile.name.parse::<ProfileName>().map(drop));
        names.chain([gpu.address.parse::<PciAddress>().map(drop)]).collect::<Result<(), _>>().map_err(|error| {
            refuse(format!("cannot replay {spec}: it is damaged: {error}; write another with `migctl report -o FILE`"))
        })?;
    }
    Ok(machine)
}

/// Seconds since this process first used a simulator.
fn clock() -> f64 {
    static START: LazyLock<Instant> = LazyLock::new(Instant::now);
    START.elapsed().as_secs_f64()
}

fn is_root() -> bool {
    rustix::process::geteuid().is_root()
}
