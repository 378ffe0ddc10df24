//! Puts the filter in force, brings it up to date, and removes it.

use std::collections::{BTreeMap, BTreeSet};
use std::io;
use std::ops::RangeInclusive;
use std::sync::{Mutex, PoisonError};

use super::entries::{Device, Entry, value};
use super::error::FilterError;
use super::program::Source;
use super::root::Root;
use super::sys::{Map, Program, Value};

/// Keeps two threads from attaching a program each. Another process's second program goes at the next change.
static CHANGING: Mutex<()> = Mutex::new(());

/// All that the filter decides by.
pub struct Rules {
    /// The devices that are closed, but for what follows.
    pub guarded: BTreeSet<Device>,
    /// The uids that may open them all.
    pub trusted: BTreeSet<u32>,
    pub leases: Vec<LeaseRule>,
}

/// The guarded devices that some uids, and the containers admitted to one lease, may open.
pub struct LeaseRule {
    pub id: u64,
    /// The Slurm job that it is for. A cgroup that is confined to another job cannot open it.
    pub job: Option<u32>,
    pub uids: Vec<RangeInclusive<u32>>,
    pub devices: Vec<Device>,
}

/// Makes these the rules. The program is replaced only if `guarded` or `trusted` have changed, and never with a gap.
pub fn install(rules: &Rules) -> Result<(), FilterError> {
    let _alone = CHANGING.lock().unwrap_or_else(PoisonError::into_inner);
    let (mut root, source) = (Root::open()?, Source::new(&rules.guarded, &rules.trusted));
    let name = Root::name_for(&source.digest());
    let current = root.programs.iter().position(|program| program.name == name).map(|at| root.programs.remove(at));
    let map = match &current {
        Some(program) => program.map(),
        None => root.map().and_then(|map| map.map_or_else(Map::new, Ok)),
    };
    let map = map.map_err(FilterError::kernel("make the device filter's map"))?;
    update(&map, &rules.leases).map_err(FilterError::kernel("update the device filter's map"))?;
    if current.is_none() {
        Program::attach(&root.folder, &name, &source.assemble(map.descriptor()))
            .map_err(FilterError::kernel("attach the device filter"))?;
    }
    detach_all(&root)
}

/// Removes the filter. A host on which none can be looked for has none.
pub fn remove() -> Result<(), FilterError> {
    let _alone = CHANGING.lock().unwrap_or_else(PoisonError::into_inner);
    Root::open().map_or(Ok(()), |root| detach_all(&root))
}

fn detach_all(root: &Root) -> Result<(), FilterError> {
    let detached = root.programs.iter().try_for_each(|program| program.detach(&root.folder));
    detached.map_err(FilterError::kernel("detach the device filter"))
}

/// Closes before it opens, so that an error leaves nothing open that should not be.
fn update(map: &Map, leases: &[LeaseRule]) -> io::Result<()> {
    let mut missing: BTreeMap<Device, Value> = BTreeMap::new();
    for lease in leases {
        missing.extend(lease.devices.iter().map(|device| (*device, value(lease.id, lease.job, &lease.uids))));
    }
    for key in map.keys()?.into_iter().collect::<BTreeSet<_>>() {
        match Entry::of(key) {
            Entry::Admitted { lease, .. } if leases.iter().any(|rule| rule.id == lease) => {}
            Entry::Confined { .. } => {}
            Entry::Leased(device) if missing.contains_key(&device) => {
                if map.get(&key)?.as_ref() == missing.get(&device) {
                    missing.remove(&device);
                }
            }
            _ => map.remove(&key)?,
        }
    }
    missing.iter().try_for_each(|(device, value)| map.set(&Entry::Leased(*device).key(), value))
}
