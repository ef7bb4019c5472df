//! Every gate of a run was open when the hub sent its start, by what that hub knew.

use serde_json::Value;

use super::{capacity, membership, predecessors, rollouts};
use crate::release::tests::simulation::api_server::objects::Kind;
use crate::release::tests::simulation::check::facts::Facts;
use crate::release::tests::simulation::check::query::definitions::definition;
use crate::release::tests::simulation::check::query::going_back::is_trusted;
use crate::release::tests::simulation::check::query::progress::{has_applied, is_done, is_group, last_attempts};
use crate::release::tests::simulation::check::query::{environments, graph, time};
use crate::release::tests::simulation::check::result::{CheckResult, ensure};
use crate::release::tests::simulation::check::start::Start;
use crate::release::tests::simulation::coverage::Coverage;
use crate::release::tests::simulation::json::Json;

pub fn check_gates_were_open(facts: &Facts, start: &Start, coverage: &mut Coverage) -> CheckResult {
    let known = &start.sent.known;
    ensure!(known.get(Kind::Cluster, start.worker).is_some(), "a run started on a worker that is not registered");
    ensure!(!start.known_owner.flag("status.cancelling"), "a run started after a Cancel");
    let is_for_a_group = is_group(start.known_owner);
    let (releases, leader) = (start.releases(), start.leader());
    if start.is_finally() {
        return Ok(());
    }
    if start.is_rollback() {
        let is_requested =
            start.known_owner.list("status.rollbacksOwed").first().is_some_and(|owed| owed.flag("requested"));
        return if is_requested { Ok(()) } else { check_not_paused(start, leader.unwrap_or(&Value::Null)) };
    }
    // Going back without gates depends only on what other releases have done.
    let is_working = match is_trusted(start.known_owner) {
        true => [Kind::Release, Kind::Deployments]
            .iter()
            .all(|it| known.get(Kind::FailingWatch, &format!("{it:?}")).is_none()),
        false => known.all(Kind::FailingWatch).next().is_none(),
    };
    ensure!(is_working, "a stage started while a watch was failing");
    ensure!(!start.calendar.is_null() || is_trusted(start.known_owner), "a stage started without a calendar");
    capacity::check_start_has_a_slot(facts, start, coverage)?;
    rollouts::check_within_max_failures(start)?;
    if is_trusted(start.known_owner) {
        coverage.record_if(
            start.calendar.flag("spec.paused") || !time::is_open(start.calendar, start.sent.at),
            "goBack:pausedOrClosed",
        );
        let is_stopped = start.known_owner.flag("spec.paused") || start.known_owner.is_deleting();
        ensure!(!is_stopped, "a stage started for a release that was paused or deleted");
        return Ok(());
    }
    if let Some(leader) = leader {
        check_not_paused(start, leader)?;
        check_due(start, leader, coverage)?;
        ensure!(!leader.is_deleting(), "a stage started for a release that was deleted");
    }
    releases.iter().chain([&start.known_owner]).try_for_each(|owner| check_soaked(start, owner, coverage))?;
    let is_expedited = releases.iter().all(|release| release.is_finished() || has_applied(release, "Expedite"));
    check_calendar_is_open(start, is_expedited, coverage)?;
    if is_for_a_group {
        membership::check_members_are_ready(start, coverage)
    } else {
        predecessors::check_predecessors_are_done(start, coverage)
    }
}

fn check_not_paused(start: &Start, release: &Value) -> CheckResult {
    ensure!(!start.calendar.flag("spec.paused"), "a run started under a paused calendar");
    ensure!(!release.flag("spec.paused"), "a run started for a paused release");
    Ok(())
}

fn check_due(start: &Start, release: &Value, coverage: &mut Coverage) -> CheckResult {
    coverage.record_if(start.stage.has("timeOffset"), "start:timeOffset");
    let due = release.time("status.time").ok_or("a stage started for a release that has no time")?;
    let asked = release.time("spec.time").or(release.time("metadata.creationTimestamp"));
    ensure!(Some(due) >= asked, "a release's time is earlier than was asked");
    let due = time::add_offset(start.calendar, due, start.stage.text("timeOffset"));
    ensure!(start.sent.at >= due, "a stage started before its time, {due}");
    Ok(())
}

fn check_soaked(start: &Start, owner: &Value, coverage: &mut Coverage) -> CheckResult {
    let ancestors = graph::ancestors(definition(owner, &start.sent.known), start.stage_name());
    let done = ancestors.into_iter().filter(|stage| is_done(owner, stage.text("name")));
    let runs = done.flat_map(|stage| last_attempts(owner, stage.text("name"))).flatten();
    let completed = runs.map(|(record, _)| record).filter(|record| record["status"] == "Completed");
    let Some(completed) = completed.filter_map(|record| record.time("completionTime")).max() else { return Ok(()) };
    coverage.record_if(start.stage.has("soakBefore"), "start:soakBefore");
    ensure!(
        start.sent.at >= completed + time::duration(start.stage.text("soakBefore")),
        "a stage started before its soak had ended"
    );
    Ok(())
}

fn check_calendar_is_open(start: &Start, is_expedited: bool, coverage: &mut Coverage) -> CheckResult {
    for limit in ["hours", "weekdays", "skipDays", "freezes"] {
        coverage.record_if(!start.calendar["spec"].list(limit).is_empty(), &format!("start:{limit}"));
    }
    let freezes: Vec<_> = time::freezes(&start.sent.known, start.worker, start.sent.at).collect();
    let is_open = time::is_open(start.calendar, start.sent.at);
    ensure!(!freezes.iter().any(|freeze| freeze.flag("spec.hard")), "a stage started in a hard freeze");
    ensure!(is_expedited || freezes.is_empty(), "a stage started in a freeze");
    ensure!(is_expedited || is_open, "a stage started while its calendar was closed");
    let is_window_closed =
        || !environments::is_window_open(start.definition, start.environment(), &start.sent.known, start.sent.at);
    coverage.record_if(!is_expedited && is_window_closed(), "start:afterWindowClosed");
    let is_in_a_rollout = !start.run.hub_metadata("replica").is_empty();
    if let Some(added) = environments::added_at(start.stage_name(), start.definition, &start.calendar["spec"]) {
        coverage.record("start:addedEnvironment");
        let is_open =
            environments::is_window_open(start.definition, added.text("name"), &start.sent.known, start.sent.at);
        ensure!(
            is_open || is_expedited || is_in_a_rollout,
            "a stage started outside the window of its new environment"
        );
    }
    coverage.record_if(!is_open || !freezes.is_empty(), "start:expedited");
    Ok(())
}
