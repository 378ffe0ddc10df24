//! The drop-ins that bind units to their instances.

use std::collections::BTreeMap;
use std::path::Path;
use std::{fs, io};

use super::manager::{Manager, call};
use super::ordering::Ordering;
use crate::model::{Bindings, Fault, FaultKind};

/// It sorts after an administrator's `override.conf`, because the last environment file wins.
const DROP_IN: &str = "zz-migd.conf";
/// Where systemd has the generator write.
const GENERATED: &str = "/run/systemd/generator";
const HEADER: &str = "# Generated from the MIG layout. `migctl status` shows it.\n";

/// Writes the drop-ins into `output`, for the units installed under `root`.
pub fn generate(bindings: &Bindings, root: &Path, output: &Path) -> io::Result<()> {
    drop_ins(bindings, root).iter().try_for_each(|(unit, text)| write_drop_in(output, unit, DROP_IN, text))
}

pub fn write_drop_in(output: &Path, unit: &str, file: &str, text: &str) -> io::Result<()> {
    let folder = output.join(format!("{unit}.d"));
    fs::create_dir_all(&folder)?;
    fs::write(folder.join(file), text)
}

/// Reloads systemd if its drop-ins are not those of `bindings`.
pub async fn enforce(manager: &Manager, bindings: &Bindings) -> Result<(), Fault> {
    let wanted = drop_ins(bindings, Path::new("/"));
    if generated() == wanted {
        return Ok(());
    }
    call(|| manager.proxy.reload()).await?;
    if generated() == wanted {
        return Ok(());
    }
    let message = "systemd's reload did not bind the units to their instances; check that migd-generator is installed in \
                   /usr/lib/systemd/system-generators, and that it is not masked";
    Err(Fault::new(FaultKind::Unit, message))
}

/// The text for each unit. An assertion gives a start by hand an error, and leaves no failed unit behind. It is not
/// checked when systemd restarts a service, so the environment file is required too.
fn drop_ins(bindings: &Bindings, root: &Path) -> BTreeMap<String, String> {
    let ordering = std::cell::LazyCell::new(|| Ordering::under(root));
    let text = |(unit, name): (&String, &Option<String>)| {
        let path = match name {
            Some(name) => format!("/run/migd/instances/{name}.env"),
            None if ordering.is_disabled(unit) => return None,
            None => "/run/migd/no-layout-names-this-unit".to_owned(),
        };
        Some((unit.clone(), format!("{HEADER}[Unit]\nAssertPathExists={path}\n[Service]\nEnvironmentFile={path}\n")))
    };
    bindings.iter().filter_map(text).collect()
}

fn generated() -> BTreeMap<String, String> {
    let drop_in = |entry: fs::DirEntry| {
        let unit = entry.file_name().to_str()?.strip_suffix(".d")?.to_owned();
        Some((unit, fs::read_to_string(entry.path().join(DROP_IN)).ok()?))
    };
    fs::read_dir(GENERATED).into_iter().flatten().flatten().filter_map(drop_in).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_unit_whose_name_has_gone_stays_down_until_it_is_disabled() {
        let root = tempfile::tempdir().unwrap();
        let folder = root.path().join("etc/systemd/system");
        fs::create_dir_all(folder.join("multi-user.target.wants")).unwrap();
        for (file, text) in [
            ("model@.service", ""),
            ("multi-user.target.wants/model@linked.service", ""),
            ("multi-user.target.wants/model@woken.timer", ""),
            ("proxy.service", "[Unit]\nWants=model@wanted.service"),
        ] {
            fs::write(folder.join(file), text).unwrap();
        }
        let retired = ["model@disabled", "model@linked", "model@wanted", "model@woken", "quadlet"];
        let mut bindings: Bindings = retired.map(|unit| (format!("{unit}.service"), None)).into();
        bindings.insert("model@chat.service".to_owned(), Some("chat".to_owned()));
        let mut drop_ins = drop_ins(&bindings, root.path());
        assert!(drop_ins.remove("model@chat.service").unwrap().ends_with("File=/run/migd/instances/chat.env\n"));
        assert!(
            drop_ins.keys().eq(retired[1..].iter().map(|unit| format!("{unit}.service")).collect::<Vec<_>>().iter())
        );
    }
}
