//! Layouts written in one word: `3g.40gb,1g.10gb:4`, or with ids `9,19,19`.

use super::entry::small_number;
use super::suggest::quoted;
use crate::model::{Counts, Entry, Fault, FaultKind, Layout, ParseError, ProfileName, Selector, Want};

/// Reads an inline layout, or gives `None` if `text` is a name. The layout selects all GPUs, and is named by its own
/// tidied text.
pub fn parse_inline(text: &str) -> Option<Result<Layout, Fault>> {
    is_inline(text).then(|| {
        layout(text).map_err(|cause| Fault::new(FaultKind::InvalidLayout, format!("layout {}: {cause}", quoted(text))))
    })
}

/// Whether a text is an inline layout. A lone word that merely starts like a profile, such as `3g-training`, is a name.
fn is_inline(text: &str) -> bool {
    let is_profile = |word: &str| {
        word.parse::<ProfileName>().is_ok_and(|profile| !profile.suffix.starts_with('-') || profile.suffix == "-me")
    };
    text.contains([',', ':'])
        || is_profile(text)
        || is_profile(&text.to_ascii_lowercase().replacen("gb.me", "gb+me", 1))
}

fn layout(text: &str) -> Result<Layout, String> {
    if text.split(',').all(|item| item.trim().is_empty()) {
        return Err("it names no profile; write it as 3g.40gb,1g.10gb:4".to_owned());
    }
    let mut counts = Counts::new();
    let mut words = Vec::new();
    for item in text.split(',').map(str::trim) {
        let (profile, count) = parse_item(item)?;
        words.push(if count == 1 { profile.to_string() } else { format!("{profile}:{count}") });
        let total = counts.entry(profile).or_default();
        *total = total.saturating_add(count);
    }
    let entry = Entry { selector: Selector::default(), want: Want::Devices(counts) };
    Ok(Layout { name: words.join(","), entries: vec![entry] })
}

/// A profile and its count. A layout destroys what it leaves out, so an item that asks for nothing is refused.
fn parse_item(item: &str) -> Result<(ProfileName, u32), String> {
    if item.is_empty() {
        return Err(
            "a comma has no profile beside it, as when a variable is empty; add the profile, or remove the comma"
                .to_owned(),
        );
    }
    let (profile, count) = item.split_once(':').unwrap_or((item, "1"));
    let profile: ProfileName =
        profile.parse().map_err(|error: ParseError| format!("{} is not {}", quoted(profile), error.expected))?;
    if profile.id.is_some() && item.contains(':') {
        return Err(format!(
            "{} is ambiguous: nvidia-smi reads a placement there, and migd a count; repeat the id for a count, as in \
             {profile},{profile}, or give placements under `mig-instances` in a file",
            quoted(item)
        ));
    }
    match small_number(count) {
        None => Err(format!("{} is not a count; write it as {profile}:2", quoted(count))),
        Some(0) => Err(format!(
            "{} is ambiguous: nvidia-smi reads one instance at placement 0, and migd a count of zero; write {profile} \
             for one, or leave it out for none (all-enabled has no instances). Placements go under \
             `mig-instances` in a file",
            quoted(item)
        )),
        Some(count) => Ok((profile, count)),
    }
}
