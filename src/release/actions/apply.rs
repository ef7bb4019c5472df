//! What each action does to a release or a group, and when it is refused.

use super::approvals::{approve, check_skippable, reject, void_incomplete_approval};
use super::choose_stage::{check_not_superseded, stage_to_continue, stage_to_decide};
use super::cluster_actions::{retry_on_clusters, skip_on_clusters};
use super::next_stage::NextStage;
use super::overtaken_stages::retry_past_overtaken_stages;
use super::refusal::{
    Refusal, UNDER_WAY, check_named_stage, check_no_rollback_owed, check_stage_idle, has_another_failure,
    runs_in_the_way, too_late_message,
};
use super::rollback::roll_back_on_request;
use crate::api::{ActionRecord, Phase, Placement, RunRecord, RunStatus, SchedulingMode, Verb};
use crate::release::execution::draft::PlanDraft;
use crate::release::execution::failures::failed_stages;
use crate::release::execution::records::{append_record, check_room_for_record, record_without_run};
use crate::release::execution::reopen::reopen;
use crate::release::stage::placement::assign::choose_duplicate_workers;
use crate::release::stage::verify::waive_checks;

/// Applies an action to the plan, or refuses it. The caller must store the action's record in the same status write. If
/// the action names no stage, this fills in the record's. `next` has the stages that the owner is at.
pub fn apply_action(
    plan: &mut PlanDraft,
    action: &mut ActionRecord,
    clusters: &[String],
    next: Vec<NextStage>,
) -> Result<(), Refusal> {
    // The action changes what the stages ask for in the rest of the plan.
    plan.asked_approvals.clear();
    match action.action {
        Verb::Approve | Verb::Reject => {
            let next = stage_to_decide(plan, action, next)?;
            if action.action == Verb::Approve { approve(plan, action, next) } else { reject(plan, action, next) }
        }
        Verb::Retry | Verb::Skip => {
            let stage = stage_to_continue(plan, action, &next)?;
            let next = next.into_iter().find(|next| plan.is_chain() || Some(&next.stage.name) == stage.as_ref());
            let apply = if action.action == Verb::Retry { retry } else { skip };
            apply(plan, action, clusters, stage, next)
        }
        Verb::Rollback => roll_back_on_request(plan, action, clusters),
        Verb::Cancel => cancel(plan, action),
        Verb::Amend => Err(Refusal::Because("only a release can be amended".to_owned())),
        Verb::GoBack => Err(Refusal::Because("only a release can be gone back to".to_owned())),
        Verb::Unpin => Err(Refusal::Because("only a release pins an environment".to_owned())),
        Verb::Pause | Verb::Resume => Err(Refusal::Because("only a release can be paused".to_owned())),
        Verb::Expedite => {
            Refusal::unless(!matches!(plan.phase, Phase::Completed | Phase::Superseded), too_late_message(plan))
        }
    }
}

/// Reopens an owner that failed, was cancelled or was rolled back. With `clusters`, retries only the runs of `stage` on
/// those workers.
fn retry(
    plan: &mut PlanDraft,
    action: &mut ActionRecord,
    clusters: &[String],
    stage: Option<String>,
    next: Option<NextStage>,
) -> Result<(), Refusal> {
    let rollout = rollout_of_clusters(plan, clusters, stage.as_deref(), next.as_ref())?;
    if rollout.is_none() && retry_past_overtaken_stages(plan, action)? {
        return Ok(());
    }
    check_not_superseded(plan, None)?;
    if let Some(placement) = rollout {
        check_named_stage(action, &placement.stage)?;
        Refusal::unless(
            !has_another_failure(plan, &placement.stage),
            "another stage has failed too: retry without clusters",
        )?;
        return retry_on_clusters(plan, &placement, clusters);
    }
    let was_undone = plan.phase == Phase::Completed && plan.execution.is_rolled_back();
    // A stage may have failed while those beside it still run.
    let is_failing = || !plan.is_chain() && failed_stages(plan).is_ok_and(|failures| !failures.is_empty());
    Refusal::unless(
        has_stopped_short(plan) || was_undone || is_failing(),
        format!("there is nothing to retry: it is {}", plan.phase),
    )?;
    stage.map(|stage| check_named_stage(action, &stage)).transpose()?;
    reopen(plan);
    Ok(())
}

/// Records the stage as skipped or, with `clusters`, only its runs on those workers.
fn skip(
    plan: &mut PlanDraft,
    action: &mut ActionRecord,
    clusters: &[String],
    stage: Option<String>,
    next: Option<NextStage>,
) -> Result<(), Refusal> {
    // Skipping one worker makes a `Duplicate`'s set of workers final, so the set is brought up to date first.
    if let Some(NextStage { spec: Ok(spec), stage, .. }) = &next
        && !clusters.is_empty()
        && runs_in_the_way(plan, &stage.name).next().is_none()
    {
        choose_duplicate_workers(plan, spec)?;
    }
    let named = rollout_of_clusters(plan, clusters, stage.as_deref(), next.as_ref())?;
    check_room_for_record(plan, 0)?;
    let stage = stage.filter(|_| has_stopped_short(plan) || !plan.phase.is_finished());
    let stage = check_named_stage(action, &stage.ok_or_else(|| Refusal::Because(too_late_message(plan)))?)?;
    check_not_superseded(plan, Some(&stage))?;
    let next = next.filter(|next| next.stage.name == stage);
    check_skippable(plan, &stage, next.as_ref())?;
    if let Some(placement) = named.or_else(|| plan.execution.started_rollout(&stage).cloned()) {
        skip_on_clusters(plan, &placement, clusters)?;
        if clusters.is_empty() {
            waive_checks(plan, &stage);
        }
    } else {
        skip_whole_stage(plan, &stage);
    }
    next.iter().for_each(|skipped| void_incomplete_approval(plan, skipped));
    Ok(())
}

/// The owner goes on, unless another stage has failed too.
fn skip_whole_stage(plan: &mut PlanDraft, stage: &str) {
    if has_another_failure(plan, stage) {
        let failures =
            plan.execution.pipeline_runs.iter_mut().filter(|it| it.is_attempt_at(stage) && it.is_unresolved());
        failures.for_each(|record| record.resumed = true);
    } else {
        reopen(plan);
    }
    append_record(plan, RunRecord { status: RunStatus::Skipped, ..record_without_run(plan, stage, None) });
}

/// Whether the owner has ended before its last stage, in a way that a Retry or Skip can undo. A superseded release may
/// go on in the environments where it is still the newest.
fn has_stopped_short(plan: &PlanDraft) -> bool {
    plan.is_failed_or_cancelled() || plan.phase == Phase::Superseded && !plan.execution.environments.is_empty()
}

/// Cancelling a rollback leaves the `finally` stages to run. It takes `force` to stop those, since a Cancel that was
/// meant for the last stage may arrive just after it.
fn cancel(plan: &mut PlanDraft, action: &ActionRecord) -> Result<(), Refusal> {
    let execution = &plan.execution;
    Refusal::unless(!plan.phase.is_finished() || execution.has_work_left(), too_late_message(plan))?;
    let has_only_finally_stages =
        plan.phase.is_finished() && execution.rollbacks_owed.is_empty() && !execution.finally_owed().is_empty();
    Refusal::unless(
        action.force || !has_only_finally_stages,
        format!("{}: to stop its finally stages, cancel with --force", too_late_message(plan)),
    )?;
    plan.execution.cancelling = true;
    if let Some(ending) = plan.execution.ending.as_mut().filter(|_| plan.execution.rollbacks_owed.is_empty()) {
        ending.failed.append(&mut ending.owed);
    }
    Ok(())
}

/// The placement of `stage`, if the stage has several runs and the action names `clusters`. Only such an action
/// may be taken while other runs go on. For any other, this checks that the stage is idle, and returns `None`.
fn rollout_of_clusters(
    plan: &PlanDraft,
    clusters: &[String],
    stage: Option<&str>,
    next: Option<&NextStage>,
) -> Result<Option<Placement>, Refusal> {
    let stage = stage.unwrap_or_default();
    let placement = plan.execution.placement(stage).filter(|placement| placement.mode != SchedulingMode::Single);
    let is_current = plan.execution.started_rollout(stage).is_some()
        || next
            .and_then(|next| next.spec.as_ref().ok()?.placement_request())
            .zip(placement)
            .is_some_and(|(request, stored)| request.mode == stored.mode);
    if let Some(placement) = placement.filter(|_| !clusters.is_empty() && is_current) {
        check_no_rollback_owed(plan)?;
        Refusal::unless(!plan.execution.cancelling, "it is being cancelled: wait for that")?;
        let has_only_its_runs =
            runs_in_the_way(plan, stage).all(|record| record.pipeline == stage && record.replica.is_some());
        return Refusal::unless(has_only_its_runs, UNDER_WAY).map(|()| Some(placement.clone()));
    }
    check_stage_idle(plan, stage)?;
    let named = next.and_then(|next| Some(&next.spec.as_ref().ok()?.key.cluster));
    let only_worker = plan.execution.unresolved_failure_at(stage).map(|record| &record.cluster).or(named);
    let unknown = clusters.iter().find(|cluster| Some(*cluster) != only_worker);
    unknown.map_or(Ok(None), |cluster| Err(Refusal::Because(format!("stage {stage} has no run on {cluster}"))))
}
