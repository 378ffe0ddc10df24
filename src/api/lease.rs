//! Converts a request for a lease to the arguments of `Acquire`, and back.

use std::collections::HashMap;
use std::time::Duration;

use zbus::Variant;

use super::arguments::{CallOptions, OptionValue};
use super::options::{decode_gpus, entries, in_option, invalid, unknown_option};
use crate::model::{Fault, LeaseRequest, ParseError, in_usec, parse_duration, parse_wait};

const KNOWN: &str = "name (s), gpus (as), for (s or t), wait (s or t), bind (b), user (s), job (t)";
/// The most bytes in one argument, which is far above any profile, lease name, GPU or duration.
const LONGEST_WORD: usize = 256;

pub fn encode_lease(request: &LeaseRequest) -> (String, HashMap<&'static str, Variant<'static>>) {
    let gpus: Vec<String> = request.gpus.iter().map(ToString::to_string).collect();
    let options = [
        ("name", request.name.as_ref().map(|name| name.to_string().into())),
        ("gpus", (!gpus.is_empty()).then(|| gpus.into())),
        ("for", request.duration.map(|duration| in_usec(duration).into())),
        ("wait", (!request.wait.is_zero()).then(|| in_usec(request.wait).into())),
        ("bind", request.bind.then(|| true.into())),
        ("user", request.user.clone().map(Into::into)),
        ("job", request.job.map(|job| u64::from(job).into())),
    ];
    (request.demand.to_string(), options.into_iter().filter_map(|(key, value)| Some((key, value?))).collect())
}

/// Reads the arguments of `Acquire`. An ignored option could leave a lease that never ends, so an unknown one is
/// refused.
pub fn decode_lease(profile: &str, options: CallOptions<'_>) -> Result<LeaseRequest, Fault> {
    let mut request = LeaseRequest::new(parse(profile)?);
    for (key, value) in entries(options)? {
        let decoded = match (key, &value) {
            ("name", OptionValue::Text(name)) => parse(name).map(|name| request.name = Some(name)),
            ("gpus", OptionValue::List(gpus)) => decode_gpus(gpus).map(|gpus| request.gpus = gpus),
            ("user", OptionValue::Text(user)) => {
                check_lease_word(user).map(|user| request.user = Some(user.to_owned()))
            }
            ("job", OptionValue::Number(id)) => {
                let id = u32::try_from(*id).ok().filter(|id| *id != 0);
                id.map(|id| request.job = Some(id)).ok_or_else(|| invalid("give the id of a Slurm job"))
            }
            ("for", value) => duration(value, parse_duration).map(|duration| request.duration = Some(duration)),
            ("wait", value) => duration(value, parse_wait).map(|duration| request.wait = duration),
            ("bind", OptionValue::Flag(on)) => {
                request.bind = *on;
                Ok(())
            }
            _ => Err(unknown_option(KNOWN)),
        };
        decoded.map_err(|fault| in_option(key, &fault))?;
    }
    if request.job.is_some() && (request.bind || request.name.is_some() || request.duration.is_some()) {
        return Err(invalid("a job's lease ends with its job; leave out \"bind\", \"name\" and \"for\""));
    }
    Ok(request)
}

/// Refuses a value that is too long to be valid, so that no error message quotes a huge one.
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

fn duration(value: &OptionValue<'_>, parse: fn(&str) -> Result<Duration, ParseError>) -> Result<Duration, Fault> {
    match value {
        OptionValue::Number(usec) => Ok(Duration::from_micros(*usec)),
        OptionValue::Text(text) => parse(check_lease_word(text)?).map_err(|error| invalid(error.to_string())),
        _ => Err(invalid("give a time such as \"2h\" (s), or microseconds (t)")),
    }
}
