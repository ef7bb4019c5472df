//! What passes between the watches, the backup controller and its executor.

use std::fmt;
use std::sync::Arc;

use jiff::Timestamp;
use k8s_openapi::api::core::v1::Secret;

use super::retired_record::RetiredRelease;
use super::revisions::UnusedRevision;
use super::scheduled_job::{ScheduledJob, ScheduledJobKind};
use crate::api::{
    BackupBucket, BackupBucketStatus, BackupSchedule, BackupScheduleStatus, DeploymentRecord, PipelineRunReport,
    ReleaseAction, ReleaseCalendar, ReleaseEvent, ReleaseGroup, ReleaseRevision, ReleaseSchedule,
};
use crate::backup::archive::Record;
use crate::backup::{Error, StorageAccess};
use crate::release::CalendarRef;
use crate::retired::Outline;
use crate::runtime::cache::Delta;
use crate::runtime::object::Key;
use crate::runtime::watch::Change;

/// A change from one of the watches, or the end of an operation.
pub enum Input {
    Buckets(Change<BackupBucket>),
    Secrets(Change<Secret>),
    BackupSchedules(Change<BackupSchedule>),
    ReleaseSchedules(Change<ReleaseSchedule>),
    Calendars(Change<ReleaseCalendar>),
    Releases(Change<ReleaseEvent>),
    Retired(Change<Outline>),
    Groups(Change<ReleaseGroup>),
    Actions(Change<ReleaseAction>),
    Reports(Change<PipelineRunReport>),
    Revisions(Change<ReleaseRevision>),
    DeploymentRecords(Change<DeploymentRecord>),
    Finished(ReconcileKey, Result<Reply, Error>),
}

/// What one decision is about. A key has at most one operation in flight.
#[derive(Clone, Debug, Eq, Ord, PartialEq, PartialOrd)]
pub enum ReconcileKey {
    Bucket(String),
    /// A Secret in the hub's namespace.
    Secret(String),
    /// A `BackupSchedule`.
    Schedule(String),
    /// Finds which of one namespace's finished releases of the calendar have expired.
    Calendar(CalendarRef),
    Release(Key),
    /// Finds which revisions are unused.
    Revisions,
}

impl fmt::Display for ReconcileKey {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Bucket(name) => write!(f, "BackupBucket {name}"),
            Self::Secret(name) => write!(f, "Secret {name}"),
            Self::Schedule(name) => write!(f, "BackupSchedule {name}"),
            Self::Calendar(CalendarRef { namespace, key }) => write!(f, "ReleaseCalendar {key} in {namespace}"),
            Self::Release(key) => write!(f, "ReleaseEvent {key}"),
            Self::Revisions => f.write_str("ReleaseRevisions"),
        }
    }
}

/// A bucket's name, and its settings at the time when an operation was decided on.
#[derive(Clone)]
pub struct BucketTarget {
    pub name: String,
    pub access: Arc<StorageAccess>,
}

pub enum Job {
    Perform(ReconcileKey, Operation),
    UpdateBucketMetrics(Delta<BackupBucket>),
    CountRetired(Vec<Delta<Outline>>),
    UpdateScheduleMetrics(Delta<BackupSchedule>),
}

/// The I/O that a decision asks for.
pub enum Operation {
    /// Writes the bucket, which has had its finalizer added or removed.
    ReplaceBucket(Box<BackupBucket>),
    SetSecretFinalizers(Arc<Secret>, Vec<String>),
    WriteBucketStatus(Arc<BackupBucket>, Box<BackupBucketStatus>),
    WriteScheduleStatus(Arc<BackupSchedule>, Box<BackupScheduleStatus>),
    /// Creates the bucket if it is missing.
    CreateBucket(BucketTarget),
    ProbeBucket(BucketTarget),
    /// Deletes what the hub wrote. If the hub created the bucket and it is then empty, removes the bucket too.
    PurgeBucket {
        target: BucketTarget,
        was_created: bool,
    },
    RunScheduledJob {
        target: BucketTarget,
        kind: ScheduledJobKind,
        job: ScheduledJob,
        slot: Timestamp,
    },
    Archive(BucketTarget, Record),
    /// Archives the record, and then removes the archive finalizer if the release is unchanged.
    RemoveArchiveFinalizer(BucketTarget, Record),
    /// Archives the record if there is a bucket, and then deletes the release if it is unchanged.
    DeleteRelease(Option<BucketTarget>, Record),
    /// Archives the release if there is a bucket, and then retires those of its actions that are not retired yet.
    ArchiveRetired(Option<BucketTarget>, RetiredRelease),
    /// Archives the release if there is a bucket, and then deletes it if it is unchanged.
    DeleteRetired(Option<BucketTarget>, RetiredRelease),
    /// Takes the label off a release that could still run, if it is unchanged.
    RemoveRetiredLabel(Arc<Outline>),
    /// Deletes these revisions, except those that live lists show to be in use.
    DeleteRevisions(Vec<UnusedRevision>),
}

/// The result of an operation that succeeded.
pub enum Reply {
    Bucket(Arc<BackupBucket>),
    Secret(Arc<Secret>),
    Schedule(Arc<BackupSchedule>),
    /// Whether the bucket had to be created.
    Created(bool),
    /// What a scheduled job did, or the damage that it found.
    JobEnded(Result<String, String>),
    Nothing,
}
