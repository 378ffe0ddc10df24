//! The next steps that the drop-in prints.
//!
//! A [`Remedy`] is worded for migctl, and some name flags that nvidia-mig-parted lacks. This file rewords those, with
//! a whole migctl command where the drop-in cannot do the step itself.

use std::path::Path;

use super::{checkpoint, packaged};
use crate::api::Client;
use crate::model::{Fault, Remedy, Request};

/// The words with which remedies offer flags that only migctl has.
const WAIT_HINT: &str = " (`--wait-idle` waits for that)";
const MANAGE_HINT: &str = " and without `--no-manage-clients`";
const WAIT: &str = "--wait-idle=1h";

/// The migctl arguments that do what a command of the drop-in does.
pub struct MigctlCommand {
    is_direct: bool,
    verb: &'static str,
    arguments: Vec<String>,
}

impl MigctlCommand {
    pub async fn new(client: &dyn Client, verb: &'static str) -> Self {
        // The drop-in works without a daemon by itself, but migctl needs --direct for that.
        Self { is_direct: client.running_version().await.is_err(), verb, arguments: Vec::new() }
    }

    /// Adds a flag with its value, if there is a value.
    pub fn option(mut self, flag: &str, value: Option<impl AsRef<Path>>) -> Self {
        if let Some(value) = value {
            self.arguments.extend([flag.to_owned(), value.as_ref().to_string_lossy().into_owned()]);
        }
        self
    }

    pub fn switch(mut self, flag: &str, is_on: bool) -> Self {
        self.arguments.extend(is_on.then(|| flag.to_owned()));
        self
    }

    /// Formats the command for a shell, with `extra` arguments at its end.
    pub fn with(&self, extra: &[&str]) -> String {
        let words = ["migctl"].into_iter().chain(self.is_direct.then_some("--direct")).chain([self.verb]);
        let words = words.chain(self.arguments.iter().map(String::as_str));
        // Quoting fails only on a NUL, which no argument of a process can hold.
        let quoted = shlex::try_join(words).unwrap_or_default();
        [&[quoted.as_str()], extra].concat().join(" ")
    }
}

/// Rewords the faults of one `apply` or `restore`.
pub struct Advice<'a> {
    pub command: MigctlCommand,
    pub request: &'a Request,
    /// Whether hooks of the site's run. They would be lost if another hooks file were passed.
    pub has_own_hooks: bool,
}

impl Advice<'_> {
    /// Replaces migctl's wording of the next steps in the fault's message.
    pub fn reword(&self, mut fault: Fault) -> Fault {
        let mut message = fault.message.replace(&Remedy::AwaitIdle.to_string(), &self.await_idle());
        if message.contains(WAIT_HINT) {
            let keeps_clients = (!self.request.manage_clients).then_some("--no-manage-clients");
            let command = self.migctl(&Vec::from_iter(keeps_clients.into_iter().chain([WAIT])));
            message = format!("{}\nto wait for them, run `{command}`", message.replace(WAIT_HINT, ""));
        }
        let managed = match self.request.manage_clients {
            true => String::new(),
            false if self.has_own_hooks => format!(" and `{}`", self.migctl(&[])),
            false => format!(" and `{}`", default_hooks_flag()),
        };
        // The node agent cannot apply a checkpoint, so its name must not be offered as a label.
        let (checkpoint, unnamed) = (format!("mig.config={} ", checkpoint::LAYOUT_NAME), "mig.config=<layout> ");
        if self.command.verb == "restore" {
            message = message.replace(&checkpoint, unnamed);
        }
        fault.message = message.replace(MANAGE_HINT, &managed);
        fault
    }

    fn await_idle(&self) -> String {
        let mut steps = vec!["let these end, and run this again".to_owned()];
        if self.request.manage_clients {
            steps.push("or list their units under [clients] in migd's settings".to_owned());
        } else if !self.has_own_hooks {
            steps
                .push(format!("or stop migd's clients, such as DCGM, and save the layout: `{}`", default_hooks_flag()));
        }
        steps.push(format!("or stop the clients and wait for the rest: `{}`", self.migctl(&[WAIT])));
        steps.join("\n")
    }

    /// Formats the migctl command. It saves the layout, and forces it, only if the drop-in would have.
    fn migctl(&self, extra: &[&str]) -> String {
        let own = [(!self.request.persist).then_some("--no-persist"), self.request.force.then_some("--force")];
        self.command.with(&Vec::from_iter(own.into_iter().flatten().chain(extra.iter().copied())))
    }
}

/// The flag with which the drop-in saves the layout and manages the clients.
fn default_hooks_flag() -> String {
    format!("-k {}", Path::new("/").join(packaged::DIR).join(packaged::DEFAULT_HOOKS).display())
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::FaultKind;

    /// Each flag that is left outside a migctl command is one that the drop-in takes.
    #[test]
    fn no_refusal_of_a_scheduler_offers_a_flag_that_the_drop_in_lacks() {
        let (node, layout) = (|| "n1".to_owned(), || "site".to_owned());
        for remedy in [
            Remedy::AwaitIdle,
            Remedy::DrainPods { layout: layout() },
            Remedy::Relabel { node: node(), layout: layout() },
            Remedy::AwaitSlurmJobs,
            Remedy::DrainSlurmNode { node: node() },
            Remedy::DropPool,
            Remedy::MendScheduler,
            Remedy::LoosenDependency,
        ] {
            for (manage_clients, has_own_hooks) in [(true, false), (false, false), (false, true)] {
                let command = MigctlCommand { is_direct: false, verb: "apply", arguments: Vec::new() };
                let request = Request { manage_clients, ..Request::new("site") };
                let fault = Fault::new(FaultKind::InUse, "refused").advise(remedy.clone());
                let offers_waiting = fault.message.contains("--wait-idle");
                let message = Advice { command, request: &request, has_own_hooks }.reword(fault).message;
                let mut flags = message.split('`').filter(|quoted| quoted.starts_with("--"));
                assert!(flags.all(|flag| flag == "--force"), "{message}");
                assert_eq!(message.contains(WAIT), offers_waiting, "{message}");
            }
        }
    }
}
