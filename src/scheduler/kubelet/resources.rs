//! The names that device plugins and DRA drivers give to GPUs and MIG devices.

pub const DRA_DRIVER: &str = "gpu.nvidia.com";
/// The resource that may stand for any device.
pub const ANY_RESOURCE: &str = "nvidia.com/gpu";
const MIG_RESOURCE: &str = "nvidia.com/mig-";

/// Whether a resource stands for GPUs. Network cards have resources under `nvidia.com` too.
pub fn is_gpu_resource(name: &str) -> bool {
    name.starts_with(ANY_RESOURCE) || name.starts_with(MIG_RESOURCE)
}

/// The UUID in a plugin's device ID, if it has one. A shared device has an ID for each replica, as `UUID::3`.
pub fn uuid_in(id: &str) -> Option<&str> {
    id.split("::").next().filter(|uuid| uuid.starts_with("GPU-") || uuid.starts_with("MIG-"))
}

/// Whether a plugin could offer a device as this resource. `slices` are its GPU instance's, and a whole GPU has none.
pub fn could_be(resource: &str, slices: Option<u32>) -> bool {
    let Some(profile) = resource.strip_prefix(MIG_RESOURCE) else { return true };
    slices.is_some_and(|slices| profile.split('.').any(|part| part == format!("{slices}g")))
}
