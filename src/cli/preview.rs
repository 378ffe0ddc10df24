//! `migctl plan` and `migctl assert`: a layout against the hardware, with nothing changed.

use clap::Args;
use serde::Serialize;
use serde_json::json;

use super::request::{ChangeArgs, LayoutArgs};
use crate::config;
use crate::model::{Fault, FaultKind, LayoutList, Plan, Request};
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

/// One layout of `plan --all`.
#[derive(Serialize)]
struct Checked<'a> {
    layout: &'a str,
    plan: Option<&'a Plan>,
    error: Option<&'a Fault>,
}

#[derive(Serialize)]
struct Assertion<'a> {
    matches: bool,
    #[serde(flatten)]
    plan: &'a Plan,
}

pub async fn plan(session: &Session<'_>, args: PlanArgs) -> Result<Reply, Fault> {
    if args.all {
        return plan_all(session, &args).await;
    }
    show(session, &args.change.onto(args.layout.request()?)).await
}

/// The plan of one request.
pub async fn show(session: &Session<'_>, request: &Request) -> Result<Reply, Fault> {
    let plan = session.client().await?.plan(request).await?;
    Ok(Reply::new(&plan, view::plan::plan(&plan)).warnings(&plan.warnings))
}

async fn plan_all(session: &Session<'_>, args: &PlanArgs) -> Result<Reply, Fault> {
    let file = args.layout.read_file()?;
    let client = session.client().await?;
    let list = if file.is_some() { LayoutList::default() } else { client.layouts().await? };
    let names: Vec<String> = match &file {
        Some(file) => file.document.names().into_iter().map(str::to_owned).collect(),
        None => list.layouts.iter().map(|known| known.layout.name.clone()).collect(),
    };
    let mut warnings = list.warnings;
    if names.is_empty()
        && let Some(file) = &file
    {
        file.document.only()?;
    }
    let mut results = Vec::new();
    for name in names {
        let result = match args.layout.request_for(&name, file.as_ref()) {
            Ok(request) => client.plan(&args.change.onto(request)).await,
            Err(fault) => Err(fault),
        };
        match &result {
            Ok(plan) => {
                let own: Vec<&String> = plan.warnings.iter().filter(|warning| !warnings.contains(*warning)).collect();
                warnings.extend(own.into_iter().map(|warning| format!("{name}: {warning}")));
            }
            Err(fault) if is_about_layout(fault) => {}
            Err(fault) => return Err(fault.clone()),
        }
        results.push((name, result));
    }
    results.extend(list.broken.into_iter().map(|(name, fault)| (name, Err(fault))));
    let checked: Vec<Checked> = (results.iter())
        .map(|(layout, result)| Checked { layout, plan: result.as_ref().ok(), error: result.as_ref().err() })
        .collect();
    let valid = results.iter().all(|(_, result)| result.is_ok());
    let object = json!({ "valid": valid, "layouts": checked, "warnings": warnings });
    let code = if valid { 0 } else { FaultKind::InvalidLayout.exit_code() };
    Ok(Reply::new(&object, view::plan::checks(&results)).warnings(&warnings).code(code))
}

fn is_about_layout(fault: &Fault) -> bool {
    use FaultKind::{DoesNotFit, InvalidArgs, InvalidLayout, UnknownLayout};
    matches!(fault.kind, InvalidArgs | InvalidLayout | UnknownLayout | DoesNotFit)
}

pub async fn assert(session: &Session<'_>, args: AssertArgs) -> Result<Reply, Fault> {
    if args.valid_config
        && let Some(file) = args.layout.read_file()?
    {
        return validate(&file.document, args.layout.name());
    }
    let request = Request { persist: false, manage_clients: false, ..args.layout.request()? };
    let plan = session.client().await?.plan(&request).await?;
    let reply = Reply::new(&Assertion { matches: !plan.changes, plan: &plan }, view::plan::assertion(&plan));
    Ok(reply.warnings(&plan.warnings).code(if plan.changes { EXIT_DIFFERS } else { 0 }))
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
