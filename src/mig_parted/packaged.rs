//! The paths of the nvidia-mig-manager package, which scripts and units still name.

use std::path::{self, Path, PathBuf};

use crate::api::Endpoint;

/// The package's folder, relative to the root.
pub const DIR: &str = "etc/nvidia-mig-manager";
pub const CONFIG: &str = "config.yaml";
pub const HOOKS: &str = "hooks.yaml";

pub fn root(endpoint: &Endpoint) -> PathBuf {
    match endpoint {
        Endpoint::Direct { root: Some(root) } | Endpoint::BusOrDirect { root: Some(root) } => root.clone(),
        _ => PathBuf::from("/"),
    }
}

pub fn is_config(path: &Path, root: &Path) -> bool {
    is_one_of(path, root, &[CONFIG])
}

/// Whether a path is the packaged hooks file. In the old package `hooks.yaml` is a link to one of the other two.
pub fn is_hooks(path: &Path, root: &Path) -> bool {
    is_one_of(path, root, &[HOOKS, "hooks-default.yaml", "hooks-minimal.yaml"])
}

/// Whether a path names one of these files in the package's folder. Links are resolved only in the folder's path,
/// because the file may be missing, or may be a link to a file of the site's.
fn is_one_of(path: &Path, root: &Path, names: &[&str]) -> bool {
    let resolved = |dir: &Path| dir.canonicalize().or_else(|_| path::absolute(dir)).ok();
    let dir = path::absolute(path).ok().and_then(|path| resolved(path.parent()?));
    path.file_name().is_some_and(|name| names.iter().any(|known| name == *known))
        && dir.is_some()
        && dir == resolved(&root.join(DIR))
}
