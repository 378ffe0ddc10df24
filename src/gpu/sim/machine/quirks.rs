//! Ways in which a real GPU might differ from the simulator's rules. `migctl selftest` must notice each.

use serde::{Deserialize, Serialize};

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Quirk {
    /// Lists a placement that it will not make.
    RefusesLastPlacement,
    /// Puts an instance at the first free place, whichever was asked for.
    IgnoresPlacement,
    TakesAnyStart,
    AllowsOverlap,
    /// Counts neither instances, compute slices nor engines.
    IgnoresLimits,
    /// Holds instances of one profile at a time.
    RefusesMixing,
    /// Offers a compute instance of every width.
    TakesAnyWidth,
    /// Holds one compute instance in a GPU instance.
    RefusesSplits,
    /// Holds more compute instances than a GPU instance has slices for.
    OverfillsCompute,
    /// A whole compute instance has fewer SMs than its GPU instance.
    WithholdsSms,
    /// A MIG device that is made again has another UUID.
    RandomUuids,
    /// Destroying a GPU instance takes the compute instances of the others with it.
    DisturbsSiblings,
    /// Creating an instance also empties the next GPU.
    DisturbsNextGpu,
    /// Instances go when the last session does.
    ForgetsInstances,
    /// Turning MIG off destroys the instances instead of being refused.
    DisablesWithInstances,
    /// An open session blocks a mode change on Hopper and later, or does not on Ampere.
    InvertsHolding,
    /// A pending mode cannot be cancelled while the GPU is held.
    KeepsPending,
    /// Lists no profiles while MIG is off, whatever the driver's version.
    HidesProfilesWhileOff,
    /// Says that it has performance counters, and samples none of a GPU instance.
    HidesInstanceCounters,
}
