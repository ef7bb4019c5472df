//! `runAfter`: which release each entry refers to, and how that delays `status.time`.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use jiff::Timestamp;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use kube::ResourceExt;

use super::membership::is_daily;
use super::planner::ReleasePlanner;
use crate::api::{Phase, PredecessorBinding, ReleaseEvent, RunAfter};
use crate::calendar::{Offset, Timetable};
use crate::release::model::calendar_ref::CalendarRef;
use crate::release::model::series::{Rank, SeriesKey, sequence};
use crate::release::stage::gates::time::check_batch_window_over;
use crate::release::store::calendar::Calendar;
use crate::runtime::conditions::whole_seconds;
use crate::runtime::object::Key;

impl<'a> ReleasePlanner<'a> {
    /// Picks a release for each name in `runAfter`. It does so provisionally even during the batch window, so that
    /// `status.time`, and with it the choice of a daily group, is right from the start.
    pub(super) fn bind_predecessors(&mut self, calendar: Calendar, timetable: &Timetable) {
        if self.release.spec.run_after.is_empty() {
            return self.status.run_after.clear();
        }
        let window = check_batch_window_over(self.release, timetable, self.now);
        if let Some(end) = window.as_ref().err().and_then(|blocked| blocked.waiting()?.until.as_ref()) {
            self.plan.effects.wake_by(end.0);
        }
        let entries: BTreeMap<_, _> = self.release.spec.run_after.iter().map(|entry| (entry.target(), entry)).collect();
        self.status.run_after =
            entries.into_values().filter_map(|entry| self.bind(entry, calendar, timetable, window.is_ok())).collect();
    }

    /// Picks the release for one name. A fixed choice is kept, unless that release is superseded, or deleted before it
    /// completes.
    fn bind(
        &self,
        entry: &RunAfter,
        calendar: Calendar,
        timetable: &Timetable,
        may_fix: bool,
    ) -> Option<PredecessorBinding> {
        let binding = |release: &ReleaseEvent, fixed| PredecessorBinding {
            name: entry.name.clone(),
            namespace: entry.namespace.clone(),
            calendar: entry.calendar.clone(),
            release: release.name_any(),
            key: release.run_key().to_owned(),
            sequence: sequence(release).unwrap_or_default(),
            first_seen: first_seen(release),
            fixed,
            completed: release.has_completed_own_stages(self.view.stages_of(release)),
        };
        let fixed = self.binding(entry).filter(|binding| binding.fixed);
        match fixed.map(|fixed| (fixed, self.bound_release(fixed))) {
            Some((_, Some(bound))) if bound.phase() != Phase::Superseded => return Some(binding(bound, true)),
            Some((fixed, None)) if fixed.completed => return Some(fixed.clone()),
            // An optional predecessor is ignored if it appears after this release has started.
            None if self.plan.execution.has_started() && self.is_optional(entry) => return None,
            _ => {}
        }
        let candidates = self.candidates(entry);
        let all_are_numbered = candidates.iter().all(|other| sequence(other).is_some());
        // The replacement of a superseded or deleted predecessor must not have run before it. `sequence` alone cannot
        // tell, since it starts again from 1 once all releases of a name are deleted.
        let is_later = |other: &ReleaseEvent, fixed: &PredecessorBinding| {
            sequence(other) >= Some(fixed.sequence)
                || first_seen(other) > fixed.first_seen
                || !other.phase().is_finished()
        };
        let is_eligible = |other: &&Arc<ReleaseEvent>| {
            other.phase() != Phase::Superseded
                && sequence(other).is_some()
                && fixed.is_none_or(|fixed| is_later(other, fixed))
                && (SeriesKey::of(other) != self.series || Rank::of(other) < self.rank)
        };
        let preference = |other: &&Arc<ReleaseEvent>| {
            (self.is_in_same_group(other, calendar, timetable), other.time(), sequence(other))
        };
        let best = candidates
            .into_iter()
            .filter(is_eligible)
            .max_by_key(preference)
            .filter(|_| all_are_numbered || fixed.is_none());
        best.map(|best| binding(best, may_fix && all_are_numbered)).or(fixed.cloned())
    }

    /// The releases that the entry could mean. There are none in a namespace that does not allow it, and one that goes
    /// back or is imported is never meant.
    pub(super) fn candidates(&self, entry: &RunAfter) -> Vec<&'a Arc<ReleaseEvent>> {
        let (namespace, name) = (self.namespace_of(entry.namespace.as_ref()), entry.name.clone());
        let calendar = match (&entry.namespace, &entry.calendar) {
            _ if !self.view.allows_run_after(namespace, &self.series.calendar.namespace) => return Vec::new(),
            (Some(_), None) => {
                return self.view.releases_named(&Key::new(namespace, &name)).filter(|it| it.is_ordinary()).collect();
            }
            (_, Some(calendar)) => CalendarRef::new(namespace, calendar),
            (None, None) => self.series.calendar.clone(),
        };
        self.view.series(&SeriesKey { calendar, name }).filter(|it| it.is_ordinary()).collect()
    }

    /// Sets `status.time` to the latest of the release's own time and each predecessor's time plus its offset. It is
    /// fixed once the release has an attempt, and from the start for one that goes back.
    pub(super) fn set_time(&mut self, timetable: &Timetable) {
        if !self.plan.execution.pipeline_runs.is_empty() || self.release.goes_back() {
            return;
        }
        let own = self.release.spec.time.map(|time| time.0).or(self.status.first_seen.as_ref().map(|time| time.0));
        let after_predecessors = self.release.spec.run_after.iter().filter_map(|entry| {
            Some(timetable.shift(self.bound_release(self.binding(entry)?)?.time()?, offset(entry).ok()?))
        });
        let time = after_predecessors.chain(own).max().map(whole_seconds);
        // In a cycle, each release's new time would delay the next one's, for ever.
        if time != self.status.time && !self.is_own_predecessor() {
            self.status.time = time;
        }
    }

    fn is_in_same_group(&self, other: &ReleaseEvent, calendar: Calendar, timetable: &Timetable) -> bool {
        let date = |time: Option<Timestamp>| time.map(|time| timetable.local(time).date());
        match (self.status.group.as_ref(), other.group_name()) {
            _ if CalendarRef::of(other) != self.series.calendar => false,
            (Some(mine), Some(theirs)) => mine.name == *theirs,
            // A calendar without shared stages has no `ReleaseGroup`s.
            _ => {
                self.release.group().is_some_and(|group| other.group() == Some(group))
                    && (!is_daily(calendar) || date(other.time()) == date(Some(self.time())))
            }
        }
    }

    /// Whether following `runAfter` from this release leads back to it.
    fn is_own_predecessor(&self) -> bool {
        let mut seen = BTreeSet::new();
        let mut frontier = Vec::from_iter(self.status.run_after.iter().map(|binding| (self.release, binding)));
        while let Some((waiter, binding)) = frontier.pop() {
            if binding.key == self.status.key {
                return true;
            }
            // A release that has started has a fixed time, so it breaks the cycle.
            let has_a_free_time = |ancestor: &&ReleaseEvent| ancestor.execution().pipeline_runs.is_empty();
            if let Some(ancestor) = self.release_bound_by(waiter, binding).filter(has_a_free_time)
                && seen.insert(&binding.key)
            {
                frontier.extend(
                    ancestor.status.iter().flat_map(|status| &status.run_after).map(|binding| (ancestor, binding)),
                );
            }
        }
        false
    }

    fn is_optional(&self, entry: &RunAfter) -> bool {
        self.release.spec.run_after.iter().filter(|other| other.target() == entry.target()).all(|other| other.optional)
    }

    pub(super) fn binding(&self, entry: &RunAfter) -> Option<&PredecessorBinding> {
        self.status
            .run_after
            .iter()
            .find(|binding| (&binding.name, &binding.namespace, &binding.calendar) == entry.target())
    }

    pub(super) fn bound_release(&self, binding: &PredecessorBinding) -> Option<&'a ReleaseEvent> {
        self.release_bound_by(self.release, binding)
    }

    /// The predecessor that `waiter` has picked, for as long as its namespace allows that.
    fn release_bound_by(&self, waiter: &ReleaseEvent, binding: &PredecessorBinding) -> Option<&'a ReleaseEvent> {
        let own = waiter.metadata.namespace.as_deref().unwrap_or_default();
        let namespace =
            Some(binding.namespace.as_deref().unwrap_or(own)).filter(|it| self.view.allows_run_after(it, own))?;
        self.view
            .release(&Key::new(namespace, &binding.release))
            .map(Arc::as_ref)
            .filter(|it| it.run_key() == binding.key)
    }

    pub(super) fn namespace_of<'s>(&'s self, named: Option<&'s String>) -> &'s str {
        named.unwrap_or(&self.series.calendar.namespace)
    }
}

fn first_seen(release: &ReleaseEvent) -> Option<Time> {
    release.status.as_ref()?.first_seen.clone()
}

pub(super) fn offset(entry: &RunAfter) -> Result<Offset, String> {
    entry.time_offset.as_deref().unwrap_or_default().parse()
}
