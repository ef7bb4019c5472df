//! The objects that exist before the first hub starts.

use serde_json::json;

use super::{going_back, placement, releases};
use crate::release::tests::simulation::api_server::objects::Kind;
use crate::release::tests::simulation::names::{NAMESPACE, WORKERS};
use crate::release::tests::simulation::state::Simulation;
use crate::release::tests::simulation::{generate, templates};

pub fn create_initial_objects(simulation: &mut Simulation) {
    install(simulation);
    if simulation.features.placement > 0 {
        placement::create_policies_and_open_workers(simulation);
    }
    let calendar = match simulation.graph_generator() {
        Some(mut generator) => generator.calendar(),
        None => generate::calendar(&mut simulation.random, &simulation.features, simulation.now),
    };
    simulation.create(Kind::Calendar, calendar);
    if simulation.features.recovery.is_some() && simulation.random.chance(40) {
        going_back::import(simulation);
    }
    (0..simulation.random.within(1..=3)).for_each(|_| releases::create_release(simulation));
}

/// Creates the namespace, the templates and the workers.
pub fn install(simulation: &mut Simulation) {
    simulation.create(Kind::Namespace, json!({"metadata": {"name": NAMESPACE, "labels": {"tier": "gold"}}}));
    simulation.create(Kind::Templates, templates::template_source(&simulation.features, 0));
    WORKERS.into_iter().for_each(|worker| placement::register_worker(simulation, worker));
}
