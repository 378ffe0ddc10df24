//! The D-Bus contract, and the one trait that every client uses.

mod arguments;
mod client;
mod error;
mod label;
mod lease;
mod link;
mod names;
mod options;
mod proxy;
mod remote;
mod selftest;

pub use arguments::{CallOptions, Strings};
pub use client::*;
pub use error::BusError;
pub use label::check_label;
pub use lease::{check_lease_word, decode_lease};
pub use names::*;
pub use options::{Options, decode_gpus, decode_options, decode_plan_each};
pub use remote::Remote;
pub use selftest::decode_selftest;
