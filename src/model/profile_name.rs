//! Names of MIG devices: `3g.40gb`, `1c.3g.40gb`, `1g.10gb+me`, `3g`, `9`.

use std::fmt;
use std::str::FromStr;

use serde_with::{DeserializeFromStr, SerializeDisplay};

use super::ParseError;

/// A MIG device's profile, as a user names it.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Hash, SerializeDisplay, DeserializeFromStr)]
pub struct ProfileName {
    /// Compute slices of the GPU instance.
    pub slices: u32,
    /// `None` stands for each GPU's profile of least memory.
    pub memory_gb: Option<u32>,
    /// Empty for a plain profile, else with its sign: `+me`, `+gfx`, `+me.all`, `-me`.
    pub suffix: String,
    /// Slices of the compute instance, where it is narrower than its GPU instance.
    pub compute_slices: Option<u32>,
    /// The ID column of `nvidia-smi mig -lgip`, where that is all the user gave. Each GPU has its own meaning for it,
    /// so until it is resolved there are no slices.
    pub id: Option<u32>,
}

impl ProfileName {
    /// Each GPU's plain profile of this size with the least memory.
    pub fn plain(slices: u32) -> Self {
        Self { slices, memory_gb: None, suffix: String::new(), compute_slices: None, id: None }
    }

    pub fn has_graphics(&self) -> bool {
        self.suffix.contains("+gfx")
    }

    /// Whether the GPU instance profile with this name and id can be the one that is meant.
    pub fn may_mean(&self, name: &Self, id: u32) -> bool {
        let is_alike = (name.slices, &name.suffix) == (self.slices, &self.suffix)
            && (self.memory_gb.is_none() || self.memory_gb == name.memory_gb);
        self.id.map_or(is_alike, |wanted| wanted == id)
    }

    /// This device's full name, given that of its GPU instance.
    pub fn inside(&self, instance: &Self) -> Self {
        instance.with_compute(self.compute_slices.unwrap_or(instance.slices))
    }

    /// The name of a compute instance of `slices` inside this GPU instance.
    pub fn with_compute(&self, slices: u32) -> Self {
        Self { compute_slices: (slices != self.slices).then_some(slices), ..self.clone() }
    }

    /// The name of the GPU instance that holds this device.
    pub fn gpu_instance(&self) -> Self {
        self.with_compute(self.slices)
    }

    /// Slices of the compute instance.
    pub fn width(&self) -> u32 {
        self.compute_slices.unwrap_or(self.slices)
    }
}

impl fmt::Display for ProfileName {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if let Some(id) = self.id {
            return f.pad(&id.to_string());
        }
        let compute = self.compute_slices.map(|slices| format!("{slices}c.")).unwrap_or_default();
        let memory = self.memory_gb.map(|size| format!(".{size}gb")).unwrap_or_default();
        f.pad(&format!("{compute}{}g{memory}{}", self.slices, self.suffix))
    }
}

impl FromStr for ProfileName {
    type Err = ParseError;

    /// Takes any case, nvidia-smi's `MIG ` prefix, and the name of a Kubernetes resource.
    fn from_str(text: &str) -> Result<Self, ParseError> {
        let lower = text.trim().to_ascii_lowercase();
        let name = lower.strip_prefix("mig ").unwrap_or(&lower).trim_start();
        // Layout names and Kubernetes resources write the suffix with a dot.
        let dotted = name.replacen("gb.me", "gb+me", 1).replacen("gb.gfx", "gb+gfx", 1);
        let resource = dotted.strip_prefix("nvidia.com/").unwrap_or(&dotted).strip_prefix("mig-");
        // A resource always has its memory in its name, and a layout may well be called `mig-3g` or `mig-2`.
        let of_resource = || parse(resource?).filter(|profile| profile.memory_gb.is_some());
        parse(name).or_else(of_resource).ok_or_else(|| {
            // People drop the last b.
            let stem = resource.unwrap_or(&dotted).replacen(".me", "+me", 1).replacen(".gfx", "+gfx", 1);
            let meant = parse(&stem).or_else(|| parse(&format!("{stem}b"))).filter(|it| it.id.is_none());
            ParseError::new(
                text,
                match meant {
                    Some(meant) => format!("a MIG profile; did you mean {meant}?"),
                    None => "a MIG profile such as 3g.40gb, 1g.10gb+me, 1c.3g.40gb or 3g".to_owned(),
                },
            )
        })
    }
}

fn parse(name: &str) -> Option<ProfileName> {
    if name.bytes().all(|byte| byte.is_ascii_digit()) {
        return Some(ProfileName { id: Some(name.parse::<u16>().ok()?.into()), ..ProfileName::plain(0) });
    }
    // The suffix comes off first, because `+me.all` holds a dot.
    let (stem, suffix) = name.split_at(name.find(['+', '-']).unwrap_or(name.len()));
    let is_word = |word: &str| !word.is_empty() && word.bytes().all(|byte| byte.is_ascii_alphanumeric());
    if !suffix.split(['+', '-', '.']).skip(1).all(is_word) {
        return None;
    }
    // Sixteen bits are plenty, and keep every sum of slices from overflowing.
    let number =
        |part: &str, unit: &str| part.strip_suffix(unit)?.parse::<u16>().ok().filter(|value| *value > 0).map(u32::from);
    let mut parts = stem.split('.').peekable();
    let compute = number(parts.peek()?, "c");
    if compute.is_some() {
        parts.next();
    }
    let slices = number(parts.next()?, "g")?;
    let memory_gb = match parts.next() {
        // An integrated GPU has no memory of its own.
        Some("0gb") => Some(0),
        Some(part) => Some(number(part, "gb")?),
        None => None,
    };
    let compute = compute.unwrap_or(slices);
    let whole = ProfileName { memory_gb, suffix: suffix.to_owned(), ..ProfileName::plain(slices) };
    (parts.next().is_none() && compute <= slices).then(|| whole.with_compute(compute))
}
