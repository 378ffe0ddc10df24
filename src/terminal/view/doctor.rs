//! The doctor's findings.

use console::{Term, style};

use super::text;
use crate::model::{Finding, Severity};

const INDENT: usize = 9;

pub fn findings(findings: &[Finding]) -> String {
    let mut out = String::new();
    for finding in findings {
        let severity = match finding.severity {
            Severity::Ok => style(finding.severity).green(),
            Severity::Warning | Severity::Unknown => style(finding.severity).yellow().bold(),
            Severity::Error => style(finding.severity).red().bold(),
        };
        let mut body = format!("{}: {}", style(text::line(&finding.check)).bold(), text::lines(&finding.message));
        body.extend(
            finding.remedy.iter().map(|remedy| format!("\n{} {}", style("Remedy:").cyan(), text::lines(remedy))),
        );
        out += &format!("{severity:INDENT$}{}\n", text::hang(&body, INDENT, &Term::stdout()));
    }
    let total = |severity: Severity| {
        text::count(findings.iter().filter(|finding| finding.severity == severity).count(), severity.into_str())
    };
    format!("{out}\n{}, {}.", total(Severity::Error), total(Severity::Warning))
}
