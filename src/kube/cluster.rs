//! The connection to the API server.
//!
//! Every kind is a `DynamicObject`: the agent reads a few fields, and typed Pods and Nodes would double its build.

use std::time::Duration;

use k8s_openapi::api::core::v1::{Event, Node, Pod};
use kube::api::{ApiResource, DynamicObject};
use kube::config::KubeConfigOptions;
use kube::{Api, Client, Config};

/// The name that the API server records for our writes.
pub const COMPONENT: &str = "mig-node-agent";

const REQUEST_TIMEOUT: Duration = Duration::from_secs(20);

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("cannot load credentials: {0}; set KUBECONFIG, or run in a pod with a service account")]
    Credentials(String),
    #[error("cannot handle signals: {0}")]
    Signals(std::io::Error),
    #[error("cannot watch layout files: {0}; raise fs.inotify.max_user_instances")]
    Inotify(std::io::Error),
    #[error("the API server rejects the credentials; they will be read again")]
    Unauthorized,
    #[error("may not {action}: {cause}; compare the agent's permissions with kubernetes/base/rbac.yaml")]
    Forbidden { action: &'static str, cause: String },
    #[error("cannot {action}: {cause}; check NODE_NAME")]
    NotFound { action: &'static str, cause: String },
    #[error("cannot {action}: {cause}")]
    Unavailable { action: &'static str, cause: String },
    #[error("the Node keeps changing under the agent's writes")]
    Conflict,
    /// The Node asks for another layout than the one that this pass is about.
    #[error("the request changed")]
    Superseded,
}

impl Error {
    pub fn new(action: &'static str, error: &kube::Error) -> Self {
        let kube::Error::Api(status) = error else {
            return Self::Unavailable { action, cause: root_cause(error) };
        };
        let cause = status.message.clone();
        match status.code {
            401 => Self::Unauthorized,
            403 => Self::Forbidden { action, cause },
            404 => Self::NotFound { action, cause },
            409 => Self::Conflict,
            _ => Self::Unavailable { action, cause },
        }
    }
}

/// The outer layers say only "client error (Connect)".
pub fn root_cause(error: &dyn std::error::Error) -> String {
    error.source().map_or_else(|| error.to_string(), root_cause)
}

/// Gives a request its deadline, and its error a context.
pub async fn call<T>(action: &'static str, request: impl Future<Output = kube::Result<T>>) -> Result<T, Error> {
    match tokio::time::timeout(REQUEST_TIMEOUT, request).await {
        Ok(reply) => reply.map_err(|error| Error::new(action, &error)),
        Err(_) => Err(Error::Unavailable { action, cause: "the API server did not answer in time".to_owned() }),
    }
}

#[derive(Clone)]
pub struct Cluster(Client);

impl Cluster {
    /// A broken KUBECONFIG is an error, never a reason to try another identity.
    pub async fn connect() -> Result<Self, Error> {
        let config = if std::env::var_os("KUBECONFIG").is_some_and(|paths| !paths.is_empty()) {
            Config::from_kubeconfig(&KubeConfigOptions::default()).await.map_err(|error| error.to_string())
        } else {
            Config::incluster().map_err(|error| error.to_string())
        };
        let client = config.and_then(|config| Client::try_from(config).map_err(|error| error.to_string()));
        client.map(Self).map_err(Error::Credentials)
    }

    pub fn nodes(&self) -> Api<DynamicObject> {
        Api::all_with(self.0.clone(), &ApiResource::erase::<Node>(&()))
    }

    pub fn pods(&self) -> Api<DynamicObject> {
        Api::all_with(self.0.clone(), &ApiResource::erase::<Pod>(&()))
    }

    pub fn pods_in(&self, namespace: &str) -> Api<DynamicObject> {
        Api::namespaced_with(self.0.clone(), namespace, &ApiResource::erase::<Pod>(&()))
    }

    /// Events about a Node, which has no namespace, belong in `default`.
    pub fn events(&self) -> Api<DynamicObject> {
        Api::namespaced_with(self.0.clone(), "default", &ApiResource::erase::<Event>(&()))
    }
}
