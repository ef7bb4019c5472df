//! What a failure covers is rolled back on every worker that it ran on, last stage first, and nothing else is.

use serde_json::Value;

use crate::release::tests::simulation::check::facts::Facts;
use crate::release::tests::simulation::check::hub_update::HubUpdate;
use crate::release::tests::simulation::check::query::checks::{is_checked_by, is_failed_check};
use crate::release::tests::simulation::check::query::definitions::{definition, definition_at, rollback_scope};
use crate::release::tests::simulation::check::query::going_back::is_trusted;
use crate::release::tests::simulation::check::query::progress::{
    self, ended_badly, has_applied, has_ended, is_done, is_failure, is_main_attempt, own_records,
};
use crate::release::tests::simulation::check::query::{environments, failures, graph};
use crate::release::tests::simulation::check::result::{CheckResult, ensure};
use crate::release::tests::simulation::check::start::Start;
use crate::release::tests::simulation::coverage::Coverage;
use crate::release::tests::simulation::json::Json;

fn undoes(record: &Value, stage: &Value, worker: &Value) -> bool {
    record["rollbackOf"] == *stage && record["cluster"] == *worker
}

/// Whether a failure of the stage `failed` undoes `stage`.
fn is_in_scope(definition: &Value, (failed, is_a_check): (&Value, bool), stage: &Value) -> bool {
    let scope = rollback_scope(definition);
    let is_in_its_environment = failed.has("environment") && failed["environment"] == stage["environment"];
    failed["name"] == stage["name"]
        || scope == "Release"
        || ((scope == "Environment" || is_a_check) && is_in_its_environment)
        || (is_a_check && is_checked_by(definition, failed, stage))
}

/// A failure calls for a rollback, and so does a rejection in an environment that the release has entered.
fn calls_for_rollback(release: &Value, attempt: &Value) -> bool {
    match failures::is_rejection(attempt) {
        true => environments::has_entered(release, attempt.text("environment")),
        false => ended_badly(attempt) && attempt["status"] != "Cancelled",
    }
}

pub fn check_rollback_is_owed(facts: &Facts, start: &Start, coverage: &mut Coverage) -> CheckResult {
    let (owner, name) = (start.owner, start.stage_name());
    coverage.record("start:rollback");
    let ran_here = |record: &Value| {
        record["pipeline"] == name && record["cluster"] == start.worker && progress::may_have_run(record)
    };
    ensure!(owner.records().iter().any(ran_here), "a rollback started where its stage never ran");
    check_descendants_go_first(facts, start, coverage)?;
    if has_applied(owner, "Rollback") {
        coverage.record_if(owner.text("status.phase") == "Superseded", "rollback:superseded");
        return Ok(());
    }
    let attempts = owner.records().iter().filter(|record| is_main_attempt(record));
    let last_attempts = attempts.flat_map(|record| progress::last_attempts(owner, record.text("pipeline")).flatten());
    let causes: Vec<_> = last_attempts
        .map(|(record, _)| record)
        .filter(|it| calls_for_rollback(owner, it) && !it.flag("resumed"))
        .collect();
    ensure!(!causes.is_empty(), "a rollback started though nothing had failed and nobody had asked");
    coverage.record_if(causes.iter().all(|cause| cause["pipeline"] != name), "start:earlierRollback");
    coverage.record_if(causes.iter().all(|cause| is_failed_check(cause)), "rollback:failedCheck");
    coverage.record_if(causes.iter().all(|cause| failures::is_rejection(cause)), "rollback:rejected");
    let covers_it = |cause: &&Value| {
        [cause.text("revision"), start.known_owner.text("status.revision")].iter().any(|revision| {
            let definition = definition_at(revision, &facts.truth);
            let [failed, stage] = [cause.text("pipeline"), name].map(|name| definition.named("pipelines", name));
            is_in_scope(
                definition,
                (failed.unwrap_or(&Value::Null), is_failed_check(cause)),
                stage.unwrap_or(start.stage),
            )
        })
    };
    // A failure also cuts short a rollout that was under way beside it.
    let is_cut_short = !graph::is_chain(start.definition) && !progress::has_passed(owner, name);
    ensure!(is_cut_short || causes.iter().any(covers_it), "a rollback left its scope");
    ensure!(start.stage["rollbackPolicy"] != "None", "a rollback started against its policy");
    let mut failed = current_rollbacks(owner).filter(|it| it["rollbackOf"] != name && it["status"] == "Failed");
    let definition = definition(owner, &facts.truth);
    ensure!(!failed.any(|failed| is_stopped_by(name, failed, definition)), "a rollback followed one that had failed");
    Ok(())
}

/// Whether the `failed` rollback keeps `stage` from being undone. In a graph, it stops its own environment and all that
/// it or that environment needs.
fn is_stopped_by(stage: &str, failed: &Value, definition: &Value) -> bool {
    let beside = graph::stages_in(definition, failed.text("environment")).map(|it| it.text("name"));
    let mut stopped = beside.chain([failed.text("rollbackOf")]);
    graph::is_chain(definition) || stopped.any(|it| it == stage || graph::is_ancestor(definition, stage, it))
}

/// The records of the rollbacks since the last attempt, newest first.
fn current_rollbacks(owner: &Value) -> impl Iterator<Item = &Value> {
    owner.records().iter().rev().take_while(|record| record.has("rollbackOf") && !record.flag("resumed"))
}

/// An Amend may change the order of the stages, so this checks only what the stage's and the present revision agree on.
fn check_descendants_go_first(facts: &Facts, start: &Start, coverage: &mut Coverage) -> CheckResult {
    let definitions = [start.definition, definition(start.owner, &facts.truth)];
    let precedes = |one: &str, other: &str| definitions.iter().all(|it| graph::is_ancestor(it, one, other));
    for owed in start.owner.list("status.rollbacksOwed").iter().map(|owed| owed.text("stage")) {
        coverage
            .record_if(!graph::is_chain(start.definition) && precedes(owed, start.stage_name()), "rollback:inOrder");
        ensure!(!precedes(start.stage_name(), owed), "a stage was undone before {owed}, which needs it");
    }
    Ok(())
}

pub fn check_failure_owes_rollbacks(facts: &Facts, update: &HubUpdate, coverage: &mut Coverage) -> CheckResult {
    let HubUpdate { old, new, sent } = update;
    if old.is_finished() || !new.is_finished() || is_trusted(new) {
        return Ok(());
    }
    let definition = definition(new, &sent.known);
    if graph::is_chain(definition) && !failures::failed_stages(new, definition).iter().any(|it| it.has("verify")) {
        let last = new.records().iter().rfind(|record| is_main_attempt(record));
        let failed = last.filter(|last| new.text("status.phase") == "Failed" && !last.flag("shared"));
        return failed.map_or(Ok(()), |last| check_stage_is_owed(facts, update, &last["pipeline"], coverage));
    }
    // After a Cancel, the hub rolls nothing back.
    if old.flag("status.cancelling") || update.applied("Cancel").is_some() {
        return Ok(());
    }
    let mut causes = failures::failed_stages(new, definition);
    causes
        .retain(|failed| failures::unresolved_attempts(new, failed.text("name")).all(|it| calls_for_rollback(new, it)));
    let has_run = |failed: &&Value| {
        failures::unresolved_attempts(new, failed.text("name"))
            .any(|it| it.has("uid") || failures::is_rejection(it) || is_failed_check(it))
    };
    causes.retain(has_run);
    let has_failed_its_checks =
        |failed: &Value| failures::unresolved_attempts(new, failed.text("name")).any(is_failed_check);
    for stage in progress::stages(definition) {
        let is_covered =
            causes.iter().any(|failed| is_in_scope(definition, (failed, has_failed_its_checks(failed)), stage));
        let is_overtaken = facts.newer_entrants(new, stage.text("environment")).next().is_some()
            || environments::is_overtaken_in(new, stage.text("environment"));
        coverage.record_if(is_covered && is_overtaken && is_done(new, stage.text("name")), "rollback:leftToANewer");
        if is_covered && !is_overtaken {
            check_stage_is_owed(facts, update, &stage["name"], coverage)?;
        }
    }
    Ok(())
}

fn check_stage_is_owed(facts: &Facts, update: &HubUpdate, name: &Value, coverage: &mut Coverage) -> CheckResult {
    let HubUpdate { old, new, sent } = update;
    let is_to_be_undone = |worker: &Value| {
        let ran_there = |it: &&Value| it["pipeline"] == *name && it["cluster"] == *worker && progress::may_have_run(it);
        let revision = new.records().iter().rfind(ran_there).map_or("", |attempt| attempt.text("revision"));
        let stage = definition_at(revision, &sent.known).named("pipelines", name.as_str().unwrap());
        stage.is_some_and(|stage| {
            (stage.has("rollback") || stage.has("rollbackRef")) && stage["rollbackPolicy"] != "None"
        })
    };
    let owed = new.list("status.rollbacksOwed");
    coverage.record_if(owed.iter().filter(|owed| owed["stage"] == *name).count() > 1, "owed:several");
    for (index, record) in new.records().iter().enumerate().filter(|(_, record)| record["pipeline"] == *name) {
        let (worker, mut since) = (&record["cluster"], new.records()[index..].iter());
        let ends_it = |added: &Value| undoes(added, name, worker) || (added.has("rollbackOf") && is_failure(added));
        // A release that is superseded before its Retry has run repeats no rollback that failed.
        let is_final = |rollback: &Value| {
            rollback["status"] == "Completed" || rollback.flag("resumed") && new.text("status.phase") == "Superseded"
        };
        let needs_no_rollback = since.any(|later| undoes(later, name, worker) && is_final(later))
            || (record.flag("resumed") && !record.has("replica"))
            // The worker may have refused the rollback before the failure was stored.
            || new.records()[old.records().len()..].iter().any(ends_it);
        if record.has("uid")
            && !needs_no_rollback
            && facts.got_a_node(record.worker(), record.text("uid"))
            && is_to_be_undone(worker)
        {
            let is_owed = owed.iter().any(|owed| owed["stage"] == *name && owed["cluster"] == *worker);
            ensure!(is_owed, "a failure covers {name}, which ran on {worker}, and no rollback is owed there");
        }
    }
    Ok(())
}

/// A rollback stays owed until it ends, a Cancel is applied, the rollback of a later stage fails, or a newer release
/// enters its environment.
pub fn check_no_rollback_is_dropped(HubUpdate { old, new, sent }: &HubUpdate) -> CheckResult {
    let was_ended = |index| own_records(old).nth(index).is_some_and(has_ended);
    let ended = || own_records(new).enumerate().filter(|(index, record)| has_ended(record) && !was_ended(*index));
    let cancels = |owner| progress::applied_actions(owner, "Cancel").count();
    let is_cancelled = old.flag("status.cancelling") || cancels(new) > cancels(old);
    for owed in old.list("status.rollbacksOwed").iter().filter(|owed| !new.list("status.rollbacksOwed").contains(owed))
    {
        let settles = |record: &Value| {
            undoes(record, &owed["stage"], &owed["cluster"])
                || (is_failure(record)
                    && record["rollbackOf"] != owed["stage"]
                    && is_stopped_by(owed.text("stage"), record, definition(new, &sent.known)))
        };
        let attempt = new.records().iter().rfind(|record| record["pipeline"] == owed["stage"]);
        let is_overtaken = attempt.is_some_and(|it| environments::is_overtaken_in(new, it.text("environment")));
        ensure!(
            is_cancelled || is_overtaken || ended().any(|(_, record)| settles(record)),
            "a rollback was dropped: {owed}"
        );
    }
    Ok(())
}
