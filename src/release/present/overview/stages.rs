//! The state of each of a release's stages, and the workers that it ran on or will run on.

use std::collections::BTreeSet;

use super::definition::{VisibleDefinition, inherited_params};
use super::failures::failed_stages;
use crate::api::{
    ExecutionStatus, Phase, ReleaseCalendar, ReleaseEvent, RunRecord, SchedulingMode, Stage, StageGraph, StageState,
    Waiting,
};
use crate::release::model::worker_params::worker_setting;

pub struct StageView<'a> {
    pub name: &'a str,
    pub state: StageState,
    pub environment: Option<&'a str>,
    pub is_finally: bool,
    /// True for a stage with `verify`, which has no worker and no run.
    pub is_a_check: bool,
    /// True for a shared stage that the group has run without this release. `state` is then the group's.
    pub ran_without_it: bool,
    /// The stages that it needs directly.
    pub needs: Vec<&'a str>,
    /// Whether `needs` is anything but the stage before it.
    pub has_own_needs: bool,
    pub waiting: Option<&'a Waiting>,
    /// The workers that the stage ran on or is placed on, or else those that its params or its environment choose.
    pub clusters: Vec<String>,
    /// The stage's attempts and rollbacks, oldest first.
    pub records: Vec<&'a RunRecord>,
}

impl StageView<'_> {
    /// Whether the release has got past the stage.
    pub fn is_done(&self) -> bool {
        matches!(self.state, StageState::Completed | StageState::Skipped) && !self.ran_without_it
    }
}

/// The stages that ran and those that are still to come, each after those that it needs. The `finally` stages are last.
pub fn stages<'a>(release: &'a ReleaseEvent, calendar: Option<&'a ReleaseCalendar>) -> Vec<StageView<'a>> {
    let definition = VisibleDefinition::of(release, calendar);
    let graph = definition.map(VisibleDefinition::graph).unwrap_or_default();
    let names = stage_names(release, definition, &graph);
    let mut views = Vec::from_iter(names.into_iter().map(|name| stage_view(release, definition, name)));
    // A completed release will never run the stages that its group has left.
    views.retain(|it| release.phase() != Phase::Completed || it.is_finally || it.state != StageState::NotStarted);
    views.sort_by_key(|view| view.is_finally);
    let mut previous = None;
    for view in views.iter_mut().filter(|view| !view.is_finally) {
        let before = Vec::from_iter(previous.replace(view.name));
        let listed = release.stages().iter().find(|stage| stage.name == view.name).and_then(|it| it.needs.as_ref());
        view.needs = match (listed, definition.filter(|_| !graph.is_chain() && graph.position(view.name).is_some())) {
            (Some(needs), _) => needs.iter().map(String::as_str).collect(),
            (None, Some(definition)) => {
                graph.needs(view.name).filter_map(|it| Some(&*definition.stage(it)?.name)).collect()
            }
            (None, None) => before.clone(),
        };
        view.has_own_needs = view.needs != before;
    }
    views
}

/// Whether the stages run one after another, with no environments and no `finally` stages.
pub fn is_plain_chain(stages: &[StageView]) -> bool {
    stages.iter().all(|stage| !stage.has_own_needs && stage.environment.is_none() && !stage.is_finally)
}

fn stage_names<'a>(
    release: &'a ReleaseEvent,
    definition: Option<VisibleDefinition<'a>>,
    graph: &StageGraph,
) -> Vec<&'a str> {
    let ran = release.execution().pipeline_runs.iter().map(RunRecord::stage);
    let mut names: Vec<_> = match release.stages() {
        // The hub has yet to see the release, or an earlier version wrote its status.
        [] => {
            let planned = definition.into_iter().flat_map(|definition| {
                graph.names().filter_map(move |name| definition.stage(name)).chain(definition.finally)
            });
            ran.chain(shown_stage(release)).chain(planned.map(|stage| &*stage.name)).collect()
        }
        // An Amend may have removed a stage that ran.
        listed => {
            let removed = ran.filter(|name| listed.iter().all(|stage| stage.name != *name));
            removed.chain(listed.iter().map(|stage| &*stage.name)).collect()
        }
    };
    let mut seen = BTreeSet::new();
    names.retain(|name| seen.insert(*name));
    names
}

/// The view of one stage, without its needs.
fn stage_view<'a>(
    release: &'a ReleaseEvent,
    definition: Option<VisibleDefinition<'a>>,
    name: &'a str,
) -> StageView<'a> {
    let (execution, listed) = (release.execution(), release.stages().iter().find(|stage| stage.name == name));
    let records: Vec<_> = execution.pipeline_runs.iter().filter(|record| record.stage() == name).collect();
    let is_next = shown_stage(release) == Some(name) && !release.phase().is_finished();
    let in_group = listed.and_then(|it| it.state_in_group).filter(|_| release.phase() != Phase::Completed);
    let state = in_group.or(listed.map(|it| it.state));
    let state = state.unwrap_or_else(|| StageState::of(execution, release.phase(), name, is_next));
    let (environment, is_finally) = match (listed, records.last()) {
        (Some(listed), _) => (listed.environment.as_deref(), listed.finally),
        (None, Some(record)) => (record.environment.as_deref(), record.finally),
        (None, None) => (
            definition.and_then(|it| it.stage(name)?.environment.as_deref()),
            definition.is_some_and(|it| it.finally.iter().any(|stage| stage.name == name)),
        ),
    };
    let is_a_check = match listed {
        Some(listed) => listed.verify,
        None => definition.and_then(|it| it.stage(name)).is_some_and(|stage| stage.verify.is_some()),
    };
    let own_wait = release.stage_waits().find(|(stage, _)| *stage == name).map(|(_, wait)| wait);
    let waiting = own_wait.or(release.waiting().filter(|_| listed.is_none() && state == StageState::Waiting));
    let ran_on = records.iter().map(|record| record.cluster.clone()).filter(|name| !name.is_empty());
    let mut clusters: BTreeSet<_> = ran_on.collect();
    match state {
        _ if is_a_check => {}
        StageState::Waiting | StageState::NotStarted if is_shared(release, definition, name) => {}
        StageState::Waiting | StageState::NotStarted => {
            clusters.extend(next_run_clusters(release, definition, name, execution))
        }
        _ => clusters.extend(placed_clusters(execution, name)),
    }
    let clusters = Vec::from_iter(clusters);
    StageView {
        name,
        state,
        environment,
        is_finally,
        is_a_check,
        ran_without_it: in_group.is_some(),
        needs: Vec::new(),
        has_own_needs: false,
        waiting,
        clusters,
        records,
    }
}

fn shown_stage(release: &ReleaseEvent) -> Option<&str> {
    release.status.as_ref()?.stage.as_deref()
}

/// The stages that the release is at: those that run or wait side by side, or else `status.stage`.
pub fn current_stages(release: &ReleaseEvent) -> Vec<&str> {
    let under_way = release.stages().iter().filter(|it| matches!(it.state, StageState::Running | StageState::Waiting));
    match Vec::from_iter(under_way.map(|stage| &*stage.name)) {
        // Rollbacks run one at a time, however many are owed.
        several if several.len() > 1 && release.execution().rollbacks_owed.is_empty() => several,
        _ => Vec::from_iter(shown_stage(release)),
    }
}

/// The stages that a Skip could be meant for, if it names none. With `clusters`, it is for runs on those workers.
pub fn skippable_stages<'a>(release: &'a ReleaseEvent, clusters: &[String]) -> Vec<&'a str> {
    let execution = release.execution();
    let has_runs_there = |stage: &str| placed_clusters(execution, stage).iter().any(|it| clusters.contains(it));
    let mut found: Vec<_> = if release.phase().is_finished() {
        execution.unresolved_failures().map(RunRecord::stage).collect()
    } else {
        let is_open = |state| state == StageState::Waiting || state == StageState::Running && !clusters.is_empty();
        let open =
            release.stages().iter().filter(|it| !it.finally && (is_open(it.state) || execution.is_verifying(&it.name)));
        release.status.iter().flat_map(failed_stages).map(RunRecord::stage).chain(open.map(|it| &*it.name)).collect()
    };
    if found.iter().any(|stage| has_runs_there(stage)) {
        found.retain(|stage| has_runs_there(stage));
    }
    if found.is_empty() { Vec::from_iter(shown_stage(release)) } else { found }
}

/// Whether the release's group runs the stage, with the leader's params.
pub fn is_shared(release: &ReleaseEvent, definition: Option<VisibleDefinition>, stage: &str) -> bool {
    definition.and_then(|definition| definition.stage(stage)).is_some_and(|stage| release.is_shared_stage(stage))
}

/// Where a stage's next run would go, by the release's params and the stage's environment. Empty for the hub's default
/// worker. `execution` is the status of the release or group that runs the stage.
pub fn next_run_clusters(
    release: &ReleaseEvent,
    definition: Option<VisibleDefinition>,
    stage: &str,
    execution: &ExecutionStatus,
) -> Vec<String> {
    let inherited = inherited_params(release, definition);
    let params = Vec::from_iter(release.params().into_iter().chain(&inherited));
    // A `Single` placement may still name the last attempt's worker, which says nothing about the next.
    let has_several_runs = execution.placement(stage).is_some_and(|placement| placement.mode != SchedulingMode::Single);
    let unknown = Stage { name: stage.to_owned(), ..Stage::default() };
    let (defined, environments) =
        (definition.and_then(|it| it.stage(stage)).unwrap_or(&unknown), definition.map(|it| it.environments));
    let value_of = |name: &str| params.iter().find(|param| param.name == name).map(|param| param.value.as_str());
    match worker_setting(defined, environments.unwrap_or_default(), value_of) {
        _ if execution.started_rollout(stage).is_some() => placed_clusters(execution, stage),
        Some(chosen) if !chosen.is_policy => vec![chosen.name.to_owned()],
        Some(_) if has_several_runs => placed_clusters(execution, stage),
        chosen => Vec::from_iter(chosen.map(|policy| format!("policy {}", policy.name))),
    }
}

fn placed_clusters(execution: &ExecutionStatus, stage: &str) -> Vec<String> {
    execution
        .placement(stage)
        .into_iter()
        .flat_map(|it| &it.clusters)
        .map(|assignment| assignment.cluster.clone())
        .collect()
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;
    use crate::release::overview::Urgency;
    use crate::release::overview::examples::{calendar, release};

    #[test]
    fn a_releases_urgency_and_the_states_of_its_stages_follow_from_its_status() {
        use StageState as S;
        let run = |stage, status| json!({"pipeline": stage, "attempt": 1, "cluster": "eu", "status": status});
        let undo = |status| json!({"pipeline": "undo", "rollbackOf": "a", "attempt": 1, "status": status});
        let wait = |reason| json!({"stage": "a", "waiting": {"reason": reason, "message": ""}});
        let cases: [(Value, Urgency, [S; 2]); _] = [
            (Value::Null, Urgency::Waiting, [S::NotStarted, S::NotStarted]),
            (wait("ClusterNotReady"), Urgency::Stuck, [S::Waiting, S::NotStarted]),
            (wait("Approval"), Urgency::Approval, [S::Waiting, S::NotStarted]),
            (wait("CalendarClosed"), Urgency::Waiting, [S::Waiting, S::NotStarted]),
            (
                json!({"stage": "b", "pipelineRuns": [run("a", "Skipped"), run("b", "Running")]}),
                Urgency::Running,
                [S::Skipped, S::Running],
            ),
            (
                json!({"phase": "Failed", "pipelineRuns": [run("a", "Failed")]}),
                Urgency::Failed,
                [S::Failed, S::NotStarted],
            ),
            (
                json!({
                    "phase": "Failed", "overtakenBy": "x",
                    "pipelineRuns": [run("a", "Rollback"), undo("Completed")],
                }),
                Urgency::Finished,
                [S::RolledBack, S::NotStarted],
            ),
        ];
        let calendar = json!({"metadata": {}, "spec": {"pipelines": [{"name": "a"}, {"name": "b"}]}});
        let calendar = serde_json::from_value(calendar).unwrap();
        for (status, urgency, states) in cases {
            let release = json!({"metadata": {}, "spec": {"calendar": "shop"}, "status": status});
            let release = serde_json::from_value(release).unwrap();
            let found: Vec<_> = stages(&release, Some(&calendar)).iter().map(|stage| stage.state).collect();
            assert_eq!((Urgency::of(&release), found), (urgency, states.into()), "{status}");
        }
    }

    #[test]
    fn each_stage_has_its_own_wait_and_says_what_it_needs_unless_that_is_the_stage_before() {
        let release = release("build=Completed unit=Running scan=Waiting/Approval/1 deploy@prod !teardown");
        let calendar = calendar("build unit:build scan:build deploy@prod:unit,scan !teardown");
        let line = |it: &StageView| {
            let needs = if it.has_own_needs { it.needs.join(",") } else { "-".into() };
            format!("{} {needs} {}", it.name, it.waiting.map_or("-", |wait| &wait.reason))
        };
        let lines = |calendar| Vec::from_iter(stages(&release, calendar).iter().map(line));
        let expected = ["build - -", "unit - -", "scan build Approval", "deploy unit,scan -", "teardown - -"];
        assert_eq!(lines(Some(&calendar)), expected);
        assert_eq!(lines(None)[2..4], ["scan - Approval", "deploy - -"]);
        assert_eq!(current_stages(&release), ["unit", "scan"]);
    }

    #[test]
    fn a_skip_can_mean_any_stage_that_waits_or_has_failed_and_no_finally_stage() {
        let cases = [
            ("a=Running b=Waiting/Soaking", "b"),
            ("a=Waiting/Frozen b=Waiting/Soaking c", "a b"),
            ("a=Failed b=Running", "a"),
            ("Failed: a=Completed b=Failed !z=Waiting/Frozen", "b"),
            ("Cancelled: a=Cancelled b=Cancelled", "a b"),
        ];
        for (text, expected) in cases {
            assert_eq!(skippable_stages(&release(text), &[]).join(" "), expected, "{text}");
        }
    }
}
