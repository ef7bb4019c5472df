//! `SchedulingProfile`: which plugins choose the workers for a placement policy.

use kube::CustomResource;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use strum::IntoStaticStr;

/// Changes to the default plugins.
#[derive(Clone, CustomResource, Debug, Default, Deserialize, JsonSchema, PartialEq, Serialize)]
#[kube(
    group = "yardmaster.dev",
    version = "v1alpha1",
    kind = "SchedulingProfile",
    doc = "Turns plugins on or off for the placement policies that name it.",
    category = "yardmaster",
    derive = "PartialEq",
    printcolumn(name = "Filter", type_ = "string", json_path = ".spec.plugins.filter.enabled[*].name"),
    printcolumn(name = "Score", type_ = "string", json_path = ".spec.plugins.score.enabled[*].name"),
    printcolumn(name = "Select", type_ = "string", json_path = ".spec.plugins.select.enabled[*].name"),
    printcolumn(name = "Age", type_ = "date", json_path = ".metadata.creationTimestamp")
)]
pub struct SchedulingProfileSpec {
    #[serde(default)]
    pub plugins: Plugins,
}

/// The plugins of each step: `filter` rules workers out, `score` ranks the rest, and `select` picks among them.
#[derive(Clone, Debug, Default, Deserialize, JsonSchema, PartialEq, Serialize)]
#[serde(default)]
pub struct Plugins {
    pub filter: PluginSet,
    pub score: PluginSet,
    pub select: PluginSet,
}

/// Changes to the default plugins of one step.
#[derive(Clone, Debug, Default, Deserialize, JsonSchema, PartialEq, Serialize)]
#[serde(default)]
pub struct PluginSet {
    /// Plugins to add to the defaults, or default plugins with a new weight.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    #[schemars(length(max = 32))]
    pub enabled: Vec<Plugin>,
    /// Default plugins to turn off. The name `*` stands for all.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    #[schemars(length(max = 32))]
    pub disabled: Vec<Plugin>,
}

#[derive(Clone, Debug, Deserialize, JsonSchema, PartialEq, Serialize)]
pub struct Plugin {
    /// The name of a built-in plugin, or of a SchedulerWebhook.
    #[schemars(length(min = 1, max = 253))]
    pub name: String,
    #[serde(default, rename = "type")]
    pub kind: PluginKind,
    /// For a score plugin: what its points are multiplied by.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(range(min = 0, max = 1000))]
    pub weight: Option<i32>,
}

#[derive(
    Clone, Copy, Debug, Default, Deserialize, Eq, JsonSchema, PartialEq, Serialize, strum::Display, IntoStaticStr,
)]
pub enum PluginKind {
    #[default]
    BuiltIn,
    Webhook,
}
