//! The task that keeps migd's CDI devices in line with NVIDIA's spec.

use crate::daemon::service::handle::Service;
use crate::device_files::is_own_cdi_file;
use crate::engine::Engine;
use crate::host::folder_watch::FolderWatch;

/// Follows NVIDIA's spec until the daemon stops. It watches only while migd has a CDI device, so that no other host's
/// daemon is woken.
pub async fn run(service: Service) {
    let mut view = service.view.subscribe();
    let mut watch = None;
    while !view.borrow_and_update().stopping {
        if !service.engine.has_cdi_devices() {
            watch = None;
        } else if watch.is_none() {
            let folders = service.engine.cdi_folders().into();
            let begun = FolderWatch::new().and_then(|mut watch| watch.follow(folders).map(|()| watch));
            watch = begun.inspect_err(|error| tracing::warn!("cannot follow NVIDIA's CDI spec: {error}")).ok();
            // It may have been written just before the watch began.
            service.blocking(Engine::follow_nvidia_spec).await;
        }
        let spec_changed = async {
            match &mut watch {
                Some(watch) => watch.changed(|name| !is_own_cdi_file(name)).await,
                None => std::future::pending().await,
            }
        };
        tokio::select! {
            Ok(()) = spec_changed => service.blocking(Engine::follow_nvidia_spec).await,
            _ = view.changed() => {}
        }
    }
}
