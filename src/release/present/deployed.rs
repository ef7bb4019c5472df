//! Which version of one name is where, according to its `DeploymentRecord` and the releases that it does not have yet.

use std::collections::{BTreeMap, BTreeSet};

use jiff::Timestamp;
use serde::Serialize;

use crate::api::names::short_version;
use crate::api::{
    DEFAULT_VERSION_PARAM, DeployedStage, Deployment, DeploymentRecord, DeploymentTarget, ReleaseCalendarSpec,
    ReleaseEvent, TargetState,
};
use crate::release::model::deployments::{ListedTarget, all_deployments, restored_by_first, targets_newest_first};

/// What one stage last left on one worker.
#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct Deployed {
    /// `None` for a stage that is in no environment.
    pub environment: Option<String>,
    pub stage: String,
    /// Empty for an import that names no worker.
    pub worker: String,
    /// The release's object name. It may have been deleted.
    pub release: String,
    /// The release's `status.key`.
    pub key: String,
    pub version: Option<String>,
    /// When the run ended or, after a rollback, the rollback.
    pub since: Option<Timestamp>,
    /// False if the release's run or rollback failed there. The worker may then have any version, or parts of two.
    pub certain: bool,
}

/// What each worker has, in the order of environment, stage and worker. `releases` are those of the record's calendar
/// and name. `calendar` is their current calendar, if it can be read.
///
/// In an environment, only the stages that deploy are listed: those with a rollback or, if it has none, all.
pub fn what_is_deployed<'a>(
    record: Option<&DeploymentRecord>,
    releases: impl IntoIterator<Item = &'a ReleaseEvent>,
    calendar: Option<&ReleaseCalendarSpec>,
) -> Vec<Deployed> {
    let mut deployments = all_deployments(record, releases);
    deployments.iter_mut().for_each(list_missing_stages);
    let targets = targets_newest_first(&deployments);
    let mut current = Vec::from_iter(last_runs(&targets).filter_map(|last| resolve(targets.get(last..)?, calendar)));
    current.retain(|it| it.deploys(calendar));
    // A stage that a newer release had no need of, such as a migration, says nothing of the version.
    let newer =
        BTreeMap::from_iter(current.iter().filter_map(|it| Some(((it.environment?, it.position), it.deployment))));
    current.retain(|it| {
        let in_its_environment =
            it.environment.into_iter().flat_map(|name| newer.range((name, 0)..(name, it.position)));
        in_its_environment.into_iter().all(|(_, newer)| {
            stage_of(newer, &it.stage.name).map_or_else(|| outlasts(it.stage, newer, calendar), |it| !it.not_needed)
        })
    });
    let mut all = Vec::from_iter(current.iter().map(|it| it.describe(calendar)));
    all.sort_by(|one, other| {
        (&one.environment, &one.stage, &one.worker).cmp(&(&other.environment, &other.stage, &other.worker))
    });
    all
}

/// An earlier version of the hub recorded only the targets.
fn list_missing_stages(deployment: &mut Deployment) {
    for target in &deployment.targets {
        if deployment.stages.iter().all(|stage| stage.name != target.stage) {
            deployment.stages.push(DeployedStage { name: target.stage.clone(), ..DeployedStage::default() });
        }
    }
}

/// The index of the last thing that ran on each stage and worker.
fn last_runs(targets: &[ListedTarget]) -> impl Iterator<Item = usize> {
    let (mut seen, mut replaced_everywhere) = (BTreeSet::new(), BTreeMap::new());
    targets.iter().enumerate().filter_map(move |(index, ListedTarget { deployment, target, .. })| {
        let is_elsewhere = replaced_everywhere.get(&target.stage).is_some_and(|newer| *newer != &deployment.key)
            || target.cluster.is_empty() && seen.iter().any(|(stage, _)| *stage == &target.stage);
        if stage_of(deployment, &target.stage).is_some_and(|stage| stage.any_worker) {
            replaced_everywhere.entry(&target.stage).or_insert(&deployment.key);
        }
        (seen.insert((&target.stage, &target.cluster)) && !is_elsewhere).then_some(index)
    })
}

/// One stage on one worker, and the deployment that it has now.
struct Current<'a> {
    position: usize,
    deployment: &'a Deployment,
    /// The stage as the last release to run it had it.
    stage: &'a DeployedStage,
    environment: Option<&'a str>,
    target: &'a DeploymentTarget,
}

/// What the first of `targets` has left. After a rollback, that is what it returned to. `None` if there was nothing.
fn resolve<'a>(targets: &[ListedTarget<'a>], calendar: Option<&'a ReleaseCalendarSpec>) -> Option<Current<'a>> {
    let last = *targets.first()?;
    let (target, stage) = (last.target, stage_of(last.deployment, &last.target.stage)?);
    let ListedTarget { position, deployment, .. } = match target.state {
        TargetState::RolledBack => restored_by_first(targets)?,
        _ => last,
    };
    Some(Current { position, deployment, stage, environment: environment_of(stage, calendar), target })
}

impl Current<'_> {
    fn deploys(&self, calendar: Option<&ReleaseCalendarSpec>) -> bool {
        let mut stages = self.deployment.stages.iter().filter(|it| environment_of(it, calendar) == self.environment);
        self.environment.is_none()
            || self.stage.has_rollback
            || stages.all(|it| !it.has_rollback || it.not_needed && self.deployment.order.go_backs > 0)
    }

    fn describe(&self, calendar: Option<&ReleaseCalendarSpec>) -> Deployed {
        let Self { deployment, stage, target, .. } = self;
        // A release that finished under an earlier version of the hub has no version on record.
        let param = |name: &str| {
            let found = deployment.params.iter().find(|it| it.name == name && !it.value.is_empty());
            found.map(|param| short_version(&param.value))
        };
        let version = match calendar {
            Some(calendar) => param(calendar.version_param()).or(deployment.version.clone()),
            None => deployment.version.clone().or_else(|| param(DEFAULT_VERSION_PARAM)),
        };
        Deployed {
            environment: self.environment.map(str::to_owned),
            stage: stage.name.clone(),
            worker: target.cluster.clone(),
            release: deployment.release.clone(),
            key: deployment.key.clone(),
            version,
            since: stage.time.as_ref().map(|time| time.0),
            certain: matches!(target.state, TargetState::Deployed | TargetState::RolledBack),
        }
    }
}

/// Whether a stage that the `newer` deployment lacks still counts. It does if that went back to before the stage.
fn outlasts(stage: &DeployedStage, newer: &Deployment, calendar: Option<&ReleaseCalendarSpec>) -> bool {
    newer.order.go_backs > 0
        && calendar.is_none_or(|calendar| calendar.pipelines.iter().any(|it| it.name == stage.name))
}

fn stage_of<'a>(deployment: &'a Deployment, name: &str) -> Option<&'a DeployedStage> {
    deployment.stages.iter().find(|stage| stage.name == name)
}

/// The environment that the stage ran in or, if the calendar has none of that name now, the one that it is in now.
fn environment_of<'a>(stage: &'a DeployedStage, calendar: Option<&'a ReleaseCalendarSpec>) -> Option<&'a str> {
    match (stage.environment.as_deref(), calendar) {
        (name, None) => name,
        (Some(name), Some(calendar)) if calendar.environment(name).is_some() => Some(name),
        (_, Some(calendar)) => calendar.pipelines.iter().find(|it| it.name == stage.name)?.environment.as_deref(),
    }
}

#[cfg(test)]
mod tests;
