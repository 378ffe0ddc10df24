//! Named instances and the units that are bound to them.

mod boots;
mod maintenance;
mod names;
mod units;

use crate::world::*;

const NAMES: [&str; 5] = ["asr", "chat", "embed", "rerank", "tts"];
const LAYOUT: [&str; 2] = ["3g:chat 2g:asr 1g:rerank", "2g:embed 1g:tts"];

/// Five services on two GPUs.
fn serving_host() -> World {
    let world = World::with_models("2xH100", &NAMES);
    world.change(&serve(&LAYOUT));
    assert_eq!(world.services().len(), 5);
    world.trace.clear();
    world
}
