//! What releases have deployed on each worker, and so what a rollback returns to.
//!
//! What a release has deployed follows from its status. The series' `DeploymentRecord` keeps a copy for as long as a
//! rollback could need it, so the release may be deleted. Releases can be added to the record in any order, and more
//! than once, and rollbacks return to the same deployments.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};

use super::completed_runs::CompletedRuns;
use super::series::SeriesKey;
use super::wait::{Because, Gate, wait_if};
use crate::api::{
    Deployment, DeploymentOrder, DeploymentRecord, DeploymentRecordSpec, DeploymentTarget, FORMAT, Reason,
    ReleaseEvent, TargetState, bounded_names, results_size, results_within, stored_size,
};
use crate::runtime::object::Key;

/// The size limit of a `DeploymentRecord`, as JSON. By default, etcd takes 1.5 MiB.
const MAX_BYTES: usize = 1 << 20;

/// The bytes of JSON that a target or a param takes besides its strings.
const OVERHEAD: usize = 96;

/// A deployment that is rolled back everywhere stays in the record while it is among this many of the newest. Otherwise
/// a leader whose cache does not show the rollback yet could add it again.
const KEPT_WHEN_UNDONE: usize = 4;

/// A stage on one worker or, if `cluster` is `None`, on any.
#[derive(Clone, Copy)]
pub struct StageTarget<'a> {
    pub stage: &'a str,
    pub cluster: Option<&'a str>,
}

impl StageTarget<'_> {
    /// Whether a rollback here may return to `target`.
    pub fn covers(&self, target: &DeploymentTarget) -> bool {
        let is_there = self.cluster.is_none_or(|cluster| target.cluster == cluster || target.cluster.is_empty());
        target.stage == self.stage && is_there && target.state.can_be_restored()
    }
}

/// The `stored` record with `runs` added. `None` if that changes nothing.
///
/// `is_outdated` says whether another release's entry may have been undone since it was written.
pub fn updated_record(
    stored: Option<&DeploymentRecord>,
    runs: &CompletedRuns,
    is_outdated: impl Fn(&Deployment) -> bool,
) -> Option<DeploymentRecord> {
    let (known, key) = (stored.map_or(&[][..], |stored| &stored.spec.deployments), runs.release.run_key());
    if known.iter().any(|it| it.key == key && progress_of(it) >= runs.progress()) {
        return None;
    }
    let mut others = Vec::from_iter(known.iter().filter(|it| it.key != key).cloned());
    others.iter_mut().for_each(|other| runs.mark_what_the_group_has_undone(other));
    let outdated = BTreeSet::from_iter(others.iter().filter(|it| is_outdated(it)).map(|it| it.key.clone()));
    let mut deployments: Vec<_> = runs.deployments().into_iter().chain(others).collect();
    deployments.sort_by_key(|it| Reverse(it.order.clone()));
    keep_needed_targets(&mut deployments, &outdated);
    fit_size_limit(&mut deployments);
    (deployments != known).then(|| edited_record(stored, &runs.series(), |spec| spec.deployments = deployments))
}

/// Every deployment in the `stored` record and of the `releases` of its series, newest first. For each release, the
/// newer of the two counts.
pub fn all_deployments<'a>(
    stored: Option<&DeploymentRecord>,
    releases: impl IntoIterator<Item = &'a ReleaseEvent>,
) -> Vec<Deployment> {
    let mut by_release = BTreeMap::<_, Vec<_>>::new();
    for deployment in stored.iter().flat_map(|stored| &stored.spec.deployments) {
        by_release.entry(deployment.key.clone()).or_default().push(deployment.clone());
    }
    for runs in releases.into_iter().map(CompletedRuns::own) {
        let known = by_release.entry(runs.release.run_key().to_owned()).or_default();
        if known.iter().all(|it| progress_of(it) < runs.progress()) {
            *known = runs.deployments();
        }
    }
    let mut all = Vec::from_iter(by_release.into_values().flatten());
    all.sort_by_key(|it| Reverse(it.order.clone()));
    all
}

/// See [`CompletedRuns::progress`].
pub fn progress_of(deployment: &Deployment) -> (i32, i64) {
    (deployment.round, deployment.completed_runs)
}

/// The series' record, or a new one, after `edit`.
pub fn edited_record(
    stored: Option<&DeploymentRecord>,
    series: &SeriesKey,
    edit: impl FnOnce(&mut DeploymentRecordSpec),
) -> DeploymentRecord {
    let mut record = stored.cloned().unwrap_or_else(|| {
        let key = series.deployment_record_key();
        let (calendar, release_name) = (series.calendar.name(), series.name.clone());
        let mut record =
            DeploymentRecord::new(&key.name, DeploymentRecordSpec { calendar, release_name, ..Default::default() });
        record.metadata.namespace = Some(key.namespace.clone());
        record
    });
    record.spec.format = FORMAT;
    edit(&mut record.spec);
    record
}

/// The newest deployment on `stage_target`, leaving out the releases whose `status.key` is in `undone`.
///
/// `all_runs` come from the cached releases, newest first. For each release, they may be newer or older than what the
/// `stored` record says, and the newer of the two counts.
pub fn previous_deployment(
    stored: Option<&DeploymentRecord>,
    all_runs: &[CompletedRuns],
    undone: &BTreeSet<&str>,
    stage_target: StageTarget,
) -> Option<Deployment> {
    let known = stored.map_or(&[][..], |stored| &stored.spec.deployments);
    let is_there = |it: &Deployment| it.targets.iter().any(|target| stage_target.covers(target));
    let is_newer = |runs: &CompletedRuns| {
        let mut own = known.iter().filter(|it| it.key == runs.release.run_key());
        own.all(|it| progress_of(it) <= runs.progress())
    };
    let is_current = |it: &&Deployment| {
        let runs = all_runs.iter().find(|runs| runs.release.run_key() == it.key);
        !undone.contains(it.key.as_str()) && !runs.is_some_and(is_newer)
    };
    let are_in_order = all_runs.iter().all(|runs| runs.deploy_in_order_of_creation(stage_target.stage));
    let needed = if are_in_order { 1 } else { usize::MAX };
    let others = all_runs.iter().filter(|runs| !undone.contains(runs.release.run_key()) && is_newer(runs));
    let cached = others.flat_map(CompletedRuns::deployments).filter(is_there).take(needed);
    let mut candidates = Vec::from_iter(known.iter().filter(|it| is_there(it)).filter(is_current).cloned());
    for recorded in &mut candidates {
        all_runs.iter().for_each(|runs| runs.mark_what_the_group_has_undone(recorded));
    }
    candidates.extend(cached);
    let last = targets_newest_first(&candidates).into_iter().find(|it| stage_target.covers(it.target));
    last.map(|last| last.deployment.clone())
}

/// A target, with the deployment that it belongs to and that deployment's position in its list.
#[derive(Clone, Copy)]
pub struct ListedTarget<'a> {
    pub position: usize,
    pub deployment: &'a Deployment,
    pub target: &'a DeploymentTarget,
}

/// The targets of all `deployments`. For each stage, the last to run comes first.
///
/// Releases that take turns deploy in their own order, which no clock can upset. A stage that has run without a turn goes
/// by when each of its runs ended.
pub fn targets_newest_first(deployments: &[Deployment]) -> Vec<ListedTarget<'_>> {
    let mut all = Vec::from_iter(deployments.iter().enumerate().flat_map(|(position, deployment)| {
        deployment.targets.iter().map(move |target| ListedTarget { position, deployment, target })
    }));
    let stages_without_turns =
        BTreeSet::from_iter(all.iter().filter(|it| it.target.time.is_some()).map(|it| &it.target.stage));
    all.sort_by_cached_key(|ListedTarget { deployment, target, .. }| {
        let order = &deployment.order;
        let goes_by_its_end = stages_without_turns.contains(&target.stage) && *order != DeploymentOrder::FIRST;
        let end = || deployment.stages.iter().find(|it| goes_by_its_end && it.name == target.stage)?.time.as_ref();
        Reverse(DeploymentOrder { time: target.time.as_ref().or_else(end).unwrap_or(&order.time).clone(), ..*order })
    });
    all
}

/// What the first of `targets`, which was rolled back, returned to. `None` if there was nothing.
pub fn restored_by_first<'a>(targets: &[ListedTarget<'a>]) -> Option<ListedTarget<'a>> {
    let (ListedTarget { deployment, target, .. }, earlier) = targets.split_first()?;
    let is_on_any_worker = deployment.stages.iter().any(|it| it.name == target.stage && it.any_worker);
    let there = StageTarget { stage: &target.stage, cluster: (!is_on_any_worker).then_some(&target.cluster) };
    earlier.iter().find(|it| it.deployment.key != deployment.key && there.covers(it.target)).copied()
}

/// For each stage and worker: the last run, what its rollback returned to, and the last two that a rollback could
/// return to. That is enough, since only the newest release of a series, or of an environment, can be rolled back.
/// Each is given as its deployment's position, its stage and its worker.
///
/// The releases with the `outdated` keys may have been undone since they were recorded, so they are not among the two.
fn needed_targets(deployments: &[Deployment], outdated: &BTreeSet<String>) -> BTreeSet<(usize, String, String)> {
    let (targets, mut needed, mut restorable) = (targets_newest_first(deployments), Vec::new(), BTreeMap::new());
    for (index, listed) in targets.iter().enumerate() {
        let (place, state) = ((&listed.target.stage, &listed.target.cluster), listed.target.state);
        let is_last = !restorable.contains_key(&place);
        let count = restorable.entry(place).or_insert(0);
        needed.extend((is_last || state.can_be_restored() && *count < 2).then_some(*listed));
        *count += usize::from(state.can_be_restored() && !outdated.contains(&listed.deployment.key));
        if is_last && state == TargetState::RolledBack {
            needed.extend(targets.get(index..).and_then(restored_by_first));
        }
    }
    needed.into_iter().map(|it| (it.position, it.target.stage.clone(), it.target.cluster.clone())).collect()
}

/// Drops the targets that are not needed, and the deployments that then have none.
fn keep_needed_targets(deployments: &mut Vec<Deployment>, outdated: &BTreeSet<String>) {
    let needed = needed_targets(deployments, outdated);
    // Only those that stay count, or adding one that is dropped at once could push out another, to be added again.
    let (mut position, mut kept_so_far) = (0, 0);
    deployments.retain_mut(|deployment| {
        let can_be_restored = |it: &Deployment| it.targets.iter().any(|target| target.state.can_be_restored());
        let is_undone = !can_be_restored(deployment);
        deployment.targets.retain(|it| needed.contains(&(position, it.stage.clone(), it.cluster.clone())));
        if !can_be_restored(deployment) {
            (deployment.params, deployment.results, deployment.omitted, deployment.revision) = Default::default();
        }
        position += 1;
        let stays = !deployment.targets.is_empty() || is_undone && kept_so_far < KEPT_WHEN_UNDONE;
        kept_so_far += usize::from(stays);
        stays
    });
}

/// Cuts the list, which is newest first, down to [`MAX_BYTES`]. The oldest deployments lose their values first, and
/// list the names in `omitted`. If there are too many even without values, the oldest are dropped.
fn fit_size_limit(deployments: &mut Vec<Deployment>) {
    let mut left = MAX_BYTES;
    deployments.retain(|it| {
        let unseen = |target: &DeploymentTarget| target.unseen.iter().map(|name| stored_size(name)).sum::<usize>();
        let targets =
            it.targets.iter().map(|target| target.stage.len() + target.cluster.len() + unseen(target) + OVERHEAD);
        // Half of the limit is reserved for params and results. A list of omitted names takes at most 1 KiB.
        let summary = stored_size(&serde_json::json!([it.release, it.version, it.stages]).to_string());
        let rest = left.checked_sub(targets.sum::<usize>() + summary + 4 * OVERHEAD + 1024);
        rest.filter(|rest| *rest >= MAX_BYTES / 2).map(|rest| left = rest).is_some()
    });
    for Deployment { params, results, omitted, targets, .. } in deployments {
        params.retain(|param| {
            let rest = left.checked_sub(stored_size(&param.name) + stored_size(&param.value) + OVERHEAD);
            omitted.extend(rest.is_none().then(|| param.name.clone()));
            rest.map(|rest| left = rest).is_some()
        });
        for results in targets.iter_mut().map(|target| &mut target.results).chain([results]) {
            let (kept, names) = results_within(results, left);
            left -= results_size(&kept);
            *results = kept;
            omitted.extend(names);
        }
        *omitted = bounded_names(Vec::from_iter(BTreeSet::from_iter(std::mem::take(omitted))));
    }
}

/// Closed if a later version wrote the record with this `key`, which this hub must then not use.
pub fn check_record_format(stored: Option<&DeploymentRecord>, key: &Key) -> Gate {
    wait_if(stored.is_some_and(DeploymentRecord::is_from_a_later_version), || {
        Reason::LaterVersion.because(format!("a later version wrote DeploymentRecord {key}: upgrade the hub"))
    })
}

#[cfg(test)]
mod tests;
