//! `spec.imported`: a release that runs nothing, and records what was deployed before Yardmaster.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::values::Param;

/// Where the release was deployed, and what its stages would have returned.
#[derive(Clone, Debug, Default, Deserialize, JsonSchema, PartialEq, Serialize)]
pub struct Import {
    /// The environments that have this release. Default: all, or every stage of a calendar without environments.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(length(max = 16), inner(length(max = 63)))]
    pub environments: Vec<String>,
    /// The results that a rollback needs, such as the image that a build would have returned.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(length(max = 64), extend("x-kubernetes-list-type" = "map", "x-kubernetes-list-map-keys" = ["name"]))]
    pub results: Vec<Param>,
}
