//! Reads the files that nvidia-mig-manager keeps on a host.

use std::collections::HashMap;
use std::fs;
use std::path::{Path, PathBuf};

use super::record::Link;
use crate::config;
use crate::mig_parted::packaged;
use crate::model::Fault;

pub const UNIT: &str = "nvidia-mig-manager.service";
pub const DROP_INS: &str = "etc/systemd/system/nvidia-mig-manager.service.d";
const UNITS: &str = "etc/systemd/system";

/// Whether the old package is installed. It looks for the package's script and not for its unit, because
/// migd-mig-parted ships a unit of the same name.
pub fn is_installed(root: &Path) -> bool {
    root.join(packaged::DIR).join("service.sh").exists()
}

fn listing(dir: &Path) -> Vec<PathBuf> {
    let mut paths: Vec<PathBuf> = fs::read_dir(dir).into_iter().flatten().flatten().map(|entry| entry.path()).collect();
    paths.sort();
    paths
}

/// Returns the links that `systemctl enable` made for the old unit.
pub fn links(root: &Path) -> Vec<Link> {
    let link = |dir: PathBuf| {
        let path = Path::new(UNITS).join(dir.file_name()?).join(UNIT);
        if dir.extension().is_none_or(|ending| ending != "wants" && ending != "requires") {
            return None;
        }
        Some(Link { target: fs::read_link(root.join(&path)).ok()?, path })
    };
    listing(&root.join(UNITS)).into_iter().filter_map(link).collect()
}

/// Returns the environment variables that the old unit's drop-ins set.
pub fn environment(root: &Path) -> Result<HashMap<String, String>, Fault> {
    let dir = root.join(DROP_INS);
    // rpm renames the file when it removes the old package.
    let is_left_by_rpm = |path: &Path| path.ends_with("override.conf.rpmsave") && !dir.join("override.conf").exists();
    let mut variables = HashMap::new();
    let mut from_files = Vec::new();
    for path in listing(&dir) {
        if !(path.extension().is_some_and(|ending| ending == "conf") || is_left_by_rpm(&path)) {
            continue;
        }
        for line in config::read_document(&path)?.replace("\\\n", " ").lines() {
            match line.split_once('=').map(|(key, value)| (key.trim(), value.trim())) {
                Some(("Environment", "")) => variables.clear(),
                Some(("Environment", value)) => variables.extend(assignments(value)),
                Some(("EnvironmentFile", "")) => from_files.clear(),
                Some(("EnvironmentFile", file)) => from_files.push(under(root, file.trim_start_matches('-'))),
                _ => {}
            }
        }
    }
    // In systemd, `EnvironmentFile=` overrides `Environment=`, whichever comes first.
    for path in from_files.iter().filter(|path| path.exists()) {
        let text = config::read_document(path)?;
        variables.extend(text.lines().filter(|line| !line.trim_start().starts_with(['#', ';'])).flat_map(assignments));
    }
    Ok(variables)
}

/// Splits `"A=b c" D=e` at the spaces outside quotes.
fn assignments(line: &str) -> Vec<(String, String)> {
    let pair = |word: String| word.split_once('=').map(|(key, value)| (key.to_owned(), value.to_owned()));
    shlex::Shlex::new(line).filter_map(pair).collect()
}

/// Puts an absolute path of the host under `root`.
pub fn under(root: &Path, path: &str) -> PathBuf {
    root.join(path.trim_start_matches('/'))
}

/// Returns the items of a bash array such as `k8s_services=( ... )` in the old `hooks.sh`.
pub fn array(script: &str, name: &str) -> Vec<String> {
    let code: Vec<&str> = script.lines().map(|line| line.split('#').next().unwrap_or(line)).collect();
    let code = code.join("\n");
    let body =
        |opening: String| code.split(&opening).skip(1).filter_map(|rest| rest.split(')').next()).collect::<Vec<_>>();
    let bodies = [body(format!("{name}=(")), body(format!("{name}+=("))].concat();
    bodies.iter().flat_map(|body| body.split_whitespace()).map(|word| word.trim_matches(['"', '\'']).into()).collect()
}
