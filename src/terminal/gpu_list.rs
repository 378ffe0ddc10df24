//! The value of `--gpu`.

use std::str::FromStr;

use crate::model::{GpuRef, MAX_GPUS, ParseError};

/// GPUs as a command line names them, in the forms that migctl prints. `all` is the empty list.
#[derive(Debug, Clone)]
pub struct GpuList(Vec<GpuRef>);

impl GpuList {
    /// The GPUs of a flag that may be given several times. It is empty for all of them.
    pub fn merge(lists: &[Self]) -> Vec<GpuRef> {
        if lists.iter().any(|list| list.0.is_empty()) {
            return Vec::new();
        }
        lists.iter().flat_map(|list| list.0.clone()).collect()
    }
}

impl FromStr for GpuList {
    type Err = ParseError;

    fn from_str(text: &str) -> Result<Self, ParseError> {
        if text.trim().eq_ignore_ascii_case("all") {
            return Ok(Self(Vec::new()));
        }
        match range(text.trim()) {
            None => Ok(Self(vec![text.parse()?])),
            Some((first, last)) if first <= last && (last as usize) < MAX_GPUS => {
                Ok(Self((first..=last).map(GpuRef::Index).collect()))
            }
            Some(_) => Err(ParseError::new(text, format!("a rising range of indexes below {MAX_GPUS}, such as 0-3"))),
        }
    }
}

fn range(text: &str) -> Option<(u32, u32)> {
    let (first, last) = text.split_once('-')?;
    Some((first.parse().ok()?, last.parse().ok()?))
}
