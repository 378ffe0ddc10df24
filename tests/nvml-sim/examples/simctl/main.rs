//! Sets up, steers and inspects the simulated machine. See `tests/nvml-sim/README.md`.

mod edits;
mod kernel;
mod options;
mod usage;

use std::os::unix::process::CommandExt;
use std::process::{Command, ExitCode};
use std::time::{Duration, Instant};

use nvml_sim::machine::{BOARDS, Machine, Store};
use options::Options;
use usage::{Result, USAGE};

fn main() -> ExitCode {
    let arguments: Vec<String> = std::env::args().skip(1).collect();
    match dispatch(&arguments.iter().map(String::as_str).collect::<Vec<_>>()) {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("simctl: {error}");
            ExitCode::FAILURE
        }
    }
}

fn dispatch(arguments: &[&str]) -> Result<()> {
    let program = std::env::current_exe()?;
    let store = nvml_sim::store(&program);
    let state = nvml_sim::state_path(&program);
    match arguments {
        [] | ["-h" | "--help"] => println!("{USAGE}"),
        ["boards"] => BOARDS.iter().for_each(|board| println!("{}", board.key)),
        ["caps"] => kernel::write_caps(&nvml_sim::driver_root(&program))?,
        ["init", spec, pairs @ ..] => {
            let mut machine = Machine::new(spec)?;
            machine.host = Options::parse(pairs)?.over(&machine.host)?;
            store.install(machine, |_| false)?;
        }
        _ if !state.exists() => return Err(format!("no machine in {}; run `simctl init SPEC`", state.display()).into()),
        ["show"] => println!("{}", serde_json::to_string_pretty(&store.update(|machine| machine.clone())?)?),
        ["pci", folder] => store.read(|machine| kernel::write_pci(folder.as_ref(), &machine.gpus))??,
        ["modules", folder] => store.read(|machine| kernel::write_modules(folder.as_ref(), &machine.host))??,
        ["log"] => println!("{}", serde_json::to_string_pretty(&store.log()?)?),
        ["wait-paused"] => wait_paused(&store, 30.0)?,
        ["wait-paused", seconds] => wait_paused(&store, seconds.parse()?)?,
        ["run", gpus, rest @ ..] => run(&store, gpus, rest)?,
        _ => all_or_nothing(&store, |machine| edits::edit(machine, arguments))?,
    }
    if matches!(arguments, ["init" | "caps" | "add" | "remove" | "gpu", ..]) && state.exists() {
        store.read(|machine| kernel::list_gpus(&nvml_sim::driver_root(&program), &machine.gpus))??;
    }
    Ok(())
}

fn all_or_nothing<T>(store: &Store, edit: impl FnOnce(&mut Machine) -> Result<T>) -> Result<T> {
    store.update(|machine| {
        let before = machine.clone();
        edit(machine).inspect_err(|_| *machine = before)
    })?
}

fn wait_paused(store: &Store, seconds: f64) -> Result<()> {
    let started = Instant::now();
    while store.read(|machine| machine.paused.is_none())? {
        if started.elapsed().as_secs_f64() > seconds {
            return Err(format!("no call paused or hung within {seconds} s").into());
        }
        std::thread::sleep(Duration::from_millis(5));
    }
    Ok(())
}

/// Becomes a command that uses the GPUs for as long as it lives.
fn run(store: &Store, gpus: &str, arguments: &[&str]) -> Result<()> {
    let (pairs, command) = match arguments.iter().position(|argument| *argument == "--") {
        Some(dashes) => (&arguments[..dashes], &arguments[dashes + 1..]),
        None => (arguments, &["sleep", "infinity"][..]),
    };
    let (program, command) = command.split_first().ok_or(USAGE)?;
    let lease = all_or_nothing(store, |machine| {
        let id = machine.new_lease();
        for index in edits::select(machine, gpus)? {
            edits::add_user(machine, index, Options::parse(pairs)?, std::process::id())?.lease = Some(id);
        }
        Ok(store.lease(id)?.ok_or("the machine is not on disk")?)
    })?;
    // As standard input, the lease stays open across the exec.
    Err(Command::new(program).args(command).stdin(lease).exec().into())
}
