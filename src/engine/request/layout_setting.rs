//! Whether the next boot will apply the `layout` setting, and whether it could.

use super::host_plan::HostPlan;
use super::lookup::find_layout;
use super::proposal::{self, Basis, configured};
use crate::model::{Fault, Request};
use crate::store::{Choice, Configured};

/// Whether the saved choice was made with this value of the setting in force, so that a boot leaves it aside.
pub fn is_adopted(now: &Configured, saved: Option<&Choice>) -> bool {
    saved.is_some_and(|saved| {
        let then = saved.configured.as_ref().filter(|then| then.name == now.name);
        // An edit of its definition counts only while it is still the layout in use.
        then.is_some_and(|then| saved.layout != now.name || then.definition == now.definition)
    })
}

/// The `layout` setting, where the next boot is to apply it.
#[derive(Debug, Clone)]
pub struct DueSetting {
    pub name: String,
    /// Why that would fail. `None` also where it cannot be known, because some GPU cannot be read.
    pub fault: Option<Fault>,
}

impl DueSetting {
    /// The warning of a setting that cannot be applied.
    pub fn failure(&self) -> Option<String> {
        self.fault.as_ref().map(|fault| format!("the next boot would fail to apply the `layout` setting: {fault}"))
    }
}

/// Plans the `layout` setting, if the next boot is to apply it.
pub fn due_setting(basis: Basis<'_>) -> Option<DueSetting> {
    let name = configured(basis).filter(|setting| !is_adopted(setting, basis.saved))?.name;
    if basis.observation.gpus.is_empty() || !basis.observation.lost.is_empty() {
        return Some(DueSetting { name, fault: None });
    }
    let proposal = find_layout(basis.sources, &name, None, basis.observation)
        .and_then(|layout| proposal::for_layout(basis, layout, &Request::new(&name)));
    let fault = match proposal {
        // It turns MIG off, and no GPU has MIG.
        Ok(proposal) if proposal.choice.is_none() => return None,
        Ok(proposal) => HostPlan::of_gpus(&proposal.targets, basis.observation).all_fit().err(),
        Err(fault) => Some(fault),
    };
    Some(DueSetting { name, fault })
}
