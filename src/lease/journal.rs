//! What the journal is told of leases.

use crate::model::Lease;

/// Journal `MESSAGE_ID`s. They are a promise: docs/reference/leases.md and the catalog list them.
const BEGAN: &str = "8f3c5a0e6d1b4f27a9c4e2b7d0a61c10";
const ENDED: &str = "8f3c5a0e6d1b4f27a9c4e2b7d0a61c11";
const TROUBLED: &str = "8f3c5a0e6d1b4f27a9c4e2b7d0a61c12";

macro_rules! log {
    ($level:ident, $id:expr, $lease:expr, $what:expr) => {
        tracing::$level!(
            message_id = $id,
            migd_lease = $lease.id,
            migd_user = $lease.user,
            migd_uid = $lease.uid,
            migd_gpu = %$lease.device.address,
            "{}, {}: {}", $lease, $lease.places(), $what
        )
    };
}

pub fn began(lease: &Lease, how: &str) {
    log!(info, BEGAN, lease, how);
}

pub fn ended(lease: &Lease, why: &str) {
    log!(info, ENDED, lease, why);
}

pub fn troubled(lease: &Lease, problem: &str) {
    log!(warn, TROUBLED, lease, problem);
}
