//! The link to the stand-in kernel module of a guest, which is in `tests/guest/module`.

use std::fs::File;
use std::io::Write;
use std::path::Path;

use crate::caller::state_path;
use crate::machine::code::{self, Code};

const CONTROL: &str = "/proc/driver/nvml-sim";

/// The module's control file. While it is open the module cannot be removed, as with a real NVML session.
pub struct Module(File);

impl Module {
    /// Opens the module if `needs-module` lies beside the state of `file`, which is the library or a tool.
    pub fn open(file: &Path) -> Result<Option<Self>, Code> {
        if !state_path(file).with_file_name("needs-module").exists() {
            return Ok(None);
        }
        File::options().write(true).open(CONTROL).map(|file| Some(Self(file))).map_err(|_| code::DRIVER_NOT_LOADED)
    }

    /// Has the module add or remove the `access` file of an instance.
    pub fn show_files(&self, gpu_minor: u32, gi: u32, ci: Option<u32>, exists: bool) {
        let order = format!("{} {gpu_minor} {gi} {}\n", if exists { '+' } else { '-' }, ci.map_or(-1, i64::from));
        if let Err(error) = (&self.0).write_all(order.as_bytes()) {
            eprintln!("nvml-sim: cannot write to {CONTROL}: {error}");
        }
    }
}
