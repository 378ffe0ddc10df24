//! A self-test's request as the arguments of `SelfTest` and `PlanSelfTest`, and back.

use std::collections::HashMap;

use zbus::Variant;

use super::arguments::{CallOptions, OptionValue, Pairs};
use super::options::{decode_gpus, decode_options, entries, invalid, microseconds, shown};
use crate::model::{Fault, Request, SelfTestOptions};

pub fn encode_selftest(
    request: &Request,
    options: SelfTestOptions,
) -> (Vec<String>, HashMap<&'static str, Variant<'static>>) {
    let wait_idle = request.wait_idle.map(|limit| ("wait-idle", microseconds(limit).into()));
    let options = wait_idle.into_iter().chain([("mode", options.mode.into())]).collect();
    (request.gpus.iter().map(ToString::to_string).collect(), options)
}

/// Reads the arguments of `SelfTest` and `PlanSelfTest` into the request and its `wait` option.
pub fn decode_selftest(gpus: &[&str], options: CallOptions<'_>) -> Result<(Request, bool), Fault> {
    let (mut mode, mut common) = (false, Vec::new());
    for option in entries(options)? {
        match option {
            ("mode", OptionValue::Flag(on)) => mode = on,
            ("wait" | "wait-idle", _) => common.push(option),
            (key, _) => {
                let (key, known) = (shown(key), "mode (b), wait (b), wait-idle (s or t)");
                return Err(invalid(format!(
                    "option \"{key}\": unknown, or of the wrong type; the options are {known}"
                )));
            }
        }
    }
    let (request, wait) = decode_options("", Pairs(common))?;
    Ok((Request { gpus: decode_gpus(gpus)?, selftest: Some(SelfTestOptions { mode }), ..request }, wait))
}
