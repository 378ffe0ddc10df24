//! What users of nvidia-mig-parted rely on: its commands under its name and under migctl's, and a way to move over.

mod checkpoint;
mod commands;
mod device_filter;
mod drop_in;
mod export;
mod flags;
mod hook_file;
mod hooks;
mod migrate;
mod packaged;
mod snapshot;

pub use commands::Command;
pub use drop_in::{is_called, run};
pub use hooks::Hooks;
