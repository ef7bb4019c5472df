//! The `finally` stages run once for each ending, after the rollbacks, and see how the release ended.

use serde_json::Value;

use crate::release::tests::simulation::check::ending_log::{Ending, EndingLog};
use crate::release::tests::simulation::check::facts::Facts;
use crate::release::tests::simulation::check::hub_update::HubUpdate;
use crate::release::tests::simulation::check::query::definitions::{self, definition};
use crate::release::tests::simulation::check::query::going_back::is_ordinary;
use crate::release::tests::simulation::check::query::progress::{self, has_ended, last_completed_run, own_records};
use crate::release::tests::simulation::check::query::runs::has_finalizer;
use crate::release::tests::simulation::check::query::{environments, time};
use crate::release::tests::simulation::check::result::{CheckResult, ensure};
use crate::release::tests::simulation::check::start::Start;
use crate::release::tests::simulation::coverage::Coverage;
use crate::release::tests::simulation::json::Json;
use crate::release::tests::simulation::names::own_result;

pub fn check_status(facts: &mut Facts, update: &HubUpdate, coverage: &mut Coverage) -> CheckResult {
    let mut log = facts.endings.remove(update.new.uid()).unwrap_or_default();
    note_ending(&mut log, update);
    for (index, record) in update.added_records() {
        if record.flag("finally") {
            check_record(facts, &mut log, update, index, coverage)?;
        } else if record.has("uid") {
            check_all_have_ended(&log, update.new).map_err(|violation| format!("it went on, and {violation}"))?;
            coverage.record_if(!log.served.is_empty(), "finally:beforeARetry");
            (log.unserved, log.served) = Default::default();
        }
    }
    facts.endings.insert(update.new.uid().to_owned(), log);
    Ok(())
}

/// An ending counts once the release has finished, and has no run or rollback left.
fn note_ending(log: &mut EndingLog, update: &HubUpdate) {
    let HubUpdate { old, new, sent } = update;
    let finally = if is_ordinary(new) { definition(new, &sent.known).list("finally") } else { &[] };
    let is_cancelled = update.applied("Cancel").is_some() && old.has("status.ending.owed");
    // A Rollback does not wait for the stages that have yet to start. They run once, after it.
    let is_cut_short = is_cancelled || update.applied("Rollback").is_some();
    for ending in log.unserved.iter_mut().chain(&mut log.served) {
        ending.stages.retain(|name| !is_cut_short && finally.iter().any(|stage| stage["name"] == *name));
    }
    if update.applied("Rollback").is_some() {
        log.unserved.clear();
    }
    let is_reopened = old.number("status.round") != new.number("status.round");
    let has_ended_anew = old.text("status.phase") != new.text("status.phase") || is_reopened;
    // An Amend adds no `finally` stages to an ending that has happened.
    log.is_ending = new.is_finished() && if has_ended_anew { !finally.is_empty() } else { log.is_ending };
    let is_quiet = !new.has("status.rollbacksOwed") && own_records(new).all(|it| has_ended(it) || it.flag("finally"));
    if log.is_ending && is_quiet && own_records(new).any(progress::may_have_run) {
        log.is_ending = false;
        let stages = finally.iter().map(|stage| stage.text("name").to_owned()).filter(|_| !is_cancelled).collect();
        log.unserved.push(Ending { outcomes: outcomes(new), earlier_records: own_records(old).count(), stages });
    }
}

fn outcomes(release: &Value) -> Vec<&'static str> {
    let is_a_reopening = |action: &&Value| {
        matches!(action.text("action"), "Retry" | "Skip" | "Rollback") && !action.has("refused") && !action.has("group")
    };
    if release.list("status.actions").iter().rfind(is_a_reopening).is_some_and(|last| last["action"] == "Rollback") {
        let last = release.records().iter().rfind(|record| !record.flag("finally"));
        let is_undone = last.is_some_and(|last| last.has("rollbackOf") && last["status"] == "Completed");
        // Whether every rollback completed is for the rules on rollbacks to say.
        let may_be_partial = progress::has_applied(release, "Cancel")
            || release.records().iter().any(|it| it.has("rollbackOf") && it["status"] != "Completed");
        return [is_undone.then_some("RolledBack"), (!is_undone || may_be_partial).then_some("Failed")]
            .into_iter()
            .flatten()
            .collect();
    }
    let was_cancelled = progress::has_applied(release, "Cancel") || release.records().iter().any(progress::ended_badly);
    match release.text("status.phase") {
        "Completed" => vec!["Completed"],
        "Failed" => vec!["Failed"],
        "Superseded" => vec!["Superseded"],
        _ if !release.is_deleting() => vec!["Cancelled"],
        _ if was_cancelled => vec!["Cancelled", "Deleted"],
        _ => vec!["Deleted"],
    }
}

/// Checks a new record of a `finally` stage. The first since the earlier ones were set aside begins another ending.
fn check_record(
    facts: &Facts,
    log: &mut EndingLog,
    update: &HubUpdate,
    index: usize,
    coverage: &mut Coverage,
) -> CheckResult {
    let (release, record) = (update.new, &update.new.records()[index]);
    let name = record.text("pipeline");
    let current: Vec<_> =
        release.records()[..index].iter().filter(|it| it.flag("finally") && !it.flag("resumed")).collect();
    if current.is_empty() && !record.flag("resumed") {
        ensure!(!log.unserved.is_empty(), "{name} is due, and the release has not ended since it last was");
        coverage.record_if(release.records()[..index].iter().any(|it| it.flag("finally")), "finally:again");
        log.served = std::mem::take(&mut log.unserved);
    }
    let stage = definitions::stage(release, name, &update.sent.known);
    let same: Vec<_> =
        current.iter().filter(|it| it["pipeline"] == name && it["replica"] == record["replica"]).collect();
    ensure!(!same.iter().any(|it| progress::counts_as_passed(it)), "{name} ran twice for one ending");
    if record.has("uid") {
        let failures = same.iter().filter(|it| progress::is_failure(it)).count() as i64;
        coverage.record_if(failures > 0, "finally:retry");
        ensure!(failures <= stage.number("retries"), "{name} ran more often than it may");
        log.outcomes
            .insert(record.text("uid").to_owned(), log.served.iter().flat_map(|it| it.outcomes.clone()).collect());
    } else if record["reason"] == "NotInEnvironment" {
        let environment = stage.text("environment");
        let is_overtaken = facts.newer_entrants(release, environment).next().is_some()
            || environments::is_overtaken_in(release, environment)
            || release.has("status.overtakenBy");
        let is_out = !environment.is_empty() && (!environments::has_entered(release, environment) || is_overtaken);
        ensure!(is_out, "{name} was skipped, though the release is the newest in its environment");
    }
    Ok(())
}

/// Each `finally` stage has run, or been skipped, since the release ended.
fn check_all_have_ended(log: &EndingLog, release: &Value) -> CheckResult {
    for ending in log.served.iter().chain(&log.unserved) {
        for stage in &ending.stages {
            let mut since =
                own_records(release).skip(ending.earlier_records).filter(|it| it["pipeline"] == *stage).peekable();
            ensure!(
                since.peek().is_some() && since.all(has_ended),
                "{stage} has not run for its ending as {:?}",
                ending.outcomes
            );
        }
    }
    Ok(())
}

/// Checks a release that is at rest with no work left, or that goes. One that an action has just reopened may be
/// deleted before it has its finalizer again.
pub fn check_none_is_lost(facts: &Facts, release: &Value) -> CheckResult {
    let is_unprotected = !has_finalizer(release) && release.number("status.round") > 0 && progress::is_busy(release);
    let log = facts.endings.get(release.uid()).filter(|_| !is_unprotected);
    log.map_or(Ok(()), |log| check_all_have_ended(log, release))
}

pub fn check_start(facts: &Facts, start: &Start, coverage: &mut Coverage) -> CheckResult {
    let Start { run, known_owner, sent, .. } = start;
    let (got, true_ones) =
        (run.param("_outcome").unwrap_or_default(), &facts.endings[start.owner.uid()].outcomes[run.uid()]);
    coverage.record(format!("finally:{got}"));
    coverage.record_if(!start.environment().is_empty(), "finally:environment");
    ensure!(
        true_ones.contains(&got),
        "a finally stage got the outcome {got:?}, and the release ended as {true_ones:?}"
    );

    for stage in progress::stages(start.definition).iter().map(|stage| stage.text("name")) {
        let (name, source) = (own_result(stage), last_completed_run(known_owner, stage));

        let given = source.and_then(|record| record["results"][&name].as_str());
        ensure!(given.is_none() || run.param(&name) == given, "a finally stage did not get the result of {stage}");
    }
    let last = progress::attempt_before_finally(known_owner, start.stage);
    let own = definitions::params_after_amendments(
        last.map_or(known_owner.list("status.amendments").len(), |it| it.number("amendment") as usize),
        known_owner,
        &facts.truth,
    );
    ensure!(
        run.param("version") == own.get("version").map(String::as_str),
        "a finally stage did not get the params of the last attempt"
    );

    let mut freezes = time::freezes(&sent.known, start.worker, sent.at);
    ensure!(!freezes.any(|freeze| freeze.flag("spec.hard")), "a finally stage started in a hard freeze");
    let is_paused = start.calendar.flag("spec.paused") || known_owner.flag("spec.paused");
    coverage.record_if(is_paused || !time::is_open(start.calendar, sent.at), "finally:pausedOrClosed");
    Ok(())
}
