//! How a release that goes back gets into its environment, ahead of all others.
//!
//! It first pins the environment in the `DeploymentRecord`. Entries are written to the same object, so no other release
//! can enter after that, and those that wait need not be superseded. That leaves the release that has entered already,
//! which it overtakes by compare-and-swap as soon as that has no run there.

use std::sync::Arc;

use kube::ResourceExt;

use super::planner::ReleasePlanner;
use super::turns::check_known_format;
use crate::api::{DeploymentOrder, EnvironmentState, OwnerKind, Reason, ReleaseEvent, Stage};
use crate::release::execution::choose_rollbacks::environment_of_rollback;
use crate::release::model::definition::Definition;
use crate::release::model::deployments::all_deployments;
use crate::release::model::series::Rank;
use crate::release::model::wait::{Because, Blocked, Gate, wait_if};
use crate::release::model::writes::{Precondition, Write};
use crate::release::store::calendar::Calendar;
use crate::runtime::object::Object;

impl<'a> ReleasePlanner<'a> {
    /// Makes the writes that let the release run in the environment, one in each plan, and passes when none is left.
    pub(super) fn enter_going_back(&mut self, calendar: Calendar<'a>, environment: &str) -> Gate {
        self.check_no_newer_goes_back(environment)?;
        if !self.plan.execution.is_inside(environment) {
            self.plan.execution.edit_environment(environment, |it| it.state = EnvironmentState::Ready);
        }
        let (stages, rank) = (Vec::from_iter(calendar.spec.stages_in(environment)), self.rank.clone());
        // Their pin is replaced only once they can run nothing more, so no release runs there without one.
        self.displace(environment, &stages, |other| goes_back_in(other, environment) && Rank::of(other) < rank)?;
        self.pin(environment, &stages)?;

        let entry = self.view.environment_entry(&self.series, environment).filter(|entry| entry.key != self.status.key);
        let view = self.view;
        self.displace(environment, &stages, |other| {
            other.execution().has_entered(environment)
                || entry.is_some_and(|entry| entry.key == other.run_key())
                || other.is_ordinary()
                    && has_stages_outside(view.sealed_definition_untracked(other), &stages, environment)
        })?;
        self.take_place_after_last_deployment(environment, &stages)?;
        self.record_entry(environment)
    }

    /// Closed while a newer release that goes back waits for this one, or has the pin.
    fn check_no_newer_goes_back(&self, environment: &str) -> Gate {
        let goes_first = |newer: &&Arc<ReleaseEvent>| {
            let waits_for_this = newer.stage_waits().any(|(_, wait)| wait.release == self.release.metadata.name);
            let has_the_pin = self.view.pins(&self.series).iter().any(|pin| pin.key == newer.run_key());
            goes_back_in(newer, environment) && (waits_for_this || has_the_pin)
        };
        self.view.newer(&self.series, &self.rank).find(goes_first).map_or(Ok(()), |newer| {
            Err(Reason::Pinned.because(format!(
                "release {} goes back in environment {environment} too, and is newer",
                newer.name_any()
            )))
        })
    }

    /// Overtakes the first of the `chosen` releases that could still run the stages. Passes once none is left.
    fn displace(&mut self, environment: &str, stages: &[&Stage], chosen: impl Fn(&ReleaseEvent) -> bool) -> Gate {
        let can_run =
            |it: &ReleaseEvent| it.overtaken_by().is_none() && it.execution().overtaker_in(environment).is_none();
        let mut others = self.view.not_overtaken_untracked(&self.series).filter(|it| it.key() != self.release.key());
        let Some(other) = others.find(|other| can_run(other) && chosen(other)) else { return Ok(()) };
        self.view.release(&other.key());
        check_known_format(other)?;
        // It was sealed before those stages were in the environment, so it takes turns whole.
        let is_whole = has_stages_outside(self.view.sealed_definition_untracked(other), stages, environment);
        let is_busy = if is_whole { other.execution().has_work_left() } else { has_work_in(other, environment) };
        wait_if(is_busy, || {
            self.wait_for(other, &format!("has a run or a rollback to finish in environment {environment}"))
        })?;

        let mut overtaken = other.status.clone().unwrap_or_default();
        match is_whole {
            true => (overtaken.overtaken_by, overtaken.calendar_changed) = (Some(self.release.name_any()), None),
            false => overtaken.execution.edit_environment(environment, |it| {
                (it.state, it.overtaken_by) = (EnvironmentState::Outside, Some(self.release.name_any()));
            }),
        }
        self.plan.effects.prerequisite_write = Some(Write::release(other.clone(), overtaken));
        Err(Reason::Turn
            .because(format!("taking the turn in environment {environment} from release {}", other.name_any())))
    }

    /// Stores `status.goBack.order`. Passes once it is stored, or the release has entered.
    fn take_place_after_last_deployment(&mut self, environment: &str, stages: &[&Stage]) -> Gate {
        let (record, own_key) = (self.view.deployment_record(&self.series).map(Arc::as_ref), &self.status.key);
        let entry = record.and_then(|record| record.entry(environment));
        if self.plan.execution.has_entered(environment) || entry.is_some_and(|entry| entry.key == *own_key) {
            return Ok(());
        }
        let deployments = all_deployments(record, self.view.series(&self.series).map(Arc::as_ref)).into_iter();
        let mut there =
            deployments.filter(|it| it.targets.iter().any(|target| stages.iter().any(|it| it.name == target.stage)));
        let last = there.next().map(|deployment| deployment.order).max(entry.map(|entry| entry.order.clone()));
        let order = Some(last.unwrap_or(DeploymentOrder::FIRST).going_back());

        // The cache of releases may lag behind the record.
        if let Some(entry) = entry {
            let key = self.release.key().sibling(&entry.release);
            let is_unseen = self.view.release(&key).is_none_or(|release| release.run_key() != entry.key);
            let gone = Precondition::OwnerIsGone(OwnerKind::Release, key, Some(entry.key.clone()));
            self.plan.effects.preconditions.extend(is_unseen.then_some(gone));
        }
        // The entry gets the stored order, and a stage beside this one may have changed the draft's already.
        let is_stored = self.release.execution().go_back.as_ref().is_some_and(|go_back| go_back.order == order);
        self.plan.execution.go_back.iter_mut().for_each(|go_back| go_back.order.clone_from(&order));
        wait_if(!is_stored, || Blocked::Undetermined)
    }
}

fn goes_back_in(release: &ReleaseEvent, environment: &str) -> bool {
    release.spec.go_back.as_ref().is_some_and(|go_back| go_back.environment == environment)
}

fn has_stages_outside(definition: Option<&Definition>, stages: &[&Stage], environment: &str) -> bool {
    let mut namesakes = stages.iter().filter_map(|stage| definition?.spec.stage(&stage.name));
    namesakes.any(|stage| !stage.is_in(environment))
}

/// Whether the release has a run there, or owes a rollback or a `finally` stage there.
fn has_work_in(release: &ReleaseEvent, environment: &str) -> bool {
    let execution = release.execution();
    let is_there =
        |stage: &String| release.status.as_ref().and_then(|it| it.environment_of(stage)) == Some(environment);
    execution.open_attempts().any(|record| record.is_in(environment))
        || execution
            .rollbacks_owed
            .iter()
            .filter_map(|it| environment_of_rollback(execution, it))
            .any(|it| it == environment)
        || execution.has_entered(environment) && execution.finally_owed().iter().any(is_there)
}
