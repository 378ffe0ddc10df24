//! A request for a lease as the arguments of `Acquire`, and back.

use std::collections::HashMap;
use std::time::Duration;

use zbus::Variant;

use super::options::{Options, microseconds};
use crate::model::{Fault, FaultKind, LeaseRequest, MAX_GPUS, ParseError};

const KNOWN: &str = "name (s), gpus (as), for (s or t), wait (s or t), bind (b)";
/// Far above any profile, lease name, GPU or duration.
const LONGEST_WORD: usize = 256;

pub fn encode_lease(request: &LeaseRequest) -> (String, HashMap<&'static str, Variant<'static>>) {
    let gpus: Vec<String> = request.gpus.iter().map(ToString::to_string).collect();
    let options = [
        ("name", request.name.as_ref().map(|name| name.to_string().into())),
        ("gpus", (!gpus.is_empty()).then(|| gpus.into())),
        ("for", request.duration.map(|duration| microseconds(duration).into())),
        ("wait", (!request.wait.is_zero()).then(|| microseconds(request.wait).into())),
        ("bind", request.bind.then(|| true.into())),
    ];
    (request.profile.to_string(), options.into_iter().filter_map(|(key, value)| Some((key, value?))).collect())
}

/// An ignored option could leave a lease that never ends, so an unknown one is refused.
pub fn decode_lease(profile: &str, options: &Options) -> Result<LeaseRequest, Fault> {
    let mut request = LeaseRequest::new(parse(profile)?);
    for (key, value) in options {
        let decoded = match (key.as_str(), &**value) {
            ("name", Variant::Str(name)) => parse(name).map(|name| request.name = Some(name)),
            ("gpus", Variant::Array(gpus)) if gpus.len() <= MAX_GPUS => {
                let gpu = |gpu: &Variant| match gpu {
                    Variant::Str(gpu) => parse(gpu),
                    _ => Err(invalid("each GPU is a string")),
                };
                gpus.iter().map(gpu).collect::<Result<_, _>>().map(|gpus| request.gpus = gpus)
            }
            ("gpus", Variant::Array(_)) => Err(invalid(format!("name at most {MAX_GPUS} GPUs"))),
            ("for", value) => duration(value).map(|duration| request.duration = Some(duration)),
            ("wait", value) => duration(value).map(|duration| request.wait = duration),
            ("bind", Variant::Bool(on)) => {
                request.bind = *on;
                Ok(())
            }
            _ => Err(invalid(format!("unknown, or of the wrong type; the options are {KNOWN}"))),
        };
        decoded.map_err(|fault| fault.within(format_args!("option {key:.64?}")))?;
    }
    Ok(request)
}

/// Refuses a word that is too long to be any lease's name, before it can be quoted back.
pub fn check_lease_word(text: &str) -> Result<&str, Fault> {
    if text.len() <= LONGEST_WORD {
        Ok(text)
    } else {
        Err(invalid(format!("a value has at most {LONGEST_WORD} bytes")))
    }
}

fn parse<T: std::str::FromStr<Err = ParseError>>(text: &str) -> Result<T, Fault> {
    check_lease_word(text)?.parse().map_err(|error: ParseError| invalid(error.to_string()))
}

fn duration(value: &Variant<'_>) -> Result<Duration, Fault> {
    match value {
        Variant::U64(usec) => Ok(Duration::from_micros(*usec)),
        Variant::Str(text) => {
            humantime::parse_duration(check_lease_word(text)?).map_err(|error| invalid(error.to_string()))
        }
        _ => Err(invalid("give a time such as \"2h\" (s), or microseconds (t)")),
    }
}

fn invalid(message: impl Into<String>) -> Fault {
    Fault::new(FaultKind::InvalidArgs, message)
}
