//! Creating, claiming and starting runs, in three steps that make each attempt run once.
//!
//! A create request can land late, twice or never. So it makes only a pending run, whose name is the same on every try.
//! The claim records that run's UID in the owner's status by compare-and-swap, so only one run wins. The start is a
//! patch that tests the UID and that the run is still pending, so it takes effect once.

use std::sync::Arc;

use super::approval::check::ApprovalState;
use super::approval::void::void_for_unapproved_definitions;
use super::capacity::{check_still_has_slot, give_up_idle_slots, take_slot};
use super::runner::{StageRunner, withdraw};
use crate::api::end_reasons::{NOTHING_TO_RESTORE, RUN_REFUSED};
use crate::api::{Reason, RunRecord, RunStatus};
use crate::fleet::RunKey;
use crate::release::effects::request::{Answer, Request, RunRef, is_refusal};
use crate::release::effects::requester::namespace_not_found;
use crate::release::execution::draft::{PlanDraft, Progress};
use crate::release::execution::failures::failure_at;
use crate::release::execution::records::{
    append_record, check_room_for_record, check_room_with_rollbacks, end_attempt, new_record,
};
use crate::release::execution::replicas::has_several_runs;
use crate::release::execution::seal::{check_releases_sealed, seal};
use crate::release::execution::stage_end::handle_stage_end;
use crate::release::execution::work::Work;
use crate::release::model::wait::{Because, Blocked, Gate};
use crate::release::run_spec::spec::RunSpec;
use crate::runtime::client::ApiError;
use crate::runtime::conditions::whole_seconds;
use crate::tekton::{Run, RunIdentity, is_immutable_spec_error};

impl StageRunner {
    /// Takes each run one step further: creates, claims or starts it. The caller has checked its gates.
    pub fn dispatch(&mut self, plan: &mut PlanDraft, specs: Vec<Arc<RunSpec>>) -> Result<Progress, Blocked> {
        for spec in specs {
            // The worker may just have refused an earlier run of this loop, and so failed the stage.
            if is_no_longer_wanted(plan, &spec) {
                continue;
            }
            let step = self.advance_run(plan, spec);
            self.note_wait(plan, step);
        }
        if let Work::Stage(stage) = &self.work
            && has_several_runs(plan, stage)
        {
            give_up_idle_slots(plan, |work| *work == self.work);
        }
        self.progress(plan)
    }

    /// Starts the run if it is claimed, claims it if it exists, and otherwise creates it.
    fn advance_run(&mut self, plan: &mut PlanDraft, spec: Arc<RunSpec>) -> Gate {
        if let Some(run) = self.pending_run_for(plan, &spec) {
            let start = Request::Start(RunRef::of(&run));
            let can_never_start = plan.answer(&start).and_then(Answer::failure).is_some_and(is_immutable_spec_error);
            if run.identity.digest != spec.identity.digest || run.is_queued_by_kueue || can_never_start {
                return withdraw(plan, &run);
            }
            plan.advanced_runs.insert(RunRef::of(&run).key, self.work.clone());
            // A failure to write the sealed annotation or the finalizer must not block a rollback.
            if spec.identity.rollback.is_none() {
                check_releases_sealed(plan)?;
            }
            return check_still_has_slot(plan, &run).and_then(|()| plan.send(start));
        }
        check_room_for_run(plan, &spec)?;
        plan.advanced_runs.insert(spec.key.clone(), self.work.clone());
        let Some(run) = plan.created_run(&spec) else { return create(plan, spec) };
        // Kueue could start this run at any moment, whatever the gates say.
        if run.is_queued_by_kueue && run.is_spec_pending {
            withdraw(plan, run)?;
        }
        // A rollback needs no seal, so that one which an earlier version of the hub left owed is never blocked.
        if spec.identity.rollback.is_none() {
            seal(plan)?;
        }
        let revision = spec.origin.revision.clone().or_else(|| plan.execution.revision.clone());
        plan.execution.pipeline_runs.push(RunRecord { uid: Some(run.uid.clone()), revision, ..new_record(&spec) });
        Ok(())
    }

    /// Whether the spec's run exists on its worker, so that the next step is to claim or start it.
    pub fn has_existing_run(&self, plan: &PlanDraft, spec: &RunSpec) -> bool {
        self.pending_run_for(plan, spec).is_some() || plan.created_run(spec).is_some()
    }

    /// Withdraws the claimed runs that no longer match the spec, or have lost their approval, whatever the gates say. A
    /// new attempt replaces each. Returns `None` if there are no such runs.
    pub fn withdraw_if_outdated(
        &mut self,
        plan: &mut PlanDraft,
        (spec, approval): &(Arc<RunSpec>, ApprovalState),
    ) -> Option<Result<Progress, Blocked>> {
        // A second Amend can bring the digest back to the run's, while its record names the params of the first.
        let was_amended = |run: &Run| {
            plan.execution
                .open_attempts()
                .any(|it| it.uid.as_ref() == Some(&run.uid) && it.amendment != spec.origin.amendment)
        };
        let is_outdated =
            |run: &&Arc<Run>| run.identity.digest != spec.identity.digest || was_amended(run) || approval.is_missing();
        let outdated: Vec<_> = self.pending_runs.iter().filter(is_outdated).cloned().collect();
        (!outdated.is_empty()).then(|| self.withdraw_all(plan, &outdated))
    }
}

/// Whether the stage has ended, or its rollback is no longer owed, since the spec was made.
fn is_no_longer_wanted(plan: &PlanDraft, spec: &RunSpec) -> bool {
    if spec.identity.rollback.is_some() {
        return !plan.execution.rollbacks_owed.iter().any(|owed| owed.stage == spec.identity.stage);
    }
    let has_just_failed = plan.execution.pipeline_runs.last().is_some_and(RunRecord::is_unresolved);
    let has_stopped = || failure_at(plan, &spec.identity.stage).is_ok_and(|failure| failure.is_some());
    plan.phase.is_finished() && !spec.is_finally || has_just_failed && has_stopped()
}

/// Asks for the run to be created, or acts on the answer to the last such request.
fn create(plan: &mut PlanDraft, mut spec: Arc<RunSpec>) -> Gate {
    let last = plan.execution.pipeline_runs.iter().rfind(|record| spec.identity.is_same_work_as(record));
    if last.and_then(|last| plan.view.run(&plan.run_ref(last).key)).is_some_and(|run| run.is_queued_by_kueue) {
        Arc::make_mut(&mut spec).expects_kueue = true;
    }
    let request = Request::Create(spec.clone());
    match plan.answer(&request) {
        Some(Answer::Unrenderable(error)) if spec.identity.rollback.is_some() => fail_unrenderable(plan, &spec, error),
        Some(Answer::Unapproved(definitions)) => void_for_unapproved_definitions(plan, &spec, definitions),
        // Rendering is deterministic, so only an edit can help, and an edit makes this a different request.
        Some(Answer::Unrenderable(error)) => Err(Reason::TemplateError.because(error)),
        Some(Answer::Failed(error)) if is_refusal(error) => fail_refused(plan, &spec, error),
        Some(Answer::Postponed(reason, why)) => {
            take_slot(plan, &spec, &request).and_then(|()| plan.send(request))?;
            Err(reason.because(why))
        }
        Some(Answer::Run(run)) if !run.identity.has_same_owner(&spec.identity) => {
            take_slot(plan, &spec, &request).and_then(|()| plan.send(request))?;
            let RunKey { cluster, run } = &spec.key;
            Err(Reason::RunConflict
                .because(format!("PipelineRun {run} on {cluster} is not this hub's: delete it there")))
        }
        // A create that is in doubt holds a slot until it is answered.
        answer
            if !answer.is_some_and(Answer::is_in_doubt)
                && plan.view.is_namespace_missing(&spec.key, &plan.queue_entry.owner) =>
        {
            Err(namespace_not_found(&spec.key))
        }
        _ => take_slot(plan, &spec, &request).and_then(|()| plan.send(request)),
    }
}

fn fail_refused(plan: &mut PlanDraft, spec: &RunSpec, error: &ApiError) -> Gate {
    append_record(
        plan,
        RunRecord {
            status: RunStatus::Failed,
            reason: Some(RUN_REFUSED.to_owned()),
            message: Some(error.to_string()),
            completion_time: Some(whole_seconds(plan.now)),
            ..new_record(spec)
        },
    );
    handle_stage_end(plan)
}

/// Fails a rollback whose template does not render. Waiting would not help, since no edit changes a rollback.
fn fail_unrenderable(plan: &mut PlanDraft, spec: &RunSpec, error: &str) -> Gate {
    let RunIdentity { stage, cluster, .. } = &spec.identity;
    let (reason, cause) = match spec.failed_for_lack_of_previous(error) {
        true => (
            NOTHING_TO_RESTORE.to_owned(),
            format!("no earlier release has completed stage {stage} on {cluster}, so there is no _previous ({error})"),
        ),
        false => (Reason::TemplateError.to_string(), error.to_owned()),
    };
    let message = format!("{cause}. No Amend reaches a rollback: undo the stage by hand, or with a new release");
    fail_rollback(plan, &spec.identity, &reason, &message);
    handle_stage_end(plan)
}

/// Records a failed attempt at a rollback that has no run.
pub fn fail_rollback(plan: &mut PlanDraft, identity: &RunIdentity, reason: &str, message: &str) {
    let mut record = RunRecord {
        pipeline: identity.pipeline().to_owned(),
        rollback_of: Some(identity.stage.clone()),
        environment: plan
            .execution
            .last_run_on(&identity.stage, &identity.cluster)
            .and_then(|it| it.environment.clone()),
        attempt: identity.attempt,
        cluster: identity.cluster.clone(),
        ..RunRecord::default()
    };
    end_attempt(plan, &mut record, RunStatus::Failed, reason, message);
    append_record(plan, record);
}

/// A stage starts only if the status has room to record it, a rollback of everything including this run, and the
/// `finally` stages.
fn check_room_for_run(plan: &PlanDraft, spec: &RunSpec) -> Gate {
    if spec.identity.rollback.is_some() {
        Ok(())
    } else if spec.is_finally {
        check_room_for_record(plan, 0)
    } else {
        let finally = plan.calendar().map_or(0, |calendar| calendar.spec.finally.len());
        check_room_with_rollbacks(plan, 1 + finally)
    }
}
