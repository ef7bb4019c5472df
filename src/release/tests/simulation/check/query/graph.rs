//! Which stages of a definition need which.

use std::collections::BTreeSet;

use serde_json::Value;

use super::progress::stages;
use crate::release::tests::simulation::json::Json;

/// Whether no stage has `needs` or an environment.
pub fn is_chain(definition: &Value) -> bool {
    stages(definition).iter().all(|stage| !stage.has("needs") && !stage.has("environment"))
}

/// The stages that `stage` needs directly.
pub fn needs<'a>(definition: &'a Value, stage: &str) -> Vec<&'a str> {
    let stages = stages(definition);
    let Some(index) = stages.iter().position(|other| other["name"] == stage) else { return Vec::new() };
    match stages[index]["needs"].as_array() {
        Some(named) => named.iter().filter_map(Value::as_str).collect(),
        None => stages[..index].last().map(|before| before.text("name")).into_iter().collect(),
    }
}

/// All that can be reached from `first` by repeating `next`.
fn reachable<T: Clone + Ord>(first: Vec<T>, next: impl Fn(&T) -> Vec<T>) -> BTreeSet<T> {
    let (mut found, mut frontier) = (BTreeSet::new(), first);
    while let Some(node) = frontier.pop() {
        if found.insert(node.clone()) {
            frontier.extend(next(&node));
        }
    }
    found
}

/// The stages that `stage` needs, directly or through others, as the definition lists them.
pub fn ancestors<'a>(definition: &'a Value, stage: &str) -> Vec<&'a Value> {
    let names = reachable(needs(definition, stage), |name| needs(definition, name));
    stages(definition).iter().filter(|other| names.contains(other.text("name"))).collect()
}

pub fn is_ancestor(definition: &Value, ancestor: &str, stage: &str) -> bool {
    ancestors(definition, stage).iter().any(|other| other["name"] == ancestor)
}

/// The environment's stages, without its `finally` stages.
pub fn stages_in<'a>(definition: &'a Value, environment: &'a str) -> impl Iterator<Item = &'a Value> {
    stages(definition).iter().filter(move |stage| stage["environment"] == environment)
}

/// The stages outside the environment that any of its stages needs. One may repeat.
pub fn needed_from_outside<'a>(definition: &'a Value, environment: &'a str) -> impl Iterator<Item = &'a Value> {
    let needed = stages_in(definition, environment).flat_map(|stage| ancestors(definition, stage.text("name")));
    needed.filter(move |stage| stage["environment"] != environment)
}

/// Whether a stage needs itself, or something outside an environment lies between two of its stages.
pub fn has_a_cycle(definition: &Value) -> bool {
    let needs_with_environment = |name: &&str| {
        let environment = definition.named("pipelines", name).map_or("", |stage| stage.text("environment"));
        let outside = needed_from_outside(definition, environment).map(|stage| stage.text("name"));
        outside.chain(needs(definition, name)).collect()
    };
    let mut names = stages(definition).iter().map(|stage| stage.text("name"));
    names.any(|name| reachable(needs_with_environment(&name), needs_with_environment).contains(name))
}

#[test]
fn the_checker_finds_cycles_through_stages_and_through_environments() {
    use serde_json::json;

    let has_one = |stages: Value| has_a_cycle(&json!({"pipelines": stages}));
    let stage =
        |name: &str, place: Option<&str>, needs: &[&str]| json!({"name": name, "environment": place, "needs": needs});
    let (eu, us) = (Some("eu"), Some("us"));
    assert!(has_one([stage("a", None, &["b"]), stage("b", None, &["a"])].into()));
    assert!(has_one([stage("a", eu, &[]), stage("b", None, &["a"]), stage("c", eu, &["b"])].into()));
    assert!(has_one([stage("a", eu, &[]), stage("b", us, &[]), stage("c", eu, &["b"]), stage("d", us, &["a"])].into()));
    assert!(!has_one([stage("a", eu, &["c"]), stage("b", eu, &["a"]), stage("c", us, &[])].into()));
}
