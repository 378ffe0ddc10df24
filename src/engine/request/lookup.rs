//! Finds the layout that a request names.

use crate::config::{self, Document};
use crate::engine::sources::Sources;
use crate::model::{
    Change, Fault, FaultKind, KnownLayout, Layout, LayoutList, LayoutRequest, Observation, Remedy, Request, SmallChange,
};
use crate::plan;

/// The layouts of `layouts.d`, then the generated ones. Without a driver there are only the files.
pub fn all_layouts(sources: &dyn Sources, observation: Option<&Observation>) -> LayoutList {
    let mut list = LayoutList::clone(&sources.layouts());
    for layout in observation.map(plan::generated_layouts).unwrap_or_default() {
        if list.layouts.iter().all(|known| known.layout.name != layout.name) {
            list.layouts.push(KnownLayout { layout, file: None }.into());
        }
    }
    list
}

/// The request's own file, if it has one.
pub fn parse_document(request: &LayoutRequest) -> Result<Option<Document>, Fault> {
    let origin = request.document_name.as_deref().unwrap_or("document");
    request.document.as_deref().map(|text| Document::parse_for(origin, text, &request.name)).transpose()
}

/// Looks in the request's document, then in `layouts.d`, then among the inline and the generated layouts.
pub fn find_layout(
    sources: &dyn Sources,
    name: &str,
    document: Option<&Document>,
    observation: &Observation,
) -> Result<Layout, Fault> {
    if name.is_empty() {
        let unnamed = || Fault::new(FaultKind::InvalidArgs, "no layout is named").advise(Remedy::ListLayouts);
        return document.ok_or_else(unnamed)?.only();
    }
    if let Some(layout) = document.and_then(|document| document.layout(name)) {
        return layout;
    }
    let files = sources.layouts();
    if let Some(known) = files.layouts.iter().find(|known| known.layout.name == name) {
        return Ok(known.layout.clone());
    }
    // A generated layout of the same name is not what that file's author meant.
    if let Some(mistake) = files.broken.get(name) {
        return Err(mistake.clone());
    }
    match (config::parse_inline(name), document) {
        (Some(Ok(inline)), Some(_)) => {
            let message = format!(
                "the file has no layout named {name:?}, and an inline layout cannot be combined with a file; name one \
                 of the file's layouts, or leave the file out to apply {}",
                inline.name
            );
            return Err(Fault::new(FaultKind::UnknownLayout, message));
        }
        (Some(layout), _) => return layout,
        (None, _) => {}
    }
    if let Some(layout) = plan::generated_layout(name, observation) {
        return Ok(layout);
    }
    let list = all_layouts(sources, Some(observation));
    let mut known = document.map(Document::names).unwrap_or_default();
    known.extend(list.layouts.iter().map(|known| known.layout.name.as_str()));
    // The name may well be in the file that is broken.
    Err(files.warnings.iter().fold(config::unknown_layout(name, &known), Fault::and))
}

/// Whether a request brings units of its own to bind. Those in `layouts.d` are the administrator's.
pub fn brings_units(request: &Request) -> bool {
    match &request.change {
        Change::Layout(layout) => parse_document(layout).ok().flatten().is_some_and(|document| {
            let mut layouts = document.layouts().filter_map(|(_, layout)| layout.ok());
            layouts.any(|layout| layout.entries.iter().any(|entry| entry.want.has_units()))
        }),
        Change::Small(SmallChange::Add(_, Some(binding))) => !binding.units.is_empty(),
        _ => false,
    }
}
