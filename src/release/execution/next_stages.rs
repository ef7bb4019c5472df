//! Which stages a release is at, and which of those it may start.

use std::collections::BTreeSet;

use super::failures::StageFailure;
use crate::api::{EnvironmentState, EnvironmentStatus, ExecutionStatus, Stage};
use crate::release::model::definition::Definition;

/// The stages that are not done, and whose ancestors are. A stage in an environment also needs all that the
/// environment's other stages need from outside it.
pub fn ready_stages<'d>(execution: &ExecutionStatus, definition: &'d Definition) -> Vec<&'d Stage> {
    let graph = &definition.graph;
    if graph.is_chain() {
        return Vec::from_iter(execution.next_stage(definition.spec.pipelines.iter()));
    }
    let done: BTreeSet<_> = graph.names().filter(|stage| execution.finished_stage_records(stage).is_some()).collect();
    let has_its_needs = |stage: &&Stage| {
        let environment = stage.environment.iter().filter(|name| !execution.is_inside(name));
        let mut for_environment = environment.flat_map(|name| graph.needed_by_environment(name));
        graph.ancestors(&stage.name).all(|it| done.contains(it)) && for_environment.all(|it| done.contains(it))
    };
    definition.stages_in_order().filter(|stage| !done.contains(stage.name.as_str())).filter(has_its_needs).collect()
}

/// The [`ready_stages`] that may start runs.
///
/// After a failure, those are only in the other environments that the release is inside. Once it is superseded, they
/// are only in the environments where it is the newest.
pub fn startable_stages<'d>(
    execution: &ExecutionStatus,
    definition: &'d Definition,
    failures: &[StageFailure],
) -> Vec<&'d Stage> {
    let is_superseded = superseded_in(execution, definition).is_some();
    let may_start = |stage: &&Stage| {
        let environment = stage.environment.as_ref().and_then(|name| execution.environment(name));
        let is_unaffected = environment.is_some_and(|it| it.state == EnvironmentState::Inside)
            && failures.iter().all(|failure| failure.environment != stage.environment);
        (failures.is_empty() || is_unaffected)
            && (!is_superseded || environment.is_some_and(EnvironmentStatus::is_newest))
    };
    ready_stages(execution, definition).into_iter().filter(may_start).collect()
}

/// An environment where the release has stages left and a newer release has entered, with that release's name.
pub fn superseded_in<'e>(execution: &'e ExecutionStatus, definition: &Definition) -> Option<(&'e String, &'e String)> {
    let mut overtaken = execution.environments.iter().filter_map(|it| Some((&it.name, it.overtaken_by.as_ref()?)));
    // A release that has not begun has every environment ahead of it. A Skip does not seal a release, so an environment
    // that it has skipped may since have been renamed, and then lies ahead of it again.
    let follows_edits = execution.revision.is_none();
    overtaken.find(|(environment, _)| {
        follows_edits && (execution.pipeline_runs.is_empty() || definition.spec.environment(environment).is_none())
            || has_stages_left_in(execution, definition, environment)
    })
}

pub fn has_stages_left_in(execution: &ExecutionStatus, definition: &Definition, environment: &str) -> bool {
    definition.spec.stages_in(environment).any(|stage| !execution.is_done(stage))
}

/// Whether `stage` is the one that failed, or must be done before that one can run again.
pub fn leads_to(stage: &Stage, failure: &StageFailure, definition: &Definition) -> bool {
    let mut for_environment = failure.environment.iter().flat_map(|name| definition.graph.needed_by_environment(name));
    stage.name == failure.stage
        || definition.graph.is_ancestor(&stage.name, &failure.stage)
        || for_environment.any(|needed| needed == stage.name)
}
