//! Turns: releases of one name run one at a time, and never go backwards.
//!
//! Before a release starts, it sets `status.overtakenBy` on every older one by compare-and-swap. If an older release
//! claims a run or applies a Retry at the same moment, that writes to the same object. So only one of the two writes
//! succeeds, whichever hub replica sends it.
//!
//! Releases that agree on their environments do not take turns whole, but in each of those: see `environments`.

use std::sync::Arc;

use kube::ResourceExt;

use super::planner::ReleasePlanner;
use crate::api::{
    ConcurrentPolicy, EnvironmentState, ExecutionStatus, Phase, Reason, ReleaseEvent, ReleaseEventStatus, Stage,
    Waiting,
};
use crate::release::actions::refusal::Refusal;
use crate::release::execution::next_stages::ready_stages;
use crate::release::model::calendar_ref::CalendarRef;
use crate::release::model::series::{Position, Rank, SeriesKey, sequence};
use crate::release::model::wait::{Because, Blocked, Gate, wait_if};
use crate::release::model::writes::Write;
use crate::release::stage::approval::check::{approval_gates_for, lacks_approval};
use crate::release::stage::condition::is_ruled_out;
use crate::release::stage::gates::pause::check_not_held;
use crate::release::stage::gates::stray_runs::check_no_stray_run;
use crate::release::stage::next_run::run_spec;
use crate::release::stage::unrecorded_runs::has_nothing_to_adopt;
use crate::release::store::calendar::Calendar;
use crate::runtime::object::Object;
use crate::tekton::Run;

/// The waits of a release whose run is starting or under way.
const BRIEF_WAITS: [Reason; 3] = [Reason::AwaitingTekton, Reason::Sealing, Reason::Deleting];

impl<'a> ReleasePlanner<'a> {
    /// Closed while an older release goes first. An expedited release waits here only for those of another calendar.
    /// For the others, it waits only for their current stage, in [`Self::overtake_older_releases`].
    pub(super) fn check_no_older_goes_first(&self, calendar: Calendar<'a>) -> Gate {
        let may_pass =
            |older: &ReleaseEvent| self.plan.execution.is_expedited() && CalendarRef::of(older) == self.series.calendar;
        let first = self.older_with_whole_turns(calendar).find(|older| !may_pass(older) && self.goes_first(older));
        first.map_or(Ok(()), |older| Err(self.wait_behind(calendar, older)))
    }

    /// The older releases that have not been overtaken, and that this one takes turns with whole. Those of its own
    /// calendar come first, nearest first.
    fn older_with_whole_turns(&self, calendar: Calendar<'a>) -> impl Iterator<Item = &'a Arc<ReleaseEvent>> {
        let shares_environments = self.shares_environments(calendar);
        let own = self
            .view
            .older_not_overtaken_untracked(&self.series, &self.rank)
            .filter(move |older| !shares_environments(older));
        let others = self
            .view
            .in_other_calendars_untracked(&self.series)
            .filter(move |other| self.has_moved_from(calendar, other));
        own.chain(others).filter_map(|older| self.view.release(&older.key()))
    }

    /// Returns the test for whether another release of the series takes turns with this one by environment. Both must
    /// have the environments of the current calendar.
    pub(super) fn shares_environments(&self, calendar: Calendar<'a>) -> impl Fn(&ReleaseEvent) -> bool + use<'a> {
        let (view, own, takes_turns_by_environment) =
            (self.view, calendar.definition, self.has_current_environments(calendar));
        let goes_back = self.release.goes_back();
        move |other| {
            takes_turns_by_environment
                && match &other.execution().revision {
                    // An old revision may lack some of today's environments. It is checked for the one that it runs in.
                    _ if goes_back || other.goes_back() => true,
                    Some(name) if *name == own.name => true,
                    Some(name) => view.revisions(name).definition(name).is_some_and(|it| it.has_same_environments(own)),
                    // It will be sealed with the current calendar, unless it has run already.
                    None => !other.execution().has_started(),
                }
        }
    }

    fn has_current_environments(&self, calendar: Calendar<'a>) -> bool {
        let own = calendar.definition;
        self.release.goes_back()
            || own.has_environments()
                && self.plan.current_calendar().ok().is_none_or(|live| live.definition.has_same_environments(own))
    }

    /// Whether `other`, which has this release name in another calendar, came first and deploys the same thing.
    ///
    /// Between two of a namespace's own calendars without environments, a name means nothing: it may be built nightly
    /// by one and released by the other.
    fn has_moved_from(&self, calendar: Calendar<'a>, other: &ReleaseEvent) -> bool {
        let is_a_whole_process = calendar.definition.has_environments()
            || self.series.calendar.is_in_another_namespace()
            || CalendarRef::of(other).is_in_another_namespace()
            || other.stages().iter().any(|stage| stage.environment.is_some());
        is_a_whole_process && Position::by_creation(other) < Position::by_creation(self.release)
    }

    /// Takes the turn. Once no older release has anything left to run, this sets `overtakenBy` on one of them in each
    /// plan, oldest first, and passes when none is left.
    pub(super) fn overtake_older_releases(&mut self, calendar: Calendar<'a>, stage: &Stage) -> Gate {
        let older: Vec<_> = self.older_with_whole_turns(calendar).collect();
        if let Some(busy) = older.iter().find(|older| self.is_busy(older)) {
            return Err(self.wait_behind(calendar, busy));
        }
        self.check_no_stray_run_in_series(&stage.name)?;
        let Some(&older) = older.iter().rfind(|older| older.overtaken_by().is_none()) else { return Ok(()) };
        let overtaken = ReleaseEventStatus {
            overtaken_by: Some(self.release.name_any()),
            calendar_changed: None,
            ..older.status.clone().unwrap_or_default()
        };
        self.plan.effects.prerequisite_write = Some(Write::release(older.clone(), overtaken));
        Err(Reason::Turn.because(format!("taking the turn from release {}", older.name_any())))
    }

    /// Whether an older release cannot be overtaken yet.
    fn is_busy(&self, older: &ReleaseEvent) -> bool {
        let execution = older.execution();
        execution.has_work_left()
            || execution.is_from_a_later_version()
            || is_inside_an_environment(execution)
            || self.must_end_by_itself(older)
    }

    /// A release that has started keeps the whole turn until it has run its `finally` stages.
    pub(super) fn must_end_by_itself(&self, release: &ReleaseEvent) -> bool {
        !release.phase().is_finished() && release.execution().has_started() && self.has_finally_stages(release)
    }

    fn has_finally_stages(&self, release: &ReleaseEvent) -> bool {
        self.view.sealed_definition_untracked(release).is_some_and(|definition| !definition.spec.finally.is_empty())
    }

    /// Whether the release is about to get the turn, and so keeps its worker slot while it waits.
    ///
    /// That is so while it overtakes older releases, or records its entry into an environment. An expedited release
    /// also keeps its slot while the release with the turn finishes its stage, which needs no further slot. If that
    /// release is itself blocked, it could take any time, so the slot is freed.
    pub(super) fn is_taking_the_turn(&self, wait: &Waiting) -> bool {
        let is_older_progressing = || {
            let older = wait.release.as_ref().and_then(|name| self.view.release(&self.release.key().sibling(name)));
            older.is_some_and(|older| older.waiting().is_none_or(|wait| BRIEF_WAITS.iter().any(|it| it.is(wait))))
        };
        match &self.plan.effects.prerequisite_write {
            Some(Write::DeploymentRecord(_)) if Reason::Sealing.is(wait) => true,
            write => {
                Reason::Turn.is(wait)
                    && (write.is_some() || self.plan.execution.is_expedited() && is_older_progressing())
            }
        }
    }

    /// Refuses a Retry, Skip or Rollback if an older release goes first, or a newer one has overtaken this one.
    pub(super) fn check_has_turn(&self, calendar: Calendar<'a>) -> Result<(), Refusal> {
        self.check_not_overtaken()?;
        Ok(self.check_no_older_goes_first(calendar)?)
    }

    pub(super) fn check_not_overtaken(&self) -> Result<(), Refusal> {
        let newer = self.status.overtaken_by.clone().or_else(|| self.overtaker_since_the_snapshot());
        newer.map_or(Ok(()), |newer| {
            let or_go_back = match self.plan.execution.environments.is_empty() {
                true => "",
                false => ", or go back with `yardmaster release rollback --to`",
            };
            Err(Refusal::Because(format!(
                "release {newer} has taken the turn, and releases never go backwards: create a new release instead{or_go_back}"
            )))
        })
    }

    /// The newer release that takes the whole turn from this one before its `next` stage, if there is one.
    pub(super) fn overtaker(&self, calendar: Calendar<'a>, next: Option<&Stage>) -> Option<String> {
        let (execution, stage) = (&self.plan.execution, next?);
        // A leader that waits only for shared stages does not have the turn, so it has nothing to give up.
        let mut own_stages = self.release.own_stages(&calendar.spec.pipelines).peekable();
        if calendar.spec.finally.is_empty()
            && own_stages.peek().is_some()
            && own_stages.all(|stage| execution.is_done(stage))
        {
            return None;
        }
        let newer = || {
            self.view
                .series(&self.series)
                .rev()
                .take_while(|other| Rank::of(other) > self.rank)
                .filter(|newer| sequence(newer).is_some())
        };
        let gives_way_to_a_hotfix =
            execution.has_started() && !is_inside_an_environment(execution) && !self.has_current_environments(calendar);
        let expedited = || {
            gives_way_to_a_hotfix
                .then(|| newer().find(|newer| newer.is_expedited_and_waiting() && newer.is_ordinary()))?
        };
        let successor = || {
            let gives_way = calendar.definition.graph.is_chain()
                && calendar.live().is_ok_and(|live| live.concurrent_policy == ConcurrentPolicy::Delete)
                && (!execution.has_started() || self.awaits_approval_at(calendar, stage));
            let can_supersede = |it: &&Arc<ReleaseEvent>| {
                !matches!(it.phase(), Phase::Cancelled | Phase::Superseded)
                    && !it.is_recreated_and_held()
                    && it.is_ordinary()
            };
            gives_way.then(|| newer().find(can_supersede))?
        };
        let restored = || self.has_caught_up(calendar).then(|| self.overtaker_since_the_snapshot())?;
        let overtaken_by = self.status.overtaken_by.clone().or_else(restored);
        overtaken_by.or_else(|| expedited().or_else(successor).map(|newer| newer.name_any()))
    }

    /// False for a restored release while it is held, since a user may yet Skip stages that it had run, and while it
    /// has runs to adopt. It is not superseded until then.
    pub(super) fn has_caught_up(&self, calendar: Calendar<'a>) -> bool {
        let has_none_to_adopt = || {
            let ready = ready_stages(&self.plan.execution, calendar.definition);
            self.plan.phase.is_finished() || ready.iter().all(|stage| has_nothing_to_adopt(&self.plan, &stage.name))
        };
        self.plan.execution.restored.is_none() || check_not_held(self.release).is_ok() && has_none_to_adopt()
    }

    /// For a restored release: a newer release that has taken the whole turn. The `overtakenBy` that it set may be
    /// missing from the snapshot.
    fn overtaker_since_the_snapshot(&self) -> Option<String> {
        let own = self.view.sealed_definition_untracked(self.release);
        let has_taken_the_turn = |newer: &&Arc<ReleaseEvent>| match self.view.sealed_definition_untracked(newer) {
            _ if self.release.goes_back() || newer.goes_back() => false,
            Some(theirs) if theirs.has_environments() => {
                own.is_some_and(|own| !own.has_same_environments(theirs))
                    && newer.execution().environments.iter().any(|it| it.entered.is_some())
            }
            _ => newer.execution().has_started(),
        };
        self.newer_since_the_snapshot().find(has_taken_the_turn).map(|newer| newer.name_any())
    }

    /// The newer releases of the series, newest first, if this one was restored.
    pub(super) fn newer_since_the_snapshot(&self) -> impl Iterator<Item = &'a Arc<ReleaseEvent>> {
        let series = self.plan.execution.restored.iter().flat_map(|_| self.view.series(&self.series).rev());
        series.take_while(|other| Rank::of(other) > self.rank).filter_map(|newer| self.view.release(&newer.key()))
    }

    /// Whether an older release has the turn, or is entitled to it next.
    fn goes_first(&self, older: &ReleaseEvent) -> bool {
        let waits_only_for_its_group =
            || older.has_completed_own_stages(self.view.stages_of(older)) && !self.has_finally_stages(older);
        older.execution().has_work_left()
            || !(older.phase().is_finished() || waits_only_for_its_group() || self.gives_up_its_place(older))
    }

    /// Whether an older release that has not started is kept from it by something that may last.
    pub(super) fn gives_up_its_place(&self, older: &ReleaseEvent) -> bool {
        !older.execution().has_started()
            && (older.has_failed_predecessor() || older.is_recreated_and_held() || self.still_needs_an_edit(older))
    }

    /// Closed while a stray run of this release name may be running. The run of a release that was deleted, or was
    /// given up, keeps the turn until it has ended with all of its tasks. With environments, another release's run
    /// keeps it only in its own. The runs of a calendar that the name has moved from count too.
    pub(super) fn check_no_stray_run_in_series(&self, stage: &str) -> Gate {
        let spec = self.calendar().ok().map(|calendar| calendar.spec).filter(|spec| !spec.environments.is_empty());
        let is_in_the_way =
            |run: &&Arc<Run>| match spec.and_then(|spec| spec.stage(stage).zip(spec.stage(&run.identity.stage))) {
                Some((own, other)) if run.identity.key != self.status.key => {
                    own.environment.is_some() && own.environment == other.environment
                }
                _ => true,
            };
        let is_a_whole_process = |series: &SeriesKey| spec.is_some() || series.calendar.is_in_another_namespace();
        let moved_from = self.view.other_calendars_with_unfinished_runs(&self.series);
        let moved_from = moved_from.filter(|other| is_a_whole_process(other) || is_a_whole_process(&self.series));
        let own = self.view.unfinished_runs(&self.series).filter(is_in_the_way);
        check_no_stray_run(self.view, own.chain(moved_from.flat_map(|other| self.view.unfinished_runs(other))))
    }

    /// Whether `stage` is one of the release's own, and lacks an approval that it needs.
    fn awaits_approval_at(&self, calendar: Calendar<'a>, stage: &Stage) -> bool {
        let gate =
            approval_gates_for(&self.plan, calendar, stage).pop().filter(|_| !self.release.is_shared_stage(stage));
        gate.is_some_and(|gate| {
            is_ruled_out(self, calendar, stage) != Ok(true)
                && run_spec(self, calendar, stage).is_ok_and(|spec| lacks_approval(&self.plan, &gate, &spec))
        })
    }

    fn wait_behind(&self, calendar: Calendar, older: &ReleaseEvent) -> Blocked {
        let (name, other_calendar) = (older.name_any(), CalendarRef::of(older));
        let why = if other_calendar != self.series.calendar {
            format!(
                ", in calendar {}. A name starts in another calendar only once its releases in the old one have \
                 finished",
                other_calendar.name()
            )
        } else if calendar.definition.has_environments() {
            ", as the calendar's environments have changed since one of the two was sealed".to_owned()
        } else {
            String::new()
        };
        check_known_format(older).err().unwrap_or_else(|| {
            Reason::Turn.because(format!("release {name} has the same name and goes first{why}")).on_release(&name)
        })
    }
}

/// Closed if a later version wrote the status of an older release, which this hub must then not write.
pub(super) fn check_known_format(older: &ReleaseEvent) -> Gate {
    wait_if(older.execution().is_from_a_later_version(), || {
        let name = older.name_any();
        Reason::LaterVersion
            .because(format!("a later version wrote the status of release {name}, which goes first: upgrade the hub"))
    })
}

fn is_inside_an_environment(execution: &ExecutionStatus) -> bool {
    execution.environments.iter().any(|environment| environment.state == EnvironmentState::Inside)
}
