//! Looking past a routine wait, for `waiting.also` and `waiting.goesOnAt`.
//!
//! The status shows the first closed gate. If that is a gate of time, others may be closed when it opens, and a person
//! may have something to do meanwhile. Nothing here decides whether a stage starts.

use std::collections::BTreeSet;
use std::sync::Arc;

use jiff::{SignedDuration, Timestamp};

use super::approval::check::ApprovalState;
use super::gates::check::{TimeRules, check_gates_behind_time, time_rules};
use super::gates::freezes::freezes_at_any_time;
use super::gates::time::local_time;
use super::next_workers::NextWorkers;
use super::owner::StageOwner;
use super::runner::StageRunner;
use crate::api::names::abridge;
use crate::api::{HiddenWait, Reason, ReleaseFreezeSpec, Stage, Waiting};
use crate::calendar::{first_common_opening, freeze_selects};
use crate::release::execution::draft::PlanDraft;
use crate::release::model::time::time_after;
use crate::release::model::wait::{Blocked, Gate};
use crate::release::run_spec::spec::RunSpec;
use crate::release::store::calendar::Calendar;
use crate::runtime::conditions::whole_seconds_up;

/// How far past the end of the shown wait the search goes. A calendar and a window may never be open together, and each
/// plan would then search for ever. It does not count from the present, so that every plan gets the same result.
const HORIZON: SignedDuration = SignedDuration::from_hours(366 * 24);

/// Each stage's wait has this text twice, and a release may have 64 stages.
const MAX_HIDDEN_MESSAGE: usize = 384;

/// The hub learns of these only by trying to start a run, which it does not do behind a closed gate.
const FOUND_BY_TRYING: [Reason; 6] = [
    Reason::TemplateError,
    Reason::NamespaceNotFound,
    Reason::RunConflict,
    Reason::Followers,
    Reason::ManagedByKueue,
    Reason::WorkerError,
];

/// Marks a hidden wait that the hub cannot check again until the stage may start.
const AT_THE_LAST_TRY: &str = "at the last try, ";

/// The routine waits that only a person ends.
const ENDED_BY_A_PERSON: [Reason; 4] = [Reason::Approval, Reason::Pinned, Reason::ClusterPaused, Reason::PlacementHeld];

impl StageRunner {
    /// Adds what lies behind a wait for a time or for a paused calendar. Any other wait is returned as it is: it needs
    /// a person itself, or a person has put the release aside, or another release goes first.
    pub fn look_ahead<'a>(
        &self,
        owner: &impl StageOwner<'a>,
        calendar: Calendar<'a>,
        stage: &Stage,
        prepared: &Result<(Arc<RunSpec>, ApprovalState), Blocked>,
        blocked: Blocked,
    ) -> Blocked {
        let Some(wait) = blocked.waiting().filter(|wait| wait.is_timed() || Reason::CalendarPaused.is(wait)) else {
            return blocked;
        };
        let (plan, until) = (owner.plan(), wait.until.as_ref().map(|until| until.0));
        let workers = prepared.as_ref().ok().map(|(spec, _)| self.next_workers(plan, spec));
        let behind = self
            .check_runs_not_stuck(plan)
            .and_then(|()| check_gates_behind_time(owner, calendar, stage, prepared))
            .and_then(|()| workers.as_ref().map_or(Ok(()), |workers| workers.gate.clone()));
        if let Some(hidden) = hidden_wait(owner, stage, behind) {
            return with_hidden_wait(blocked, hidden, prepared.as_ref().ok().map(|(_, approval)| approval));
        }

        let approved = prepared.as_ref().ok().filter(|(_, approval)| !approval.is_missing());
        let rules = approved.and_then(|prepared| time_rules(owner, calendar, stage, prepared).ok());
        let workers = workers.filter(|workers| !workers.follows_a_running_wave);
        let (Some(until), Some(rules), Some(workers)) = (until, rules, workers) else { return blocked };
        let batch_end = blocked.is_any_of(&[Reason::BatchWindow]).then_some(until);
        let from = [rules.not_before, workers.soak_end, batch_end].into_iter().flatten().fold(plan.now, Timestamp::max);
        match first_opening(plan, &rules, &workers, from, time_after(from.max(until), HORIZON)) {
            // Another worker of the wave is free, and its run waits for something other than a time.
            Some(time) if time <= plan.now => blocked,
            Some(time) => with_time_to_go_on(blocked, calendar, time),
            None => blocked.with_sentence(Some("It is frozen or closed after that too, with no known end".to_owned())),
        }
    }

    /// A rollout's other runs may be in trouble while its next ones wait for a time.
    fn check_runs_not_stuck(&self, plan: &PlanDraft) -> Gate {
        match self.progress(plan) {
            Err(blocked) if blocked.waiting().is_some_and(Waiting::is_stuck) => Err(blocked),
            _ => Ok(()),
        }
    }
}

/// A stage whose `when` is false is skipped as soon as it is due, whatever is closed or frozen then.
pub fn with_time_of_skip(blocked: Blocked) -> Blocked {
    blocked.edit_waiting(|waiting| waiting.goes_on_at = waiting.until.clone().filter(|_| Reason::NotDue.is(waiting)))
}

/// What a person has to do before the stage can start, given the result of the gates `behind` its wait.
fn hidden_wait<'a>(owner: &impl StageOwner<'a>, stage: &Stage, behind: Gate) -> Option<HiddenWait> {
    let stored = owner.stored_wait_at(&stage.name);
    match behind {
        Err(Blocked::Undetermined) => stored?.also.clone(),
        Err(Blocked::Waiting(wait)) => {
            let needs_a_person = wait.is_stuck() || ENDED_BY_A_PERSON.iter().any(|reason| reason.is(&wait));
            needs_a_person.then(|| as_hidden(&wait, ""))
        }
        Ok(()) => fault_at_last_try(owner, stored?),
    }
}

/// The fault that the stage had before its gate closed, unless the release was edited since.
fn fault_at_last_try<'a>(owner: &impl StageOwner<'a>, stored: &Waiting) -> Option<HiddenWait> {
    let leader = owner.leader().ok()?;
    if leader.status.as_ref()?.observed_generation != leader.metadata.generation {
        return None;
    }
    // Until the first run, the hub renders the template during every long wait, and shows its error at once.
    let is_tried_anyway = Reason::TemplateError.is(stored) && !owner.plan().execution.has_started();
    match FOUND_BY_TRYING.iter().any(|reason| reason.is(stored)) && !is_tried_anyway {
        true => Some(as_hidden(stored, AT_THE_LAST_TRY)),
        false => stored.also.clone().filter(|hidden| hidden.message.starts_with(AT_THE_LAST_TRY)),
    }
}

fn as_hidden(wait: &Waiting, prefix: &str) -> HiddenWait {
    let message = abridge(&format!("{prefix}{}", wait.message), MAX_HIDDEN_MESSAGE);
    HiddenWait { reason: wait.reason.clone(), message }
}

fn with_hidden_wait(blocked: Blocked, hidden: HiddenWait, approval: Option<&ApprovalState>) -> Blocked {
    let sentence = match approval {
        Some(ApprovalState::Missing(request)) if hidden.reason == <&str>::from(Reason::Approval) => {
            format!("It also {request}")
        }
        _ => format!("Also, {}", hidden.message),
    };
    blocked.with_sentence(Some(sentence)).edit_waiting(|waiting| waiting.also = Some(hidden))
}

/// The message already names the end of its own gate, so it gets the time only if that is another.
fn with_time_to_go_on(blocked: Blocked, calendar: Calendar, time: Timestamp) -> Blocked {
    let time = whole_seconds_up(time);
    let is_another = blocked.waiting().is_some_and(|wait| wait.until.as_ref() != Some(&time));
    let text = calendar.timetable().map_or_else(|_| time.0.to_string(), |timetable| local_time(timetable, time.0));
    let sentence = is_another.then(|| format!("With its other gates, it goes on at {text}"));
    blocked.with_sentence(sentence).edit_waiting(|waiting| waiting.goes_on_at = Some(time))
}

/// The first time from `from`, and before `end`, at which one of the workers could start a run.
fn first_opening(
    plan: &PlanDraft,
    rules: &TimeRules,
    workers: &NextWorkers,
    from: Timestamp,
    end: Timestamp,
) -> Option<Timestamp> {
    let timetables = Vec::from_iter(rules.calendar.into_iter().chain(rules.windows.iter().map(|it| it.timetable())));
    let mut freezes = freezes_at_any_time(plan.view, &plan.calendar.namespace, rules.is_expedited);
    freezes.retain(|freeze| freeze.to.is_none_or(|to| from < to.0));
    let search = |applying: Vec<bool>| {
        let freezes = Vec::from_iter(freezes.iter().zip(applying).filter_map(|(it, applies)| applies.then_some(*it)));
        first_common_opening(&timetables, &freezes, from..end)
    };
    freeze_combinations(plan, &freezes, &workers.names).into_iter().filter_map(search).min()
}

/// For each worker, which of the freezes select it. Workers that agree share one entry, and so one search.
fn freeze_combinations(plan: &PlanDraft, freezes: &[&ReleaseFreezeSpec], workers: &[String]) -> BTreeSet<Vec<bool>> {
    let is_fleet_wide = Vec::from_iter(freezes.iter().map(|freeze| freeze.cluster_selector.is_none()));
    if workers.is_empty() || !is_fleet_wide.contains(&false) {
        return BTreeSet::from([is_fleet_wide]);
    }
    let of_worker = |name: &String| {
        let labels = plan.view.worker_labels(name);
        freezes.iter().map(|freeze| freeze_selects(freeze.cluster_selector.as_ref(), labels)).collect()
    };
    workers.iter().map(of_worker).collect()
}
