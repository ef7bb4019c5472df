//! Turns in an environment: releases of one name are inside it one at a time, and it never goes backwards.
//!
//! A release is `Inside` in every status in which it has a run or a rollback there. Before it enters, it sets
//! `overtakenBy` for that environment on every older release, by compare-and-swap and only while that one is not
//! inside. If the older one claims a run or takes an action at the same moment, that writes to the same object. So only
//! one of the two writes succeeds, whichever hub replica sends it.

use std::sync::Arc;

use kube::ResourceExt;

use super::planner::ReleasePlanner;
use super::turns::check_known_format;
use crate::api::{DeploymentOrder, EntryOrder, EnvironmentEntry, EnvironmentState, Reason, ReleaseEvent, Stage};
use crate::release::execution::next_stages::{has_stages_left_in, superseded_in};
use crate::release::model::definition::Definition;
use crate::release::model::deployments::{check_record_format, edited_record};
use crate::release::model::series::Rank;
use crate::release::model::wait::{Because, Blocked, Gate, wait_if};
use crate::release::model::writes::Write;
use crate::release::stage::owner::StageOwner;
use crate::release::store::calendar::Calendar;
use crate::runtime::conditions::whole_seconds;
use crate::runtime::object::Object;

/// One event can end these waits for several releases at once, and none of them is `Ready` before that.
const ENDS_FOR_SEVERAL: [Reason; 8] = [
    Reason::Pinned,
    Reason::CalendarPaused,
    Reason::NotDue,
    Reason::Soaking,
    Reason::BatchWindow,
    Reason::Predecessor,
    Reason::PredecessorNotFound,
    Reason::Turn,
];

impl<'a> ReleasePlanner<'a> {
    /// Closed while another release is inside the environment, or goes first. All other gates of `stage` are open.
    pub(super) fn check_turn_in(&mut self, calendar: Calendar<'a>, environment: &str, stage: &Stage) -> Gate {
        self.plan.execution.edit_environment(environment, |it| it.state = EnvironmentState::Ready);
        let is_sequential = self.is_sequential(calendar, environment);
        // The nearest older release comes first, so that the wait does not depend on those further ahead.
        if is_sequential && !self.plan.execution.is_expedited() {
            self.check_no_older_is_due(calendar, environment)?;
        }
        self.check_none_inside(environment)?;
        self.check_no_newer_is_ready(calendar, environment, is_sequential)?;

        // A newer release may have been waiting for the same thing. By the time that this release's state is stored,
        // so is that one's. A rollout that has begun is left out: it is not `Ready` while its wave soaks, so it would
        // become so anew in every other plan.
        let has_just_become_ready = self.release.execution().state_in(environment) != EnvironmentState::Ready
            && self.plan.execution.started_rollout(&stage.name).is_none()
            && self
                .stored_wait_at(&stage.name)
                .is_some_and(|wait| ENDS_FOR_SEVERAL.iter().any(|reason| reason.is(wait)));
        wait_if(has_just_become_ready, || Blocked::Undetermined)
    }

    /// Makes the writes that let the release claim a run in the environment, one in each plan, and passes when none is
    /// left. The claim then makes it `Inside`.
    pub(super) fn enter(&mut self, calendar: Calendar<'a>, environment: &str, stage: &Stage) -> Gate {
        if self.release.goes_back() {
            self.overtake_older_releases(calendar, stage)?;
        } else if self.plan.execution.is_inside(environment) {
            self.check_no_stray_run_in_series(&stage.name)?;
        } else {
            self.overtake_older_releases(calendar, stage)?;
            self.overtake_in(environment)?;
        }
        self.record_entry(environment)
    }

    /// Notes each newer release that has entered an environment without this one's status saying so. That happens only
    /// after a restore, since a snapshot does not take all objects at the same moment.
    pub(super) fn note_newer_entries(&mut self, calendar: Calendar<'a>) {
        if !calendar.definition.has_environments() || !self.has_caught_up(calendar) {
            return;
        }
        let only = self.release.spec.go_back.as_ref().map(|go_back| &go_back.environment);
        for name in
            calendar.spec.environments.iter().map(|it| &it.name).filter(|it| only.is_none_or(|only| only == *it))
        {
            // A release that has lost the whole turn enters nothing more, so only where it has been matters.
            if self.status.overtaken_by.is_some() && !self.plan.execution.has_entered(name) {
                continue;
            }
            let has_entered_later = |newer: &&Arc<ReleaseEvent>| {
                newer.execution().has_entered(name)
                    && (self.release.is_ordinary() && newer.is_ordinary()
                        || self.is_deployed_before(&newer.deployment_order()))
            };
            let by_status = || self.newer_since_the_snapshot().find(has_entered_later).map(|it| it.name_any());
            if let Some(newer) = self.newer_entry(name).map(|entry| entry.release.clone()).or_else(by_status) {
                self.plan.execution.edit_environment(name, |it| _ = it.overtaken_by.get_or_insert(newer));
            }
        }
    }

    fn check_none_inside(&self, environment: &str) -> Gate {
        let inside = self.older_in(environment).find(|older| older.execution().is_inside(environment));
        inside.map_or(Ok(()), |older| Err(self.wait_for(older, &format!("is in environment {environment}"))))
    }

    /// Closed while an older release has yet to enter a sequential environment.
    fn check_no_older_is_due(&self, calendar: Calendar<'a>, environment: &str) -> Gate {
        let is_due = |older: &&Arc<ReleaseEvent>| {
            let execution = older.execution();
            let definition = self.view.sealed_definition_untracked(older).unwrap_or(calendar.definition);
            !older.phase().is_finished()
                && !execution.is_inside(environment)
                && has_stages_left_in(execution, definition, environment)
                && superseded_in(execution, definition).is_none()
                && !self.gives_up_its_place(older)
        };
        let why = format!("goes first in environment {environment}, which takes every release in order");
        // One that is passed over may become due, by a Retry or an edit.
        let mut older = self.older_in(environment).filter_map(|older| self.view.release(&older.key()));
        older.find(is_due).map_or(Ok(()), |older| Err(self.wait_for(older, &why)))
    }

    /// Closed while a newer release is ready to enter, and would get in whenever this one would. In a sequential
    /// environment, only an expedited release passes older ones.
    fn check_no_newer_is_ready(&self, calendar: Calendar<'a>, environment: &str, is_sequential: bool) -> Gate {
        // One that needs the whole turn waits for every older release that must end by itself.
        let can_pass = |newer: &ReleaseEvent| {
            let ahead = self.view.older_not_overtaken_untracked(&self.series, &Rank::of(newer));
            self.shares_environments(calendar)(newer)
                || !ahead.filter_map(|it| self.view.release(&it.key())).any(|it| self.must_end_by_itself(it))
        };
        let goes_first = |newer: &&Arc<ReleaseEvent>| {
            let has_priority = match (newer.execution().is_expedited(), self.plan.execution.is_expedited()) {
                (true, true) | (false, false) => !is_sequential,
                (is_expedited, _) => is_expedited,
            };
            has_priority && newer.execution().state_in(environment) == EnvironmentState::Ready && can_pass(newer)
        };
        // Waiting for the nearest, and not for the whole series, keeps one candidate's change from waking all others.
        let nearest = self.view.newer(&self.series, &self.rank).find(goes_first);
        let why = format!("is newer, and is ready to enter environment {environment}");
        nearest.map_or(Ok(()), |newer| Err(self.wait_for(newer, &why)))
    }

    /// An environment is sequential if it says so, or if it could otherwise supersede a release that is on its way to
    /// one that does. The order is never sealed, so that all releases of a name agree on it.
    fn is_sequential(&self, calendar: Calendar<'a>, environment: &str) -> bool {
        let Definition { spec, graph, .. } = self.plan.current_calendar().unwrap_or(calendar).definition;
        let mut sequential = spec.environments.iter().filter(|it| it.order == EntryOrder::Sequential);
        sequential.any(|it| !graph.environment_follows(environment, &it.name))
    }

    /// Sets `overtakenBy` for the environment on the oldest release that lacks it. Passes once none does.
    fn overtake_in(&mut self, environment: &str) -> Gate {
        self.check_none_inside(environment)?;
        let Some(older) = self.older_in(environment).last() else { return Ok(()) };
        self.view.release(&older.key());
        check_known_format(older)?;
        let mut overtaken = older.status.clone().unwrap_or_default();
        overtaken.execution.edit_environment(environment, |it| {
            (it.state, it.overtaken_by) = (EnvironmentState::Outside, Some(self.release.name_any()));
        });
        self.plan.effects.prerequisite_write = Some(Write::release(older.clone(), overtaken));
        Err(Reason::Turn
            .because(format!("taking the turn in environment {environment} from release {}", older.name_any())))
    }

    /// Writes the entry into the `DeploymentRecord`, by compare-and-swap. Passes once it is there.
    pub(super) fn record_entry(&mut self, environment: &str) -> Gate {
        let (key, stored) =
            (self.series.deployment_record_key(), self.view.deployment_record(&self.series).map(Arc::as_ref));
        if stored.and_then(|stored| stored.entry(environment)).is_some_and(|entry| entry.key == self.status.key) {
            return Ok(());
        }
        check_record_format(stored, &key)?;
        if let Some(newer) = self.newer_entry(environment) {
            return Err(
                Reason::Turn.because(format!("release {} has entered environment {environment}", newer.release))
            );
        }
        let entry = self.own_entry(environment);
        let record = edited_record(stored, &self.series, |spec| {
            spec.environments.retain(|earlier| earlier.name != environment);
            spec.environments.push(entry);
        });
        self.plan.effects.prerequisite_write = Some(Write::DeploymentRecord(Box::new(record)));
        Err(Reason::Sealing.because(format!(
            "recording its entry into environment {environment} in DeploymentRecord {key}; if this lasts, \
             the Event WriteFailed says why"
        )))
    }

    fn own_entry(&self, environment: &str) -> EnvironmentEntry {
        EnvironmentEntry {
            name: environment.to_owned(),
            release: self.release.name_any(),
            key: self.status.key.clone(),
            order: self.release.deployment_order(),
            entered: whole_seconds(self.now),
        }
    }

    /// The record's entry for the environment, if it is a newer release's.
    fn newer_entry(&self, environment: &str) -> Option<&'a EnvironmentEntry> {
        let entry = self.view.environment_entry(&self.series, environment)?;
        let entrant = self.view.release_untracked(&self.series.calendar.sibling(&entry.release));
        let is_newer =
            match entrant.filter(|it| it.run_key() == entry.key && it.is_ordinary() && self.release.is_ordinary()) {
                Some(entrant) => Rank::of(entrant) > self.rank,
                None => self.is_deployed_before(&entry.order),
            };
        is_newer.then_some(entry)
    }

    /// Arrivals start again after a restore, and clocks differ between hub replicas, so both must agree. A release that
    /// goes back has no place until it enters, and then takes the last.
    fn is_deployed_before(&self, other: &DeploymentOrder) -> bool {
        let own = self.release.deployment_order();
        own != DeploymentOrder::FIRST
            && other.time >= own.time
            && (other.arrival, other.go_backs) > (own.arrival, own.go_backs)
    }

    /// The older releases that could still run in the environment, nearest first. One that is about to go back is left
    /// out: it keeps none waiting until it has its pin, and none supersedes it.
    fn older_in(&self, environment: &str) -> impl Iterator<Item = &'a Arc<ReleaseEvent>> {
        let older = self.view.older_not_overtaken_untracked(&self.series, &self.rank);
        let is_about_to_go_back = move |it: &ReleaseEvent| {
            it.goes_back() && !it.phase().is_finished() && !it.execution().has_entered(environment)
        };
        older.filter(move |it| {
            it.overtaken_by().is_none()
                && it.execution().overtaker_in(environment).is_none()
                && !is_about_to_go_back(it)
        })
    }

    /// The wait for another release of the series, which also wakes this one when that changes.
    pub(super) fn wait_for(&self, other: &ReleaseEvent, why: &str) -> Blocked {
        self.view.release(&other.key());
        let name = other.name_any();
        Reason::Turn.because(format!("release {name} {why}")).on_release(&name)
    }
}
