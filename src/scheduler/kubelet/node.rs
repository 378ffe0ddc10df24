//! kubelet as a [`Scheduler`]. migd never steers it by itself: the node agent does.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use super::checkpoint::Checkpoint;
use super::holders::{PodHolders, gpu_ids};
use super::pod_resources::{KubeletClient, KubeletError, PluginDevices, PodResources};
use crate::host::RunningUnit;
use crate::model::{Fault, FaultKind, Finding, Gpu, KUBELET_UNITS, Observation, Remedy, Request};
use crate::scheduler::contract::{Answer, Intent, Question, Scheduler, Site};

/// kubelet's `--root-dir`: the default, then those of k0s and MicroK8s.
const ROOT_FOLDERS: [&str; 3] = ["var/lib/kubelet", "var/lib/k0s/kubelet", "var/snap/microk8s/common/var/lib/kubelet"];
/// This folder does not move with `--root-dir`.
const PLUGIN_FOLDER: &str = "var/lib/kubelet/device-plugins";
const CHECK: &str = "kubelet";

pub struct Kubelet {
    clients: Vec<KubeletClient>,
    plugin_folder: PathBuf,
}

/// What a running kubelet answers.
struct Listing {
    pods: Vec<PodResources>,
    advertised: Vec<PluginDevices>,
}

impl Kubelet {
    pub fn under(root: &Path) -> Self {
        let client = |folder: &&str| KubeletClient::new(&root.join(folder).join("pod-resources"));
        Self { clients: ROOT_FOLDERS.iter().map(client).collect(), plugin_folder: root.join(PLUGIN_FOLDER) }
    }

    /// Asks the PodResources API. `None` if nothing listens on any of its sockets.
    fn list(&self) -> Result<Option<Listing>, Fault> {
        let fault = |cause: String| Fault::new(FaultKind::Vetoed, cause);
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build();
        let runtime = runtime.map_err(|error| fault(format!("cannot call kubelet: {error}")))?;
        for client in &self.clients {
            match runtime.block_on(async { Ok((client.pods().await?, client.allocatable().await?)) }) {
                Ok((pods, advertised)) => return Ok(Some(Listing { pods, advertised })),
                Err(KubeletError::NoSocket(_) | KubeletError::Stopped(_)) => {}
                Err(error) => return Err(fault(error.to_string())),
            }
        }
        Ok(None)
    }
}

impl Scheduler for Kubelet {
    fn name(&self) -> &'static str {
        "kubelet"
    }

    fn is_here(&self, _site: Site<'_>) -> bool {
        self.plugin_folder.join("kubelet.sock").exists()
            || Checkpoint::exists(&self.plugin_folder)
            || self.clients.iter().any(KubeletClient::has_socket)
    }

    fn ask(&self, site: Site<'_>, _question: Question<'_>, observation: &Observation) -> Result<Answer, Fault> {
        let listing = self.list()?;
        // A kubelet that answers is believed without its file.
        let (checkpoint, unread) = match Checkpoint::read(&self.plugin_folder) {
            Ok(checkpoint) => (checkpoint, None),
            Err(fault) if listing.is_none() => return Err(fault),
            Err(fault) => {
                (Checkpoint::default(), Some(format!("the devices of init containers are not known: {fault}")))
            }
        };
        let mut holders = PodHolders::new(observation);
        let pods = listing.iter().flat_map(|listing| &listing.pods);
        pods.clone().for_each(|pod| holders.add_listed(pod));

        let given = pods.flat_map(|pod| &pod.containers).flat_map(|container| gpu_ids(&container.devices));
        let listed: BTreeSet<&String> = given.collect();
        let mut running_pods = None;
        for (uid, mut given) in checkpoint.given() {
            given.ids.retain(|id| !listed.contains(id));
            let running = || site.host.work().into_iter().filter_map(|work| work.process.pod).collect::<BTreeSet<_>>();
            if !given.ids.is_empty() && running_pods.get_or_insert_with(running).contains(uid) {
                holders.add(&format!("pod {uid}"), &given);
            }
        }

        let advertised = listing.as_ref().map_or_else(|| checkpoint.advertised(), |it| it.advertised.clone());
        let offered = holders.offered(observation, &advertised);
        let unknown =
            |pod| format!("kubelet does not report which device {pod} has, so every possible device counts as held");
        Ok(Answer {
            is_open: !offered.is_empty(),
            offered,
            warnings: holders.unidentified.iter().map(unknown).chain(unread).collect(),
            findings: vec![finding(listing.is_some(), holders.gone(&advertised))],
            allocated: holders.allocated,
            ..Answer::default()
        })
    }

    fn is_steered_by(&self, request: &Request) -> bool {
        request.steered
    }

    /// Refuses what the node agent would undo: a change of a GPU that its label decides, or is about to.
    fn veto(&self, Site { host, store, .. }: Site<'_>, intent: &Intent<'_>) -> Option<Fault> {
        let label =
            store.followed_label().filter(|it| host.start_time(it.process.pid) == Some(it.process.start_time))?;
        let is_labelled = |gpu: &Gpu| intent.saved.decides(gpu).is_some_and(|(layout, _)| layout == label.layout);
        let is_applied = intent.observation.gpus.iter().any(is_labelled);
        let is_undone = intent.departing.iter().any(|gpu| is_labelled(gpu) || !is_applied);
        (is_undone && intent.layout != label.layout).then(|| {
            let message = format!(
                "mig-node-agent keeps this node at the layout of its label, {:?}, and would undo the change",
                label.layout
            );
            let remedy = Remedy::Relabel { node: label.node.clone(), layout: intent.layout.to_owned() };
            Fault::new(FaultKind::Vetoed, message).advise(remedy)
        })
    }

    /// A kubelet that starts admits its pods again, and fails each whose plugin has not registered by then.
    fn harm_to_all(&self, clients: &[RunningUnit]) -> Option<String> {
        let own = clients.iter().find(|unit| KUBELET_UNITS.contains(&unit.name.as_str()))?;
        Some(format!("the job would restart {}, which can fail its pods", own.name))
    }
}

fn finding(answers: bool, gone: usize) -> Finding {
    match (answers, gone) {
        (false, _) => Finding::ok(CHECK, "kubelet has no PodResources socket open, so its checkpoint file is read"),
        (true, 0) => Finding::ok(CHECK, "kubelet answers, and every device that it offers exists"),
        (true, _) => Finding::error(
            CHECK,
            format!("kubelet offers devices that are gone: {gone}"),
            "restart the device plugin's pod",
        ),
    }
}
