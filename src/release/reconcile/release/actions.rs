//! Deciding each `ReleaseAction` once: the write that applies or refuses it also records it.

use kube::ResourceExt;

use super::planner::ReleasePlanner;
use crate::api::names::abridge;
use crate::api::{ActionRecord, ReleaseAction, ReleaseActionSpec, Stage, Verb};
use crate::release::actions::apply::apply_action;
use crate::release::actions::log::{check_room_to_apply, has_room_to_record, make_room_for_actions, record_action};
use crate::release::actions::next_stage::next_stage_for;
use crate::release::actions::refusal::Refusal;
use crate::release::execution::next_stages::ready_stages;
use crate::release::model::wait::{Blocked, name_list};
use crate::release::store::calendar::Calendar;
use crate::runtime::conditions::whole_seconds;
use crate::runtime::object::Object;

/// Limits on an action's record. The `ReleaseAction` itself keeps the whole reason, and every worker's name.
const MAX_REASON_LENGTH: usize = 256;
const MAX_CLUSTERS: usize = 8;

impl<'a> ReleasePlanner<'a> {
    /// Decides the oldest undecided action. Each plan decides at most one, so that the next action sees its effect.
    pub(super) fn decide_actions(&mut self) {
        let execution = &self.plan.execution;
        let can_decide = |action: &ReleaseAction| {
            action.spec.release_uid.as_ref().is_none_or(|uid| self.release.metadata.uid.as_ref() == Some(uid))
                && execution.action(action.metadata.uid.as_deref().unwrap_or_default()).is_none()
                && has_room_to_record(execution, action.spec.action)
        };
        match self.view.undecided_actions(&self.release.key()).into_iter().find(|action| can_decide(action)) {
            Some(action) => {
                let mut record = self.record_of(action);
                let decision = self.decide(&mut record, &action.spec);
                record_action(&mut self.plan, record, decision);
            }
            None => make_room_for_actions(&mut self.plan),
        }
    }

    /// Applies the action, refuses it, or forwards it to the release's group.
    fn decide(&mut self, action: &mut ActionRecord, spec: &ReleaseActionSpec) -> Result<(), Refusal> {
        check_room_to_apply(&self.plan.execution, action.action)?;
        self.check_takes_action(action.action)?;
        let is_its_group_cancelling = || self.joined_group().is_some_and(|group| group.execution().cancelling);
        match action.action {
            // The release is cancelled already. The record is for its group, which reads `force` from it.
            Verb::Cancel if spec.force && self.plan.is_settled() && is_its_group_cancelling() => return Ok(()),
            Verb::Cancel | Verb::Expedite => return apply_action(&mut self.plan, action, &spec.clusters, Vec::new()),
            Verb::Amend => return self.amend(action, spec),
            Verb::Unpin => return self.unpin(),
            Verb::Pause => return self.record_pause(action),
            Verb::Resume => return self.record_resume(),
            Verb::Rollback => {}
            _ => Refusal::unless(!self.plan.is_deleting, "it is being deleted")?,
        }
        let calendar = self.calendar()?;
        self.note_newer_entries(calendar);
        let mut next = ready_stages(&self.plan.execution, calendar.definition);
        if matches!(action.action, Verb::Approve | Verb::Reject) {
            self.put_waiting_stages_first(calendar, &mut next);
        }
        // A stage that ran may be named even if an Amend has since removed it.
        let has_run = |name: &&String| self.plan.execution.pipeline_runs.iter().any(|record| record.pipeline == **name);
        let named = action.stage.as_ref().filter(|name| calendar.spec.stage(name).is_some() || !has_run(name));
        let named = named.map(|name| calendar.spec.stage(name).ok_or_else(|| unknown_stage(calendar, name)));
        if let Some(stage) = self.shared_stage_concerned(action.action, named.transpose()?, next.first().copied()) {
            return self.forward_to_group(action, stage);
        }
        let awaits_approval = |(_, blocked): &(_, Blocked)| blocked.waiting().is_some_and(|wait| wait.digest.is_some());
        if !matches!(action.action, Verb::Approve | Verb::Reject) {
            self.check_has_turn(calendar)?;
        } else if let Some((stage, _)) =
            self.wait_shown_for_group().filter(|wait| awaits_approval(wait) && action.stage.is_none())
        {
            return self.forward_to_group(action, stage);
        }
        let next = next.into_iter().map(|stage| next_stage_for(self, action.action, calendar, stage)).collect();
        apply_action(&mut self.plan, action, &spec.clusters, next)
    }

    fn record_pause(&mut self, action: &ActionRecord) -> Result<(), Refusal> {
        Refusal::unless(
            self.release.spec.paused,
            "it is not paused, and a Pause only records who paused it: use `yardmaster release pause`",
        )?;
        self.status.pause_action = Some(action.uid.clone());
        Ok(())
    }

    /// The held label is not checked: its removal changes no generation, so no client can wait for the hub to see it.
    fn record_resume(&self) -> Result<(), Refusal> {
        Refusal::unless(
            !self.release.spec.paused,
            "it is still paused, and a Resume only records who resumed it: `yardmaster release resume` undoes \
             `yardmaster release pause`",
        )
    }

    /// Refuses what a release that goes back or is imported cannot do.
    fn check_takes_action(&self, verb: Verb) -> Result<(), Refusal> {
        let is_unpinned = self.plan.execution.go_back.as_ref().is_some_and(|go_back| go_back.unpinned);
        let why = match verb {
            Verb::Unpin | Verb::Pause | Verb::Resume => return Ok(()),
            _ if self.status.refusal.is_some() => "the hub did not accept it, so it runs nothing",
            _ if self.release.is_imported() => "it was imported, and runs nothing",
            _ if is_unpinned => "it was unpinned, and runs nothing more: go back again instead",
            Verb::Amend if self.release.goes_back() => {
                "it must run as the release that it goes back to did: create a new release"
            }
            _ => return Ok(()),
        };
        Err(Refusal::Because(why.to_owned()))
    }

    /// The first stage that asks for a gate's approval decides the digest. The status shows that of a stage that waits,
    /// so a stage that runs or has failed must not ask before it.
    fn put_waiting_stages_first(&self, calendar: Calendar<'a>, stages: &mut [&'a Stage]) {
        let (execution, startable) = (&self.plan.execution, self.startable_stages(calendar));
        stages.sort_by_key(|Stage { name, .. }| {
            let only_awaits_its_run = execution.has_open_attempt_at(name) && execution.placement(name).is_none();
            only_awaits_its_run || startable.iter().all(|stage| stage.name != *name)
        });
    }

    /// The shared stage that the action is for, if it is for one: the `named` stage, or else the `next`.
    fn shared_stage_concerned(
        &self,
        verb: Verb,
        named: Option<&'a Stage>,
        next: Option<&'a Stage>,
    ) -> Option<&'a Stage> {
        let execution = &self.plan.execution;
        let own_failure = execution.unresolved_failure().filter(|record| !record.shared);
        let is_for_the_release = match verb {
            Verb::Rollback => true,
            // The release itself may have been cancelled or rolled back while it was at a shared stage.
            Verb::Retry => {
                execution.is_rolled_back()
                    || self.plan.is_failed_or_cancelled()
                        && execution.unresolved_failure().is_none_or(|record| !record.shared)
            }
            _ => own_failure.is_some(),
        };
        named
            .or(next.filter(|_| !is_for_the_release))
            .filter(|stage| verb != Verb::Rollback && self.release.is_shared_stage(stage))
    }

    /// Notes the group in the action's record. The group's planner finds the action there, and decides it.
    fn forward_to_group(&self, action: &mut ActionRecord, stage: &Stage) -> Result<(), Refusal> {
        let group = self.joined_group().ok_or_else(|| {
            Refusal::Because(format!("stage {} is shared, and the release is in no group", stage.name))
        })?;
        action.stage = Some(stage.name.clone());
        (action.group, action.group_key) = (Some(group.name_any()), Some(group.run_key().to_owned()));
        Ok(())
    }

    pub(super) fn record_of(&self, action: &ReleaseAction) -> ActionRecord {
        ActionRecord {
            name: action.name_any(),
            uid: action.uid().unwrap_or_default(),
            action: action.spec.action,
            by: action.spec.by.clone(),
            via: action.spec.via,
            time: whole_seconds(self.now),
            stage: action.spec.stage.clone(),
            clusters: action.spec.clusters.iter().take(MAX_CLUSTERS).cloned().collect(),
            digest: action.spec.digest.clone(),
            reason: action.spec.reason.as_ref().map(|reason| abridge(reason, MAX_REASON_LENGTH)),
            force: action.spec.force,
            refused: None,
            group: None,
            group_key: None,
        }
    }
}

fn unknown_stage(calendar: Calendar, name: &str) -> Refusal {
    Refusal::Because(match calendar.spec.environment(name) {
        Some(_) => {
            let stages = name_list(calendar.spec.stages_in(name).map(|stage| stage.name.as_str()));
            format!("{name} is an environment: name one of its stages instead ({stages})")
        }
        None => format!("the release has no stage {name}"),
    })
}
