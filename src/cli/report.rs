//! `migctl report`.

use std::fs;
use std::path::PathBuf;

use clap::Args;
use serde_json::json;

use crate::api::{Client, Endpoint};
use crate::model::{Fault, FaultKind};
use crate::report::{self, Part, Parts, system};
use crate::terminal::reply::Reply;
use crate::terminal::session::Session;
use crate::terminal::view::text;

#[derive(Args)]
#[command(after_help = "\
Examples:
  sudo migctl report -o migd-report.json
  migctl --simulate @migd-report.json plan all-balanced")]
pub struct ReportArgs {
    /// Write it to this file, not to standard output
    #[arg(short, long, value_name = "FILE")]
    output: Option<PathBuf>,
    /// Keep UUIDs, and the names of the host, its users and their processes
    #[arg(long)]
    full: bool,
}

pub async fn run(session: &Session<'_>, args: ReportArgs) -> Result<Reply, Fault> {
    let report = report::assemble(gather(session).await?, (!args.full).then(system::names));
    let contents = format!("{report:#}\n");
    let missing = report["missing"].as_object().into_iter().flatten();
    let warnings: Vec<String> =
        missing.map(|(part, why)| format!("no {part}: {}", why.as_str().unwrap_or_default())).collect();
    let Some(file) = args.output.filter(|file| file.as_os_str() != "-") else {
        return Ok(Reply::new(&report, contents).warnings(&warnings));
    };
    fs::write(&file, contents).map_err(|error| {
        Fault::new(FaultKind::Storage, format!("cannot write {}: {error}; name another file", file.display()))
    })?;
    let file = file.display().to_string();
    let private = if args.full { "It holds UUIDs and names." } else { "UUIDs and names are left out." };
    let said = format!("Wrote {}. {private} Read it before you share it.", text::line(&file));
    Ok(Reply::new(&json!({ "result": "done", "file": file, "missing": report["missing"] }), said).warnings(&warnings))
}

async fn gather(session: &Session<'_>) -> Result<Parts, Fault> {
    let mut versions = system::versions();
    let (client, daemon) = match &session.endpoint {
        Endpoint::Bus { .. } | Endpoint::Address(_) => match running_daemon(session).await {
            Ok((client, version)) => {
                versions.insert("migd", version);
                (client, Ok(()))
            }
            Err(fault) => (session.connect(&Endpoint::Direct { root: None }).await?, Err(fault.message)),
        },
        _ => (session.client().await?, Err("this ran without it".to_owned())),
    };
    let (journal, xid) = match session.endpoint {
        Endpoint::Simulate(_) => [(); 2].map(|()| Err("the host is simulated".to_owned())).into(),
        _ => (system::journal().await, system::xid().await),
    };
    Ok(Parts {
        versions,
        daemon,
        status: part(client.status().await),
        findings: part(client.doctor().await),
        history: part(client.history().await),
        settings: part(client.settings().await),
        journal,
        xid,
    })
}

/// A client of the daemon and its version, if it runs. A daemon that is down stays down, since its start may change the
/// GPUs.
async fn running_daemon(session: &Session<'_>) -> Result<(Box<dyn Client>, String), Fault> {
    let client = session.client().await?;
    let version = client.running_version().await?;
    Ok((client, version))
}

fn part<T>(answer: Result<T, Fault>) -> Part<T> {
    answer.map_err(|fault| fault.message)
}
