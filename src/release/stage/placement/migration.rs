//! Moving a claimed run to another worker. The move ends the attempt, and the run elsewhere is a new attempt.

use super::candidates::PlacedStage;
use super::pick_workers::select_workers;
use crate::api::end_reasons::{FAILED_OVER, UNSCHEDULABLE};
use crate::api::{Reason, RunRecord, RunStatus, SchedulingMode, Stage};
use crate::fleet::Health;
use crate::release::effects::request::{Answer, Request};
use crate::release::execution::draft::PlanDraft;
use crate::release::execution::records::{end_attempt, replace_record};
use crate::release::model::time::time_after;
use crate::release::model::wait::{Because, Gate, wait_if};
use crate::release::stage::runner::StageRunner;

impl StageRunner {
    /// Begins to move each open attempt that has a cause to leave its worker, provided that another worker fits.
    pub fn move_runs(&mut self, plan: &mut PlanDraft, placed: &mut PlacedStage, stage: &Stage) {
        if placed.placement_request.mode == SchedulingMode::Duplicate || placed.placement_request.is_scheduling_disabled
        {
            return;
        }
        for (position, mut record) in self.open_records(plan) {
            let is_down = matches!(plan.view.worker_health(&record.cluster), Some(Health::Down(_)));
            // An Amend may have declared the stage idempotent since, which says nothing of the run under way.
            let as_it_ran = plan.calendar_of(Some(&record)).ok().and_then(|calendar| calendar.spec.stage(&stage.name));
            let is_idempotent = stage.idempotent && as_it_ran.is_some_and(|it| it.idempotent);
            let failover = is_idempotent.then(|| failover_cause(plan, placed, &record)).flatten();
            let cause = failover
                .map(|why| (FAILED_OVER, why))
                .or_else(|| Some((UNSCHEDULABLE, self.unschedulable_cause(plan, placed, &record)?)));
            let Some((reason, why)) = cause.filter(|_| record.moving.is_none() || is_down) else { continue };
            placed.evicted.insert(record.cluster.clone());
            let fits_elsewhere = check_another_worker_fits(plan, placed, &record, &why);
            if fits_elsewhere.is_err() {
                self.note_wait(plan, fits_elsewhere);
            } else if is_down {
                // The hub cannot see the run end, which is why only an idempotent stage gets here.
                end_attempt(plan, &mut record, RunStatus::Cancelled, reason, &why);
                replace_record(plan, position, record);
            } else {
                // The cancel is sent once this is stored, so that no hub replica mistakes it for a user's cancel.
                (record.moving, record.reason, record.message) = (Some(reason.to_owned()), None, Some(why));
                replace_record(plan, position, record);
            }
        }
    }

    /// Why the run should move, if its pods have found no node for `podUnschedulableFor`. Only the TaskRuns show that,
    /// so they are polled from the earliest time that it could be true, until one of them starts.
    fn unschedulable_cause(
        &mut self,
        plan: &mut PlanDraft,
        PlacedStage { placement_request, .. }: &PlacedStage,
        record: &RunRecord,
    ) -> Option<String> {
        let (timeout, start) = placement_request.policy.unschedulable_for.zip(record.start_time.as_ref())?;
        let is_reachable = plan.view.worker_health(&record.cluster) == Some(&Health::Ready);
        if !is_reachable || record.moving.is_some() || !plan.requester().is_past(time_after(start.0, timeout)) {
            return None;
        }
        let request = Request::ReadTasks(plan.run_ref(record));
        let tasks = if let Some(Answer::Tasks(tasks)) = plan.answer(&request) { Some(tasks) } else { None };
        if tasks.is_some_and(|tasks| tasks.has_any_started) {
            return None;
        }
        let poll = plan.send(request);
        self.note_wait(plan, poll);
        let why = format!("no pod of the run has found a node on {} for {timeout:#}", record.cluster);
        plan.requester().is_past(time_after(tasks?.unschedulable_since?, timeout)).then_some(why)
    }
}

/// Why an idempotent stage should leave its worker now: an eviction, a `NoExecute` taint, or an outage.
fn failover_cause(
    plan: &mut PlanDraft,
    PlacedStage { placement_request, .. }: &PlacedStage,
    record: &RunRecord,
) -> Option<String> {
    let (cluster, health) = (&record.cluster, plan.view.worker_health(&record.cluster));
    if !matches!(health, Some(Health::Ready | Health::Down(_))) {
        return None;
    } else if placement_request.evictions.get(cluster).is_some_and(|until| *until > plan.now) {
        return Some(format!("the release is evicted from {cluster}"));
    }
    let worker = plan.view.fleet().get(cluster)?;
    let start = record.start_time.as_ref().map_or(plan.now, |time| time.0);
    let taint = placement_request
        .policy
        .taint_eviction(worker, start)
        .map(|(time, key)| (time, format!("worker {cluster} has taint {key}")));
    let outage = worker
        .object
        .not_ready_since()
        .zip(placement_request.policy.unreachable_for)
        .filter(|_| health != Some(&Health::Ready));
    let outage = outage
        .map(|(since, timeout)| (time_after(since, timeout), format!("worker {cluster} is not ready since {since}")));
    let (time, why) = taint.into_iter().chain(outage).min()?;
    plan.requester().is_past(time).then_some(why)
}

/// A run stays where it is unless another worker can take it, or lacks only a free slot.
fn check_another_worker_fits(plan: &mut PlanDraft, placed: &PlacedStage, record: &RunRecord, why: &str) -> Gate {
    let already_moving = plan
        .execution
        .open_attempts_at(&record.pipeline)
        .filter(|other| other.moving.is_some() && other.uid != record.uid)
        .count();
    let selection = select_workers(plan, placed, already_moving + 1)?;
    let room: usize = selection.counts.iter().map(|(_, count)| count).sum();
    wait_if(room <= already_moving && selection.full.is_empty(), || {
        Reason::Unschedulable.because(format!("{why}, but PipelineRun {} stays, as {}", record.name, selection.summary))
    })
}
