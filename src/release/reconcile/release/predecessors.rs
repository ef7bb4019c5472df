//! `runAfter`: which stage of its predecessor each stage waits for.

use std::collections::BTreeSet;

use kube::ResourceExt;

use super::planner::ReleasePlanner;
use super::predecessor_choice::offset;
use crate::api::names::suggestion;
use crate::api::{AfterPolicy, Phase, PredecessorBinding, Reason, ReleaseEvent, RunAfter, RunPolicy, Stage, labels};
use crate::release::model::calendar_ref::CalendarRef;
use crate::release::model::series::{SeriesKey, sequence};
use crate::release::model::wait::{Because, Blocked, Gate, wait_if};
use crate::release::stage::gates::time::check_batch_window_over;
use crate::release::store::calendar::Calendar;
use crate::runtime::object::{Key, Object};

impl<'a> ReleasePlanner<'a> {
    /// Closed until each predecessor has completed what `stage` waits for.
    pub(super) fn check_predecessors(&self, calendar: Calendar, stage: &Stage) -> Gate {
        let entries = &self.release.spec.run_after;
        if entries.is_empty() {
            return Ok(());
        }
        entries.iter().try_for_each(|entry| check_entry(entry, self.stages_meant_by(entry, calendar)))?;
        check_batch_window_over(self.release, calendar.timetable()?, self.now)?;
        if stage.after_policy == AfterPolicy::Ignore {
            return Ok(());
        }
        let waits = entries.iter().filter_map(|entry| self.check_predecessor(entry, calendar, stage).err());
        // The nearest failure is shown, so that releases in a cycle do not keep blaming each other.
        let distance = |blocked: &Blocked| {
            let failed = blocked.waiting().filter(|waiting| Reason::PredecessorFailed.is(waiting))?;
            self.steps_to_a_failure(failed.release.as_ref()?)
        };
        waits.min_by_key(|blocked| distance(blocked).unwrap_or(usize::MAX)).map_or(Ok(()), Err)
    }

    /// The length of the chain of `PredecessorFailed` waits from this release, through `first`, to a finished release.
    /// `None` if the chain reaches none: in a cycle, each release would otherwise keep the next one failed for ever.
    fn steps_to_a_failure(&self, first: &str) -> Option<usize> {
        let mut visited = BTreeSet::from([self.release.key()]);
        let mut key = Key::resolve(&self.series.calendar.namespace, first);
        while visited.insert(key.clone()) {
            let release = self.view.release(&key)?;
            if release.phase().is_finished() {
                return Some(visited.len());
            }
            key = Key::resolve(
                &key.namespace,
                release.waiting().filter(|_| release.has_failed_predecessor())?.release.as_ref()?,
            );
        }
        None
    }

    /// The stages that the entry's `pipeline` must be among. In another calendar, they are known once it has a release.
    fn stages_meant_by<'c>(&self, entry: &RunAfter, calendar: Calendar<'c>) -> Option<&'c [Stage]>
    where
        'a: 'c,
    {
        if entry.namespace.is_none() && entry.calendar.is_none() {
            return Some(&calendar.spec.pipelines);
        }
        Some(self.view.stages_of(self.bound_release(self.binding(entry)?)?)).filter(|stages| !stages.is_empty())
    }

    /// A namespace that does not exist gets the same message, so that a tenant cannot probe for others.
    fn check_namespace_allows(&self, entry: &RunAfter) -> Gate {
        let (own, other) = (&self.series.calendar.namespace, self.namespace_of(entry.namespace.as_ref()));
        wait_if(!self.view.allows_run_after(other, own), || {
            Reason::PredecessorNotFound.because(format!(
                "namespace {other} does not exist, or does not let releases of {own} wait for its own: \
                 add {own} to its annotation {}",
                labels::ALLOW_RUN_AFTER
            ))
        })
    }

    fn check_predecessor(&self, entry: &RunAfter, calendar: Calendar, stage: &Stage) -> Gate {
        let binding = self.binding(entry);
        let bound = binding.and_then(|binding| self.bound_release(binding));
        let Some(other) = bound.filter(|other| other.phase() != Phase::Superseded) else {
            return self.check_without_predecessor(entry);
        };
        let awaited = self.awaited_stage(entry, other, calendar, stage);
        awaited.map(|stage| self.check_group_completed(other, stage)).transpose()?;
        let is_done = other.has_completed_own_stages(self.view.stages_of(other))
            && (awaited.is_none() || other.phase() == Phase::Completed)
            || awaited.is_some_and(|stage| other.execution().finished_stage_records(stage).is_some());
        let (id, what) = (
            self.reference_to(&other.key()),
            awaited.map_or("its stages".to_owned(), |stage| format!("stage {stage}")),
        );
        wait_if(!is_done && self.steps_to_a_failure(&id).is_some(), || {
            let fix = match other.overtaken_by() {
                Some(newer) => format!("remove it from runAfter, and add it again to follow {newer}"),
                None => "retry it, or remove it from runAfter".to_owned(),
            };
            Reason::PredecessorFailed.because(format!("release {id} will not complete {what}: {fix}")).on_release(&id)
        })?;
        wait_if(!is_done || binding.is_some_and(|binding| !binding.fixed), || {
            Reason::Predecessor.because(format!("release {id} has yet to complete {what}")).on_release(&id)
        })
    }

    /// For an entry that has no release. Open if the one that it had completed before it went, or it is optional. An
    /// optional entry still waits for the replacement of a superseded release, whose work was meant to come first.
    fn check_without_predecessor(&self, entry: &RunAfter) -> Gate {
        let binding = self.binding(entry);
        let has_unnumbered_release = self.candidates(entry).iter().any(|other| sequence(other).is_none());
        if binding.is_some_and(|binding| binding.completed) {
            return Ok(());
        }
        self.check_namespace_allows(entry)?;
        // Only an older release could replace one of this release's own name, so none ever will.
        let bound = binding.and_then(|binding| self.bound_release(binding));
        if let Some(own) = bound.filter(|it| SeriesKey::of(it) == self.series && !has_unnumbered_release) {
            let is_done = entry.pipeline.iter().any(|stage| own.execution().finished_stage_records(stage).is_some());
            return wait_if(!is_done && !entry.optional, || {
                let id = own.name_any();
                Reason::PredecessorNotFound.because(format!(
                    "release {id} was superseded: mark the entry optional, or remove it from runAfter"
                ))
            });
        }
        wait_if(has_unnumbered_release || bound.is_some() || !entry.optional, || predecessor_not_found(entry, binding))
    }

    /// A member can be `Completed` before the shared stages that follow its own. If `stage` is one of those, this waits
    /// for the member's group.
    fn check_group_completed(&self, other: &ReleaseEvent, stage: &str) -> Gate {
        let is_shared =
            self.view.stages_of(other).iter().any(|known| known.name == stage && other.is_shared_stage(known));
        let is_left_to_the_group =
            is_shared && other.phase() == Phase::Completed && other.execution().finished_stage_records(stage).is_none();
        let group = other
            .group_name()
            .filter(|_| is_left_to_the_group)
            .and_then(|name| self.view.group(&other.key().sibling(name)));
        let Some(group) = group.filter(|group| {
            group.phase() != Phase::Completed && group.execution().finished_stage_records(stage).is_none()
        }) else {
            return Ok(());
        };
        let about = format!("shared stage {stage} of group {}", group.name_any());
        wait_if(group.has_failed(), || {
            let id = self.reference_to(&other.key());
            Reason::PredecessorFailed
                .because(format!("{about} will not complete: retry it through release {id}"))
                .on_release(&id)
        })?;
        let awaited_member = group.status.as_ref().and_then(|status| status.waiting.as_ref()?.release.as_ref());
        let awaited_member = awaited_member.map(|name| self.reference_to(&other.key().sibling(name)));
        Err(Reason::Predecessor
            .because(format!("{about} has yet to complete"))
            .edit_waiting(|waiting| waiting.release = awaited_member))
    }

    /// The stage of `other` that `stage` waits for. `None` means all of the stages that `other` runs itself.
    fn awaited_stage<'s>(
        &self,
        entry: &'s RunAfter,
        other: &ReleaseEvent,
        calendar: Calendar<'s>,
        stage: &'s Stage,
    ) -> Option<&'s str> {
        if entry.lockstep {
            return Some(&stage.name);
        }
        let is_in_same_group = other.group_name().is_some()
            && CalendarRef::of(other) == self.series.calendar
            && other.group_name() == self.status.group.as_ref().map(|group| &group.name);
        if !is_in_same_group {
            return entry.pipeline.as_deref();
        }
        // The next shared stage waits for both members, so waiting for anything past it would deadlock. Only the
        // ordinary stages between the same two shared stages count.
        let mut blocks = calendar.spec.pipelines.split(|stage| stage.run_policy == RunPolicy::LeaderOnly);
        let block = blocks.find(|block| block.iter().any(|it| it.name == stage.name))?;
        let named = block.iter().find(|it| entry.pipeline.as_ref() == Some(&it.name));
        named.or(block.last()).map(|stage| stage.name.as_str())
    }

    fn reference_to(&self, release: &Key) -> String {
        release.reference_from(&self.series.calendar.namespace)
    }
}

fn predecessor_not_found(entry: &RunAfter, last: Option<&PredecessorBinding>) -> Blocked {
    let which = last.map(|binding| format!(" in place of {}", binding.release)).unwrap_or_default();
    let namespace = entry.namespace.iter().map(|namespace| format!(" in namespace {namespace}"));
    let place = String::from_iter(namespace.chain(entry.calendar.iter().map(|it| format!(" of calendar {it}"))));
    let name = &entry.name;
    let fix = match name.split_once('/') {
        Some((namespace, name)) => {
            format!("for one in another namespace, write name: {name} and namespace: {namespace}")
        }
        None if entry.optional && last.is_some() => "create it, or remove it from runAfter".to_owned(),
        None => "create it, or mark the entry optional".to_owned(),
    };
    Reason::PredecessorNotFound.because(format!("there is no release named {name}{place}{which}: {fix}"))
}

fn check_entry(entry: &RunAfter, stages: Option<&[Stage]>) -> Gate {
    let invalid = |why: String| Reason::InvalidRunAfter.because(format!("spec.runAfter entry {}: {why}", entry.name));
    offset(entry).map_err(invalid)?;
    match entry.pipeline.as_ref().zip(stages) {
        Some((stage, stages)) if stages.iter().all(|known| known.name != *stage) => {
            let hint = suggestion(stage, stages.iter().map(|known| &known.name));
            Err(invalid(format!("the calendar has no stage {stage}: correct pipeline{hint}")))
        }
        _ => Ok(()),
    }
}
