//! The parts of the status that tell users when they need an Amend.

use kube::ResourceExt;

use super::planner::ReleasePlanner;
use crate::api::names::abridge;
use crate::api::{Phase, Reason};
use crate::release::model::difference;
use crate::release::model::wait::Blocked;
use crate::runtime::conditions::MAX_MESSAGE;

/// Begins the advice at the end of a waiting message. The message is cut here for a release that does not exist yet,
/// and so cannot be amended.
pub const AMEND_ADVICE: &str = " (to change the release: ";

/// The waits that a change to the release's own params may end.
const ABOUT_PARAMS: [Reason; 7] = [
    Reason::ConditionError,
    Reason::InvalidParams,
    Reason::NoCluster,
    Reason::ResultTooLarge,
    Reason::TemplateError,
    Reason::ClusterNotFound,
    Reason::PolicyNotFound,
];

impl ReleasePlanner<'_> {
    /// Keeps `status.calendarChanged` up to date. Only a release that may yet run a stage depends on its calendar for
    /// this.
    pub(super) fn note_calendar_change(&mut self) {
        let execution = &self.plan.execution;
        let is_deployed = self.plan.phase == Phase::Completed && !execution.is_rolled_back();
        let Some(sealed) = execution.revision.as_ref().filter(|_| !is_deployed && self.status.overtaken_by.is_none())
        else {
            return self.status.calendar_changed = None;
        };
        let live = self.plan.current_calendar();
        let latest = match live.and_then(|live| {
            if live.definition.name == *sealed { Ok(live) } else { live.check_usable().map(|()| live) }
        }) {
            Err(Blocked::Undetermined) => return,
            latest => latest.ok().map(|calendar| calendar.definition),
        };
        let (name, known) = (latest.map(|latest| &latest.name), self.status.calendar_changed.as_ref());
        if name == Some(sealed) {
            self.status.calendar_changed = None;
        } else if known.is_none_or(|known| known.revision.as_ref() != name) {
            let current = self.calendar().ok().map(|calendar| calendar.definition);
            self.status.calendar_changed = current.map(|current| difference::calendar_change(current, latest));
        }
    }

    /// Adds the amend command to a wait that an Amend may end. A rollback gets no such advice, since no Amend changes
    /// it.
    pub(super) fn advise_amend(&self, blocked: Blocked) -> Blocked {
        let execution = &self.plan.execution;
        let is_about_params = blocked.is_any_of(&ABOUT_PARAMS);
        let is_about_the_calendar =
            execution.revision.is_some() && (is_about_params || blocked.is_any_of(&[Reason::RevisionNotFound]));
        if execution.has_work_left() || !self.release.is_ordinary() || !(is_about_params || is_about_the_calendar) {
            return blocked;
        }
        let stage = self.status.stage.as_ref().and_then(|name| self.calendar().ok()?.spec.stage(name));
        let is_shared = stage.is_some_and(|stage| self.release.is_shared_stage(stage));
        let name = self.status.leader.clone().filter(|_| is_shared).unwrap_or_else(|| self.release.name_any());
        let flags = match (is_about_params, is_about_the_calendar) {
            (true, true) => "-p NAME=VALUE, --unset NAME or --latest-calendar",
            (true, false) => "-p NAME=VALUE or --unset NAME",
            (false, _) => "--latest-calendar",
        };
        let advice = format!("{AMEND_ADVICE}`yardmaster release amend {name}`, with {flags})");
        blocked.edit_waiting(|waiting| {
            waiting.message = abridge(&waiting.message, MAX_MESSAGE.saturating_sub(advice.len())) + &advice;
        })
    }
}
