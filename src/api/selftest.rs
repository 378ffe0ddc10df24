//! A self-test's request as the arguments of `SelfTest` and `PlanSelfTest`, and back.

use std::collections::HashMap;

use zbus::Variant;

use super::options::{Options, decode_options, microseconds};
use crate::model::{Fault, FaultKind, MAX_GPUS, ParseError, Request, SelfTestOptions};

pub fn encode_selftest(
    request: &Request,
    options: SelfTestOptions,
) -> (Vec<String>, HashMap<&'static str, Variant<'static>>) {
    let wait_idle = request.wait_idle.map(|limit| ("wait-idle", microseconds(limit).into()));
    let options = wait_idle.into_iter().chain([("mode", options.mode.into())]).collect();
    (request.gpus.iter().map(ToString::to_string).collect(), options)
}

/// Returns the request and its `wait` option.
pub fn decode_selftest(gpus: &[String], mut options: Options) -> Result<(Request, bool), Fault> {
    let invalid = |message: String| Fault::new(FaultKind::InvalidArgs, message);
    let refuse = |key: &str| {
        let known = "mode (b), wait (b), wait-idle (s or t)";
        invalid(format!("option {key:?}: unknown, or of the wrong type; the options are {known}"))
    };
    let mode = options.remove("mode").map_or(Ok(false), |mode| mode.try_into().map_err(|_| refuse("mode")))?;
    if let Some(key) = options.keys().find(|key| !["wait", "wait-idle"].contains(&key.as_str())) {
        return Err(refuse(key));
    }
    if gpus.len() > MAX_GPUS {
        return Err(invalid(format!("name at most {MAX_GPUS} GPUs")));
    }
    let gpus = gpus.iter().map(|gpu| gpu.parse()).collect::<Result<_, ParseError>>();
    let gpus = gpus.map_err(|error| invalid(error.to_string()))?;
    let (request, wait) = decode_options(String::new(), options)?;
    Ok((Request { gpus, selftest: Some(SelfTestOptions { mode }), ..request }, wait))
}
