//! The generated completion script, in bash.

use std::path::Path;

use crate::harness::{MIGCTL, Ran, Simulated, Target, plain};

/// Calls the function that the script has registered, with the variables that readline sets.
const PRESS_TAB: &str = r#"
source completions/migctl.bash
COMP_LINE=$1 COMP_POINT=${#1}
read -ra COMP_WORDS <<<"$1"
[[ $1 != *' ' ]] || COMP_WORDS+=('')
COMP_CWORD=$((${#COMP_WORDS[@]} - 1))
[[ $(complete -p migctl) =~ -F\ ([^ ]+) ]]
"${BASH_REMATCH[1]}" migctl "${COMP_WORDS[-1]}" "${COMP_WORDS[-2]}"
echo "${COMPREPLY[*]}"
"#;

fn completed(host: &Simulated, words: &str) -> String {
    let path = format!("{}:/usr/bin:/bin", Path::new(MIGCTL).parent().unwrap().display());
    let mut bash = plain("bash");
    bash.args(["-c", PRESS_TAB, "bash", &format!("migctl --simulate {} {words}", host.spec)]);
    bash.current_dir(host.home.path()).env("PATH", path).env("XDG_STATE_HOME", host.home.path());
    let ran = Ran::from(bash.output().unwrap()).exits(0);
    assert_eq!(ran.err, "");
    ran.out.trim_end().to_owned()
}

fn host(spec: &'static str) -> Simulated {
    let host = Simulated::new(spec);
    host.run(&format!("generate-docs {}", host.home.path().display())).exits(0);
    host
}

#[test]
fn bash_completes_what_the_pools_give_and_the_names_that_exist() {
    let host = host("2xH100");
    assert_eq!(completed(&host, "run "), "");
    let layout = "mig-configs: {lab: [{devices: [0], mig-enabled: true, on-demand: true}, \
                  {devices: [1], mig-enabled: true, mig-instances: [{profile: 3g, name: chat}]}]}";
    host.feed("apply -f -", layout).exits(0);
    host.run("acquire 1g --name infer").exits(0);
    host.run("acquire 1g").exits(0);
    for (words, expected) in [
        ("run ", "1g.10gb 1g.10gb+me 1g.20gb 2g.20gb 3g.40gb 4g.40gb 7g.80gb gpu"),
        ("acquire --wait 10m --name=x g", "gpu"),
        ("run 3g,2", "3g,2g.20gb"),
        ("run 1g:2,3", "2,3g.40gb"),
        ("release ", "2 infer"),
        ("extend i", "infer"),
        ("exec ", "2 chat infer"),
        ("env c", "chat"),
        ("release --f", "--force"),
        ("exte", "extend"),
    ] {
        assert_eq!(completed(&host, words), expected, "{words}");
    }
    for words in ["run --name ", "run 1g ", "run 1g -- ", "extend infer "] {
        assert!(!completed(&host, words).split(' ').any(|word| ["gpu", "infer"].contains(&word)), "{words}");
    }
}

#[test]
fn an_ampere_pool_offers_no_whole_gpu_and_nothing_on_the_line_is_run() {
    let host = host("A30");
    host.run("apply all-on-demand").exits(0);
    assert_eq!((completed(&host, "run 4"), completed(&host, "run g")), ("4g.24gb".into(), String::new()));
    for words in ["run $(touch${IFS}ran),", "release `touch${IFS}ran`", "run *,", "run '1g;touch ran;,'"] {
        assert_eq!(completed(&host, words), "", "{words}");
    }
    assert!(!host.home.path().join("ran").exists());
}

#[test]
fn a_pool_that_serves_slurm_offers_nothing() {
    let host = host("2xH100");
    let layout = "mig-configs: {lab: [{devices: [0], mig-enabled: true, on-demand: true, slurm-shard: 1g.10gb}, \
                  {devices: [1], mig-enabled: false, on-demand: true}]}";
    host.feed("apply --force -f -", layout).exits(0);
    assert_eq!(completed(&host, "run "), "gpu");
}
