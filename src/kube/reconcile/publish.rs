//! Publishes a verdict, in this order: the labels and the cordon, the condition, an Event, the taint, and the rollout's
//! Leases.

use std::time::SystemTime;

use k8s_openapi::api::core::v1::Event;
use kube::api::{DynamicObject, ObjectMeta, PostParams, TypeMeta};
use serde_json::json;
use tokio::time::Instant;

use super::agent::{Agent, Waits};
use super::reopen::CordonStep;
use super::verdict::{Reason, Verdict};
use crate::host::{Host, Standalone};
use crate::kube::cluster::client::{COMPONENT, Error, call};
use crate::kube::cluster::cordon::Cordon;
use crate::kube::cluster::node::{BOOT_ANNOTATION, CONDITION, Edit, Node, STATE_LABEL};
use crate::kube::cluster::pause::{self, Pause};
use crate::kube::cluster::pod::Role;

/// The API server's limit for an Event's note.
const MAX_MESSAGE_BYTES: usize = 1024;

impl Agent<'_> {
    /// Publishes a verdict. The pause and the cordon are undone unless its reason keeps them. Nothing is sent if the
    /// Node already says the same.
    pub async fn publish(&mut self, verdict: &Verdict) -> Result<(), Error> {
        let reason = verdict.reason;
        let reported = if reason.is_failed_change() { self.api.rollout.report_failure().await } else { Ok(()) };
        // Resume the pods and publish the verdict even if the failure could not be recorded. The slot is kept until it
        // has been.
        self.write_node(reason).await?;
        self.set_condition(verdict).await?;
        // Remove the taint without waiting for the plugin, which the taint may be keeping away. The node advertises no
        // GPU until the plugin runs.
        if reason.holds_layout() && self.api.node.known().has_startup_taint {
            self.remove_taint().await?;
        }
        if reason == Reason::LayoutVerified {
            self.api.rollout.report_success().await?;
        }
        if reported.is_ok() && !self.api.node.known().is_held() {
            self.api.rollout.release().await?;
        }
        self.monitor.update(|health| {
            (health.reason, health.problem) =
                (Some(reason), reason.is_state_unknown().then(|| verdict.message.clone()));
            (health.paused, health.cordoned) = (self.pause().is_some(), self.cordon().is_some());
            health.holds_slot = self.api.rollout.holds_slot();
        });
        reported
    }

    /// Writes the labels, the pause and the cordon in one patch.
    async fn write_node(&mut self, reason: Reason) -> Result<(), Error> {
        let ended = self.pause().filter(|pause| !reason.keeps_pause() || pause.time_left().is_none());
        if ended.as_ref().is_some_and(|pause| pause.after_job.is_some()) {
            self.delete_pods(Role::Validator).await?;
            self.delete_pods(Role::StandalonePlugin).await?;
        }
        if ended.is_some() {
            (self.waits.resumed, self.waits.opened, self.waits.plugin) = (Some(Instant::now()), None, None);
        }
        let step = self.cordon_step(reason).await?;
        let lifted = self.cordon().filter(|_| step == CordonStep::Lift);

        let boot = self.boot_to_record(reason);
        let (observed, reboot_timeout) = (&self.observed, self.options.reboot_timeout);
        let write = |node: &Node, edit: &mut Edit| {
            observed.write(node, edit);
            if reason != Reason::ConflictingManager {
                edit.label(STATE_LABEL, node.request().map(|_| reason.state()));
            }
            if reason.holds_layout() && node.request().is_some() {
                pause::resume_all(node, edit);
            }
            if let Some(pause) = &ended {
                pause.end(node, edit);
            } else if let Some(pause) = Pause::of(node).filter(|_| reason == Reason::Rebooting) {
                pause.for_reboot(reboot_timeout).write(edit);
            }
            edit.annotate(BOOT_ANNOTATION, boot.clone());
            match step {
                CordonStep::Keep => Cordon::keep(node, edit),
                CordonStep::Open => Cordon::open(node, edit),
                CordonStep::Lift => Cordon::lift(node, edit),
            }
        };
        // `success` is true only for the allocatable that was checked, and kubelet may have written another since.
        let checked = (reason == Reason::LayoutVerified).then(|| self.api.node.known().allocatable.clone());
        self.api.node.edit_while(&|node| checked.as_ref().is_none_or(|it| *it == node.allocatable), &write).await?;

        if step == CordonStep::Open {
            self.waits.cordon_settled = false;
            self.waits.opened.get_or_insert_with(Instant::now);
        }
        if let Some(cordon) = lifted {
            self.monitor.update(|health| health.last_cordon = cordon.age());
        }
        if !self.api.node.known().is_held() && reason != Reason::WaitingForPlugin {
            self.waits = Waits::default();
        }
        Ok(())
    }

    /// The value of the boot annotation. This boot is recorded once the agent has found the GPUs with their saved
    /// layout, and has either closed the node or come to a result.
    fn boot_to_record(&self, reason: Reason) -> Option<String> {
        use Reason::*;
        if !self.options.guard_boot || matches!(reason, NoLayout | ConflictingManager | ConflictingDraDriver) {
            return None;
        }
        let is_undecided = matches!(
            reason,
            Applying | Rebooting | WaitingForDriver | DriverUpgrade | DaemonUnreachable | ApiError | AgentStopped
        );
        if is_undecided || self.devices.is_none() || self.lacks_saved_layout {
            return self.api.node.known().annotation(BOOT_ANNOTATION).map(str::to_owned);
        }
        Standalone.boot_id().ok()
    }

    /// What to add to a message while the boot policy withholds the GPUs, and no change is under way.
    fn boot_note(&self, reason: Reason) -> &'static str {
        let recorded = self.api.node.known().annotation(BOOT_ANNOTATION);
        let is_withheld = recorded.is_some_and(|old| Standalone.boot_id().is_ok_and(|boot| boot != old));
        if is_withheld && self.lacks_saved_layout && !reason.keeps_cordon() {
            "; the node offers no GPU until the layout is restored after its reboot"
        } else {
            ""
        }
    }

    /// Deletes the pods in a role. If the API server refuses, that is reported as an Event and the agent goes on. After
    /// the pause has expired, the same holds for any other error.
    pub async fn delete_pods(&mut self, role: Role) -> Result<(), Error> {
        let is_overdue = self.pause().is_some_and(|pause| pause.time_left().is_none());
        match self.api.pods.delete(role).await {
            Err(error) if error.needs_administrator() || is_overdue => {
                let is_plugin = role == Role::StandalonePlugin;
                let reason = if is_plugin { Reason::PluginNotRestarted } else { Reason::ValidationSkipped };
                self.event(reason, &error.to_string()).await;
                Ok(())
            }
            deleted => deleted,
        }
    }

    /// Writes the condition and sends an Event, unless the condition already says the same. That also keeps a restarted
    /// agent from repeating an Event.
    async fn set_condition(&mut self, verdict: &Verdict) -> Result<(), Error> {
        let (status, reason) = (verdict.reason.condition_status(), verdict.reason.to_string());
        let whole = verdict.message.clone() + self.boot_note(verdict.reason);
        let message = shorten(&whole);
        let old = &self.api.node.known().condition;
        if old["status"] == status && old["reason"] == reason && old["message"].as_str().unwrap_or("") == message {
            return Ok(());
        }
        let since = if old["status"] == status { old["lastTransitionTime"].clone() } else { now().into() };
        let condition = json!({
            "type": CONDITION, "status": status, "reason": reason, "message": message,
            "lastTransitionTime": since, "lastHeartbeatTime": now(),
        });
        self.api.node.set_condition(condition).await?;
        self.event(verdict.reason, message).await;
        Ok(())
    }

    async fn remove_taint(&mut self) -> Result<(), Error> {
        let key = &self.options.startup_taint;
        match self.api.node.edit(&|_, edit| edit.remove_startup_taint = true).await {
            Ok(()) => self.event(Reason::TaintRemoved, &format!("removed the taint {key}")).await,
            Err(ref error @ Error::Forbidden { ref cause, .. }) if !self.taint_forbidden => {
                self.taint_forbidden = true;
                let why = if error.forbids_taints() {
                    "the agent uses kubelet's credentials, which cannot change taints"
                } else {
                    "the agent may not remove it"
                };
                let message = format!(
                    "the taint {key} stays because {why} ({cause}); give the agent its own service account, or let \
                     the Node Readiness Controller act on the condition {CONDITION}"
                );
                self.event(Reason::TaintForbidden, &message).await;
            }
            Err(Error::Forbidden { .. }) => {}
            Err(error) => return Err(error),
        }
        Ok(())
    }

    /// Logs the message and sends it as an Event. If the Event cannot be sent, that is only logged.
    pub async fn event(&self, reason: Reason, message: &str) {
        if reason.is_warning() {
            tracing::warn!("{reason}: {message}");
        } else {
            tracing::info!("{reason}: {message}");
        }
        let node = &self.options.node_name;
        let event = DynamicObject {
            types: Some(TypeMeta { api_version: "v1".to_owned(), kind: "Event".to_owned() }),
            metadata: ObjectMeta { generate_name: Some(format!("{COMPONENT}-")), ..ObjectMeta::default() },
            data: json!({
                "involvedObject": { "apiVersion": "v1", "kind": "Node", "name": node, "uid": self.api.node.known().uid },
                "type": if reason.is_warning() { "Warning" } else { "Normal" },
                "reason": reason.to_string(), "message": shorten(message),
                "source": { "component": COMPONENT, "host": node },
                "firstTimestamp": now(), "lastTimestamp": now(), "count": 1,
            }),
        };
        // Events about a Node, which has no namespace, belong in `default`.
        let events = self.api.cluster.within::<Event>("default");
        if let Err(error) = call("send an Event", events.create(&PostParams::default(), &event)).await {
            tracing::warn!("{error}");
        }
    }
}

fn shorten(message: &str) -> &str {
    message.get(..message.floor_char_boundary(MAX_MESSAGE_BYTES)).unwrap_or(message)
}

fn now() -> String {
    humantime::format_rfc3339_seconds(SystemTime::now()).to_string()
}
