//! Where a lease goes.

use migd::gpu::Driver;
use migd::gpu::sim::SimDriver;
use migd::model::{DeviceProfile, PlacedInstance};
use migd::plan::{Occupant, Pool, Tenure, place_lease};

use crate::support::placed;

#[test]
fn a_large_profiles_last_place_is_spared_where_somebody_uses_that_profile() {
    let mig = SimDriver::in_memory("H100-80GB").unwrap().open().unwrap().observe().unwrap().gpus.remove(0).mig.unwrap();
    let lease = |it: PlacedInstance| {
        let places = &mig.profiles.iter().find(|offer| offer.name == it.profile).unwrap().placements;
        let placement = *places.iter().find(|at| at.start == it.start).unwrap();
        Occupant { profile: DeviceProfile::Instance(it.profile), placement, tenure: Tenure::Passing, serial: 0 }
    };
    let pool = |leases| Pool::new(&mig, placed(leases).into_iter().map(lease).collect());
    // Slice 3 leaves room for a 3g. Slice 6 is the one that no 2g can use.
    for (other_gpu, start) in [("3g.40gb@0 3g.40gb@4", 3), ("7g.80gb@0", 6)] {
        let offers = vec![(1, DeviceProfile::Instance("1g.10gb".parse().unwrap()))];
        let spots = place_lease(&mut [pool(other_gpu), pool("2g.20gb@0 1g.10gb@2")], &[offers]).unwrap();
        assert_eq!(spots[0].placement.start, start, "beside {other_gpu}");
    }
}
