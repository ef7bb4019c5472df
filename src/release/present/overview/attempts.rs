//! One attempt at a stage, in words.

use jiff::Timestamp;

use super::elapsed::format_elapsed;
use crate::api::end_reasons::{IMPORTED, RAN_BEFORE};
use crate::api::{RunRecord, RunStatus};

/// Such as `deploy`, `deploy rollback`, `deploy #2` for a second attempt, or `deploy (replica 0)` for one of several
/// runs.
///
/// The number is the run's `_replica`. It has no total beside it: waves do not run in the order of those numbers, so
/// `2/2` would read as progress that has not been made.
pub fn attempt_title(record: &RunRecord) -> String {
    let rollback = record.is_rollback().then(|| " rollback".to_owned());
    let attempt = (record.attempt > 1).then(|| format!(" #{}", record.attempt));
    let replica = record.replica.filter(|_| record.replicas > Some(1)).map(|replica| format!(" (replica {replica})"));
    [Some(record.stage().to_owned()), rollback, attempt, replica].into_iter().flatten().collect()
}

/// The record's status. `Rollback` is shown as `Failed` or `Cancelled`, since it would suggest that this run is the
/// rollback.
pub fn attempt_status(record: &RunRecord) -> String {
    match record.status {
        _ if record.is_imported() => "Imported".to_owned(),
        RunStatus::Rollback if record.was_cancelled() => "Cancelled".to_owned(),
        RunStatus::Rollback => "Failed".to_owned(),
        status => status.to_string(),
    }
}

/// Why an attempt has ended with no PipelineRun, such as a rejection or a rollback with nothing to restore.
pub fn why_no_run(record: &RunRecord) -> Option<String> {
    match record.reason.as_deref().filter(|_| record.is_made_up_front()) {
        Some(IMPORTED) => return Some("it was deployed before Yardmaster".to_owned()),
        Some(RAN_BEFORE) => return Some("it ran before, and is not repeated".to_owned()),
        Some(_) => return Some("going back leaves it out".to_owned()),
        None => {}
    }
    let reason = record.reason.as_ref().filter(|_| record.uid.is_none() && record.status.has_ended())?;
    Some(record.message.as_ref().map_or(reason.clone(), |message| format!("{reason}: {message}")))
}

/// How long the attempt took, or has taken so far.
pub fn attempt_duration(record: &RunRecord, now: Timestamp) -> Option<String> {
    let end = record.completion_time.as_ref().map(|time| time.0).or((!record.status.has_ended()).then_some(now));
    Some(format_elapsed(record.start_time.as_ref()?.0, end?))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_run_of_a_rollout_is_named_by_its_replica_with_no_total() {
        let title = |replica, replicas, attempt| {
            attempt_title(&RunRecord { pipeline: "regions".into(), replica, replicas, attempt, ..RunRecord::default() })
        };
        assert_eq!(title(Some(1), Some(2), 1), "regions (replica 1)");
        assert_eq!(title(Some(0), Some(2), 1), "regions (replica 0)");
        assert_eq!(title(Some(0), Some(2), 3), "regions #3 (replica 0)");
        assert_eq!(title(Some(0), Some(1), 1), "regions");
        assert_eq!(title(None, None, 1), "regions");
    }
}
