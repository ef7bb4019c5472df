//! Running the rollbacks that are owed, or recording why one cannot run.

use std::collections::BTreeSet;
use std::sync::Arc;

use super::approval::check::approved_followers;
use super::dispatch::fail_rollback;
use super::gates::pause::{check_not_held, check_not_paused};
use super::gates::watches;
use super::gates::worker::check_worker_ready;
use super::owner::StageOwner;
use super::placement::rollout::MAX_RUNS_PER_PLAN;
use super::runner::StageRunner;
use super::unrecorded_runs::can_adopt;
use crate::api::end_reasons::ROLLBACK_LOST;
use crate::api::{OwedRollback, ReleaseEvent, RunRecord};
use crate::fleet::Health;
use crate::release::execution::draft::{PlanDraft, Progress};
use crate::release::execution::previous::{previous_for_rollback, require_current_deployment_record};
use crate::release::execution::visible_results::records_seen_by_rollback;
use crate::release::model::wait::Blocked;
use crate::release::model::watches::Watched;
use crate::release::run_spec::params::ParamScope;
use crate::release::run_spec::placement_request::find_policy;
use crate::release::run_spec::source::RunSource;
use crate::release::run_spec::spec::{RunSpec, RunTarget};
use crate::tekton::RunIdentity;

impl StageRunner {
    /// Takes the owed rollbacks of one stage one step further. Call [`Self::observe`] first.
    pub fn roll_back<'a>(&mut self, owner: &mut impl StageOwner<'a>) -> Result<Progress, Blocked> {
        let due = self.rollbacks_to_start(owner.plan());
        let specs = due.into_iter().map(|owed| (rollback_spec(owner, &owed), owed)).collect();
        self.dispatch_rollbacks(owner.plan_mut(), specs)
    }

    /// The rollbacks of the first owed stage that have yet to start. A stage is undone on all of its workers in
    /// parallel, so that a worker which is down delays no other.
    pub fn rollbacks_due<'p>(&self, plan: &'p PlanDraft) -> impl Iterator<Item = &'p OwedRollback> {
        let owed = &plan.execution.rollbacks_owed;
        let is_pending = |record: &RunRecord| self.pending_runs.iter().any(|run| record.uid.as_ref() == Some(&run.uid));
        let started: BTreeSet<_> =
            plan.execution.open_attempts().filter(|record| !is_pending(record)).map(|record| &record.cluster).collect();
        owed.iter().filter(move |entry| {
            owed.first().is_some_and(|first| first.stage == entry.stage) && !started.contains(&entry.cluster)
        })
    }

    /// The due rollbacks that this plan works on, those on ready workers first.
    fn rollbacks_to_start(&self, plan: &PlanDraft) -> Vec<OwedRollback> {
        let mut due: Vec<_> = self.rollbacks_due(plan).collect();
        due.sort_by_key(|owed| plan.view.worker_health(&owed.cluster) != Some(&Health::Ready));
        due.into_iter().take(MAX_RUNS_PER_PLAN).cloned().collect()
    }

    /// Dispatches the rollbacks whose gates are open, and fails those that can never start.
    fn dispatch_rollbacks(
        &mut self,
        plan: &mut PlanDraft,
        specs: Vec<(Result<Arc<RunSpec>, Blocked>, OwedRollback)>,
    ) -> Result<Progress, Blocked> {
        let (is_terminating, mut startable) = (plan.view.is_terminating(&plan.calendar.namespace), Vec::new());
        if is_terminating && !self.pending_runs.is_empty() {
            return self.withdraw_pending_runs(plan);
        }
        for (spec, owed) in specs {
            let is_claimed = plan.execution.open_attempts().any(|record| record.cluster == owed.cluster);
            let failure = match spec.as_ref().map_err(Blocked::waiting) {
                _ if is_claimed => None,
                _ if is_terminating => Some((ROLLBACK_LOST.to_owned(), "its namespace is being deleted".to_owned())),
                _ if plan.is_deleting && plan.view.worker_health(&owed.cluster).is_none() => Some((
                    ROLLBACK_LOST.to_owned(),
                    "its worker is not registered, and the release was deleted".to_owned(),
                )),
                // No edit changes a rollback, so waiting for one would keep the turn for ever.
                Err(Some(wait)) if wait.needs_an_edit() && plan.execution.revision.is_some() => {
                    Some((wait.reason.clone(), wait.message.clone()))
                }
                _ => None,
            };
            match (failure, spec) {
                (Some((reason, message)), _) => fail_rollback(plan, &rollback_identity(plan, &owed), &reason, &message),
                (None, Ok(spec)) => startable.push(spec),
                (None, Err(blocked)) => self.note_wait(plan, Err(blocked)),
            }
        }
        if startable.iter().any(|spec| spec.reads_previous()) {
            require_current_deployment_record(plan);
        }
        self.dispatch(plan, startable)
    }
}

/// The spec of a rollback, once its gates are open. It has the revision and the params of the attempt that it undoes.
fn rollback_spec<'a>(owner: &impl StageOwner<'a>, owed: &OwedRollback) -> Result<Arc<RunSpec>, Blocked> {
    let plan = owner.plan();
    let attempt = plan.execution.last_run_on(&owed.stage, &owed.cluster);
    let calendar = plan.calendar_of(attempt)?;
    let led_the_attempt =
        |release: &&ReleaseEvent| attempt.is_some_and(|attempt| attempt.leader == release.metadata.name);
    let release = plan.releases.iter().copied().find(led_the_attempt).map_or_else(|| owner.leader(), Ok)?;
    let mut scope = owner.param_scope(
        calendar,
        calendar.spec.stage(&owed.stage),
        release,
        records_seen_by_rollback(&plan.execution, calendar.definition, owed),
    );
    // If the member that led the attempt is gone, the group has only its current leader's params.
    if let Some(attempt) = attempt.filter(|attempt| attempt.leader.is_none() || led_the_attempt(&release)) {
        scope = scope.for_attempt(attempt);
    }
    let spec = rollback_spec_from(plan, &scope, owed, attempt)?;
    if can_adopt(plan, &spec) {
        return Ok(spec);
    }
    let leader = owner.leader().unwrap_or(release);
    check_not_held(leader)?;
    // Closed hours and freezes never block a rollback. A pause blocks only an automatic one.
    if !owed.requested {
        check_not_paused(leader, calendar)?;
        watches::check_working(plan.view, [Watched::Releases, Watched::Calendars])?;
    }
    check_worker_ready(plan.view, &spec)?;
    owner.check_no_stray_run(&owed.stage).map(|()| spec)
}

/// Makes a rollback's spec, without checking any gate. `attempt` is the attempt that it undoes.
fn rollback_spec_from(
    plan: &PlanDraft,
    scope: &ParamScope,
    owed: &OwedRollback,
    attempt: Option<&RunRecord>,
) -> Result<Arc<RunSpec>, Blocked> {
    let source = RunSource::of_rollback(scope.calendar, owed)?;
    let target = RunTarget::Named { cluster: owed.cluster.clone(), by: format!("the record of stage {}", owed.stage) };
    let revision = attempt.and_then(|attempt| attempt.revision.clone());
    let mut spec = RunSpec::new(scope, source, target, rollback_identity(plan, owed), revision, || {
        previous_for_rollback(plan, owed)
    })?;
    if attempt.is_some_and(|attempt| attempt.replicas.is_some()) {
        spec.give_replica_params();
    }
    spec.is_rollback_without_followers = plan.execution.placement(&owed.stage).is_some_and(|placement| {
        let policy = find_policy(plan.view, &plan.calendar, &placement.policy);
        policy.is_ok_and(|policy| policy.spec.disable_follower_scheduling)
    });
    Ok(Arc::new(match attempt.and_then(|attempt| attempt.followers.as_ref()) {
        Some(name) => spec.approved_with(Some(approved_followers(plan, name)?)),
        None => spec,
    }))
}

fn rollback_identity(plan: &PlanDraft, owed: &OwedRollback) -> RunIdentity {
    let (rollback, cluster) = (Some(owed.template.clone()), owed.cluster.clone());
    plan.with_next_attempt(RunIdentity { rollback, cluster, ..plan.identity_for(&owed.stage) })
}
