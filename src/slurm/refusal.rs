//! Why no device of this node may change: migd could not tell Slurm of it without harm to what is not migd's.

use super::node::Node;
use super::snapshot::NodeSnapshot;
use super::{dynamic, reload};
use crate::model::{Fault, FaultKind};

/// The reason and the next step where Slurm counts shares that are not migd's. A controller that remembers a job
/// with a share may crash at every start once the devices under it have changed.
pub const SHARES: &str = "Slurm gives out this node's GPUs as shard or mps, which migd cannot carry over to other \
    devices; take those out of its Gres= and of gres.conf, and reconfigure the controller";
const UNREAD_EDITS: &str = "migd would restart slurmctld, which has not read the last changes to slurm.conf; \
    have it read them first, with `scontrol reconfigure` or a restart";

pub fn has_foreign_shares(snapshot: &NodeSnapshot, node: &Node) -> bool {
    node.offers_foreign_shares() || snapshot.conf.has_foreign_shares()
}

/// Why a change would be refused, if it would. It changes nothing, so that `plan` and `doctor` can ask too.
pub async fn refusal(snapshot: &NodeSnapshot, node: Option<&Node>) -> Result<Option<Fault>, Fault> {
    let message = match (snapshot.conf.check_access(), node) {
        (Err(fault), _) => Some(fault.message),
        (_, None) => None,
        (_, Some(node)) if has_foreign_shares(snapshot, node) => Some(SHARES.to_owned()),
        (_, Some(node)) if snapshot.conf.is_dynamic() => dynamic::loss(&snapshot.controller(), node).await?,
        _ => reload::would_risk_controller(snapshot).await?.then(|| UNREAD_EDITS.to_owned()),
    };
    Ok(message.map(|message| Fault::new(FaultKind::Vetoed, message)))
}
