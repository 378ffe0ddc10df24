//! How Slurm is set up on this host, and which of its files have to change for a list of devices.

use std::ffi::OsString;
use std::fs;
use std::os::unix::ffi::OsStringExt;
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};

use super::devices::{Device, gpu_counts};
use super::gres_conf;
use super::hooks::Hooks;
use super::node_line;
use super::syntax::{all_lines, ended, lines};
use super::text_file::{TextFile, bytes, failure, folder};
use crate::model::{Fault, FaultKind, SlurmSettings};
use crate::slurm::commands::Variables;

/// Where the units of Debian and of SchedMD take slurmd's options from.
const OPTION_FILES: [&str; 2] = ["/etc/default/slurmd", "/etc/sysconfig/slurmd"];
/// Where the slurmd of a configless node keeps what the controller has sent it.
const CACHED_GRES: &str = "/run/slurm/conf/gres.conf";
const CACHED_CGROUP: &str = "/run/slurm/conf/cgroup.conf";
/// Slurm's default for `BatchStartTimeout` and for `MessageTimeout`.
const TIMEOUT_SECONDS: u16 = 10;
/// The most files that are read through `Include`. The limit stops a file that includes itself.
const MOST_FILES: usize = 256;

/// Slurm's files as they were last read.
pub struct SlurmFiles {
    pub node: String,
    /// `slurm.conf` and the files that it includes. On a configless node this and `gres` are empty.
    config: Vec<TextFile>,
    gres: Vec<TextFile>,
    /// slurmd's options, on a dynamic node.
    options: Option<TextFile>,
    /// The value of slurmd's `--conf-server`.
    server: Option<String>,
    /// Whether `AutoDetect=nvml` applies to this node.
    pub detects: bool,
    /// Whether `cgroup.conf` has `ConstrainDevices=yes`.
    pub constrains_devices: bool,
}

/// The files that have to be rewritten, with their new text.
pub struct Edits {
    pub gres: Vec<TextFile>,
    /// The file with the node's `Gres=`.
    pub node: Option<TextFile>,
    /// Whether an administrator has to correct the node's `Gres=`. migd does not if it has no line, or shares one that
    /// lists addresses.
    pub needs_admin: bool,
}

impl Edits {
    pub fn are_none(&self) -> bool {
        !self.needs_admin && self.files().next().is_none()
    }

    pub fn files(&self) -> impl Iterator<Item = &TextFile> {
        self.gres.iter().chain(&self.node)
    }
}

impl SlurmFiles {
    pub fn read(settings: &SlurmSettings) -> Result<Self, Fault> {
        let node = node_name(settings);
        let (mut options, mut server) = (None, None);
        for path in OPTION_FILES {
            let file = TextFile::read(Path::new(path))?;
            server = file.as_ref().and_then(node_line::conf_server).or(server);
            options = file.filter(node_line::is_dynamic).or(options);
        }
        let Some(main) = TextFile::read(&settings.config)? else {
            require_configless(settings, &node, server.is_some())?;
            let constrains_devices = constrains_devices(Path::new(CACHED_CGROUP), "")?;
            let (config, gres) = Default::default();
            return Ok(Self { node, config, gres, options, server, detects: true, constrains_devices });
        };
        let cluster =
            lines(&main.text).iter().find_map(|line| line.value("ClusterName")).unwrap_or_default().to_lowercase();
        let path = folder(&settings.config).join("gres.conf");
        let gres = with_includes(TextFile::read(&path)?.unwrap_or(TextFile { path, text: String::new() }), &cluster)?;
        let detects = gres_conf::detects(&gres, &node)?;
        let constrains_devices = constrains_devices(&folder(&settings.config).join("cgroup.conf"), &cluster)?;
        Ok(Self { node, config: with_includes(main, &cluster)?, gres, options, server, detects, constrains_devices })
    }

    /// What tells Slurm's commands where their configuration is.
    pub fn variables(&self) -> Variables {
        let file = self.config.first().map(|file| ("SLURM_CONF".to_owned(), file.path.display().to_string()));
        file.or_else(|| Some(("SLURM_CONF_SERVER".to_owned(), self.server.clone()?))).into_iter().collect()
    }

    pub fn hooks(&self, takes_several: bool) -> Hooks<'_> {
        Hooks { files: &self.config, takes_several }
    }

    pub fn is_dynamic(&self) -> bool {
        self.options.is_some()
    }

    /// The value of `Gres=` in a dynamic node's options.
    pub fn dynamic_gres(&self) -> Option<&str> {
        self.options.as_ref().and_then(node_line::gres_in_options)
    }

    /// The types of GPU in the node's `Gres=`.
    pub fn gpu_types(&self) -> Vec<String> {
        let gres = self.dynamic_gres().or_else(|| Some(node_line::line_of(&self.config, &self.node)?.2));
        gpu_counts(gres.unwrap_or_default()).into_keys().collect()
    }

    /// Whether the controller runs on this host and reads these files, and there is no backup controller with files of
    /// its own.
    pub fn is_read_by_the_only_controller(&self) -> bool {
        let lines: Vec<_> = self.config.iter().flat_map(|file| lines(&file.text)).collect();
        let with = |key| lines.iter().filter(|line| line.pair(key).is_some()).count();
        !self.config.is_empty() && with("SlurmctldHost") <= 1 && with("BackupController") == 0
    }

    /// For how many seconds after it starts the controller tolerates a batch job that its node does not report.
    pub fn batch_grace_seconds(&self) -> u64 {
        let lines = all_lines(&self.config);
        let seconds = |key| lines.iter().rev().find_map(|(_, line)| line.value(key)?.parse::<u16>().ok());
        let [start, message] =
            ["BatchStartTimeout", "MessageTimeout"].map(|key| seconds(key).unwrap_or(TIMEOUT_SECONDS));
        u64::from(start) + u64::from(message.min(TIMEOUT_SECONDS)) + 1
    }

    /// Whether `gres.conf` gives out this node's GPUs in shares that are not migd's.
    pub fn has_foreign_shares(&self) -> bool {
        gres_conf::has_foreign_shares(&self.gres, &self.node)
    }

    /// Whether it has shards that migd wrote.
    pub fn has_own_shards(&self) -> bool {
        gres_conf::has_own_shards(&self.gres, &self.node)
    }

    /// Whether a GPU line stands for every node that reads it.
    pub fn has_unnamed_lines(&self) -> bool {
        gres_conf::has_unnamed_lines(&self.gres, &self.node)
    }

    /// Whether some file has to be rewritten for these devices.
    pub fn needs_edits(&self, devices: &[Device]) -> Result<bool, Fault> {
        Ok(self.edits(devices)?.files().next().is_some())
    }

    /// The edits if no other node had a GPU. That tells which files have to change, and is never saved.
    pub fn edits(&self, devices: &[Device]) -> Result<Edits, Fault> {
        self.edits_beside(devices, "")
    }

    /// The edits that keep the lines of `others`, which lists the other nodes that have GPUs.
    pub fn edits_beside(&self, devices: &[Device], others: &str) -> Result<Edits, Fault> {
        let gres = gres_conf::edits(&self.gres, &self.node, if self.detects { &[] } else { devices }, others);
        let node = match &self.options {
            Some(options) => Some(options_for(options, devices, false)?),
            None => node_line::in_config(&self.config, &self.node, devices),
        };
        let is_new = |file: &TextFile| !self.config.iter().chain(&self.options).any(|old| old == file);
        Ok(Edits { gres, needs_admin: node.is_none() && !self.config.is_empty(), node: node.filter(is_new) })
    }

    /// Saves one of the edits. It does not, and returns false, if someone has changed the file since it was read.
    pub fn save(&self, new: &TextFile) -> Result<bool, Fault> {
        match self.gres.iter().chain(&self.config).find(|old| old.path == new.path) {
            Some(old) => new.save_over(old),
            None => new.save().map(|()| true),
        }
    }

    /// Fails if `gres.conf` or slurmd's options may not be rewritten. `slurm.conf` is not checked, because its edit can
    /// be left to an administrator.
    pub fn check_access(&self) -> Result<(), Fault> {
        self.changing_gres()?.iter().chain(&self.options).try_for_each(TextFile::check_access)
    }

    /// Like `check_access`, but takes the locks and writes temporary files too.
    pub fn rehearse(&self) -> Result<(), Fault> {
        let gres = self.changing_gres()?;
        gres.iter().try_for_each(TextFile::rehearse_lock)?;
        gres.iter().chain(&self.options).try_for_each(TextFile::rehearse_save)
    }

    /// The files of `gres.conf` that other devices would change.
    fn changing_gres(&self) -> Result<Vec<TextFile>, Fault> {
        let mut files = self.edits(&[])?.gres;
        files.extend(self.gres.first().filter(|_| !self.detects && files.is_empty()).cloned());
        Ok(files)
    }

    /// Writes into an empty folder the files as they would be for `devices`, so that slurmd can be asked about them.
    pub fn draft(&self, devices: &[Device], into: &Path) -> Result<Self, Fault> {
        let edits = self.edits(devices)?;
        let edited = |old: &TextFile| edits.files().find(|new| new.path == old.path).unwrap_or(old).clone();
        let as_one = |files: &[TextFile], name: &str| {
            let files: Vec<TextFile> = files.iter().map(edited).collect();
            let text = all_lines(&files).into_iter().map(|(file, line)| ended(file.text[line.at].to_owned())).collect();
            Vec::from_iter((!files.is_empty()).then(|| TextFile { path: into.join(name), text }))
        };
        let (config, gres) = (as_one(&self.config, "slurm.conf"), as_one(&self.gres, "gres.conf"));
        let write = || {
            config.iter().chain(&gres).try_for_each(|file| fs::write(&file.path, bytes(&file.text)))?;
            // slurmd looks for its other files beside slurm.conf.
            let Some(main) = self.config.first() else { return Ok(()) };
            fs::read_dir(folder(&main.path))?.try_for_each(|entry| {
                let (link, target) = entry.map(|entry| (into.join(entry.file_name()), entry.path()))?;
                if link.exists() { Ok(()) } else { symlink(target, link) }
            })
        };
        write().map_err(|error| failure("write", into, error))?;
        let (node, server) = (self.node.clone(), self.server.clone());
        Ok(Self { node, config, gres, options: self.options.as_ref().map(edited), server, ..*self })
    }

    /// slurmd's options, changed so that a new dynamic node registers as drained.
    pub fn options_for_creation(&self, devices: &[Device]) -> Result<Option<TextFile>, Fault> {
        self.options.as_ref().map(|options| options_for(options, devices, true)).transpose()
    }
}

/// This node's name in Slurm.
pub fn node_name(settings: &SlurmSettings) -> String {
    let host_name = || rustix::system::uname().nodename().to_string_lossy().split('.').take(1).collect();
    settings.node.clone().unwrap_or_else(host_name)
}

/// Checks a node that has no `slurm.conf`. It gets its files from the controller, so migd cannot edit them, and they
/// must use `AutoDetect=nvml`.
fn require_configless(settings: &SlurmSettings, node: &str, has_server: bool) -> Result<(), Fault> {
    let message = match TextFile::read(Path::new(CACHED_GRES))? {
        Some(cached) if !gres_conf::detects(std::slice::from_ref(&cached), node)? => {
            "migd cannot change the gres.conf of a configless node; write AutoDetect=nvml in the controller's"
                .to_owned()
        }
        None if !has_server && settings.config != SlurmSettings::default().config => {
            format!("there is no {}; name this node's slurm.conf in slurm.config", settings.config.display())
        }
        _ => return Ok(()),
    };
    Err(Fault::new(FaultKind::InvalidSettings, message))
}

fn constrains_devices(cgroup_conf: &Path, cluster: &str) -> Result<bool, Fault> {
    let Some(main) = TextFile::read(cgroup_conf)? else { return Ok(false) };
    let files = with_includes(main, cluster)?;
    let value = all_lines(&files).iter().rev().find_map(|(_, line)| line.value("ConstrainDevices"));
    Ok(value.is_some_and(|value| ["yes", "up", "true", "1"].contains(&value.to_lowercase().as_str())))
}

/// A dynamic node's options as they would be for `devices`.
fn options_for(options: &TextFile, devices: &[Device], born_drained: bool) -> Result<TextFile, Fault> {
    node_line::in_options(options, devices, born_drained).ok_or_else(|| {
        let message = format!("SLURMD_OPTIONS in {} has no Gres=; add --conf 'Gres=gpu:0'", options.path.display());
        Fault::new(FaultKind::InvalidSettings, message)
    })
}

/// A file and those that it includes, in the order of inclusion.
fn with_includes(main: TextFile, cluster: &str) -> Result<Vec<TextFile>, Fault> {
    let base = folder(&main.path).to_owned();
    let path_of = |name: &str| base.join(OsString::from_vec(bytes(&name.replace("%c", cluster))));
    let included = |file: &TextFile| -> Vec<PathBuf> {
        lines(&file.text).iter().rev().filter_map(|line| line.include).map(path_of).collect()
    };
    let mut unread = included(&main);
    let mut files = vec![main];
    while let Some(path) = unread.pop() {
        if files.len() == MOST_FILES {
            return Err(failure("include", &path, format_args!("that would make more than {MOST_FILES} files")));
        }
        let file = TextFile::read(&path)?.ok_or_else(|| failure("include", &path, "there is no such file"))?;
        unread.extend(included(&file));
        files.push(file);
    }
    Ok(files)
}
