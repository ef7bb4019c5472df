//! The controller that keeps buckets working, history bounded and snapshots taken.
//!
//! [`bucket`], [`jobs`], [`history`] and [`revisions`] decide, from a [`world`]; [`execute`] and [`sweep`] act. It
//! shares no task, client or lock with releases, so a bucket that hangs delays none.

mod bucket;
mod controller;
mod execute;
mod history;
mod jobs;
mod revisions;
mod sweep;
#[cfg(test)]
mod tests;
mod world;

use std::sync::Arc;

use jiff::Timestamp;
use k8s_openapi::api::core::v1::Secret;

pub use self::controller::Keeper;
pub use self::execute::KeeperExecutor;
use self::jobs::{Task, Work};
use self::revisions::Unused;
use super::archive::Record;
use super::{Access, Error};
use crate::api::{
    BackupBucket, BackupBucketStatus, BackupSchedule, BackupScheduleStatus, DeploymentRecord, PipelineRunReport,
    ReleaseAction, ReleaseCalendar, ReleaseEvent, ReleaseGroup, ReleaseRevision, ReleaseSchedule,
};
use crate::runtime::cache::Delta;
use crate::runtime::object::Key;
use crate::runtime::watch::Change;

pub enum Input {
    Buckets(Change<BackupBucket>),
    Secrets(Change<Secret>),
    BackupSchedules(Change<BackupSchedule>),
    ReleaseSchedules(Change<ReleaseSchedule>),
    Calendars(Change<ReleaseCalendar>),
    Releases(Change<ReleaseEvent>),
    Groups(Change<ReleaseGroup>),
    Actions(Change<ReleaseAction>),
    Reports(Change<PipelineRunReport>),
    Revisions(Change<ReleaseRevision>),
    Deployments(Change<DeploymentRecord>),
    Done(Subject, Result<Done, Error>),
}

#[derive(Clone, Debug, Eq, Ord, PartialEq, PartialOrd)]
pub enum Subject {
    Bucket(String),
    /// In the hub's namespace.
    Secret(String),
    Schedule(String),
    /// Which of its releases are due to go.
    Calendar(Key),
    Release(Key),
    /// Which of them are due to go.
    Revisions,
}

/// A bucket, as it was when a job was decided on.
#[derive(Clone)]
pub struct Target {
    name: String,
    access: Arc<Access>,
}

pub enum Job {
    Do(Subject, Chore),
    MeasureBucket(Delta<BackupBucket>),
    MeasureSchedule(Delta<BackupSchedule>),
}

pub enum Chore {
    /// With the finalizer added or removed.
    ReplaceBucket(Box<BackupBucket>),
    SetSecretFinalizers(Arc<Secret>, Vec<String>),
    BucketStatus(Arc<BackupBucket>, Box<BackupBucketStatus>),
    ScheduleStatus(Arc<BackupSchedule>, Box<BackupScheduleStatus>),
    /// Create the bucket if it is missing.
    Create(Target),
    Probe(Target),
    /// Remove what the hub wrote.
    Purge {
        target: Target,
        was_created: bool,
    },
    Run {
        target: Target,
        task: Task,
        work: Work,
        slot: Timestamp,
    },
    Archive(Target, Record),
    /// Remove the archive's finalizer if the release is unchanged, and only once the target is seen to hold the record.
    LetGo(Target, Record),
    /// Delete the release if it is unchanged, and only once the target, if any, is seen to hold the record.
    Retire(Option<Target>, Record),
    /// Delete those of them that live lists show to be named by nothing.
    Sweep(Vec<Unused>),
}

pub enum Done {
    Bucket(Arc<BackupBucket>),
    Secret(Arc<Secret>),
    Schedule(Arc<BackupSchedule>),
    /// Whether the bucket had to be made.
    Created(bool),
    /// A job's last word: what it did, or the damage that it found.
    Verdict(Result<String, String>),
    Nothing,
}
