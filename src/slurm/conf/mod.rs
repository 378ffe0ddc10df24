//! Reads and edits `slurm.conf`, `gres.conf` and slurmd's options.

pub mod devices;
pub mod files;
pub mod gres_conf;
pub mod hooks;
pub mod node_line;
pub mod syntax;
pub mod text_file;
