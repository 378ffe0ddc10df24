//! The flags that say which layout goes on which GPUs.

use std::path::{Path, PathBuf};
use std::time::Duration;

use clap::builder::{PossibleValuesParser, TypedValueParser};
use clap::{ArgMatches, Args};
use strum::VariantNames;

use crate::model::{self, Fault, FaultKind, GpuRef, LayoutRequest, RebootPolicy, Request, join};
use crate::terminal::gpu_list::GpuList;
use crate::terminal::layout_file::LayoutFile;

#[derive(Args)]
pub struct GpuArgs {
    /// Only these GPUs: indexes, ranges such as 0-3, PCI addresses or UUIDs, with commas between
    #[arg(long = "gpu", value_name = "GPUS", value_delimiter = ',')]
    gpus: Vec<GpuList>,
}

impl GpuArgs {
    /// The named GPUs. It is empty for all of them.
    pub fn gpus(&self) -> Vec<GpuRef> {
        GpuList::merge(&self.gpus)
    }
}

#[derive(Args)]
pub struct LayoutArgs {
    /// A layout's name, or profiles with counts such as 3g.40gb,1g.10gb:4
    #[arg(conflicts_with = "selected_config")]
    layout: Option<String>,
    /// Look for the layout in this YAML, JSON or TOML file first; - is standard input
    #[arg(short, long, alias = "config-file")]
    pub file: Option<PathBuf>,
    /// The layout's name, as nvidia-mig-parted takes it
    #[arg(short = 'c', long, value_name = "NAME")]
    selected_config: Option<String>,
    #[command(flatten)]
    only: GpuArgs,
    /// Consider only whether MIG is on or off, not the instances
    #[arg(short, long)]
    mode_only: bool,
}

/// How a change is made.
#[derive(Args)]
pub struct ChangeArgs {
    /// Never reset a GPU; a mode that needs it stays pending
    #[arg(short, long)]
    skip_reset: bool,
    /// Whether to reboot if a mode change needs it; the bare flag means if-idle
    #[arg(long, value_name = "WHEN", num_args = 0..=1, require_equals = true, default_missing_value = "if-idle")]
    #[arg(value_parser = PossibleValuesParser::new(RebootPolicy::VARIANTS).try_map(|word| word.parse::<RebootPolicy>()))]
    reboot: Option<RebootPolicy>,
    /// Do not save the layout for the next boot
    #[arg(long)]
    no_persist: bool,
    /// Do not stop or start any unit
    #[arg(long)]
    no_manage_clients: bool,
    /// Go ahead although pods or Slurm jobs would be harmed, or their scheduler objects. It never overrides a process
    /// or a lease
    #[arg(long)]
    force: bool,
}

impl ChangeArgs {
    pub fn onto(&self, request: Request) -> Request {
        Request {
            skip_reset: self.skip_reset,
            reboot: self.reboot,
            persist: !self.no_persist,
            manage_clients: !self.no_manage_clients,
            force: self.force,
            ..request
        }
    }
}

impl LayoutArgs {
    pub fn name(&self) -> Option<&str> {
        self.layout.as_deref().or(self.selected_config.as_deref()).filter(|name| !name.is_empty())
    }

    pub fn read_file(&self) -> Result<Option<LayoutFile>, Fault> {
        self.file.as_deref().map(LayoutFile::read).transpose()
    }

    pub fn request(&self) -> Result<Request, Fault> {
        let file = self.read_file()?;
        let name = match (self.name(), &file) {
            (Some(name), None) if is_layout_file(Path::new(name)) => {
                return Err(Fault::new(FaultKind::InvalidArgs, format!("{name} is a file; pass it as `-f {name}`")));
            }
            (Some(name), _) => name.to_owned(),
            (None, Some(file)) => file.document.only()?.name,
            (None, None) => {
                let message = "no layout was given; name one of `migctl layouts`, or pass a file with -f";
                return Err(Fault::new(FaultKind::InvalidArgs, message));
            }
        };
        self.request_for(&name, file.as_ref())
    }

    /// The request for one layout. A name that the file lacks is left to the engine, which knows `layouts.d` and the
    /// generated layouts.
    fn request_for(&self, name: &str, file: Option<&LayoutFile>) -> Result<Request, Fault> {
        file.and_then(|file| file.document.layout(name)).transpose()?;
        let layout = file.map_or_else(|| LayoutRequest::new(name), |file| file.request(name));
        Ok(self.narrow(layout))
    }

    /// The request for a layout, on the GPUs that the flags name.
    pub fn narrow(&self, layout: LayoutRequest) -> Request {
        Request { gpus: self.only.gpus(), ..LayoutRequest { mode_only: self.mode_only, ..layout }.into() }
    }
}

fn is_layout_file(path: &Path) -> bool {
    path.extension().is_some_and(|ending| ["yaml", "yml", "json", "toml"].iter().any(|known| ending == *known))
        && path.is_file()
}

/// Reads a flag's duration. The error leaves out the text, which clap quotes itself.
pub fn parse_duration(text: &str) -> Result<Duration, String> {
    model::parse_duration(text).map_err(|error| format!("expected {}", error.expected))
}

/// Refuses `--gpu 4 5`, where the 5 is either a second GPU or the command's next argument.
pub fn refuse_spaced_gpus(matches: &ArgMatches) -> Result<(), Fault> {
    let Some((_, arguments)) = matches.subcommand() else { return Ok(()) };
    let values = |id: &str| {
        let raw = arguments.try_get_raw(id).ok().flatten().into_iter().flatten();
        raw.enumerate().filter_map(|(nth, it)| Some((arguments.indices_of(id)?.nth(nth)?, it.to_str()?))).collect()
    };
    let gpus: Vec<(usize, &str)> = values("gpus");
    // Of `run`'s command, only the first word can follow a flag.
    let positional = ["layout", "profile", "device", "command"].map(|id| values(id).into_iter().next());
    for (index, word) in positional.into_iter().flatten() {
        let follows_gpu = gpus.iter().any(|(at, _)| at + 1 == index);
        if follows_gpu && word.split(',').all(|part| part.parse::<GpuList>().is_ok()) {
            let named = join(gpus.iter().map(|(_, gpu)| gpu), ",");
            let message = format!(
                "{word} after `--gpu {named}` could be another GPU, or a separate argument; write \
                 `--gpu {named},{word}` for the first, or put {word} before --gpu for the second"
            );
            return Err(Fault::new(FaultKind::InvalidArgs, message));
        }
    }
    Ok(())
}
