//! Reads and writes `selected.toml`, and the stand-in that the runtime folder has while `/etc` cannot be written.

use std::io::{self, ErrorKind};
use std::path::PathBuf;
use std::sync::PoisonError;

use super::atomic::{remove_file, replace_file, stage, sync_name};
use super::choice::Choice;
use super::error::StoreError;
use super::files::{Store, Version, Versioned, check_version, damage};
use crate::model::{Remedy, digest};

const CHOICE_HEADER: &str = "# Written by migd. Change it with `migctl apply` or `migctl forget`.\n";

impl Store {
    /// The saved choice, or its stand-in. `None` means that nothing is saved.
    pub fn choice(&self) -> Result<Option<Choice>, StoreError> {
        let path = &self.paths().choice;
        let remedy = Remedy::Forget { gpus: Vec::new() };
        let on_disk = self.read(path, &remedy)?;
        let stand_in = self.text(&self.stand_in_path());
        let stand_in = stand_in.filter(|text| text.starts_with(&stand_in_header(on_disk.as_deref())));
        let Some(text) = stand_in.or(on_disk) else { return Ok(None) };
        let mut parsed = self.parsed_choice.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some((_, choice)) = parsed.as_ref().filter(|(known, _)| *known == text) {
            return Ok(Some(choice.clone()));
        }
        let damaged = |error: toml::de::Error| damage(path, error.message(), &remedy);
        let Version { version } = toml::from_str(&text).map_err(damaged)?;
        check_version(path, version, Choice::VERSION, &remedy)?;
        let choice: Choice = toml::from_str(&text).map_err(damaged)?;
        *parsed = Some((text, choice.clone()));
        Ok(Some(choice))
    }

    /// Replaces `selected.toml`. `None` removes the file.
    pub(super) fn save_choice(&self, choice: Option<&Choice>) -> Result<(), StoreError> {
        self.refuse_later_choice()?;
        let path = &self.paths().choice;
        match choice {
            Some(choice) => choice_text(choice).and_then(|text| replace_file(&*self.disk, path, &text)),
            None => remove_file(&*self.disk, path),
        }
        .map_err(StoreError::writing(path))?;
        let stand_in = self.stand_in_path();
        if self.disk.read(&stand_in).is_ok() { self.unpublish(&stand_in) } else { Ok(()) }
    }

    /// Writes a stand-in, which is read in place of `selected.toml` for as long as that file stays as it is now.
    pub(super) fn save_stand_in(&self, choice: &Choice) -> Result<(), StoreError> {
        self.refuse_later_choice()?;
        let (path, header) = (self.stand_in_path(), stand_in_header(self.text(&self.paths().choice).as_deref()));
        let written = choice_text(choice).and_then(|text| replace_file(&*self.disk, &path, &(header + &text)));
        written.map_err(StoreError::writing(&path))
    }

    /// Fails if a later release wrote `selected.toml`. Such a file is never replaced or removed.
    pub fn refuse_later_choice(&self) -> Result<(), StoreError> {
        self.choice().err().filter(StoreError::is_later_version).map_or(Ok(()), Err)
    }

    /// Makes the saved choice durable. A process may have been killed between its rename and its sync.
    pub fn sync_choice(&self) -> Result<(), StoreError> {
        let path = &self.paths().choice;
        match sync_name(&*self.disk, path) {
            Err(error) if error.kind() == ErrorKind::NotFound => Ok(()),
            synced => synced.map_err(StoreError::writing(path)),
        }
    }

    /// Writes a choice beside its file and removes it again, to find a full or read-only disk in time.
    pub fn check_choice_writable(&self, choice: &Choice) -> Result<(), StoreError> {
        let path = &self.paths().choice;
        choice_text(choice)
            .and_then(|text| stage(&*self.disk, path, &text))
            .and_then(|staged| self.disk.remove(&staged))
            .map_err(StoreError::writing(path))
    }

    fn stand_in_path(&self) -> PathBuf {
        self.paths().runtime.join("selected.toml")
    }
}

/// The first line of a choice in the runtime folder, which ties it to the text of the file that it stands in for.
fn stand_in_header(on_disk: Option<&str>) -> String {
    format!("# Stands in for the saved choice whose digest is {}.\n", digest(&on_disk))
}

fn choice_text(body: &Choice) -> io::Result<String> {
    let text = toml::to_string(&Versioned::new(Choice::VERSION, body));
    Ok(format!("{CHOICE_HEADER}{}", text.map_err(io::Error::other)?))
}
