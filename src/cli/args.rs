//! Commands and flags. Help, man pages and completions are all made from these definitions.

use std::io::IsTerminal;
use std::path::PathBuf;
use std::time::Duration;

use clap::{Args, Parser, Subcommand};

use super::accounting::UsageArgs;
use super::apply::ApplyArgs;
use super::exec::ExecArgs;
use super::lease::{AcquireArgs, ExtendArgs, ReleaseArgs, RunArgs};
use super::preview::{AssertArgs, PlanArgs};
use super::report::ReportArgs;
use super::request::{GpuArgs, parse_duration};
use super::selftest::SelfTestArgs;
use super::small_change;
use super::top::TopArgs;
use crate::api::Endpoint;
use crate::mig_parted;
use crate::model::{Fault, FaultKind};

const EXAMPLES: &str = "\
Examples:
  migctl status                         See what the GPUs hold
  migctl plan all-balanced              See what a layout would change
  migctl apply all-balanced             Apply it, now and at every boot
  migctl apply 3g,1g:4 --gpu 0,1        A 3g and four 1g on two GPUs
  migctl run 20gb -- python train.py    Run a command on an instance of its own
  migctl --simulate 8xA100-80GB status  Try it all without a GPU";

const MANUAL: &str = "Manual:\n  /usr/share/doc/migd/README.md";
const EXIT_CODES: &str = "\
Exit status:
  0  Done, and verified against the hardware
  1  The GPUs differ from the layout, or the host is not ready
  2  Bad usage, file or layout; nothing changed
  3  A device is held, a scheduler objects, a pool has no room, or another job
     runs; nothing changed
  4  Failed or cancelled; the old layout is back
  5  A reboot is needed, or under way
  6  The rollback failed, a unit did not come up, or the job was interrupted
  7  No daemon, no driver or no permission";

/// Partition NVIDIA GPUs with MIG, through the migd daemon
#[derive(Parser)]
#[command(name = "migctl", version, max_term_width = 80)]
#[command(after_help = EXAMPLES, after_long_help = format!("{EXAMPLES}\n\n{EXIT_CODES}\n\n{MANUAL}"))]
pub struct Cli {
    #[command(subcommand)]
    pub command: Command,
    #[command(flatten)]
    pub global: GlobalArgs,
}

#[derive(Args)]
#[command(next_help_heading = "Global options")]
pub struct GlobalArgs {
    /// Print one JSON object, also on failure
    #[arg(long, global = true)]
    pub json: bool,
    /// Do the work in this process, without the daemon
    #[arg(long, global = true)]
    direct: bool,
    /// Use simulated GPUs, such as 8xA100-80GB or 2xH100-80GB,A30-24GB, or @FILE for the host in a report
    #[arg(long, global = true, value_name = "GPUS")]
    simulate: Option<String>,
    /// Reach the daemon at this socket, not on the system bus [env: MIGD_ADDRESS]
    #[arg(long, global = true, value_name = "SOCKET")]
    address: Option<String>,
    /// Where --direct keeps etc/migd, var/lib/migd and run/migd [env: MIGD_ROOT]
    #[arg(long, global = true, value_name = "DIR")]
    root: Option<PathBuf>,
    /// Never prompt for authentication
    #[arg(long, global = true)]
    no_ask_password: bool,
}

impl GlobalArgs {
    /// Where the flags send requests. Conflicts are judged here, because clap misses those between flags before and
    /// after the command.
    pub fn endpoint(self) -> Result<Endpoint, Fault> {
        match (self.address, self.simulate, self.direct) {
            (None, Some(gpus), _) => Ok(Endpoint::Simulate(gpus)),
            (None, None, true) => {
                let inherited = std::env::var_os("MIGD_ROOT").filter(|root| !root.is_empty());
                Ok(Endpoint::Direct { root: self.root.or(inherited.map(PathBuf::from)) })
            }
            // Whoever names a root does not mean the real host's daemon.
            (None, None, false) if self.root.is_some() => {
                Err(Fault::new(FaultKind::InvalidArgs, "--root has no effect on the daemon; add --direct"))
            }
            (None, None, false) => Ok(match std::env::var("MIGD_ADDRESS") {
                Ok(address) if !address.is_empty() => Endpoint::Address(address),
                _ => Endpoint::Bus { interactive: !self.no_ask_password && std::io::stdin().is_terminal() },
            }),
            (Some(address), None, false) => Ok(Endpoint::Address(address)),
            (Some(_), ..) => Err(Fault::new(
                FaultKind::InvalidArgs,
                "--address names a daemon, but --direct and --simulate use none; give one or the other",
            )),
        }
    }
}

#[derive(Subcommand)]
pub enum Command {
    /// Give the GPUs a layout, verify it, and keep it across boots
    ///
    /// migd changes only what differs. It stops the client units for the change, and starts them again. After a failure
    /// or Ctrl-C it restores the old layout. On a terminal, migctl asks before any reboot.
    Apply(ApplyArgs),
    #[command(flatten)]
    Small(small_change::Command),
    /// Run a command on instances or whole GPUs of its own, which end with it
    ///
    /// The devices come from a pool, such as `migctl apply all-on-demand` makes. migctl then becomes the command,
    /// with CUDA_VISIBLE_DEVICES, NVIDIA_VISIBLE_DEVICES and MIGD_LEASE set.
    Run(RunArgs),
    /// Lease instances or whole GPUs until they are released, across reboots
    ///
    /// Asking again for the same name and profile gives the same lease. Exits with 2 for what no pool could ever
    /// hold, and with 3 if there is no room now or the quota is used up.
    Acquire(AcquireArgs),
    /// End a lease, or remove a waiting request from the queue
    ///
    /// For another user's lease, you need the right to apply layouts. Exits with 3 while a process or a container holds
    /// the lease.
    Release(ReleaseArgs),
    /// Give a lease more time
    Extend(ExtendArgs),
    /// Run a command on a named instance, or on a lease of yours
    ///
    /// migctl becomes the command, with the variables that `migctl env` prints. The instance is held until the command
    /// and all that it started have exited.
    Exec(ExecArgs),
    /// Print the variables of a named instance or a lease, for a shell
    #[command(after_help = "Examples:\n  eval \"$(migctl env chat)\"\n  migctl env 12 --json")]
    Env {
        /// A name from the layout, or a lease's name or id
        #[arg(value_name = "NAME|ID")]
        name: String,
    },
    /// List who holds which lease, who waits, and what is free
    #[command(after_help = "Examples:\n  migctl leases\n  migctl leases --json | jq -r '.leases[].uuid'")]
    Leases {
        /// Only your own leases and requests
        #[arg(long)]
        mine: bool,
    },
    /// Show how many GPU-hours each user has leased, and how long they waited
    Usage(UsageArgs),
    /// The hooks with which Slurm gives each job instances of its own
    ///
    /// Slurm runs these, once slurm.conf includes /usr/share/migd/slurm-jobs.conf. On a node that has no pool with
    /// slurm-shard they do nothing.
    #[command(subcommand, after_help = "Examples:\n  migctl slurm prolog || exit\n  migctl slurm task-prolog || exit")]
    Slurm(super::slurm::Hook),
    /// Show what apply would do, and change nothing
    Plan(PlanArgs),
    /// Exit with 0 if the GPUs hold a layout, and with 1 if not
    Assert(AssertArgs),
    /// Show the host's state and every MIG device, freshly read
    ///
    /// Exits with 0 if the state is ready or unmanaged, with 7 if the driver cannot be read, and otherwise with 1.
    #[command(
        after_help = "Examples:\n  migctl status --brief\n  migctl status --gpu 0,1\n  migctl status --json | jq -r .state"
    )]
    Status {
        /// Leave out the table of devices and UUIDs
        #[arg(short, long)]
        brief: bool,
        #[command(flatten)]
        only: GpuArgs,
    },
    /// Watch each instance's memory, utilisation, user and lease
    ///
    /// Needs no root, and shows no figures while a job runs. Into a pipe, or with --json, it prints once. A figure that
    /// the driver does not report is shown as ?, and utilisation is reported only from Hopper on. The arrow keys
    /// scroll, and q quits.
    Top(TopArgs),
    /// List the layouts that can be applied by name
    #[command(after_help = "Examples:\n  migctl layouts\n  migctl layouts -f site.yaml")]
    Layouts {
        /// List this file's layouts instead; - is standard input
        #[arg(short, long, alias = "config-file")]
        file: Option<PathBuf>,
    },
    /// Show the profiles that each GPU offers, and how many more fit
    #[command(after_help = "Examples:\n  migctl profiles\n  migctl profiles --gpu 0")]
    Profiles {
        #[command(flatten)]
        only: GpuArgs,
    },
    /// List past jobs, or show one in full
    #[command(after_help = "Examples:\n  migctl history -n 5\n  migctl history 12")]
    History {
        /// The job to show
        job: Option<u64>,
        /// List only the newest jobs
        #[arg(short = 'n', long, value_name = "COUNT", conflicts_with = "job")]
        last: Option<usize>,
    },
    /// Wait until the boot job has applied the layout, or has failed
    ///
    /// Also waits for a job that is changing a GPU. Exits with 0 if the state is then ready or unmanaged, and
    /// otherwise with 1.
    #[command(after_help = "Examples:\n  migctl wait --timeout 5m && ./start-jobs\n  migctl wait --serving")]
    Wait {
        /// Also wait until every enabled bound unit is active on its instance
        #[arg(long)]
        serving: bool,
        /// Give up after this long
        #[arg(long, value_name = "DURATION", default_value = "20m", value_parser = parse_duration)]
        timeout: Duration,
    },
    /// Roll back the running job, or cancel one that waits for a reboot
    #[command(after_help = "Examples:\n  migctl cancel")]
    Cancel,
    /// Stop managing GPUs, and leave them as they are
    #[command(after_help = "Examples:\n  migctl forget\n  migctl forget --gpu 6,7")]
    Forget {
        #[command(flatten)]
        only: GpuArgs,
    },
    /// Clear the failed state, and allow a layout another reboot
    #[command(after_help = "Examples:\n  migctl reset-failed && migctl apply all-balanced")]
    ResetFailed,
    /// Check the host for problems that would block or break a job
    ///
    /// Each finding comes with a remedy. Exits with 1 if any is an error; warnings alone give 0.
    #[command(
        after_help = "Examples:\n  migctl doctor\n  sudo migctl --direct doctor\n  migctl doctor --settings ./etc/migd"
    )]
    Doctor {
        /// Check only this folder's config.toml, config.d and layouts.d; needs no GPU or daemon
        #[arg(long, value_name = "DIR")]
        settings: Option<PathBuf>,
    },
    /// Test migd on this host's GPUs, and then restore their instances
    ///
    /// Makes and destroys every profile at every placement, tries the compute splits, checks that the driver refuses
    /// what the planner refuses, and times each kind of call. Client units are stopped meanwhile. It never reboots.
    /// Exits with 0 if every check passes, and with 1 if one fails.
    Selftest(SelfTestArgs),
    /// Write a JSON file to attach to a bug report
    ///
    /// Changes nothing, and works with no daemon or no driver. Without --full it holds no UUID, serial number, host
    /// name, user name or command line. `--simulate @FILE` replays the host in it.
    Report(ReportArgs),
    #[command(flatten)]
    Compat(mig_parted::Command),
    /// Write the man pages and shell completions
    #[command(hide = true)]
    GenerateDocs { dir: PathBuf },
    /// Print the profiles or names that could end a command line, for the shell's completion
    #[command(hide = true)]
    Complete { line: String },
}
