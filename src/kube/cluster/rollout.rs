//! Limits how many nodes change at once, and halts a rollout after failures. Both are kept in Kubernetes Leases, so no
//! controller is needed.
//!
//! A slot is a Lease whose name ends in a number below the limit. Names are unique, so the API server enforces the
//! limit. A failure is a Lease too. It is written before its slot is freed, so a node that sees the free slot also sees
//! the failure.
//!
//! No node's clock is compared with another's: a slot has expired once the node that wants it has seen it unchanged
//! for its whole duration. Each Lease is owned by its Node, so that it goes when that is deleted.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use k8s_openapi::api::coordination::v1::Lease;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::OwnerReference;
use kube::api::{DeleteParams, DynamicObject, ListParams, Patch, PostParams, Preconditions};
use kube::{Api, ResourceExt};
use serde_json::json;
use tokio::sync::Mutex;
use tokio::task::JoinHandle;
use tokio::time::Instant;

use super::client::{COMPONENT, Cluster, Error, as_agent, call, or_gone};
use super::observed::DIGEST_LABEL;
use crate::kube::options::Options;
use crate::model::digest;

/// The label of every Lease of a rollout. Its value is `slot` or `failure`.
pub const ROLLOUT_LABEL: &str = "nvidia.com/migd.rollout";
pub const FAILURE: &str = "failure";
const SLOT: &str = "slot";

/// The answer to a request for a slot.
pub enum Admission {
    Taken,
    Wait,
    /// These nodes have failed at the same layout.
    Halted(Vec<String>),
}

/// This node's part in the rollout. With no limit it sends no request, and every request for a slot is granted.
pub struct Rollout<'a> {
    options: &'a Options,
    api: Api<DynamicObject>,
    slot: Option<Slot>,
    /// Whether the Leases have been searched for a slot or a failure that an earlier agent of this node left.
    is_resumed: bool,
    /// Whether a Lease may record a failure of this node.
    may_have_failed: bool,
    /// The digest of the layout whose failure this process has recorded. It records each only once, so that a failure
    /// which an administrator has deleted stays deleted.
    reported: Option<String>,
    /// When each version of a Lease in the last list was first seen.
    first_seen: BTreeMap<Option<String>, Instant>,
}

impl<'a> Rollout<'a> {
    pub fn new(cluster: &Cluster, options: &'a Options) -> Self {
        let (api, is_resumed) = (cluster.within::<Lease>(options.namespace()), options.max_changing == 0);
        Self {
            options,
            api,
            slot: None,
            is_resumed,
            may_have_failed: false,
            reported: None,
            first_seen: BTreeMap::new(),
        }
    }

    /// Copies from `earlier` the state that cannot be read back from the Leases. It is for when the credentials are
    /// replaced.
    pub fn take_over(&mut self, earlier: Self) {
        self.reported = earlier.reported;
    }

    pub fn holds_slot(&self) -> bool {
        self.slot.is_some()
    }

    /// Takes over the slot and the failure that an earlier agent of this node left.
    pub async fn resume(&mut self) -> Result<(), Error> {
        if !self.is_resumed {
            self.list().await?;
        }
        Ok(())
    }

    /// Takes a slot for a change to the layout with this digest, or confirms the one that is held.
    pub async fn take_slot(&mut self, layout_digest: &str, node_uid: &str) -> Result<Admission, Error> {
        if self.options.max_changing == 0 || self.renew(Some(layout_digest), self.options.slot_timeout).await? {
            return Ok(Admission::Taken);
        }
        let mut leases = self.list().await?;
        if self.renew(Some(layout_digest), self.options.slot_timeout).await? {
            return Ok(Admission::Taken);
        }
        if let Some(expired) = leases.iter().find(|lease| is_a(lease, SLOT) && self.has_expired(lease)) {
            // Count an expired slot as a failure, so that a layout which crashes nodes also halts the rollout.
            self.record_failure(expired).await?;
            delete(&self.api, expired).await?;
            leases = self.list().await?;
        }

        let failures = leases.iter().filter(|lease| is_a(lease, FAILURE) && digest_of(lease) == layout_digest);
        let failed: Vec<String> = failures.map(|lease| holder(lease).to_owned()).collect();
        // A node that has failed may try again, and lifts the halt if it succeeds.
        let halts = (1..=failed.len()).contains(&self.options.max_failures.into());
        if halts && !failed.contains(&self.options.node_name) {
            return Ok(Admission::Halted(failed));
        }
        let taken: Vec<String> = leases.iter().filter(|lease| is_a(lease, SLOT)).map(ResourceExt::name_any).collect();
        self.take_free_slot(&taken, layout_digest, node_uid).await
    }

    /// Extends the slot to cover a reboot, during which nothing renews it.
    pub async fn extend_for_reboot(&mut self) -> Result<(), Error> {
        self.renew(None, self.options.slot_timeout + self.options.reboot_timeout).await.map(drop)
    }

    /// Records that the change under the slot has failed.
    pub async fn report_failure(&mut self) -> Result<(), Error> {
        let Some(slot) = &self.slot else { return Ok(()) };
        let lease = slot.held.lock().await.lease.clone();
        let layout_digest = digest_of(&lease).to_owned();
        if self.reported.as_ref() != Some(&layout_digest) {
            self.may_have_failed = true;
            self.record_failure(&lease).await?;
            self.reported = Some(layout_digest);
        }
        Ok(())
    }

    /// Withdraws this node's failure, if it has one.
    pub async fn report_success(&mut self) -> Result<(), Error> {
        if let Some(slot) = &self.slot {
            // If the slot has expired, another node may have recorded a failure for this one.
            self.may_have_failed |= slot.held.lock().await.may_have_expired();
        }
        if self.may_have_failed {
            let name = failure_name(&self.options.node_name);
            or_gone(call("withdraw a failure", self.api.delete(&name, &DeleteParams::default())).await)?;
        }
        (self.may_have_failed, self.reported) = (false, None);
        Ok(())
    }

    pub async fn release(&mut self) -> Result<(), Error> {
        if let Some(slot) = &self.slot {
            let held = slot.held.lock().await;
            self.may_have_failed |= held.may_have_expired();
            let lease = &held.lease;
            // Whoever takes a slot creates it anew, so the UID is still this one only if the slot is still ours.
            let ours =
                DeleteParams::default().preconditions(Preconditions { uid: lease.uid(), resource_version: None });
            or_gone(call("free a slot", self.api.delete(&lease.name_any(), &ours)).await)?;
        }
        self.slot = None;
        Ok(())
    }

    async fn take_free_slot(
        &mut self,
        taken: &[String],
        layout_digest: &str,
        node_uid: &str,
    ) -> Result<Admission, Error> {
        let limit = usize::from(self.options.max_changing);
        let mut free: Vec<String> = (0..limit).map(|number| format!("{COMPONENT}-{SLOT}-{number}")).collect();
        free.retain(|name| !taken.contains(name));
        // Slots above a lowered limit count too.
        free.truncate(limit.saturating_sub(taken.len()));
        // Try the slots in random order. Otherwise nodes that were labelled together would all compete for the same
        // one.
        fastrand::shuffle(&mut free);
        for name in free.iter().take(3) {
            let mut lease = new_lease(name, SLOT, &self.options.node_name, layout_digest);
            lease.owner_references_mut().push(OwnerReference {
                api_version: "v1".to_owned(),
                kind: "Node".to_owned(),
                name: self.options.node_name.clone(),
                uid: node_uid.to_owned(),
                ..OwnerReference::default()
            });
            lease.data["spec"]["leaseDurationSeconds"] = seconds(self.options.slot_timeout).into();
            // The Lease may be created although its reply is lost or a signal interrupts the call. Search for it again
            // unless a reply comes.
            self.is_resumed = false;
            let created = call("take a slot", self.api.create(&PostParams::default(), &lease)).await;
            self.is_resumed = matches!(created, Ok(_) | Err(Error::Conflict { .. }));
            match created {
                Ok(lease) => self.slot = Some(Slot::new(&self.api, Held::new(lease), self.options.slot_timeout)),
                Err(Error::Conflict { .. }) => continue,
                Err(error) => return Err(error),
            }
            return Ok(Admission::Taken);
        }
        Ok(Admission::Wait)
    }

    /// Renews the slot, and says whether one is held.
    async fn renew(&mut self, layout_digest: Option<&str>, duration: Duration) -> Result<bool, Error> {
        let Some(slot) = &self.slot else { return Ok(false) };
        if !renew(&self.api, &slot.held, layout_digest, Some(duration)).await? {
            (self.slot, self.may_have_failed) = (None, true);
        }
        Ok(self.slot.is_some())
    }

    /// Lists the rollout's Leases, and notes those of this node.
    async fn list(&mut self) -> Result<Vec<DynamicObject>, Error> {
        let all = ListParams::default().labels(ROLLOUT_LABEL);
        let leases = call("list the rollout's Leases", self.api.list(&all)).await?.items;
        let own = |kind| leases.iter().find(|lease| is_a(lease, kind) && holder(lease) == self.options.node_name);
        self.may_have_failed = own(FAILURE).is_some();
        self.slot =
            own(SLOT).map(|lease| Slot::new(&self.api, Held::inherited(lease.clone()), self.options.slot_timeout));
        let versions = leases.iter().map(ResourceExt::resource_version);
        let since = |version| self.first_seen.get(&version).copied().unwrap_or_else(Instant::now);
        self.first_seen = versions.map(|version| (version.clone(), since(version))).collect();
        self.is_resumed = true;
        Ok(leases)
    }

    fn has_expired(&self, slot: &DynamicObject) -> bool {
        self.first_seen.get(&slot.resource_version()).is_some_and(|since| since.elapsed() > duration_of(slot))
    }

    /// Records that the holder of a slot has failed at the slot's layout.
    async fn record_failure(&self, slot: &DynamicObject) -> Result<(), Error> {
        let name = failure_name(holder(slot));
        let mut lease = new_lease(&name, FAILURE, holder(slot), digest_of(slot));
        lease.metadata.owner_references.clone_from(&slot.metadata.owner_references);
        let lease = Patch::Apply(lease);
        call("record a failure", self.api.patch(&name, &as_agent().force(), &lease)).await.map(drop)
    }
}

/// The Lease of this node's slot, as last written.
struct Held {
    lease: DynamicObject,
    /// When this process last wrote it. `None` if it has not, or has lost it.
    written: Option<Instant>,
    /// Whether a renewal has ever come late.
    was_late: bool,
}

impl Held {
    fn new(lease: DynamicObject) -> Self {
        Self { lease, written: Some(Instant::now()), was_late: false }
    }

    fn inherited(lease: DynamicObject) -> Self {
        Self { written: None, ..Self::new(lease) }
    }

    fn age(&self) -> Duration {
        self.written.map_or(Duration::MAX, |written| written.elapsed())
    }

    fn may_have_expired(&self) -> bool {
        self.was_late || self.age() > duration_of(&self.lease) / 2
    }
}

/// A slot that this node holds, and the task that renews it while a pass waits for a job.
struct Slot {
    held: Arc<Mutex<Held>>,
    renewer: JoinHandle<()>,
}

impl Slot {
    fn new(api: &Api<DynamicObject>, held: Held, timeout: Duration) -> Self {
        let (api, held) = (api.clone(), Arc::new(Mutex::new(held)));
        let shared = held.clone();
        let renewer = tokio::spawn(async move {
            loop {
                match renew(&api, &shared, None, None).await {
                    Ok(true) => {}
                    Ok(false) => return tracing::warn!("the node has lost its slot in the rollout"),
                    Err(error) => tracing::warn!("{error}"),
                }
                tokio::time::sleep(timeout / 5).await;
            }
        });
        Self { held, renewer }
    }
}

impl Drop for Slot {
    fn drop(&mut self) {
        self.renewer.abort();
    }
}

/// Renews a slot, with a new layout and duration where given, and says whether it is still ours.
async fn renew(
    api: &Api<DynamicObject>,
    held: &Mutex<Held>,
    layout_digest: Option<&str>,
    duration: Option<Duration>,
) -> Result<bool, Error> {
    let mut held = held.lock().await;
    let lease = held.lease.clone();
    let (layout_digest, duration) =
        (layout_digest.unwrap_or(digest_of(&lease)), duration.unwrap_or(duration_of(&lease)));
    let is_unchanged = layout_digest == digest_of(&lease) && seconds(duration) == duration_of(&lease).as_secs();
    if is_unchanged && held.age() < duration / 20 {
        return Ok(true);
    }
    let (name, action) = (lease.name_any(), "renew a slot");
    let Some(current) = call(action, api.get_opt(&name)).await?.filter(|it| it.uid() == lease.uid()) else {
        held.written = None;
        return Ok(false);
    };
    let patch = Patch::Merge(json!({
        "metadata": { "resourceVersion": current.resource_version(), "labels": { DIGEST_LABEL: layout_digest } },
        "spec": { "renewTime": now(), "leaseDurationSeconds": seconds(duration) },
    }));
    let renewed = call(action, api.patch(&name, &as_agent(), &patch)).await?;
    *held = Held { was_late: held.may_have_expired(), ..Held::new(renewed) };
    Ok(true)
}

/// Deletes a Lease, unless it has been renewed since it was read.
async fn delete(api: &Api<DynamicObject>, lease: &DynamicObject) -> Result<(), Error> {
    let unchanged = Preconditions { uid: lease.uid(), resource_version: lease.resource_version() };
    let params = DeleteParams::default().preconditions(unchanged);
    or_gone(call("free a dead node's slot", api.delete(&lease.name_any(), &params)).await)
}

fn new_lease(name: &str, kind: &str, node: &str, layout_digest: &str) -> DynamicObject {
    let mut lease = DynamicObject::new(name, &kube::api::ApiResource::erase::<Lease>(&()));
    lease
        .labels_mut()
        .extend([(ROLLOUT_LABEL, kind), (DIGEST_LABEL, layout_digest)].map(|(k, v)| (k.into(), v.into())));
    lease.data(json!({ "spec": { "holderIdentity": node, "acquireTime": now(), "renewTime": now() } }))
}

/// The name of a node's failure. A Node's own name may be too long to be part of another.
fn failure_name(node: &str) -> String {
    format!("{COMPONENT}-{FAILURE}-{}", digest(&node))
}

fn is_a(lease: &DynamicObject, kind: &str) -> bool {
    lease.labels().get(ROLLOUT_LABEL).is_some_and(|value| value == kind)
}

fn holder(lease: &DynamicObject) -> &str {
    lease.data["spec"]["holderIdentity"].as_str().unwrap_or_default()
}

fn digest_of(lease: &DynamicObject) -> &str {
    lease.labels().get(DIGEST_LABEL).map_or("", String::as_str)
}

fn duration_of(lease: &DynamicObject) -> Duration {
    Duration::from_secs(lease.data["spec"]["leaseDurationSeconds"].as_u64().unwrap_or_default())
}

fn seconds(duration: Duration) -> u64 {
    duration.as_secs().max(1)
}

fn now() -> String {
    humantime::format_rfc3339_micros(SystemTime::now()).to_string()
}
