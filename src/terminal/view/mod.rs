//! Model values as text for people. Maps and tables fit 80 columns, and colour never carries meaning alone.

pub mod accounting;
pub mod doctor;
pub mod job;
pub mod layouts;
pub mod leases;
mod map;
mod names;
pub mod plan;
pub mod profiles;
pub mod selftest;
pub mod status;
mod table;
pub mod text;
pub mod usage;
