//! Reads the part of a `migctl report` that describes the hardware. Keys that it does not know are passed over.

use std::fs::File;
use std::io::Read;
use std::path::Path;

use serde::Deserialize;
use serde_json::Value;

/// The `format` and `version` of a report. The version rises only when a key changes its meaning or goes.
pub const REPORT_FORMAT: &str = "migd-report";
pub const REPORT_VERSION: u64 = 1;
const MAX_MIB: u64 = 64;

#[derive(Deserialize)]
pub struct Driver {
    pub driver_version: String,
    pub gpus: Vec<Gpu>,
    pub lost: Vec<Lost>,
}

#[derive(Deserialize)]
pub struct Lost {
    pub index: u32,
    pub address: Option<String>,
}

#[derive(Deserialize)]
pub struct Gpu {
    pub index: u32,
    pub address: String,
    pub uuid: Option<String>,
    pub name: String,
    pub device_id: u32,
    pub subsystem_id: u32,
    pub minor: Option<u32>,
    pub memory_mib: u64,
    pub persistence: Option<bool>,
    pub virtualized: bool,
    pub mig: Option<Mig>,
}

#[derive(Deserialize)]
pub struct Mig {
    pub enabled: bool,
    pub pending: bool,
    pub mode_needs_reset: bool,
    pub profiles: Vec<Profile>,
    pub instances: Vec<Instance>,
}

#[derive(Deserialize)]
pub struct Profile {
    pub name: String,
    pub id: u32,
    pub index: u32,
    pub max_instances: u32,
    pub memory_mib: u64,
    pub sms: u32,
    pub decoders: u32,
    pub encoders: u32,
    pub jpeg: u32,
    pub ofa: u32,
    pub placements: Vec<Placement>,
}

#[derive(Clone, Copy, Deserialize)]
pub struct Placement {
    pub start: u32,
    pub size: u32,
}

#[derive(Deserialize)]
pub struct Instance {
    pub id: u8,
    pub profile_id: u32,
    pub placement: Placement,
    pub compute: Vec<Compute>,
    #[serde(default)]
    pub compute_profiles: Vec<ComputeProfile>,
}

#[derive(Deserialize)]
pub struct Compute {
    pub id: u8,
    pub profile_index: u32,
    pub slices: u16,
    pub sms: u32,
    pub placement: Option<Placement>,
}

#[derive(Deserialize)]
pub struct ComputeProfile {
    pub index: u32,
    pub slices: u16,
    pub max_instances: u32,
    pub sms: u32,
    pub placements: Vec<Placement>,
}

/// Gives the report's `driver`, and that as text. An error is the cause and the next step.
pub fn read(path: &Path) -> Result<(Driver, String), String> {
    let mut bytes = Vec::new();
    File::open(path)
        .and_then(|file| file.take((MAX_MIB << 20) + 1).read_to_end(&mut bytes))
        .map_err(|error| format!("{error}; check the path and its permissions"))?;
    if bytes.len() as u64 > MAX_MIB << 20 {
        return Err(format!("it is larger than {MAX_MIB} MiB, which no report is; {ANOTHER}"));
    }
    let report: Value = match &bytes[..] {
        [0x1f, 0x8b, ..] | [b'P', b'K', 3, 4, ..] => return Err("it is compressed; unpack it first".to_owned()),
        [0xff, 0xfe, ..] | [0xfe, 0xff, ..] => return Err("it is UTF-16; save it with the UTF-8 encoding".to_owned()),
        _ if bytes.trim_ascii().is_empty() => return Err(format!("it is empty; {ANOTHER}")),
        [0xef, 0xbb, 0xbf, json @ ..] | json => serde_json::from_slice(json).map_err(|error| match error.is_eof() {
            true => format!("it is cut short at line {}; copy it again", error.line()),
            false => format!("it is not JSON: {error}; {ANOTHER}"),
        })?,
    };
    if report["format"] != REPORT_FORMAT {
        return Err(format!("it is not a report, as its \"format\" is not {REPORT_FORMAT:?}; {ANOTHER}"));
    }
    match report["version"].as_u64() {
        Some(REPORT_VERSION) => {}
        Some(version @ REPORT_VERSION..) => {
            return Err(format!("it has version {version} and this migd reads version {REPORT_VERSION}; upgrade migd"));
        }
        _ => return Err(damaged("it has no valid \"version\"")),
    }
    if report["driver"].is_null() {
        let why = report["missing"]["driver"].as_str().unwrap_or("it does not say why").escape_debug();
        return Err(format!("it holds no GPUs ({why}); write another once the driver answers"));
    }
    let driver = Driver::deserialize(&report["driver"]).map_err(|error| damaged(format!("in \"driver\": {error}")))?;
    Ok((driver, report["driver"].to_string()))
}

const ANOTHER: &str = "write one with `migctl report -o FILE`";

pub fn damaged(cause: impl std::fmt::Display) -> String {
    format!("it is damaged: {cause}; {ANOTHER}")
}
