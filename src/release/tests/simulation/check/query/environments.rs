//! Where a release stands with an environment, and which releases agree on what the environments are.

use jiff::Timestamp;
use serde_json::{Value, json};

use super::definitions::{self, definition, definition_at};
use super::going_back::goes_back;
use super::progress::{is_busy, is_intact};
use super::series::others_of_its_name;
use super::{graph, time};
use crate::release::tests::simulation::api_server::objects::Objects;
use crate::release::tests::simulation::json::Json;

pub fn has_environments(definition: &Value) -> bool {
    !definition.list("environments").is_empty()
}

pub fn names(definition: &Value) -> impl Iterator<Item = &str> {
    definition.list("environments").iter().map(|environment| environment.text("name"))
}

pub fn status_in<'a>(release: &'a Value, environment: &str) -> &'a Value {
    release.named("status.environments", environment).unwrap_or(&Value::Null)
}

pub fn is_inside(release: &Value, environment: &str) -> bool {
    status_in(release, environment)["state"] == "Inside"
}

pub fn is_inside_any(release: &Value) -> bool {
    release.list("status.environments").iter().any(|environment| environment["state"] == "Inside")
}

pub fn has_entered(release: &Value, environment: &str) -> bool {
    status_in(release, environment).has("entered")
}

pub fn is_overtaken_in(release: &Value, environment: &str) -> bool {
    status_in(release, environment).has("overtakenBy")
}

pub fn has_stages_left_in(release: &Value, definition: &Value, environment: &str) -> bool {
    graph::stages_in(definition, environment).any(|stage| !is_intact(release, stage.text("name")))
}

/// Whether the definitions have the same environments, on the same workers, and no stage is in different ones.
pub fn are_the_same(one: &Value, other: &Value) -> bool {
    let is_in_both = |environment: &Value| {
        let theirs = other.named("environments", environment.text("name"));
        theirs.is_some_and(|theirs| ["cluster", "placement"].iter().all(|key| theirs[key] == environment[key]))
    };
    let has_moved = |stage: &Value| {
        definitions::stage_in(other, stage.text("name")).is_some_and(|it| it["environment"] != stage["environment"])
    };
    names(one).count() == names(other).count()
        && one.list("environments").iter().all(is_in_both)
        && !one.list("pipelines").iter().chain(one.list("finally")).any(has_moved)
}

/// Whether the releases of this one's name take turns in each environment, rather than whole.
pub fn take_turns_by_environment(release: &Value, objects: &Objects) -> bool {
    let live = definition_at("", objects);
    let at_work = others_of_its_name(release, objects).filter(|other| !other.is_finished() || is_busy(other));
    let at_work = at_work.filter(|other| !goes_back(other));
    goes_back(release)
        || has_environments(live) && at_work.chain([release]).all(|it| are_the_same(definition(it, objects), live))
}

/// Whether two stages, each with its definition, may not run at once for one release name, nor the older release's
/// after the newer's. Where the environments differ, any two of them may be the same place.
pub fn share_a_target((one, its_definition): (&Value, &Value), (other, others_definition): (&Value, &Value)) -> bool {
    let deploys = |stage: &Value, definition| stage.has("environment") || !has_environments(definition);
    deploys(one, its_definition)
        && deploys(other, others_definition)
        && (one["environment"] == other["environment"] || !are_the_same(its_definition, others_definition))
}

/// Whether the environment is sequential, or lies before or beside one that is.
pub fn is_sequential(definition: &Value, environment: &str) -> bool {
    let comes_after =
        |earlier: &str| graph::needed_from_outside(definition, environment).any(|it| it["environment"] == earlier);
    let mut sequential = definition.list("environments").iter().filter(|it| it["order"] == "Sequential");
    sequential.any(|it| !comes_after(it.text("name")))
}

/// The environment that the `live` calendar has put a `sealed` stage in, if that would be the release's first stage
/// there. Its gate and its window hold the stage.
pub fn added_at<'a>(stage: &str, sealed: &Value, live: &'a Value) -> Option<&'a Value> {
    let environment_of = |stage: &str| live.named("pipelines", stage).map_or("", |it| it.text("environment"));
    let name = environment_of(stage);
    let is_first = graph::ancestors(sealed, stage).iter().all(|ancestor| environment_of(ancestor.text("name")) != name);
    let is_added = sealed.named("pipelines", stage)?.text("environment") != name;
    live.named("environments", name).filter(|_| is_added && is_first)
}

/// The window in the form of a calendar. The live calendar's counts, if that has the environment.
pub fn window(definition: &Value, environment: &str, objects: &Objects) -> Value {
    let live = definition_at("", objects);
    let found = live.named("environments", environment).or(definition.named("environments", environment));
    let mut spec = found.map_or(Value::Null, |found| found["window"].clone());
    spec["timeZone"] = live["timeZone"].clone();
    json!({"spec": spec})
}

pub fn is_window_open(definition: &Value, environment: &str, objects: &Objects, time: Timestamp) -> bool {
    time::is_open(&window(definition, environment, objects), time)
}
