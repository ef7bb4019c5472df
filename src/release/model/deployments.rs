//! What releases have deployed on each worker, and so what a rollback returns to.
//!
//! What a release has deployed follows from its status. The series' `DeploymentRecord` keeps a copy for as long as a
//! rollback could need it, so the release may be deleted. Releases can be added to the record in any order, and more
//! than once, with the same result.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};

use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use kube::ResourceExt;

use super::series::SeriesKey;
use super::wait::{Because, Gate, wait_if};
use crate::api::{
    Deployment, DeploymentRecord, DeploymentRecordSpec, DeploymentTarget, ExecutionStatus, FORMAT, Reason,
    ReleaseEvent, ReleaseGroup, Results, RunRecord, RunStatus, StageGraph, bounded_names, results_size, results_within,
    stored_size,
};
use crate::runtime::object::Key;

/// The size limit of a `DeploymentRecord`, as JSON. By default, etcd takes 1.5 MiB.
const MAX_BYTES: usize = 1 << 20;

/// The bytes of JSON that a target or a param takes besides its strings.
const OVERHEAD: usize = 96;

/// A deployment that is rolled back everywhere stays in the record while it is among this many of the newest. Otherwise
/// a leader whose cache does not show the rollback yet could add it again.
const KEPT_WHEN_UNDONE: usize = 4;

/// The runs and rollbacks that completed with one release's params.
pub struct CompletedRuns<'a> {
    pub release: &'a ReleaseEvent,
    /// The status that records the runs: the release's own, or its group's.
    execution: &'a ExecutionStatus,
    group: Option<&'a ReleaseGroup>,
    /// Set if the release's stages do not all see the same results.
    graph: Option<&'a StageGraph>,
}

/// A stage on one worker or, if `cluster` is `None`, on any.
#[derive(Clone, Copy)]
pub struct StageTarget<'a> {
    pub stage: &'a str,
    pub cluster: Option<&'a str>,
}

/// The results that one stage got from others, as differences from those of the whole deployment.
#[derive(Default)]
struct InheritedResults {
    names: BTreeSet<String>,
    differing: Results,
    unseen: Vec<String>,
}

impl InheritedResults {
    /// A target's `results` and `unseen`, for one run of the stage.
    fn with_those_of(&self, run: &RunRecord, all: &Results) -> (Results, Vec<String>) {
        let own =
            run.results.iter().filter(|(name, value)| !self.names.contains(*name) && all.get(*name) != Some(value));
        let results = own.chain(&self.differing).map(|(name, value)| (name.clone(), value.clone()));
        let unseen = self.unseen.iter().filter(|name| !run.results.contains_key(*name));
        (results.collect(), bounded_names(unseen.cloned().collect()))
    }
}

impl StageTarget<'_> {
    pub fn covers(&self, target: &DeploymentTarget) -> bool {
        target.stage == self.stage && self.cluster.is_none_or(|cluster| target.cluster == cluster)
    }
}

impl<'a> CompletedRuns<'a> {
    /// The runs of the release's own stages.
    pub fn own(release: &'a ReleaseEvent) -> Self {
        Self { release, execution: release.execution(), group: None, graph: None }
    }

    /// The runs of shared stages that `group` made while `release` was its leader.
    pub fn shared(release: &'a ReleaseEvent, group: &'a ReleaseGroup) -> Self {
        Self { release, execution: group.execution(), group: Some(group), graph: None }
    }

    /// Has each target keep the results that its stage saw in the release's `graph`.
    pub fn in_graph(self, graph: Option<&'a StageGraph>) -> Self {
        Self { graph, ..self }
    }

    /// The series whose `DeploymentRecord` these runs go into. All shared stages of a calendar have one, with no name.
    pub fn series(&self) -> SeriesKey {
        let series = SeriesKey::of(self.release);
        if self.group.is_some() { SeriesKey { name: String::new(), ..series } } else { series }
    }

    /// How many there are. The count only grows, so it tells which of two views of a release is newer.
    pub fn count(&self) -> i64 {
        self.completed().filter(|record| record.is_rollback() || self.has_this_releases_params(record)).map(|_| 1).sum()
    }

    /// One deployment for each revision and set of params that is still deployed somewhere, newest first. If everything
    /// was rolled back, there is one without targets. If no stage completed, there is none.
    pub fn deployments(&self) -> Vec<Deployment> {
        let mut deployed = BTreeMap::new();
        for record in self.completed() {
            let stage_target = (record.stage(), &record.cluster);
            if record.is_rollback() {
                deployed.remove(&stage_target);
            } else if self.has_this_releases_params(record) {
                // Runs that share a worker may end in any order.
                let last: &mut &RunRecord = deployed.entry(stage_target).or_insert(record);
                if last.observed_end() <= record.observed_end() {
                    *last = record;
                }
            }
        }
        let Some(last) =
            self.completed().filter(|record| !record.is_rollback() && self.has_this_releases_params(record)).last()
        else {
            return Vec::new();
        };
        let (results, from_stage) = self.results();
        let (mut deployments, mut inherited_by_stage) = (BTreeMap::new(), BTreeMap::new());
        for record in deployed.values() {
            let deployment = deployments
                .entry(Reverse((record.amendment, &record.revision)))
                .or_insert_with(|| self.deployment(record, last, results.clone()));
            let inherited = inherited_by_stage
                .entry(record.stage())
                .or_insert_with(|| self.inherited_results(record.stage(), &results, &from_stage));
            let (own, unseen) = inherited.with_those_of(record, &results);
            let (stage, cluster) = (record.pipeline.clone(), record.cluster.clone());
            // Groups do not take turns: one may complete a stage before another does, and still end after it. So each
            // target of a shared stage has its own time.
            let time = record.observed_end().filter(|_| self.group.is_some()).cloned();
            deployment.targets.push(DeploymentTarget { stage, cluster, time, results: own, unseen });
        }
        match deployments.is_empty() {
            true => vec![self.deployment(last, last, Results::new())],
            false => deployments.into_values().collect(),
        }
    }

    fn deployment(&self, record: &RunRecord, last: &RunRecord, results: Results) -> Deployment {
        let status = self.release.status.as_ref();
        let first_seen = status.and_then(|status| status.first_seen.clone());
        // Releases take turns, so they deploy in the order in which they were first seen. Groups do not, so their
        // deployments are ordered by when they ended.
        let time = last.observed_end().filter(|_| self.group.is_some()).cloned().or(first_seen);
        let omitted = self.result_sources().flat_map(|record| &record.omitted_results).cloned();
        Deployment {
            release: self.release.name_any(),
            key: self.release.run_key().to_owned(),
            time: time.unwrap_or(Time(Default::default())),
            arrival: status.and_then(|status| status.arrival).unwrap_or(0),
            completed_runs: self.count(),
            revision: record.revision.clone(),
            params: self.release.params_of(record).into_iter().cloned().collect(),
            omitted: bounded_names(omitted.filter(|name| !results.contains_key(name)).collect()),
            results,
            targets: Vec::new(),
        }
    }

    /// The results as a later stage would see them, and for each name the stage that returned it.
    fn results(&self) -> (Results, BTreeMap<&'a String, &'a str>) {
        let leader_records =
            self.release.execution().done_records().filter(|record| self.group.is_some() && !record.shared);
        let (mut results, mut from_stage) = (Results::new(), BTreeMap::new());
        let mut records = Vec::from_iter(leader_records.chain(self.completed()).filter(|record| !record.is_rollback()));
        records
            .chunk_by_mut(|one, next| one.pipeline == next.pipeline)
            .for_each(|runs| runs.sort_by_key(|it| it.replica));
        for (record, (name, value)) in
            records.into_iter().flat_map(|it| it.results.iter().map(move |result| (it, result)))
        {
            from_stage.entry(name).or_insert(record.stage());
            results.entry(name.clone()).or_insert_with(|| value.clone());
        }
        (results, from_stage)
    }

    /// What a stage saw of the other stages' results. `all` and `from_stage` are what [`Self::results`] returns.
    fn inherited_results(&self, stage: &str, all: &Results, from_stage: &BTreeMap<&String, &str>) -> InheritedResults {
        let Some(graph) = self.graph else {
            let names = from_stage.iter().filter(|(_, from)| **from != stage).map(|(name, _)| (*name).clone());
            return InheritedResults { names: names.collect(), ..InheritedResults::default() };
        };
        let mut inherited = InheritedResults::default();
        // Of a stage's several runs, later stages see the first replica's, whichever was claimed first.
        let source = |ancestor| {
            let runs = self.result_sources().filter(|it| it.is_attempt_at(ancestor) && !it.results.is_empty());
            runs.min_by_key(|run| run.replica)
        };
        for (name, value) in graph.ancestors(stage).filter_map(source).flat_map(|record| &record.results) {
            if inherited.names.insert(name.clone()) && all.get(name) != Some(value) {
                inherited.differing.insert(name.clone(), value.clone());
            }
        }
        inherited.unseen = all.keys().filter(|name| !inherited.names.contains(*name)).cloned().collect();
        inherited
    }

    /// The completed runs and, with a graph, also the group's runs of shared stages, whose results later stages saw.
    fn result_sources(&self) -> impl Iterator<Item = &'a RunRecord> {
        let shared = self.execution.pipeline_runs.iter().filter(|record| record.shared && self.graph.is_some());
        self.completed().chain(shared.filter(|record| record.status == RunStatus::Completed))
    }

    fn completed(&self) -> impl Iterator<Item = &'a RunRecord> + use<'a> {
        let own = self.execution.pipeline_runs.iter().filter(|record| !record.shared && !record.finally);
        own.filter(|record| record.status == RunStatus::Completed)
    }

    fn has_this_releases_params(&self, record: &RunRecord) -> bool {
        self.group.is_none_or(|group| group.leader_of(record) == self.release.metadata.name.as_ref())
    }
}

/// The `stored` record with `runs` added. `None` if that changes nothing.
pub fn updated_record(stored: Option<&DeploymentRecord>, runs: &CompletedRuns) -> Option<DeploymentRecord> {
    let (known, key) = (stored.map_or(&[][..], |stored| &stored.spec.deployments), runs.release.run_key());
    if known.iter().any(|it| it.key == key && it.completed_runs >= runs.count()) {
        return None;
    }
    let others = known.iter().filter(|it| it.key != key).cloned();
    let mut deployments: Vec<_> = runs.deployments().into_iter().chain(others).collect();
    deployments.sort_by_key(|it| Reverse(sort_key(it)));
    keep_last_two_per_target(&mut deployments);
    fit_size_limit(&mut deployments);
    (deployments != known).then(|| edited_record(stored, &runs.series(), |spec| spec.deployments = deployments))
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
        own.all(|it| it.completed_runs <= runs.count())
    };
    let is_current = |it: &&Deployment| {
        let runs = all_runs.iter().find(|runs| runs.release.run_key() == it.key);
        !undone.contains(it.key.as_str()) && !runs.is_some_and(is_newer)
    };
    let sort_key_there = |it: &Deployment| {
        it.targets.iter().filter(|target| stage_target.covers(target)).map(|target| sort_key_at(it, target)).max()
    };
    let recorded =
        known.iter().filter(|it| is_there(it)).filter(is_current).min_by_key(|it| Reverse(sort_key_there(it))).cloned();
    let others = all_runs.iter().filter(|runs| !undone.contains(runs.release.run_key()) && is_newer(runs));
    let candidates = if all_runs.first().is_some_and(|runs| runs.group.is_some()) { usize::MAX } else { 1 };
    others
        .flat_map(CompletedRuns::deployments)
        .filter(is_there)
        .take(candidates)
        .chain(recorded)
        .max_by_key(sort_key_there)
}

fn sort_key(deployment: &Deployment) -> (jiff::Timestamp, i64) {
    (deployment.time.0, deployment.arrival)
}

fn sort_key_at(deployment: &Deployment, target: &DeploymentTarget) -> (jiff::Timestamp, i64) {
    (target.time.as_ref().unwrap_or(&deployment.time).0, deployment.arrival)
}

/// Keeps the current and the previous deployment of each stage and worker. That is enough, since only the newest
/// release of a series, or of an environment, can be rolled back.
fn keep_last_two_per_target(deployments: &mut Vec<Deployment>) {
    let mut newest = BTreeMap::<_, BTreeSet<_>>::new();
    for (position, deployment) in deployments.iter().enumerate() {
        for target in &deployment.targets {
            let stage_target = (target.stage.clone(), target.cluster.clone());
            newest.entry(stage_target).or_default().insert((Reverse(sort_key_at(deployment, target)), position));
        }
    }
    let mut position = 0;
    deployments.retain_mut(|deployment| {
        let is_undone = deployment.targets.is_empty();
        deployment.targets.retain(|target| {
            let newest = newest.get(&(target.stage.clone(), target.cluster.clone()));
            newest.into_iter().flatten().take(2).any(|(_, kept)| *kept == position)
        });
        if is_undone {
            (deployment.params, deployment.results, deployment.omitted, deployment.revision) = Default::default();
        }
        position += 1;
        !deployment.targets.is_empty() || is_undone && position <= KEPT_WHEN_UNDONE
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
        let rest = left.checked_sub(targets.sum::<usize>() + it.release.len() + 4 * OVERHEAD + 1024);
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
