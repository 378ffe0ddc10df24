//! nvidia-mig-parted's hooks file.

use std::collections::BTreeMap;
use std::fmt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use serde::Deserialize;

use crate::config;
use crate::model::{Fault, FaultKind};

pub const START: &str = "apply-start";
pub const PRE_MODE: &str = "pre-apply-mode";
pub const PRE_CONFIG: &str = "pre-apply-config";
pub const EXIT: &str = "apply-exit";
pub const STAGES: [&str; 4] = [START, PRE_MODE, PRE_CONFIG, EXIT];

/// A hooks file as it is written. As in nvidia-mig-parted, unknown keys are ignored and any value may be null.
#[derive(Default, Deserialize)]
struct HookFile {
    hooks: Option<BTreeMap<String, Option<Vec<Hook>>>>,
}

/// One command of a hooks file.
#[derive(Deserialize)]
pub struct Hook {
    pub command: String,
    pub args: Option<Vec<String>>,
    pub envs: Option<BTreeMap<String, String>>,
    pub workdir: Option<PathBuf>,
    #[serde(default, with = "humantime_serde")]
    pub timeout: Option<Duration>,
}

/// The hooks of each stage.
pub type Stages = BTreeMap<String, Vec<Hook>>;

pub fn read(path: &Path) -> Result<Stages, Fault> {
    let text = config::read_document(path)?;
    let file: Option<HookFile> = serde_saphyr::from_str(&text).map_err(|error| {
        let message = format!(
            "{}: {}; each hook is a list of {{command, args, envs, workdir}}",
            path.display(),
            error.without_snippet()
        );
        Fault::new(FaultKind::InvalidArgs, message)
    })?;
    let stages = file.unwrap_or_default().hooks.unwrap_or_default();
    Ok(stages.into_iter().map(|(stage, hooks)| (stage, hooks.unwrap_or_default())).collect())
}

impl Hook {
    /// Whether the hook only calls a function of nvidia-mig-manager's `hooks.sh`. migd does that work itself.
    pub fn is_stock(&self) -> bool {
        let call = self.args.iter().flatten().last().and_then(|script| script.strip_prefix("source hooks.sh; "));
        let function = call.map(|call| call.trim_end_matches(" ${MIG_PARTED_SELECTED_CONFIG}"));
        function.is_some_and(|function| STAGES.contains(&function) || function == "refresh-cdi")
    }
}

impl fmt::Display for Hook {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.command)?;
        self.args.iter().flatten().try_for_each(|arg| match arg.contains(char::is_whitespace) {
            true => write!(f, " {arg:?}"),
            false => write!(f, " {arg}"),
        })
    }
}
