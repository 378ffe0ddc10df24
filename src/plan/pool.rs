//! The fixed instances of a pool, placed around its leases.

use super::board::{Board, Slot};
use crate::model::{Fault, GpuInstance, Lease, Mig};

/// The fixed instances that `arrange` finds, with the leases that stay beside them. A lease is left out only if the
/// fixed instances need its room.
pub fn around_leases(mig: &Mig, arrange: impl Fn(&Board) -> Result<Vec<Slot>, Fault>) -> Result<Vec<Slot>, Fault> {
    let beside = |staying: &[&GpuInstance]| {
        let mut slots = arrange(&Board::new(mig).beside(staying))?;
        slots.extend(staying.iter().map(|instance| Slot::of(instance)));
        Ok(slots)
    };
    let mut leased: Vec<&GpuInstance> = mig.instances.iter().filter(|instance| instance.lease.is_some()).collect();
    beside(&leased).or_else(|_: Fault| {
        let (mut best, mut staying) = (beside(&[])?, Vec::new());
        // Those that have ended give way first, and then those that will end by themselves.
        let ends = |lease: &Lease| (lease.has_ended(), lease.pid.is_some(), lease.expires_usec.is_some());
        leased.sort_by_key(|instance| instance.lease.as_ref().map(ends));
        for instance in leased {
            staying.push(instance);
            match beside(&staying) {
                Ok(slots) => best = slots,
                Err(_) => drop(staying.pop()),
            }
        }
        Ok(best)
    })
}
