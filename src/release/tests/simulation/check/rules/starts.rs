//! A run starts only if it is claimed, once, in the order of the stages, and for a reason.

use serde_json::Value;

use super::{approvals, entries, finally, gates, going_back, needs, pins, previous, rollbacks, seals, targets, turns};
use crate::release::tests::simulation::api_server::history::SendContext;
use crate::release::tests::simulation::check::facts::Facts;
use crate::release::tests::simulation::check::query::checks::is_failed_check;
use crate::release::tests::simulation::check::query::definitions::{definition_at, stage_in};
use crate::release::tests::simulation::check::query::progress::{
    self, applied_actions, has_ended, is_done, is_group, is_shared, record_of,
};
use crate::release::tests::simulation::check::query::runs::{are_runs_of_the_same, has_finalizer, is_rollback};
use crate::release::tests::simulation::check::query::{graph, policies};
use crate::release::tests::simulation::check::result::{CheckResult, ensure};
use crate::release::tests::simulation::check::start::Start;
use crate::release::tests::simulation::coverage::Coverage;
use crate::release::tests::simulation::json::Json;
use crate::release::tests::simulation::names::Worker;

/// Applies every rule on starts, in this file and in others.
pub fn check_start(
    facts: &Facts,
    worker: Worker,
    run: &Value,
    sent: &SendContext,
    coverage: &mut Coverage,
) -> CheckResult {
    check_attempt_starts_once(facts, run)?;
    if facts.abandoned.contains(run.uid()) {
        return Ok(());
    }
    let owner = facts.owner_of(run);
    ensure!(record_of(owner, run).is_some_and(|record| !has_ended(record)), "a run started that is not claimed");
    let is_protected = has_finalizer(run) || facts.truth.owner(owner.uid()).is_none();
    ensure!(is_protected, "a run started without its finalizer");
    let known_owner = sent.known.owner(owner.uid()).ok_or("a run started for something that was known to be gone")?;
    let calendar = sent.known.calendar().unwrap_or(&Value::Null);
    let undone = progress::attempt_undone_by(owner, run).filter(|_| is_rollback(run));
    let definition = definition_at(undone.unwrap_or(&known_owner["status"]).text("revision"), &facts.truth);
    let stage = stage_in(definition, run.hub_metadata("stage")).ok_or("a stage started that is not in its revision")?;
    let start = Start { run, worker, sent, owner, known_owner, calendar, definition, stage };

    going_back::check_start(facts, &start, coverage)?;
    pins::check_start(facts, &start)?;
    check_earlier_runs_have_ended(facts, &start)?;
    targets::check_no_overlap_on_worker(facts, &start, coverage)?;
    if start.is_rollback() {
        rollbacks::check_rollback_is_owed(facts, &start, coverage)?;
        seals::check_rollback_matches_attempt(facts, &start, coverage)?;
        previous::check_previous_param(facts, &start, coverage)?;
    } else if start.is_finally() {
        seals::check_run_matches_record(facts, &start)?;
        finally::check_start(facts, &start, coverage)?;
    } else {
        seals::check_run_matches_seal(facts, &start, coverage)?;
        check_earlier_stages_are_done(&start)?;
        needs::check_start(facts, &start, coverage)?;
        check_repeat(facts, &start, coverage)?;
        approvals::check_start_is_approved(facts, &start, coverage)?;
    }
    if !is_group(owner) {
        entries::check_start(facts, &start)?;
        turns::check_turn(facts, &start, coverage)?;
    }
    gates::check_gates_were_open(facts, &start, coverage)
}

fn check_attempt_starts_once(facts: &Facts, run: &Value) -> CheckResult {
    let is_same = |other: &Value| {
        are_runs_of_the_same(run, other) && other.hub_metadata("attempt") == run.hub_metadata("attempt")
    };
    ensure!(!facts.started_by_owner_of(run).any(|(_, other)| is_same(other)), "an attempt started twice");
    Ok(())
}

fn check_earlier_runs_have_ended(facts: &Facts, start: &Start) -> CheckResult {
    let is_another_replica = |run: &Value| {
        ["stage", "rollback"].iter().all(|key| run.hub_metadata(key) == start.run.hub_metadata(key))
            && run.hub_metadata("replica").is_empty() == start.run.hub_metadata("replica").is_empty()
            && !are_runs_of_the_same(run, start.run)
    };
    let may_run_beside = |run: &Value| is_another_replica(run) || start.is_parallel_to(run);
    let is_live = |(worker, run): (Worker, &Value)| !may_run_beside(run) && facts.is_live(worker, run);
    ensure!(!facts.started_by_owner_of(start.run).any(is_live), "a run started while the one before it went on");
    Ok(())
}

/// Only a failure within `retries`, a move or a Retry makes another attempt.
fn check_repeat(facts: &Facts, start: &Start, coverage: &mut Coverage) -> CheckResult {
    let (mut earlier, mut last_outcome) = (0, None);
    for (_, run) in facts.started_by_owner_of(start.run).filter(|(_, run)| are_runs_of_the_same(run, start.run)) {
        earlier += i64::from(!record_of(start.owner, run).is_some_and(policies::was_moved));
        last_outcome = facts.last_by_uid[run.uid()].outcome().filter(|_| !facts.erased.contains(run.uid()));
    }
    coverage.record_if(earlier > 0, "start:retry");
    // A cancelled group resumes when one of its members is retried.
    let members =
        start.owner.list("status.members").iter().map(|member| facts.last_by_uid[member.text("key")].as_ref());
    let retries_and_skips = members
        .chain([start.owner])
        .flat_map(|owner| applied_actions(owner, "Retry").chain(applied_actions(owner, "Skip")));
    let rounds = 1 + retries_and_skips.count() as i64;
    let retries = |record: &Value| {
        let stage = definition_at(record.text("revision"), &facts.truth).named("pipelines", start.stage_name());
        stage.map_or(0, |stage| stage.number("retries"))
    };
    let retries = start.owner.records().iter().map(retries).fold(start.stage.number("retries"), i64::max);
    ensure!(earlier < rounds * (1 + retries), "a stage ran more often than it may");
    let was_undone = start.owner.records().iter().any(|record| record["rollbackOf"] == start.stage_name());
    let was_abandoned = facts.started_by_owner_of(start.run).any(|(_, run)| facts.abandoned.contains(run.uid()));
    let failed_its_check =
        start.owner.records().iter().any(|it| it["pipeline"] == start.stage_name() && is_failed_check(it));
    ensure!(
        last_outcome != Some(true) || failed_its_check || was_undone || was_abandoned,
        "a stage that had succeeded ran again"
    );
    Ok(())
}

fn check_earlier_stages_are_done(start: &Start) -> CheckResult {
    let (owner, is_for_a_group) = (start.owner, is_group(start.owner));
    ensure!(is_shared(owner, start.stage) == is_for_a_group, "the wrong one of a release and its group ran a stage");
    let mut before = graph::ancestors(start.definition, start.stage_name()).into_iter();
    // A Retry makes up for a tolerated failure that was undone, but not in a shared stage that every member has passed.
    // Nor does a group repeat a stage that each member ran itself, before an Amend made it shared.
    let have_all_members_passed = |stage: &str| is_for_a_group && start.releases().iter().all(|it| is_done(it, stage));
    let is_passed = |stage: &str| is_done(owner, stage) || have_all_members_passed(stage);
    let is_missed = |stage: &&Value| (!is_for_a_group || is_shared(owner, stage)) && !is_passed(stage.text("name"));
    before.find(is_missed).map_or(Ok(()), |stage| Err(format!("a stage started before {} was done", stage["name"])))
}
