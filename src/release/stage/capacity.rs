//! Keeping within a worker's `maxConcurrentRuns` and its free resources.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use jiff::Timestamp;

use super::runner::withdraw;
use crate::api::{Placement, Reason};
use crate::fleet::{Health, RunKey};
use crate::placement::ComputeResources;
use crate::release::effects::output::Effects;
use crate::release::effects::request::{Answer, Request, RunRef};
use crate::release::effects::request_log::SendTime;
use crate::release::execution::draft::PlanDraft;
use crate::release::execution::work::Work;
use crate::release::model::slots::{QueueEntry, SlotAvailability};
use crate::release::model::wait::{Because, Blocked, Gate, wait_if};
use crate::release::run_spec::spec::RunSpec;
use crate::tekton::{Run, RunIdentity};

/// Queues for a slot before a run is created, and passes once the run may have one. A create that failed leaves the
/// queue until its next try, so that a run which cannot be created blocks no other.
pub fn take_slot(plan: &mut PlanDraft, spec: &RunSpec, create: &Request) -> Gate {
    let limit = limit_for(plan, &spec.key, &spec.identity);
    let may_have_landed = plan.answer(create).is_some_and(Answer::is_in_doubt);
    if may_have_landed || plan.state.requests.send_time(&create.id(), plan.now) != SendTime::Now {
        return Ok(());
    }
    // A worker without a limit has no queue, but later placements must still count this run.
    let entry = QueueEntry { replica: spec.identity.replica.unwrap_or(0), ..plan.queue_entry.clone() };
    plan.effects
        .queue_entries
        .extend((limit.is_some() || spec.placement_request().is_some()).then(|| (spec.key.clone(), entry.clone())));
    let Some(limit) = limit else { return Ok(()) };
    match plan.view.slots_untracked().availability(&spec.key.cluster, limit, &entry) {
        SlotAvailability::Granted => Ok(()),
        SlotAvailability::AfterRanking => Err(Blocked::Undetermined),
        SlotAvailability::Full => Err(queued(&spec.key.cluster, limit)),
    }
}

/// Joins the worker's queue while the hub is still connecting to it, so that the order survives a restart. Otherwise
/// newer releases could pass an older one that happens to be writing its status when the worker becomes ready.
pub fn queue_while_connecting(plan: &mut PlanDraft, spec: &RunSpec, blocked: &Blocked) {
    let waits_for_connection = blocked.waiting().is_some_and(|waiting| Reason::ClusterNotReady.is(waiting))
        && plan.view.worker_health(&spec.key.cluster) == Some(&Health::Connecting);
    if waits_for_connection
        && !plan.execution.has_open_attempt_at(&spec.identity.stage)
        && worker_limit(plan, &spec.key).is_some()
    {
        plan.effects.queue_entries.push((spec.key.clone(), plan.queue_entry.clone()));
    }
}

/// Whether the run cannot be created at the moment, because the worker has no slot for it or the last try failed.
pub fn cannot_be_created_now(plan: &PlanDraft, spec: &Arc<RunSpec>) -> bool {
    let (slots, cluster) = (plan.view.slots_untracked(), &spec.key.cluster);
    let entry = QueueEntry { replica: spec.identity.replica.unwrap_or(0), ..plan.queue_entry.clone() };
    let is_full = |limit| slots.availability(cluster, limit, &entry) == SlotAvailability::Full;
    let last = plan.state.requests.answer(&Request::Create(spec.clone()).id());
    let has_failed = matches!(
        last,
        Some(Answer::Failed(_) | Answer::Unrenderable(_) | Answer::Postponed(..) | Answer::Unapproved(_))
    );
    let has_failed = has_failed || plan.view.is_namespace_missing(&spec.key, &plan.queue_entry.owner);
    plan.created_run(spec).is_none()
        && (has_failed || !slots.is_taken(&spec.key) && worker_limit(plan, &spec.key).is_some_and(is_full))
}

/// A pending run already has its slot, so this waits only if the worker has since gone over its limit.
pub fn check_still_has_slot(plan: &PlanDraft, run: &Run) -> Gate {
    let key = RunRef::of(run).key;
    let limit = limit_for(plan, &key, &run.identity);
    let Some(limit) = limit.filter(|limit| plan.view.slots_untracked().taken(&key.cluster) > *limit) else {
        return Ok(());
    };
    let is_start_on_same_worker =
        |request: &&Request| matches!(request, Request::Start(run) if run.key.cluster == key.cluster);
    let starting = plan.effects.requests.iter().filter(is_start_on_same_worker).count();
    wait_if(plan.view.slots(&key.cluster).started_runs_except(&key) + starting >= limit, || queued(&key.cluster, limit))
}

/// Withdraws the owner's pending runs that this plan could not advance, where they take a slot or Kueue could start
/// them. Whatever closed their gates may need that very slot. A new attempt replaces each run once the gates open.
/// Only the runs of `blocked` work are withdrawn.
pub fn give_up_idle_slots(plan: &mut PlanDraft, blocked: impl Fn(&Work) -> bool) {
    let view = plan.view;
    for run in view.pending_runs(&plan.calendar.sibling(&plan.identity.key)) {
        let target = RunRef::of(run);
        if !plan.advanced_runs.contains_key(&target.key)
            && blocked(&Work::of_run(&run.identity))
            && (worker_limit(plan, &target.key).is_some() || run.is_queued_by_kueue)
            && view.worker_health(&target.key.cluster) == Some(&Health::Ready)
        {
            // If this fails, the status should still show the closed gate, so the error is dropped.
            let _ = withdraw(plan, run);
        }
    }
}

/// While writes to the owner keep failing, withdraws the pending runs whose claims are not stored. They would otherwise
/// keep their slots for as long as that lasts.
pub fn give_up_slots_if_unwritable(plan: &mut PlanDraft, claimed: &[&Arc<Run>]) {
    if plan.state.is_unwritable {
        plan.advanced_runs.retain(|key, _| claimed.iter().any(|run| RunRef::of(run).key == *key));
        give_up_idle_slots(plan, |_| true);
    }
}

/// Reserves the policy's `resourceRequest` for each run that is under way or about to be created, since the free
/// resources that a worker reports lag behind.
pub fn reserve_resources(plan: &mut PlanDraft) {
    let reserved = plan.execution.placements.iter().flat_map(|placement| resources_of_stage(plan, placement));
    plan.effects.reserved_resources = reserved.collect();
}

/// Notes what the owner's other stages have reserved, so that placing `stage` does not promise it twice.
pub fn note_resources_of_other_stages(plan: &mut PlanDraft, stage: &str) {
    let mut by_worker = BTreeMap::<_, ComputeResources>::new();
    let others = plan.execution.placements.iter().filter(|placement| placement.stage != stage);
    for (RunKey { cluster, .. }, (size, start)) in others.flat_map(|placement| resources_of_stage(plan, placement)) {
        if plan.view.fleet().get(&cluster).is_some_and(|worker| !worker.resources_include_run(start)) {
            let sum = by_worker.entry(cluster).or_default();
            *sum = sum.plus(size);
        }
    }
    plan.reserved_by_other_stages = by_worker;
}

/// What each of a placed stage's runs needs, and when the run started.
fn resources_of_stage(plan: &PlanDraft, placement: &Placement) -> Vec<(RunKey, (ComputeResources, Option<Timestamp>))> {
    let Some(size) = placement.resource_request.as_ref().map(ComputeResources::of) else { return Vec::new() };
    let open = plan.execution.open_attempts_at(&placement.stage);
    let open = open.map(|record| (plan.run_ref(record).key, record.start_time.as_ref().map(|time| time.0)));
    // A run that cannot be created must not keep resources from other releases.
    let Effects { requests, queue_entries, .. } = &plan.effects;
    let queued = queue_entries.iter().map(|(run, _)| run.clone());
    let asked_for = BTreeSet::from_iter(queued.chain(requests.iter().map(|request| request.id().run)));
    let is_about_to_be_created = |run: &&RunKey| plan.view.slots_untracked().is_taken(run) || asked_for.contains(*run);
    let work = Work::Stage(placement.stage.clone());
    let advanced = plan.advanced_runs.iter().filter(|(_, of)| **of == work).map(|(run, _)| run);
    let runs = advanced.filter(is_about_to_be_created).map(|run| (run.clone(), None)).chain(open);
    runs.map(|(run, start)| (run, (size, start))).collect()
}

/// The `maxConcurrentRuns` of the run's worker.
fn worker_limit(plan: &PlanDraft, run: &RunKey) -> Option<usize> {
    plan.view.cluster(&run.cluster)?.run_limit()
}

/// The limit that holds a run back. `None` for a rollback, since rollbacks do not queue.
fn limit_for(plan: &PlanDraft, run: &RunKey, identity: &RunIdentity) -> Option<usize> {
    worker_limit(plan, run).filter(|_| identity.rollback.is_none())
}

/// The message leaves out the position in the queue, which would cost a write for every release whenever the queue
/// moves.
fn queued(cluster: &str, limit: usize) -> Blocked {
    Reason::Queued.because(format!("worker {cluster} takes {limit} runs at a time, and the oldest release goes next"))
}
