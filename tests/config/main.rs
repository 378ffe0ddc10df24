//! Layout files, inline layouts and settings, from text to model values.

mod folder;
mod last_good;
mod limits;
mod mistakes;
mod properties;
mod settings;
mod spellings;
mod unread;

use migd::config::Document;
use migd::model::{Counts, Layout};

const DGX: &str = include_str!("../fixtures/dgx-configmap.yaml");

fn only(text: &str) -> Layout {
    Document::parse("f", text).and_then(|document| document.only()).unwrap_or_else(|fault| panic!("{fault}\n{text}"))
}

/// The first thing wrong with a file.
fn mistake(text: &str) -> String {
    let checked =
        Document::parse("f", text).and_then(|file| file.layouts().try_for_each(|(_, layout)| layout.map(drop)));
    checked.expect_err(text).message
}

/// A file whose layout `a` is one entry in flow style.
fn with_entry(entry: &str) -> String {
    format!("mig-configs:\n  a:\n  - {{{entry}}}\n")
}

/// A folder like `/etc/migd` with these files.
fn folder_of(files: &[(&str, &str)]) -> tempfile::TempDir {
    let dir = tempfile::tempdir().unwrap();
    for (name, text) in files {
        let path = dir.path().join(name);
        std::fs::create_dir_all(path.parent().unwrap()).unwrap();
        std::fs::write(path, text).unwrap();
    }
    dir
}

fn counts(pairs: &[(&str, u32)]) -> Counts {
    pairs.iter().map(|(profile, count)| (profile.parse().unwrap(), *count)).collect()
}

fn indented(text: &str, spaces: usize) -> String {
    text.lines().map(|line| format!("{:spaces$}{line}\n", "")).collect()
}
