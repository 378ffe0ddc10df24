//! The connection to the API server.
//!
//! Every kind is a `DynamicObject`: the agent reads a few fields, and typed Pods and Nodes would double its build.

use std::time::Duration;

use k8s_openapi::api::core::v1::{Node, Pod};
use kube::api::{ApiResource, DynamicObject, GroupVersionKind, PatchParams};
use kube::config::KubeConfigOptions;
use kube::runtime::watcher;
use kube::{Api, Client, Config, Resource};
use serde_json::Value;

use crate::model::root_cause;

/// The name that the API server records for our writes.
pub const COMPONENT: &str = "mig-node-agent";
const REQUEST_TIMEOUT: Duration = Duration::from_secs(20);

/// Why the agent cannot start, or a pass cannot go on.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("cannot load credentials: {0}; set KUBECONFIG, or run in a pod with a service account")]
    Credentials(String),
    #[error("cannot handle signals: {0}")]
    Signals(std::io::Error),
    #[error("cannot watch layout files: {0}; raise fs.inotify.max_user_instances")]
    Inotify(std::io::Error),
    #[error("cannot serve the probes and metrics: {0}; change MIGD_LISTEN")]
    Listen(std::io::Error),
    #[error("the API server rejects the credentials; they will be read again")]
    Unauthorized,
    #[error("may not {action}: {cause}; compare the agent's permissions with kubernetes/base/rbac.yaml")]
    Forbidden { action: &'static str, cause: String },
    #[error("cannot {action}: {cause}; check NODE_NAME and MIGD_NAMESPACE")]
    NotFound { action: &'static str, cause: String },
    #[error("may not {action}: {cause}; see the cluster's admission policies")]
    Rejected { action: &'static str, cause: String },
    #[error("cannot {action}: {cause}")]
    Unavailable { action: &'static str, cause: String },
    #[error(
        "cannot trust the API server: {0}; it needs a certificate for its address that the configured CA has signed, \
         and that is not itself marked CA:TRUE"
    )]
    Untrusted(String),
    #[error("cannot {action} yet: {cause}")]
    TooManyRequests { action: &'static str, cause: String },
    #[error("cannot {action}, because it keeps changing under the agent's writes")]
    Conflict { action: &'static str },
    /// The Node has changed in something that this pass depends on, such as the layout that it asks for.
    #[error("the Node changed")]
    Superseded,
}

impl Error {
    /// Whether the same request will fail until an administrator acts.
    pub fn needs_administrator(&self) -> bool {
        matches!(self, Self::Forbidden { .. } | Self::Rejected { .. } | Self::NotFound { .. })
    }

    /// Whether the credentials are kubelet's, which may change their Node but not its taints.
    pub fn forbids_taints(&self) -> bool {
        matches!(self, Self::Forbidden { cause, .. } if cause.contains("not allowed to modify taints"))
    }

    fn new(action: &'static str, error: &kube::Error) -> Self {
        let kube::Error::Api(status) = error else {
            let cause = root_cause(error).to_string();
            return if is_tls_failure(error) { Self::Untrusted(cause) } else { Self::Unavailable { action, cause } };
        };
        let cause = status.message.clone();
        match status.code {
            400 | 422 => Self::Rejected { action, cause },
            401 => Self::Unauthorized,
            403 => Self::Forbidden { action, cause },
            404 => Self::NotFound { action, cause },
            409 => Self::Conflict { action },
            429 => Self::TooManyRequests { action, cause },
            _ => Self::Unavailable { action, cause },
        }
    }

    pub fn of_watch(action: &'static str, error: &watcher::Error) -> Self {
        match error {
            watcher::Error::InitialListFailed(error) | watcher::Error::WatchStartFailed(error) => {
                Self::new(action, error)
            }
            _ => Self::Unavailable { action, cause: root_cause(error).to_string() },
        }
    }
}

/// Whether the TLS handshake was refused, which the transport reports as invalid data.
fn is_tls_failure(error: &(dyn std::error::Error + 'static)) -> bool {
    match error.downcast_ref::<std::io::Error>() {
        Some(io) => io.kind() == std::io::ErrorKind::InvalidData || io.get_ref().is_some_and(|it| is_tls_failure(it)),
        None => error.source().is_some_and(is_tls_failure),
    }
}

/// Gives a request its deadline, and its error a context.
pub async fn call<T>(action: &'static str, request: impl Future<Output = kube::Result<T>>) -> Result<T, Error> {
    match tokio::time::timeout(REQUEST_TIMEOUT, request).await {
        Ok(reply) => reply.map_err(|error| Error::new(action, &error)),
        Err(_) => Err(Error::Unavailable { action, cause: "the API server did not answer in time".to_owned() }),
    }
}

/// Treats a deletion as successful if the object is already gone, or has been replaced.
pub fn or_gone<T>(deleted: Result<T, Error>) -> Result<(), Error> {
    match deleted {
        Ok(_) | Err(Error::NotFound { .. } | Error::Conflict { .. }) => Ok(()),
        Err(error) => Err(error),
    }
}

/// Patch options that name the agent as the fields' manager.
pub fn as_agent() -> PatchParams {
    PatchParams { field_manager: Some(COMPONENT.to_owned()), ..PatchParams::default() }
}

/// The items of a JSON list; none for any other value.
pub fn items(list: &Value) -> &[Value] {
    list.as_array().map_or(&[], Vec::as_slice)
}

/// Whether a watch has only fallen too far behind. The watcher then lists again by itself.
pub fn has_expired(error: &watcher::Error) -> bool {
    matches!(error, watcher::Error::WatchError(status) if status.code == 410)
}

/// A client with credentials.
#[derive(Clone)]
pub struct Cluster {
    /// Repeats a request that the API server has no room for, after the time in its `Retry-After`.
    retrying: Client,
    /// Repeats nothing. A disruption budget refuses an eviction with the same 429, which the agent has to see.
    not_retrying: Client,
}

impl Cluster {
    /// Loads the credentials. A broken KUBECONFIG is an error, never a reason to try another identity.
    pub async fn connect() -> Result<Self, Error> {
        let config = if std::env::var_os("KUBECONFIG").is_some_and(|paths| !paths.is_empty()) {
            Config::from_kubeconfig(&KubeConfigOptions::default()).await.map_err(|error| error.to_string())
        } else {
            Config::incluster().map_err(|error| error.to_string())
        };
        let config = config.map_err(Error::Credentials)?;
        let client = |retries| {
            let mut config = config.clone();
            config.default_retry = retries;
            Client::try_from(config).map_err(|error| Error::Credentials(error.to_string()))
        };
        Ok(Self { retrying: client(true)?, not_retrying: client(false)? })
    }

    pub fn nodes(&self) -> Api<DynamicObject> {
        Api::all_with(self.retrying.clone(), &ApiResource::erase::<Node>(&()))
    }

    pub fn pods(&self) -> Api<DynamicObject> {
        Api::all_with(self.retrying.clone(), &ApiResource::erase::<Pod>(&()))
    }

    /// The objects of one kind in a namespace.
    pub fn within<Kind: Resource<DynamicType = ()>>(&self, namespace: &str) -> Api<DynamicObject> {
        Api::namespaced_with(self.retrying.clone(), namespace, &ApiResource::erase::<Kind>(&()))
    }

    /// The pods of a namespace, for evicting them.
    pub fn evictable(&self, namespace: &str) -> Api<DynamicObject> {
        Api::namespaced_with(self.not_retrying.clone(), namespace, &ApiResource::erase::<Pod>(&()))
    }

    /// The ResourceClaims of a namespace, in one version of their API.
    pub fn claims(&self, namespace: &str, version: &str) -> Api<DynamicObject> {
        let kind = GroupVersionKind::gvk("resource.k8s.io", version, "ResourceClaim");
        Api::namespaced_with(self.retrying.clone(), namespace, &ApiResource::from_gvk(&kind))
    }
}
