//! What one release did in each environment, going by its own status alone.

use std::collections::{BTreeMap, BTreeSet};

use jiff::Timestamp;
use kube::ResourceExt;
use serde::Serialize;

use super::commit_time::commit_time;
use crate::api::{
    DeploymentOrder, Phase, ReleaseEvent, ReleaseEventStatus, RunRecord, RunStatus, StageState, Verb,
    VerificationState, as_count,
};

/// One release name in one environment.
#[derive(Clone, Debug, Default, Eq, Ord, PartialEq, PartialOrd, Serialize)]
pub struct Target {
    pub namespace: String,
    pub name: String,
    pub calendar: String,
    /// `None` for a calendar without environments.
    pub environment: Option<String>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Outcome {
    pub order: DeploymentOrder,
    /// The release's `status.key`.
    pub key: String,
    /// The release's object name.
    pub release: String,
    pub goes_back_to: Option<String>,
    /// The commit time, or else the release's creation.
    pub lead_time_start: Timestamp,
    /// Whether any run may have changed the environment.
    pub has_run: bool,
    /// When a run of a stage last ended there.
    pub last_run_end: Option<Timestamp>,
    /// When the environment's stages were first all done.
    pub deployed: Option<Timestamp>,
    /// When they were last all done. This differs after a rollback and a Retry.
    pub last_deployed: Option<Timestamp>,
    pub failed: Option<Timestamp>,
    /// When the release's own rollback or Retry ended that failure.
    pub restored: Option<Timestamp>,
    /// Whether the last thing that it did there was a rollback that completed.
    pub is_undone: bool,
}

/// Where the release may deploy. An import, and a release that the hub has yet to plan, deploy nowhere.
pub fn targets_of(release: &ReleaseEvent) -> Vec<Target> {
    let Some(status) = release.status.as_ref().filter(|_| !release.is_imported()) else { return Vec::new() };
    let of_stages = status.stages.iter().map(|stage| stage.environment.as_ref());
    let of_records = status.execution.pipeline_runs.iter().map(|record| record.environment.as_ref());
    let mut environments = BTreeSet::from_iter(of_stages.chain(of_records));
    // Beside environments, a stage that is in none deploys nothing.
    if environments.len() > 1 {
        environments.remove(&None);
    }
    let target = |environment: Option<&String>| Target {
        namespace: release.namespace().unwrap_or_default(),
        name: status.release_name.clone(),
        calendar: release.spec.calendar.clone(),
        environment: environment.cloned(),
    };
    environments.into_iter().map(target).collect()
}

/// An outcome for each environment that the release has entered.
pub fn outcomes_of(release: &ReleaseEvent) -> Vec<(Target, Outcome)> {
    let with_outcome = |target: Target| {
        let outcome = outcome_in(release, target.environment.as_deref())?;
        Some((target, outcome))
    };
    targets_of(release).into_iter().filter_map(with_outcome).collect()
}

fn outcome_in(release: &ReleaseEvent, environment: Option<&str>) -> Option<Outcome> {
    let status = release.status.as_ref()?;
    let records = status.execution.pipeline_runs.iter();
    let records = Vec::from_iter(records.filter(|it| !it.finally && it.environment.as_deref() == environment));
    let runs = records.iter().filter(|record| !record.is_rollback() && record.may_have_run());
    let has_run = runs.clone().next().is_some();
    if !has_run && !environment.is_some_and(|name| status.execution.has_entered(name)) {
        return None;
    }
    let stages = stages_in(status, environment, &records);
    let (deployments, rollbacks) = (deployments(status, &stages, &records), rollbacks(status, &stages, &records));
    let failure = first_failure(status, &records, &deployments).filter(|_| has_run);
    let mended = deployments.iter().chain(&rollbacks).filter(|it| failure.is_some_and(|at| it.position >= at.position));
    Some(Outcome {
        order: release.deployment_order(),
        key: release.run_key().to_owned(),
        release: release.name_any(),
        goes_back_to: status.execution.go_back.as_ref().map(|go_back| go_back.release.clone()),
        lead_time_start: commit_time(release).ok().flatten().or(release.created())?,
        has_run,
        last_run_end: runs.filter_map(|record| end_of(record)).max(),
        deployed: deployments.first().map(|it| it.time),
        last_deployed: deployments.last().map(|it| it.time),
        failed: failure.map(|it| it.time),
        restored: mended.map(|it| it.time).min(),
        is_undone: rollbacks.last().is_some_and(|it| it.position + 1 == records.len()),
    })
}

/// A time, and the record that it belongs to. Whole seconds are too coarse to tell what came first.
#[derive(Clone, Copy)]
struct Moment {
    position: usize,
    time: Timestamp,
}

fn end_of(record: &RunRecord) -> Option<Timestamp> {
    record.observed_end().map(|time| time.0)
}

/// A status of format 1 lists no stages. Its records name them all only if it has completed.
fn stages_in<'a>(
    status: &'a ReleaseEventStatus,
    environment: Option<&str>,
    records: &[&'a RunRecord],
) -> BTreeSet<&'a str> {
    if status.stages.is_empty() && status.phase == Phase::Completed {
        return records.iter().map(|record| record.stage()).collect();
    }
    let stages = status.stages.iter().filter(|stage| !stage.finally && stage.environment.as_deref() == environment);
    stages.map(|stage| stage.name.as_str()).collect()
}

/// Each time that all the stages came to be done, with at least one run that completed.
fn deployments(status: &ReleaseEventStatus, stages: &BTreeSet<&str>, records: &[&RunRecord]) -> Vec<Moment> {
    let (mut done, mut found) = (BTreeMap::<&str, BTreeMap<Option<i32>, &RunRecord>>::new(), Vec::new());
    for (position, &record) in records.iter().enumerate() {
        let replicas = done.entry(record.stage()).or_default();
        if record.is_rollback() {
            replicas.retain(|replica, run| replica.is_some() && run.cluster != record.cluster);
            continue;
        }
        replicas.retain(|replica, _| replica.is_some() && record.replica.is_some() && *replica != record.replica);
        if !record.counts_as_done() || record.awaits_its_checks() {
            continue;
        }
        replicas.insert(record.replica, record);
        let is_done = |stage: &&str| {
            let needed = |run: &&RunRecord| run.replicas.map_or(1, as_count);
            done.get(stage).is_some_and(|runs| runs.values().next().is_some_and(|run| runs.len() >= needed(run)))
        };
        let current = || done.values().flat_map(BTreeMap::values);
        let has_deployed = || current().any(|run| run.status == RunStatus::Completed && run.may_have_run());
        if !stages.is_empty() && stages.iter().all(is_done) && has_deployed() {
            let ends = current().filter_map(|run| end_of(run).max(end_of_wave_checks(status, run)));
            found.extend(ends.max().map(|time| Moment { position, time }));
        }
    }
    found
}

/// The checks after a wave leave no record if they pass.
fn end_of_wave_checks(status: &ReleaseEventStatus, run: &RunRecord) -> Option<Timestamp> {
    let round = status.execution.verification(run.stage()).filter(|_| run.replica.is_some())?;
    round.sample_time.as_ref().filter(|_| round.state == VerificationState::Passed).map(|time| time.0)
}

/// Each time that the rollbacks in a row had all completed.
fn rollbacks(status: &ReleaseEventStatus, stages: &BTreeSet<&str>, records: &[&RunRecord]) -> Vec<Moment> {
    let owes_more = status.execution.rollbacks_owed.iter().any(|owed| stages.contains(owed.stage.as_str()));
    let (mut found, mut passed) = (Vec::new(), 0);
    for in_a_row in records.chunk_by(|one, next| one.is_rollback() == next.is_rollback()) {
        passed += in_a_row.len();
        let last_tries = BTreeMap::from_iter(in_a_row.iter().map(|it| ((it.stage(), &it.cluster), *it)));
        let have_completed = last_tries.values().all(|it| it.is_rollback() && it.status == RunStatus::Completed);
        if have_completed && !(owes_more && passed == records.len()) {
            let end = last_tries.values().filter_map(|record| end_of(record)).max();
            found.extend(end.map(|time| Moment { position: passed - 1, time }));
        }
    }
    found
}

/// The first stage that failed for good, or the first rollback that a person asked for. Such a rollback says that the
/// release has been bad since it was deployed.
fn first_failure(status: &ReleaseEventStatus, records: &[&RunRecord], deployments: &[Moment]) -> Option<Moment> {
    records.iter().enumerate().find_map(|(position, record)| {
        let (before, from_here) = records.split_at_checked(position)?;
        let time = if record.is_rollback() {
            was_asked_for(status, record).then_some(())?;
            let deployed = deployments.iter().rfind(|it| it.position < position).map(|it| it.time);
            deployed.or_else(|| before.iter().filter_map(|earlier| end_of(earlier)).max())?
        } else {
            has_failed_for_good(status, record, from_here.get(1..)?).then(|| end_of(record))??
        };
        Some(Moment { position, time })
    })
}

/// An attempt that the stage's own `retries` repeated is no failure, and nor is one that never reached its worker.
fn has_failed_for_good(status: &ReleaseEventStatus, record: &RunRecord, later: &[&RunRecord]) -> bool {
    let has_failed = record.is_failed_or_cancelled() && !record.was_cancelled() && !record.tolerated;
    if !has_failed || !(record.may_have_run() || record.is_check()) {
        return false;
    }
    match later.iter().find(|it| it.is_attempt_at(record.stage()) && it.replica == record.replica) {
        _ if record.status == RunStatus::Rollback => true,
        // A Retry marks every earlier failure as `resumed`, even one that `retries` had got past.
        Some(next) => record.resumed && was_resumed_between(status, record, next),
        None => {
            let has_stopped =
                status.stages.iter().any(|it| it.name == record.pipeline && it.state == StageState::Failed);
            record.resumed || has_stopped || status.phase.is_finished()
        }
    }
}

fn was_resumed_between(status: &ReleaseEventStatus, failed: &RunRecord, next: &RunRecord) -> bool {
    // The end of an attempt is rounded up, and the time of an action down.
    let from = end_of(failed).map_or(i64::MIN, |end| end.as_second() - 1);
    let until = end_of(next).map_or(i64::MAX, Timestamp::as_second);
    let mut accepted = status.execution.actions.iter().filter(|action| action.refused.is_none());
    accepted.any(|it| matches!(it.action, Verb::Retry | Verb::Skip) && (from..=until).contains(&it.time.0.as_second()))
}

/// After a Rollback, only a Retry or a Skip can lead to a rollback that nobody asked for.
fn was_asked_for(status: &ReleaseEventStatus, rollback: &RunRecord) -> bool {
    let end = end_of(rollback).unwrap_or(Timestamp::MAX);
    let mut before = status.execution.actions.iter().filter(|action| action.refused.is_none() && action.time.0 <= end);
    let last = before.rfind(|action| matches!(action.action, Verb::Rollback | Verb::Retry | Verb::Skip));
    last.is_some_and(|action| action.action == Verb::Rollback)
}
