//! What migctl and the nvidia-mig-parted drop-in share: following a job, and turning model values into text.

pub mod gpu_list;
pub mod job;
pub mod layout_file;
pub mod password;
pub mod progress;
pub mod question;
pub mod reply;
pub mod screen;
pub mod session;
pub mod view;
