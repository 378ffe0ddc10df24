//! The client's side of the calls that only read.
//!
//! The calls that change something are not here. Whether polkit may prompt for them is decided at run time, and
//! `zbus::proxy` fixes that flag for each method, so they go through `Link::change`.

use std::collections::HashMap;

use zbus::Variant;

type Options<'a> = HashMap<&'a str, Variant<'a>>;

/// Each method returns JSON.
#[zbus::proxy(interface = "org.nvidia.Mig1", default_service = "org.nvidia.Mig1")]
pub trait Manager {
    fn status(&self) -> zbus::Result<String>;
    fn usage(&self) -> zbus::Result<String>;
    fn wait(&self, timeout_usec: u64) -> zbus::Result<String>;
    fn wait_serving(&self, timeout_usec: u64) -> zbus::Result<String>;
    fn plan(&self, layout: &str, options: Options<'_>) -> zbus::Result<String>;
    fn plan_each(&self, layouts: &[String], options: Options<'_>) -> zbus::Result<String>;
    fn plan_self_test(&self, gpus: Vec<String>, options: Options<'_>) -> zbus::Result<String>;
    fn list_layouts(&self) -> zbus::Result<String>;
    fn list_leases(&self) -> zbus::Result<String>;
    fn accounting(&self, since_usec: u64, until_usec: u64) -> zbus::Result<String>;
    fn history(&self) -> zbus::Result<String>;
    fn doctor(&self) -> zbus::Result<String>;
    fn settings(&self) -> zbus::Result<String>;

    #[zbus(property(emits_changed_signal = "const"))]
    fn version(&self) -> zbus::Result<String>;
}
