//! Derives migd's settings and layout files from those of nvidia-mig-manager. Nothing here writes to the disk.

use std::path::{Path, PathBuf};

use super::old_service::{self, DROP_INS, UNIT};
use super::record::{Record, WrittenFile};
use crate::config;
use crate::mig_parted::packaged::StopClients;
use crate::mig_parted::{flags, hook_file, packaged};
use crate::model::{Fault, FaultKind, LayoutRequest, Settings, matches_unit};
use crate::terminal::layout_file::LayoutFile;

pub const SAVED_CHOICE: &str = "etc/migd/selected.toml";
const SETTINGS: &str = "etc/migd/config.d/50-nvidia-mig-manager.toml";
const LAYOUTS: &str = "etc/migd/layouts.d/50-nvidia-mig-manager.yaml";
const HEADER: &str = "# Written by `migctl migrate`, and removed by `migctl migrate --undo`.\n";
const SHIPPED_SELECTION: &str = "all-disabled";

/// The start of a layout file that the old service rewrites at every boot.
const GENERATED_MARK: &str = "# DO NOT EDIT: Auto-generated";

/// The drop-in that makes the old unit do nothing. Disabling is not enough: other units pull the old one in, and its
/// package enables it again on an upgrade.
const STAND_DOWN: &str = "[Unit]\nAfter=mig-ready.service\n\n[Service]\nExecStart=\nExecStart=/bin/true\n";

/// A planned migration.
pub struct Adoption {
    pub record: Record,
    /// A request for the old service's layout, with which to compare that layout to the GPUs.
    pub request: LayoutRequest,
    pub warnings: Vec<String>,
}

impl Adoption {
    pub fn prepare(root: &Path) -> Result<Self, Fault> {
        let variables = old_service::environment(root)?;
        let variable = |flag: flags::Flag| variables.get(flag.variable).filter(|value| !value.is_empty());
        let path = |flag, default| {
            variable(flag).map_or_else(|| root.join(packaged::DIR).join(default), |path| old_service::under(root, path))
        };
        let name = variable(flags::SELECTED).ok_or_else(|| {
            let dir = root.join(DROP_INS);
            let message =
                format!("{} selects no layout, so there is nothing to migrate; use `migctl apply`", dir.display());
            Fault::new(FaultKind::InvalidArgs, message)
        })?;
        let document = old_layouts(&path(flags::CONFIG_FILE, packaged::CONFIG), root, name)?;
        let request = LayoutRequest { document, ..LayoutRequest::new(name) };
        let mut adoption = Self { record: Record::new(), request, warnings: Vec::new() };

        let settings = config::load_settings(&root.join("etc/migd"), Settings::default())?;
        adoption.choose_layout(root, &settings);
        adoption.carry_layouts(root);
        let hooks = path(flags::HOOKS_FILE, packaged::HOOKS);
        adoption.carry_settings(root, &settings, &hooks)?;
        adoption.list_custom_hooks(&hooks);
        if old_service::is_installed(root) {
            adoption.write(Path::new(DROP_INS).join("zz-migd.conf"), format!("{HEADER}{STAND_DOWN}"));
            adoption.record.links = old_service::links(root);
        }
        if let Some(file) = adoption.record.files.iter().find(|file| root.join(&file.path).exists()) {
            let message = format!("{} already exists; move it away first", root.join(&file.path).display());
            return Err(Fault::new(FaultKind::Storage, message));
        }
        Ok(adoption)
    }

    fn write(&mut self, path: impl Into<PathBuf>, content: String) {
        self.record.files.push(WrittenFile { path: path.into(), content });
    }

    /// Adopts the old service's layout, unless migd has a layout already or the old unit is disabled. In those cases
    /// the next boot would apply a layout that the last boot did not. The selection that the old package ships is not
    /// adopted either: nobody chose it, and it would destroy instances that something else has made.
    fn choose_layout(&mut self, root: &Path, settings: &Settings) {
        let name = &self.request.name;
        let reason = if settings.layout.is_some() || root.join(SAVED_CHOICE).exists() {
            "migd already has a layout of its own".to_owned()
        } else if old_service::is_installed(root) && old_service::links(root).is_empty() {
            format!("{UNIT} is not enabled")
        } else if name == SHIPPED_SELECTION {
            "it is only the old package's default".to_owned()
        } else {
            self.record.layout = Some(name.clone());
            return;
        };
        self.warnings.push(format!(
            "the old selection {name:?} is not carried over, as {reason}; to use it, run `migctl apply`"
        ));
    }

    fn carry_layouts(&mut self, root: &Path) {
        let name = &self.request.name;
        let present = config::load_layouts(&root.join("etc/migd/layouts.d")).layouts;
        if let Some(file) =
            present.iter().find(|known| known.layout.name == *name).and_then(|known| known.file.as_ref())
        {
            self.warnings
                .push(format!("{file} also defines {name:?}; check with `migctl layouts` which definition wins"));
        }
        if let Some(text) = self.request.document.clone() {
            self.write(LAYOUTS, text);
        }
    }

    fn carry_settings(&mut self, root: &Path, settings: &Settings, hooks: &Path) -> Result<(), Fault> {
        let mut table = toml::Table::new();
        table.extend(self.record.layout.clone().map(|name| ("layout".to_owned(), name.into())));
        let path = root.join(packaged::DIR).join("hooks.sh");
        if StopClients::of(hooks, &hook_file::read(hooks).unwrap_or_default()) == StopClients::Never {
            self.warnings.push(format!(
                "{} stops no unit, so those in hooks.sh are not carried over; `migctl apply` stops the units under \
                 [clients], and `migctl plan` lists them",
                hooks.display()
            ));
        } else if path.exists() {
            let script = config::read_document(&path)?;
            let clients = &settings.clients;
            let stop = self.unlisted_units(&clients.stop, old_service::array(&script, "k8s_services"));
            let listed = [&clients.stop[..], &clients.stop_for_mode, &stop].concat();
            let for_mode = self.unlisted_units(&listed, old_service::array(&script, "driver_services"));
            let lists = [("extend-stop", stop), ("extend-stop-for-mode", for_mode)];
            let added = lists.into_iter().filter(|(_, list)| !list.is_empty());
            let added: toml::Table = added.map(|(key, list)| (key.to_owned(), list.into())).collect();
            if !added.is_empty() {
                table.insert("clients".to_owned(), added.into());
            }
            self.warnings.push(format!(
                "only the two lists of units in {} are carried over; migd kills no container, and runs none of its code",
                path.display()
            ));
        } else {
            self.warnings.push(format!(
                "{} is gone, as it is once the old package has been removed; if you had added units to it, or hooks \
                 beside it, name them under [clients] yourself",
                path.display()
            ));
        }
        self.write(SETTINGS, format!("{HEADER}{table}"));
        Ok(())
    }

    /// Returns the units of `old` that nothing in `listed` matches.
    fn unlisted_units(&mut self, listed: &[String], old: Vec<String>) -> Vec<String> {
        let mut list = Vec::new();
        for word in old {
            match config::client_unit(&word) {
                Ok(unit) if list.iter().chain(listed).any(|known| matches_unit(known, &unit)) => {}
                Ok(unit) => list.push(unit),
                Err(cause) => self.warnings.push(format!("a client in hooks.sh is not carried over: {cause}")),
            }
        }
        list
    }

    fn list_custom_hooks(&mut self, path: &Path) {
        if !path.exists() {
            return;
        }
        let stages = match hook_file::read(path) {
            Ok(stages) => stages,
            Err(fault) => return self.warnings.push(format!("no hook is carried over: {fault}")),
        };
        for (stage, hooks) in stages {
            let list = if stage == hook_file::EXIT { "after" } else { "before" };
            self.warnings.extend(hooks.iter().filter(|hook| !hook.is_stock()).map(|hook| {
                format!(
                    "the {stage} hook `{hook}` is not carried over; make it a unit, and name that in clients.{list}"
                )
            }));
        }
    }
}

/// Returns the text of the old layout file, or `None` if the old service generated it from the hardware.
fn old_layouts(path: &Path, root: &Path, name: &str) -> Result<Option<String>, Fault> {
    let stands_for_generated = packaged::is_config(path, root) && name.starts_with("all-");
    if stands_for_generated && !path.exists() {
        return Ok(None);
    }
    let LayoutFile { text, document, .. } = LayoutFile::read(path)?;
    match document.layout(name).transpose()? {
        Some(_) if stands_for_generated && text.starts_with(GENERATED_MARK) => Ok(None),
        Some(_) => Ok(Some(text)),
        None if stands_for_generated => Ok(None),
        None => Err(config::unknown_layout(name, &document.names()).within(path.display())),
    }
}
