//! Finding the attempt that a `RunLog` names, and the automatic log for an attempt. Nothing here reads a release or
//! group outside the log's own namespace.

use std::collections::BTreeMap;
use std::sync::Arc;

use crate::api::names::{is_safe_in_a_path, label_value};
use crate::api::{Owner, ReleaseEvent, ReleaseGroup, RunLog, RunLogSpec, RunRecord, WorkerCluster, labels};
use crate::logs::attempts::AttemptSelector;
use crate::logs::fill::{LogError, LogErrorReason};
use crate::runtime::cache::Cache;
use crate::runtime::object::Key;

#[derive(Default)]
pub struct Stores {
    pub releases: Cache<ReleaseEvent>,
    /// By log: the answer to a live read of its release, which the cache lacks if it is retired.
    pub read_releases: BTreeMap<Key, Option<Arc<ReleaseEvent>>>,
    pub groups: Cache<ReleaseGroup>,
    pub clusters: Cache<WorkerCluster>,
}

impl Stores {
    pub fn is_synced(&self) -> bool {
        self.releases.is_synced() && self.groups.is_synced() && self.clusters.is_synced()
    }

    /// The release that the log names, if neither the cache nor a live read has answered for it.
    pub fn release_to_read(&self, log: &Key, spec: &RunLogSpec) -> Option<Key> {
        let key = log.sibling(spec.release.as_ref().filter(|name| is_safe_in_a_path(name))?);
        (self.releases.get(&key).is_none() && !self.read_releases.contains_key(log)).then_some(key)
    }

    /// The release or group that the log names, and the record of the one run that its spec selects.
    pub fn find_attempt(&self, log: &Key, spec: &RunLogSpec) -> Result<(Owner, RunRecord), LogError> {
        let group = |name: Option<&String>| self.groups.get(&log.sibling(name?));
        let release = spec.release.as_ref().and_then(|name| self.releases.get(&log.sibling(name)));
        let release = release.or_else(|| self.read_releases.get(log)?.as_ref());
        let (title, owner) = match (&spec.release, &spec.group) {
            (Some(name), _) => (format!("ReleaseEvent {name}"), release.cloned().map(Owner::Release)),
            (None, name) => {
                let title = format!("ReleaseGroup {}", name.as_deref().unwrap_or_default());
                (title, group(name.as_ref()).cloned().map(Owner::Group))
            }
        };
        let absent = || {
            let message = format!("there is no {title} in namespace {}: give the object's whole name", log.namespace);
            LogError(LogErrorReason::AttemptNotFound, message)
        };
        let owner = owner.ok_or_else(absent)?;

        let (stage, cluster) = (spec.stage.as_deref(), spec.cluster.as_deref());
        let selector = AttemptSelector { stage, cluster, attempt: spec.attempt, rollback: spec.rollback };
        let shared = release.and_then(|release| group(release.group_name())).map(|group| &**group);
        let (own, has_a_run) = (owner.execution().pipeline_runs.iter(), |record: &RunRecord| record.uid.is_some());
        let chosen = match (&spec.run, release) {
            (Some(name), _) => {
                let mut all = own.chain(shared.into_iter().flat_map(|group| &group.execution().pipeline_runs));
                Vec::from_iter(all.rfind(|record| record.name == *name && has_a_run(record)))
            }
            (None, Some(release)) => selector.select(&selector.candidates(release, shared), has_a_run),
            (None, None) => selector.select(&Vec::from_iter(own), has_a_run),
        };
        match chosen.as_slice() {
            [record] => Ok((owner.clone(), (*record).clone())),
            [] => Err(LogError(
                LogErrorReason::AttemptNotFound,
                format!("{title} has no such run. {}", describe_recent_runs(&owner)),
            )),
            several => {
                let names =
                    Vec::from_iter(several.iter().map(|it| format!("{} on {}", it.name, it.cluster))).join(", ");
                Err(LogError(
                    LogErrorReason::SeveralAttempts,
                    format!("the stage has several runs: set cluster, or run to one of {names}"),
                ))
            }
        }
    }

    /// Checks that the worker still allows the namespace, since its `spec.namespaces` may have changed after the run.
    pub fn check_worker_access(&self, cluster: &str, namespace: &str) -> Result<(), LogError> {
        match self.clusters.get(&Key::cluster_scoped(cluster)) {
            Some(worker) if worker.allows(namespace) => Ok(()),
            Some(_) => Err(LogError(
                LogErrorReason::NamespaceNotAllowed,
                format!(
                    "worker {cluster} is not open to namespace {namespace}: add it to the worker's spec.namespaces"
                ),
            )),
            None => Err(LogError(
                LogErrorReason::ClusterNotFound,
                format!("worker {cluster} is not registered: `yardmaster cluster add`"),
            )),
        }
    }
}

/// Lists the owner's last few runs, by the `RunLog` fields that would select them.
fn describe_recent_runs(owner: &Owner) -> String {
    let runs =
        owner.execution().pipeline_runs.iter().rev().filter(|record| record.uid.is_some()).take(5).map(|record| {
            let rollback = if record.is_rollback() { ", rollback" } else { "" };
            format!("stage {}{rollback}, cluster {}, attempt {}", record.stage(), record.cluster, record.attempt)
        });
    match Vec::from_iter(runs).join("; ") {
        none if none.is_empty() => "It has run nothing yet".to_owned(),
        runs => format!("Its last are: {runs}"),
    }
}

/// The log that the hub creates if the attempt fails. It has no owner reference, so that it outlives a release that the
/// hub deletes from a calendar's history.
pub fn automatic_log(owner: &Owner, record: &RunRecord) -> RunLog {
    let name = owner.meta().name.clone().unwrap_or_default();
    let mut spec = RunLogSpec { run: Some(record.name.clone()), failed_only: true, ..RunLogSpec::default() };
    let (label, field) = match owner {
        Owner::Release(_) => (labels::RELEASE, &mut spec.release),
        Owner::Group(_) => (labels::GROUP, &mut spec.group),
    };
    let owner_label = [(label.to_owned(), label_value(&name))];
    *field = Some(name);
    let mut log = RunLog::new(&RunLog::automatic_name(record), spec);
    (log.metadata.namespace, log.metadata.labels) = (owner.meta().namespace.clone(), Some(owner_label.into()));
    log
}
