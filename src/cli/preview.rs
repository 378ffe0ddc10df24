//! `migctl plan` and `migctl assert`: a layout against the hardware, with nothing changed.

use std::path::PathBuf;

use clap::Args;
use serde::Serialize;
use serde_json::json;

use super::check_settings::require_settings_folder;
use super::plan_all;
use super::request::{ChangeArgs, LayoutArgs};
use crate::api::Endpoint;
use crate::config;
use crate::model::{Fault, FaultKind, Plan, Request, Settings};
use crate::terminal::reply::{EXIT_DIFFERS, Reply};
use crate::terminal::session::Session;
use crate::terminal::view::{self, text};

#[derive(Args)]
#[command(after_help = "\
Examples:
  migctl plan all-balanced
  migctl plan 4g,3g --gpu 0
  migctl --simulate 8xH100-80GB plan -f site.yaml --all")]
pub struct PlanArgs {
    #[command(flatten)]
    layout: LayoutArgs,
    /// Check every layout in the file, or without -f every one of `migctl layouts`
    #[arg(long, conflicts_with_all = ["layout", "selected_config"])]
    all: bool,
    /// Plan with the settings and layouts of this folder, in place of /etc/migd; needs root
    #[arg(long, value_name = "DIR")]
    settings: Option<PathBuf>,
    #[command(flatten)]
    change: ChangeArgs,
}

#[derive(Args)]
#[command(after_help = "\
Examples:
  migctl assert all-balanced
  migctl assert -f site.yaml research --mode-only
  migctl assert -f site.yaml --valid-config")]
pub struct AssertArgs {
    #[command(flatten)]
    layout: LayoutArgs,
    /// Check only the file's syntax and the name; needs no GPU or daemon
    #[arg(short = 'a', long, requires = "file")]
    valid_config: bool,
}

#[derive(Serialize)]
struct Assertion<'a> {
    matches: bool,
    #[serde(flatten)]
    plan: &'a Plan,
}

pub async fn plan(session: &Session<'_>, args: PlanArgs) -> Result<Reply, Fault> {
    let endpoint = match args.settings {
        Some(folder) => with_other_settings(&session.endpoint, folder)?,
        None => session.endpoint.clone(),
    };
    let session = &session.at(endpoint);
    if args.all {
        return plan_all::run(session, &args.layout, &args.change).await;
    }
    show(session, &args.change.onto(args.layout.request()?)).await
}

/// The endpoint of `plan --settings`. The engine runs in this process, because the daemon opens no caller's path.
fn with_other_settings(endpoint: &Endpoint, folder: PathBuf) -> Result<Endpoint, Fault> {
    require_settings_folder(&folder)?;
    // The engine would read the GPUs first, and a mistake in the file that sets `driver-root` would show as no driver.
    config::load_settings(&folder, Settings::default())?;
    match endpoint {
        Endpoint::Bus { .. } => Ok(Endpoint::OtherSettings { root: None, folder }),
        Endpoint::Direct { root } => Ok(Endpoint::OtherSettings { root: root.clone(), folder }),
        _ => {
            let message = "--settings plans for this host's own GPUs; leave out --simulate and --address";
            Err(Fault::new(FaultKind::InvalidArgs, message))
        }
    }
}

/// The plan of one request.
pub async fn show(session: &Session<'_>, request: &Request) -> Result<Reply, Fault> {
    let plan = session.client().await?.plan(request).await?;
    Ok(Reply::new(&plan, view::plan::plan(&plan)).warnings(&plan.warnings))
}

pub async fn assert(session: &Session<'_>, args: AssertArgs) -> Result<Reply, Fault> {
    if args.valid_config
        && let Some(file) = args.layout.read_file()?
    {
        return validate(&file.document, args.layout.name());
    }
    let request = Request { persist: false, manage_clients: false, hardware_only: true, ..args.layout.request()? };
    let plan = session.client().await?.plan(&request).await?;
    let reply = Reply::new(&Assertion { matches: !plan.differs(), plan: &plan }, view::plan::assertion(&plan));
    Ok(reply.warnings(&plan.warnings).code(if plan.differs() { EXIT_DIFFERS } else { 0 }))
}

/// Checks the named layout, or else all of them.
fn validate(document: &config::Document, name: Option<&str>) -> Result<Reply, Fault> {
    let known = document.names();
    let names = name.map_or_else(|| known.clone(), |name| vec![name]);
    for name in &names {
        document.layout(name).ok_or_else(|| config::unknown_layout(name, &known))??;
    }
    let summary = text::field("Valid:", &text::line(&names.join(", ")));
    Ok(Reply::new(&json!({ "valid": true, "layouts": names }), summary))
}
