//! Accepting a release that goes back: only one that the hub has made for a GoBack action ever runs.

use std::sync::Arc;

use kube::ResourceExt;

use super::planner::ReleasePlanner;
use crate::api::{ActionPhase, ReleaseAction, ReleaseEventSpec, Verb};
use crate::release::actions::log::record_action;
use crate::release::actions::refusal::{Refusal, refusal_for_sealing};
use crate::release::execution::draft::Progress;
use crate::release::execution::seal::store_revision;
use crate::release::model::wait::Blocked;
use crate::release::model::writes::Precondition;
use crate::release::reconcile::going_back::{Origin, release_key_for};
use crate::runtime::conditions::whole_seconds;
use crate::runtime::object::{Key, Object};

const NOT_THE_HUBS: &str = "the hub did not create it for a GoBack action: use `yardmaster release rollback --to`";

impl<'a> ReleasePlanner<'a> {
    /// Seals the release with what the old one ran with, and records the action. Both are in one write.
    pub(super) fn accept_going_back(&mut self) -> Result<Progress, Blocked> {
        let (key, own) = (self.action_key(), self.release.key());
        let action = self.view.action(&key);
        let is_for_this = |it: &&Arc<ReleaseAction>| {
            it.spec.action == Verb::GoBack && it.status.is_none() && release_key_for(it) == own
        };
        let Some(action) = action.filter(is_for_this) else {
            self.plan.effects.preconditions.extend(action.is_none().then_some(Precondition::NoActionCalled(key)));
            return Ok(self.refuse(NOT_THE_HUBS));
        };
        match self.take_over_from_old_release(action) {
            Ok(()) => {
                let record = self.record_of(action);
                self.plan.effects.preconditions.push(Precondition::ActionIsUnanswered(key, record.uid.clone()));
                record_action(&mut self.plan, record, Ok(()));
                Err(Blocked::Undetermined)
            }
            Err(Refusal::NotYet) => Err(Blocked::Undetermined),
            Err(Refusal::Because(why)) => Ok(self.refuse(&why)),
        }
    }

    fn take_over_from_old_release(&mut self, action: &ReleaseAction) -> Result<(), Refusal> {
        let origin = Origin::load(self.view, action, &mut self.plan.requester())?;
        let spec = ReleaseEventSpec { paused: false, ..self.release.spec.clone() };
        Refusal::unless(
            spec == origin.spec_for(action),
            "its spec is not that of the release that it goes back to: try again",
        )?;
        for revision in origin.followers.iter().chain([&origin.revision]) {
            let stored = store_revision(&mut self.plan, &revision.name_any(), || ((**revision).clone(), None));
            stored.map_err(|blocked| refusal_for_sealing(&self.plan, blocked))?;
        }
        self.status.time = spec.time.map(|time| whole_seconds(time.0)).or(self.status.time.take());
        let execution = &mut self.plan.execution;
        (execution.revision, execution.go_back) = (Some(origin.revision.name_any()), Some(origin.status));
        execution.pipeline_runs = origin.records;
        Ok(())
    }

    /// Returns `Some` unless the GoBack's own status says that it was applied. While it has none, the hub would create
    /// the release again if that were deleted.
    pub(super) fn await_go_back_action(&mut self) -> Option<Result<Progress, Blocked>> {
        let execution = &self.plan.execution;
        let record = execution.applied_actions(Verb::GoBack).next().filter(|_| !execution.has_started())?;
        match &self.view.action(&self.action_key()).filter(|action| action.first_uid() == record.uid)?.status {
            None => Some(Err(Blocked::Undetermined)),
            Some(status) => (status.phase == ActionPhase::Refused).then(|| Ok(self.refuse(&status.message))),
        }
    }

    fn action_key(&self) -> Key {
        self.release.key().sibling(self.release.spec.go_back.as_ref().map_or("", |go_back| &go_back.action))
    }
}
