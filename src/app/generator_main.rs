//! `migd-generator`, the link to `migd` that systemd runs to write the drop-ins.

use std::path::{Path, PathBuf};
use std::process::ExitCode;

use super::wiring;
use crate::config::{self, LastGood};
use crate::host::systemd::generator;
use crate::host::{Host, Standalone};
use crate::model::Settings;

pub fn run(output: Option<PathBuf>) -> ExitCode {
    let Some(output) = output else {
        eprintln!("migd-generator: systemd runs this with a folder to write to; see systemd.generator(7)");
        return ExitCode::FAILURE;
    };
    // After a mistake in the settings, the last good ones keep the clients ordered after the gate.
    let (root, folder) = (Path::new("/"), Path::new("/etc/migd"));
    let loaded = config::read_settings(folder, &Settings::default(), Some(&folder.join(LastGood::FILE)));
    loaded.fault.iter().for_each(|fault| eprintln!("migd-generator: {fault}"));
    let bindings = wiring::store(root).bindings(&Standalone.boot_id().unwrap_or_default());
    match generator::generate(&loaded.settings, &bindings, root, &output) {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("migd-generator: cannot write to {}: {error}", output.display());
            ExitCode::FAILURE
        }
    }
}
