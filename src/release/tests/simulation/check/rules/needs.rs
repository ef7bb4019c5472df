//! A stage of a graph sees only its ancestors' results, runs beside only unrelated stages, and does not start after a
//! failure. [`super::starts`] checks that its ancestors are done.

use serde_json::Value;

use crate::release::tests::simulation::check::facts::Facts;
use crate::release::tests::simulation::check::hub_update::HubUpdate;
use crate::release::tests::simulation::check::query::definitions::definition;
use crate::release::tests::simulation::check::query::going_back::is_ordinary;
use crate::release::tests::simulation::check::query::progress::{
    completed_run, has_ended, is_done, is_main_attempt, stages,
};
use crate::release::tests::simulation::check::query::{environments, failures, graph};
use crate::release::tests::simulation::check::result::{CheckResult, ensure};
use crate::release::tests::simulation::check::start::Start;
use crate::release::tests::simulation::coverage::Coverage;
use crate::release::tests::simulation::json::Json;
use crate::release::tests::simulation::names::{STAGES, own_result};
use crate::release::tests::simulation::templates::ABSENT;

pub fn check_start(facts: &Facts, start: &Start, coverage: &mut Coverage) -> CheckResult {
    let Start { definition, known_owner, .. } = start;
    check_results(start, coverage)?;
    if graph::is_chain(definition) {
        return Ok(());
    }
    let is_beside =
        |(worker, run): (_, &Value)| run.hub_metadata("stage") != start.stage_name() && facts.is_live(worker, run);
    coverage.record_if(facts.started_by_owner_of(start.run).any(is_beside), "start:parallel");
    let needs = graph::needs(definition, start.stage_name());
    let position = |name: &str| stages(definition).iter().position(|stage| stage["name"] == name);
    coverage.record_if(needs.len() > 1, "start:join");
    coverage.record_if(needs.is_empty() && position(start.stage_name()) > Some(0), "start:secondRoot");
    coverage.record_if(needs.iter().any(|need| position(need) > position(start.stage_name())), "start:forwardNeed");
    check_no_failure_stops(start.stage, known_owner, definition, coverage)
}

/// In a chain, an Amend may leave the results of a stage that is no longer an ancestor.
fn check_results(start: &Start, coverage: &mut Coverage) -> CheckResult {
    let Start { run, known_owner, definition, .. } = start;
    let got = |name: &str| run.param(name).filter(|value| *value != ABSENT);
    let is_ancestor = |stage: &str| graph::is_ancestor(definition, stage, start.stage_name());
    let is_chain = graph::is_chain(definition);
    if known_owner.has("spec.group") {
        return Ok(());
    }
    for stage in STAGES {
        let (name, source) = (own_result(stage), completed_run(known_owner, stage));
        if is_ancestor(stage) {
            let given = source.and_then(|record| record["results"][&name].as_str());
            ensure!(
                got(&name) == given,
                "a stage got {:?} from its ancestor {stage}, which gave {given:?}",
                got(&name)
            );
        } else if !is_chain {
            coverage.record_if(source.is_some(), "start:siblingResult");
            ensure!(got(&name).is_none(), "a stage got a result of {stage}, which is not its ancestor");
        }
    }
    let listed = known_owner.list("status.stages").iter().map(|stage| stage.text("name"));
    let first = listed
        .filter(|stage| is_ancestor(stage))
        .filter_map(|stage| completed_run(known_owner, stage))
        .find(|record| record.has("results.receipt"));
    let is_first = got("receipt") == first.map(|record| record.text("results.receipt"));
    ensure!(is_chain || is_first, "a result that several ancestors give is not that of the first");
    Ok(())
}

/// After a failure, only another environment that the release is in goes on, or what a Retry of some workers needs.
fn check_no_failure_stops(stage: &Value, release: &Value, definition: &Value, coverage: &mut Coverage) -> CheckResult {
    for failed in failures::failed_stages(release, definition).into_iter().filter(|failed| *failed != stage) {
        let mut needed = graph::needed_from_outside(definition, failed.text("environment"))
            .chain(graph::ancestors(definition, failed.text("name")));
        if failures::is_retried_by_name(release, failed) && needed.any(|needed| needed == stage) {
            continue;
        }
        let is_elsewhere = stage["environment"] != failed["environment"];
        ensure!(
            is_elsewhere && environments::is_inside(release, stage.text("environment")),
            "{} went on after {} had failed",
            stage["name"],
            failed["name"]
        );
        coverage.record("start:afterFailureElsewhere");
    }
    Ok(())
}

pub fn check_status(update: &HubUpdate, coverage: &mut Coverage) -> CheckResult {
    let (new, definition) = (update.new, definition(update.new, &update.sent.known));
    if !new.has("status.revision") || !new.has("status.stages") {
        return Ok(());
    }
    for (index, claim) in update.added_records().filter(|(_, record)| is_main_attempt(record) && record.has("uid")) {
        // The same write may record a failure that the hub saw before it made the claim.
        if !graph::is_chain(definition) {
            let mut before = new.clone();
            before["status"]["pipelineRuns"] = new.records()[..index].into();
            let stage = definition.named("pipelines", claim.text("pipeline")).ok_or("a claim names no stage")?;
            check_no_failure_stops(stage, &before, definition, coverage)?;
        }
    }
    coverage.record_if(
        new.records().iter().any(|it| !has_ended(it)) && !failures::failed_stages(new, definition).is_empty(),
        "failure:besideARun",
    );
    check_stage_states(new, definition)
}

/// `status.stages` lists each stage once, after those that it needs, and agrees with the records.
fn check_stage_states(release: &Value, definition: &Value) -> CheckResult {
    let listed = release.list("status.stages");
    let position = |name: &str| listed.iter().position(|stage| stage["name"] == name);
    let finally = if is_ordinary(release) { definition.list("finally") } else { &[] };
    ensure!(listed.len() == stages(definition).len() + finally.len(), "status.stages is incomplete");
    for stage in stages(definition) {
        let name = stage.text("name");
        let index = position(name).ok_or("status.stages lacks a stage")?;
        let is_in_order = graph::needs(definition, name).into_iter().all(|need| position(need) < Some(index));
        ensure!(is_in_order, "status.stages has {name} before a stage that it needs");
        let state = listed[index].text("state");
        ensure!(
            !matches!(state, "Completed" | "Skipped") || is_done(release, name),
            "{name} is shown as {state} too soon"
        );
        ensure!(listed[index]["environment"] == stage["environment"], "{name} is shown in another environment");
    }
    Ok(())
}
