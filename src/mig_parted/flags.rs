//! nvidia-mig-parted's commands, flags and variables.

use std::ffi::OsString;
use std::path::PathBuf;

use clap::builder::{OsStringValueParser, TypedValueParser};
use clap::{Arg, ArgAction, ArgMatches, Command, ValueEnum};

use crate::model::{Fault, FaultKind, ParseError, parse_boolean};

pub const PROGRAM: &str = "nvidia-mig-parted";

/// A flag, and the environment variable that sets it too.
pub struct Flag {
    short: char,
    long: &'static str,
    pub variable: &'static str,
    help: &'static str,
}

const fn flag(short: char, long: &'static str, variable: &'static str, help: &'static str) -> Flag {
    Flag { short, long, variable, help }
}

pub const DEBUG: Flag = flag('d', "debug", "MIG_PARTED_DEBUG", "Show each step, and the output of hooks");
pub const CONFIG_FILE: Flag =
    flag('f', "config-file", "MIG_PARTED_CONFIG_FILE", "The layout file; - is standard input");
pub const SELECTED: Flag = flag('c', "selected-config", "MIG_PARTED_SELECTED_CONFIG", "The layout's name");
pub const HOOKS_FILE: Flag = flag('k', "hooks-file", "MIG_PARTED_HOOKS_FILE", "Commands to run around the change");
pub const SKIP_RESET: Flag =
    flag('s', "skip-reset", "MIG_PARTED_SKIP_RESET", "Leave a mode pending, with no GPU reset");
pub const MODE_ONLY: Flag = flag('m', "mode-only", "MIG_PARTED_MODE_CHANGE_ONLY", "Only whether MIG is on or off");
pub const VALID: Flag =
    flag('a', "valid-config", "MIG_PARTED_VALID_CONFIG", "Check the file and the name, not the GPUs");
pub const FORMAT: Flag = flag('o', "output-format", "MIG_PARTED_OUTPUT_FORMAT", "yaml (the default) or json");
pub const LABEL: Flag = flag('l', "config-label", "MIG_PARTED_CONFIG_LABEL", "The layout's name (default: current)");
pub const OUTPUT_FILE: Flag = flag('f', "output-file", "MIG_PARTED_OUTPUT_FILE", "Write here, not to standard output");
pub const CHECKPOINT: Flag = flag('f', "checkpoint-file", "MIG_PARTED_CHECKPOINT_FILE", "The checkpoint file");

/// The name of `--force`, which is migd's addition. It has no variable, so that no shell can force every change.
const FORCE: &str = "force";

fn force() -> Arg {
    let help = "Go ahead although pods or Slurm jobs would be harmed, or their scheduler objects";
    Arg::new(FORCE).long(FORCE).action(ArgAction::SetTrue).help(help)
}

pub fn is_forced(matches: &ArgMatches) -> bool {
    matches.get_flag(FORCE)
}

impl Flag {
    fn arg(&self) -> Arg {
        Arg::new(self.long).short(self.short).long(self.long).env(self.variable).hide_env_values(true).help(self.help)
    }

    fn switch(&self) -> Arg {
        let optional_value = self.arg().num_args(0..=1).require_equals(true).default_missing_value("true");
        optional_value.value_name("BOOL").value_parser(boolean)
    }

    fn option(&self) -> Arg {
        self.arg().value_name("VALUE").value_parser(OsStringValueParser::new().map(PathBuf::from))
    }

    pub fn is_on(&self, matches: &ArgMatches) -> bool {
        matches.get_one(self.long) == Some(&true)
    }

    /// Returns the value as a path. An empty value counts as unset, because hooks receive unset flags as empty
    /// variables and may call this program again.
    pub fn path(&self, matches: &ArgMatches) -> Option<PathBuf> {
        matches.get_one::<PathBuf>(self.long).filter(|path| !path.as_os_str().is_empty()).cloned()
    }

    pub fn text(&self, matches: &ArgMatches) -> Option<String> {
        self.path(matches).map(|text| text.to_string_lossy().into_owned())
    }

    pub fn required_path(&self, matches: &ArgMatches) -> Result<PathBuf, Fault> {
        let Self { short, long, variable, .. } = self;
        let missing =
            || Fault::new(FaultKind::InvalidArgs, format!("--{long} is missing; pass -{short} or set {variable}"));
        self.path(matches).ok_or_else(missing)
    }

    pub fn choice<T: ValueEnum>(&self, matches: &ArgMatches, default: &str) -> Result<T, Fault> {
        let word = self.text(matches).unwrap_or_else(|| default.to_owned());
        T::from_str(&word, true)
            .map_err(|_| Fault::new(FaultKind::InvalidArgs, format!("--{} is {word:?}; give {}", self.long, self.help)))
    }
}

/// Reads a switch's value. An empty variable is false, as in nvidia-mig-parted.
fn boolean(text: &str) -> Result<bool, ParseError> {
    if text.is_empty() { Ok(false) } else { parse_boolean(text) }
}

pub fn command() -> Command {
    let subcommand = |name: &'static str, about: &'static str, options: &[Flag], switches: &[Flag]| {
        Command::new(name).about(about).args(options.iter().map(Flag::option)).args(switches.iter().map(Flag::switch))
    };
    Command::new(PROGRAM)
        .about("Partition NVIDIA GPUs with MIG: migd's replacement for nvidia-mig-parted")
        .version(concat!("version ", env!("CARGO_PKG_VERSION"), " (migd)"))
        .disable_version_flag(true)
        .args_override_self(true)
        .max_term_width(80)
        .arg(Arg::new("version").short('v').long("version").action(ArgAction::Version).help("Print the version"))
        .arg(DEBUG.switch().global(true))
        .subcommands([
            subcommand(
                "apply",
                "Give the GPUs a layout",
                &[CONFIG_FILE, SELECTED, HOOKS_FILE],
                &[SKIP_RESET, MODE_ONLY],
            )
            .arg(force()),
            subcommand("assert", "Check that the GPUs hold a layout", &[CONFIG_FILE, SELECTED], &[MODE_ONLY, VALID]),
            subcommand("export", "Print the GPUs' layout", &[FORMAT, LABEL], &[]),
            subcommand("generate-config", "Print the layouts that these GPUs offer", &[OUTPUT_FILE, FORMAT], &[]),
            subcommand("checkpoint", "Save modes and placements to a file", &[CHECKPOINT], &[]),
            subcommand("restore", "Bring the GPUs back to a checkpoint", &[CHECKPOINT, HOOKS_FILE], &[MODE_ONLY])
                .arg(force()),
        ])
}

/// Rewrites long flags that have one dash to have two. Go programs accept `-mode-only` for `--mode-only`.
pub fn with_double_dashes(command: &Command, args: impl Iterator<Item = OsString>) -> Vec<OsString> {
    let all = command.get_subcommands().chain([command]).flat_map(Command::get_arguments);
    let longs: Vec<&str> = all.filter_map(Arg::get_long).chain(["help"]).collect();
    let fix = |arg: &str| {
        let name = arg.strip_prefix('-')?.split('=').next()?;
        longs.contains(&name).then(|| OsString::from(format!("-{arg}")))
    };
    args.map(|arg| arg.to_str().and_then(fix).unwrap_or(arg)).collect()
}
