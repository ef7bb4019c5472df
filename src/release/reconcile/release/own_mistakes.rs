//! Telling a release's own mistakes from those of its calendar. A release with one of its own gives up its turn.

use super::planner::ReleasePlanner;
use crate::api::{Reason, ReleaseEvent};
use crate::release::model::calendar_ref::CalendarRef;
use crate::release::model::wait::Blocked;
use crate::release::run_spec::params::{ParamScope, WorkerChoice};
use crate::release::run_spec::placement_request::find_policy;

/// A release that waits for one of these before its first stage does not keep newer releases waiting. `Cycle` is not
/// among them: giving up the turn would break the cycle, which would then give the turn back.
const OWN_MISTAKES: [Reason; 6] = [
    Reason::ConditionError,
    Reason::InvalidParams,
    Reason::InvalidRunAfter,
    Reason::TemplateError,
    Reason::NoCluster,
    Reason::NoAuthor,
];

/// These count as a release's own mistakes only if its own param has the missing name. If the calendar has it, the next
/// release would wait for the same thing.
const NOT_FOUND: [Reason; 2] = [Reason::ClusterNotFound, Reason::PolicyNotFound];

impl ReleasePlanner<'_> {
    /// If the release waits for a mistake of its own before its first stage, sets `waiting.revision`. Newer releases
    /// use that to tell whether a calendar edit may have fixed the mistake since.
    pub(super) fn mark_own_mistake(&self, blocked: Blocked) -> Blocked {
        let stage = self.status.stage.as_ref().and_then(|name| self.calendar().ok()?.spec.stage(name));
        let is_a_mistake = blocked.is_any_of(&OWN_MISTAKES)
            || blocked.is_any_of(&NOT_FOUND)
                && stage.is_some_and(|it| self.chose_missing_target(self.release, &it.name));
        if self.plan.execution.has_started() || !is_a_mistake || stage.is_none_or(|it| self.release.is_shared_stage(it))
        {
            return blocked;
        }
        let calendar = self.calendar().ok().filter(|calendar| calendar.check_usable().is_ok());
        blocked.edit_waiting(|waiting| waiting.revision = calendar.map(|calendar| calendar.definition.name.clone()))
    }

    /// Whether an older release's status shows a mistake of its own, and nothing that could fix it has changed since.
    pub(super) fn still_needs_an_edit(&self, older: &ReleaseEvent) -> bool {
        let found_at_revision = older.waiting().and_then(|waiting| waiting.revision.as_ref());
        found_at_revision
            .is_some_and(|name| self.view.calendar_of(older).is_ok_and(|calendar| calendar.definition.name == *name))
            && older.status.as_ref().and_then(|status| status.observed_generation) == older.metadata.generation
            && (older.waiting().is_none_or(|wait| !NOT_FOUND.iter().any(|it| it.is(wait)))
                || older.status.iter().flat_map(|it| &it.stage).any(|stage| self.chose_missing_target(older, stage)))
    }

    /// Whether a param of the release's own chooses, for the stage, a worker or a policy that does not exist.
    fn chose_missing_target(&self, release: &ReleaseEvent, stage: &str) -> bool {
        let Ok(calendar) = self.view.calendar_of(release) else { return false };
        let Some(stage) = calendar.spec.stage(stage) else { return false };
        let is_its_own = |name: &String| release.params().iter().any(|param| param.value == *name);
        match ParamScope::new(calendar, release, release.time().unwrap_or(self.now), Vec::new())
            .choose_worker(stage, None)
        {
            Ok(WorkerChoice::Cluster { name, .. }) => is_its_own(&name) && self.view.worker_health(&name).is_none(),
            Ok(WorkerChoice::Policy(name)) => {
                is_its_own(&name)
                    && find_policy(self.view, &CalendarRef::of(release), &name)
                        .is_err_and(|it| it.is_any_of(&NOT_FOUND))
            }
            Err(_) => false,
        }
    }
}
