//! The commands of nvidia-mig-parted as migctl offers them, and `migrate`.

use std::path::PathBuf;
use std::time::Duration;

use clap::Subcommand;
use serde_json::json;

use super::device_filter::DeviceFilter;
use super::export::{self, ExportFormat, FileFormat};
use super::hooks::Hooks;
use super::{checkpoint, migrate};
use crate::model::{Fault, RebootPolicy, Request, parse_duration};
use crate::terminal::job;
use crate::terminal::reply::Reply;
use crate::terminal::session::Session;
use crate::terminal::view::text;

#[derive(Subcommand)]
pub enum Command {
    /// Print the GPUs' layout, or their devices for Slurm or CUDA
    #[command(after_help = "\
Examples:
  migctl export -l research > research.yaml
  migctl export -o slurm      The Gres= value and the lines of gres.conf
  migctl export -o env        A CUDA_VISIBLE_DEVICES line for each device
  migctl export -o env --gpu 0,1 --profile 1g.10gb")]
    Export {
        /// What to print
        #[arg(short, long, value_name = "FORMAT", default_value = "yaml")]
        output_format: ExportFormat,
        /// The name to give the layout
        #[arg(short = 'l', long, value_name = "NAME", default_value = export::DEFAULT_LABEL)]
        config_label: String,
        #[command(flatten)]
        filter: DeviceFilter,
    },
    /// Print a layout file of all layouts generated for these GPUs
    #[command(after_help = "Examples:\n  migctl generate-config -f layouts.yaml")]
    GenerateConfig {
        /// The file's syntax
        #[arg(short, long, value_name = "FORMAT", default_value = "yaml")]
        output_format: FileFormat,
        /// Write to this file, not to standard output
        #[arg(short = 'f', long, value_name = "FILE")]
        output_file: Option<PathBuf>,
    },
    /// Save every GPU's mode and placements to a file
    #[command(after_help = "Examples:\n  migctl checkpoint -f before.json")]
    Checkpoint {
        /// The file to write, in nvidia-mig-parted's format
        #[arg(short, long, alias = "checkpoint-file")]
        file: PathBuf,
    },
    /// Bring the GPUs back to a checkpoint, and keep that across boots
    #[command(after_help = "Examples:\n  migctl restore -f before.json")]
    Restore {
        /// A checkpoint from migctl or nvidia-mig-parted; - is standard input
        #[arg(short, long, alias = "checkpoint-file")]
        file: PathBuf,
        /// Restore only whether MIG is on or off, not the instances
        #[arg(short, long)]
        mode_only: bool,
        /// Run this nvidia-mig-parted hooks file around the change
        #[arg(short = 'k', long, value_name = "FILE")]
        hooks_file: Option<PathBuf>,
        /// Do not save the layout for the next boot
        #[arg(long)]
        no_persist: bool,
        /// Do not stop or start any unit
        #[arg(long)]
        no_manage_clients: bool,
        /// Wait this long for work that is in the way to end
        #[arg(long, value_name = "DURATION", value_parser = parse_duration)]
        wait_idle: Option<Duration>,
        /// Go ahead although pods or Slurm jobs would be harmed, or their scheduler objects
        #[arg(long)]
        force: bool,
    },
    /// Take this host over from nvidia-mig-manager, changing no GPU
    ///
    /// Carries over the selected layout, its file and the client units, and disables the old boot unit.
    #[command(after_help = "Examples:\n  migctl migrate --dry-run\n  migctl migrate\n  migctl migrate --undo")]
    Migrate {
        /// Show the changes, and make none
        #[arg(short = 'n', long)]
        dry_run: bool,
        /// Hand the host back to nvidia-mig-manager
        #[arg(long)]
        undo: bool,
    },
}

impl Command {
    pub async fn run(self, session: &Session<'_>) -> Result<Reply, Fault> {
        match self {
            Self::Export { output_format, config_label, filter } => {
                export::export(session, output_format, &config_label, &filter, true).await
            }
            Self::GenerateConfig { output_format, output_file } => {
                export::generate(session, output_format.into(), output_file.as_deref()).await
            }
            Self::Checkpoint { file } => {
                let gpus = checkpoint::save(session, &file).await?;
                let (count, path) = (text::count(gpus, "GPU"), file.to_string_lossy());
                Ok(Reply::new(
                    &json!({ "file": path, "gpus": gpus }),
                    format!("Saved {count} to {}.", text::line(&path)),
                ))
            }
            Self::Restore { file, mode_only, hooks_file, no_persist, no_manage_clients, wait_idle, force } => {
                let hooks = Hooks::load(hooks_file.as_deref(), &session.endpoint)?.for_restore(&file, mode_only);
                let saved = checkpoint::Checkpoint::read(&file)?;
                let client = session.client().await?;
                let request = saved.request(&*client, mode_only, !no_persist).await?;
                // A restore never reboots. If a reboot is needed, the job's result says so.
                let reboot = Some(RebootPolicy::Never);
                let request = Request { manage_clients: !no_manage_clients, reboot, wait_idle, force, ..request };
                let ending = hooks.around(&*client, &request, job::run(session, &*client, &request)).await;
                Ok(ending.reply())
            }
            Self::Migrate { dry_run, undo: false } => migrate::adopt(session, dry_run).await,
            Self::Migrate { dry_run, undo: true } => migrate::undo(session, dry_run).await,
        }
    }
}
