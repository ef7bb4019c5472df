//! Rendering templates ahead of their runs, to find mistakes early and to learn which followed definitions an approval
//! must cover.

use std::collections::BTreeSet;
use std::sync::Arc;

use super::params::{ParamScope, WorkerChoice};
use super::placement_request::find_policy;
use super::spec::RunSpec;
use crate::api::names::Digest;
use crate::api::{DefinitionKind, DefinitionName, ExecutionStatus, PipelineRef, Stage};
use crate::fleet::RunKey;
use crate::follower::definitions_in;
use crate::release::model::calendar_ref::CalendarRef;
use crate::release::model::wait::Blocked;
use crate::release::store::view::View;
use crate::template::{Param, Params, Template};

/// Stands in for a result or a worker that is not known yet. It is in upper case, so no object's name can contain it.
const PLACEHOLDER: &str = "UNKNOWN";

/// A template that reads its worker's name is rendered once for each worker, up to this many.
const MAX_WORKERS: usize = 32;

/// The templates that the executor is to render, without creating a run.
///
/// It can miss a definition, such as one that a later result names. The executor finds that when it creates the run,
/// and the release then asks for approval again.
#[derive(Debug)]
pub struct TrialRender {
    /// The cluster is empty, so that the request is never taken for one that needs a slot.
    pub key: RunKey,
    /// Covers the inputs, so that a change to them makes a new request.
    pub digest: String,
    /// The next run. Its params are all known, so it must render without placeholders.
    spec: Arc<RunSpec>,
    /// Other templates to render, each with a worker that it may run on.
    templates: Vec<(Template, String)>,
    params: Params,
    /// The Pipelines that stages name in `pipelineRef` or `rollbackRef`.
    pipelines: BTreeSet<DefinitionName>,
    /// Whether to fail if a template prints a param that Tekton would expand.
    checks_params: bool,
}

impl TrialRender {
    /// Renders only the next run.
    pub fn of(spec: &Arc<RunSpec>) -> Self {
        let (key, digest) = (RunKey::new("", spec.key.run.clone()), spec.identity.digest.clone());
        let (templates, params, pipelines) = Default::default();
        Self { key, digest, spec: spec.clone(), templates, params, pipelines, checks_params: false }
    }

    /// Renders every stage and rollback, to find a param that one of them would let Tekton expand.
    pub fn checking_params(spec: &Arc<RunSpec>, scope: &ParamScope) -> Result<Self, Blocked> {
        let (definition, next_run) = (scope.calendar.definition, Self::of(spec));
        let templates = definition.templates().map(|template| (template.clone(), PLACEHOLDER.to_owned())).collect();
        let mut digest = Digest::new();
        [&*next_run.digest, &definition.name, "params"].into_iter().for_each(|part| digest.add(part));
        scope.release_params.iter().flat_map(|param| [&param.name, &param.value]).for_each(|part| digest.add(part));
        Ok(Self {
            digest: digest.finish(),
            templates,
            params: scope.params(PLACEHOLDER)?,
            checks_params: true,
            ..next_run
        })
    }

    /// Adds `stages` and their rollbacks, with the params that are known so far.
    pub fn with_stages<'s>(
        mut self,
        view: &View,
        scope: &ParamScope,
        execution: &ExecutionStatus,
        stages: impl Iterator<Item = &'s Stage>,
    ) -> Result<Self, Blocked> {
        let mut digest = Digest::new();
        [&self.digest, &scope.calendar.definition.name].into_iter().for_each(|part| digest.add(part));
        scope.release_params.iter().flat_map(|param| [&param.name, &param.value]).for_each(|part| digest.add(part));
        for stage in stages {
            let Some(workers) = workers_with_followers(view, scope, execution, stage) else { continue };
            for name in stage.template_name().into_iter().chain(&stage.rollback) {
                let template = scope.calendar.definition.template(name)?;
                let count = if template.source().contains("tekton_id") { MAX_WORKERS } else { 1 };
                self.templates.extend(workers.iter().take(count).map(|worker| (template.clone(), worker.clone())));
            }
            let pipelines = stage.pipeline_ref.iter().chain(&stage.rollback_ref).filter_map(PipelineRef::local_name);
            self.pipelines
                .extend(pipelines.cloned().map(|name| DefinitionName { kind: DefinitionKind::Pipeline, name }));
            workers.iter().chain([&stage.name]).for_each(|part| digest.add(part));
        }
        Ok(Self { digest: digest.finish(), params: scope.params(PLACEHOLDER)?, ..self })
    }

    /// The definitions that the stages use, if that is known without rendering. Only the executor renders.
    pub fn known_definitions(&self) -> Option<BTreeSet<DefinitionName>> {
        (self.templates.is_empty() && !self.renders_next_run()).then(|| self.pipelines.clone())
    }

    /// Renders the templates, and returns the definitions that they name. It fails only if the next run does not
    /// render, or if the check of params finds one that Tekton would expand.
    pub fn definitions(&self) -> Result<BTreeSet<DefinitionName>, String> {
        let mut found = self.pipelines.clone();
        if self.renders_next_run() {
            found.extend(definitions_in(&self.spec.manifest()?.body));
        }
        for (template, worker) in &self.templates {
            let mut params = self.params.clone();
            params.extend(["tekton_id", "_tekton_id"].map(|name| (name.to_owned(), Param::Text(worker.clone()))));
            let Some(document) = template.render_with_stand_ins(params.clone(), PLACEHOLDER) else { continue };
            if self.checks_params {
                let render = |params| template.render_with_stand_ins(params, PLACEHOLDER);
                let result = self.spec.expandable.check_not_printed(&document, &params, render);
                result.map_err(|why| format!("template {}: {why}", template.name()))?;
            }
            found.extend(definitions_in(&document));
        }
        Ok(found)
    }

    /// The runs of a placed stage cannot be rendered yet: their worker and replica are among their params.
    fn renders_next_run(&self) -> bool {
        self.spec.has_template() && self.spec.placement_request().is_none()
    }
}

/// The workers that the stage may run on, or a placeholder if none is known. `None` if its policy copies no followers.
fn workers_with_followers(
    view: &View,
    scope: &ParamScope,
    execution: &ExecutionStatus,
    stage: &Stage,
) -> Option<Vec<String>> {
    let mut workers = match scope.choose_worker(stage, view.default_cluster()) {
        Ok(WorkerChoice::Cluster { name, .. }) => vec![name],
        Ok(WorkerChoice::Policy(name)) => match find_policy(view, &CalendarRef::of(scope.release), &name) {
            Ok(policy) if policy.spec.disable_follower_scheduling => return None,
            _ => execution
                .placement(&stage.name)
                .iter()
                .flat_map(|it| &it.clusters)
                .map(|it| it.cluster.clone())
                .collect(),
        },
        Err(_) => Vec::new(),
    };
    workers.extend(workers.is_empty().then(|| PLACEHOLDER.to_owned()));
    Some(workers)
}
