//! Reads the part of a `migctl report` that describes the hardware. Keys that it does not know are passed over.

use std::fs::File;
use std::io::Read;
use std::path::Path;

use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;

/// The `format` and `version` of a report. The version rises only when a key changes its meaning or goes.
pub const REPORT_FORMAT: &str = "migd-report";
pub const REPORT_VERSION: u64 = 1;
const MAX_MIB: u64 = 64;
/// The limit on the part that is kept in memory. That of 256 full GPUs is under half of it.
const MAX_DRIVER_MIB: usize = 16;
/// The most characters that a message quotes from a report.
const MAX_QUOTED: usize = 300;

/// The top of a report, with each part still as text. A tree of every value could take a hundred times the file's size.
#[derive(Default, Deserialize)]
#[serde(default, bound(deserialize = "'de: 'a"))]
struct Parts<'a> {
    format: Option<&'a RawValue>,
    version: Option<&'a RawValue>,
    driver: Option<&'a RawValue>,
    missing: Option<&'a RawValue>,
}

/// Why parts are missing.
#[derive(Deserialize)]
struct Missing {
    driver: String,
}

#[derive(Serialize, Deserialize)]
pub struct Driver {
    pub driver_version: String,
    pub gpus: Vec<Gpu>,
    pub lost: Vec<Lost>,
}

#[derive(Serialize, Deserialize)]
pub struct Lost {
    pub index: u32,
    pub address: Option<String>,
}

#[derive(Serialize, Deserialize)]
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

#[derive(Serialize, Deserialize)]
pub struct Mig {
    pub enabled: bool,
    pub pending: bool,
    pub mode_needs_reset: bool,
    pub profiles: Vec<Profile>,
    pub instances: Vec<Instance>,
}

#[derive(Serialize, Deserialize)]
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

#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Placement {
    pub start: u32,
    pub size: u32,
}

#[derive(Serialize, Deserialize)]
pub struct Instance {
    pub id: u8,
    pub profile_id: u32,
    pub placement: Placement,
    pub compute: Vec<Compute>,
    #[serde(default)]
    pub compute_profiles: Vec<ComputeProfile>,
}

#[derive(Serialize, Deserialize)]
pub struct Compute {
    pub id: u8,
    pub profile_index: u32,
    pub slices: u16,
    pub sms: u32,
    pub placement: Option<Placement>,
}

#[derive(Serialize, Deserialize)]
pub struct ComputeProfile {
    pub index: u32,
    pub slices: u16,
    pub max_instances: u32,
    pub sms: u32,
    pub placements: Vec<Placement>,
}

/// Gives the report's `driver`. An error is the cause and the next step.
pub fn read(path: &Path) -> Result<Driver, String> {
    let mut bytes = Vec::new();
    File::open(path)
        .and_then(|file| file.take((MAX_MIB << 20) + 1).read_to_end(&mut bytes))
        .map_err(|error| format!("{error}; check the path and its permissions"))?;
    if bytes.len() as u64 > MAX_MIB << 20 {
        return Err(format!("it is larger than {MAX_MIB} MiB, which no report is; {ANOTHER}"));
    }
    let report: Parts = match &bytes[..] {
        [0x1f, 0x8b, ..] | [b'P', b'K', 3, 4, ..] => return Err("it is compressed; unpack it first".to_owned()),
        [0xff, 0xfe, ..] | [0xfe, 0xff, ..] => return Err("it is UTF-16; save it with the UTF-8 encoding".to_owned()),
        _ if bytes.trim_ascii().is_empty() => return Err(format!("it is empty; {ANOTHER}")),
        [0xef, 0xbb, 0xbf, json @ ..] | json => match serde_json::from_slice(json) {
            Ok(parts) => parts,
            Err(error) if error.is_eof() => {
                return Err(format!("it is cut short at line {}; copy it again", error.line()));
            }
            Err(error) => match serde_json::from_slice::<&RawValue>(json) {
                Ok(_) => Parts::default(),
                Err(_) => return Err(format!("it is not JSON: {}; {ANOTHER}", shortened(error))),
            },
        },
    };
    if parse::<&str>(report.format) != Some(REPORT_FORMAT) {
        return Err(format!("it is not a report, as its \"format\" is not {REPORT_FORMAT:?}; {ANOTHER}"));
    }
    match parse(report.version) {
        Some(REPORT_VERSION) => {}
        Some(version @ REPORT_VERSION..) => {
            return Err(format!("it has version {version} and this migd reads version {REPORT_VERSION}; upgrade migd"));
        }
        _ => return Err(damaged("it has no valid \"version\"")),
    }
    let Some(text) = report.driver.map(RawValue::get) else {
        let why = parse(report.missing).map_or("it does not say why".to_owned(), |it: Missing| shortened(it.driver));
        return Err(format!("it holds no GPUs ({}); write another once the driver answers", why.escape_debug()));
    };
    if text.len() > MAX_DRIVER_MIB << 20 {
        return Err(damaged(format!("its \"driver\" is larger than {MAX_DRIVER_MIB} MiB")));
    }
    serde_json::from_str(text).map_err(|error| damaged(format!("in \"driver\": {error}")))
}

fn parse<'a, T: Deserialize<'a>>(part: Option<&'a RawValue>) -> Option<T> {
    serde_json::from_str(part?.get()).ok()
}

fn shortened(text: impl std::fmt::Display) -> String {
    text.to_string().chars().take(MAX_QUOTED).collect()
}

const ANOTHER: &str = "write one with `migctl report -o FILE`";

pub fn damaged(cause: impl std::fmt::Display) -> String {
    format!("it is damaged: {}; {ANOTHER}", shortened(cause))
}
