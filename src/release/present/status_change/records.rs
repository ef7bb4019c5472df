//! Comparing the run records of two statuses.

use crate::api::{ExecutionStatus, RunRecord, RunStatus};

/// The records whose status changed, each with what it was before.
pub fn changed_records<'a>(
    old: &'a ExecutionStatus,
    new: &'a ExecutionStatus,
) -> impl Iterator<Item = (Option<&'a RunRecord>, &'a RunRecord)> {
    // Records are only appended, or dropped from a full list, so a record was at the same position or a later one.
    let before = |position, record: &RunRecord| {
        let is_same = |it: &&RunRecord| {
            (&it.name, it.attempt, it.replica) == (&record.name, record.attempt, record.replica)
                && it.pipeline == record.pipeline
        };
        old.pipeline_runs.iter().skip(position).find(is_same)
    };
    let pairs = new.pipeline_runs.iter().enumerate().map(move |(position, record)| (before(position, record), record));
    pairs
        .filter(|(_, record)| !record.is_made_up_front())
        .filter(|(before, record)| before.is_none_or(|before| before.status != record.status))
}

/// How the attempt ended, if it just has. An attempt that goes straight to `Rollback` has failed.
pub fn new_outcome(before: Option<&RunRecord>, record: &RunRecord) -> Option<RunStatus> {
    let is_new = record.status.has_ended() && !before.is_some_and(|before| before.status.has_ended());
    is_new.then_some(if record.status == RunStatus::Rollback { RunStatus::Failed } else { record.status })
}
