//! Values as text.

pub(crate) fn join<T: ToString>(items: impl IntoIterator<Item = T>, separator: &str) -> String {
    items.into_iter().map(|item| item.to_string()).collect::<Vec<_>>().join(separator)
}

/// A short name for some data, the same in every process.
pub(crate) fn digest(data: &impl serde::Serialize) -> String {
    use sha2::Digest;
    let hash = sha2::Sha256::digest(serde_json::to_vec(data).unwrap_or_default());
    hash.iter().take(8).map(|byte| format!("{byte:02x}")).collect()
}
