//! The next steps that the drop-in prints.
//!
//! A [`Remedy`] is worded for migctl, and some name flags that nvidia-mig-parted lacks. This file rewords those, with
//! a whole migctl command where the drop-in cannot do the step itself.

use std::path::Path;

use super::packaged;
use crate::api::Client;
use crate::model::{Fault, Remedy, Request};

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
    /// Replaces migctl's wording of the next step in the fault's message.
    pub fn reword(&self, mut fault: Fault) -> Fault {
        // A refusal may offer waiting as well as the remedy in its details.
        for remedy in fault.details.remedy.clone().into_iter().chain([Remedy::AwaitIdle]) {
            if let Some(wording) = self.wording(&remedy) {
                fault.message = fault.message.replace(&remedy.to_string(), &wording);
            }
        }
        fault
    }

    /// Returns the drop-in's wording, or `None` if the usual one works here too.
    fn wording(&self, remedy: &Remedy) -> Option<String> {
        match remedy {
            Remedy::AwaitIdle => Some(self.await_idle()),
            _ => None,
        }
    }

    fn await_idle(&self) -> String {
        let mut steps = vec!["let these end, and run this again".to_owned()];
        if self.request.manage_clients {
            steps.push("or list their units under [clients] in migd's settings".to_owned());
        } else if !self.has_own_hooks {
            let hooks = Path::new("/").join(packaged::DIR).join(packaged::DEFAULT_HOOKS);
            steps.push(format!("or stop migd's clients, such as DCGM, and save the layout: `-k {}`", hooks.display()));
        }
        steps.push(match self.command.verb {
            "apply" => format!("or stop the clients and wait for the rest: `{}`", self.migctl(&["--wait-idle=1h"])),
            _ => format!("or stop the clients with migctl: `{}`", self.migctl(&[])),
        });
        steps.join("\n")
    }

    /// Formats the migctl command. It saves the layout only if the drop-in would have.
    fn migctl(&self, extra: &[&str]) -> String {
        let saving: &[&str] = if self.request.persist { &[] } else { &["--no-persist"] };
        self.command.with(&[saving, extra].concat())
    }
}
