//! Man pages and shell completions, for packages.

use std::path::Path;
use std::{fs, io};

use clap::{Command, CommandFactory};
use clap_mangen::Man;
use clap_mangen::roff::{Roff, roman};

use super::args::Cli;
use super::completion;
use crate::model::{Fault, FaultKind};
use crate::terminal::reply::Reply;

pub fn generate(dir: &Path) -> Result<Reply, Fault> {
    write_all(dir).map_err(|error| Fault::new(FaultKind::Storage, error.to_string()).within(dir.display()))?;
    Ok(Reply::done(""))
}

fn write_all(dir: &Path) -> io::Result<()> {
    let (man, completions) = (dir.join("man"), dir.join("completions"));
    fs::create_dir_all(&man)?;
    fs::create_dir_all(&completions)?;
    let mut migctl = Cli::command().disable_help_subcommand(true);
    migctl.build();
    write_pages(&migctl, &man)?;
    completion::scripts().into_iter().try_for_each(|(name, script)| fs::write(completions.join(name), script))
}

fn write_pages(command: &Command, dir: &Path) -> io::Result<()> {
    write_page(command, dir)?;
    command.get_subcommands().filter(|command| !command.is_hide_set()).try_for_each(|it| write_pages(it, dir))
}

/// Writes one man page. The text after the options becomes sections of its own, because `man` would reflow its columns.
fn write_page(command: &Command, dir: &Path) -> io::Result<()> {
    let appendix = command.get_after_long_help().or(command.get_after_help()).map(ToString::to_string);
    let mut sections = Roff::new();
    for line in appendix.unwrap_or_default().lines().filter(|line| !line.is_empty()) {
        match line.strip_prefix("  ") {
            Some(row) => sections.text([roman(row)]),
            None => sections.control("SH", [line.trim_end_matches(':').to_uppercase().as_str()]).control("nf", []),
        };
    }
    // The synopsis that the page would get by itself shows no option's value.
    let usage = command.clone().render_usage().to_string().replace("Usage: ", "");
    let page = Man::new(command.clone().override_usage(usage).after_help(None).after_long_help(None))
        .source(concat!("migd ", env!("CARGO_PKG_VERSION")));
    let mut file = fs::File::create(dir.join(page.get_filename()))?;
    page.render(&mut file)?;
    sections.to_writer(&mut file)
}
