//! `ReleaseRevision`: an immutable copy of a calendar, or of followed definitions, that sealed releases refer to.

use std::collections::BTreeMap;
use std::sync::Arc;

use k8s_openapi::apimachinery::pkg::util::intstr::IntOrString;
use kube::CustomResource;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{
    CalendarInput, CalendarParam, DefinitionName, Environment, Hours, Param, RollbackScope, RunSettings, Stage,
};

/// The content, which is either `calendar` or `followers`. Immutable.
#[derive(Clone, CustomResource, Debug, Default, Deserialize, JsonSchema, PartialEq, Serialize)]
#[kube(
    group = "yardmaster.dev",
    version = "v1alpha1",
    kind = "ReleaseRevision",
    doc = "A copy of what sealed releases run, named by its content. Written by the hub, in its own namespace.",
    namespaced,
    derive = "PartialEq",
    printcolumn(name = "Age", type_ = "date", json_path = ".metadata.creationTimestamp")
)]
#[schemars(extend("x-kubernetes-validations" = [{"rule": "self == oldSelf", "message": "a revision cannot change"}]))]
pub struct ReleaseRevisionSpec {
    /// What a release keeps of its calendar once it is sealed.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub calendar: Option<CalendarDefinition>,
    /// The followed Pipelines, Tasks and StepActions that one approval covers.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub followers: Vec<FollowedDefinition>,
}

/// The parts of a calendar that say what its stages run.
#[derive(Clone, Debug, Default, Deserialize, JsonSchema, PartialEq, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct CalendarDefinition {
    /// The calendar's `spec.pipelines`.
    #[schemars(schema_with = "super::schemas::copies")]
    pub pipelines: Vec<Stage>,
    /// The calendar's `spec.finally`.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(schema_with = "super::schemas::copies")]
    pub finally: Vec<Stage>,
    /// The calendar's `spec.environments`. Each window counts only if the current calendar lacks that environment.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(schema_with = "super::schemas::copies")]
    pub environments: Vec<Environment>,
    /// The calendar's `spec.inputs`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(schema_with = "super::schemas::copies")]
    pub inputs: Option<Vec<CalendarInput>>,
    /// The calendar's `spec.runDefaults`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub run_defaults: Option<RunSettings>,
    /// The calendar's `spec.params`.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(schema_with = "super::schemas::copies")]
    pub params: Vec<CalendarParam>,
    /// The calendar's `spec.rollbackScope`.
    #[serde(default)]
    pub rollback_scope: RollbackScope,
    /// The calendar's `spec.timeZone`, which the param `time` is given in.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(schema_with = "super::schemas::time_zone")]
    pub time_zone: Option<IntOrString>,
    /// The calendar's `spec.hours`, if any entry has params. They only supply those params: the current calendar says
    /// when stages may start.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(schema_with = "super::schemas::copies")]
    pub hours: Vec<Hours>,
    /// By key, the text of each template that a stage or a rollback uses, if they come from a ConfigMap.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub templates: BTreeMap<String, Arc<str>>,
    /// By key, the digest of each template, if they come from a Secret. Their text is in a Secret with the revision's
    /// name.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub secret_templates: BTreeMap<String, String>,
}

impl CalendarDefinition {
    /// The stage of this name, in `pipelines` or in `finally`.
    pub fn stage(&self, name: &str) -> Option<&Stage> {
        self.all_stages().find(|stage| stage.name == name)
    }

    pub fn all_stages(&self) -> impl Iterator<Item = &Stage> + Clone {
        self.pipelines.iter().chain(&self.finally)
    }

    pub fn is_finally(&self, stage: &str) -> bool {
        self.finally.iter().any(|it| it.name == stage)
    }

    pub fn environment(&self, name: &str) -> Option<&Environment> {
        self.environments.iter().find(|environment| environment.name == name)
    }

    /// The environment's stages, without its `finally` stages.
    pub fn stages_in<'a>(&'a self, environment: &str) -> impl Iterator<Item = &'a Stage> {
        self.pipelines.iter().filter(move |stage| stage.is_in(environment))
    }

    /// The params that the calendar gives to every release: its own, and the defaults of its inputs.
    pub fn default_params(&self) -> Vec<Param> {
        let default_of =
            |input: &CalendarInput| Some(Param { name: input.name.clone(), value: input.default.clone()? });
        let defaults = self.inputs.iter().flatten().filter_map(default_of);
        self.params.iter().map(|entry| entry.param.clone()).chain(defaults).collect()
    }

    /// Whether both have the same environments on the same workers, and agree on which stages are in them. Only then
    /// can their releases take turns by environment.
    pub fn has_same_environments(&self, other: &Self) -> bool {
        let is_in_other = |own: &Environment| {
            other
                .environment(&own.name)
                .is_some_and(|it| (&it.cluster, &it.placement) == (&own.cluster, &own.placement))
        };
        let stays = |own: &Stage| other.stage(&own.name).is_none_or(|it| it.environment == own.environment);
        self.environments.len() == other.environments.len()
            && self.environments.iter().all(is_in_other)
            && self.all_stages().all(stays)
    }
}

/// A copy of a followed Pipeline, Task or StepAction.
#[derive(Clone, Debug, Deserialize, JsonSchema, PartialEq, Serialize)]
pub struct FollowedDefinition {
    #[serde(flatten)]
    pub id: DefinitionName,
    /// A digest of the definition's `spec`.
    pub digest: String,
    /// The definition's labels, annotations and `spec`, as JSON.
    pub content: Arc<str>,
}
