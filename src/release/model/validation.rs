//! The mistakes in a calendar that the API server cannot find, since they concern several of its parts.

use std::collections::BTreeMap;

use serde_json::json;

use crate::api::names::suggestion;
use crate::api::{
    CalendarDefinition, ConcurrentPolicy, Environment, InputType, PipelineRef, RunPolicy, Stage, StageGraph,
    check_inputs, stored_size,
};
use crate::checks::check_verify;
use crate::condition::{Condition, KnownNames};
use crate::tekton::check_run_settings;
/// A release's status may hold a copy of the stages, so they must leave room for the rest.
const MAX_STAGE_BYTES: usize = 256 << 10;

/// The params that every release has, and that a `when` can read.
const BUILT_INS: [&str; 5] = ["calendar", "namespace", "name", "id", "group"];

/// The param that tells a `finally` stage how its release ended.
pub const OUTCOME: &str = "_outcome";

/// Fails at the first mistake in the stages, environments, inputs or run settings. The graph has checks of its own.
pub fn check_definition(spec: &CalendarDefinition) -> Result<(), String> {
    let size = stored_size(&json!([spec.pipelines, spec.finally]).to_string());
    if size > MAX_STAGE_BYTES {
        return Err(format!(
            "its stages take {size} bytes: shorten them to 256 KiB, by moving settings to runDefaults"
        ));
    }
    spec.inputs.iter().try_for_each(|inputs| check_inputs(inputs, &spec.params))?;
    spec.run_defaults.iter().try_for_each(check_run_settings).map_err(|why| format!("spec.runDefaults: {why}"))?;
    for stage in spec.all_stages() {
        check_stage(spec, stage).map_err(|why| format!("stage {}: {why}", stage.name))?;
    }
    match spec.environments.iter().find(|environment| spec.stages_in(&environment.name).next().is_none()) {
        Some(Environment { name, .. }) => {
            Err(format!("environment {name} has no stage: give one `environment: {name}`, or remove the environment"))
        }
        None => Ok(()),
    }
}

/// `concurrentPolicy` is never sealed, so it is checked apart from the rest.
pub fn check_concurrent_policy(policy: ConcurrentPolicy, spec: &CalendarDefinition) -> Result<(), String> {
    match policy == ConcurrentPolicy::Delete && uses_needs_or_environments(spec) {
        true => Err("concurrentPolicy: Delete cannot be combined with needs or environments, since it assumes that a \
                     release is at one stage at a time: remove it. In an environment, the newest release goes anyway"
            .to_owned()),
        false => Ok(()),
    }
}

fn check_stage(spec: &CalendarDefinition, stage: &Stage) -> Result<(), String> {
    stage.pipeline_ref.iter().chain(&stage.rollback_ref).try_for_each(PipelineRef::check)?;
    stage.run.iter().try_for_each(check_run_settings).map_err(|why| format!("run: {why}"))?;
    stage.verify.iter().try_for_each(check_verify)?;
    let environments = || spec.environments.iter().map(|environment| &environment.name);
    let mistake = match &stage.environment {
        _ if spec.all_stages().filter(|other| other.name == stage.name).count() > 1 => {
            "another stage, in pipelines or in finally, has this name: rename one".to_owned()
        }
        _ if stage.run_policy == RunPolicy::LeaderOnly && uses_needs_or_environments(spec) => {
            "runPolicy: LeaderOnly cannot be combined with needs or environments, since a group assumes that each \
             member is at one stage at a time: remove one or the other"
                .to_owned()
        }
        Some(name) if spec.environment(name).is_none() => {
            format!("environment {name} is not in spec.environments{}", suggestion(name, environments()))
        }
        None if !spec.environments.is_empty() && stage.rollback_name().is_some() => {
            "it has a rollback and is in no environment, so nothing would keep that rollback from undoing a newer \
             release: set its environment"
                .to_owned()
        }
        _ => return Ok(()),
    };
    Err(mistake)
}

fn uses_needs_or_environments(spec: &CalendarDefinition) -> bool {
    !spec.environments.is_empty() || spec.pipelines.iter().any(|stage| stage.needs.is_some())
}

/// Each `when`, parsed, by its stage.
pub fn parse_conditions(spec: &CalendarDefinition, graph: &StageGraph) -> Result<BTreeMap<String, Condition>, String> {
    let parse = |(stage, text): (&Stage, &String)| {
        let condition = Condition::parse(text, &names_known_to(spec, graph, &stage.name));
        Ok((stage.name.clone(), condition.map_err(|why| format!("the when of stage {}: {why}", stage.name))?))
    };
    spec.all_stages().filter_map(|stage| Some((stage, stage.when.as_ref()?))).map(parse).collect()
}

fn names_known_to<'a>(spec: &'a CalendarDefinition, graph: &'a StageGraph, stage: &str) -> KnownNames<'a> {
    let is_finally = spec.is_finally(stage);
    let params = spec.inputs.as_ref().map(|inputs| {
        let own = spec.params.iter().map(|entry| &entry.param).chain(spec.hours.iter().flat_map(|hours| &hours.params));
        let texts = own.map(|param| param.name.as_str()).chain(BUILT_INS).chain(is_finally.then_some(OUTCOME));
        let declared = inputs.iter().map(|input| (input.name.as_str(), input.input_type));
        texts.map(|name| (name, InputType::String)).chain(declared).collect()
    });
    KnownNames { params, stages: if is_finally { graph.names().collect() } else { graph.ancestors(stage).collect() } }
}
