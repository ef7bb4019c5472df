//! [`StageRunner`]: what one plan knows of the runs of one stage.

use std::sync::Arc;

use crate::api::{Reason, RunRecord, RunStatus};
use crate::release::effects::request::RunRef;
use crate::release::execution::draft::{PlanDraft, Progress};
use crate::release::execution::work::Work;
use crate::release::model::wait::{Blocked, Gate, name_list};
use crate::release::run_spec::spec::RunSpec;
use crate::tekton::Run;

/// Runs one stage, or the rollbacks, during one plan.
///
/// It sees only the attempts of its own work. The status and the effects, which all stages share, are in the
/// [`PlanDraft`] that each method takes. Call [`Self::observe`] first, and then [`Self::run_stage`] or
/// [`Self::roll_back`].
pub struct StageRunner {
    pub work: Work,
    /// The runs whose claims are stored, and that have yet to be started.
    pub pending_runs: Vec<Arc<Run>>,
    /// Whether the stage has the approval that it needs, if any. False until [`Self::run_stage`] has checked that.
    pub is_approved: bool,
    /// The most informative wait among the runs that this plan has looked at.
    blocked_by: Option<Blocked>,
}

impl StageRunner {
    pub fn new(work: Work) -> Self {
        Self { work, pending_runs: Vec::new(), is_approved: false, blocked_by: None }
    }

    /// Copies of the runner's open attempts, each with its position in `status.pipelineRuns`.
    pub fn open_records(&self, plan: &PlanDraft) -> Vec<(usize, RunRecord)> {
        let records = plan.execution.pipeline_runs.iter().enumerate();
        let open = records.filter(|(_, record)| !record.status.has_ended() && self.work.includes(record));
        open.map(|(position, record)| (position, record.clone())).collect()
    }

    /// Notes what one run waits for, so that the plan can go on with the other runs. The most informative wait is kept.
    pub fn note_wait(&mut self, plan: &mut PlanDraft, gate: Gate) {
        // `AwaitingTekton` says the least, then `Queued`: the worker may be full of this stage's own blocked runs.
        let informativeness = |blocked: &Blocked| {
            blocked.waiting().map(|waiting| (!Reason::AwaitingTekton.is(waiting), !Reason::Queued.is(waiting)))
        };
        let Err(blocked) = gate else { return };
        if let Some(until) =
            blocked.waiting().and_then(|waiting| waiting.until.as_ref()).filter(|until| until.0 > plan.now)
        {
            plan.effects.wake_by(until.0);
        }
        if self.blocked_by.as_ref().is_none_or(|known| informativeness(known) < informativeness(&blocked)) {
            self.blocked_by = Some(blocked);
        }
    }

    /// The stage's progress, or its most informative wait, after everything that this plan has looked at.
    pub fn progress(&self, plan: &PlanDraft) -> Result<Progress, Blocked> {
        if let Some(blocked) = &self.blocked_by {
            return Err(blocked.clone());
        }
        let open = || plan.execution.open_attempts().filter(|record| self.work.includes(record));
        let running = open().filter(|record| record.status == RunStatus::Running);
        let running = name_list(running.map(|record| record.cluster.as_str()));
        if !running.is_empty() {
            return Ok(Progress::Running { cluster: running });
        } else if plan.is_settled() {
            return Ok(Progress::Settled);
        }
        let advanced = plan.advanced_runs.iter().filter(|(_, work)| **work == self.work).map(|(run, _)| &run.cluster);
        let starting = name_list(open().map(|record| &record.cluster).chain(advanced).map(String::as_str));
        if starting.is_empty() { Err(Blocked::Undetermined) } else { Ok(Progress::Dispatching { cluster: starting }) }
    }

    /// Whether the stage's only run has started, so that there is nothing to do but wait for its end.
    pub fn only_awaits_its_run(&self, plan: &PlanDraft, stage: &str) -> bool {
        plan.execution.has_open_attempt_at(stage)
            && self.pending_runs.is_empty()
            && plan.execution.placement(stage).is_none()
    }

    /// The claimed run that has yet to start, for the same stage and replica as `spec` or for the same rollback.
    pub fn pending_run_for(&self, plan: &PlanDraft, spec: &RunSpec) -> Option<Arc<Run>> {
        self.pending_runs.first()?;
        let claim = plan.execution.open_attempts().find(|record| spec.identity.is_same_work_as(record))?;
        self.pending_runs.iter().find(|run| claim.uid.as_ref() == Some(&run.uid)).cloned()
    }

    /// Withdraws every pending run, so that nothing more starts. Runs that have started go on.
    pub fn withdraw_pending_runs(&mut self, plan: &mut PlanDraft) -> Result<Progress, Blocked> {
        self.withdraw_all(plan, &self.pending_runs.clone())
    }

    pub fn withdraw_all(&mut self, plan: &mut PlanDraft, runs: &[Arc<Run>]) -> Result<Progress, Blocked> {
        for run in runs {
            let withdrawal = withdraw(plan, run);
            self.note_wait(plan, withdrawal);
        }
        self.progress(plan)
    }
}

/// Cancels a run that has not started, and notes that this plan has dealt with it.
pub fn withdraw(plan: &mut PlanDraft, run: &Arc<Run>) -> Gate {
    plan.advanced_runs.insert(RunRef::of(run).key, Work::of_run(&run.identity));
    plan.requester().withdraw(run)
}
