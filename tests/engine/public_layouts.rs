//! Layout files that others have published. They are not part of this repository.

use migd::config::{Document, read_document};
use migd::gpu::sim::machine::{BOARDS, Board};
use migd::model::{Counts, Entry, FaultKind, Filter, JobResult, Layout, LayoutRequest, Request, Want};

use crate::world::*;

const DGX_STATION: &str = "3xA100-80GB,DGX-Display,A100-80GB";

/// Judged from the simulator's table and the file alone: the filter matches, and the board has each profile.
fn is_written_for(entry: &Entry, board: &Board) -> bool {
    let admits = |filter: &Filter| matches!(filter, Filter::PciId { device, .. } if *device == board.device_id);
    let limit = |name: String| board.profiles.iter().find(|profile| profile.name == name).map(|it| it.max_instances);
    let has_all = |counts: &Counts| counts.iter().all(|(name, count)| limit(name.to_string()) >= Some(*count));
    (entry.selector.filters.is_empty() || entry.selector.filters.iter().any(admits))
        && !matches!(&entry.want, Want::Devices(counts) if !has_all(counts))
}

fn hosts_for(layout: &Layout) -> Vec<String> {
    if layout.name.contains("dgx-station") {
        return vec![DGX_STATION.to_owned()];
    }
    let suits = |board: &&Board| {
        let mut entries = layout.entries.iter();
        let is_filtered = layout.entries.iter().any(|entry| !entry.selector.filters.is_empty());
        let for_it = |entry| is_written_for(entry, board);
        !board.profiles.is_empty() && if is_filtered { entries.any(for_it) } else { entries.all(for_it) }
    };
    BOARDS.iter().filter(suits).map(|board| format!("8x{}", board.key)).collect()
}

fn assert_applies(request: &Request, layout: &Layout, world: &World) {
    let case = format!("{} on {}", layout.name, world.status().gpus[0].gpu.name);
    let report = world.submit(request).unwrap_or_else(|fault| panic!("{case}: {fault}"));
    assert!(matches!(report.result, JobResult::Applied | JobResult::Unchanged), "{case}");
    for status in world.status().gpus.iter().filter(|status| status.gpu.mig.is_some()) {
        let entry = layout.entries.iter().rfind(|entry| entry.selector.matches(&status.gpu)).unwrap();
        let enabled = status.gpu.mig.as_ref().unwrap().enabled;
        assert_eq!(if enabled { Want::Devices(status.devices.clone()) } else { Want::Disabled }, entry.want);
    }
}

#[test]
#[ignore = "needs MIGD_PUBLIC_LAYOUTS, a folder of published mig-parted files"]
fn every_layout_applies_on_each_board_that_it_was_written_for_and_else_is_refused() {
    let folder = std::env::var("MIGD_PUBLIC_LAYOUTS").expect("MIGD_PUBLIC_LAYOUTS names the folder");
    let mut applies = 0;
    for path in std::fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path()) {
        let (file, text) = (path.file_name().unwrap().to_string_lossy(), read_document(&path).unwrap());
        let document = Document::parse(&file, &text).unwrap();
        let mut on_boards = 0;
        for name in document.names() {
            let request = Request::from(LayoutRequest { document: Some(text.clone()), ..LayoutRequest::new(name) });
            let layout = document.layout(name).unwrap().unwrap();
            let hosts = hosts_for(&layout);
            hosts.iter().for_each(|host| assert_applies(&request, &layout, &World::new(host)));
            applies += hosts.len();
            if !hosts.is_empty() {
                on_boards += 1;
            } else {
                let faults: Vec<_> = BOARDS.iter().map(|board| World::new(&board.key).refusal(&request)).collect();
                let misfit = faults.iter().find(|fault| fault.kind == FaultKind::DoesNotFit);
                println!("{file}: {name}: {}", misfit.unwrap_or_else(|| panic!("no board has the profiles of {name}")));
            }
        }
        println!("{file}: of {} layouts, {on_boards} apply", document.names().len());
    }
    println!("{applies} applies in all");
    assert!(applies > 0);
}
