//! The `migd` program: its command line, and the start of the daemon.

use std::path::{Path, PathBuf};
use std::process::ExitCode;
use std::sync::Arc;

use clap::{Parser, ValueEnum};

use super::runtime::block_on;
use super::{generator_main, init, slurm_main, wiring};
use crate::api::DYNAMIC_USERS_SOCKET;
use crate::config::EmptyFiles;
use crate::daemon::{self, FirstJob, Service, Transport, Wakeup};
use crate::engine::{ConfigFolder, Parts};
use crate::host::systemd::SystemdHost;
use crate::host::uevents::{ModuleEvent, ModuleEvents};
use crate::host::{Host, Standalone};
use crate::model::{Fault, FaultKind, Settings};
use crate::store::{Lock, LockKind, Paths};
use crate::{device_files, device_filter, gpu};

/// Owns this host's NVIDIA MIG layout. Control it with migctl(1).
#[derive(Parser)]
#[command(name = "migd", version)]
struct Arguments {
    /// What manages the host's services
    #[arg(long, value_enum, default_value_t = Platform::Systemd)]
    platform: Platform,
    /// Keep etc/migd, var/lib/migd and run/migd under DIR
    #[arg(long, value_name = "DIR", env = "MIGD_ROOT")]
    root: Option<PathBuf>,
    /// Use simulated GPUs, such as 8xA100-80GB or @REPORT, and touch nothing of the real host. Any user but root gets a socket
    /// in place of the system bus
    #[arg(long, value_name = "GPUS")]
    simulate: Option<String>,
    /// Do not bring the saved layout back at a boot or a driver reload; leave that to a client that knows which GPUs
    /// are in use
    #[arg(long)]
    no_restore: bool,
    /// Run one step of the Slurm integration; the migd-slurm units run this
    #[arg(long, value_enum, value_name = "STEP", hide = true, exclusive = true)]
    slurm: Option<slurm_main::Step>,
    /// Update migd's CDI devices from NVIDIA's spec; nvidia-cdi-refresh.service runs this
    #[arg(long, hide = true, exclusive = true)]
    follow_cdi: bool,
    /// Let the container that is described on standard input open a lease's devices, for the lease's CDI device
    #[arg(long, value_name = "LEASE", hide = true, exclusive = true)]
    admit_container: Option<u64>,
    /// Remove the device filter that keeps leases private, and exit. Stop the daemon first
    #[arg(long, exclusive = true)]
    remove_filter: bool,
}

#[derive(Clone, Copy, PartialEq, Eq, ValueEnum)]
enum Platform {
    /// Manage units through systemd, and serve the system bus
    Systemd,
    /// Manage no units, and serve /run/migd/migd.sock
    Container,
    /// Manage extension services through machined, and serve /run/migd/migd.sock
    #[cfg(feature = "talos")]
    Talos,
}

pub fn migd() -> ExitCode {
    if let Some(code) = gpu::nvml::run_if_child() {
        return code;
    }
    let mut words = std::env::args_os().map(PathBuf::from);
    if words.next().is_some_and(|program| program.ends_with("migd-generator")) {
        return generator_main::run(words.next());
    }
    let arguments = Arguments::parse();
    daemon::logging::init();
    block_on(async {
        let outcome = if std::process::id() == 1 {
            init::supervise_own_copy().await.map_err(|error| format!("cannot run the daemon under PID 1: {error}"))
        } else if let Some(step) = arguments.slurm {
            slurm_main::run(step).await.map_err(|fault| fault.message)
        } else if arguments.follow_cdi {
            let store = wiring::store(Path::new("/"));
            device_files::follow_nvidia(&store).map(|()| ExitCode::SUCCESS).map_err(|error| error.to_string())
        } else if let Some(lease) = arguments.admit_container {
            // A failed hook would stop the container, which needs no admission if it runs as root or as the owner.
            device_filter::admit(lease, std::io::stdin().lock())
                .unwrap_or_else(|error| tracing::warn!("a container is not admitted to lease {lease}: {error}"));
            Ok(ExitCode::SUCCESS)
        } else if arguments.remove_filter {
            remove_filter().map(|()| ExitCode::SUCCESS)
        } else {
            serve(arguments).await.map(|()| ExitCode::SUCCESS).map_err(|fault| fault.message)
        };
        outcome.inspect_err(|message| tracing::error!("{message}")).unwrap_or(ExitCode::FAILURE)
    })
}

fn remove_filter() -> Result<(), String> {
    if !rustix::process::geteuid().is_root() {
        return Err("only root can remove the device filter; use sudo".to_owned());
    }
    device_filter::remove().map_err(|error| error.to_string())
}

async fn serve(arguments: Arguments) -> Result<(), Fault> {
    let root = match (arguments.root, &arguments.simulate) {
        (Some(root), _) => root,
        (None, Some(spec)) => wiring::simulation_root(spec)?,
        (None, None) => PathBuf::from("/"),
    };
    let _only_daemon = exclude_other_daemons(&root)?;
    let may_own_name = rustix::process::geteuid().is_root() && SystemdHost::is_running()
        || std::env::var_os("DBUS_SYSTEM_BUS_ADDRESS").is_some();
    let on_bus = arguments.platform == Platform::Systemd && (arguments.simulate.is_none() || may_own_name);
    let socket = Paths::under(&root).runtime.join("migd.sock");
    if !on_bus {
        tracing::info!("serving `migctl --address {}`", socket.display());
    }
    let (parts, first_job) = match &arguments.simulate {
        Some(spec) => (wiring::simulated(spec, &root)?, FirstJob::EveryStart),
        None => platform_parts(arguments.platform, &root),
    };
    let first_job = if arguments.no_restore { FirstJob::UnfinishedOnly } else { first_job };
    let service = Service::new(parts);
    if arguments.simulate.is_none() {
        tokio::spawn(watch_module(service.clone()));
    }
    let transport =
        if on_bus { Transport::SystemBus(root.join(DYNAMIC_USERS_SOCKET)) } else { Transport::Socket(socket) };
    daemon::run(service, transport, first_job).await
}

/// Takes the lock that keeps a second daemon from starting. A pod's daemon and the package's share its folder.
fn exclude_other_daemons(root: &Path) -> Result<Option<Lock>, Fault> {
    match wiring::store(root).try_lock(LockKind::Daemon) {
        Ok(None) => Err(Fault::new(
            FaultKind::Busy,
            "another migd is already running on this host; stop one of the two, and on a Kubernetes node that has the \
             migd package, install the agent's variant `host`",
        )),
        // A daemon that cannot write to its folder still starts, and says so in its status.
        lock => Ok(lock.ok().flatten()),
    }
}

fn platform_parts(platform: Platform, root: &Path) -> (Parts, FirstJob) {
    let paths = Paths::under(root);
    let parts = |paths: Paths, host: Arc<dyn Host>, defaults: Settings, empty_files| {
        let sources = ConfigFolder::new(root, &paths, defaults.clone(), empty_files).storing_last_good();
        Parts { sources: Box::new(sources), ..wiring::real(root, paths, host, defaults) }
    };
    match platform {
        Platform::Systemd => {
            let host = Arc::new(SystemdHost::new(tokio::runtime::Handle::current()));
            (parts(paths, host, Settings::default(), EmptyFiles::Broken), FirstJob::OncePerBoot)
        }
        Platform::Container => {
            (parts(paths, Arc::new(Standalone), Settings::default(), EmptyFiles::Broken), FirstJob::OncePerBoot)
        }
        #[cfg(feature = "talos")]
        Platform::Talos => {
            use crate::host::talos;
            // Its /etc is read-only.
            let paths = Paths { choice: paths.state.join("selected.toml"), ..paths };
            let host = Arc::new(talos::TalosHost::new(talos::MACHINED_SOCKET.into()));
            let parts = parts(paths, host, talos::default_settings(), EmptyFiles::Skipped);
            let driver = wiring::nvml(|driver| driver.with_host_proc(talos::HOST_PROC.into()));
            (Parts { driver, ..parts }, FirstJob::EveryStart)
        }
    }
}

async fn watch_module(service: Service) {
    let watch = async {
        let events = ModuleEvents::listen()?;
        loop {
            service.wake(match events.next().await? {
                ModuleEvent::Loaded => Wakeup::DriverLoaded(std::time::Instant::now()),
                ModuleEvent::Removed => Wakeup::DriverRemoved,
            });
        }
    };
    let Err(error): std::io::Result<std::convert::Infallible> = watch.await;
    tracing::warn!("cannot watch for driver reloads ({error}); only the drift check will notice one");
}
