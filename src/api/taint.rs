//! Taints, which keep placement policies from using a worker, and the tolerations that override them.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use strum::IntoStaticStr;

use super::ClampedTime;

/// A taint on a worker, as on a node.
#[derive(Clone, Debug, Deserialize, JsonSchema, PartialEq, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Taint {
    #[schemars(length(min = 1, max = 317))]
    pub key: String,
    #[serde(default, skip_serializing_if = "String::is_empty")]
    #[schemars(length(max = 63))]
    pub value: String,
    pub effect: TaintEffect,
    /// When the taint was added. `tolerationSeconds` counts from this or, by default, from each run's start.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub time_added: Option<ClampedTime>,
}

#[derive(Clone, Copy, Debug, Deserialize, Eq, JsonSchema, PartialEq, Serialize, strum::Display, IntoStaticStr)]
pub enum TaintEffect {
    NoSchedule,
    PreferNoSchedule,
    NoExecute,
}

/// Lets a stage run on workers with a matching taint, as for a pod.
#[derive(Clone, Debug, Default, Deserialize, JsonSchema, PartialEq, Serialize)]
#[serde(rename_all = "camelCase")]
#[schemars(extend("x-kubernetes-validations" = [{
    "rule": "self.operator == 'Exists' ? !has(self.value) || self.value == '' : has(self.key) && self.key != ''",
    "message": "Exists takes no value, and Equal needs a key"
}]))]
pub struct Toleration {
    /// The taint's key. With `Exists`, an empty key matches every taint.
    #[serde(default, skip_serializing_if = "String::is_empty")]
    #[schemars(length(max = 317))]
    pub key: String,
    #[serde(default)]
    pub operator: TolerationOperator,
    #[serde(default, skip_serializing_if = "String::is_empty")]
    #[schemars(length(max = 63))]
    pub value: String,
    /// The taint effect to tolerate. Default: all.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub effect: Option<TaintEffect>,
    /// How long a run may stay on its worker after a `NoExecute` taint is added. Default: no limit.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub toleration_seconds: Option<i64>,
}

#[derive(
    Clone, Copy, Debug, Default, Deserialize, Eq, JsonSchema, PartialEq, Serialize, strum::Display, IntoStaticStr,
)]
pub enum TolerationOperator {
    #[default]
    Equal,
    Exists,
}

impl Toleration {
    pub fn tolerates(&self, taint: &Taint) -> bool {
        let matches = match self.operator {
            TolerationOperator::Exists => self.key.is_empty() || self.key == taint.key,
            TolerationOperator::Equal => (&self.key, &self.value) == (&taint.key, &taint.value),
        };
        matches && self.effect.is_none_or(|effect| effect == taint.effect)
    }
}
