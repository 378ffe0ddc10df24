//! The next step out of a fault or an unhealthy state. The engine chooses one, and only this file words it.

use std::fmt;

use serde::{Deserialize, Serialize};

use super::{GpuRef, ProfileName, join};

/// What an operator should do next.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(tag = "action", rename_all = "kebab-case")]
pub enum Remedy {
    /// Wait for the running job.
    Wait,
    /// Bring the GPUs back to the saved choice, and retry the units that failed.
    Reapply,
    /// Release these GPUs from the saved choice, or all if none is named.
    Forget {
        gpus: Vec<GpuRef>,
    },
    ResetFailed,
    /// End the job that lost its process.
    Cancel,
    /// Reboot, to finish the job that waits for it.
    Reboot,
    /// Make room in this folder, or make it writable.
    MendDisk {
        folder: String,
    },
    /// Remove this folder, which stands in a file's place.
    RemoveFolder {
        path: String,
    },
    MendSettings,
    /// Make the `layout` setting name a layout that the GPUs can hold.
    MendLayoutSetting,
    /// Apply the layout that the `layout` setting names. One that has had its reboot needs a `reset-failed` first.
    ApplySetting {
        layout: String,
        after_reset: bool,
    },
    /// Find out why these clients fail, and restart them.
    MendClients {
        units: Vec<String>,
    },
    MendDriver,
    /// The library and the kernel module differ in version.
    ReloadDriver,
    /// A later release wrote one of the files.
    Upgrade,
    /// Let the processes in the way end.
    AwaitIdle,
    /// Empty the node of the pods in the way, or have the node agent apply this layout.
    DrainPods {
        layout: String,
    },
    /// Set the label that the node agent follows.
    Relabel {
        node: String,
        layout: String,
    },
    /// Let the Slurm jobs in the way end.
    AwaitSlurmJobs,
    /// Let migd drain this Slurm node, or drain it by hand.
    DrainSlurmNode {
        node: String,
    },
    /// Apply a layout that has no pool.
    DropPool,
    /// Apply a layout that binds no units.
    DropUnits,
    /// Stop the services in the way, or let the job do so.
    StopServices,
    /// Let the work end that is on an instance which a service would get.
    FreeInstance,
    EndMaintenance,
    /// Make the scheduler answer, or override it.
    MendScheduler,
    /// Keep the stop of a client from spreading to the unit that depends on it.
    LoosenDependency,
    /// Let these leases end, or release them.
    Release {
        leases: Vec<u64>,
    },
    /// Release a lease that has no instance.
    GiveUp {
        lease: u64,
    },
    /// Apply this layout to one GPU.
    Apply {
        layout: String,
        gpu: u32,
    },
    /// Remove a GPU instance of this profile.
    Remove {
        profile: ProfileName,
    },
    /// Have the node agent apply this layout, since it can pause the GPU Operator's pods.
    UseNodeAgent {
        layout: String,
    },
    /// Unload this kernel module, which holds the GPU.
    UnloadModule {
        module: String,
    },
    ListLayouts,
    /// Look at the plan again.
    PlanAgain,
    ListJobs,
    ListGpus,
    ListLeases,
    /// Leases are in the way, and requests wait for their room.
    AwaitLeases,
    ListProcesses,
    /// Tell the maintainers that the driver differs from what migd expects.
    SendReport,
    /// One that a later release added.
    #[serde(other)]
    Unknown,
}

impl fmt::Display for Remedy {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Wait => f.write_str("wait for it with `migctl wait`, or end it with `migctl cancel`"),
            Self::Reapply => f.write_str("run `migctl reapply`"),
            Self::Forget { gpus } if gpus.is_empty() => f.write_str("run `migctl forget`"),
            Self::Forget { gpus } => write!(f, "run `migctl forget --gpu {}`", join(gpus, ",")),
            Self::ResetFailed => f.write_str("run `migctl reset-failed`"),
            Self::Cancel => f.write_str("run `migctl cancel`"),
            Self::Reboot => f.write_str("reboot to finish the job, or withdraw it with `migctl cancel`"),
            Self::MendDisk { folder } => {
                write!(f, "free some space in {folder}, or make it writable; `df -h {folder}` shows how full it is")
            }
            Self::RemoveFolder { path } => write!(f, "run `rmdir {path}`, or move it away"),
            Self::MendSettings => f.write_str("correct the settings file, and check it with `migctl doctor`"),
            Self::MendLayoutSetting => f.write_str("correct the `layout` setting, or the layout that it names"),
            Self::ApplySetting { layout, after_reset } => {
                let first = if *after_reset { "fix the cause, run `migctl reset-failed`, and then " } else { "" };
                write!(f, "{first}run `migctl apply {}`", shell_word(layout))
            }
            Self::MendClients { units } => {
                let list = |separator| join(units.iter().map(|unit| shell_word(unit)), separator);
                write!(
                    f,
                    "see `journalctl -u {}`, fix the cause, and run `systemctl restart {}`",
                    list(" -u "),
                    list(" ")
                )
            }
            Self::MendDriver => f.write_str("make `nvidia-smi -L` work, or set driver-root"),
            Self::ReloadDriver => {
                f.write_str("reload the NVIDIA kernel modules, or reboot, until `nvidia-smi -L` works")
            }
            Self::Upgrade => f.write_str("install a newer migd; `migd --version` shows this one"),
            Self::AwaitIdle => {
                f.write_str("let these end (`--wait-idle` waits for that), or list their units under [clients]")
            }
            Self::Release { leases } => {
                let commands = join(leases.iter().map(|id| format!("`migctl release {id}`")), ", ");
                write!(f, "let the leases end, or end them with {commands}; `--force` stops their work")
            }
            Self::AwaitLeases => f.write_str(
                "use `--wait-idle`, which holds the queue back; a released lease would go to the next request",
            ),
            Self::GiveUp { lease } => write!(f, "run `migctl release {lease}`"),
            Self::Apply { layout, gpu } => write!(f, "run `migctl apply {layout} --gpu {gpu}`"),
            Self::Remove { profile } => write!(f, "run `migctl remove {profile}`"),
            Self::UseNodeAgent { layout } => {
                write!(f, "have mig-node-agent pause them:\n  {}", label_command("", layout))
            }
            Self::DrainPods { layout } => write!(
                f,
                "let the pods end (`--wait-idle` waits for that), or run `kubectl drain --ignore-daemonsets` on the \
                 node; `--force` goes ahead, and may harm them\n\
                 with mig-node-agent, pods on unchanged instances keep running:\n  {}",
                label_command("", layout)
            ),
            Self::Relabel { node, layout } => {
                write!(f, "set the label to a layout that the agent knows:\n  {}", label_command(node, layout))
            }
            Self::AwaitSlurmJobs => f.write_str(
                "let Slurm's jobs end (`--wait-idle` waits for that), or end them with `scancel`; \
                 `--force` goes ahead, and may harm them",
            ),
            Self::DrainSlurmNode { node } => write!(
                f,
                "let migd drain and update the node, with `enabled = true` under [slurm] and without \
                 `--no-manage-clients`; or drain it yourself, and update its GRES afterwards:\n  \
                 scontrol update NodeName={} State=DRAIN Reason=MIG",
                pasteable(node, "<node>")
            ),
            Self::DropPool => f.write_str("apply a layout without `on-demand`, or go ahead with `--force`"),
            Self::DropUnits => f.write_str("apply a layout without `units`, or go ahead with `--force`"),
            Self::StopServices => f.write_str(
                "stop these services first, or let migd do so: use `migctl apply` without `--no-manage-clients`",
            ),
            Self::FreeInstance => f.write_str(
                "let these end (`--wait-idle` waits for that), or set `start` to put the name on another instance",
            ),
            Self::EndMaintenance => f.write_str("run `migctl maintenance end` once that is over"),
            Self::MendScheduler => f.write_str("fix that, or go ahead with `--force` if no work holds a GPU"),
            Self::LoosenDependency => f.write_str(
                "let these end (`--wait-idle` waits for that), give their units Wants= in place of Requires=, \
                 BindsTo= or PartOf=, or add their units to `extend-stop` under [clients] to have them restarted",
            ),
            Self::UnloadModule { module } => {
                write!(f, "stop the display server, run `modprobe -r {module}`, and apply again")
            }
            Self::ListLayouts => f.write_str("`migctl layouts` lists them"),
            Self::PlanAgain => f.write_str("look at `migctl plan` again"),
            Self::ListJobs => f.write_str("`migctl history` lists the last ones"),
            Self::ListGpus => f.write_str("`migctl status` lists the GPUs"),
            Self::ListLeases => f.write_str("`migctl leases` lists the leases"),
            Self::ListProcesses => f.write_str("`migctl status` names the processes"),
            Self::SendReport => {
                f.write_str("run `migctl report -o migd-report.json`, and send that to migd's maintainers")
            }
            Self::Unknown => f.write_str("see `migctl doctor`"),
        }
    }
}

/// Text as one word of a shell command, in quotes if it needs them.
fn shell_word(text: &str) -> String {
    let is_plain = text.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"._-,:+@".contains(&byte));
    if is_plain { text.to_owned() } else { format!("'{}'", text.replace('\'', r"'\''")) }
}

fn label_command(node: &str, layout: &str) -> String {
    let (node, layout) = (pasteable(node, "<node>"), pasteable(layout, "<layout>"));
    format!("kubectl label node {node} nvidia.com/mig.config={layout} --overwrite")
}

/// A name for a command that users paste. One that is not safe in a shell and valid as a label gives `placeholder`.
fn pasteable<'a>(name: &'a str, placeholder: &'a str) -> &'a str {
    let is_plain = name.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"._-".contains(&byte));
    if is_plain && !name.is_empty() { name } else { placeholder }
}
