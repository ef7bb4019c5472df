//! Submitting `ReleaseAction`s. Amends are in [`super::edits`].

use std::collections::BTreeSet;

use serde_json::{Value, json};

use crate::release::tests::simulation::api_server::objects::Kind;
use crate::release::tests::simulation::check::query::waits;
use crate::release::tests::simulation::json::Json;
use crate::release::tests::simulation::names::{STAGES, USERS, WORKERS};
use crate::release::tests::simulation::selection::pick_release;
use crate::release::tests::simulation::state::Simulation;

/// Submits an action, which mostly suits the release's phase and sometimes is any at all.
pub fn act_on_a_release(simulation: &mut Simulation) {
    let Some(release) = pick_release(simulation) else { return };
    let verbs: &[&str] = match release.text("status.phase") {
        _ if simulation.random.chance(20) => &["Approve", "Cancel", "Retry", "Skip", "Rollback", "Expedite"],
        "Failed" | "Cancelled" => &["Retry", "Retry", "Retry", "Skip", "Rollback"],
        "Completed" => &["Rollback"],
        "Superseded" if release.has("status.environments") => &["Rollback", "Rollback", "Retry"],
        _ if release.list("status.stages").iter().any(|it| it["state"] == "Failed")
            && simulation.features.graph.is_some() =>
        {
            &["Retry", "Retry", "Skip", "Cancel"]
        }
        _ if release.has("status.placements") => &["Cancel", "Expedite", "Skip", "Skip", "Retry"],
        _ => &["Cancel", "Cancel", "Expedite", "Expedite", "Skip"],
    };
    let verb = simulation.random.pick(verbs);
    act(simulation, &release, verb);
}

pub fn retry_a_failure(simulation: &mut Simulation) {
    let has_failed = |release: &&Value| release.text("status.phase") == "Failed" && !release.has("status.overtakenBy");
    if let Some(release) =
        simulation.random.pick_from(simulation.store.objects.all(Kind::Release).filter(has_failed)).cloned()
    {
        act(simulation, &release, "Retry");
    }
}

fn releases_awaiting_approval(simulation: &Simulation) -> Vec<Value> {
    simulation.store.objects.all(Kind::Release).filter(|release| !waits::digests(release).is_empty()).cloned().collect()
}

pub fn approve_all(simulation: &mut Simulation) {
    for release in releases_awaiting_approval(simulation) {
        let approvers = if simulation.features.approval_policies > 0 { simulation.random.within(1..=3) } else { 1 };
        (0..approvers * waits::digests(&release).len() as i64).for_each(|_| act(simulation, &release, "Approve"));
    }
}

pub fn reject(simulation: &mut Simulation) {
    if let Some(release) = simulation
        .random
        .pick_from(releases_awaiting_approval(simulation).into_iter())
        .or_else(|| pick_release(simulation))
    {
        act(simulation, &release, "Reject");
    }
}

/// Causes more refusals than a status keeps.
pub fn submit_many_refused_actions(simulation: &mut Simulation) {
    if let Some(release) = pick_release(simulation).filter(|_| simulation.random.chance(30)) {
        let spec = json!({"action": "Retry", "stage": "none"});
        (0..20).for_each(|_| submit_action(simulation, &release, spec.clone()));
    }
}

/// Submits an action with this verb, and with random options.
pub fn act(simulation: &mut Simulation, release: &Value, verb: &str) {
    let mut spec = json!({"action": verb});
    if verb == "Approve" {
        spec["digest"] = json!(match Vec::from_iter(waits::digests(release)).as_slice() {
            [] => "bad",
            [only] => only,
            several => simulation.random.pick(several),
        });
    }
    if verb == "Cancel" && simulation.random.chance(30) {
        spec["force"] = json!(true);
    }
    if !matches!(verb, "Cancel" | "Expedite") && simulation.random.chance(15) {
        spec["stage"] = json!(simulation.random.pick(&STAGES[..3]));
    }
    if simulation.features.graph.is_some() && matches!(verb, "Retry" | "Skip" | "Rollback" | "Reject") {
        let is_of_interest = |stage: &&Value| verb == "Rollback" || matches!(stage.text("state"), "Failed" | "Waiting");
        let stage = simulation.random.pick_from(release.list("status.stages").iter().filter(is_of_interest));
        if let Some(stage) = stage.filter(|_| simulation.random.chance(40)) {
            spec["stage"] = stage["name"].clone();
        }
    }
    if matches!(verb, "Retry" | "Skip" | "Rollback")
        && simulation.features.placement > 0
        && simulation.random.chance(55)
    {
        let not_completed = release.records().iter().filter(|record| record["status"] != "Completed");
        let not_completed = not_completed.map(|record| record.text("cluster")).filter(|worker| !worker.is_empty());
        let any = simulation.random.pick(&WORKERS);
        let named =
            [simulation.random.pick_from(not_completed.chain([any])), simulation.random.chance(20).then_some(any)];
        spec["clusters"] = named.into_iter().flatten().collect::<BTreeSet<_>>().into_iter().collect();
    }
    submit_action(simulation, release, spec);
}

/// Creates the `ReleaseAction`, in the name of a random user.
pub fn submit_action(simulation: &mut Simulation, release: &Value, mut spec: Value) {
    spec["release"] = json!(release.name());
    spec["by"] = json!(simulation.random.pick_weighted(&[(2, USERS[0]), (4, USERS[1]), (4, USERS[2]), (1, USERS[3])]));
    if simulation.random.chance(50) {
        spec["releaseUID"] = json!(release.uid());
    }
    let name = format!("{}-{}", spec.text("action").to_lowercase(), simulation.store.history.len());
    simulation.create(Kind::Action, json!({"metadata": {"name": name}, "spec": spec}));
}
