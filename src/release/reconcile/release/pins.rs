//! Pins: after a release has gone back in an environment, no other of its name runs there until an Unpin.

use std::sync::Arc;

use kube::ResourceExt;

use super::planner::ReleasePlanner;
use crate::api::{Pin, Reason, Stage, Verb};
use crate::release::actions::refusal::Refusal;
use crate::release::execution::previous::require_current_deployment_record;
use crate::release::model::deployments::{check_record_format, edited_record};
use crate::release::model::wait::{Because, Blocked, Gate};
use crate::release::model::writes::{Precondition, Write};
use crate::runtime::object::Object;

impl ReleasePlanner<'_> {
    /// Closed while a pin holds the stage. A release that goes back replaces the pin instead.
    pub(super) fn check_not_pinned(&self, stage: &Stage) -> Gate {
        let holds = |pin: &&Pin| stage.is_in(&pin.environment) || pin.stages.contains(&stage.name);
        let Some(pin) = self.view.pins(&self.series).iter().find(holds).filter(|_| !self.release.goes_back()) else {
            return Ok(());
        };
        let (namespace, name, environment) = (&self.series.calendar.namespace, &self.series.name, &pin.environment);
        Err(Reason::Pinned.because(format!(
            "{}: to let releases in again, run `yardmaster release unpin -n {namespace} {name} \
             --environment {environment}`",
            pin.summary()
        )))
    }

    /// Writes the release's pin into the `DeploymentRecord`, by compare-and-swap. Passes once it is there.
    pub(super) fn pin(&mut self, environment: &str, stages: &[&Stage]) -> Gate {
        if self.has_a_pin() {
            return Ok(());
        }
        let (key, stored) =
            (self.series.deployment_record_key(), self.view.deployment_record(&self.series).map(Arc::as_ref));
        check_record_format(stored, &key)?;
        let action = self.plan.execution.applied_actions(Verb::GoBack).next().ok_or(Blocked::Undetermined)?;
        let pin = Pin {
            environment: environment.to_owned(),
            stages: stages.iter().map(|stage| stage.name.clone()).collect(),
            release: self.release.name_any(),
            key: self.status.key.clone(),
            version: self.status.version.clone(),
            by: action.by.clone(),
            reason: action.reason.clone(),
            time: action.time.clone(),
        };
        let record = edited_record(stored, &self.series, |spec| {
            spec.pins.retain(|earlier| earlier.environment != environment);
            spec.pins.push(pin);
        });
        // A former leader may see the record without the pin before it sees that the release was unpinned.
        self.plan.effects.preconditions.push(Precondition::ReleaseVersion(self.release.key(), self.release.version()));
        self.plan.effects.prerequisite_write = Some(Write::DeploymentRecord(Box::new(record)));
        Err(Reason::Sealing.because(format!(
            "pinning environment {environment} in DeploymentRecord {key}; if this lasts, the Event WriteFailed says why"
        )))
    }

    /// Applies an Unpin, after which the release runs nothing more. The action's own planner then removes the pin. So
    /// the releases that enter next need not overtake this one, which may be newer than they are.
    pub(super) fn unpin(&mut self) -> Result<(), Refusal> {
        require_current_deployment_record(&mut self.plan);
        Refusal::unless(self.has_a_pin(), "it pins no environment: `yardmaster status` shows which release does")?;
        Refusal::unless(self.plan.is_settled(), "it is still going back: wait for that, or cancel it first")?;
        self.plan.execution.go_back.iter_mut().for_each(|go_back| go_back.unpinned = true);
        Ok(())
    }

    fn has_a_pin(&self) -> bool {
        self.view.pins(&self.series).iter().any(|pin| pin.key == self.status.key)
    }
}
