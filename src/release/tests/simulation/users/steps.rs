//! Choosing what a user does next. The tables give each step its weight.

use serde_json::Value;

use super::{actions, edits, going_back, graph_edits, obstacles, placement, releases};
use crate::release::tests::simulation::faults;
use crate::release::tests::simulation::json::Json;
use crate::release::tests::simulation::state::{Simulation, UserStep};

const RELEASE_STEPS: [(u32, UserStep); 14] = [
    (16, releases::create_release),
    (6, releases::create_next_release),
    (5, actions::retry_a_failure),
    (24, actions::act_on_a_release),
    (12, actions::approve_all),
    (4, obstacles::toggle_release_pause),
    (2, actions::reject),
    (1, actions::submit_many_refused_actions),
    (3, obstacles::toggle_calendar_pause),
    (1, obstacles::delete_or_recreate_calendar),
    (6, obstacles::toggle_freeze),
    (2, obstacles::toggle_worker_registration),
    (2, obstacles::cancel_on_the_worker),
    (4, obstacles::remove_obstacles),
];

const EDIT_STEPS: [(u32, UserStep); 8] = [
    (5, edits::edit_params),
    (9, edits::amend),
    (6, edits::edit_stages),
    (4, edits::toggle_approval_gate),
    (3, edits::edit_calendar),
    (4, edits::edit_templates),
    (7, releases::delete_release),
    (3, releases::export_and_delete),
];

/// The edits in a history with graphs.
const GRAPH_EDIT_STEPS: [(u32, UserStep); 9] = [
    (3, edits::edit_params),
    (9, edits::amend),
    (6, graph_edits::edit_stages),
    (12, graph_edits::edit_environments),
    (3, edits::toggle_approval_gate),
    (3, edits::edit_calendar),
    (2, edits::edit_templates),
    (7, releases::delete_release),
    (2, releases::export_and_delete),
];

const PLACEMENT_STEPS: [(u32, UserStep); 7] = [
    (4, placement::edit_limit),
    (2, obstacles::toggle_worker_pause),
    (5, placement::toggle_taint),
    (2, placement::relabel),
    (5, placement::edit_policy),
    (3, placement::evict),
    (4, faults::cut_off_a_worker),
];

pub fn take_random_step(simulation: &mut Simulation) {
    let steps: &[_] = match () {
        () if simulation.features.placement > 0 && simulation.random.chance(40) => &PLACEMENT_STEPS,
        () if simulation.random.chance(simulation.features.edits) => edit_steps(simulation),
        () => &RELEASE_STEPS,
    };
    simulation.random.pick_weighted(steps)(simulation);
}

fn edit_steps(simulation: &Simulation) -> &'static [(u32, UserStep)] {
    if simulation.features.graph.is_some() { &GRAPH_EDIT_STEPS } else { &EDIT_STEPS }
}

/// Sometimes taints a worker, evicts a release or cuts a worker off while an idempotent stage runs. Chance alone
/// would seldom give a run a cause to move.
pub fn maybe_force_a_move(simulation: &mut Simulation) {
    let objects = &simulation.store.objects;
    let is_idempotent = |run: &Value| {
        let stage = objects.calendar().and_then(|calendar| calendar.named("spec.pipelines", run.hub_metadata("stage")));
        stage.is_some_and(|stage| stage.flag("idempotent"))
    };
    if objects.runs().any(|(_, run)| run.outcome().is_none() && is_idempotent(run)) && simulation.random.chance(40) {
        let step =
            simulation.random.pick::<UserStep>(&[placement::toggle_taint, placement::evict, faults::cut_off_a_worker]);
        step(simulation);
    }
}

/// What users do when they find the hub at rest: remove obstacles, fix mistakes, approve, retry and release again.
pub fn unblock_releases(simulation: &mut Simulation) {
    obstacles::remove_obstacles(simulation);
    edits::fix_invalid_releases(simulation);
    if simulation.random.chance(simulation.features.edits) {
        let steps = edit_steps(simulation);
        simulation.random.pick_weighted(steps)(simulation);
    }
    releases::restore_exports(simulation);
    actions::approve_all(simulation);
    (0..2).for_each(|_| going_back::maybe_take_a_step(simulation));
    if simulation.random.chance(50) {
        actions::act_on_a_release(simulation);
    } else if simulation.random.chance(40) {
        actions::retry_a_failure(simulation);
    }
    if simulation.random.chance(30) {
        releases::create_next_release(simulation);
    }
    if simulation.features.graph.is_some() && simulation.random.chance(30) {
        releases::create_release(simulation);
    }
}
