//! The paths of the nvidia-mig-manager package, which scripts and units still name.

use std::path::{self, Path, PathBuf};

use super::hook_file::{Hook, PRE_CONFIG, PRE_MODE, START, Stages};
use crate::api::Endpoint;

/// The package's folder, relative to the root.
pub const DIR: &str = "etc/nvidia-mig-manager";
pub const CONFIG: &str = "config.yaml";
pub const HOOKS: &str = "hooks.yaml";
/// The hooks that save the layout and stop the clients. The old package uses them before Hopper.
pub const DEFAULT_HOOKS: &str = "hooks-default.yaml";
/// The hooks that only save the layout. The old package uses them from Hopper on.
const MINIMAL_HOOKS: &str = "hooks-minimal.yaml";
/// The old package's shell libraries, which migd-mig-parted does not ship.
const SCRIPTS: [&str; 2] = ["hooks.sh", "utils.sh"];

/// Whether a packaged hooks file asks for the clients to be stopped.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum StopClients {
    Always,
    Never,
    /// Only on GPUs older than Hopper. This is how the old package chooses the target of its `hooks.yaml` link.
    BeforeHopper,
}

impl StopClients {
    /// Goes by the calls into `hooks.sh` if the file has any. Otherwise the file is missing or is migd's empty one,
    /// and its name decides.
    pub fn of(path: &Path, stages: &Stages) -> Self {
        let is_stock = |stage: &str| stages.get(stage).is_some_and(|hooks| hooks.iter().any(Hook::is_stock));
        if is_stock(PRE_MODE) || is_stock(PRE_CONFIG) {
            return Self::Always;
        }
        let target = path.read_link().unwrap_or_else(|_| path.to_owned());
        if is_stock(START) || target.ends_with(MINIMAL_HOOKS) {
            Self::Never
        } else if target.ends_with(DEFAULT_HOOKS) {
            Self::Always
        } else {
            Self::BeforeHopper
        }
    }
}

/// Returns the old package's shell library that `text` mentions, if that library is not installed.
pub fn missing_script(text: &str, root: &Path) -> Option<&'static str> {
    let is_in_name = |character: char| character.is_alphanumeric() || "._-".contains(character);
    let is_mentioned = |script: &str| text.split(|character| !is_in_name(character)).any(|word| word == script);
    SCRIPTS.into_iter().find(|script| is_mentioned(script) && !root.join(DIR).join(script).exists())
}

pub fn root(endpoint: &Endpoint) -> PathBuf {
    match endpoint {
        Endpoint::Direct { root: Some(root) } | Endpoint::BusOrDirect { root: Some(root) } => root.clone(),
        _ => PathBuf::from("/"),
    }
}

/// Whether a path is one of the packaged layout files, which stand for the generated layouts.
pub fn is_config(path: &Path, root: &Path) -> bool {
    is_one_of(path, root, &[CONFIG, "config-default.yaml"])
}

/// Whether a path is the packaged hooks file. In the old package `hooks.yaml` is a link to one of the other two.
pub fn is_hooks(path: &Path, root: &Path) -> bool {
    is_one_of(path, root, &[HOOKS, DEFAULT_HOOKS, MINIMAL_HOOKS])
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
