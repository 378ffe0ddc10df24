//! `mig-node-agent uninstall`: removes the agents, and then whatever they have left in the cluster.

use std::time::Duration;

use k8s_openapi::api::apps::v1::DaemonSet;
use k8s_openapi::api::coordination::v1::Lease;
use k8s_openapi::api::core::v1::Pod;
use kube::ResourceExt;
use kube::api::{DeleteParams, DynamicObject, ListParams};
use serde_json::json;
use tokio::time::{Instant, sleep};

use super::options::UninstallOptions;
use crate::kube::cluster::client::{COMPONENT, Cluster, Error, call, items, or_gone};
use crate::kube::cluster::cordon::Cordon;
use crate::kube::cluster::node::{BOOT_ANNOTATION, CONDITION, Edit, Node, STATE_LABEL};
use crate::kube::cluster::observed::{ALL_LABELS, HOST_STATE_LABEL};
use crate::kube::cluster::own_node::OwnNode;
use crate::kube::cluster::pause::Pause;
use crate::kube::cluster::rollout::ROLLOUT_LABEL;

const POLL_INTERVAL: Duration = Duration::from_secs(1);
const NODES_PER_PAGE: u32 = 100;

pub async fn run(options: &UninstallOptions) -> Result<(), Error> {
    let cluster = Cluster::connect().await?;
    stop_agents(&cluster, options).await?;

    let mut page = ListParams::default().labels(HOST_STATE_LABEL).limit(NODES_PER_PAGE);
    loop {
        let nodes = call("list the Nodes", cluster.nodes().list(&page)).await?;
        for node in &nodes {
            match clear(&cluster, node).await {
                Ok(()) | Err(Error::NotFound { .. }) => tracing::info!("cleared Node {}", node.name_any()),
                Err(error) => return Err(error),
            }
        }
        page.continue_token = nodes.metadata.continue_.filter(|token| !token.is_empty());
        if page.continue_token.is_none() {
            break;
        }
    }
    let (leases, own) = (cluster.within::<Lease>(&options.namespace), ListParams::default().labels(ROLLOUT_LABEL));
    call("delete the rollout's Leases", leases.delete_collection(&DeleteParams::default(), &own)).await.map(drop)
}

/// Deletes the DaemonSet and waits for its pods, which finish their changes first. The pod of a dead node never goes,
/// and is not waited for.
async fn stop_agents(cluster: &Cluster, options: &UninstallOptions) -> Result<(), Error> {
    let api = cluster.within::<DaemonSet>(&options.namespace);
    or_gone(call("delete the DaemonSet", api.delete(COMPONENT, &DeleteParams::foreground())).await)?;
    let deadline = Instant::now() + options.timeout;
    while an_agent_runs(cluster, &options.namespace).await? {
        if Instant::now() >= deadline {
            tracing::warn!("some agents have not stopped; their Nodes are cleaned up anyway");
            break;
        }
        sleep(POLL_INTERVAL).await;
    }
    Ok(())
}

/// Whether an agent's pod is left on a Node that the cluster still hears from.
async fn an_agent_runs(cluster: &Cluster, namespace: &str) -> Result<bool, Error> {
    let agents = ListParams::default().labels(&format!("app.kubernetes.io/name={COMPONENT}"));
    for pod in call("list the agents' pods", cluster.within::<Pod>(namespace).list(&agents)).await? {
        let Some(name) = pod.data["spec"]["nodeName"].as_str() else { continue };
        let Some(node) = call("read a Node", cluster.nodes().get_opt(name)).await? else { continue };
        let conditions = items(&node.data["status"]["conditions"]);
        if !conditions.iter().any(|it| it["type"] == "Ready" && it["status"] == "Unknown") {
            return Ok(true);
        }
    }
    Ok(false)
}

async fn clear(cluster: &Cluster, object: &DynamicObject) -> Result<(), Error> {
    let mut node = OwnNode::new(cluster, &object.name_any(), "");
    node.keep(object);
    // Remove the condition before the labels. If this is interrupted, a second run finds the Node by those labels.
    node.set_condition(json!({ "type": CONDITION, "$patch": "delete" })).await?;
    let undo = |node: &Node, edit: &mut Edit| {
        Pause::of(node).inspect(|pause| pause.end(node, edit));
        Cordon::lift(node, edit);
        edit.annotate(BOOT_ANNOTATION, None);
        ALL_LABELS.into_iter().chain([STATE_LABEL]).for_each(|key| edit.label(key, None));
    };
    match node.edit(&undo).await {
        Err(Error::Superseded) => node.edit(&undo).await,
        edited => edited,
    }
}
