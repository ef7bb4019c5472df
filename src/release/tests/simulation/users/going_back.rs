//! Going back, unpinning and importing.

use serde_json::{Value, json};

use super::actions::{act, submit_action};
use crate::release::tests::simulation::api_server::objects::Kind;
use crate::release::tests::simulation::check::query::environments;
use crate::release::tests::simulation::check::query::going_back::{goes_back, is_ordinary};
use crate::release::tests::simulation::generate;
use crate::release::tests::simulation::json::Json;
use crate::release::tests::simulation::names::{CALENDAR, ENVIRONMENTS};
use crate::release::tests::simulation::selection::pick_release;
use crate::release::tests::simulation::state::{Simulation, UserStep};

/// With more, a history takes too long.
const MAX_RELEASES: usize = 8;

const STEPS: [(u32, UserStep); 9] = [
    (12, go_back),
    (3, go_back_twice),
    (3, delete_and_go_back),
    (8, unpin),
    (2, delete_and_unpin),
    (8, act_on_a_release_that_goes_back),
    (4, release_again),
    (2, import),
    (2, forge),
];

/// Sometimes takes one of these steps, in a history that has them.
pub fn maybe_take_a_step(simulation: &mut Simulation) {
    let Some(mix) = simulation.features.recovery else { return };
    if simulation.random.chance(mix.steps) {
        simulation.random.pick_weighted(&STEPS)(simulation);
    }
}

/// Creates the next release of some release's name.
pub fn release_again(simulation: &mut Simulation) {
    let mut release = new_release(simulation);
    if let Some(other) = pick_release(simulation) {
        release["spec"]["releaseName"] = other.at("spec.releaseName").clone();
    }
    create(simulation, release);
}

pub fn import(simulation: &mut Simulation) {
    let (mut release, calendar) = (new_release(simulation), simulation.last_calendar());
    let named = environments::names(&calendar["spec"]).filter(|_| simulation.random.chance(20));
    release["spec"]["imported"] = json!({"environments": named.collect::<Vec<_>>()});
    create(simulation, release);
}

fn new_release(simulation: &mut Simulation) -> Value {
    let calendar = simulation.last_calendar();
    let mut release = generate::release(&mut simulation.random, &simulation.features, &calendar, simulation.now);
    release["spec"]["runAfter"] = json!([]);
    release
}

fn create(simulation: &mut Simulation, release: Value) {
    if has_room(simulation) {
        simulation.create(Kind::Release, release);
    }
}

fn has_room(simulation: &Simulation) -> bool {
    simulation.store.objects.all(Kind::Release).count() < MAX_RELEASES
}

/// Mostly picks a release that has been deployed somewhere. It may have been deleted.
fn pick_old_release(simulation: &mut Simulation) -> Option<Value> {
    let is_any = simulation.random.chance(10);
    let was_deployed =
        |it: &Value| it.has("spec.imported") || it.list("status.environments").iter().any(|it| it.has("entered"));
    let releases = simulation.facts.last_by_uid.values().filter(|it| it.has("status.sequence"));
    simulation.random.pick_from(releases.filter(|it| is_any || was_deployed(it))).map(|it| Value::clone(it))
}

fn go_back(simulation: &mut Simulation) {
    if let Some(old) = pick_old_release(simulation) {
        go_back_to(simulation, &old);
    }
}

fn go_back_to(simulation: &mut Simulation, old: &Value) {
    let entered = old.list("status.environments").iter().filter(|it| it.has("entered")).map(|it| it.text("name"));
    let any = simulation.random.pick(&ENVIRONMENTS[..2]);
    let environment = simulation.random.pick_from(entered).filter(|_| simulation.random.chance(90)).unwrap_or(any);
    let mut spec = json!({"action": "GoBack", "environment": environment});
    if simulation.store.objects.owner(old.uid()).is_none_or(Json::is_deleting) {
        spec["archived"] = json!({"calendar": old["spec"]["calendar"].as_str().unwrap_or(CALENDAR), "key": old.uid()});
    }
    if has_room(simulation) {
        submit_action(simulation, old, spec);
    }
}

fn go_back_twice(simulation: &mut Simulation) {
    (0..2).for_each(|_| go_back(simulation));
}

fn delete_and_go_back(simulation: &mut Simulation) {
    if let Some(old) = pick_old_release(simulation) {
        simulation.delete(Kind::Release, old.name());
        go_back_to(simulation, &old);
    }
}

/// The release that has a pin, as it is or last was. Sometimes it is any release.
fn pick_pinning_release(simulation: &mut Simulation) -> Option<Value> {
    let pins = simulation.store.objects.all(Kind::Deployments).flat_map(|record| record.list("spec.pins"));
    let pin = simulation.random.pick_from(pins)?;
    let release = Value::clone(&simulation.facts.last_by_uid[pin.text("key")]);
    if simulation.random.chance(8) { pick_release(simulation) } else { Some(release) }
}

fn unpin(simulation: &mut Simulation) {
    match pick_pinning_release(simulation) {
        Some(release) => submit_action(simulation, &release, json!({"action": "Unpin"})),
        None => go_back(simulation),
    }
}

fn delete_and_unpin(simulation: &mut Simulation) {
    if let Some(release) = pick_pinning_release(simulation) {
        simulation.delete(Kind::Release, release.name());
        submit_action(simulation, &release, json!({"action": "Unpin"}));
    }
}

fn act_on_a_release_that_goes_back(simulation: &mut Simulation) {
    let releases = simulation.store.objects.all(Kind::Release).filter(|it| goes_back(it));
    let Some(release) = simulation.random.pick_from(releases).cloned() else { return go_back(simulation) };
    let verb = match release.text("status.phase") {
        "Completed" => "Rollback",
        "Failed" | "Cancelled" => simulation.random.pick(&["Retry", "Retry", "Rollback"]),
        _ => "Cancel",
    };
    act(simulation, &release, verb);
}

/// Creates a release with `spec.goBack`, as a user could without the admission policy. It may be a copy of a true one.
fn forge(simulation: &mut Simulation) {
    let Some(old) = pick_old_release(simulation) else { return };
    let mut spec = old["spec"].clone();
    if is_ordinary(&old) {
        let actions = simulation.store.objects.all(Kind::Action).filter(|it| it.text("spec.action") == "GoBack");
        let action = simulation.random.pick_from(actions).map_or("none", Json::name);
        spec["goBack"] = json!({"action": action, "release": old.name(), "environment": ENVIRONMENTS[0]});
    }
    let name = format!("forged-{}", simulation.store.history.len());
    create(simulation, json!({"metadata": {"name": name}, "spec": spec}));
}
