//! Restores a snapshot into a cluster.
//!
//! The restore first puts the restoring label on the ConfigMap with the hub's id, and removes it last. No hub runs in
//! between. Each object has that label too, which hides it from the hub, until all objects have their statuses. Every
//! step reads the cluster first, so running an interrupted restore again finishes it.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use futures::{StreamExt, TryStreamExt};
use jiff::Timestamp;
use k8s_openapi::api::core::v1::ConfigMap;
use k8s_openapi::apiextensions_apiserver::pkg::apis::apiextensions::v1::CustomResourceDefinition;
use kube::ResourceExt;
use kube::api::DynamicObject;
use serde_json::{Value, json};

use super::keys::Identities;
use super::kind::SnapshotKind;
use super::manifest::Manifest;
use super::repository::Snapshot;
use super::rewrite::{Relations, is_being_deleted, rewrite_for_restore};
use crate::api::{self, ReleaseEvent, ReleaseGroup, labels};
use crate::backup::{Error, Storage};
use crate::runtime::client::{ApiError, Client, Selector};
use crate::runtime::hub_id::CONFIG_MAP;
use crate::runtime::object::{Key, Object, text_at};

/// Restoring an object of these kinds reads objects that were restored before it, so they go last, in this order.
const RESTORED_LAST: [&str; 4] = ["ReleaseGroup", "ReleaseEvent", "ReleaseAction", REPORT];
const REPORT: &str = "PipelineRunReport";
const CONCURRENT_REQUESTS: usize = 8;

/// How often to poll until a new CRD is served. A valid one takes less than a second.
const CRD_POLLS: u32 = 300;
const CRD_POLL_INTERVAL: Duration = Duration::from_millis(200);

/// All that is needed to restore a snapshot.
pub struct Restore<'a> {
    pub client: &'a Client,
    pub storage: &'a Storage,
    pub snapshot: &'a Snapshot,
    /// The result of [`Snapshot::verify`].
    pub manifest: &'a Manifest,
    /// Without a key, the Secrets are left out.
    pub key: Option<&'a Identities>,
    pub is_dry_run: bool,
}

/// The counts for one kind.
#[derive(Clone, Copy, Debug, Default)]
pub struct RestoreCounts {
    pub restored: u64,
    /// Objects that were in the cluster already, and were left as they are.
    pub present: u64,
}

#[derive(Default)]
pub struct RestoreSummary {
    /// By kind.
    pub counts: BTreeMap<String, RestoreCounts>,
    /// By kind and key: why the API server refused the object.
    pub refusals: BTreeMap<(String, Key), String>,
    /// This snapshot was fully restored here before. A hub may be running, so only Secrets are added.
    pub is_repeat: bool,
    /// The kinds and keys that a dry run has counted, but for reports. A real restore finds them in the cluster.
    counted_owners: BTreeSet<(String, Key)>,
}

impl Restore<'_> {
    /// Calls `progress` after each object.
    pub async fn run(&self, progress: impl Fn()) -> Result<RestoreSummary, Error> {
        let mut summary = RestoreSummary { is_repeat: self.check_cluster().await?, ..RestoreSummary::default() };
        if !self.is_dry_run {
            self.install_crds().await?;
        }
        let mut parts: Vec<_> = self.manifest.parts.iter().collect();
        parts.sort_by_key(|part| (part.kind != "Namespace", RESTORED_LAST.iter().position(|last| *last == part.kind)));
        let stops_hub = !self.is_dry_run && !summary.is_repeat;
        let mut must_label_hub = stops_hub;
        for (part, kind) in parts.into_iter().filter_map(|part| Some((part, SnapshotKind::named(&part.kind)?))) {
            if kind.name != "Namespace" && std::mem::take(&mut must_label_hub) {
                self.write_hub_config_map(Some(&self.manifest.name), None).await?;
            }
            self.restore_objects(
                &kind,
                self.snapshot.read(self.storage, part, self.key).await?,
                &mut summary,
                &progress,
            )
            .await?;
        }
        for kind in summary.counts.keys().filter_map(|name| SnapshotKind::named(name)).filter(|_| !self.is_dry_run) {
            self.remove_restoring_labels(&kind, &summary).await?;
        }
        if stops_hub {
            self.write_hub_config_map(None, summary.refusals.is_empty().then_some(&self.manifest.name)).await?;
        }
        Ok(summary)
    }

    /// Refuses a cluster that has another hub's releases. Returns whether the snapshot was restored here before.
    async fn check_cluster(&self) -> Result<bool, Error> {
        let stored = self.get::<ConfigMap>(&Key::new(&self.manifest.namespace, CONFIG_MAP)).await?;
        let ours = stored.filter(|map| map.data.as_ref().and_then(|data| data.get("id")) == Some(&self.manifest.hub));
        let has_releases = self.client.objects::<ReleaseEvent>("").has_any().await;
        let has_releases = none_if_kind_is_missing(has_releases.map(Some), "list releases")?.unwrap_or(false);
        match ours {
            // Even if the snapshot was restored here before, its releases have been lost again.
            _ if !has_releases => Ok(false),
            Some(map) => Ok(map.annotations().get(labels::RESTORED_FROM) == Some(&self.manifest.name)),
            // The runs of these releases carry another hub's id, so the restored hub would never find them.
            None => Err(Error::Refused(format!(
                "this cluster has releases that are not those of hub {}: restore into an empty one, or delete them",
                self.manifest.hub
            ))),
        }
    }

    async fn install_crds(&self) -> Result<(), Error> {
        let definitions = self.client.objects::<CustomResourceDefinition>("");
        for definition in api::crds() {
            let step = Error::cluster(format!("create the CRD {}", definition.name_any()));
            if self.get::<CustomResourceDefinition>(&definition.key()).await?.is_none() {
                definitions.create::<CustomResourceDefinition>(&definition).await.map_err(step)?;
            }
        }
        for kind in SnapshotKind::custom_resources() {
            let (objects, mut tries) = (kind.objects(self.client, ""), 0..CRD_POLLS);
            while let Err(error) = objects.has_any().await {
                if !matches!(error.code(), Some(404 | 429)) || tries.next().is_none() {
                    return Err(Error::Cluster(format!("list {}", kind.plural), error));
                }
                tokio::time::sleep(CRD_POLL_INTERVAL).await;
            }
        }
        Ok(())
    }

    /// Writes the hub's id, with the names of the snapshots that are being restored and that were fully restored.
    async fn write_hub_config_map(&self, restoring: Option<&str>, restored: Option<&str>) -> Result<(), Error> {
        let (key, id) = (Key::new(&self.manifest.namespace, CONFIG_MAP), json!({"id": self.manifest.hub}));
        let (maps, step) = (self.client.objects::<ConfigMap>(&key.namespace), format!("write ConfigMap {key}"));
        let restoring_label = json!({labels::RESTORING: restoring});
        let written = match self.get::<ConfigMap>(&key).await? {
            Some(_) => {
                let metadata = json!({"labels": restoring_label, "annotations": {labels::RESTORED_FROM: restored}});
                maps.merge_patch::<ConfigMap>(CONFIG_MAP, json!({"metadata": metadata, "data": id})).await
            }
            None => {
                let metadata = json!({"name": CONFIG_MAP, "labels": restoring.and(Some(restoring_label))});
                maps.create(&json!({"metadata": metadata, "data": id})).await
            }
        };
        written.map(drop).map_err(Error::cluster(step))
    }

    async fn restore_objects(
        &self,
        kind: &SnapshotKind,
        objects: Vec<Value>,
        summary: &mut RestoreSummary,
        progress: impl Fn(),
    ) -> Result<(), Error> {
        let may_create = !summary.is_repeat || ["Namespace", "Secret"].contains(&kind.name.as_str());
        let (owners, mut counted) = (&summary.counted_owners, Vec::new());
        let put = async |object: Value| {
            let key = Key::new(text_at(&object, "/metadata/namespace"), text_at(&object, "/metadata/name"));
            (self.restore_object(kind, &key, may_create.then_some(object), owners).await, key)
        };
        let mut results = futures::stream::iter(objects).map(put).buffered(CONCURRENT_REQUESTS);
        while let Some((result, key)) = results.next().await {
            let counts = summary.counts.entry(kind.name.clone()).or_default();
            match result {
                Ok(one) => {
                    (counts.restored, counts.present) = (counts.restored + one.restored, counts.present + one.present);
                    if self.is_dry_run && one.restored > 0 && kind.name != REPORT {
                        counted.push((kind.name.clone(), key));
                    }
                }
                Err(Error::Cluster(_, error)) if concerns_one_object(&error) => {
                    summary.refusals.insert((kind.name.clone(), key), error.to_string());
                }
                Err(error) => return Err(error),
            }
            progress();
        }
        drop(results);
        summary.counted_owners.extend(counted);
        Ok(())
    }

    /// If `object` is `None`, this only counts whether the object is present.
    async fn restore_object(
        &self,
        kind: &SnapshotKind,
        key: &Key,
        object: Option<Value>,
        counted_owners: &BTreeSet<(String, Key)>,
    ) -> Result<RestoreCounts, Error> {
        let (objects, step) = (kind.objects(self.client, &key.namespace), format!("restore {} {key}", kind.name));
        let present = none_if_kind_is_missing(objects.get::<DynamicObject>(&key.name).await, &step)?;
        if present.as_ref().is_some_and(|present| !present.labels().contains_key(labels::RESTORING)) {
            return Ok(RestoreCounts { restored: 0, present: 1 });
        }
        let Some(object) = object else { return Ok(RestoreCounts::default()) };
        if self.is_dry_run {
            let is_counted = |owner: &Value| {
                counted_owners.contains(&(text_at(owner, "/kind").to_owned(), key.sibling(text_at(owner, "/name"))))
            };
            let would_be_restored = kind.name != REPORT
                || owner_references(&object).any(is_counted)
                || !self.read_relations(kind, &object).await?.owners.is_empty();
            return Ok(RestoreCounts { restored: would_be_restored.into(), present: 0 });
        }
        let relations = self.read_relations(kind, &object).await?;
        // The report's owner was not restored because it was being deleted, so nothing would ever delete the report.
        if kind.name == REPORT && relations.owners.is_empty() {
            return Ok(RestoreCounts::default());
        }
        let is_to_be_deleted = is_being_deleted(&object);
        let rewritten = rewrite_for_restore(&kind.name, object, &relations, &self.manifest.name, Timestamp::now());
        let mut stored = match present {
            Some(present) => present,
            None => objects.create(&rewritten).await.map_err(Error::cluster(&step))?,
        };
        if let Some(status) = rewritten.get("status").filter(|_| kind.has_status) {
            let with_status = DynamicObject { data: json!({"status": status}), ..Arc::unwrap_or_clone(stored) };
            stored = objects.replace_status_with(&with_status).await.map_err(Error::cluster(&step))?;
        }
        // The release's finalizers keep it until the hub has finished the deletion.
        if is_to_be_deleted {
            objects.delete(&*stored).await.map_err(Error::cluster(step))?;
        }
        Ok(RestoreCounts { restored: 1, present: 0 })
    }

    /// Reads them from the cluster. That needs no table of old and new UIDs in memory, and works in a repeated run too.
    async fn read_relations(&self, kind: &SnapshotKind, object: &Value) -> Result<Relations, Error> {
        let sibling = |name: &str| Key::new(text_at(object, "/metadata/namespace"), name);
        let mut relations = Relations::default();
        for reference in owner_references(object) {
            relations
                .owners
                .extend(self.remap_owner_reference(reference, &sibling(text_at(reference, "/name"))).await?);
        }
        let mut group = text_at(object, "/status/group/name").to_owned();
        if kind.name == "ReleaseAction" && object.pointer("/status/phase").is_none() {
            relations.release = self.get(&sibling(text_at(object, "/spec/release"))).await?;
            let joined = relations.release.as_ref().and_then(|release| release.status.as_ref()?.group.clone());
            group = joined.map(|group| group.name).unwrap_or_default();
        }
        if !group.is_empty() {
            relations.group = self.get::<ReleaseGroup>(&sibling(&group)).await?;
        }
        Ok(relations)
    }

    /// Gives an owner reference the UID of the restored owner. `None` if the owner is missing or is not of one of the
    /// hub's kinds: with the old UID, the garbage collector would delete the object.
    async fn remap_owner_reference(&self, reference: &Value, owner: &Key) -> Result<Option<Value>, Error> {
        let (version, name) = (text_at(reference, "/apiVersion"), text_at(reference, "/kind"));
        let Some(kind) = SnapshotKind::named(name).filter(|kind| kind.api_path == format!("/apis/{version}")) else {
            return Ok(None);
        };
        let found = kind.objects(self.client, &owner.namespace).get::<DynamicObject>(&owner.name).await;
        let found = none_if_kind_is_missing(found, &format!("read {name} {owner}"))?;
        Ok(found.zip(reference.as_object().cloned()).map(|(owner, mut reference)| {
            reference.insert("uid".to_owned(), json!(owner.uid()));
            reference.into()
        }))
    }

    /// An object whose status was refused keeps the label and stays hidden, because the hub would take it for new.
    async fn remove_restoring_labels(&self, kind: &SnapshotKind, summary: &RestoreSummary) -> Result<(), Error> {
        let step = format!("finish the {}", kind.plural);
        // Filter these kinds here. To fill one page by label, the API server might scan a long history, and time out.
        let is_history = RESTORED_LAST.contains(&kind.name.as_str());
        let selector = if is_history { Selector::default() } else { Selector::labels(labels::RESTORING) };
        let mut pages = kind.objects(self.client, "").pages::<DynamicObject>(selector);
        while let Some(page) = pages.next().await.map_err(Error::cluster(&step))? {
            let labelled = page.iter().filter(|object| object.labels().contains_key(labels::RESTORING));
            let keys = labelled.map(Object::key).filter(|key| kind.name != "ConfigMap" || key.name != CONFIG_MAP);
            let keys = keys.filter(|key| !summary.refusals.contains_key(&(kind.name.clone(), key.clone())));
            let clear = async |key: Key| {
                let patch = json!({"metadata": {"labels": {labels::RESTORING: null}}});
                kind.objects(self.client, &key.namespace).merge_patch::<DynamicObject>(&key.name, patch).await.map(drop)
            };
            let cleared =
                futures::stream::iter(keys).map(clear).buffered(CONCURRENT_REQUESTS).try_collect::<()>().await;
            cleared.map_err(Error::cluster(&step))?;
        }
        Ok(())
    }

    async fn get<K: Object + kube::Resource<DynamicType = ()>>(&self, key: &Key) -> Result<Option<Arc<K>>, Error> {
        let found = self.client.objects::<K>(&key.namespace).get(&key.name).await;
        none_if_kind_is_missing(found, &format!("read {} {key}", K::kind(&())))
    }
}

/// Whether the API server refused only this object: it is invalid or too large, an admission rule or a quota denies it,
/// or its namespace is terminating. A missing permission concerns all objects, and ends the restore.
fn concerns_one_object(error: &ApiError) -> bool {
    match error.code() {
        Some(400 | 413 | 422) => true,
        Some(403) => {
            ["denied", "exceeded quota", "being terminated"].iter().any(|words| error.to_string().contains(words))
        }
        _ => false,
    }
}

/// A dry run installs no CRDs, so in an empty cluster it asks for kinds that do not exist.
fn none_if_kind_is_missing<T>(found: Result<Option<T>, ApiError>, step: &str) -> Result<Option<T>, Error> {
    found
        .or_else(|error| if error.code() == Some(404) { Ok(None) } else { Err(Error::Cluster(step.to_owned(), error)) })
}

fn owner_references(object: &Value) -> impl Iterator<Item = &Value> {
    object.pointer("/metadata/ownerReferences").and_then(Value::as_array).into_iter().flatten()
}
