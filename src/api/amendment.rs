//! Changes to a sealed release: the amendments made to it, and the calendar edits that it has not taken.

use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::names::abridge;
use super::{CalendarParam, Environment, Param, Stage};

/// An Amend that the hub has applied to the release.
#[derive(Clone, Debug, Deserialize, JsonSchema, PartialEq, Serialize)]
pub struct Amendment {
    /// The ReleaseAction's UID, as in `status.actions`.
    pub action: String,
    /// The user who amended the release.
    pub by: String,
    pub time: Time,
    /// The params that the Amend set.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub params: Vec<Param>,
    /// The names of the params that the Amend removed.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub unset: Vec<String>,
    /// The ReleaseRevision that the Amend moved the release to, if it did.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub revision: Option<String>,
    /// The release's `status.version` before the Amend.
    #[serde(rename = "previousVersion", skip_serializing_if = "Option::is_none")]
    pub previous_version: Option<String>,
    /// What the Amend changed, for people to read.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub changes: Vec<Difference>,
}

/// One changed value. Long values are cut, and a template from a Secret shows only its digest.
#[derive(Clone, Debug, Deserialize, JsonSchema, PartialEq, Serialize)]
pub struct Difference {
    /// What changed, such as `param version` or `template deploy.yaml`.
    pub field: String,
    /// The old value, if there was one. For a template, the lines that were removed.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub from: Option<String>,
    /// The new value, if there is one. For a template, the lines that were added.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub to: Option<String>,
}

impl Difference {
    /// Together with the limit on a list of differences, this keeps a status within etcd's size limit.
    const MAX_VALUE: usize = 2048;

    /// `None` if nothing differs.
    pub fn between(field: String, from: Option<&str>, to: Option<&str>) -> Option<Self> {
        let cut = |text: &str| abridge(text, Self::MAX_VALUE);
        (from != to).then(|| Self { field, from: from.map(cut), to: to.map(cut) })
    }

    /// One difference for each param that was added, changed or removed.
    pub fn of_params(from: &[&Param], to: &[&Param]) -> Vec<Self> {
        fn value<'a>(params: &[&'a Param], name: &str) -> Option<&'a str> {
            params.iter().find(|param| param.name == name).map(|param| param.value.as_str())
        }
        let names: std::collections::BTreeSet<_> = from.iter().chain(to).map(|param| &param.name).collect();
        let differs = |name: &String| Self::between(format!("param {name}"), value(from, name), value(to, name));
        names.into_iter().filter_map(differs).collect()
    }
}

/// How the calendar has changed since the release was sealed.
#[derive(Clone, Debug, Deserialize, JsonSchema, PartialEq, Serialize)]
pub struct CalendarChange {
    /// The calendar's `status.revision`. Absent if the calendar is gone or cannot be used.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub revision: Option<String>,
    /// What an Amend with `latestCalendar` would change.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub changes: Vec<Difference>,
    /// The stages that the release keeps, copied here for users who may not read its ReleaseRevision.
    #[schemars(schema_with = "super::schemas::copies")]
    pub pipelines: Vec<Stage>,
    /// The `finally` stages that the release keeps.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(schema_with = "super::schemas::copies")]
    pub finally: Vec<Stage>,
    /// The environments that the release keeps, without their windows.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(schema_with = "super::schemas::copies")]
    pub environments: Vec<Environment>,
    /// The calendar params that the release keeps, with the defaults of its inputs. Long values are cut.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(schema_with = "super::schemas::copies")]
    pub params: Vec<CalendarParam>,
}

/// `params` after setting some and removing others.
pub fn amended<'a>(mut params: Vec<&'a Param>, set: &'a [Param], unset: &[String]) -> Vec<&'a Param> {
    params.retain(|param| !unset.contains(&param.name) && set.iter().all(|new| new.name != param.name));
    params.extend(set);
    params
}

/// A release's own params, after these amendments.
pub fn params_after<'a>(params: &'a [Param], amendments: &'a [Amendment]) -> Vec<&'a Param> {
    amendments.iter().fold(params.iter().collect(), |params, it| amended(params, &it.params, &it.unset))
}
