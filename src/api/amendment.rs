//! Changes to a sealed release: those that were made, and those that its calendar has had since.

use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::names::abridge;
use super::{CalendarParam, Param, Stage};

/// An Amend that was applied.
#[derive(Clone, Debug, Deserialize, JsonSchema, PartialEq, Serialize)]
pub struct Amendment {
    /// The ReleaseAction's UID, as in `status.actions`.
    pub action: String,
    pub by: String,
    pub time: Time,
    /// The params that it set.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub params: Vec<Param>,
    /// The params that it removed.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub unset: Vec<String>,
    /// The ReleaseRevision that it moved the release to.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub revision: Option<String>,
    /// The difference that it made, for people.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub changes: Vec<Difference>,
}

/// One thing that differs. Long values are cut, and a template from a Secret shows only its digest.
#[derive(Clone, Debug, Deserialize, JsonSchema, PartialEq, Serialize)]
pub struct Difference {
    /// Such as `param version` or `template deploy.yaml`.
    pub field: String,
    /// Absent if it is new. Of a template, the lines that went.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub from: Option<String>,
    /// Absent if it is gone. Of a template, the lines that came.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub to: Option<String>,
}

impl Difference {
    /// With the most that a list of them may take, this keeps a status within etcd's limit.
    const MAX_VALUE: usize = 2048;

    /// `None` if nothing differs.
    pub fn between(field: String, from: Option<&str>, to: Option<&str>) -> Option<Self> {
        let cut = |text: &str| abridge(text, Self::MAX_VALUE);
        (from != to).then(|| Self { field, from: from.map(cut), to: to.map(cut) })
    }

    pub fn of_params(from: &[&Param], to: &[&Param]) -> Vec<Self> {
        fn value<'a>(params: &[&'a Param], name: &str) -> Option<&'a str> {
            params.iter().find(|param| param.name == name).map(|param| param.value.as_str())
        }
        let names: std::collections::BTreeSet<_> = from.iter().chain(to).map(|param| &param.name).collect();
        let differs = |name: &String| Self::between(format!("param {name}"), value(from, name), value(to, name));
        names.into_iter().filter_map(differs).collect()
    }
}

/// The calendar is no longer what the release was sealed with.
#[derive(Clone, Debug, Deserialize, JsonSchema, PartialEq, Serialize)]
pub struct CalendarChange {
    /// The calendar's `status.revision`. Absent if the calendar is gone or cannot be used.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub revision: Option<String>,
    /// What an Amend with `latestCalendar` would change.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub changes: Vec<Difference>,
    /// The stages that the release keeps, for those who may not read its revision.
    #[schemars(schema_with = "super::schemas::copies")]
    pub pipelines: Vec<Stage>,
    /// The calendar's params that it keeps. Long values are cut.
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
