//! `migctl plan --all`: whether each layout of a file, or of the host, can be applied.

use std::collections::HashSet;

use serde::Serialize;

use super::request::{ChangeArgs, LayoutArgs};
use crate::api::Client;
use crate::config::{self, Format};
use crate::model::{CheckedLayout, Fault, FaultKind, Layout, LayoutRequest, Request};
use crate::terminal::layout_file::LayoutFile;
use crate::terminal::reply::Reply;
use crate::terminal::session::Session;
use crate::terminal::view;

#[derive(Serialize)]
struct Answer {
    valid: bool,
    layouts: Vec<CheckedLayout>,
    warnings: Vec<String>,
}

pub async fn run(session: &Session<'_>, flags: &LayoutArgs, change: &ChangeArgs) -> Result<Reply, Fault> {
    let file = flags.read_file()?;
    let client = session.client().await?;
    let request = |document| change.onto(flags.narrow(LayoutRequest { document, ..LayoutRequest::default() }));
    let (layouts, mut warnings) = match &file {
        Some(file) => (check_file(&*client, file, request).await?, Vec::new()),
        None => check_host(&*client, &request(None)).await?,
    };

    let shared: HashSet<String> = warnings.iter().cloned().collect();
    for CheckedLayout { layout, plan, .. } in &layouts {
        let own = plan.iter().flat_map(|plan| &plan.warnings).filter(|warning| !shared.contains(*warning));
        warnings.extend(own.map(|warning| format!("{layout}: {warning}")));
    }
    let answer = Answer { valid: layouts.iter().all(|checked| checked.error.is_none()), layouts, warnings };
    let code = if answer.valid { 0 } else { FaultKind::InvalidLayout.exit_code() };
    Ok(Reply::new(&answer, view::plan::checks(&answer.layouts)).warnings(&answer.warnings).code(code))
}

/// The host's layouts, and the warnings about its files.
async fn check_host(client: &dyn Client, request: &Request) -> Result<(Vec<CheckedLayout>, Vec<String>), Fault> {
    let list = client.layouts().await?;
    let names: Vec<String> = list.layouts.iter().map(|known| known.layout.name.clone()).collect();
    let mut checked = Vec::new();
    for some in names.chunks(CheckedLayout::MOST_PER_CALL) {
        checked.extend(client.plan_each(some, request).await?);
    }
    checked.extend(list.broken.into_iter().map(|(name, fault)| CheckedLayout::new(&name, Err(fault))));
    Ok((checked, list.warnings))
}

/// A file's layouts, in their order. `request` makes the request for a document.
async fn check_file(
    client: &dyn Client,
    LayoutFile { text, document, .. }: &LayoutFile,
    request: impl Fn(Option<String>) -> Request,
) -> Result<Vec<CheckedLayout>, Fault> {
    let layouts: Vec<(&str, Result<Layout, Fault>)> = document.layouts().collect();
    if layouts.is_empty() {
        document.only()?;
    }
    let mut checked = Vec::new();
    for some in layouts.chunks(CheckedLayout::MOST_PER_CALL) {
        let sound: Vec<Layout> = some.iter().filter_map(|(_, layout)| layout.clone().ok()).collect();
        let names: Vec<String> = sound.iter().map(|layout| layout.name.clone()).collect();
        // A call carries only its own layouts, so that the engine does not parse the whole file for each.
        let part = config::render(&sound, Format::Json)?;
        let shorter = if part.len() < text.len() { part } else { text.clone() };
        let mut answers = client.plan_each(&names, &request(Some(shorter))).await?.into_iter();
        let located =
            |it: CheckedLayout| CheckedLayout { error: it.error.map(|fault| document.locate(&it.layout, fault)), ..it };
        checked.extend(some.iter().filter_map(|(name, layout)| match layout {
            Ok(_) => answers.next().map(located),
            Err(mistake) => Some(CheckedLayout::new(name, Err(mistake.clone()))),
        }));
    }
    Ok(checked)
}
