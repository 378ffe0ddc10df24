//! The schema of one layout: a list of entries, each with GPUs and what they should hold.

use std::collections::BTreeMap;

use super::binding::{binding, check_unique};
use super::budget::{Budget, Counted};
use super::printable::is_printable;
use super::suggest;
use super::tree::{Field, Mistake, Node, Position, Value, parse_at};
use crate::model::{Counts, Entry, Filter, GpuRef, ListedInstance, MAX_GPUS, ProfileName, Selector, Want};

const ENTRY_KEYS: [&str; 9] = [
    "devices",
    "device-filter",
    "mig-enabled",
    "mig-devices",
    "mig-instances",
    "on-demand",
    "slurm-shard",
    "name",
    "units",
];
const COUNTS: &str = "a map of profile to count, such as {\"3g.40gb\": 2}, or keep";

pub fn entries(layout: &Field, budget: &mut Budget) -> Result<Vec<Entry>, Mistake> {
    match &layout.node.value {
        // Collecting into a box leaves no spare capacity, which matters because the daemon keeps every layout.
        Value::List(items) if !items.is_empty() => {
            items.iter().map(|item| entry(item, budget)).collect::<Result<Box<_>, _>>().map(Vec::from)
        }
        Value::List(_) | Value::Null => Err(layout.at.mistake("it has no entries; add one, such as `- devices: all`")),
        _ => Err(layout.node.expected("a list of entries (each starts with \"- \" in YAML, or has [[ ]] in TOML)")),
    }
}

/// Where a layout names each profile.
pub fn profiles(layout: &Field) -> Vec<(ProfileName, Position)> {
    let under = |key| layout.node.items().iter().filter_map(move |entry| entry.get(key));
    let counted = under("mig-devices").flat_map(Node::fields).map(|field| (Some(&*field.key), field.at));
    let placed = under("mig-instances").flat_map(Node::items).filter_map(|instance| instance.get("profile"));
    let named = counted.chain(placed.map(|profile| (profile.text(), profile.at)));
    named.filter_map(|(text, at)| Some((text?.parse().ok()?, at))).collect()
}

fn entry(node: &Node, budget: &mut Budget) -> Result<Entry, Mistake> {
    node.check_keys("an entry with the keys devices and mig-enabled", &ENTRY_KEYS)?;
    let devices = devices(required(node, "devices", "all, or a list of GPUs")?)?;
    budget.spend(Counted::ListedGpus, devices.as_ref().map_or(0, Vec::len), node.at)?;
    let filters = node.get("device-filter").map_or(Ok(Vec::new()), filters)?;
    let want = match (with_shards(node, want(node)?)?, binding(node)?) {
        (want, None) => want,
        (Want::Disabled, Some(binding)) => Want::Whole(binding.into()),
        (want, Some(_)) => {
            let message = if want.is_whole_pool() {
                "a pool's GPUs go to leases, so they cannot have a name; remove this, or `on-demand`"
            } else {
                "with MIG on, a name belongs to one instance; write it as \
                 `mig-instances: [{profile: 3g, name: chat}]`, or set mig-enabled to false"
            };
            return Err(node.get("name").unwrap_or(node).at.mistake(message));
        }
    };
    Ok(Entry { selector: Selector { devices, filters }, want })
}

fn required<'a>(map: &'a Node, key: &str, value: &str) -> Result<&'a Node, Mistake> {
    map.get(key).ok_or_else(|| map.at.mistake(format!("{key:?} is missing; set it to {value}")))
}

fn devices(node: &Node) -> Result<Option<Vec<GpuRef>>, Mistake> {
    const WHAT: &str = "all, or a list of GPU indexes, PCI addresses or UUIDs";
    if node.is_null() {
        return Err(node.expected(WHAT));
    }
    let is_all = |item: &Node| item.text().is_some_and(|text| text.trim().eq_ignore_ascii_case("all"));
    if matches!(node.items(), [only] if is_all(only)) {
        return Ok(None);
    }
    let mut devices = Vec::new();
    for item in node.items() {
        // A template may turn a whole list into one string: "0,1" or "[0, 1]".
        let text = item.text().ok_or_else(|| item.expected(WHAT))?.trim();
        let text = text.strip_prefix('[').and_then(|rest| rest.strip_suffix(']')).unwrap_or(text);
        for word in text.split(',') {
            let word = word.trim().trim_matches(['"', '\'']);
            let (first, last) = word.split_once('-').unwrap_or((word, word));
            match small_number(first).zip(small_number(last)) {
                Some((first, last)) if first > last => {
                    return Err(item.at.mistake(format!("the range {first}-{last} is empty; write {last}-{first}")));
                }
                Some((first, last)) => devices.extend((first..=last).take(MAX_GPUS + 1).map(GpuRef::Index)),
                None => devices.push(parse_at(item.at, word)?),
            }
            if devices.len() > MAX_GPUS {
                return Err(item.at.mistake(format!("more than {MAX_GPUS} GPUs are listed; use `devices: all`")));
            }
        }
    }
    devices.shrink_to_fit();
    Ok(Some(devices))
}

fn filters(node: &Node) -> Result<Vec<Filter>, Mistake> {
    // mig-parted reads an empty string as no filter.
    if node.text() == Some("") {
        return Ok(Vec::new());
    }
    const WHAT: &str = "a PCI id such as 0x20B210DE, or part of a product name";
    let filter = |item: &Node| match item.text().map(str::trim) {
        Some(text) if !is_printable(text) => Err(item.expected(WHAT)),
        _ => item.parse(WHAT),
    };
    node.items().iter().map(filter).collect()
}

fn want(entry: &Node) -> Result<Want, Mistake> {
    let enabled = boolean(required(entry, "mig-enabled", "true or false")?)?;
    let on_demand = entry.given("on-demand").map_or(Ok(false), boolean)?;
    let mig_off = if on_demand { Want::Disabled.pooled() } else { Want::Disabled };
    let (node, want) = match (entry.given("mig-devices"), entry.given("mig-instances")) {
        (Some(_), Some(second)) => return Err(second.at.mistake("give mig-devices or mig-instances, not both")),
        (Some(node), None) => (node, mig_devices(node)?),
        (None, Some(node)) => (node, Want::listed(instances(node)?)),
        (None, None) if !enabled => return Ok(mig_off),
        (None, None) if on_demand => return Ok(Want::Devices(Counts::new()).pooled()),
        // Either guess could destroy instances, or leave some that should go.
        (None, None) => {
            return Err(entry.at.mistake(
                "\"mig-devices\" is missing or empty; give profiles and counts, {} for no instances, \
                 or keep to leave them alone",
            ));
        }
    };
    match want {
        Want::Keep if enabled && on_demand => {
            Err(node.at.mistake("a pool cannot have `mig-devices: keep`; list its fixed instances instead"))
        }
        _ if enabled && on_demand => Ok(want.pooled()),
        _ if enabled => Ok(want),
        Want::Devices(counts) if counts.is_empty() => Ok(mig_off),
        Want::Placed(instances) if instances.is_empty() => Ok(mig_off),
        _ => Err(node.at.mistake("a GPU has no instances while mig-enabled is false; set it to true, or remove these")),
    }
}

/// Gives a pool to Slurm, if the entry has `slurm-shard`.
fn with_shards(entry: &Node, want: Want) -> Result<Want, Mistake> {
    let Some(node) = entry.get("slurm-shard") else { return Ok(want) };
    let profile: ProfileName = node.parse("a profile such as 1g.10gb")?;
    let message = if !want.is_pool() || !want.enabled() {
        "slurm-shard needs a pool; write `mig-enabled: true` and `on-demand: true` beside it".to_owned()
    } else if want.has_instances() {
        "Slurm may give this GPU out whole, so it can have no fixed instances; remove those".to_owned()
    } else if profile.compute_slices.is_some() {
        format!("{profile} is a compute instance; write slurm-shard: {}", profile.gpu_instance())
    } else {
        return Ok(Want::SlurmShards(profile));
    };
    Err(node.at.mistake(message))
}

fn boolean(node: &Node) -> Result<bool, Mistake> {
    crate::model::parse_boolean(node.text().unwrap_or_default()).map_err(|_| node.expected("true or false"))
}

/// Reads a number up to 65535, which is far above any real count, and low enough that no sum overflows. Templates write
/// 2 as "2" or 2.0.
pub fn small_number(text: &str) -> Option<u32> {
    let text = text.trim();
    text.strip_suffix(".0").unwrap_or(text).parse::<u16>().ok().map(u32::from)
}

fn number(node: &Node, what: &str) -> Result<u32, Mistake> {
    node.text().and_then(small_number).ok_or_else(|| node.expected(what))
}

fn mig_devices(node: &Node) -> Result<Want, Mistake> {
    match &node.value {
        Value::Map(fields) => counts(fields).map(Want::Devices),
        Value::List(_) => {
            let mistake = node.expected(COUNTS);
            Err(mistake.at.mistake(format!("{}; remove the \"-\" before each profile, or the [ ]", mistake.message)))
        }
        _ if node.text().is_some_and(|text| text.trim().eq_ignore_ascii_case("keep")) => Ok(Want::Keep),
        _ => Err(node.expected(COUNTS)),
    }
}

fn counts(fields: &[Field]) -> Result<Counts, Mistake> {
    let mut counts = Counts::new();
    let mut seen = BTreeMap::new();
    for field in fields {
        if let Some(inner) = field.node.fields().first() {
            let key = suggest::quoted(&format!("{}.{}", field.key, inner.key));
            return Err(field
                .at
                .mistake(format!("expected a count, found a map; in TOML a profile needs quotes: {key}")));
        }
        let profile: ProfileName = parse_at(field.at, &field.key)?;
        if let Some(first) = seen.insert(profile.clone(), field.at) {
            return Err(field.duplicate(first));
        }
        let count = number(&field.node, &format!("how many {profile} to make, such as 1"))?;
        if count > 0 {
            counts.insert(profile, count);
        }
    }
    Ok(counts)
}

fn instances(node: &Node) -> Result<Vec<ListedInstance>, Mistake> {
    match &node.value {
        Value::List(items) => {
            let instances: Vec<ListedInstance> = items.iter().map(instance).collect::<Result<_, _>>()?;
            check_unique(items.iter().zip(&instances).filter_map(|(node, it)| Some((node.at, it.binding.as_ref()?))))?;
            Ok(instances)
        }
        _ => Err(node.expected("a list such as [{profile: 3g.40gb, name: chat}]")),
    }
}

fn instance(node: &Node) -> Result<ListedInstance, Mistake> {
    node.check_keys(
        "an instance such as {profile: 3g.40gb, name: chat}",
        &["profile", "start", "compute", "compute-profile", "name", "units"],
    )?;
    let named = required(node, "profile", "a profile such as 3g.40gb")?;
    let profile: ProfileName = named.parse("a profile such as 3g.40gb")?;
    if let Some(width) = profile.compute_slices {
        let whole = profile.gpu_instance();
        let message = format!("{profile} is a compute instance; write profile: {whole} and compute: [{width}]");
        return Err(named.at.mistake(message));
    }
    let start = node.get("start").map(|start| number(start, "a memory slice such as 4")).transpose()?;
    let compute = match node.given("compute") {
        Some(widths) => compute_widths(widths, &profile)?,
        None => vec![profile.slices],
    };
    let compute_profile = match node.given("compute-profile") {
        Some(id) if compute.len() != 1 => {
            return Err(id.at.mistake("compute-profile is for a GPU instance with one compute instance; remove it"));
        }
        id => id.map(|id| number(id, "a compute profile's id, such as 8")).transpose()?,
    };
    Ok(ListedInstance { binding: binding(node)?, profile, start, compute, compute_profile })
}

fn compute_widths(node: &Node, profile: &ProfileName) -> Result<Vec<u32>, Mistake> {
    let widths = node.items().iter().map(|item| number(item, "a number of slices such as 1"));
    let mut widths: Vec<u32> = widths.collect::<Result<_, _>>()?;
    // For a profile that is given by its id, only the GPU knows the number of slices.
    let is_overfull = profile.id.is_none() && widths.iter().copied().fold(0, u32::saturating_add) > profile.slices;
    if widths.contains(&0) || is_overfull {
        let total = if profile.id.is_none() { format!(", {} in all", profile.slices) } else { String::new() };
        return Err(node.at.mistake(format!("compute instances of {profile} take 1 or more slices each{total}")));
    }
    widths.sort_unstable_by(|a, b| b.cmp(a));
    Ok(widths)
}
