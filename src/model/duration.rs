//! Durations, as people write them in flags and options.

use std::time::Duration;

use super::ParseError;

const LONGEST: Duration = Duration::from_secs(365 * 24 * 60 * 60);
const EXPECTED: &str = "a duration of at most a year, such as 90s, 10m or 1h30m";

/// The wait that has no end. On D-Bus it is the largest number of microseconds.
pub const FOREVER: Duration = Duration::from_micros(u64::MAX);

pub fn in_usec(duration: Duration) -> u64 {
    duration.as_micros().try_into().unwrap_or(u64::MAX)
}

/// Reads how long a request waits: a duration, or `forever`.
pub fn parse_wait(text: &str) -> Result<Duration, ParseError> {
    if text.trim().eq_ignore_ascii_case("forever") {
        return Ok(FOREVER);
    }
    parse_duration(text).map_err(|error| ParseError { expected: format!("{}, or forever", error.expected), ..error })
}

/// Reads a duration, with its units in any case. A bare number is seconds, as in systemd.
pub fn parse_duration(text: &str) -> Result<Duration, ParseError> {
    let (word, lower) = (text.trim(), text.trim().to_ascii_lowercase());
    let parsed = word.parse().map(Duration::from_secs).or_else(|_| humantime::parse_duration(&lower));
    let Some(duration) = parsed.ok().filter(|duration| *duration <= LONGEST) else {
        return Err(ParseError::new(text, with_units(word).unwrap_or_else(|| EXPECTED.to_owned())));
    };
    // To systemd and to humantime, a capital M is a month.
    match humantime::parse_duration(word) {
        Ok(months) if months != duration => {
            let days = months.as_secs() / (24 * 60 * 60);
            Err(ParseError::new(text, format!("one duration: write {lower} for minutes, or {days}d for months")))
        }
        _ => Ok(duration),
    }
}

/// What to write for a time with colons, such as Slurm's `1:00:00` and `2-12:00:00`.
fn with_units(word: &str) -> Option<String> {
    let (days, clock) = word.split_once('-').map_or((None, word), |(days, clock)| (Some(days), clock));
    let numbers = days.into_iter().chain(clock.split(':')).map(|number| number.parse().ok());
    let numbers: Vec<u32> = numbers.collect::<Option<_>>()?;
    let spelt = |units: &str| {
        let parts = numbers.iter().zip(units.chars()).filter(|(number, _)| **number > 0);
        Some(parts.map(|(number, unit)| format!("{number}{unit}")).collect::<String>()).filter(|it| !it.is_empty())
    };
    let spelling = match (days, numbers.len()) {
        (Some(_), 2..=4) => spelt("dhms")?,
        (None, 3) => spelt("hms")?,
        (None, 2) => format!("{} or {}", spelt("hm")?, spelt("ms")?),
        _ => return None,
    };
    Some(format!("a duration with units; write {spelling}"))
}
