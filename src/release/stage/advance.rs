//! Taking a stage one step further: make its spec, check its approval and its gates, place it, and dispatch its runs.

use std::sync::Arc;

use super::approval::check::{ApprovalState, check_approval};
use super::approval::wait::await_approval;
use super::capacity::queue_while_connecting;
use super::condition::{is_ruled_out, skip_ruled_out_stage};
use super::followers::{store_followers, with_kept_followers};
use super::gates::check::{check_gates, check_gates_of_condition};
use super::gates::expandable_params::check_expandable_params;
use super::look_ahead::with_time_of_skip;
use super::next_run::run_spec;
use super::owner::StageOwner;
use super::placement::assign::choose_duplicate_workers;
use super::runner::StageRunner;
use super::trial_render::trial_render;
use super::verify::{begin_checks, continue_checks};
use crate::api::{Reason, Stage};
use crate::release::execution::draft::{PlanDraft, Progress};
use crate::release::execution::replicas::{ReplicaState, ReplicaStates};
use crate::release::model::wait::Blocked;
use crate::release::run_spec::spec::RunSpec;
use crate::release::run_spec::trial_render::TrialRender;
use crate::release::store::calendar::Calendar;

/// These waits can last for days. A release that has not started renders its template meanwhile, to find mistakes
/// early.
const LONG_WAITS: [Reason; 8] = [
    Reason::Approval,
    Reason::NotDue,
    Reason::CalendarClosed,
    Reason::WindowClosed,
    Reason::Frozen,
    Reason::Predecessor,
    Reason::PredecessorNotFound,
    Reason::ClusterPaused,
];

impl StageRunner {
    /// Takes `stage` one step further, or returns what it waits for. Call [`Self::observe`] first.
    pub fn run_stage<'a>(
        &mut self,
        owner: &mut impl StageOwner<'a>,
        calendar: Calendar<'a>,
        stage: &'a Stage,
    ) -> Result<Progress, Blocked> {
        owner.plan_mut().queue_entry.stage =
            calendar.spec.all_stages().position(|it| it.name == stage.name).unwrap_or(0);
        let is_ruled_out = is_ruled_out(owner, calendar, stage);
        if is_ruled_out == Ok(true) {
            check_gates_of_condition(owner, calendar, stage).map_err(with_time_of_skip)?;
            return skip_ruled_out_stage(owner.plan_mut(), stage).and(Err(Blocked::Undetermined));
        }
        let spec = is_ruled_out.and_then(|_| spec_with_current_workers(owner, calendar, stage));
        let prepared = with_approval(owner, calendar, stage, &spec);
        let fullest_spec = prepared.as_ref().map(|(spec, _)| spec).or(spec.as_ref());
        if let Some(progress) = fullest_spec.ok().and_then(|spec| self.adopt(owner.plan_mut(), spec)) {
            return progress;
        }
        if let Some(progress) = spec.ok().and_then(|spec| continue_checks(owner, calendar, stage, &spec)) {
            return progress;
        }
        if let Some(progress) = prepared.as_ref().ok().and_then(|it| self.withdraw_if_outdated(owner.plan_mut(), it)) {
            return progress;
        }
        let prepared = prepared
            .and_then(|prepared| check_expandable_params(owner, calendar, stage, &prepared.0).map(|()| prepared));
        self.is_approved = prepared.as_ref().is_ok_and(|(_, approval)| !approval.is_missing());
        let progress = self.start_if_open(owner, calendar, stage, &prepared);
        progress.map_err(|blocked| self.look_ahead(owner, calendar, stage, &prepared, blocked))
    }

    /// Checks the stage's gates and, if they are open, dispatches its runs or begins its checks.
    fn start_if_open<'a>(
        &mut self,
        owner: &mut impl StageOwner<'a>,
        calendar: Calendar<'a>,
        stage: &'a Stage,
        prepared: &Result<(Arc<RunSpec>, ApprovalState), Blocked>,
    ) -> Result<Progress, Blocked> {
        let gates = check_gates(owner, calendar, stage, prepared);
        if let Err(blocked) = gates.and_then(|()| owner.check_may_enter(calendar, stage)) {
            return match prepared {
                _ if blocked.is_any_of(&[Reason::Deleting, Reason::Pinned])
                    && owner.plan().execution.has_open_attempt_at(&stage.name) =>
                {
                    self.withdraw_pending_runs(owner.plan_mut())
                }
                Ok((spec, approval)) => self.wait_at_gate(owner, stage, spec, approval, blocked),
                Err(_) => self.progress_at_closed_gate(owner.plan(), stage, blocked),
            };
        }
        let (spec, _) = prepared.as_ref().map_err(Blocked::clone)?;
        if let Some(verify) = &stage.verify {
            owner.take_turn(calendar, stage)?;
            return begin_checks(owner, calendar, stage, verify, spec);
        }
        store_followers(owner.plan_mut(), spec)?;

        // Like an expedited release, a `finally` stage passes all but hard freezes.
        let is_expedited = owner.is_expedited() || calendar.spec.is_finally(&stage.name);
        let specs = self.runs_to_dispatch(owner.plan_mut(), stage, spec.clone(), is_expedited)?;
        // Older releases keep the turn until this one has a run that it can claim or start.
        if specs.iter().any(|spec| self.has_existing_run(owner.plan(), spec)) {
            owner.take_turn(calendar, stage)?;
        }
        self.dispatch(owner.plan_mut(), specs)
    }

    /// Does what is useful while a gate is closed: keeps a place in the worker's queue, looks for template errors, and
    /// shows the digest to approve.
    fn wait_at_gate<'a>(
        &mut self,
        owner: &mut impl StageOwner<'a>,
        stage: &Stage,
        spec: &Arc<RunSpec>,
        approval: &ApprovalState,
        blocked: Blocked,
    ) -> Result<Progress, Blocked> {
        let plan = owner.plan_mut();
        queue_while_connecting(plan, spec, &blocked);
        if blocked.is_any_of(&LONG_WAITS) && !plan.execution.has_started() {
            trial_render(plan, TrialRender::of(spec))?;
        }
        let progress = self.progress_at_closed_gate(plan, stage, blocked);
        match (progress, approval) {
            (Err(blocked), ApprovalState::Missing(request)) => {
                await_approval(plan, request, blocked).and_then(|()| self.progress(plan))
            }
            (progress, _) => progress,
        }
    }

    /// Reports the closed gate only if the stage has a run left to start. Otherwise the gate blocks nothing.
    fn progress_at_closed_gate(&self, plan: &PlanDraft, stage: &Stage, blocked: Blocked) -> Result<Progress, Blocked> {
        let has_due_runs = plan
            .execution
            .placement(&stage.name)
            .is_some_and(|placement| ReplicaStates::in_plan(plan, placement).has(ReplicaState::Due));
        if plan.execution.has_open_attempt_at(&stage.name) && self.pending_runs.is_empty() && !has_due_runs {
            self.progress(plan)
        } else {
            Err(blocked)
        }
    }
}

/// The digest of a spec covers a `Duplicate`'s workers, so the spec is made again if they change.
fn spec_with_current_workers<'a>(
    owner: &mut impl StageOwner<'a>,
    calendar: Calendar<'a>,
    stage: &Stage,
) -> Result<Arc<RunSpec>, Blocked> {
    let spec = run_spec(owner, calendar, stage)?;
    let have_workers_changed = choose_duplicate_workers(owner.plan_mut(), &spec)?;
    if have_workers_changed { run_spec(owner, calendar, stage) } else { Ok(spec) }
}

/// The spec with its approval state. Unless an approval is missing, the spec is tied to its followed definitions.
fn with_approval<'a>(
    owner: &mut impl StageOwner<'a>,
    calendar: Calendar<'a>,
    stage: &'a Stage,
    spec: &Result<Arc<RunSpec>, Blocked>,
) -> Result<(Arc<RunSpec>, ApprovalState), Blocked> {
    let (approval, spec) = (check_approval(owner, calendar, stage, spec)?, spec.clone()?);
    if approval.is_missing() {
        return Ok((spec, approval));
    }
    Ok((with_kept_followers(owner, calendar, stage, approval.applied_to(spec))?, approval))
}
