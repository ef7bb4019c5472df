//! One stage of a calendar.

use schemars::{JsonSchema, Schema, SchemaGenerator, json_schema};
use serde::{Deserialize, Serialize};
use strum::IntoStaticStr;

use super::verify::Verify;
use super::{ApprovalPolicy, PipelineRef, RunSettings};

/// One stage of a release. Each attempt at it is a PipelineRun on a worker, unless it has `verify`.
#[derive(Clone, Debug, Default, Deserialize, JsonSchema, PartialEq, Serialize)]
#[serde(rename_all = "camelCase")]
#[schemars(extend("x-kubernetes-validations" = [{
    "rule": "!has(self.requireAllSucceeded) || !self.requireAllSucceeded || self.runPolicy == 'LeaderOnly'",
    "message": "requireAllSucceeded is for shared stages: set runPolicy to LeaderOnly, or remove it"
}, {
    "rule": "!has(self.approvalPolicy) || self.approval == 'Required'",
    "message": "approvalPolicy is for gated stages: set approval to Required, or remove it"
}, {
    "rule": "!has(self.rollback) || !has(self.rollbackRef)",
    "message": "rollback and rollbackRef both undo the stage: remove one"
}, {
    "rule": "!has(self.verify) || !(has(self.pipelineRef) || has(self.run) || has(self.rollback) \
             || has(self.rollbackRef) || self.runPolicy == 'LeaderOnly')",
    "message": "a stage with verify runs nothing: move pipelineRef, run, rollback, rollbackRef and LeaderOnly to a \
                stage of their own"
}]))]
pub struct Stage {
    /// The stage's name, made of letters, digits, `-`, `_` and `.`.
    #[schemars(length(max = 128), pattern(r"^[-._a-zA-Z0-9]+$"))]
    pub name: String,
    /// The Pipeline to run, with the release's params and results. Default: the template with the stage's name.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub pipeline_ref: Option<PipelineRef>,
    /// Fields of the PipelineRun's spec, such as `workspaces`. They override the calendar's `runDefaults`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub run: Option<RunSettings>,
    /// In place of a Pipeline: checks by metrics, which the hub makes itself.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub verify: Option<Verify>,
    /// The stages that must be done before this one starts. Default: the stage before it. With `[]`, none.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(length(max = 63), inner(length(max = 128)))]
    pub needs: Option<Vec<String>>,
    /// The environment that the stage runs in.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(length(min = 1, max = 63))]
    pub environment: Option<String>,
    /// A CEL expression over `params` and `results`. If it is false, the stage is skipped.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(length(min = 1, max = 1024))]
    pub when: Option<String>,
    /// With `LeaderOnly`, the stage runs once for a whole group.
    #[serde(default)]
    pub run_policy: RunPolicy,
    /// The stage starts no sooner than the release's `status.time` plus this offset.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(schema_with = "super::schemas::offset")]
    pub time_offset: Option<String>,
    /// The stage starts no sooner than this long after the stages before it completed.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(schema_with = "super::schemas::duration")]
    pub soak_before: Option<String>,
    /// With `Ignore`, the stage does not wait for the release's `runAfter`.
    #[serde(default)]
    pub after_policy: AfterPolicy,
    /// With `Required`, the stage is an approval gate: it waits for an Approve action.
    #[serde(default)]
    pub approval: ApprovalRequirement,
    /// Whose approvals count, and how many it takes. Default: one, from anyone who may approve.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub approval_policy: Option<ApprovalPolicy>,
    /// How many further attempts the hub makes after a failure.
    #[serde(default)]
    #[schemars(range(min = 0, max = 10))]
    pub retries: i32,
    /// The template that undoes the stage.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(length(max = 128), pattern(r"^[-._a-zA-Z0-9]+$"))]
    pub rollback: Option<String>,
    /// In place of `rollback`: the Pipeline that undoes the stage. It gets the params and results of the release that
    /// the worker had before.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub rollback_ref: Option<PipelineRef>,
    /// With `None`, the rollback runs only when a person asks for it, and not after a failure.
    #[serde(default)]
    pub rollback_policy: RollbackPolicy,
    /// With `Skip`, a release that goes back to an earlier one leaves the stage out, as suits a migration. Default:
    /// `Run`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub go_back_policy: Option<GoBackPolicy>,
    /// For a `LeaderOnly` stage: if true, it does not start while any member of the group has failed or dropped out.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub require_all_succeeded: bool,
    /// Declares that running the stage twice, even at the same time, does no harm. The hub moves only such a stage off
    /// a worker that may still be running it.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub idempotent: bool,
}

#[derive(
    Clone, Copy, Debug, Default, Deserialize, Eq, JsonSchema, PartialEq, Serialize, strum::Display, IntoStaticStr,
)]
pub enum RunPolicy {
    #[default]
    Always,
    LeaderOnly,
}

#[derive(
    Clone, Copy, Debug, Default, Deserialize, Eq, JsonSchema, PartialEq, Serialize, strum::Display, IntoStaticStr,
)]
pub enum AfterPolicy {
    #[default]
    Always,
    Ignore,
}

#[derive(
    Clone, Copy, Debug, Default, Deserialize, Eq, JsonSchema, PartialEq, Serialize, strum::Display, IntoStaticStr,
)]
pub enum ApprovalRequirement {
    #[default]
    None,
    Required,
}

#[derive(
    Clone, Copy, Debug, Default, Deserialize, Eq, JsonSchema, PartialEq, Serialize, strum::Display, IntoStaticStr,
)]
pub enum RollbackPolicy {
    #[default]
    Auto,
    None,
}

#[derive(Clone, Copy, Debug, Deserialize, Eq, JsonSchema, PartialEq, Serialize, strum::Display)]
pub enum GoBackPolicy {
    Run,
    Skip,
}

impl Stage {
    /// The name of the template that the stage runs, unless it has a `pipelineRef` or runs nothing.
    pub fn template_name(&self) -> Option<&String> {
        (self.pipeline_ref.is_none() && self.verify.is_none()).then_some(&self.name)
    }

    /// What the records call the stage's rollback: its template or, for a `rollbackRef`, `<stage>-rollback`. `None` if
    /// the stage has no rollback.
    pub fn rollback_name(&self) -> Option<String> {
        self.rollback.clone().or_else(|| self.rollback_ref.as_ref().map(|_| format!("{}-rollback", self.name)))
    }

    pub fn is_in(&self, environment: &str) -> bool {
        self.environment.as_deref() == Some(environment)
    }
}

/// The ordinary stages before `stage`: those that are not `LeaderOnly`, so that each release runs them itself.
pub fn ordinary_stages_before<'c>(stages: &'c [Stage], stage: &Stage) -> impl Iterator<Item = &'c Stage> {
    let before = stages.iter().take_while(|earlier| earlier.name != stage.name);
    before.filter(|earlier| earlier.run_policy == RunPolicy::Always)
}

/// The schema of `finally`: stages, without the fields that order, gate or undo one.
pub(super) fn finally_stages(generator: &mut SchemaGenerator) -> Schema {
    const FIELDS: [&str; 7] = ["name", "pipelineRef", "run", "environment", "when", "retries", "idempotent"];
    let mut stage = Stage::json_schema(generator);
    stage.remove("x-kubernetes-validations");
    if let Some(fields) = stage.get_mut("properties").and_then(serde_json::Value::as_object_mut) {
        fields.retain(|name, _| FIELDS.contains(&name.as_str()));
    }
    json_schema!({"type": "array", "maxItems": 16, "items": stage})
}
