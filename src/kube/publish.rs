//! Tells the cluster a verdict: labels, the condition, an Event, and last the taint.

use std::time::SystemTime;

use kube::api::{DynamicObject, ObjectMeta, PostParams, TypeMeta};
use serde_json::json;

use super::agent::Agent;
use super::cluster::{COMPONENT, Error, call};
use super::node::{CONDITION, Edit, Node, STATE_LABEL};
use super::pause::{self, Pause};
use super::pods::Role;
use super::verdict::{Reason, Verdict};

/// The API server's limit for an Event's note.
const MAX_MESSAGE_BYTES: usize = 1024;

impl Agent<'_> {
    /// Sends nothing if the Node already says the same.
    pub async fn publish(&mut self, verdict: &Verdict) -> Result<(), Error> {
        let reason = verdict.reason;
        let resumed = self.pause().filter(|pause| !reason.keeps_pause() || pause.time_left().is_none());
        if resumed.as_ref().is_some_and(|pause| pause.after_job.is_some()) {
            self.delete_validators(Role::Validator).await?;
        }

        let (observed, reboot_timeout) = (&self.observed, self.options.reboot_timeout);
        let edit = |node: &Node| {
            let mut edit = Edit::default();
            observed.write(&mut edit);
            if reason != Reason::ConflictingManager {
                edit.label(STATE_LABEL, node.request().map(|_| reason.state()));
            }
            if let Some(pause) = &resumed {
                pause.restore(node, &mut edit);
                edit.pause = Some(None);
            } else if let Some(pause) = Pause::of(node).filter(|_| reason == Reason::Rebooting) {
                pause.for_reboot(reboot_timeout).write(&mut edit);
            }
            if reason == Reason::LayoutVerified && node.request().is_some() {
                pause::restore_all(node, &mut edit);
            }
            edit
        };
        self.api.node.edit(&edit).await?;

        self.set_condition(verdict).await?;
        if reason == Reason::LayoutVerified && self.api.node.known().has_startup_taint {
            self.remove_taint().await?;
        }
        Ok(())
    }

    /// Resumes the pods while a job still runs. The record stays, so that the next agent reruns the validation.
    pub async fn resume_early(&mut self) -> Result<(), Error> {
        let edit = |node: &Node| {
            let mut edit = Edit::default();
            Pause::of(node).inspect(|pause| pause.restore(node, &mut edit));
            edit
        };
        self.api.node.refresh().await?;
        self.api.node.edit(&edit).await
    }

    /// A missing permission costs the validation, never the change or the restore.
    pub async fn delete_validators(&self, role: Role) -> Result<(), Error> {
        match self.api.pods.delete(role).await {
            Err(error @ Error::Forbidden { .. }) => {
                self.event(Reason::ValidationSkipped, &error.to_string()).await;
                Ok(())
            }
            deleted => deleted,
        }
    }

    /// The condition is also what keeps a restarted agent from repeating an Event.
    async fn set_condition(&mut self, verdict: &Verdict) -> Result<(), Error> {
        let (status, reason) = (verdict.reason.condition_status(), verdict.reason.name());
        let message = shorten(&verdict.message);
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
        self.event(verdict.reason, &verdict.message).await;
        Ok(())
    }

    async fn remove_taint(&mut self) -> Result<(), Error> {
        let key = &self.options.startup_taint;
        match self.api.node.edit(&|_| Edit { remove_startup_taint: true, ..Edit::default() }).await {
            Ok(()) => self.event(Reason::TaintRemoved, &format!("removed the taint {key}")).await,
            Err(Error::Forbidden { cause, .. }) if !self.taint_forbidden => {
                self.taint_forbidden = true;
                let why = if cause.contains("not allowed to modify taints") {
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

    /// Logs the message and sends it as an Event. A lost Event stops nothing.
    async fn event(&self, reason: Reason, message: &str) {
        if reason.is_warning() {
            tracing::warn!("{reason:?}: {message}");
        } else {
            tracing::info!("{reason:?}: {message}");
        }
        let node = &self.options.node_name;
        let event = DynamicObject {
            types: Some(TypeMeta { api_version: "v1".to_owned(), kind: "Event".to_owned() }),
            metadata: ObjectMeta { generate_name: Some(format!("{COMPONENT}-")), ..ObjectMeta::default() },
            data: json!({
                "involvedObject": { "apiVersion": "v1", "kind": "Node", "name": node, "uid": self.api.node.known().uid },
                "type": if reason.is_warning() { "Warning" } else { "Normal" },
                "reason": reason.name(), "message": shorten(message),
                "source": { "component": COMPONENT, "host": node },
                "firstTimestamp": now(), "lastTimestamp": now(), "count": 1,
            }),
        };
        let events = self.api.cluster.events();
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
