//! Shell completion. clap's scripts complete commands and flags, and ask `migctl complete` for profiles and names.

use std::collections::BTreeSet;
use std::time::Duration;

use clap::{ArgMatches, CommandFactory, FromArgMatches};
use clap_complete::Shell;

use super::args::{Cli, GlobalArgs};
use crate::model::{DeviceProfile, Fault, FaultKind, GpuStatus, Lease, Status};
use crate::terminal::reply::Reply;
use crate::terminal::session::Session;

/// How long a shell waits for the daemon.
const DEADLINE: Duration = Duration::from_secs(3);
/// The commands whose first operand is completed, each with that operand's id.
const OPERANDS: [(&str, &str); 6] = [
    ("run", "profile"),
    ("acquire", "profile"),
    ("release", "lease"),
    ("extend", "lease"),
    ("exec", "name"),
    ("env", "name"),
];
/// A word that is valid as each of those operands.
const STAND_IN: &str = "1g";

const BASH: &str = r#"
_migctl_operands() {
    local found
    if found=$(migctl complete -- "${COMP_LINE:0:COMP_POINT}" 2>/dev/null); then
        compopt +o default +o bashdefault 2>/dev/null
        COMPREPLY=()
        [[ -z $found ]] || mapfile -t COMPREPLY <<<"$found"
        # bash replaces only what follows the last colon of a word.
        [[ $COMP_WORDBREAKS != *:* ]] || COMPREPLY=("${COMPREPLY[@]##*:}")
    else
        _migctl "$@"
    fi
}
complete -F _migctl_operands -o bashdefault -o default migctl
"#;
const ZSH: &str = r#"_migctl() {
    local found
    if found=$(migctl complete -- "${words[1,CURRENT-1]} $PREFIX" 2>/dev/null); then
        compadd -- ${(f)found}
    else
        _migctl_flags "$@"
    fi
}

_migctl_flags() {"#;
const FISH: &str = r#"
function __fish_migctl_operands
    set -g __fish_migctl_found (migctl complete -- (commandline -cp | string collect) 2>/dev/null)
end
complete -c migctl -n __fish_migctl_operands -f -a '$__fish_migctl_found'
"#;

/// The name and the text of each shell's script.
pub fn scripts() -> [(&'static str, String); 3] {
    let of_clap = |shell: Shell| {
        let mut script = Vec::new();
        clap_complete::generate(shell, &mut Cli::command(), "migctl", &mut script);
        String::from_utf8_lossy(&script).into_owned()
    };
    [
        ("migctl.bash", of_clap(Shell::Bash) + BASH),
        ("_migctl", of_clap(Shell::Zsh).replacen("_migctl() {", ZSH, 1)),
        ("migctl.fish", of_clap(Shell::Fish) + FISH),
    ]
}

/// Prints the words that could end `line`, one on each line. Exits with 1 if its last word is no profile and no name.
pub async fn complete(session: &Session<'_>, line: &str) -> Reply {
    let Some((matches, word)) = at_operand(line) else { return Reply::new(&(), "").code(1) };
    let status = tokio::time::timeout(DEADLINE, read_status(session, &matches)).await;
    let (head, known) = match (status, matches.subcommand_name()) {
        (Ok(Ok(status)), Some("run" | "acquire")) => {
            (word.trim_end_matches(|letter| letter != ','), status.gpus.iter().flat_map(profiles).collect())
        }
        (Ok(Ok(status)), Some(command)) => ("", names(&status, command)),
        _ => ("", BTreeSet::new()),
    };
    // bash puts a word on the command line unquoted.
    let is_plain = |word: &str| word.chars().all(|it| it.is_ascii_alphanumeric() || "._+-:,".contains(it));
    let found = known.iter().map(|known| format!("{head}{known}"));
    let found: Vec<String> = found.filter(|found| found.starts_with(&word) && is_plain(found)).collect();
    Reply::new(&found, found.join("\n"))
}

/// The parsed line and its unfinished word, if that is one of the `OPERANDS`. The line is split, and never expanded.
fn at_operand(line: &str) -> Option<(ArgMatches, String)> {
    let mut words = shlex::split(line)?;
    let word = if line.ends_with(char::is_whitespace) { String::new() } else { words.pop()? };
    let parse = |words: &[String]| Cli::command().ignore_errors(true).try_get_matches_from(words).ok();
    let has_operand = |matches: &ArgMatches| {
        OPERANDS.iter().any(|(command, id)| matches.subcommand_matches(command).is_some_and(|it| it.contains_id(id)))
    };
    let before = parse(&words)?;
    words.push(STAND_IN.to_owned());
    let after = parse(&words)?;
    (!word.starts_with('-') && !has_operand(&before) && has_operand(&after)).then_some((after, word))
}

/// The status of the host that the line's own flags name.
async fn read_status(session: &Session<'_>, matches: &ArgMatches) -> Result<Status, Fault> {
    let global =
        GlobalArgs::from_arg_matches(matches).map_err(|error| Fault::new(FaultKind::InvalidArgs, error.to_string()))?;
    session.connect(&global.endpoint()?).await?.status().await
}

/// What a GPU's pool can give to a user. A pool that serves Slurm gives nothing.
fn profiles(GpuStatus { gpu, on_demand, slurm_shard, .. }: &GpuStatus) -> Vec<String> {
    let mig = gpu.mig.as_ref().filter(|mig| mig.enabled || gpu.is_off_for_leases);
    let instances = mig.iter().flat_map(|mig| &mig.profiles).map(|profile| profile.name.to_string());
    let whole = mig.is_none_or(|mig| !mig.mode_needs_reset).then(|| DeviceProfile::Whole.to_string());
    instances.chain(whole).filter(|_| *on_demand && slurm_shard.is_none()).collect()
}

/// The names that a command takes from this user, and the ids of what has no name.
fn names(status: &Status, command: &str) -> BTreeSet<String> {
    let own = rustix::process::getuid();
    let is_own = |uid: u32| own.is_root() || uid == own.as_raw();
    let called = |name: &Option<String>, id: u64| name.clone().unwrap_or(id.to_string());
    let is_usable = |lease: &&Lease| is_own(lease.uid) && !lease.has_ended();
    let leases = status.leases.leases.iter().filter(is_usable).map(|lease| called(&lease.name, lease.id));
    let waiting = status.leases.waiting.iter().filter(|request| command == "release" && is_own(request.uid));
    let instances = status.names.iter().filter(|_| matches!(command, "exec" | "env"));
    leases.chain(waiting.map(|it| called(&it.name, it.id))).chain(instances.map(|it| it.name.clone())).collect()
}
