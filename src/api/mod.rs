//! The D-Bus contract, and the one trait that every client uses.

mod client;

pub use client::*;
