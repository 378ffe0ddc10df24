//! How it all looks: maps, widths, colour, pipes, JSON and the generated manual.

use std::fs::{self, File};
use std::process::Stdio;

use crate::harness::{Daemon, MIGCTL, Ran, Simulated, Target, plain};
use crate::support::Sim;

const READERS: [&str; 8] =
    ["status", "layouts", "profiles", "history", "wait", "plan all-1g", "plan --all", "assert all-balanced"];

fn commands() -> Vec<String> {
    let help = Ran::from(plain(MIGCTL).arg("-h").output().unwrap()).exits(0).out;
    let rows = help.lines().skip_while(|line| *line != "Commands:").skip(1).take_while(|line| !line.is_empty());
    let names = rows.filter_map(|row| row.strip_prefix("  ")?.split(' ').next());
    names.filter(|name| !["", "help"].contains(name)).map(str::to_owned).collect()
}

#[test]
fn a_map_tells_every_fate_apart_without_colour_and_folds_equal_gpus() {
    let sim = Sim::new("4xH100-80GB");
    sim.ctl("mode all on");
    for instance in ["1g.10gb at=0", "1g.10gb at=1", "2g.20gb at=2", "3g.40gb at=4"] {
        sim.ctl(&format!("create all {instance}"));
    }
    sim.ctl("busy 3 at=4");
    sim.ctl("busy 3 at=0");
    sim.run("plan 3g,2g:2").exits(0).prints("Blocker   PID 4000000").prints(
        "\
GPU 0-2  NVIDIA H100 80GB HBM3
  now  |-1g.10gb|-1g.10gb|=2g.20gb         |=3g.40gb                           |
  plan |+2g.20gb         |=2g.20gb         |=3g.40gb                           |
GPU 3  NVIDIA H100 80GB HBM3
  now  |!1g.10gb|-1g.10gb|=2g.20gb         |*3g.40gb                           |
  plan |+2g.20gb         |=2g.20gb         |*3g.40gb                           |
       = kept   + new   - removed   * busy
       ! busy and in the way
",
    );
}

#[test]
fn status_lists_each_device_with_its_users() {
    let sim = Sim::new("H100-80GB");
    sim.run("apply 1c.3g.40gb:3").exits(0);
    sim.ctl("busy 0 at=4 pid=4000123");
    let instance = &sim.run("status --json").json()["gpus"][0]["mig"]["instances"][0];
    let compute = &instance["compute"][2];
    let text = sim.run("status").exits(0).prints("|*3g.40gb (1c+1c+1c)").prints("* PID 4000123").out;
    let row = text.lines().find(|row| row.ends_with(compute["uuid"].as_str().unwrap())).unwrap();
    let cells: Vec<&str> = row.split_whitespace().collect();
    assert_eq!(cells[..4], ["1c.3g.40gb", "4-7", &compute["sms"].to_string(), &instance["memory_mib"].to_string()]);
}

#[test]
fn everything_fits_80_columns_on_every_board() {
    let host = Simulated::new("A30,2xA100,H100-NVL,B200,GB200,RTX-PRO-6000");
    let mut lines = vec!["apply all-balanced".to_owned(), "--help".to_owned()];
    lines.extend(READERS.map(str::to_owned));
    lines.extend(commands().iter().map(|name| format!("{name} --help")));
    for line in lines {
        let out = host.run(&line).exits(0).out;
        assert_eq!(out.lines().find(|row| row.chars().count() > 80), None, "{line}");
        assert!(!out.contains('\x1b'), "{line} coloured a pipe");
    }
}

#[test]
fn the_history_has_all_of_a_long_layout_name() {
    let host = Simulated::new("A100");
    host.run("apply 3g.40gb:1,2g.20gb:1,1g.10gb:2").exits(0);
    let name = host.run("history --json").json()["jobs"][0]["layout"].as_str().unwrap().to_owned();
    assert!(name.len() > 18, "{name}");
    host.run("history").prints(&name);
}

#[test]
fn json_is_one_object_for_every_command_and_every_failure() {
    let host = Simulated::new("A30-24GB");
    for line in ["apply all-balanced", "doctor", "reset-failed", "forget"].iter().chain(&READERS) {
        let ran = host.run(&format!("{line} --json")).exits(0);
        ran.json();
        assert_eq!(ran.err, "", "{line}");
    }
    for line in ["apply", "apply nonesuch", "apply --reboot=soon", "apply -f absent.yaml", "aply", "cancel", ""] {
        let refusal = host.run(&format!("{line} --json")).exits(2).json();
        assert_eq!(refusal["result"], "refused", "{line}");
        assert!(refusal["error"]["kind"].is_string() && refusal["error"]["message"].is_string(), "{refusal}");
    }
}

#[test]
fn a_terminal_gets_colour_unless_no_color_is_set() {
    let host = Simulated::new("A30-24GB");
    let on_terminal = |prefix: &str| {
        let line = format!("{prefix} \"$MIGCTL\" --simulate {} plan all-1g", host.spec);
        let mut script = plain("script");
        script.args(["-qec", &line, "/dev/null"]).env("XDG_STATE_HOME", host.home.path());
        script.envs([("TERM", "xterm"), ("SHELL", "/bin/sh"), ("MIGCTL", MIGCTL)]);
        Ran::from(script.output().unwrap()).exits(0).prints("1g.6gb").out
    };
    let coloured = on_terminal("");
    assert!(coloured.contains("\x1b[32m") && !coloured.contains("u001b"), "{coloured}");
    assert!(!on_terminal("NO_COLOR=1").contains('\x1b'));
}

#[test]
fn a_closed_pipe_is_quiet_and_a_full_disk_is_not() {
    let host = Simulated::new("A30-24GB");
    let closed = || Stdio::from(std::io::pipe().unwrap().1);
    Ran::from(host.command("apply all-1g").stdout(closed()).stderr(closed()).output().unwrap()).exits(0);
    assert_eq!(Ran::from(host.command("status").stdout(closed()).output().unwrap()).exits(0).err, "");
    host.run("assert all-1g").exits(0);
    let full = File::create("/dev/full").unwrap();
    Ran::from(host.command("status").stdout(full).output().unwrap()).exits(2).complains("No space left");
}

#[test]
fn foreign_text_cannot_steer_the_terminal() {
    let sim = Sim::new("A30-24GB");
    sim.ctl(r#"gpu 0 name="Odd\u001b[2J""#);
    for line in ["status", "profiles", "plan all-1g", "apply all-1g"] {
        let ran = sim.run(line).exits(0).prints(r"Odd\u{1b}[2J");
        assert!(!ran.out.contains('\x1b') && !ran.err.contains('\x1b'), "{line}");
    }
    assert!(!sim.run("apply -f a\x1b[2J.yaml").exits(2).err.contains('\x1b'));
}

#[test]
fn a_name_cannot_steer_the_terminal_or_the_log_and_json_keeps_its_value() {
    const NAME: &str = "a\u{202e}b\x1b[2J";
    let is_inert = |text: &str| !text.contains(['\x1b', '\u{202e}']);
    let sim = Sim::new("H100");
    sim.ctl(&format!("gpu 0 name={NAME}"));
    let folder = sim.root().join("etc/migd/layouts.d");
    fs::create_dir(&folder).unwrap();
    fs::write(folder.join(format!("{NAME}.yaml")), "mig-configs: [").unwrap();
    // The boot job logs that this does not fit, with the GPU's name.
    fs::write(sim.root().join("etc/migd/config.toml"), "layout = '7g:2'").unwrap();
    let log = sim.root().join("log");
    let host = Daemon::logging_to(sim, File::create(&log).unwrap().into());

    for line in ["layouts", "status", "apply 7g", "history", "plan --all", "doctor", "top", "report"] {
        for flag in ["", "--json"] {
            let ran = host.run(&format!("{line} {flag}"));
            assert!(!ran.out.is_empty() && is_inert(&ran.out) && is_inert(&ran.err), "{line} {flag}: {ran:?}");
        }
    }
    assert_eq!(host.run("status --json").json()["gpus"][0]["name"], NAME);
    assert!(is_inert(&host.run(&format!("status {NAME}")).exits(2).err));
    let log = fs::read_to_string(log).unwrap();
    assert!(is_inert(&log) && log.contains(r"GPU 0 (a\u{202e}b\u{1b}[2J"), "{log}");
}

#[test]
fn every_command_has_examples_a_man_page_and_completions() {
    let folder = tempfile::tempdir().unwrap();
    Ran::from(plain(MIGCTL).arg("generate-docs").arg(folder.path()).output().unwrap()).exits(0);
    let read = |path: &str| fs::read_to_string(folder.path().join(path)).unwrap();
    let completions = ["migctl.bash", "_migctl", "migctl.fish"].map(|name| read(&format!("completions/{name}")));
    let manual = include_str!("../../docs/reference/migctl.md");
    let names = commands();
    assert!(names.len() >= 17, "{names:?}");
    for name in names {
        assert!(read(&format!("man/migctl-{name}.1")).contains(".SH EXAMPLES"), "{name} has no example");
        assert!(completions.iter().all(|script| script.contains(&name)), "{name} is not completed");
        assert!(manual.contains(&format!("`{name}")), "{name} is not in docs/reference/migctl.md");
    }
    for (name, synopsis) in [("run", "<PROFILE> [\\-\\- <COMMAND>"), ("selftest", "\\-\\-gpu <GPUS>")] {
        let page = read(&format!("man/migctl-{name}.1"));
        assert!(page.split(".SH DESCRIPTION").next().unwrap().contains(synopsis), "{page}");
    }
    assert!(read("man/migctl.1").contains("EXIT STATUS"));
    assert!(!folder.path().join("man/migctl-generate-docs.1").exists());
}
