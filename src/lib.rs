//! The code behind `migd`, `migctl` and `mig-node-agent`.
//!
//! The stable interfaces are D-Bus, the command line and the files. Nothing here is a public Rust API.

#[doc(hidden)]
pub mod api;
#[doc(hidden)]
pub mod cli;
#[doc(hidden)]
pub mod config;
#[doc(hidden)]
pub mod gpu;
#[cfg(feature = "kubernetes")]
#[doc(hidden)]
pub mod kube;
#[doc(hidden)]
pub mod model;
#[doc(hidden)]
pub mod plan;
#[doc(hidden)]
pub mod host;
#[doc(hidden)]
pub mod store;
#[doc(hidden)]
pub mod engine;
