//! A command's whole output. It is printed in one place, so that `--json` gives exactly one object.

use std::io::{self, Write};
use std::process::ExitCode;

use console::{Term, colors_enabled, colors_enabled_stderr, style};
use serde::Serialize;
use serde_json::json;

use super::view::text;
use crate::model::{Fault, FaultKind, JobResult};

/// The GPUs differ from what was asked about, or the host is not healthy.
pub const EXIT_DIFFERS: u8 = 1;

/// A command's output as JSON and as text, its messages and its exit code.
pub struct Reply {
    json: serde_json::Result<String>,
    text: String,
    /// For standard error. `--json` leaves them out, since the object holds the same.
    messages: Vec<String>,
    code: u8,
}

impl Reply {
    pub fn new(json: &impl Serialize, text: impl Into<String>) -> Self {
        Self { json: serde_json::to_string_pretty(json), text: text.into(), messages: Vec::new(), code: 0 }
    }

    /// A command that succeeded, and has no other result.
    pub fn done(text: impl Into<String>) -> Self {
        Self::new(&json!({ "result": "done" }), text)
    }

    /// A command that stopped before it changed anything. The object reads like a refused job.
    pub fn failure(fault: &Fault) -> Self {
        Self::new(&json!({ "result": JobResult::Refused, "changed": false, "error": fault }), "").fault(fault)
    }

    pub fn code(self, code: u8) -> Self {
        Self { code, ..self }
    }

    pub fn fault(self, fault: &Fault) -> Self {
        self.error(&fault.message).code(fault.kind.exit_code())
    }

    pub fn error(mut self, message: impl AsRef<str>) -> Self {
        self.messages.push(error_line(message.as_ref()));
        self
    }

    pub fn warnings(mut self, warnings: &[String]) -> Self {
        let label = style("warning:").for_stderr().yellow().bold();
        self.messages.extend(warnings.iter().map(|warning| format!("{label} {}", message(warning, "warning: "))));
        self
    }

    pub fn send(self, json: bool) -> ExitCode {
        let output = if json { self.json.map_err(io::Error::from) } else { Ok(self.text) };
        let written = output.and_then(|output| match output.trim_end_matches('\n') {
            "" => Ok(()),
            output => io::stdout().write_all((text::for_terminal(output, colors_enabled()) + "\n").as_bytes()),
        });
        if !json {
            self.messages.iter().for_each(|message| tell(message));
        }
        match written {
            // A reader such as `head` may leave early.
            Err(error) if error.kind() != io::ErrorKind::BrokenPipe => {
                tell(&error_line(&format!("cannot write to standard output: {error}")));
                ExitCode::from(if self.code == 0 { FaultKind::Storage.exit_code() } else { self.code })
            }
            _ => ExitCode::from(self.code),
        }
    }
}

/// Writes a line to standard error at once. A job must go on even if nobody reads it.
pub fn tell(line: &str) {
    let _ = writeln!(io::stderr(), "{}", text::for_terminal(line, colors_enabled_stderr()));
}

fn error_line(text: &str) -> String {
    format!("{} {}", style("error:").for_stderr().red().bold(), message(text, "error: "))
}

fn message(text: &str, label: &str) -> String {
    text::hang(&text::lines(text), label.len(), &Term::stderr())
}
