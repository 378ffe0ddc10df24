//! The two calls of kubelet's PodResources API that migd makes, with only the fields that it uses.

use std::io;
use std::path::{Path, PathBuf};
use std::time::Duration;

use tonic::codegen::http::uri::PathAndQuery;
use tonic::transport::Endpoint;

use crate::model::root_cause;

const CALL_TIMEOUT: Duration = Duration::from_secs(10);
/// The largest reply. Shared GPUs have an entry for each replica.
const MAX_REPLY_BYTES: usize = 16 << 20;

#[derive(Clone, prost::Message)]
struct ListResponse {
    #[prost(message, repeated, tag = "1")]
    pods: Vec<PodResources>,
}

#[derive(Clone, prost::Message)]
struct AllocatableResponse {
    #[prost(message, repeated, tag = "1")]
    devices: Vec<PluginDevices>,
}

/// What kubelet has given one pod. Init containers that run to completion are left out.
#[derive(Clone, prost::Message)]
pub struct PodResources {
    #[prost(string, tag = "1")]
    pub name: String,
    #[prost(string, tag = "2")]
    pub namespace: String,
    #[prost(message, repeated, tag = "3")]
    pub containers: Vec<ContainerResources>,
}

#[derive(Clone, prost::Message)]
pub struct ContainerResources {
    #[prost(message, repeated, tag = "2")]
    pub devices: Vec<PluginDevices>,
    #[prost(message, repeated, tag = "5")]
    pub claims: Vec<Claim>,
}

/// Devices of one resource, from a device plugin.
#[derive(Clone, prost::Message)]
pub struct PluginDevices {
    #[prost(string, tag = "1")]
    pub resource: String,
    #[prost(string, repeated, tag = "2")]
    pub ids: Vec<String>,
}

/// A ResourceClaim, from a DRA driver.
#[derive(Clone, prost::Message)]
pub struct Claim {
    #[prost(message, repeated, tag = "4")]
    pub devices: Vec<ClaimedDevice>,
}

#[derive(Clone, prost::Message)]
pub struct ClaimedDevice {
    #[prost(string, tag = "2")]
    pub driver: String,
}

/// Why kubelet gave no answer.
#[derive(Debug, thiserror::Error)]
pub enum KubeletError {
    #[error("{0} does not exist; mount kubelet's pod-resources folder, or set MIGD_POD_RESOURCES_DIR")]
    NoSocket(PathBuf),
    #[error("nothing listens on {0}; start kubelet")]
    Stopped(PathBuf),
    #[error("kubelet does not answer on {0} ({1}); see its log")]
    Silent(PathBuf, String),
}

/// A client of kubelet. It connects for each call, so an idle process holds nothing open.
pub struct KubeletClient {
    socket: PathBuf,
}

impl KubeletClient {
    pub fn new(folder: &Path) -> Self {
        Self { socket: folder.join("kubelet.sock") }
    }

    pub fn has_socket(&self) -> bool {
        self.socket.exists()
    }

    /// The pods that have not ended, with their devices.
    pub async fn pods(&self) -> Result<Vec<PodResources>, KubeletError> {
        self.call("/v1.PodResourcesLister/List").await.map(|reply: ListResponse| reply.pods)
    }

    /// The healthy devices of every running plugin, allocated or not.
    pub async fn allocatable(&self) -> Result<Vec<PluginDevices>, KubeletError> {
        self.call("/v1.PodResourcesLister/GetAllocatableResources")
            .await
            .map(|reply: AllocatableResponse| reply.devices)
    }

    async fn call<Reply: prost::Message + Default + 'static>(
        &self,
        method: &'static str,
    ) -> Result<Reply, KubeletError> {
        if !self.has_socket() {
            return Err(KubeletError::NoSocket(self.socket.clone()));
        }
        let call = async {
            let channel = Endpoint::from_shared(format!("unix://{}", self.socket.display()))?.connect().await?;
            let mut client = tonic::client::Grpc::new(channel).max_decoding_message_size(MAX_REPLY_BYTES);
            client.ready().await?;
            let (path, codec) = (PathAndQuery::from_static(method), tonic_prost::ProstCodec::default());
            Ok::<_, Box<dyn std::error::Error>>(client.unary(tonic::Request::new(()), path, codec).await?.into_inner())
        };
        let reply = tokio::time::timeout(CALL_TIMEOUT, call).await.unwrap_or_else(|late| Err(late.into()));
        reply.map_err(|error| match root_cause(error.as_ref()) {
            cause
                if cause.downcast_ref().is_some_and(|io: &io::Error| io.kind() == io::ErrorKind::ConnectionRefused) =>
            {
                KubeletError::Stopped(self.socket.clone())
            }
            cause => KubeletError::Silent(self.socket.clone(), cause.to_string()),
        })
    }
}
