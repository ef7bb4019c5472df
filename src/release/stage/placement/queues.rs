//! Which workers' queues a placed stage joins while it waits for a slot.

use super::candidates::{PlacedStage, as_candidate, with_unit};
use crate::api::SchedulingMode;
use crate::fleet::RunKey;
use crate::placement::{self, FilterCategory, Worker};
use crate::release::execution::draft::PlanDraft;
use crate::release::model::slots::{QueueEntry, SlotAvailability};
use crate::release::model::wait::{Blocked, Gate, wait_if};
use crate::runtime::object::Key;

/// The most queues that a stage joins before it takes a free slot. Joining all of a large fleet's would cost more than
/// the decision itself. Joining too few would let newer releases pass older ones that were woken with them.
const MAX_RANKING_QUEUES: usize = 16;

/// Makes a `Single` wait for one plan before it takes a free slot, so that the oldest release gets the slot.
///
/// One change can wake many releases, in any order. So each first joins the queues that it could use, which ranks it
/// against the others. That includes the queues of `full` and connecting workers: the stage may lose the `chosen` slot,
/// and should not then lose one of theirs to a newer release.
///
/// An owner whose creates were deferred has been ranked. Waiting again would cost it its turn to write.
pub fn wait_for_ranking(plan: &mut PlanDraft, placed: &PlacedStage, chosen: &str, full: &[String]) -> Gate {
    let limit = plan.view.fleet().get(chosen).and_then(|worker| worker.run_limit);
    let needs_ranking = limit.filter(|_| !plan.state.are_creates_deferred).is_some_and(|limit| {
        plan.view.slots_untracked().availability(chosen, limit, &plan.queue_entry) == SlotAvailability::AfterRanking
    });
    if needs_ranking {
        let free =
            workers_with_queues(plan, placed, plan.view.fleet().workers_from(chosen), |_| true, MAX_RANKING_QUEUES);
        let connecting = connecting_workers_with_queues(plan, placed, MAX_RANKING_QUEUES);
        join_queues(plan, placed, free.into_iter().chain(full).chain(connecting).take(MAX_RANKING_QUEUES));
    }
    wait_if(needs_ranking, || Blocked::Undetermined)
}

/// Up to `max` workers that have a queue and that the hub is still connecting to. Queues form during that time, so that
/// their order survives a restart.
pub fn connecting_workers_with_queues<'a>(plan: &PlanDraft<'a>, placed: &PlacedStage, max: usize) -> Vec<&'a String> {
    let is_connecting = |worker: &&Worker| !worker.is_ready && plan.view.is_connecting(worker);
    let connecting = plan.view.fleet().workers().filter(is_connecting);
    workers_with_queues(plan, placed, connecting, |category| category == FilterCategory::Membership, max)
}

/// The first `max` of `workers` that have a run limit, and pass the filters whose category `applies`.
pub fn workers_with_queues<'w>(
    plan: &PlanDraft,
    placed: &PlacedStage,
    workers: impl Iterator<Item = &'w Worker>,
    applies: fn(FilterCategory) -> bool,
    max: usize,
) -> Vec<&'w String> {
    with_unit(plan, placed, |unit| {
        let is_eligible = |worker: &&Worker| {
            worker.run_limit.is_some()
                && placement::first_exclusion(unit, &as_candidate(plan, placed, worker), applies).is_none()
        };
        workers.filter(is_eligible).take(max).map(|worker| &worker.name).collect()
    })
}

/// Joins the queue of each of `workers`. A `Divide` skips those where it still has runs to create: it is already in
/// their queues, and must not take a second slot while those runs wait for their wave.
pub fn join_queues<'w>(plan: &mut PlanDraft, placed: &PlacedStage, workers: impl Iterator<Item = &'w String>) {
    let replica = match placed.placement_request.mode {
        SchedulingMode::Single => 0,
        SchedulingMode::Divide => i32::MAX,
        SchedulingMode::Duplicate => return,
    };
    let workers = workers.filter(|name| placed.assigned.get(*name).is_none_or(|assigned| assigned.uncreated == 0));
    let entry = QueueEntry { replica, ..plan.queue_entry.clone() };
    plan.effects.queue_entries.extend(workers.map(|name| (RunKey::new(name, Key::default()), entry.clone())));
}
