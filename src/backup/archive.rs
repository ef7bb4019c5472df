//! The archive: one readable JSON record for each finished release.

use std::collections::BTreeSet;
use std::sync::Arc;

use futures::stream::BoxStream;
use futures::{StreamExt, TryStreamExt};
use jiff::Timestamp;
use kube::ResourceExt;
use serde::{Deserialize, Serialize};

use super::created_runs::{ArchivedRun, list_reports};
use super::format::{FORMAT, decode};
use super::{Error, Storage, StorageError, layout};
use crate::api::labels;
use crate::api::{
    ExecutionStatus, PipelineRunReport, ReleaseAction, ReleaseEvent, ReleaseRevision, RunRecord, StorageFault,
};
use crate::runtime::client::Client;

const CONCURRENT_READS: usize = 8;

/// How much of a record may go to its runs. A record too large to read back would fail the bucket for everyone.
const MAX_RUN_BYTES: usize = 16 << 20;

/// A finished release with all that belongs to it. This is a stored format: see `docs/formats.md`.
#[derive(Clone, Debug, Deserialize, PartialEq, Serialize)]
pub struct Record {
    pub format: u32,
    pub release: Arc<ReleaseEvent>,
    pub reports: Vec<Arc<PipelineRunReport>>,
    pub actions: Vec<Arc<ReleaseAction>>,
    /// The revisions that the release refers to. Of a template that comes from a Secret, they contain only a digest.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub revisions: Vec<Arc<ReleaseRevision>>,
    /// The release's PipelineRuns as they were created. Of any that is missing here, its report has the digest.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub runs: Vec<ArchivedRun>,
    /// The release as it was archived before a restore, if it had runs or actions that the restored release lacks.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub earlier: Vec<Arc<ReleaseEvent>>,
}

/// Which records to read.
#[derive(Clone, Copy, Default)]
pub struct ArchiveQuery<'a> {
    /// Empty for all namespaces.
    pub namespace: &'a str,
    /// The object name of a release.
    pub name: Option<&'a str>,
    /// Leaves out the records that were last written before this time.
    pub since: Option<Timestamp>,
}

impl Record {
    pub fn new(
        release: Arc<ReleaseEvent>,
        reports: Vec<Arc<PipelineRunReport>>,
        actions: Vec<Arc<ReleaseAction>>,
    ) -> Self {
        Self { format: FORMAT, release, reports, actions, revisions: Vec::new(), runs: Vec::new(), earlier: Vec::new() }
    }

    pub fn decode(path: &str, bytes: &[u8]) -> Result<Self, Error> {
        decode(&format!("the archive record {path}"), bytes)
    }

    /// Writes the record, unless it is up to date, and reads it back. Returns whether a write was needed.
    ///
    /// The runs that the stored record lacks are read from `hub`.
    pub async fn upload(&self, storage: &Storage, hub_id: &str, hub: &Client) -> Result<bool, Error> {
        let (release, namespace) = (&self.release, self.release.namespace().unwrap_or_default());
        let path = layout::record(hub_id, &namespace, &release.name_any(), release.run_key());
        let stored = storage.get(&path).await?;
        let own = self.clone().without_marks_of_archiving();
        let mut merged = match stored.as_ref().map(|bytes| Self::decode(&path, bytes)) {
            Some(Ok(stored)) => own.merged_with(stored),
            Some(Err(error @ Error::TooNew { .. })) => return Err(error),
            _ => own,
        };
        merged.add_missing_runs(hub).await?;
        let bytes = serde_json::to_vec_pretty(&merged).map_err(|error| Error::Refused(error.to_string()))?;
        if stored.is_some_and(|stored| stored == bytes) {
            return Ok(false);
        }
        storage.put(&path, bytes.clone()).await?;
        if storage.get(&path).await?.is_none_or(|read| read != bytes) {
            let message = format!("{} does not give back what was written to it", storage.location);
            return Err(StorageError::new(StorageFault::Failed, message).into());
        }
        Ok(true)
    }

    /// Lists the release's reports, unless the record already has every run that they have.
    async fn add_missing_runs(&mut self, hub: &Client) -> Result<(), Error> {
        let known = BTreeSet::from_iter(self.runs.iter().map(|run| &run.uid));
        let lacking =
            self.reports.iter().filter(|report| report.has_created_run() && !known.contains(&report.spec.uid));
        let mut missing = BTreeSet::from_iter(lacking.clone().map(|report| report.spec.uid.clone()));
        // The report of a shared stage has the label of the group's leader.
        let releases = BTreeSet::from_iter(lacking.filter_map(|report| report.labels().get(labels::RELEASE).cloned()));
        if releases.is_empty() {
            return Ok(());
        }
        let mut bytes: usize = self.runs.iter().map(|run| run.pipeline_run.get().len()).sum();
        let mut pages = list_reports(hub, &self.release.namespace().unwrap_or_default(), releases);
        while let Some(page) = pages.next().await.map_err(Error::cluster("list a release's reports"))? {
            for run in page.iter().filter_map(ArchivedRun::from_report) {
                let size = run.pipeline_run.get().len();
                if missing.remove(&run.uid) && bytes + size <= MAX_RUN_BYTES {
                    bytes += size;
                    self.runs.push(run);
                }
            }
        }
        Ok(())
    }

    /// The hub removes a finalizer or adds an annotation once the record is stored. That must not make it out of date.
    fn without_marks_of_archiving(mut self) -> Self {
        let metadata = &mut Arc::make_mut(&mut self.release).metadata;
        (metadata.finalizers, metadata.resource_version) = (None, None);
        metadata.annotations.iter_mut().for_each(|annotations| drop(annotations.remove(labels::ARCHIVED)));
        metadata.annotations.take_if(|annotations| annotations.is_empty());
        self
    }

    /// Keeps the actions, reports, runs and revisions of the stored record that the hub no longer has, because someone
    /// deleted them or a restore lost them.
    fn merged_with(mut self, stored: Self) -> Self {
        // A report that was written again after its run was pruned no longer says what ran.
        for report in self.reports.iter_mut().filter(|report| report.created().is_none()) {
            let fuller = stored.reports.iter().find(|old| old.spec.uid == report.spec.uid && old.created().is_some());
            *report = fuller.unwrap_or(report).clone();
        }
        self.runs = stored.runs;
        let lacks_report = |old: &Arc<PipelineRunReport>| self.reports.iter().all(|new| new.spec.uid != old.spec.uid);
        let reports: Vec<_> = stored.reports.into_iter().filter(lacks_report).collect();
        let known: BTreeSet<_> = self.actions.iter().map(|action| action.first_uid()).collect();
        let lacks_action = |old: &Arc<ReleaseAction>| !known.contains(old.first_uid());
        let actions: Vec<_> = stored.actions.into_iter().filter(lacks_action).collect();
        let lacks_revision =
            |old: &Arc<ReleaseRevision>| self.revisions.iter().all(|new| new.metadata.name != old.metadata.name);
        let revisions: Vec<_> = stored.revisions.into_iter().filter(lacks_revision).collect();
        self.revisions.extend(revisions);
        self.reports.extend(reports);
        self.actions.extend(actions);
        self.earlier = stored.earlier;
        if stored.release.uid() != self.release.uid()
            && knows_more(stored.release.execution(), self.release.execution())
        {
            self.earlier.push(stored.release);
        }
        self
    }
}

/// Whether `old` records a run, a run's outcome or an action that `new` lacks.
fn knows_more(old: &ExecutionStatus, new: &ExecutionStatus) -> bool {
    let is_known = |run: &RunRecord| new.pipeline_runs.iter().any(|it| (&it.uid, it.status) == (&run.uid, run.status));
    !old.pipeline_runs.iter().all(is_known) || old.actions.iter().any(|action| new.action(&action.uid).is_none())
}

/// Streams the records of every hub that uses the storage, in no order. An unreadable record is one error in the
/// stream, and the others follow.
pub async fn read<'a>(
    storage: &'a Storage,
    query: ArchiveQuery<'a>,
) -> Result<BoxStream<'a, Result<Record, Error>>, Error> {
    let folder = move |hub_id: String| format!("{}/{}", layout::archive(&hub_id), query.namespace);
    let entries =
        futures::stream::iter(storage.list_folders("").await?).flat_map(move |hub_id| storage.list(&folder(hub_id)));
    let stem = query.name.map(|name| format!("{}.", layout::record_stem(name)));
    let wanted = entries.try_filter(move |entry| {
        let file = entry.path.rsplit('/').next().unwrap_or_default();
        let is_named = stem.as_ref().is_none_or(|stem| file.starts_with(stem));
        std::future::ready(
            is_named && layout::is_record(file) && query.since.is_none_or(|since| entry.modified >= since),
        )
    });
    let fetches = wanted.map(move |entry| async move {
        let path = entry?.path;
        storage.get(&path).await?.map(|bytes| Record::decode(&path, &bytes)).transpose()
    });
    let matches_query = move |record: &Record| query.name.is_none_or(|name| record.release.name_any() == name);
    let records = fetches.buffer_unordered(CONCURRENT_READS);
    Ok(records.try_filter_map(move |record| std::future::ready(Ok(record.filter(matches_query)))).boxed())
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn record(uid: &str, approvers: &[&str]) -> Record {
        let approval =
            |by| json!({"uid": by, "name": by, "action": "Approve", "by": by, "time": "2027-01-01T00:00:00Z"});
        let status =
            json!({"phase": "Completed", "key": "first", "actions": Vec::from_iter(approvers.iter().map(approval))});
        let release = json!({"metadata": {"name": "a", "uid": uid}, "spec": {"calendar": "shop"}, "status": status});
        Record::new(serde_json::from_value(release).unwrap(), Vec::new(), Vec::new())
    }

    #[test]
    fn a_record_keeps_the_release_from_before_a_restore_exactly_once() {
        let (lost, restored) = (record("first", &["ann", "bob"]), record("second", &["ann"]));
        let written = restored.clone().merged_with(lost.clone());
        assert_eq!(written.earlier, std::slice::from_ref(&lost.release));
        assert_eq!(restored.clone().merged_with(written.clone()), written);
        assert_eq!(lost.clone().merged_with(restored), lost);
    }

    #[tokio::test]
    async fn losing_its_finalizers_or_a_revision_does_not_rewrite_a_record() {
        let folder = tempfile::tempdir().unwrap();
        let provider = serde_json::from_value(json!({"type": "filesystem", "path": folder.path()})).unwrap();
        let storage = Storage::open(&crate::backup::StorageAccess { provider, credentials: None }).unwrap();
        let mut later = record("first", &[]);
        Arc::make_mut(&mut later.release).metadata.namespace = Some("team".into());
        let mut first = later.clone();
        let metadata = &mut Arc::make_mut(&mut first.release).metadata;
        (metadata.finalizers, metadata.resource_version) = (Some(vec!["a/b".into()]), Some("7".into()));
        first.revisions.push(Arc::new(ReleaseRevision::new("revision-1", Default::default())));

        let hub = Client::in_memory(Arc::new(|_| unreachable!("no report has a run")));
        assert_eq!(first.upload(&storage, "hub", &hub).await, Ok(true));
        assert_eq!(later.upload(&storage, "hub", &hub).await, Ok(false));
    }

    #[test]
    fn a_record_keeps_what_ran_when_its_report_is_written_again_without_that() {
        let with_report = |status| {
            let spec = json!({"cluster": "eu", "namespace": "team", "name": "run", "uid": "u"});
            let report = serde_json::from_value(json!({"metadata": {}, "spec": spec, "status": status})).unwrap();
            Record { reports: vec![report], ..record("first", &[]) }
        };
        let mut stored = with_report(json!({"phase": "Succeeded", "created": {"digest": "sha256:1"}}));
        stored.runs.push(serde_json::from_str(r#"{"uid": "u", "pipelineRun": {"spec": {}}}"#).unwrap());
        let read = Record::decode("a", &serde_json::to_vec_pretty(&stored).unwrap()).unwrap();
        assert_eq!(with_report(json!({"phase": "Succeeded"})).merged_with(read), stored);
    }
}
