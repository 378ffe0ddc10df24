//! The agent's flags and environment variables. The variables without `MIGD_` have the names that the GPU Operator's
//! MIG manager uses.

use std::collections::BTreeMap;
use std::net::{AddrParseError, SocketAddr};
use std::path::PathBuf;
use std::time::Duration;

use clap::builder::NonEmptyStringValueParser;
use clap::{Arg, ArgAction, CommandFactory, FromArgMatches, Parser, ValueEnum};

use crate::api::Endpoint;
use crate::model::parse_boolean;

/// What the program was started to do.
pub enum Command {
    Serve(Box<Options>),
    Uninstall(UninstallOptions),
}

impl Command {
    /// Reads the command line and the environment, or exits with a message.
    pub fn parse() -> Self {
        let command = Options::command().mut_args(ignore_empty_variable);
        let matches = command.subcommand(UninstallOptions::command()).subcommand_negates_reqs(true).get_matches();
        let parsed = match matches.subcommand() {
            Some((_, matches)) => UninstallOptions::from_arg_matches(matches).map(Self::Uninstall),
            None => Options::from_arg_matches(&matches).map(Box::new).map(Self::Serve),
        };
        parsed.unwrap_or_else(|error| error.exit())
    }
}

/// Makes an empty variable mean the default, as manifests expect. Only an empty taint has a meaning of its own.
fn ignore_empty_variable(arg: Arg) -> Arg {
    let is_empty = arg.get_env().and_then(std::env::var_os).is_some_and(|value| value.is_empty());
    if is_empty && arg.get_id() != "startup_taint" { arg.env(None) } else { arg }
}

/// Keeps this node's GPUs at the MIG layout that its nvidia.com/mig.config label names.
///
/// Credentials come from KUBECONFIG, or else from the pod's service account.
#[derive(Debug, Parser)]
#[command(name = "mig-node-agent", version)]
pub struct Options {
    /// The name of this machine's Node
    #[arg(long, env = "NODE_NAME", value_name = "NAME", value_parser = NonEmptyStringValueParser::new())]
    pub node_name: String,

    /// The name of the agent's own pod, if it has one
    #[arg(long, env = "POD_NAME", value_name = "NAME")]
    pub pod_name: Option<String>,

    /// The namespace of the agent's pod and of the rollout's Leases [default: the GPU Operator's]
    #[arg(long, env = "MIGD_NAMESPACE", value_name = "NAME")]
    namespace: Option<String>,

    /// The namespace of the GPU Operator's pods
    #[arg(long, env = "DEFAULT_GPU_CLIENTS_NAMESPACE", value_name = "NAME", default_value = "default")]
    pub gpu_clients_namespace: String,

    /// A layout file, searched before the host's layouts and the generated ones
    #[arg(long, env = "CONFIG_FILE", value_name = "FILE")]
    pub config_file: Option<PathBuf>,

    /// The daemon's layout folder, watched for edits
    #[arg(long, env = "MIGD_LAYOUTS_DIR", value_name = "DIR", default_value = "/etc/migd/layouts.d")]
    pub layouts_dir: PathBuf,

    /// The daemon's peer-to-peer socket [default: the system bus]
    #[arg(long, env = "MIGD_ADDRESS", value_name = "SOCKET")]
    address: Option<String>,

    /// Let migd reboot the node, once, where a layout needs it
    #[arg(long, env = "WITH_REBOOT", action = ArgAction::SetTrue, value_parser = parse_boolean)]
    pub with_reboot: bool,

    /// Restore the saved layout after a boot; for a daemon that runs with --no-restore
    #[arg(long, env = "MIGD_RESTORE", action = ArgAction::SetTrue, value_parser = parse_boolean)]
    pub restore: bool,

    /// Record each boot on the Node, so that the admission policy keeps kubelet from offering GPUs before their layout
    #[arg(long, env = "MIGD_GUARD_BOOT", action = ArgAction::SetTrue, value_parser = parse_boolean)]
    pub guard_boot: bool,

    /// Allow layouts with a pool, because no device plugin or DRA driver can see those GPUs
    #[arg(long, env = "MIGD_POOLS_HIDDEN", action = ArgAction::SetTrue, value_parser = parse_boolean)]
    pub pools_hidden: bool,

    /// kubelet's unit, which the agent's jobs leave running
    #[arg(long, env = "HOST_KUBELET_SYSTEMD_SERVICE", value_name = "UNIT", default_value = "kubelet.service")]
    pub kubelet_unit: String,

    /// The folder of kubelet's PodResources socket
    #[arg(long, env = "MIGD_POD_RESOURCES_DIR", value_name = "DIR", default_value = "/var/lib/kubelet/pod-resources")]
    pub pod_resources_dir: PathBuf,

    /// The pod labels of a device plugin outside the GPU Operator, or `none` for one that needs no restart
    /// [default: those of NVIDIA's chart and static manifest]
    #[arg(long, env = "MIGD_PLUGIN_SELECTOR", value_name = "KEY=VALUE,...", value_parser = selector)]
    pub plugin_selector: Option<Selector>,

    /// What to do about pods that hold a device which must be destroyed
    #[arg(long, env = "MIGD_DRAIN", value_name = "MODE", default_value = "none")]
    pub drain: Drain,

    /// How many nodes may change at once; 0 for no limit
    #[arg(long, env = "MIGD_MAX_CHANGING", value_name = "NODES", default_value_t = 0)]
    pub max_changing: u16,

    /// How many nodes may fail at one layout before a limited rollout halts; 0 for never
    #[arg(long, env = "MIGD_MAX_FAILURES", value_name = "NODES", default_value_t = 3)]
    pub max_failures: u16,

    /// The taint to remove once the layout is verified; empty for none
    #[arg(long, env = "MIGD_STARTUP_TAINT", value_name = "KEY")]
    #[arg(default_value = "startup-taint.cluster-autoscaler.kubernetes.io/mig")]
    pub startup_taint: String,

    /// Where to serve /livez, /readyz and /metrics, such as 127.0.0.1:9402, or :9402 for every address [default: nowhere]
    #[arg(long, env = "MIGD_LISTEN", value_name = "[ADDRESS]:PORT", value_parser = listen)]
    pub listen: Option<Listen>,

    /// How long after the cordon a pod that was already being scheduled may still arrive
    #[arg(long, env = "MIGD_CORDON_DELAY", value_name = "TIME", default_value = "3s", value_parser = short_span)]
    pub cordon_delay: Duration,

    /// How long a drain may keep new pods off the node
    #[arg(long, env = "MIGD_DRAIN_TIMEOUT", value_name = "TIME", default_value = "24h", value_parser = long_span)]
    pub drain_timeout: Duration,

    /// How long paused pods get to stop
    #[arg(long, env = "MIGD_POD_TIMEOUT", value_name = "TIME", default_value = "5m", value_parser = short_span)]
    pub pod_timeout: Duration,

    /// How long the device plugin gets to advertise the layout
    #[arg(long, env = "MIGD_PLUGIN_TIMEOUT", value_name = "TIME", default_value = "5m", value_parser = short_span)]
    pub plugin_timeout: Duration,

    /// How long a reboot may take before the request fails
    #[arg(long, env = "MIGD_REBOOT_TIMEOUT", value_name = "TIME", default_value = "20m", value_parser = short_span)]
    pub reboot_timeout: Duration,

    /// How long a node keeps its slot in a rollout without renewing it
    #[arg(long, env = "MIGD_SLOT_TIMEOUT", value_name = "TIME", default_value = "5m", value_parser = short_span)]
    pub slot_timeout: Duration,

    /// How often a waiting request asks the daemon again; a failed request is first retried after twice this time
    #[arg(long, env = "MIGD_RETRY_INTERVAL", value_name = "TIME", default_value = "10s", value_parser = short_span)]
    pub retry_interval: Duration,
}

impl Options {
    pub fn namespace(&self) -> &str {
        self.namespace.as_ref().unwrap_or(&self.gpu_clients_namespace)
    }

    pub fn endpoint(&self) -> Endpoint {
        self.address.clone().map_or(Endpoint::Bus { interactive: false }, Endpoint::Address)
    }
}

/// Deletes the agent's DaemonSet, then takes every pause, cordon and label of the agent off the cluster's Nodes
#[derive(Debug, Parser)]
#[command(name = "uninstall")]
pub struct UninstallOptions {
    /// The namespace of the DaemonSet
    #[arg(long, value_name = "NAME", default_value = "gpu-operator")]
    pub namespace: String,

    /// How long the agents get to finish their changes
    #[arg(long, value_name = "TIME", default_value = "4m", value_parser = short_span)]
    pub timeout: Duration,
}

/// What the agent does about pods that block a change.
#[derive(Debug, Clone, Copy, PartialEq, Eq, ValueEnum)]
pub enum Drain {
    /// Wait for them, and leave the node open to new pods
    None,
    /// Wait for them, and keep new pods off
    Wait,
    /// Keep new pods off, and evict them as far as disruption budgets allow
    Evict,
}

/// The addresses to listen on. The first one that can be bound is used.
#[derive(Debug, Clone)]
pub struct Listen(pub Vec<SocketAddr>);

fn listen(text: &str) -> Result<Listen, AddrParseError> {
    // The IPv6 socket takes IPv4 too, but a node may have no IPv6 at all.
    let hosts: &[&str] = if text.starts_with(':') { &["[::]", "0.0.0.0"] } else { &[""] };
    hosts.iter().map(|host| format!("{host}{text}").parse()).collect::<Result<_, _>>().map(Listen)
}

/// Labels that a pod must all have. With none, it selects no pod.
#[derive(Debug, Clone)]
pub struct Selector(BTreeMap<String, String>);

impl Selector {
    pub fn matches(&self, labels: &BTreeMap<String, String>) -> bool {
        !self.0.is_empty() && self.0.iter().all(|(key, value)| labels.get(key) == Some(value))
    }
}

fn selector(text: &str) -> Result<Selector, &'static str> {
    let is_word =
        |word: &str| !word.is_empty() && word.chars().all(|c| c.is_ascii_alphanumeric() || "._-/".contains(c));
    let term = |term: &str| {
        let (key, value) = term.split_once("==").or_else(|| term.split_once('='))?;
        [key, value].iter().all(|word| is_word(word.trim())).then(|| (key.trim().to_owned(), value.trim().to_owned()))
    };
    let labels = if text == "none" { Some(BTreeMap::new()) } else { text.split(',').map(term).collect() };
    labels.map(Selector).ok_or("expected labels such as app=my-plugin,tier=node, or none")
}

fn short_span(text: &str) -> Result<Duration, &'static str> {
    span(text, Duration::from_hours(1)).ok_or("expected a time from 100ms to 1h, such as 30s")
}

fn long_span(text: &str) -> Result<Duration, &'static str> {
    span(text, Duration::from_hours(30 * 24)).ok_or("expected a time from 100ms to 30d, such as 12h")
}

fn span(text: &str, longest: Duration) -> Option<Duration> {
    humantime::parse_duration(text).ok().filter(|span| (Duration::from_millis(100)..=longest).contains(span))
}
