//! The writes to the management cluster that a plan can ask for.

use std::sync::Arc;

use k8s_openapi::api::core::v1::Secret;
use kube::ResourceExt;

use super::series::SeriesKey;
use crate::api::{
    DeploymentRecord, OwnerKind, ReleaseAction, ReleaseActionStatus, ReleaseCalendar, ReleaseCalendarStatus,
    ReleaseEvent, ReleaseEventStatus, ReleaseGroup, ReleaseGroupStatus, ReleaseRevision, labels,
};
use crate::retired;
use crate::runtime::object::{Key, Version};
use crate::tekton::Run;

/// One write. If the object exists, it is a compare-and-swap against the version that the plan saw.
///
/// `Release`, `Group`, `Calendar` and `Action` replace the object's status.
#[derive(Debug)]
pub enum Write {
    Release(Arc<ReleaseEvent>, Box<ReleaseEventStatus>),
    Group(Arc<ReleaseGroup>, Box<ReleaseGroupStatus>),
    Calendar(Arc<ReleaseCalendar>, ReleaseCalendarStatus),
    Action(Arc<ReleaseAction>, ReleaseActionStatus),
    CreateGroup(Box<ReleaseGroup>),
    /// Creates the release that goes back for a GoBack action.
    CreateRelease(Box<ReleaseEvent>),
    DeleteGroup(Arc<ReleaseGroup>),
    Metadata(Arc<ReleaseEvent>, ReleaseMetadata),
    /// The revision, and the Secret for its templates if they come from one.
    CreateRevision(Box<(ReleaseRevision, Option<Secret>)>),
    /// Replaces the record, or creates it if it has no `resourceVersion`.
    DeploymentRecord(Box<DeploymentRecord>),
}

/// The parts of a release's metadata that the hub writes. It adds the annotation and the labels, but never removes
/// them.
#[derive(Clone, Debug, PartialEq)]
pub struct ReleaseMetadata {
    /// Whether the release has the annotation [`labels::SEALED`].
    pub is_sealed: bool,
    /// Whether the release has the label [`labels::HELD`].
    pub is_held: bool,
    /// Whether the release has the label [`labels::RETIRED`].
    pub is_retired: bool,
    pub finalizers: Vec<String>,
}

impl ReleaseMetadata {
    pub fn of(release: &ReleaseEvent) -> Self {
        Self {
            is_sealed: release.has_sealed_annotation(),
            is_held: release.is_held(),
            is_retired: release.labels().contains_key(labels::RETIRED),
            finalizers: release.finalizers().to_vec(),
        }
    }

    pub fn set_finalizer(&mut self, finalizer: &str, is_wanted: bool) {
        match (self.finalizers.iter().any(|name| name == finalizer), is_wanted) {
            (false, true) => self.finalizers.push(finalizer.to_owned()),
            (true, false) => self.finalizers.retain(|name| name != finalizer),
            _ => {}
        }
    }

    /// The release with this metadata applied.
    pub fn applied_to(self, seen: &ReleaseEvent) -> ReleaseEvent {
        let mut release = seen.clone();
        if self.is_sealed {
            release.annotations_mut().insert(labels::SEALED.to_owned(), seen.name_any());
        }
        if self.is_held {
            release.labels_mut().entry(labels::HELD.to_owned()).or_insert("recreated".to_owned());
        }
        if self.is_retired {
            // No admission policy guards this annotation before the label is there.
            release.annotations_mut().remove(labels::ARCHIVED);
            release.labels_mut().insert(labels::RETIRED.to_owned(), retired::label_for(&SeriesKey::of(seen).name));
        }
        release.metadata.finalizers = Some(self.finalizers);
        release
    }
}

/// Whether the stored status is sealed. The annotation must not be written before that: if the release is re-created,
/// the annotation says that it may have run.
pub fn is_sealed(release: &ReleaseEvent) -> bool {
    let execution = release.execution();
    execution.revision.is_some() || execution.pipeline_runs.iter().any(|record| record.uid.is_some())
}

impl Write {
    pub fn release(seen: Arc<ReleaseEvent>, status: ReleaseEventStatus) -> Self {
        Self::Release(seen, Box::new(status))
    }

    pub fn create_group(group: ReleaseGroup) -> Self {
        Self::CreateGroup(Box::new(group))
    }
}

/// The object that the API server returned for a write. The controller caches it without waiting for the watch.
pub enum Written {
    Release(Arc<ReleaseEvent>),
    Group(Arc<ReleaseGroup>),
    Calendar(Arc<ReleaseCalendar>),
    Action(Arc<ReleaseAction>),
    Revision(Arc<ReleaseRevision>, Option<Arc<Secret>>),
    DeploymentRecord(Arc<DeploymentRecord>),
    /// A run, with the name of its worker.
    Run(String, Arc<Run>),
    /// The write was a delete, or it failed.
    Nothing,
}

/// A fact about another object that a write relies on. The plan read it from a cache, which may be stale, so the
/// executor confirms it with a live read before it writes. A retired release or action counts as not existing.
#[derive(Debug)]
pub enum Precondition {
    /// The release or group does not exist. If a `status.key` is given, an object of that name with another key does
    /// not count.
    OwnerIsGone(OwnerKind, Key, Option<String>),
    /// The release with this `status.key` does not exist, or no longer names this group.
    MemberIsGone { release: Key, run_key: String, group: String },
    /// The action with this UID does not exist.
    ActionIsGone(Key, String),
    /// No action has this name.
    NoActionCalled(Key),
    /// The action with this UID exists, and has no status yet.
    ActionIsUnanswered(Key, String),
    /// The release has this `resourceVersion`.
    ReleaseVersion(Key, Version),
    /// The `DeploymentRecord` has this `resourceVersion` or, for `None`, does not exist.
    DeploymentRecordVersion(Key, Option<Version>),
}
