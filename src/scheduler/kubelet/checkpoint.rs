//! The file in which kubelet records each device that it gives to a pod.
//!
//! Pods outlive a kubelet that is stopped, and then only this file knows their devices. It also has the devices of
//! init containers, which the PodResources API leaves out.

use std::collections::BTreeMap;
use std::io::ErrorKind;
use std::path::Path;

use serde::Deserialize;

use super::pod_resources::PluginDevices;
use crate::model::{Fault, FaultKind};

const FILE: &str = "kubelet_internal_checkpoint";

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct File {
    data: Checkpoint,
}

/// What the file holds. Go writes an empty list or map as `null`. No key may be missing, or a file in another format
/// would read as a node on which no pod has a device.
#[derive(Default, Deserialize)]
#[serde(rename_all = "PascalCase")]
pub struct Checkpoint {
    #[serde(deserialize_with = "Option::deserialize")]
    pod_device_entries: Option<Vec<Entry>>,
    #[serde(deserialize_with = "Option::deserialize")]
    registered_devices: Option<BTreeMap<String, Option<Vec<String>>>>,
}

#[derive(Deserialize)]
struct Entry {
    #[serde(rename = "PodUID")]
    pod_uid: String,
    #[serde(rename = "ResourceName")]
    resource: String,
    /// By NUMA node.
    #[serde(rename = "DeviceIDs", deserialize_with = "Option::deserialize")]
    ids: Option<BTreeMap<String, Vec<String>>>,
}

impl Checkpoint {
    pub fn exists(folder: &Path) -> bool {
        folder.join(FILE).exists()
    }

    /// Reads the file in kubelet's `device-plugins` folder. A node that never had a plugin has none.
    pub fn read(folder: &Path) -> Result<Self, Fault> {
        let path = folder.join(FILE);
        match std::fs::read(&path).and_then(|bytes| Ok(serde_json::from_slice::<File>(&bytes)?)) {
            Ok(file) => Ok(file.data),
            Err(error) if error.kind() == ErrorKind::NotFound => Ok(Self::default()),
            Err(error) => Err(Fault::new(FaultKind::Vetoed, format!("cannot read {}: {error}", path.display()))),
        }
    }

    /// Each pod's UID with its devices. kubelet drops a pod that has ended only at its next write.
    pub fn given(&self) -> impl Iterator<Item = (&str, PluginDevices)> {
        self.pod_device_entries.iter().flatten().map(|entry| {
            let ids = entry.ids.iter().flat_map(BTreeMap::values).flatten().cloned().collect();
            (entry.pod_uid.as_str(), PluginDevices { resource: entry.resource.clone(), ids })
        })
    }

    /// The devices that plugins had advertised.
    pub fn advertised(&self) -> Vec<PluginDevices> {
        let resources = self.registered_devices.clone().into_iter().flatten();
        resources.map(|(resource, ids)| PluginDevices { resource, ids: ids.unwrap_or_default() }).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const SOUND: &str = r#"{"Data": {
        "PodDeviceEntries": [{"PodUID": "a", "ResourceName": "nvidia.com/gpu", "DeviceIDs": {"-1": ["MIG-1"]}}],
        "RegisteredDevices": null}, "Checksum": 1}"#;

    #[test]
    fn a_file_that_lacks_a_key_is_an_error_and_no_idle_node() {
        let folder = tempfile::tempdir().unwrap();
        let read = |text: &str| {
            std::fs::write(folder.path().join(FILE), text).unwrap();
            Checkpoint::read(folder.path())
        };
        let sound = read(SOUND).unwrap();
        assert_eq!(
            sound.given().map(|(pod, given)| (pod, given.ids)).collect::<Vec<_>>(),
            [("a", vec!["MIG-1".into()])]
        );
        for key in ["Data", "PodDeviceEntries", "DeviceIDs", "RegisteredDevices"] {
            let fault = read(&SOUND.replace(key, "Other")).err().expect(key);
            assert!(fault.message.contains(key), "{fault}");
        }
    }
}
