//! Taking each of a release's stages a step further, and ending the release when none is left.

use std::collections::BTreeSet;

use super::planner::ReleasePlanner;
use crate::api::{Phase, Reason, Stage};
use crate::release::execution::draft::Progress;
use crate::release::execution::ending::{end_finally_stage, note_failed_rollback};
use crate::release::execution::failures::{failed_stages, partly_retried_failures};
use crate::release::execution::next_stages::{leads_to, ready_stages, startable_stages, superseded_in};
use crate::release::model::wait::{Because, Blocked, name_list};
use crate::release::reconcile::runners::StageRunners;
use crate::release::store::calendar::Calendar;

impl<'a> ReleasePlanner<'a> {
    /// Passes the shared stages that the group has done, and then runs the next stages or ends the release.
    pub(super) fn advance_stages(
        &mut self,
        runners: &mut StageRunners,
        calendar: Calendar<'a>,
    ) -> Result<Progress, Blocked> {
        loop {
            let ready = ready_stages(&self.plan.execution, calendar.definition);
            let first = ready.first().copied();
            let overtaker = self.overtaker(calendar, first);
            let mut own =
                if overtaker.is_some() || self.plan.is_deleting { Vec::new() } else { self.startable_stages(calendar) };
            own.retain(|stage| !self.release.is_shared_stage(stage));
            if !own.is_empty() || self.plan.execution.has_open_attempt() {
                return self.run_side_by_side(runners, calendar, own);
            }

            let Some(stage) = first else { return Ok(self.end_as(Phase::Completed)) };
            self.status.stage = Some(stage.name.clone());
            if overtaker.is_some() {
                self.status.overtaken_by = overtaker;
                return Ok(self.end_as(Phase::Superseded));
            } else if superseded_in(&self.plan.execution, calendar.definition).is_some() {
                return Ok(self.end_as(Phase::Superseded));
            }
            match self.release.is_shared_stage(stage).then(|| self.advance_shared_stage(calendar, stage)) {
                Some(Ok(None)) => {}
                Some(Ok(Some(progress))) => return Ok(progress),
                Some(Err(blocked)) if !self.plan.is_deleting || self.leads_a_shared_run() => return Err(blocked),
                _ if self.plan.is_deleting => return self.end_as_deleted(runners),
                _ => return Err(Blocked::Undetermined),
            }
        }
    }

    /// Takes each `finally` stage that is owed a step further.
    pub(super) fn advance_finally_stages(&mut self, runners: &mut StageRunners) -> Result<Progress, Blocked> {
        note_failed_rollback(&mut self.plan);
        let calendar = self.calendar()?;
        for name in self.plan.execution.finally_owed().to_vec() {
            let Some(stage) = calendar.spec.stage(&name) else {
                end_finally_stage(&mut self.plan, &name, false);
                continue;
            };
            if let Some(progress) = runners.for_stage(&name).run_finally_stage(self, calendar, stage) {
                runners.note_step(&name, progress);
            }
        }
        match self.most_pressing(&runners.steps).map(|step| step.progress.clone()) {
            None if self.plan.phase.is_finished() => Ok(Progress::Settled),
            Some(Ok(_)) if !self.plan.phase.is_finished() => {
                let owed = name_list(self.plan.execution.finally_owed().iter().map(String::as_str));
                Err(Reason::Finally
                    .because(format!("it goes on once the finally stages of its last ending have ended: {owed}")))
            }
            progress => progress.unwrap_or(Err(Blocked::Undetermined)),
        }
    }

    /// The stages that may start runs now.
    pub(super) fn startable_stages(&self, calendar: Calendar<'a>) -> Vec<&'a Stage> {
        let (execution, definition) = (&self.plan.execution, calendar.definition);
        let mut startable = startable_stages(execution, definition, &failed_stages(&self.plan).unwrap_or_default());
        // A Retry on some workers leaves the stage failed on the others. So it still stops all but what leads to it.
        // Runs that were all refused seal nothing, so an edit may since have removed the stage.
        for failure in partly_retried_failures(&self.plan).filter(|it| definition.spec.stage(&it.stage).is_some()) {
            let unaffected = startable_stages(execution, definition, std::slice::from_ref(&failure));
            startable.retain(|stage| unaffected.contains(stage) || leads_to(stage, &failure, definition));
        }
        startable
    }

    /// Cancels a deleted release. Its pending runs are withdrawn, and runs that have started are left to end first.
    pub(super) fn end_as_deleted(&mut self, runners: &mut StageRunners) -> Result<Progress, Blocked> {
        if self.plan.execution.has_open_attempt() {
            runners.withdraw_pending_runs(&mut self.plan)
        } else {
            Ok(self.end_as(Phase::Cancelled))
        }
    }

    /// Runs the `startable` stages, and lets any other stage with an open attempt finish the runs that have started.
    fn run_side_by_side(
        &mut self,
        runners: &mut StageRunners,
        calendar: Calendar<'a>,
        mut startable: Vec<&'a Stage>,
    ) -> Result<Progress, Blocked> {
        let is_startable = |name: &String| startable.iter().any(|stage| stage.name == *name);
        let open = self.plan.execution.open_attempts().map(|record| record.pipeline.clone());
        let stopped = BTreeSet::from_iter(open.filter(|name| !is_startable(name)));
        if calendar.definition.graph.is_chain() && !stopped.is_empty() {
            return runners.withdraw_pending_runs(&mut self.plan);
        }
        for name in stopped {
            let progress = runners.for_stage(&name).withdraw_pending_runs(&mut self.plan);
            runners.note_step(&name, progress);
        }
        while let Some(stage) = startable.iter().copied().find(|stage| runners.step(&stage.name).is_none()) {
            let (runner, failures) =
                (runners.for_stage(&stage.name), self.plan.execution.unresolved_failures().count());
            let progress = match runner.only_awaits_its_run(&self.plan, &stage.name) {
                true => runner.progress(&self.plan),
                false => runner.run_stage(self, calendar, stage),
            };
            runners.note_step(&stage.name, progress);
            // A stage that was refused or timed out just now stops those beside it.
            if self.plan.phase.is_finished() || self.plan.execution.unresolved_failures().count() != failures {
                startable.clear();
            }
        }
        let Some(step) = self.most_pressing(&runners.steps) else { return Err(Blocked::Undetermined) };
        self.status.stage = Some(step.stage.clone());
        step.progress.clone()
    }
}
