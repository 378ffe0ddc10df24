//! The agent's loop, and the steps that take a node to its layout.

pub mod agent;
pub mod change;
pub mod close;
pub mod confirm;
pub mod decide;
pub mod drain;
pub mod monitor;
pub mod passes;
pub mod publish;
pub mod pursue;
pub mod reboot;
pub mod reopen;
pub mod retry;
pub mod verdict;
