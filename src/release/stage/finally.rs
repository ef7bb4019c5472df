//! Running one `finally` stage, or recording why it does not run.

use super::owner::StageOwner;
use super::runner::StageRunner;
use crate::api::end_reasons::{FINALLY_LOST, NOT_IN_ENVIRONMENT};
use crate::api::{Reason, RunStatus, Stage};
use crate::release::execution::draft::{PlanDraft, Progress};
use crate::release::execution::ending::end_finally_stage;
use crate::release::execution::failures::failure_at;
use crate::release::execution::records::end_stage_without_run;
use crate::release::execution::stage_end::conclude_rollout;
use crate::release::model::wait::Blocked;
use crate::release::store::calendar::Calendar;

/// A deleted release does not wait for these, since nobody may be left to end the wait.
const MISSING_TARGET: [Reason; 4] =
    [Reason::ClusterNotFound, Reason::PolicyNotFound, Reason::NamespaceNotFound, Reason::NamespaceNotAllowed];

impl StageRunner {
    /// Takes an owed `finally` stage one step further. Returns `None` once it has ended, and so is no longer owed. Call
    /// [`Self::observe`] first.
    pub fn run_finally_stage<'a>(
        &mut self,
        owner: &mut impl StageOwner<'a>,
        calendar: Calendar<'a>,
        stage: &'a Stage,
    ) -> Option<Result<Progress, Blocked>> {
        if let Err(blocked) = conclude_rollout(owner.plan_mut(), &stage.name) {
            return Some(Err(blocked));
        }
        let progress = if must_stop(owner.plan(), stage) {
            self.withdraw_pending_runs(owner.plan_mut())
        } else if self.only_awaits_its_run(owner.plan(), &stage.name) {
            self.progress(owner.plan())
        } else {
            self.run_stage(owner, calendar, stage)
        };
        let plan = owner.plan_mut();
        if plan.execution.has_open_attempt_at(&stage.name) {
            return Some(progress);
        }
        let has_failed = if plan.execution.is_done(stage) {
            false
        } else if has_failed_for_good(plan, stage) {
            true
        } else if let Some((status, reason, message)) = why_it_cannot_run(plan, stage, &progress) {
            end_stage_without_run(plan, &stage.name, status, &reason, &message);
            status == RunStatus::Failed
        } else {
            return Some(progress);
        };
        end_finally_stage(plan, &stage.name, has_failed);
        None
    }
}

/// Whether the stage is to start no more runs.
fn must_stop(plan: &PlanDraft, stage: &Stage) -> bool {
    plan.execution.is_done(stage)
        || has_failed_for_good(plan, stage)
        || why_it_cannot_run(plan, stage, &Ok(Progress::Settled)).is_some()
}

fn has_failed_for_good(plan: &PlanDraft, stage: &Stage) -> bool {
    failure_at(plan, &stage.name).is_ok_and(|failure| failure.is_some())
}

/// The status, reason and message to end the stage with, if it can never start.
fn why_it_cannot_run(
    plan: &PlanDraft,
    stage: &Stage,
    progress: &Result<Progress, Blocked>,
) -> Option<(RunStatus, String, String)> {
    let skipped = |message| Some((RunStatus::Skipped, NOT_IN_ENVIRONMENT.to_owned(), message));
    let lost = |message| Some((RunStatus::Failed, FINALLY_LOST.to_owned(), message));
    if let Some(environment) = &stage.environment {
        if !plan.execution.has_entered(environment) {
            return skipped(format!("the release never entered environment {environment}"));
        }
        let whole = plan.releases.iter().find_map(|release| release.overtaken_by());
        if let Some(newer) = plan.execution.overtaker_in(environment).or(whole) {
            return skipped(format!("release {newer} has entered environment {environment} since"));
        }
    }
    if plan.view.is_terminating(&plan.calendar.namespace) {
        return lost("its namespace is being deleted".to_owned());
    }
    let blocked = progress.as_ref().err()?;
    let wait = blocked.waiting()?;
    match wait.needs_an_edit() {
        // No edit changes a `finally` stage, so waiting for one would keep the turn for ever.
        true => Some((RunStatus::Failed, wait.reason.clone(), wait.message.clone())),
        false if plan.is_deleting && blocked.is_any_of(&MISSING_TARGET) => lost(wait.message.clone()),
        false => None,
    }
}
