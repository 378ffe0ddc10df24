//! The arguments of `FollowLabel`.

use super::options::invalid;
use crate::model::Fault;

/// The most bytes in a Node's name, which is more than in a label's value.
const LONGEST_NAME: usize = 253;

/// Refuses what cannot be a Node's name and a label's value. Both end up in commands that migd suggests.
pub fn check_label(node: &str, layout: &str) -> Result<(), Fault> {
    let is_name = |text: &str| {
        text.len() <= LONGEST_NAME && text.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"._-".contains(&byte))
    };
    if !node.is_empty() && is_name(node) && is_name(layout) {
        return Ok(());
    }
    Err(invalid(format!(
        "give a Node's name and its label's value, each of at most {LONGEST_NAME} letters, digits, `.`, `_` and `-`"
    )))
}
