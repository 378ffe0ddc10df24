//! Converts a self-test's request to the arguments of `SelfTest` and `PlanSelfTest`, and back.

use std::collections::HashMap;

use zbus::Variant;

use super::arguments::{CallOptions, OptionValue, Pairs};
use super::options::{decode_gpus, decode_options, encode_request, entries, in_option, unknown_option};
use crate::model::{Change, Fault, Request, SelfTestOptions};

const KNOWN: &str = "mode (b), wait (b), wait-idle (s or t)";

/// The arguments of `SelfTest` and `PlanSelfTest`.
pub fn encode_selftest(request: &Request) -> (Vec<String>, HashMap<&'static str, Variant<'_>>) {
    let (_, mut options) = encode_request(request);
    options.remove("gpus");
    (request.gpus.iter().map(ToString::to_string).collect(), options)
}

/// Reads the arguments of `SelfTest` and `PlanSelfTest` into the request and its `wait` option.
pub fn decode_selftest(gpus: &[&str], options: CallOptions<'_>) -> Result<(Request, bool), Fault> {
    let (mut mode, mut common) = (false, Vec::new());
    for option in entries(options)? {
        match option {
            ("mode", OptionValue::Flag(on)) => mode = on,
            ("wait" | "wait-idle", _) => common.push(option),
            (key, _) => return Err(in_option(key, &unknown_option(KNOWN))),
        }
    }
    let (request, wait) = decode_options("", Pairs(common))?;
    Ok((Request { gpus: decode_gpus(gpus)?, change: Change::SelfTest(SelfTestOptions { mode }), ..request }, wait))
}
