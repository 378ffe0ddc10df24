//! Named instances with a service each, for the tests of those.

use std::collections::BTreeMap;

use migd::model::{Change, GpuRef, JobReport, JobResult, Request, SmallChange};

use super::host::{Serving, locate};
use super::{World, from_file};

/// The unit that the tests bind to a name.
pub fn model(name: &str) -> String {
    format!("model@{name}.service")
}

/// An entry for one GPU from words such as `3g:chat`, `1g:asr@6` and `2g`. A name that starts with `_` has no unit.
pub fn entry_of(gpu: u32, instances: &str) -> String {
    let instance = |word: &str| {
        let (word, start) =
            word.split_once('@').map_or((word, String::new()), |(it, at)| (it, format!(", start: {at}")));
        match word.split_once(':') {
            None => format!("{{profile: {word}{start}}}"),
            Some((profile, name)) => match name.strip_prefix('_') {
                Some(name) => format!("{{profile: {profile}, name: {name}{start}}}"),
                None => format!("{{profile: {profile}, name: {name}, units: [model@{name}]{start}}}"),
            },
        }
    };
    let instances: Vec<String> = instances.split_whitespace().map(instance).collect();
    format!("{{devices: [{gpu}], mig-enabled: true, mig-instances: [{}]}}", instances.join(", "))
}

/// A layout with these words for each GPU in turn.
pub fn serve(gpus: &[&str]) -> Request {
    from_file(&gpus.iter().zip(0..).map(|(instances, gpu)| entry_of(gpu, instances)).collect::<Vec<_>>().join(", "))
}

pub fn resize(name: &str, profile: &str) -> Request {
    Request::small(SmallChange::Resize(name.to_owned(), profile.parse().unwrap()))
}

pub fn begin_maintenance(gpus: &[u32]) -> Request {
    Request {
        gpus: gpus.iter().copied().map(GpuRef::Index).collect(),
        ..Change::BeginMaintenance("upgrade".into()).into()
    }
}

pub fn end_maintenance() -> Request {
    Request::small(SmallChange::EndMaintenance)
}

impl World {
    /// A host with no clients, on which these names' units are installed and enabled.
    pub fn with_models(spec: &str, names: &[&str]) -> Self {
        let world = Self::new(spec);
        world.add_models(names);
        world
    }

    pub fn add_models(&self, names: &[&str]) {
        let host = &mut *self.host.state();
        (host.enabled, host.running) = Default::default();
        host.installed.extend(names.iter().map(|name| model(name)));
        host.enabled.extend(names.iter().map(|name| model(name)));
    }

    /// Applies a request with a fresh trace.
    #[track_caller]
    pub fn change(&self, request: &Request) -> JobReport {
        self.trace.clear();
        self.expect(request, JobResult::Applied)
    }

    /// What each bound unit that runs was started with.
    pub fn serving(&self) -> BTreeMap<String, Serving> {
        self.host.state().serving.clone()
    }

    /// Each service that runs, as its name with the simulator's profile and place of what it was started on.
    pub fn services(&self) -> Vec<String> {
        let describe = |Serving { name, uuids, .. }: Serving| {
            let place = |uuid: &String| {
                self.machine(|machine| match locate(machine, uuid) {
                    Some((gpu, Some(at), _)) => {
                        format!("{gpu}:{}@{at}", machine.gpus[gpu].instance_at(at).unwrap().profile)
                    }
                    Some((gpu, None, _)) => format!("{gpu}:whole"),
                    None => "gone".to_owned(),
                })
            };
            format!("{name} {}", uuids.iter().map(place).collect::<Vec<_>>().join(" "))
        };
        self.serving().into_values().map(describe).collect()
    }

    /// The names of the services that were stopped since the trace was cleared.
    pub fn stopped_models(&self) -> Vec<String> {
        let name = |effect: String| effect["stop model@".len()..effect.len() - ".service".len()].to_owned();
        self.trace.only(&["stop model@"]).into_iter().map(name).collect()
    }
}
