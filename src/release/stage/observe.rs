//! Updating the records of claimed runs from what their workers show.

use std::sync::Arc;

use super::gates::worker::check_namespace_allowed;
use super::outcome::{cause_of_end, end_as_moved, end_unstarted, end_without_tekton, is_moving, record_outcome};
use super::runner::{StageRunner, withdraw};
use super::stuck_tasks::check_for_stuck_task;
use super::unrecorded_runs::predates_restore;
use crate::api::end_reasons::{
    ABANDONED, CANCEL_REFUSED, LEFT_RUNNING, ORPHANED, OUTCOME_LOST, RUN_DELETED, UNSCHEDULABLE,
};
use crate::api::names::abridge;
use crate::api::{Phase, Reason, RunPhase, RunRecord, RunStatus, Verb};
use crate::fleet::{Denial, Health};
use crate::release::effects::request::{Answer, Request, RunRef};
use crate::release::effects::state::Timer;
use crate::release::effects::stopping::{TIME_TO_END, time_for_finally};
use crate::release::execution::draft::PlanDraft;
use crate::release::execution::records::{end_attempt, replace_record};
use crate::release::model::wait::{Because, Blocked, Gate, wait_if};
use crate::runtime::client::ApiError;
use crate::runtime::conditions::MAX_MESSAGE;
use crate::tekton::{Run, RunIdentity, StopMode, TasksSummary};

/// What the hub knows of the run of an open attempt.
enum Observation {
    Found(Arc<Run>),
    Deleted,
    /// The run's namespace is gone from the worker, and the owner is being cancelled or deleted.
    GoneWithItsNamespace,
    /// The worker is unreachable, and a user has cancelled by force. Or it is not registered, and a user has cancelled.
    GivenUp,
    /// The release is being deleted, and the worker is not registered or does not allow its namespace.
    Orphaned,
}

impl StageRunner {
    /// Updates each of the runner's open attempts from its run.
    pub fn observe(&mut self, plan: &mut PlanDraft) {
        for (position, mut record) in self.open_records(plan) {
            let update = self.update_record(plan, &mut record);
            if !give_up_if_forced(plan, &mut record) {
                self.note_wait(plan, update.map_err(|blocked| advise_force(plan, blocked)));
            }
            replace_record(plan, position, record);
        }
    }

    fn update_record(&mut self, plan: &mut PlanDraft, record: &mut RunRecord) -> Gate {
        let target = plan.run_ref(record);
        // Read on every plan, since an answer that a plan does not read is forgotten.
        let refusal = plan.requester().refusal_to_cancel(&target);
        match observe_run(plan, &target, record)? {
            Observation::Found(run) if run.is_withdrawn => end_unstarted(plan, record),
            Observation::Found(run) if run.phase == RunPhase::Succeeded => {
                record_outcome(plan, record, &run, &TasksSummary::default())
            }
            Observation::Found(run) if run.phase.has_ended() => {
                // The attempt counts as running until its tasks have ended, even if this is the first news of the run.
                record.status = RunStatus::Running;
                record.start_time.clone_from(&run.start_time);
                let known = plan.requester().remaining_tasks(target.clone());
                let tasks = plan.requester().stop_remaining_tasks(target).map_err(|blocked| {
                    let cause = cause_of_end(record, &run, known.unwrap_or(&TasksSummary::default()));
                    blocked.with_sentence(
                        cause.filter(|_| run.phase == RunPhase::Failed).map(|cause| format!("It failed: {cause}")),
                    )
                })?;
                record_outcome(plan, record, &run, tasks);
            }
            Observation::Found(run) => return self.update_unfinished(plan, record, &run),
            Observation::Deleted => return end_deleted_run(plan, record, target, refusal),
            Observation::GoneWithItsNamespace => {
                end_attempt(plan, record, RunStatus::Cancelled, RUN_DELETED, "its namespace was deleted on the worker");
            }
            Observation::Orphaned => {
                let message =
                    "the release was deleted while its worker was not registered, or was closed to its namespace";
                end_attempt(plan, record, RunStatus::Cancelled, ORPHANED, message);
            }
            Observation::GivenUp => {
                let is_registered = plan.view.worker_health(&record.cluster).is_some();
                let state = if is_registered { "out of reach" } else { "not registered" };
                let message = format!("its worker is {state}; it is cancelled if that returns");
                end_attempt(plan, record, RunStatus::Cancelled, ABANDONED, &message);
                record.forced = is_cancelled_by_force(plan);
            }
        }
        Ok(())
    }

    /// Updates the record of a run that has not ended, and stops the run if it should be stopped.
    fn update_unfinished(&mut self, plan: &mut PlanDraft, record: &mut RunRecord, run: &Arc<Run>) -> Gate {
        record.status = if run.is_spec_pending { RunStatus::Pending } else { RunStatus::Running };
        record.start_time.clone_from(&run.start_time);
        if !run.is_spec_pending && plan.phase == Phase::Pending {
            plan.phase = Phase::Running;
        }
        let stop = wanted_stop(plan, record);
        let stopped_tasks = match stop {
            _ if !run.is_spec_pending && stop == StopMode::None => plan.requester().end_if_tekton_cannot(run)?,
            _ if !run.is_spec_pending => plan.requester().cancel(run, stop)?,
            StopMode::None => {
                self.pending_runs.push(run.clone());
                return Ok(());
            }
            _ => withdraw(plan, run).map(|()| None)?,
        };
        if let Some(tasks) = stopped_tasks {
            end_without_tekton(plan, record, run, tasks);
            return Ok(());
        }
        check_run_progressing(plan, record, run, stop)?;
        check_for_stuck_task(plan, record)
    }
}

/// Closed while the run is being stopped, or Tekton has yet to take it up.
fn check_run_progressing(plan: &PlanDraft, record: &RunRecord, run: &Run, stop: StopMode) -> Gate {
    let about = || format!("PipelineRun {} on {}", record.name, record.cluster);
    let finally = match run.stop {
        StopMode::RunFinally => format!("; its finally tasks have {:#}", time_for_finally(run)),
        _ => String::new(),
    };
    wait_if(plan.execution.cancelling, || {
        Reason::Cancelling.because(format!("{} is being cancelled{finally}", about()))
    })?;
    wait_if(stop != StopMode::None, || {
        Reason::Moving.because(format!("{} must end before it runs elsewhere{finally}", about()))
    })?;
    wait_if(run.is_timed_out || run.has_failed_to_stop, || {
        Reason::StoppingTasks.because(format!("Tekton cannot end {}, so the hub stops its tasks{finally}", about()))
    })?;
    wait_if(run.phase == RunPhase::Pending, || {
        let RunRecord { name, cluster, .. } = record;
        Reason::AwaitingTekton.because(format!(
            "Tekton on {cluster} has yet to take up PipelineRun {name}; if this lasts, check its controller"
        ))
    })
}

/// Looks the run up in the cache, and asks the worker if it is not there. Fails while the worker cannot tell.
fn observe_run(plan: &mut PlanDraft, target: &RunRef, record: &mut RunRecord) -> Result<Observation, Blocked> {
    let known =
        plan.view.run(&target.key).into_iter().chain(&plan.state.removed_runs).find(|run| run.uid == target.uid);
    // Success is final, so even a stale cache can be trusted on it. Any other run needs its worker, to check that its
    // tasks have ended.
    if let Some(run) = known.filter(|run| run.phase == RunPhase::Succeeded) {
        return Ok(Observation::Found(run.clone()));
    }
    // Silence says nothing about a run, so the attempt waits while its worker is down or not registered.
    let cluster = &record.cluster;
    let is_unwanted = plan.execution.cancelling || plan.is_deleting;
    if is_unwanted && plan.view.denial(cluster, &plan.calendar.namespace) == Some(Denial::Gone) {
        return Ok(Observation::GoneWithItsNamespace);
    }
    // The hub cannot see a run in a namespace that it no longer watches, either.
    let is_allowed = check_namespace_allowed(plan.view, &target.key);
    // Nobody can create a Cancel in a namespace that is being deleted, so the hub gives up by itself.
    if is_allowed.is_err() && plan.view.is_terminating(&plan.calendar.namespace) {
        return Ok(Observation::Orphaned);
    }
    let reachable = match plan.view.worker_health(cluster) {
        Some(Health::Ready) => is_allowed,
        Some(Health::Connecting) => return Err(Blocked::Undetermined),
        Some(Health::Down(outage)) => is_allowed.and(Err(Reason::ClusterNotReady.because(outage.summary(cluster)))),
        None if plan.execution.cancelling => return Ok(Observation::GivenUp),
        None if plan.is_deleting => return Ok(Observation::Orphaned),
        None => {
            let message =
                format!("worker {cluster} was removed while it had this run: register it again, or cancel the release");
            record.status = RunStatus::Unknown;
            return Err(Reason::ClusterNotFound.because(message));
        }
    };
    if reachable.is_err() && is_cancelled_by_force(plan) {
        return Ok(Observation::GivenUp);
    }
    reachable?;
    match known.filter(|run| !run.is_deleting || run.phase.has_ended()) {
        Some(run) => Ok(Observation::Found(run.clone())),
        None => read_live(plan, target, record),
    }
}

/// Reads the run from its worker. A run can drop out of the cache by losing its labels, which are then put back, so
/// only the worker can say that it was deleted.
fn read_live(plan: &mut PlanDraft, target: &RunRef, record: &RunRecord) -> Result<Observation, Blocked> {
    let read = Request::Read(target.clone());
    match plan.answer(&read) {
        Some(Answer::Absent) => return Ok(Observation::Deleted),
        Some(Answer::Run(run)) if run.uid != target.uid => return Ok(Observation::Deleted),
        Some(Answer::Run(run)) => {
            let identity = expected_identity(plan, record, run);
            if !run.identity.has_same_owner(&identity) {
                plan.send(read.clone()).and(plan.send(Request::Relabel(target.clone(), Box::new(identity))))?;
                return Err(Blocked::Undetermined);
            } else if run.phase.has_ended() {
                return Ok(Observation::Found(run.clone()));
            } else if run.is_deleting {
                return Ok(Observation::Deleted);
            }
        }
        _ => {}
    }
    plan.send(read)?;
    Err(Blocked::Undetermined)
}

/// The labels and annotations that the record's run should have.
fn expected_identity(plan: &PlanDraft, record: &RunRecord, run: &Run) -> RunIdentity {
    RunIdentity {
        rollback: record.is_rollback().then(|| record.pipeline.clone()),
        cluster: record.cluster.clone(),
        attempt: record.attempt,
        replica: record.replica,
        digest: run.identity.digest.clone(),
        ..plan.identity_for(record.stage())
    }
}

/// Ends the attempt of a deleted run, once its tasks have ended. `refusal` is the worker's refusal to cancel the run,
/// if the hub deleted it for that reason.
fn end_deleted_run(plan: &mut PlanDraft, record: &mut RunRecord, target: RunRef, refusal: Option<&ApiError>) -> Gate {
    let last_seen = plan.view.run(&target.key).filter(|run| run.uid == target.uid);
    let tasks = plan.requester().stop_remaining_tasks(target)?;
    let status = if plan.execution.cancelling { RunStatus::Cancelled } else { RunStatus::Failed };
    match refusal {
        Some(_) if last_seen.is_some_and(|run| run.is_spec_pending) => end_unstarted(plan, record),
        // The run may well have succeeded, so a user decides what follows: no retry, and no rollback.
        None if predates_restore(plan, record) => {
            let message =
                "the PipelineRun went after the snapshot was taken: Skip the stage if it succeeded, or Retry it";
            end_attempt(plan, record, RunStatus::Cancelled, OUTCOME_LOST, message);
        }
        _ if is_moving(plan, record) => end_as_moved(plan, record, tasks),
        Some(error) => {
            let message = format!(
                "the hub deleted the run and its tasks, so no finally task ran. The worker refused the cancel, as it \
                 does after an edit of Tekton's defaults, such as default-pod-template: {error}"
            );
            end_attempt(plan, record, status, CANCEL_REFUSED, &abridge(&message, MAX_MESSAGE));
        }
        None => end_attempt(plan, record, status, RUN_DELETED, "the PipelineRun was deleted before it ended"),
    }
    Ok(())
}

/// Whether the record's run should be stopped, and how.
fn wanted_stop(plan: &PlanDraft, record: &RunRecord) -> StopMode {
    match record.moving.as_deref() {
        _ if is_cancelled_by_force(plan) => StopMode::AtOnce,
        // None of its tasks has run, and its `finally` tasks would find no node either.
        Some(UNSCHEDULABLE) => StopMode::AtOnce,
        None if !plan.execution.cancelling => StopMode::None,
        _ => StopMode::RunFinally,
    }
}

/// Whether the Cancel under way has `force`. A group is cancelled through its members, so their actions count too.
fn is_cancelled_by_force(plan: &PlanDraft) -> bool {
    let executions = plan.releases.iter().map(|release| release.execution()).chain([&plan.execution]);
    let last =
        || executions.flat_map(|execution| execution.applied_actions(Verb::Cancel)).max_by_key(|cancel| cancel.time.0);
    plan.execution.cancelling && last().is_some_and(|cancel| cancel.force)
}

/// Adds the hint to cancel by force to a wait for a run that cannot be stopped.
fn advise_force(plan: &PlanDraft, blocked: Blocked) -> Blocked {
    let advice = "To go on without seeing that end, and without a rollback: `yardmaster release cancel --force`";
    let would_help = blocked.is_any_of(&[Reason::CannotStop]) && !is_cancelled_by_force(plan);
    blocked.with_sentence(would_help.then(|| advice.to_owned()))
}

/// Ends an attempt that is still open [`TIME_TO_END`] after a forced Cancel. Returns whether it did.
fn give_up_if_forced(plan: &mut PlanDraft, record: &mut RunRecord) -> bool {
    if record.status.has_ended() || !is_cancelled_by_force(plan) {
        return false;
    }
    let target = plan.run_ref(record);
    if !plan.requester().has_lasted(&target.uid, Timer::Forced, TIME_TO_END) {
        return false;
    }
    let failed = plan.view.run(&target.key).filter(|run| run.uid == target.uid && run.phase == RunPhase::Failed);
    let tasks = plan.requester().remaining_tasks(target);
    let cause = failed.and_then(|run| cause_of_end(record, run, tasks.unwrap_or(&TasksSummary::default())));
    let given_up = "it was given up by force before it was seen to end: check its worker";
    let message = cause.map_or(given_up.to_owned(), |cause| abridge(&format!("{cause}; {given_up}"), MAX_MESSAGE));
    end_attempt(
        plan,
        record,
        if failed.is_some() { RunStatus::Failed } else { RunStatus::Cancelled },
        LEFT_RUNNING,
        &message,
    );
    record.forced = true;
    true
}
