//! A calendar's `environments`, and a release's state in each.

use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{ApprovalPolicy, ApprovalRequirement, Window};

/// A place that releases go to, such as production. Releases of one name take turns in it.
#[derive(Clone, Debug, Default, Deserialize, JsonSchema, PartialEq, Serialize)]
#[serde(rename_all = "camelCase")]
#[schemars(extend("x-kubernetes-validations" = [{
    "rule": "!has(self.cluster) || !has(self.placement)",
    "message": "cluster and placement both choose the workers: remove one"
}, {
    "rule": "!has(self.approvalPolicy) || self.approval == 'Required'",
    "message": "approvalPolicy is for gated environments: set approval to Required, or remove it"
}]))]
pub struct Environment {
    /// The environment's name, made of letters, digits, `-`, `_` and `.`.
    #[schemars(length(max = 63), pattern(r"^[-._a-zA-Z0-9]+$"))]
    pub name: String,
    /// The worker for the environment's stages.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(length(min = 1, max = 253))]
    pub cluster: Option<String>,
    /// The placement policy that picks the workers for the environment's stages.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(length(min = 1, max = 253))]
    pub placement: Option<String>,
    /// With `Required`, a release enters only once it is approved.
    #[serde(default)]
    pub approval: ApprovalRequirement,
    /// Whose approvals count, and how many it takes. Default: one, from anyone who may approve.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub approval_policy: Option<ApprovalPolicy>,
    /// When a release may enter. One that has entered goes on after the window closes. Default: at any time.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub window: Option<Window>,
    /// Which of the waiting releases enters. `Newest` supersedes the others, and `Sequential` takes every release,
    /// oldest first.
    #[serde(default)]
    pub order: EntryOrder,
}

#[derive(Clone, Copy, Debug, Default, Deserialize, Eq, JsonSchema, PartialEq, Serialize, strum::Display)]
pub enum EntryOrder {
    #[default]
    Newest,
    Sequential,
}

impl Environment {
    /// The name of the environment's approval gate in `status.approvals`. No stage's name has a slash.
    pub fn gate_name(environment: &str) -> String {
        format!("{GATE_PREFIX}{environment}")
    }

    /// The environment that a gate in `status.approvals` belongs to, unless it is a stage's.
    pub fn of_gate(gate: &str) -> Option<&str> {
        gate.strip_prefix(GATE_PREFIX)
    }
}

const GATE_PREFIX: &str = "environment/";

/// Where the release stands with one environment.
#[derive(Clone, Debug, Default, Deserialize, JsonSchema, PartialEq, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct EnvironmentStatus {
    pub name: String,
    #[serde(default)]
    pub state: EnvironmentState,
    /// When the release first entered the environment.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub entered: Option<Time>,
    /// The newer release that entered the environment. This release runs nothing there any more.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub overtaken_by: Option<String>,
}

/// `Ready` means that the release waits only for what any release would wait for, such as the window or its turn. A
/// release that is `Inside` keeps all others of its name out.
#[derive(Clone, Copy, Debug, Default, Deserialize, Eq, JsonSchema, PartialEq, Serialize, strum::Display)]
pub enum EnvironmentState {
    #[default]
    Outside,
    Ready,
    Inside,
}

impl EnvironmentStatus {
    /// Whether the release has entered the environment, and no newer one has since.
    pub fn is_newest(&self) -> bool {
        self.entered.is_some() && self.overtaken_by.is_none()
    }
}
