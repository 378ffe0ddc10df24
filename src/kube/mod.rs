//! `mig-node-agent`: keeps a node's GPUs at the layout that its label asks for.
//!
//! Each pass reads the Node and the daemon, takes at most one step, and ends in a verdict, which is then published.
//! Everything that a restarted agent needs is stored on the Node or in a Lease, so there is no separate code for
//! recovering from a crash.
//!
//! A change takes a rollout slot, cordons the node, pauses the device plugin and runs the daemon's job. Whatever
//! its result, the plugin is then resumed, the cordon lifted and the slot freed, in that order.

mod cluster;
mod devices;
mod host;
mod options;
mod reconcile;
mod uninstall;

use std::process::ExitCode;

use tokio::signal::unix::{SignalKind, signal};
use tracing::Level;
use tracing_subscriber::filter::Targets;
use tracing_subscriber::prelude::*;

use self::cluster::client::Error;
use self::options::{Command, Options};
use self::reconcile::agent::Agent;
use crate::api::Connector;
use crate::log_escaping::Escaping;

/// Runs until SIGTERM or SIGINT. Exits 2 if it cannot start.
pub async fn run(connector: &dyn Connector) -> ExitCode {
    let command = Command::parse();
    // The libraries would log each failed request again, without its context.
    let own = Targets::new().with_target(module_path!(), Level::INFO);
    let lines = tracing_subscriber::fmt::layer().with_writer(std::io::stderr).with_target(false);
    tracing_subscriber::registry().with(Escaping(lines)).with(own).init();

    let outcome = match command {
        Command::Serve(options) => serve(&options, connector).await,
        Command::Uninstall(options) => uninstall::run(&options).await,
    };
    outcome.inspect_err(|error| tracing::error!("{error}")).map_or(ExitCode::from(2), |()| ExitCode::SUCCESS)
}

async fn serve(options: &Options, connector: &dyn Connector) -> Result<(), Error> {
    let mut terminate = signal(SignalKind::terminate()).map_err(Error::Signals)?;
    let mut interrupt = signal(SignalKind::interrupt()).map_err(Error::Signals)?;
    let mut agent = Agent::new(options, connector).await?;
    if let Some(listen) = &options.listen {
        agent.monitor.serve(&listen.0).await.map_err(Error::Listen)?;
    }
    tracing::info!("watching Node {}", options.node_name);
    tokio::select! {
        () = agent.reconcile() => {}
        _ = terminate.recv() => {}
        _ = interrupt.recv() => {}
    }
    agent.wind_down().await;
    Ok(())
}
