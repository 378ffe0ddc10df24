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

/// Plans the `layout` setting, if the next boot is to apply it.
pub fn check_setting(basis: Basis<'_>) -> Result<(), Fault> {
    let Some(setting) = configured(basis).filter(|setting| !is_adopted(setting, basis.saved)) else { return Ok(()) };
    let layout = find_layout(basis.sources, &setting.name, None, basis.observation)?;
    let proposal = proposal::for_layout(basis, layout, &Request::new(setting.name))?;
    HostPlan::of_gpus(&proposal.targets, basis.observation).all_fit().map(drop)
}
