//! Reading a retired release's record from the management cluster, since no cache has it, and the writes that follow.

use std::collections::BTreeMap;
use std::sync::Arc;

use kube::ResourceExt;
use kube::core::PartialObjectMeta;

use super::archived_actions::actions_to_archive;
use crate::api::names::Digest;
use crate::api::{BackupBucket, PipelineRunReport, ReleaseAction, ReleaseEvent, ReleaseRevision};
use crate::backup::archive::Record;
use crate::backup::storage::provider;
use crate::collector::report_key;
use crate::fleet::RunKey;
use crate::retired::{self, Outline, Patch};
use crate::runtime::client::{ApiError, Client};
use crate::runtime::object::Object;

/// What the caches have of a retired release.
pub struct RetiredRelease {
    pub outline: Arc<Outline>,
    /// Those of its actions that are not retired yet.
    pub actions: Vec<Arc<ReleaseAction>>,
    pub revisions: Vec<Arc<ReleaseRevision>>,
    /// What its [`archived_annotation`] is to be, once it is archived.
    pub archived: Option<String>,
}

/// The value of the annotation `yardmaster.dev/archived` for a bucket. It depends on the UID, since a bucket that was
/// created again at the same address may have been emptied.
pub fn archived_annotation(bucket: &BackupBucket) -> String {
    Digest::of(&[&provider::address(&bucket.spec.provider), &bucket.uid().unwrap_or_default()])
        .chars()
        .take(16)
        .collect()
}

impl RetiredRelease {
    /// Fails with a conflict if the release has changed since its outline was seen.
    pub async fn read_record(&self, hub: &Client) -> Result<Record, ApiError> {
        let key = self.outline.key();
        let release = hub.objects::<ReleaseEvent>(&key.namespace).get::<ReleaseEvent>(&key.name).await?;
        let release = release.filter(|release| release.version() == self.outline.version());
        let release = release.ok_or_else(|| ApiError::conflict(format!("{key} has changed")))?;

        let (mut reports, collection) = (Vec::new(), hub.objects::<PipelineRunReport>(&key.namespace));
        for record in release.execution().pipeline_runs.iter().filter(|record| record.claimed_uid().is_some()) {
            let report = report_key(&RunKey::new(&record.cluster, key.sibling(&record.name)));
            reports.extend(collection.get::<PipelineRunReport>(&report.name).await?);
        }
        let listed =
            hub.objects::<ReleaseAction>(&key.namespace).pages::<ReleaseAction>(retired::belonging_to(&key.name));
        let listed = listed.all().await?.into_iter().map(|mut action| {
            action.drop_unused_fields();
            Arc::new(action)
        });
        let actions = BTreeMap::from_iter(listed.chain(self.actions.clone()).map(|action| (action.key(), action)));
        let actions = actions_to_archive(&release, actions.values());
        Ok(Record { revisions: self.revisions.clone(), ..Record::new(release, reports, actions) })
    }

    pub async fn retire_actions(&self, hub: &Client) -> Result<(), ApiError> {
        for action in &self.actions {
            let patch = Patch::retire(&self.outline.key().name).only_at(action.version()).into();
            hub.collection_of(&**action).merge_patch::<PartialObjectMeta>(&action.name_any(), patch).await?;
        }
        Ok(())
    }

    pub async fn note_archived(&self, hub: &Client) -> Result<(), ApiError> {
        patch_release(hub, &self.outline, Patch::set_archived(self.archived.clone())).await
    }
}

pub async fn remove_label(hub: &Client, release: &Outline) -> Result<(), ApiError> {
    patch_release(hub, release, Patch::remove_label()).await
}

async fn patch_release(hub: &Client, release: &Outline, patch: Patch) -> Result<(), ApiError> {
    let (key, patch) = (release.key(), patch.only_at(release.version()).into());
    hub.objects::<ReleaseEvent>(&key.namespace).merge_patch::<PartialObjectMeta>(&key.name, patch).await.map(drop)
}
