//! Whether the hub would take a Retry or a Rollback, as far as the release itself shows.

use crate::api::end_reasons::NOTHING_TO_RESTORE;
use crate::api::{EnvironmentStatus, Phase, ReleaseEvent};
use crate::release::execution::choose_rollbacks::runs_not_undone_in;

/// A Retry repeats no `finally` stage, and goes on only where no newer release has been.
pub fn can_be_retried(release: &ReleaseEvent) -> bool {
    let (Some(status), execution) = (&release.status, release.execution()) else { return false };
    let failure = execution.unresolved_failure();
    let has_stopped_short = match release.phase() {
        Phase::Completed => execution.is_rolled_back(),
        Phase::Failed | Phase::Cancelled => true,
        Phase::Pending | Phase::Running | Phase::Superseded => {
            failure.is_some_and(|record| !execution.has_open_attempt_at(record.stage()))
        }
    };
    let environment = failure.and_then(|record| execution.environment(record.environment.as_ref()?));
    let may_go_on = status.superseded_by().is_none() || environment.is_some_and(EnvironmentStatus::is_newest);
    has_stopped_short && may_go_on && may_run_again(release) && !release.is_deleting()
}

pub fn can_be_rolled_back(release: &ReleaseEvent) -> bool {
    release.is_settled() && may_run_again(release) && !runs_to_undo(release).is_empty()
}

/// Each stage and worker that a Rollback would undo, in that order.
pub fn runs_to_undo(release: &ReleaseEvent) -> Vec<(&str, &str)> {
    let execution = release.execution();
    let can_be_undone = |(name, cluster): &(&str, &str)| {
        let stage = release.stages().iter().find(|stage| stage.name == *name && stage.has_rollback);
        let last = execution.pipeline_runs.iter().rfind(|it| it.stage() == *name && it.cluster == *cluster);
        stage.is_some_and(|stage| stage.environment.as_ref().is_none_or(|name| execution.overtaker_in(name).is_none()))
            && !last.is_some_and(|record| record.has_reason(NOTHING_TO_RESTORE))
    };
    runs_not_undone_in(execution).into_iter().filter(can_be_undone).collect()
}

fn may_run_again(release: &ReleaseEvent) -> bool {
    let execution = release.execution();
    let is_unpinned = execution.go_back.as_ref().is_some_and(|go_back| go_back.unpinned);
    release.overtaken_by().is_none() && !is_unpinned && !execution.cancelling && execution.rollbacks_owed.is_empty()
}
