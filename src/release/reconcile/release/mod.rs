//! The planner of a release: its next step, as a function of the caches and the time.
//!
//! Start at [`ReleasePlanner::advance`]. Each of the other files has the rules for one topic.

mod actions;
mod amend;
mod amend_advice;
mod cycles;
mod environment_status;
mod environments;
mod finalizers;
mod first_status;
mod go_back;
mod go_back_turn;
mod import;
mod latest_calendar;
mod membership;
mod own_mistakes;
mod pins;
mod planner;
mod predecessor_choice;
mod predecessors;
mod retirement;
mod shared_stages;
mod stage_owner;
mod stage_status;
mod stages;
mod status;
mod turns;

use jiff::Timestamp;
use kube::ResourceExt;

use self::planner::ReleasePlanner;
use super::finish::finish;
use super::runners::StageRunners;
use crate::api::{OwnerKind, ReleaseEvent, ReleaseEventStatus};
use crate::release::effects::output::Effects;
use crate::release::effects::state::ReconcileState;
use crate::release::execution::choose_rollbacks::drop_overtaken_rollbacks;
use crate::release::execution::draft::{PlanDraft, Progress};
use crate::release::execution::ending::{is_new_ending, note_ending};
use crate::release::execution::seal::seal;
use crate::release::execution::work::Work;
use crate::release::model::key::ReconcileKey;
use crate::release::model::series::{Rank, SeriesKey};
use crate::release::model::slots::QueueEntry;
use crate::release::model::wait::Blocked;
use crate::release::model::watches::Watched;
use crate::release::run_spec::params::ParamScope;
use crate::release::stage::capacity::give_up_idle_slots;
use crate::release::stage::gates::watches;
use crate::release::store::view::View;
use crate::runtime::object::Object;
use crate::tekton::RunIdentity;

pub use self::amend_advice::AMEND_ADVICE;
pub use self::finalizers::report_to;
pub use self::first_status::hold_if_recreated;
pub use self::status::ROLLED_BACK;

/// The result of planning one release.
#[derive(Debug)]
pub struct ReleasePlan {
    /// The status that the release should have.
    pub status: ReleaseEventStatus,
    pub effects: Effects,
}

/// Decides a release's next step. Returns `None` while an older release of the same name has no `status.sequence`, and
/// for a settled release while the hub's watches have yet to list their objects.
pub fn plan(view: &View, release: &ReleaseEvent, state: &ReconcileState, now: Timestamp) -> Option<ReleasePlan> {
    let (readable, generation) = (watches::check_listed(view, Watched::FOR_PLANS), release.metadata.generation);
    let mut status = first_status::initial_status(view, release, now)?;
    if let Err(blocked) = readable {
        status::set_waiting_and_conditions(&mut status, generation, release.is_deleting(), None, Err(blocked), now);
        return (!release.is_settled()).then(|| ReleasePlan { status, effects: Effects::default() });
    }
    let series = SeriesKey::of(release);
    let identity = RunIdentity {
        owner_kind: OwnerKind::Release,
        owner: release.name_any(),
        key: status.key.clone(),
        release_name: series.name.clone(),
        ..RunIdentity::default()
    };
    // Without a time, a release that goes back is first in each worker's queue.
    let (created, arrival) = (release.created().filter(|_| !release.goes_back()), status.arrival.unwrap_or(0));
    let entry = QueueEntry { created, arrival, owner: ReconcileKey::Release(release.key()), stage: 0, replica: 0 };
    let plan = PlanDraft::new(view, state, now, series.calendar.clone(), identity, entry).with_stored(
        std::mem::take(&mut status.execution),
        status.phase,
        vec![release],
    );
    let mut planner = ReleasePlanner { view, release, series, rank: Rank::of(release), now, status, plan };
    let mut runners = StageRunners::default();
    let progress = planner.advance(&mut runners).map_err(|blocked| planner.report_any_cycle(blocked, &runners.steps));
    planner.give_up_idle_slots(&runners, &progress);
    note_ending(&mut planner.plan, release);
    planner.update_environments(&runners);
    let shown_stage = planner.update_stages(&runners);
    planner.note_stages_run_without_it();
    planner.note_calendar_change();
    planner.note_version();
    let progress = progress.map_err(|blocked| planner.mark_own_mistake(planner.advise_amend(blocked)));
    let progress = planner.update_metadata().and(progress);

    let ReleasePlanner { mut status, plan, .. } = planner;
    let is_deleting = plan.is_deleting;
    let (execution, phase, mut effects) = finish(plan, &runners, release.execution(), &progress);
    (status.execution, status.phase) = (execution, phase);
    // A run's params include `status.time`, so no request is sent until that is stored.
    if release.status.as_ref().is_none_or(|stored| stored.time != status.time) {
        effects.requests.clear();
    }
    status::set_waiting_and_conditions(&mut status, generation, is_deleting, shown_stage, progress, now);
    environment_status::note_if_overtaken_everywhere(&mut status);
    Some(ReleasePlan { status, effects })
}

impl<'a> ReleasePlanner<'a> {
    /// Takes the release one step further, or returns what it waits for.
    fn advance(&mut self, runners: &mut StageRunners) -> Result<Progress, Blocked> {
        if self.release.is_imported() && !self.plan.phase.is_finished() {
            return self.import();
        } else if self.release.goes_back() && self.plan.execution.go_back.is_none() && !self.plan.phase.is_finished() {
            return self.accept_going_back();
        }
        self.resume_with_the_group();
        self.resolve_dependencies();
        self.decide_actions();
        // The rest of the plan reads params from the stored release, so a new amendment must be stored first.
        if self.status.amendments.len() != self.release.amendments().len() {
            self.status.waiting = None;
            return Err(Blocked::Undetermined);
        }
        drop_overtaken_rollbacks(&mut self.plan.execution);
        if let Some(progress) = runners.observe(&mut self.plan) {
            return progress;
        }
        if !self.plan.execution.rollbacks_owed.is_empty() {
            return runners.for_rollbacks().roll_back(self);
        }
        // They go first even if a Retry has reopened the release.
        if !self.plan.execution.finally_owed().is_empty() && !is_new_ending(&self.plan, self.release) {
            return self.advance_finally_stages(runners);
        }
        // No edit reopens a finished release.
        if self.plan.phase.is_finished() {
            return self.wait_shown_for_group().map_or(Ok(Progress::Settled), |(_, blocked)| Err(blocked));
        }
        if let Some(progress) = self.await_go_back_action() {
            return progress;
        }
        match self.calendar() {
            Err(Blocked::Waiting(_)) if self.plan.is_deleting => self.end_as_deleted(runners),
            calendar => self.advance_stages(runners, calendar?),
        }
    }

    /// Works out the seal, the predecessors, `status.time` and the group, whether or not a stage can start.
    fn resolve_dependencies(&mut self) {
        if self.plan.is_settled() {
            return;
        }
        self.plan.inherited_revision = self.joined_group().and_then(|group| group.execution().revision.as_ref());
        let execution = &self.plan.execution;
        if execution.revision.is_some()
            || execution.has_started()
            || !execution.approvals.is_empty()
            || self.plan.inherited_revision.is_some()
        {
            // If sealing fails, the next claim reports why.
            let _ = seal(&mut self.plan);
        }
        if let Ok(calendar) = self.calendar() {
            self.note_newer_entries(calendar);
        }
        if !self.plan.phase.is_finished()
            && let Ok(calendar) = self.calendar()
            && let Ok(timetable) = calendar.timetable()
        {
            self.bind_predecessors(calendar, timetable);
            self.set_time(timetable);
            self.choose_group(calendar, timetable);
        }
    }

    /// Keeps `status.version`. A settled release must not depend on its calendar, unless it has just been amended.
    fn note_version(&mut self) {
        let was_amended = !self.release.amendments().is_empty() && self.status.version.is_none();
        let is_amendment_stored = self.status.amendments.len() == self.release.amendments().len();
        if (!self.release.is_settled() || was_amended)
            && is_amendment_stored
            && let Ok(calendar) = self.calendar()
        {
            let scope = ParamScope::new(calendar, self.release, self.time(), Vec::new());
            let records = || self.plan.execution.done_records().collect();
            let version = scope.version().or_else(|| ParamScope { records: records(), ..scope }.version());
            // A rollback hides the results of what it has undone.
            self.status.version = version.or(self.status.version.take());
        }
    }

    /// Withdraws the pending runs that wait at a closed gate, or whose stage is not to run any more.
    fn give_up_idle_slots(&mut self, runners: &StageRunners, progress: &Result<Progress, Blocked>) {
        let is_blocked =
            |progress: &Result<_, _>| matches!(progress, Err(Blocked::Waiting(wait)) if !self.is_taking_the_turn(wait));
        let going_on = runners.steps.iter().filter(|step| !is_blocked(&step.progress));
        let going_on = Vec::from_iter(going_on.map(|step| Work::Stage(step.stage.clone())));
        let has_stages_side_by_side = runners.steps.len() > usize::from(self.plan.is_chain());
        if is_blocked(progress) || has_stages_side_by_side {
            give_up_idle_slots(&mut self.plan, |work| !going_on.contains(work));
        }
    }
}
