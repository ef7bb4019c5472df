//! Which stages, templates and params a release or a group has.
//!
//! A definition has `pipelines`, `finally`, `environments`, `inputs`, `params` and `rollbackScope`. The rules on seals
//! check that a revision is a true copy of the calendar, and that a status names the right revision.

use std::collections::BTreeMap;

use serde_json::{Value, json};

use super::groups;
use super::progress::{applied_actions, is_group};
use crate::release::tests::simulation::api_server::objects::{Kind, Objects};
use crate::release::tests::simulation::json::Json;
use crate::release::tests::simulation::names::TEMPLATES;
use crate::release::tests::simulation::templates::{pipelines_in_source, pipelines_in_texts};

pub type Params = BTreeMap<String, String>;

/// The name of the owner's revision, or nothing if the owner uses the live calendar. A group that is not sealed uses
/// its leader's revision, or else a member's.
pub fn revision_of<'a>(owner: &'a Value, objects: &'a Objects) -> &'a str {
    if owner.has("status.revision") || !is_group(owner) {
        return owner.text("status.revision");
    }
    let sealed = groups::members(owner, objects).into_iter().filter(|member| member.has("status.revision"));
    let first = sealed.min_by_key(|member| member.name() != owner.text("status.leader"));
    first.map_or("", |member| member.text("status.revision"))
}

pub fn definition<'a>(owner: &Value, objects: &'a Objects) -> &'a Value {
    definition_at(revision_of(owner, objects), objects)
}

/// The definition in this revision or, if the name is empty, in the live calendar.
pub fn definition_at<'a>(revision: &str, objects: &'a Objects) -> &'a Value {
    let found = match revision {
        "" => objects.calendar().map(|calendar| &calendar["spec"]),
        name => objects.get(Kind::Revision, name).map(|revision| revision.at("spec.calendar")),
    };
    found.unwrap_or(&Value::Null)
}

pub fn stage<'a>(owner: &Value, name: &str, objects: &'a Objects) -> &'a Value {
    stage_in(definition(owner, objects), name).unwrap_or(&Value::Null)
}

/// The stage of this name, in `pipelines` or in `finally`.
pub fn stage_in<'a>(definition: &'a Value, name: &str) -> Option<&'a Value> {
    definition.named("pipelines", name).or_else(|| definition.named("finally", name))
}

pub fn rollback_scope(definition: &Value) -> &str {
    let default = if definition.list("environments").is_empty() { "Stage" } else { "Environment" };
    definition["rollbackScope"].as_str().unwrap_or(default)
}

/// The stage as the live calendar has it. For a sealed release, only its approval settings count.
pub fn live_stage<'a>(name: &str, objects: &'a Objects) -> &'a Value {
    definition_at("", objects).named("pipelines", name).unwrap_or(&Value::Null)
}

pub fn is_an_approval_gate(stage: &Value, objects: &Objects) -> bool {
    [stage, live_stage(stage.text("name"), objects)].iter().any(|stage| stage["approval"] == "Required")
}

/// All that a revision fixes, in one form for a revision and for the calendar. A template is given by its Pipeline.
pub fn revision_content(revision: &str, objects: &Objects) -> Value {
    let definition = definition_at(revision, objects);
    let source = match revision {
        "" => objects.get(Kind::Templates, TEMPLATES),
        name => objects.get(Kind::RevisionSecret, name),
    };
    let all = source.map_or_else(|| pipelines_in_texts(&definition["templates"]), pipelines_in_source);
    let (stages, finally) = (definition.list("pipelines"), definition.list("finally"));
    let keys = stages.iter().chain(finally).flat_map(|stage| {
        [&stage["name"], &stage["rollback"]].into_iter().skip((stage.has("pipelineRef") || stage.has("verify")).into())
    });
    json!({
        "pipelines": stages.iter().map(without_defaults).collect::<Value>(),
        "params": by_name(definition.list("params")),
        "finally": finally.iter().map(without_defaults).collect::<Value>(),
        "environments": definition.list("environments").iter().map(without_defaults).collect::<Value>(),
        "inputs": definition.list("inputs").iter().map(|input| input["name"].clone()).collect::<Value>(),
        "rollbackScope": rollback_scope(definition),
        "templates": keys.filter_map(Value::as_str).map(|key| (key, all[key].clone())).collect::<Value>(),
    })
}

/// A window is left out too, since the live calendar's counts.
fn without_defaults(stage: &Value) -> Value {
    let is_default = |field: &str, value: &Value| match field {
        "runPolicy" | "afterPolicy" => value == "Always",
        "approval" => value == "None",
        "rollbackPolicy" => value == "Auto",
        "order" => value == "Newest",
        "window" => true,
        _ => value == 0,
    };
    let fields = stage.as_object().into_iter().flatten().filter(|(field, value)| !is_default(field, value));
    fields.map(|(field, value)| (field.clone(), value.clone())).collect()
}

fn by_name(params: &[Value]) -> Params {
    params.iter().map(|param| (param.text("name").to_owned(), param.text("value").to_owned())).collect()
}

/// The specs of the Amends that were applied to a release, as people wrote them.
pub fn amendments<'a>(release: &'a Value, truth: &'a Objects) -> impl Iterator<Item = &'a Value> {
    applied_actions(release, "Amend").filter_map(|record| Some(&truth.get(Kind::Action, record.text("name"))?["spec"]))
}

pub fn authors<'a>(release: &'a Value, truth: &'a Objects) -> impl Iterator<Item = &'a str> {
    let named = release.list("spec.authors").iter().chain([release.at("spec.requestedBy")]);
    named.chain(amendments(release, truth).map(|amendment| &amendment["by"])).filter_map(Value::as_str)
}

pub fn is_a_person(user: &str) -> bool {
    !user.starts_with("system:")
}

/// A release's own params, after all of its Amends.
pub fn params(release: &Value, truth: &Objects) -> Params {
    params_after_amendments(usize::MAX, release, truth)
}

/// A release's own params, after its first `count` Amends.
pub fn params_after_amendments(count: usize, release: &Value, truth: &Objects) -> Params {
    let mut params = by_name(release.list("spec.params"));
    for amendment in amendments(release, truth).take(count) {
        params.retain(|name, _| !amendment.list("unset").iter().any(|unset| unset == name));
        params.extend(by_name(amendment.list("params")));
    }
    params
}

/// Whether one of the release's params chooses the worker of a stage that the definition does not have, or any worker
/// where the definition has inputs or environments.
pub fn has_a_refused_param(release: &Value, definition: &Value, truth: &Objects) -> bool {
    let is_strict = ["inputs", "environments"].iter().any(|field| !definition.list(field).is_empty());
    let is_refused = |name: &String| {
        let named = name.strip_prefix("_cluster_").or(name.strip_prefix("_placement_"));
        (is_strict && name.starts_with('_')) || named.is_some_and(|name| stage_in(definition, name).is_none())
    };
    params(release, truth).keys().any(is_refused)
}

/// The param that chooses where the stage runs, or what its environment says in its place: `_cluster` or `_placement`,
/// and the value.
pub fn worker_choice(stage: &Value, definition: &Value, own: &Params) -> (&'static str, String) {
    let mut params = by_name(definition.list("params"));
    params.extend(own.clone());
    let environment = definition.named("environments", stage.text("environment")).unwrap_or(&Value::Null);
    let choices = [
        ("_placement", params.get(&format!("_placement_{}", stage.text("name"))).map(String::as_str)),
        ("_cluster", params.get(&format!("_cluster_{}", stage.text("name"))).map(String::as_str)),
        ("_placement", environment["placement"].as_str()),
        ("_cluster", environment["cluster"].as_str()),
        ("_cluster", params.get("_cluster").map(String::as_str)),
    ];
    choices.into_iter().find_map(|(kind, value)| Some((kind, value?.to_owned()))).unwrap_or_default()
}
