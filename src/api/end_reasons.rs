//! The reasons that the hub itself writes into a [`RunRecord`](super::RunRecord). Most others there are Tekton's.

/// The run was out of date before it started, so a new attempt replaces it.
pub const REPLACED: &str = "Replaced";
/// A user cancelled the attempt before its run started.
pub const WITHDRAWN: &str = "Withdrawn";
/// A user cancelled the attempt while its worker was not registered, or by force while the worker was unreachable.
pub const ABANDONED: &str = "Abandoned";
/// A user cancelled the attempt by force, and the hub did not see its run end. Nothing waits for that run.
pub const LEFT_RUNNING: &str = "LeftRunning";
/// The hub deleted the run, because the worker refused to cancel it.
pub const CANCEL_REFUSED: &str = "CancelRefused";
/// The attempt is still open, and one of its tasks cannot start.
pub const TASK_STUCK: &str = "TaskStuck";
/// The run was deleted before it ended.
pub const RUN_DELETED: &str = "RunDeleted";
/// The attempt was open in the snapshot that was restored, and its run is gone.
pub const OUTCOME_LOST: &str = "OutcomeLost";
/// The worker refused to create the run.
pub const RUN_REFUSED: &str = "RunRefused";
/// The hub moved the stage to another worker, because none of the run's pods found a node.
pub const UNSCHEDULABLE: &str = "Unschedulable";
/// The hub moved an idempotent stage to another worker, although its run may have been running.
pub const FAILED_OVER: &str = "FailedOver";
/// A user skipped the attempt while its worker was unreachable.
pub const LEFT_BEHIND: &str = "LeftBehind";
/// The release was deleted while the worker was not registered, or did not allow its namespace. The run is left alone.
pub const ORPHANED: &str = "Orphaned";
/// An approver rejected the stage.
pub const REJECTED: &str = "Rejected";
/// The stage was not approved within the `timeout` of its `approvalPolicy`.
pub const APPROVAL_TIMED_OUT: &str = "ApprovalTimedOut";
/// The rollback needs `_previous`, and nothing was deployed on its worker before.
pub const NOTHING_TO_RESTORE: &str = "NothingToRestore";
/// The stage was skipped, because its `when` is false.
pub const CONDITION_FALSE: &str = "ConditionFalse";
/// The `finally` stage was skipped, because the release never entered its environment or is not the newest there.
pub const NOT_IN_ENVIRONMENT: &str = "NotInEnvironment";
/// The `finally` stage can no longer start, because its release is being deleted.
pub const FINALLY_LOST: &str = "FinallyLost";
/// The rollback can no longer start, because its release is being deleted.
pub const ROLLBACK_LOST: &str = "RollbackLost";
/// A Retry skipped a stage that was rolled back, since a newer release has entered its environment.
pub const OVERTAKEN: &str = "Overtaken";
/// The stage's checks stayed within their bounds.
pub const VERIFIED: &str = "Verified";
/// One of the checks had more bad samples than its `failureLimit`.
pub const CHECK_FAILED: &str = "CheckFailed";
/// The checks had no usable answer for as long as `inconclusiveAfter`.
pub const INCONCLUSIVE: &str = "Inconclusive";
/// The release is imported, and the stage counts as deployed on the record's worker.
pub const IMPORTED: &str = "Imported";
/// The stage is not run again. The record has the results from the release that this one goes back to, or from the
/// import.
pub const RAN_BEFORE: &str = "RanBefore";
/// The release goes back or is imported, and has no need of the stage.
pub const NOT_NEEDED: &str = "NotNeeded";
