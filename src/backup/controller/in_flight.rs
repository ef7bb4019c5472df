//! What the controller remembers of an operation until it ends, in order to interpret its result.

use jiff::Timestamp;

use super::bucket::BucketState;
use super::messages::{BucketTarget, Operation};
use super::scheduled_job::ScheduledJobKind;
use crate::backup::archive::Record;
use crate::backup::storage::provider;
use crate::runtime::object::{Object, Version};

pub struct InFlight {
    pub target: Option<BucketTarget>,
    pub purpose: Purpose,
}

pub enum Purpose {
    /// Only success or failure matters.
    Write,
    /// Success brings the bucket to this state.
    AdvanceBucket(BucketState),
    ScheduledJob {
        kind: ScheduledJobKind,
        slot: Timestamp,
        began: Timestamp,
    },
    Archive(RecordVersion),
}

/// Where a record is stored, and the resource versions of the objects in it.
pub type RecordVersion = (String, Vec<Version>);

impl InFlight {
    pub fn of(operation: &Operation, now: Timestamp) -> Self {
        let (target, purpose) = match operation {
            Operation::CreateBucket(target) => (Some(target), Purpose::AdvanceBucket(BucketState::Exists)),
            Operation::ProbeBucket(target) => (Some(target), Purpose::AdvanceBucket(BucketState::Works)),
            Operation::PurgeBucket { target, .. } => (Some(target), Purpose::AdvanceBucket(BucketState::Purged)),
            Operation::RunScheduledJob { target, kind, slot, .. } => {
                (Some(target), Purpose::ScheduledJob { kind: *kind, slot: *slot, began: now })
            }
            Operation::Archive(target, record) => (Some(target), Purpose::Archive(record_version(target, record))),
            Operation::RemoveArchiveFinalizer(target, _) => (Some(target), Purpose::Write),
            Operation::DeleteRelease(target, _)
            | Operation::ArchiveRetired(target, _)
            | Operation::DeleteRetired(target, _) => (target.as_ref(), Purpose::Write),
            _ => (None, Purpose::Write),
        };
        Self { target: target.cloned(), purpose }
    }
}

pub fn record_version(
    target: &BucketTarget,
    Record { release, reports, actions, revisions, .. }: &Record,
) -> RecordVersion {
    let versions = reports.iter().map(|report| report.version()).chain(actions.iter().map(|action| action.version()));
    let versions = versions.chain(revisions.iter().map(|revision| revision.version()));
    (provider::address(&target.access.provider), versions.chain([release.version()]).collect())
}
