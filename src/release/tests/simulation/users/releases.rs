//! Creating and deleting releases, and creating them again without their statuses, as a backup tool does.

use serde_json::{Value, json};

use crate::release::tests::simulation::api_server::objects::Kind;
use crate::release::tests::simulation::generate;
use crate::release::tests::simulation::json::Json;
use crate::release::tests::simulation::selection::pick_release;
use crate::release::tests::simulation::state::Simulation;

const MAX_RELEASES: usize = 5;

pub fn create_release(simulation: &mut Simulation) {
    if simulation.store.objects.all(Kind::Release).count() < MAX_RELEASES {
        let calendar = simulation.last_calendar();
        let release = generate::release(&mut simulation.random, &simulation.features, &calendar, simulation.now);
        simulation.create(Kind::Release, release);
    }
}

/// Creates the next release of a finished release's name, and often deletes the finished one.
pub fn create_next_release(simulation: &mut Simulation) {
    let finished = simulation.store.objects.all(Kind::Release).filter(|release| release.is_finished());
    let (Some(last), calendar) = (simulation.random.pick_from(finished).cloned(), simulation.last_calendar()) else {
        return;
    };
    let mut next = generate::release(&mut simulation.random, &simulation.features, &calendar, simulation.now);
    next["spec"]["releaseName"] = last.at("spec.releaseName").clone();
    next["spec"]["runAfter"] = json!([]);
    if simulation.random.chance(60) || simulation.store.objects.all(Kind::Release).count() >= MAX_RELEASES {
        simulation.delete(Kind::Release, last.name());
    }
    simulation.create(Kind::Release, next);
}

pub fn delete_release(simulation: &mut Simulation) {
    if let Some(release) = pick_release(simulation) {
        simulation.delete(Kind::Release, release.name());
    }
}

pub fn export_and_delete(simulation: &mut Simulation) {
    let marked =
        simulation.store.objects.all(Kind::Release).filter(|release| !release.hub_metadata("sealed").is_empty());
    let Some(release) = simulation.random.pick_from(marked).cloned().or_else(|| pick_release(simulation)) else {
        return;
    };
    let mut metadata = release["metadata"].as_object().unwrap().clone();
    let keeps_finalizers = simulation.random.chance(50);
    metadata.retain(|key, _| match key.as_str() {
        "finalizers" => keeps_finalizers,
        key => ["name", "labels", "annotations"].contains(&key),
    });
    // The backup controller, which is not simulated, takes this label off a copy. No other controller sees it before.
    if let Some(labels) = metadata.get_mut("labels").and_then(|labels| labels.as_object_mut()) {
        labels.remove("yardmaster.dev/retired");
    }
    simulation.exports.push(json!({"metadata": metadata, "spec": release["spec"]}));
    simulation.delete(Kind::Release, release.name());
}

/// Creates each exported release again, as soon as its name is free.
pub fn restore_exports(simulation: &mut Simulation) {
    for export in std::mem::take(&mut simulation.exports) {
        match simulation.store.objects.get(Kind::Release, export.name()) {
            Some(release) if release.is_deleting() => simulation.exports.push(export),
            _ => simulation.create(Kind::Release, export),
        }
    }
}

pub fn remove_held_labels(simulation: &mut Simulation) {
    let remove = |release: &mut Value| release["metadata"]["labels"] = json!({});
    for held in simulation.all(Kind::Release).iter().filter(|release| !release.hub_metadata("held").is_empty()) {
        simulation.edit(Kind::Release, held.name(), remove);
    }
}
