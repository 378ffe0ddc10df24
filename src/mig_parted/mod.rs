//! Compatibility with nvidia-mig-parted: its commands, under its own name and under migctl's, and `migctl migrate`.

mod advice;
mod checkpoint;
mod commands;
mod device_filter;
mod drop_in;
mod export;
mod flags;
mod hook_file;
mod hook_output;
mod hooks;
mod migrate;
mod packaged;
mod snapshot;

pub use commands::Command;
pub use drop_in::{is_called, run};
pub use hooks::Hooks;
