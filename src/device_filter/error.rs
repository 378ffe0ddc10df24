//! Why the filter cannot be had.

use std::io;

use crate::model::{Fault, FaultKind};

/// Each message has the cause and the next step.
#[derive(Debug, thiserror::Error)]
pub enum FilterError {
    #[error(
        "this host has only cgroup v1; add `cgroup2 /run/cgroup2 cgroup2 X-mount.mkdir` to /etc/fstab and run `mount -a`"
    )]
    NoHierarchy,
    #[error(
        "this migd is not under the host's own systemd, as in a pod, on Talos or with --root; run it as migd.service"
    )]
    NotTheHost,
    #[error(
        "cannot {action}: {error}; use Linux 4.20 or later with CONFIG_CGROUP_BPF, and run migd as root with the bpf \
         system call, CAP_SYS_ADMIN and CAP_NET_ADMIN"
    )]
    Kernel { action: &'static str, error: io::Error },
    #[error("the loaded nvidia module has no nvidia-caps devices with a table of their minors; load a later driver")]
    NoCapabilities,
}

impl FilterError {
    pub(super) fn kernel(action: &'static str) -> impl FnOnce(io::Error) -> Self {
        move |error| Self::Kernel { action, error }
    }
}

impl From<FilterError> for Fault {
    fn from(error: FilterError) -> Self {
        let way_out = "or set `[leases] private = false` to let every user open every lease";
        Fault::new(FaultKind::NoPermission, format!("leases cannot be made private: {error}, {way_out}"))
    }
}
