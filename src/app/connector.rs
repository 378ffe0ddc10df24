//! Opens the client that a command line asks for.

use std::path::Path;
use std::sync::Arc;

use async_trait::async_trait;

use super::wiring;
use crate::api::{Client, Connector, Endpoint, Remote};
use crate::config::EmptyFiles;
use crate::daemon::Local;
use crate::engine::{ConfigFolder, Parts};
use crate::host::systemd::SystemdHost;
use crate::host::{Host, Standalone};
use crate::model::{Fault, FaultKind, Settings};
use crate::store::Paths;

/// The connector that opens any endpoint.
pub struct Connections;

#[async_trait]
impl Connector for Connections {
    async fn connect(&self, endpoint: &Endpoint) -> Result<Box<dyn Client>, Fault> {
        match endpoint {
            Endpoint::Simulate(spec) => {
                let client = Local::new(wiring::simulated(spec, &wiring::simulation_root(spec)?)?);
                client.end_leases_that_are_over().await;
                Ok(Box::new(client))
            }
            Endpoint::BusOrDirect { root: None } => match Remote::connect(None, false).await {
                Ok(daemon) if daemon.ping().await.is_ok() => Ok(Box::new(daemon)),
                _ => Ok(Box::new(direct(None))),
            },
            Endpoint::Direct { root: None } if !rustix::process::geteuid().is_root() => {
                Ok(Box::new(match Remote::connect(None, false).await {
                    Ok(daemon) if daemon.is_running().await => direct(None).reading_through(daemon),
                    _ => direct(None),
                }))
            }
            // The daemon on the bus serves another root.
            Endpoint::Direct { root } | Endpoint::BusOrDirect { root } => Ok(Box::new(direct(root.as_deref()))),
            // Other users read the GPUs through the daemon, which knows only its own settings.
            Endpoint::OtherSettings { root: None, .. } if !rustix::process::geteuid().is_root() => Err(Fault::new(
                FaultKind::NoPermission,
                "--settings reads the GPUs without the daemon; run this as root",
            )),
            Endpoint::OtherSettings { root, folder } => {
                let under = root.as_deref().unwrap_or(Path::new("/"));
                let sources = ConfigFolder::new(under, &Paths::under(under), Settings::default(), EmptyFiles::Broken);
                let sources = Box::new(sources.at(folder.clone()));
                Ok(Box::new(Local::new(Parts { sources, ..direct_parts(root.as_deref()) })))
            }
            Endpoint::Bus { .. } | Endpoint::Address(_) => DaemonOnly.connect(endpoint).await,
        }
    }
}

fn direct(root: Option<&Path>) -> Local {
    let client = Local::new(direct_parts(root));
    if root.is_none() { client.passing_leases_on() } else { client }
}

fn direct_parts(root: Option<&Path>) -> Parts {
    let host: Arc<dyn Host> = if root.is_none() && SystemdHost::is_running() {
        Arc::new(SystemdHost::new(tokio::runtime::Handle::current()))
    } else {
        Arc::new(Standalone)
    };
    let root = root.unwrap_or(Path::new("/"));
    wiring::real(root, Paths::under(root), host, Settings::default())
}

/// The connector of a program that must never own GPUs itself.
pub struct DaemonOnly;

#[async_trait]
impl Connector for DaemonOnly {
    async fn connect(&self, endpoint: &Endpoint) -> Result<Box<dyn Client>, Fault> {
        Ok(Box::new(match endpoint {
            Endpoint::Bus { interactive } => Remote::connect(None, *interactive).await?,
            Endpoint::Address(address) => Remote::connect(Some(address.clone()), false).await?,
            _ => {
                return Err(Fault::new(
                    FaultKind::InvalidArgs,
                    "this program works only through the daemon; start migd",
                ));
            }
        }))
    }
}
