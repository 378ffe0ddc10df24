//! The plans of several layouts, from one read of the administrator's files.

use std::sync::Arc;

use super::preview;
use crate::config::{Document, LoadedSettings};
use crate::engine::context::Context;
use crate::engine::sources::Sources;
use crate::model::{
    Change, CheckedLayout, Fault, FaultKind, KnownLayout, LayoutList, LayoutRequest, Observation, Request, Settings,
    Viewer,
};

/// Plans each named layout. A request's document stands in for `layouts.d`. A fault that is not about one layout would
/// be the same for all, so it ends the call.
pub fn plan_each(
    context: &Context,
    names: &[String],
    request: &Request,
    observation: &Observation,
    viewer: &Viewer,
) -> Result<Vec<CheckedLayout>, Fault> {
    let options = request.layout().cloned().unwrap_or_default();
    let layouts = match &options.document {
        Some(text) => layouts_of(options.document_name.as_deref().unwrap_or("document"), text, names)?.into(),
        None => context.sources.layouts(),
    };
    let files = ReadOnce { loaded: context.sources.loaded_settings(), defaults: context.sources.defaults(), layouts };
    let mut request =
        Request { change: Change::Layout(LayoutRequest::default()), hardware_only: true, ..request.clone() };
    let check = |name: &String| {
        let LayoutRequest { mode_only, defer_instances, .. } = options;
        request.change = Change::Layout(LayoutRequest { mode_only, defer_instances, ..LayoutRequest::new(name) });
        match preview::plan(context, &files, &request, observation, viewer) {
            Err(fault) if !is_about_layout(&fault) => Err(fault),
            result => Ok(CheckedLayout::new(name, result)),
        }
    };
    names.iter().map(check).collect()
}

/// The layouts of a document that have these names.
fn layouts_of(origin: &str, text: &str, names: &[String]) -> Result<LayoutList, Fault> {
    let document = Document::parse_for_each(origin, text, names)?;
    let mut list = LayoutList::default();
    for name in names {
        match document.layout(name) {
            Some(Ok(layout)) => list.layouts.push(KnownLayout { layout, file: Some(origin.to_owned()) }.into()),
            Some(Err(mistake)) => drop(list.broken.insert(name.clone(), mistake)),
            None => drop(list.broken.insert(name.clone(), crate::config::unknown_layout(name, &document.names()))),
        }
    }
    Ok(list)
}

fn is_about_layout(fault: &Fault) -> bool {
    use FaultKind::{DoesNotFit, InvalidArgs, InvalidLayout, UnknownLayout};
    matches!(fault.kind, InvalidArgs | InvalidLayout | UnknownLayout | DoesNotFit)
}

/// The files as they were at the start of the call. Reading them for each layout would take quadratic time.
struct ReadOnce {
    loaded: LoadedSettings,
    defaults: Settings,
    layouts: Arc<LayoutList>,
}

impl Sources for ReadOnce {
    fn loaded_settings(&self) -> LoadedSettings {
        self.loaded.clone()
    }

    fn defaults(&self) -> Settings {
        self.defaults.clone()
    }

    fn layouts(&self) -> Arc<LayoutList> {
        self.layouts.clone()
    }
}
