//! `migctl plan --all`: whether each layout of a file, or of the host, can be applied.

use std::collections::HashSet;
use std::time::{Duration, Instant};

use serde::Serialize;

use super::request::{ChangeArgs, LayoutArgs};
use crate::api::Client;
use crate::config::{self, Format};
use crate::model::{Fault, FaultKind, Layout, LayoutList, LayoutRequest, Plan, Request};
use crate::terminal::reply::Reply;
use crate::terminal::session::Session;
use crate::terminal::view;

/// The pause after the daemon has refused a call. It takes 20 calls a second from a user other than root.
const BUSY_PAUSE: Duration = Duration::from_millis(100);
/// How long one layout is tried again.
const BUSY_TIMEOUT: Duration = Duration::from_secs(5);

#[derive(Serialize)]
struct Answer<'a> {
    valid: bool,
    layouts: Vec<Checked<'a>>,
    warnings: &'a [String],
}

#[derive(Serialize)]
struct Checked<'a> {
    layout: &'a str,
    plan: Option<&'a Plan>,
    error: Option<&'a Fault>,
}

pub async fn run(session: &Session<'_>, flags: &LayoutArgs, change: &ChangeArgs) -> Result<Reply, Fault> {
    let document = flags.read_file()?.map(|file| file.document);
    let client = session.client().await?;
    let list = if document.is_some() { LayoutList::default() } else { client.layouts().await? };
    let mut requests = Vec::new();
    for known in &list.layouts {
        let name = &known.layout.name;
        let request = if known.file.is_some() { alone(&known.layout) } else { Ok(LayoutRequest::new(name)) };
        requests.push((name.clone(), request));
    }
    if let Some(document) = &document {
        requests.extend(document.layouts().map(|(name, layout)| (name.to_owned(), layout.and_then(|it| alone(&it)))));
        if requests.is_empty() {
            document.only()?;
        }
    }

    let shared: HashSet<&String> = list.warnings.iter().collect();
    let (mut results, mut warnings) = (Vec::new(), list.warnings.clone());
    for (name, request) in requests {
        let result = match request {
            Ok(layout) => plan_patiently(&*client, &change.onto(flags.narrow(layout))).await,
            Err(mistake) => {
                results.push((name, Err(mistake)));
                continue;
            }
        };
        let result = match (result, &document) {
            (Err(fault), _) if !is_about_layout(&fault) => return Err(fault),
            (Err(fault), Some(document)) => Err(document.locate(&name, fault)),
            (result, _) => result,
        };
        let own = result.iter().flat_map(|plan| &plan.warnings).filter(|warning| !shared.contains(warning));
        warnings.extend(own.map(|warning| format!("{name}: {warning}")));
        results.push((name, result));
    }
    results.extend(list.broken.into_iter().map(|(name, fault)| (name, Err(fault))));

    let valid = results.iter().all(|(_, result)| result.is_ok());
    let layouts = (results.iter())
        .map(|(layout, result)| Checked { layout, plan: result.as_ref().ok(), error: result.as_ref().err() })
        .collect();
    let reply = Reply::new(&Answer { valid, layouts, warnings: &warnings }, view::plan::checks(&results));
    Ok(reply.warnings(&warnings).code(if valid { 0 } else { FaultKind::InvalidLayout.exit_code() }))
}

/// A request that carries this one layout, so that the engine need not read all the others to find it.
fn alone(layout: &Layout) -> Result<LayoutRequest, Fault> {
    let document = config::render(std::slice::from_ref(layout), Format::Json)?;
    Ok(LayoutRequest { document: Some(document), ..LayoutRequest::new(&layout.name) })
}

/// Asks for a plan, at the pace that the daemon allows this user.
async fn plan_patiently(client: &dyn Client, request: &Request) -> Result<Plan, Fault> {
    let began = Instant::now();
    loop {
        match client.plan(request).await {
            Err(fault) if fault.kind == FaultKind::Busy && began.elapsed() < BUSY_TIMEOUT => {
                tokio::time::sleep(BUSY_PAUSE).await;
            }
            answer => return answer,
        }
    }
}

fn is_about_layout(fault: &Fault) -> bool {
    use FaultKind::{DoesNotFit, InvalidArgs, InvalidLayout, UnknownLayout};
    matches!(fault.kind, InvalidArgs | InvalidLayout | UnknownLayout | DoesNotFit)
}
