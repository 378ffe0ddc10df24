//! `mig-node-agent`: keeps a node's GPUs at the layout that its label asks for.
//!
//! Each pass reads the Node and the daemon, takes at most one step and ends in a verdict, which is then published.
//! All that a later process must know is on the Node, so a crash needs no code of its own.

mod agent;
mod change;
mod cluster;
mod daemon;
mod decide;
mod node;
mod observed;
mod options;
mod pause;
mod pods;
mod publish;
mod retry;
mod verdict;
mod wish;

use std::process::ExitCode;

use clap::Parser;
use tokio::signal::unix::{SignalKind, signal};
use tracing::Level;
use tracing_subscriber::filter::Targets;
use tracing_subscriber::prelude::*;

use self::agent::Agent;
use self::cluster::Error;
use self::options::Options;
use crate::api::Connector;

/// Runs until SIGTERM or SIGINT. Exits 2 if it cannot start.
pub async fn run(connector: &dyn Connector) -> ExitCode {
    let options = Options::parse();
    // The libraries would log each failed request again, without its context.
    let own = Targets::new().with_target(module_path!(), Level::INFO);
    let lines = tracing_subscriber::fmt::layer().with_writer(std::io::stderr).with_target(false);
    tracing_subscriber::registry().with(lines).with(own).init();

    match serve(&options, connector).await {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            tracing::error!("{error}");
            ExitCode::from(2)
        }
    }
}

async fn serve(options: &Options, connector: &dyn Connector) -> Result<(), Error> {
    let mut terminate = signal(SignalKind::terminate()).map_err(Error::Signals)?;
    let mut interrupt = signal(SignalKind::interrupt()).map_err(Error::Signals)?;
    let mut agent = Agent::new(options, connector).await?;
    tracing::info!("watching Node {}", options.node_name);
    tokio::select! {
        () = agent.reconcile_forever() => {}
        _ = terminate.recv() => {}
        _ = interrupt.recv() => {}
    }
    agent.wind_down().await;
    Ok(())
}
