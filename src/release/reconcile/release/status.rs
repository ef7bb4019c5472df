//! A release's waiting reason and conditions.

use std::collections::BTreeSet;

use jiff::Timestamp;

use crate::api::names::abridge;
use crate::api::{
    ExecutionStatus, FINISHED, Phase, Reason, ReleaseEventStatus, RunRecord, RunStatus, StageState, Waiting,
};
use crate::release::execution::draft::Progress;
use crate::release::model::wait::{Blocked, name_list};
use crate::runtime::conditions::{ConditionStatus, Conditions, MAX_MESSAGE, READY, STALLED};

const SUCCEEDED: &str = "Succeeded";
pub const ROLLED_BACK: &str = "RolledBack";
const FINALLY_SUCCEEDED: &str = "FinallySucceeded";

/// The status, reason and message of a condition.
struct ConditionValue {
    status: ConditionStatus,
    reason: String,
    message: String,
}

impl ConditionValue {
    fn new(status: ConditionStatus, reason: &str, message: String) -> Self {
        Self { status, reason: reason.to_owned(), message }
    }
}

/// Writes the plan's outcome into `status.waiting`, the entry of the `shown_stage`, and the conditions.
///
/// `Finished` and `Succeeded` are for `kubectl wait`. `Ready` and `Stalled` are for Flux, which waits while `Ready` is
/// not true, and gives up once `Stalled` is.
pub(super) fn set_waiting_and_conditions(
    status: &mut ReleaseEventStatus,
    generation: Option<i64>,
    is_deleting: bool,
    shown_stage: Option<String>,
    progress: Result<Progress, Blocked>,
    now: Timestamp,
) {
    let (mut activity, mut waiting) = activity(status, shown_stage.as_deref(), progress);
    if is_deleting && (!status.phase.is_finished() || status.execution.has_work_left()) {
        let wait = while_deleting(waiting, &activity.message);
        activity = ConditionValue::new(ConditionStatus::Unknown, &wait.reason, wait.message.clone());
        waiting = Some(wait);
    }
    let rollback = rollback(&status.execution, &activity);
    let finally = finally(&status.execution, &activity);
    let success = if status.phase.is_finished() {
        outcome(status, rollback.as_ref(), is_deleting)
    } else {
        after_failures(status, activity)
    };
    let is_finished = status.phase.is_finished() && !status.execution.has_work_left();
    let is_stalled = success.status == ConditionStatus::False || waiting.as_ref().is_some_and(Waiting::needs_an_edit);
    for stage in status.stages.iter_mut().filter(|stage| Some(&stage.name) == shown_stage.as_ref()) {
        stage.waiting.clone_from(&waiting);
    }
    (status.waiting, status.observed_generation) = (waiting, generation);

    let mut conditions = Conditions { list: &mut status.conditions, generation, now };
    let ConditionValue { status, reason, message } = &success;
    conditions.set(READY, if is_stalled { ConditionStatus::False } else { *status }, reason, message);
    conditions.set(FINISHED, if is_finished { ConditionStatus::True } else { ConditionStatus::False }, reason, message);
    conditions.set(SUCCEEDED, *status, reason, message);
    conditions.set_while(is_stalled, STALLED, reason, message);
    for (kind, value) in [(ROLLED_BACK, rollback), (FINALLY_SUCCEEDED, finally)] {
        match value {
            Some(ConditionValue { status, reason, message }) => conditions.set(kind, status, &reason, &message),
            None => conditions.remove(kind),
        }
    }
}

/// Puts the stages that have failed for good before what the release is still doing.
fn after_failures(status: &ReleaseEventStatus, activity: ConditionValue) -> ConditionValue {
    let failed = status.stages.iter().filter(|stage| stage.state == StageState::Failed && !stage.finally);
    match failed.filter_map(|stage| status.execution.unresolved_failure_at(&stage.name)).next() {
        Some(record) => ConditionValue {
            message: format!("{}; meanwhile {}", record.describe_failure(), activity.message),
            ..activity
        },
        None => activity,
    }
}

/// The `FinallySucceeded` condition, once the release has ended and has `finally` stages.
fn finally(execution: &ExecutionStatus, activity: &ConditionValue) -> Option<ConditionValue> {
    let ending = execution.ending.as_ref()?;
    let is_running = !ending.owed.is_empty() || execution.open_attempts().any(|record| record.finally);
    Some(match ending.failed.first().map(|stage| (stage, execution.unresolved_failure_at(stage))) {
        Some((_, Some(record))) => {
            ConditionValue::new(ConditionStatus::False, "FinallyFailed", record.describe_failure())
        }
        _ if is_running => ConditionValue::new(ConditionStatus::Unknown, "FinallyRunning", activity.message.clone()),
        Some((stage, None)) => {
            ConditionValue::new(ConditionStatus::False, "FinallyFailed", format!("finally stage {stage} was cancelled"))
        }
        None => {
            ConditionValue::new(ConditionStatus::True, FINALLY_SUCCEEDED, "its finally stages have ended".to_owned())
        }
    })
}

/// What the release is doing, and what it waits for. If the plan could not tell, the stored wait is kept.
fn activity(
    status: &ReleaseEventStatus,
    stage: Option<&str>,
    progress: Result<Progress, Blocked>,
) -> (ConditionValue, Option<Waiting>) {
    let work = match status.execution.rollbacks_owed.first() {
        Some(owed) => format!("the rollback of stage {}", owed.stage),
        None => format!("stage {}", stage.or(status.stage.as_deref()).unwrap_or_default()),
    };
    let (message, waiting) = match (
        progress,
        status.execution.open_attempts().find(|record| stage.is_none_or(|stage| record.stage() == stage)),
    ) {
        (Err(Blocked::Waiting(waiting)), _) => (waiting.message.clone(), Some(*waiting)),
        (Err(Blocked::Undetermined), _) if let Some(waiting) = &status.waiting => {
            (waiting.message.clone(), Some(waiting.clone()))
        }
        (Ok(Progress::Running { cluster }), _) => (format!("{work} is running on {cluster}"), None),
        (Ok(Progress::Dispatching { cluster }), _) => (format!("starting {work} on {cluster}"), None),
        (_, Some(open)) if open.status == RunStatus::Running => {
            (format!("{work} is running on {}", open.cluster), None)
        }
        (_, Some(open)) => (format!("starting {work} on {}", open.cluster), None),
        (_, None) => (format!("preparing {work}"), None),
    };
    (
        ConditionValue::new(
            ConditionStatus::Unknown,
            waiting.as_ref().map_or("Progressing", |waiting| &waiting.reason),
            message,
        ),
        waiting,
    )
}

/// A deleted release shows `Deleting` in place of a routine wait. A wait that needs attention keeps its reason.
fn while_deleting(waiting: Option<Waiting>, activity: &str) -> Waiting {
    match waiting {
        Some(waiting) if Reason::Deleting.is(&waiting) || !waiting.is_routine() => waiting,
        waiting => Waiting {
            reason: Reason::Deleting.to_string(),
            message: abridge(&format!("it was deleted, and stays until its runs have ended: {activity}"), MAX_MESSAGE),
            ..waiting.unwrap_or_default()
        },
    }
}

/// The `RolledBack` condition, if there has been a rollback or one is owed.
fn rollback(execution: &ExecutionStatus, activity: &ConditionValue) -> Option<ConditionValue> {
    if !execution.rollbacks_owed.is_empty() {
        return Some(ConditionValue::new(ConditionStatus::Unknown, "RollingBack", activity.message.clone()));
    }
    let last = execution.last_rollback()?;
    Some(match last.status {
        RunStatus::Completed => ConditionValue::new(
            ConditionStatus::True,
            "RolledBack",
            format!("rolled back as far as stage {}", last.stage()),
        ),
        _ => ConditionValue::new(
            ConditionStatus::False,
            "RollbackFailed",
            format!("the rollback stopped at stage {}{}", last.stage(), last.cause()),
        ),
    })
}

/// How a finished release ended.
fn outcome(status: &ReleaseEventStatus, rollback: Option<&ConditionValue>, is_deleting: bool) -> ConditionValue {
    let what_happened = match (status.phase, status.execution.unresolved_failure()) {
        _ if let Some(why) = &status.refusal => format!("the hub did not accept the release: {why}"),
        (Phase::Completed, _) if status.execution.pipeline_runs.iter().any(RunRecord::is_imported) => {
            "the release was imported".to_owned()
        }
        (Phase::Failed, Some(record)) if record.is_check() => record.describe_failure(),
        (Phase::Completed, _) => format!("the release completed{}", skipped_workers(&status.execution)),
        (Phase::Superseded, _) => {
            let failure = unrepeated_failed_rollback(&status.execution)
                .map(|it| format!("; its rollback of stage {} had failed on {}{}", it.stage(), it.cluster, it.cause()));
            let newer = status.superseded_by().map_or("", String::as_str);
            format!("the release was superseded by {newer}{}", failure.unwrap_or_default())
        }
        (Phase::Failed, Some(record)) => {
            format!("stage {} failed on {}{}", record.pipeline, record.cluster, record.cause())
        }
        (_, Some(record)) if record.cluster.is_empty() => record.describe_failure(),
        (_, None) if is_deleting => "the release was deleted before its last stage".to_owned(),
        (_, Some(record)) => format!("stage {} was cancelled on {}{}", record.pipeline, record.cluster, record.cause()),
        (_, None) => "the release was cancelled".to_owned(),
    };
    let (succeeded, reason) = match (status.phase, rollback) {
        (Phase::Completed, None) => (ConditionStatus::True, "Completed".to_owned()),
        (Phase::Completed, Some(rollback)) => (ConditionStatus::False, rollback.reason.clone()),
        (phase, _) => (ConditionStatus::False, phase.to_string()),
    };
    let was_undone = status.phase == Phase::Completed && rollback.is_some_and(|it| it.status == ConditionStatus::True);
    let separator = if was_undone { ", and was then " } else { "; " };
    let suffix = rollback.map(|rollback| format!("{separator}{}", rollback.message)).unwrap_or_default();
    ConditionValue { status: succeeded, reason, message: what_happened + &suffix }
}

/// A failed rollback that an action has moved past, although nothing has run for its stage on that worker since. The
/// condition `RolledBack` no longer tells of it.
fn unrepeated_failed_rollback(execution: &ExecutionStatus) -> Option<&RunRecord> {
    let mut seen = BTreeSet::new();
    let runs = execution.pipeline_runs.iter().rev().filter(|it| it.is_rollback() || it.may_have_run());
    let mut last = runs.filter(|it| seen.insert((it.stage(), &it.cluster)));
    last.find(|it| it.is_rollback() && it.resumed && it.is_failed_or_cancelled())
}

/// Names the workers whose runs were skipped or whose failures were tolerated, so that `Completed` does not hide them.
fn skipped_workers(execution: &ExecutionStatus) -> String {
    let runs: Vec<_> =
        execution.done_records().filter(|record| record.replica.is_some() && !record.is_made_up_front()).collect();
    let on = |label: &str, wanted: fn(&RunRecord) -> bool| {
        let clusters = name_list(runs.iter().filter(|record| wanted(record)).map(|record| record.cluster.as_str()));
        if clusters.is_empty() { clusters } else { format!("; {label} on {clusters}") }
    };
    on("skipped", |record| record.status == RunStatus::Skipped)
        + &on("failed within maxFailures", |record| record.tolerated)
}
