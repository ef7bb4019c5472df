//! What one release has deployed, according to its status.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};

use kube::ResourceExt;

use super::series::SeriesKey;
use crate::api::{
    DEFAULT_VERSION_PARAM, DeployedStage, Deployment, DeploymentOrder, DeploymentTarget, ExecutionStatus, ReleaseEvent,
    ReleaseGroup, Results, RunRecord, RunStatus, SchedulingMode, StageGraph, TargetState, bounded_names,
};

/// A stage's name, and a worker's.
type Target<'a> = (&'a str, &'a str);

/// The runs and rollbacks that have ended with one release's params.
pub struct CompletedRuns<'a> {
    pub release: &'a ReleaseEvent,
    /// The status that records the runs: the release's own, or its group's.
    execution: &'a ExecutionStatus,
    group: Option<&'a ReleaseGroup>,
    /// Set if the release's stages do not all see the same results.
    graph: Option<&'a StageGraph>,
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

    pub fn are_shared(&self) -> bool {
        self.group.is_some()
    }

    /// How many there are.
    pub fn count(&self) -> i64 {
        self.ended().map(|_| 1).sum()
    }

    /// This only grows, so it tells which of two views of a release is newer. The count alone does not, since a
    /// Rollback may drop records to make room.
    pub fn progress(&self) -> (i32, i64) {
        (self.execution.round, self.count())
    }

    /// False for a group's runs, for an import, for a release that goes back, and for a stage that took no turn.
    pub fn deploy_in_order_of_creation(&self, stage: &str) -> bool {
        let took_no_turn = self.test_for_runs_without_a_turn();
        let is_out_of_turn = |record: &RunRecord| record.stage() == stage && took_no_turn(record);
        self.group.is_none() && self.release.is_ordinary() && !self.ended().any(is_out_of_turn)
    }

    /// Groups take no turns, and releases take none outside their environments. So an older one may run last.
    fn test_for_runs_without_a_turn(&self) -> impl Fn(&RunRecord) -> bool {
        let has_environments = self.release.stages().iter().any(|it| it.environment.is_some())
            || self.execution.pipeline_runs.iter().any(|it| it.environment.is_some());
        move |record| self.group.is_some() || has_environments && record.environment.is_none() && !record.is_imported()
    }

    /// One deployment for each revision and set of params that has the last word on some target, newest first.
    pub fn deployments(&self) -> Vec<Deployment> {
        let ((results, from_stage), took_no_turn) = (self.results(), self.test_for_runs_without_a_turn());
        let (mut deployments, mut inherited_by_stage) = (BTreeMap::new(), BTreeMap::new());
        for ((stage, cluster), (record, state)) in self.targets() {
            let deployment = deployments
                .entry(Reverse((record.amendment, &record.revision)))
                .or_insert_with(|| self.deployment(record, results.clone()));
            let inherited =
                inherited_by_stage.entry(stage).or_insert_with(|| self.inherited_results(stage, &results, &from_stage));
            let (own, unseen) =
                if state.can_be_restored() { inherited.with_those_of(record, &results) } else { Default::default() };
            let (stage, cluster) = (stage.to_owned(), cluster.to_owned());
            let time = record.observed_end().filter(|_| took_no_turn(record)).cloned();
            deployment.targets.push(DeploymentTarget { stage, cluster, state, time, results: own, unseen });
        }
        deployments.into_values().collect()
    }

    /// Corrects the `recorded` deployment of an earlier leader of the group, which may be deleted and unable to do so.
    pub fn mark_what_the_group_has_undone(&self, recorded: &mut Deployment) {
        let undone = self.group.map(|group| targets_undone_by(group, recorded)).unwrap_or_default();
        for (_, target) in recorded.targets.iter_mut().enumerate().filter(|(index, _)| undone.contains(index)) {
            (target.state, target.results, target.unseen) = (TargetState::RolledBack, Results::new(), Vec::new());
        }
    }

    /// How each stage ended on each worker, with the run that completed there or else the last that failed.
    fn targets(&self) -> BTreeMap<Target<'a>, (&'a RunRecord, TargetState)> {
        let (mut targets, mut failures) = (BTreeMap::<Target, (&RunRecord, _)>::new(), Vec::<&RunRecord>::new());
        let target_of = |record: &'a RunRecord| (record.stage(), record.cluster.as_str());
        for record in self.ended() {
            let (target, has_completed) = (target_of(record), has_completed(record));
            let known = targets.get(&target).copied().filter(|(_, state)| *state == TargetState::Deployed);
            let entry = match (record.is_rollback(), has_completed, known) {
                (true, true, _) => (targets.get(&target).map_or(record, |(run, _)| run), TargetState::RolledBack),
                // Runs that share a worker may end in any order.
                (_, _, Some(known)) if !has_completed || known.0.observed_end() > record.observed_end() => known,
                (_, true, _) => (record, TargetState::Deployed),
                (_, false, _) => (record, TargetState::Failed),
            };
            targets.insert(target, entry);
            if has_completed {
                failures.retain(|failure| !self.makes_up_for(record, failure));
            } else {
                failures.push(record);
            }
        }
        let in_doubt = BTreeSet::from_iter(failures.into_iter().map(target_of));
        // A failure that was made up for on another worker leaves nothing in doubt.
        targets.retain(|target, (_, state)| *state != TargetState::Failed || in_doubt.contains(target));
        for (_, (_, state)) in targets.iter_mut().filter(|(target, _)| in_doubt.contains(*target)) {
            *state = if *state == TargetState::Deployed { TargetState::PartlyDeployed } else { TargetState::Failed };
        }
        targets
    }

    /// Whether it is known again what the earlier `failure` left behind, now that `completed` has run.
    fn makes_up_for(&self, completed: &RunRecord, failure: &RunRecord) -> bool {
        let is_same_work = !completed.is_rollback() && !failure.is_rollback() && completed.replica == failure.replica;
        let is_whole = completed.is_rollback() || failure.is_rollback() || completed.replica.is_none();
        completed.stage() == failure.stage()
            && match completed.cluster == failure.cluster {
                true => is_same_work || is_whole,
                false => is_same_work && self.runs_on_any_worker(completed.stage()),
            }
    }

    fn runs_on_any_worker(&self, stage: &str) -> bool {
        let is_imported_anywhere = |it: &RunRecord| it.is_imported() && it.pipeline == stage && it.cluster.is_empty();
        self.execution.placement(stage).is_some_and(|placement| placement.mode != SchedulingMode::Duplicate)
            || self.release.is_imported() && self.execution.pipeline_runs.iter().any(is_imported_anywhere)
    }

    /// The stages that the status lists, and any other that has run.
    fn stages(&self) -> Vec<DeployedStage> {
        let listed = self.release.stages().iter().filter(|it| self.group.is_none() && !it.finally && !it.verify);
        let mut stages = Vec::from_iter(listed.map(|it| DeployedStage {
            name: it.name.clone(),
            environment: it.environment.clone(),
            has_rollback: it.has_rollback,
            not_needed: self.execution.current_attempts(&it.name).values().any(|record| record.was_not_needed()),
            ..DeployedStage::default()
        }));
        for record in self.ended() {
            if stages.iter().all(|stage| stage.name != record.stage()) {
                let (name, environment) = (record.stage().to_owned(), record.environment.clone());
                stages.push(DeployedStage { name, environment, ..DeployedStage::default() });
            }
            for stage in stages.iter_mut().filter(|stage| stage.name == record.stage()) {
                stage.time = stage.time.take().max(record.observed_end().cloned());
            }
        }
        stages.iter_mut().for_each(|stage| stage.any_worker = self.runs_on_any_worker(&stage.name));
        stages
    }

    fn deployment(&self, record: &RunRecord, results: Results) -> Deployment {
        let mut order = self.release.deployment_order();
        // Groups do not take turns, so their deployments are ordered by when they ended.
        if let Some(end) = self.group.and_then(|_| self.ended().filter(|it| !it.is_rollback()).last()?.observed_end()) {
            order = DeploymentOrder { time: end.clone(), ..order };
        }
        let omitted = self.result_sources().flat_map(|record| &record.omitted_results).cloned();
        Deployment {
            release: self.release.name_any(),
            key: self.release.run_key().to_owned(),
            version: self.release.version_for(Some(record), DEFAULT_VERSION_PARAM),
            order,
            round: self.execution.round,
            completed_runs: self.count(),
            revision: record.revision.clone(),
            params: self.release.params_of(record).into_iter().cloned().collect(),
            omitted: bounded_names(omitted.filter(|name| !results.contains_key(name)).collect()),
            results,
            stages: self.stages(),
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

    /// The release's own runs that completed, here or elsewhere.
    fn completed(&self) -> impl Iterator<Item = &'a RunRecord> + use<'a> {
        let own = self.execution.pipeline_runs.iter().filter(|record| !record.shared && !record.finally);
        own.filter(|record| record.status == RunStatus::Completed || record.completed_elsewhere())
    }

    /// The runs and rollbacks that have ended, and may have changed their workers.
    fn ended(&self) -> impl Iterator<Item = &'a RunRecord> {
        ended_in(self.execution).filter(|it| it.is_rollback() || self.has_this_releases_params(it))
    }

    fn has_this_releases_params(&self, record: &RunRecord) -> bool {
        self.group.is_none_or(|group| group.leader_of(record) == self.release.metadata.name.as_ref())
    }
}

/// The indexes of the targets that `group` has rolled back since its member's deployment was `recorded`.
pub fn targets_undone_by(group: &ReleaseGroup, recorded: &Deployment) -> BTreeSet<usize> {
    if !group.has_member(&recorded.key) {
        return BTreeSet::new();
    }
    let execution = group.execution();
    let is_led = |it: &RunRecord| it.leader.as_ref().is_none_or(|leader| *leader == recorded.release);
    let ended = || ended_in(execution).filter(|it| it.is_rollback() || is_led(it));
    let is_stale = (execution.round, ended().map(|_| 1).sum()) < (recorded.round, recorded.completed_runs);
    // A group also lists a release that left just as it closed, and that may have led another group.
    let has_led = ended().any(|it| !it.is_rollback());
    if is_stale || !has_led {
        return BTreeSet::new();
    }
    let is_undone = |target: &DeploymentTarget| {
        let is_there = |it: &&RunRecord| it.stage() == target.stage && it.cluster == target.cluster;
        let last = ended().filter(is_there).rfind(|it| has_completed(it));
        target.state.can_be_restored() && last.is_some_and(RunRecord::is_rollback)
    };
    recorded.targets.iter().enumerate().filter(|(_, target)| is_undone(target)).map(|(index, _)| index).collect()
}

/// The runs and rollbacks that have ended, and may have changed their workers, whoever led them.
fn ended_in(execution: &ExecutionStatus) -> impl DoubleEndedIterator<Item = &RunRecord> {
    let own = execution.pipeline_runs.iter().filter(|it| !it.shared && !it.finally && it.status.has_ended());
    own.filter(|it| has_completed(it) || it.may_have_run())
}

fn has_completed(record: &RunRecord) -> bool {
    record.status == RunStatus::Completed && !record.is_check() || record.is_imported()
}
