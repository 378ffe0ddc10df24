//! Man pages and shell completions, for packages.

use std::path::Path;
use std::{fs, io};

use clap::CommandFactory;
use clap_complete::Shell;

use super::args::Cli;
use super::reply::Reply;
use crate::model::{Fault, FaultKind};

pub fn generate(dir: &Path) -> Result<Reply, Fault> {
    write_all(dir).map_err(|error| Fault::new(FaultKind::Storage, error.to_string()).within(dir.display()))?;
    Ok(Reply::new(&serde_json::json!({ "result": "done" }), ""))
}

fn write_all(dir: &Path) -> io::Result<()> {
    let (man, completions) = (dir.join("man"), dir.join("completions"));
    fs::create_dir_all(&man)?;
    fs::create_dir_all(&completions)?;
    clap_mangen::generate_to(Cli::command(), &man)?;
    for shell in [Shell::Bash, Shell::Zsh, Shell::Fish] {
        clap_complete::generate_to(shell, &mut Cli::command(), "migctl", &completions)?;
    }
    Ok(())
}
