//! Flags, and the variables of the GPU Operator's MIG manager that stand for them.

use std::path::{Path, PathBuf};
use std::time::Duration;

use clap::builder::NonEmptyStringValueParser;
use clap::{ArgAction, Parser};

use crate::api::Endpoint;

/// Keeps this node's GPUs at the MIG layout that its nvidia.com/mig.config label names.
///
/// Credentials come from KUBECONFIG, or else from the pod's service account.
#[derive(Debug, Parser)]
#[command(name = "mig-node-agent", version)]
pub struct Options {
    /// The name of this machine's Node
    #[arg(long, env = "NODE_NAME", value_name = "NAME", value_parser = NonEmptyStringValueParser::new())]
    pub node_name: String,

    /// A layout file, searched before the host's layouts and the generated ones
    #[arg(long, env = "CONFIG_FILE", value_name = "FILE")]
    config_file: Option<String>,

    /// The daemon's layout folder, watched for edits
    #[arg(long, env = "MIGD_LAYOUTS_DIR", value_name = "DIR", default_value = "/etc/migd/layouts.d")]
    pub layouts_dir: PathBuf,

    /// Let migd reboot the node, once, where a layout needs it
    #[arg(long, env = "WITH_REBOOT", action = ArgAction::SetTrue, value_parser = switch)]
    pub with_reboot: bool,

    /// The namespace of the GPU Operator's pods
    #[arg(long, env = "DEFAULT_GPU_CLIENTS_NAMESPACE", value_name = "NAME", default_value = "default")]
    pub gpu_clients_namespace: String,

    /// The daemon's peer-to-peer socket [default: the system bus]
    #[arg(long, env = "MIGD_ADDRESS", value_name = "SOCKET")]
    address: Option<String>,

    /// The taint to remove once the layout is verified; empty for none
    #[arg(long, env = "MIGD_STARTUP_TAINT", value_name = "KEY")]
    #[arg(default_value = "startup-taint.cluster-autoscaler.kubernetes.io/mig")]
    pub startup_taint: String,

    /// How long paused pods get to stop
    #[arg(long, env = "MIGD_POD_TIMEOUT", value_name = "TIME", default_value = "5m", value_parser = span)]
    pub pod_timeout: Duration,

    /// How long a reboot may take before the request fails
    #[arg(long, env = "MIGD_REBOOT_TIMEOUT", value_name = "TIME", default_value = "20m", value_parser = span)]
    pub reboot_timeout: Duration,

    /// How often a waiting request asks the daemon again; a failed one backs off from twice this
    #[arg(long, env = "MIGD_RETRY_INTERVAL", value_name = "TIME", default_value = "10s", value_parser = span)]
    pub retry_interval: Duration,
}

impl Options {
    /// Manifests often set a variable to the empty string to mean none.
    pub fn config_file(&self) -> Option<&Path> {
        self.config_file.as_deref().filter(|path| !path.is_empty()).map(Path::new)
    }

    pub fn endpoint(&self) -> Endpoint {
        let address = self.address.clone().filter(|address| !address.is_empty());
        address.map_or(Endpoint::Bus { interactive: false }, Endpoint::Address)
    }
}

fn switch(text: &str) -> Result<bool, String> {
    match text.to_lowercase().as_str() {
        "true" | "t" | "yes" | "y" | "on" | "1" => Ok(true),
        "false" | "f" | "no" | "n" | "off" | "0" | "" => Ok(false),
        _ => Err("expected true or false".to_owned()),
    }
}

fn span(text: &str) -> Result<Duration, String> {
    let allowed = Duration::from_millis(100)..=Duration::from_secs(3600);
    let span = humantime::parse_duration(text).ok().filter(|span| allowed.contains(span));
    span.ok_or_else(|| "expected a time from 100ms to 1h, such as 30s".to_owned())
}
