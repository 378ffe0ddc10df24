//! The boards that can be simulated. `docs/development/simulator.md` gives the source of each.

use std::sync::LazyLock;

use serde::{Deserialize, Serialize};

pub const MAX_GPUS: usize = 256;

/// A model of GPU.
#[derive(Debug, Default, Deserialize)]
pub struct Board {
    pub key: String,
    pub aliases: Vec<String>,
    pub name: String,
    pub device_id: u32,
    /// 0 on an integrated GPU, which does not support the memory call.
    pub memory_mib: u64,
    /// `nvmlDeviceArchitecture_t`.
    pub architecture: u32,
    /// Empty on a board without MIG.
    pub profiles: Vec<Profile>,
}

/// A GPU instance profile. A row of `boards.json` gives the fields in this order.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Profile {
    pub name: String,
    pub index: u32,
    pub id: u32,
    pub slices: u32,
    pub max_instances: u32,
    pub memory_mib: u64,
    pub sms: u32,
    pub copy_engines: u32,
    pub decoders: u32,
    pub encoders: u32,
    pub jpeg: u32,
    pub ofa: u32,
    /// Memory slices of each placement.
    pub size: u32,
    pub starts: Vec<u32>,
    /// The size at each start, on a replayed board where they differ.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub sizes: Vec<u32>,
    /// Replaces the compute profiles that the rules would give.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub compute: Vec<ComputeProfile>,
}

/// A compute instance profile. Its id equals its index, as in every known log.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct ComputeProfile {
    pub id: u32,
    pub slices: u32,
    pub max_instances: u32,
    pub sms: u32,
    /// Each start and size, in compute slices of the GPU instance. Empty where places do not matter.
    pub placements: Vec<(u32, u32)>,
}

impl Profile {
    /// Each start and size.
    pub fn placements(&self) -> impl Iterator<Item = (u32, u32)> {
        self.starts.iter().enumerate().map(|(at, start)| (*start, *self.sizes.get(at).unwrap_or(&self.size)))
    }
}

/// Whether two runs of slices share one.
pub fn overlap(a: (u32, u32), b: (u32, u32)) -> bool {
    a.0 < b.0.saturating_add(b.1) && b.0 < a.0.saturating_add(a.1)
}

pub static BOARDS: LazyLock<Vec<Board>> =
    LazyLock::new(|| serde_json::from_str(include_str!("boards.json")).expect("the built-in table is valid"));

/// The board of each GPU in a spec such as `2xH100-80GB,A30-24GB`.
pub fn parse_spec(spec: &str) -> Result<Vec<&'static Board>, String> {
    let mut boards = Vec::new();
    for part in spec.split(',').map(str::trim) {
        let (count, name) = match part.split_once(['x', 'X']).map(|(count, name)| (count.trim(), name.trim())) {
            Some((count, name)) if !count.is_empty() && count.bytes().all(|byte| byte.is_ascii_digit()) => {
                (count.parse().unwrap_or(usize::MAX), name)
            }
            _ => (1, part),
        };
        let board = find(name)?;
        if count == 0 || count > MAX_GPUS - boards.len() {
            return Err(format!(
                "cannot simulate {spec:?}: give at least 1 GPU of a board, and at most {MAX_GPUS} in all"
            ));
        }
        boards.extend(std::iter::repeat_n(board, count));
    }
    Ok(boards)
}

fn find(name: &str) -> Result<&'static Board, String> {
    let is_named = |board: &&Board| board.aliases.iter().chain([&board.key]).any(|key| key.eq_ignore_ascii_case(name));
    BOARDS.iter().find(is_named).ok_or_else(|| {
        let keys: Vec<&str> = BOARDS.iter().map(|board| board.key.as_str()).collect();
        format!(
            "{name:?} is not a simulated board; write @REPORT, 8xA100-80GB or 2xH100-80GB,A30-24GB, using {}",
            keys.join(", ")
        )
    })
}
