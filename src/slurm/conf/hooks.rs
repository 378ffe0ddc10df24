//! Whether `slurm.conf` has all that a node needs to make instances for jobs.

use std::path::Path;

use super::syntax::all_lines;
use super::text_file::{TextFile, folder};

/// The file that the package ships for `slurm.conf` to include.
const INCLUDED: &str = "/usr/share/migd/slurm-jobs.conf";
/// Each hook's key in `slurm.conf`, and its command under `migctl slurm`.
const HOOKS: [(&str, &str); 3] = [("Prolog", "prolog"), ("Epilog", "epilog"), ("TaskProlog", "task-prolog")];

/// `slurm.conf` with the files that it includes.
pub struct Hooks<'f> {
    pub files: &'f [TextFile],
    /// Whether Slurm runs every `Prolog=` and `Epilog=`, as from 24.05. Otherwise only the last of each counts.
    pub takes_several: bool,
}

impl Hooks<'_> {
    /// What is wrong, and what to write.
    pub fn mistake(&self) -> Option<String> {
        let missing: Vec<_> = HOOKS.into_iter().filter(|hook| !self.runs(*hook)).collect();
        if HOOKS.iter().all(|(key, _)| self.values(key).is_empty()) {
            return Some(format!("slurm.conf lacks the hooks that make instances for jobs; add `Include {INCLUDED}`"));
        }
        let unmet = missing.into_iter().map(|(key, command)| match self.values(key).last() {
            Some((script, _)) => {
                format!("{key}={script} does not call migd; add `{}` to it", call(command))
            }
            None => format!("slurm.conf has no {key}; add `{key}=/usr/share/migd/slurm-{command}`"),
        });
        let mistakes: Vec<String> = unmet.chain(self.replaced()).chain(self.lack_of_shards()).collect();
        (!mistakes.is_empty()).then(|| mistakes.join(". "))
    }

    /// Whether the prolog that makes the instances would run.
    pub fn has_prolog(&self) -> bool {
        self.runs(HOOKS[0])
    }

    /// Each value of a key, and whether it is the included file's.
    fn values(&self, key: &str) -> Vec<(&str, bool)> {
        let lines = all_lines(self.files).into_iter();
        lines.filter_map(|(file, line)| Some((line.value(key)?, file.path == Path::new(INCLUDED)))).collect()
    }

    fn counts_all(&self, key: &str) -> bool {
        self.takes_several && matches!(key, "Prolog" | "Epilog")
    }

    /// Whether a script that Slurm runs as this hook names the command, or the shipped script that calls it.
    fn runs(&self, (key, command): (&str, &str)) -> bool {
        let values = self.values(key);
        let patterns = values.iter().rev().take(if self.counts_all(key) { values.len() } else { 1 });
        let base = self.files.first().map_or(Path::new("/"), |main| folder(&main.path));
        let scripts = patterns.filter_map(|(pattern, _)| glob::glob(base.join(pattern).to_str()?).ok());
        let mut texts = scripts.flatten().flatten().filter_map(|script| TextFile::read(&script).ok()?);
        let calls = [format!("migctl slurm {command}"), format!("migd/slurm-{command}")];
        let is_call = |line: &str| !line.trim_start().starts_with('#') && calls.iter().any(|call| line.contains(call));
        texts.any(|script| script.text.lines().any(is_call))
    }

    /// The site's own settings that the included file overrides.
    fn replaced(&self) -> impl Iterator<Item = String> {
        HOOKS.into_iter().filter(|(key, _)| !self.counts_all(key)).filter_map(|(key, command)| {
            let [.., (own, false), (_, true)] = self.values(key)[..] else { return None };
            let call = call(command);
            Some(format!(
                "{INCLUDED} replaces {key}={own}; move that line below the Include, and add `{call}` to {own}"
            ))
        })
    }

    fn lack_of_shards(&self) -> Option<String> {
        let types = self.values("GresTypes").last().map_or("gpu", |(types, _)| types);
        let has_shard = types.split(',').any(|name| name.eq_ignore_ascii_case("shard"));
        (!has_shard).then(|| format!("slurm.conf does not know shards; write `GresTypes={types},shard`"))
    }
}

/// The line that a site's own script needs.
fn call(command: &str) -> String {
    format!("/usr/bin/migctl slurm {command} || exit")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_mistake_says_what_to_write() {
        let site = tempfile::tempdir().unwrap();
        std::fs::write(site.path().join("plain"), "# migctl slurm prolog\ntrue\n").unwrap();
        std::fs::write(site.path().join("calls"), "/usr/bin/migctl slurm task-prolog || exit\n").unwrap();
        let shipped = include_str!("../../../slurm/slurm-jobs.conf")
            .replace("/usr/share/migd/slurm-", concat!(env!("CARGO_MANIFEST_DIR"), "/slurm/slurm-"));
        let mistake = |text: &str, takes_several| {
            let main =
                TextFile { path: site.path().join("slurm.conf"), text: format!("GresTypes=gpu,shard\n{text}\n") };
            let included = text.contains("Include").then(|| TextFile { path: INCLUDED.into(), text: shipped.clone() });
            Hooks { files: &Vec::from_iter([main].into_iter().chain(included)), takes_several }.mistake()
        };
        for text in ["Include x", "Prolog=plain\nInclude x\nTaskProlog=cal*\nPrologFlags=Contain"] {
            assert_eq!(mistake(text, true), None);
        }
        for (text, words) in [
            ("", "add `Include /usr/share/migd/slurm-jobs.conf`"),
            ("Include x\nProlog=plain", "Prolog=plain does not call migd; add `/usr/bin/migctl slurm prolog || exit`"),
            ("Prolog=plain\nInclude x", "replaces Prolog=plain; move that line below the Include, and add"),
            ("TaskProlog=calls", "add `Epilog=/usr/share/migd/slurm-epilog`"),
            ("Include x\nGresTypes=gpu,nic", "write `GresTypes=gpu,nic,shard`"),
        ] {
            let found = mistake(text, false).unwrap_or_default();
            assert!(found.contains(words), "{text}: {found}");
        }
    }
}
