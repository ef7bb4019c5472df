//! A status tells the truth about runs, forgets none, and reaches a final phase only for a reason.

use jiff::Timestamp;
use serde_json::Value;

use super::{moves, previous, turns};
use crate::release::tests::simulation::api_server::history::SendContext;
use crate::release::tests::simulation::api_server::objects::Kind;
use crate::release::tests::simulation::check::facts::Facts;
use crate::release::tests::simulation::check::hub_update::HubUpdate;
use crate::release::tests::simulation::check::query::checks::is_check;
use crate::release::tests::simulation::check::query::going_back::{gates_of_today, is_trusted};
use crate::release::tests::simulation::check::query::groups::is_being_deleted;
use crate::release::tests::simulation::check::query::progress::{
    self, applied_actions, are_attempts_at_the_same, ended_badly, has_applied, has_ended, has_passed, own_records,
    own_stages,
};
use crate::release::tests::simulation::check::query::{definitions, environments, graph, time};
use crate::release::tests::simulation::check::result::{CheckResult, ensure};
use crate::release::tests::simulation::coverage::Coverage;
use crate::release::tests::simulation::json::Json;

pub fn check_records(facts: &mut Facts, update: &HubUpdate, coverage: &mut Coverage) -> CheckResult {
    let (old, new): (Vec<_>, Vec<_>) = (own_records(update.old).collect(), own_records(update.new).collect());
    ensure!(new.len() >= old.len(), "a record was lost");
    let open: Vec<_> = new.iter().filter(|record| !has_ended(record)).collect();
    let definition = definitions::definition(update.new, &update.sent.known);
    for (index, record) in open.iter().enumerate() {
        ensure!(
            open[..index].iter().all(|other| may_be_open_together(record, other, definition)),
            "two attempts are open at once"
        );
    }
    for (index, record) in new.into_iter().enumerate() {
        let before = old.get(index);
        for field in ["pipeline", "replica", "attempt", "cluster", "uid"] {
            ensure!(before.is_none_or(|before| before[field] == record[field]), "a record's {field} changed");
        }
        if !before.is_some_and(|before| has_ended(before)) {
            moves::check_move(facts, update, record, coverage)?;
        }
        match before.filter(|before| has_ended(before)) {
            Some(before) => check_outcome_is_final(before, record, update.new)?,
            None if has_ended(record) => check_outcome(facts, update, record, coverage)?,
            None => {}
        }
    }
    update
        .new
        .records()
        .iter()
        .filter(|record| record.flag("shared"))
        .try_for_each(|copy| check_shared_record(facts, copy))
}

fn check_outcome(facts: &mut Facts, update: &HubUpdate, record: &Value, coverage: &mut Coverage) -> CheckResult {
    let (status, reason) = (record.text("status"), record.text("reason"));
    coverage.record_if(!reason.is_empty(), &format!("record:{reason}"));
    let Some(run) = facts.last_by_uid.get(record.text("uid")).cloned() else {
        return check_end_without_a_run(facts, update, record, coverage);
    };
    if facts.abandoned.contains(run.uid()) {
        return Ok(());
    }
    let is_cancelling =
        update.old.flag("status.cancelling") || has_applied(update.new, "Cancel") || progress::is_group(update.new);
    let is_given_up = is_cancelling || (reason == "Orphaned" && update.new.is_deleting());
    if (status == "Cancelled" || reason == "Orphaned")
        && is_given_up
        && update.sent.known.get(Kind::Cluster, record.text("cluster")).is_none()
    {
        facts.abandoned.insert(run.uid().to_owned());
        return Ok(());
    }
    let worker = record.worker();
    if matches!(reason, "Abandoned" | "LeftRunning") {
        let mut cancels =
            facts.last_by_uid.values().filter(|it| it.uid() == update.new.uid() || progress::is_group(update.new));
        ensure!(
            cancels.any(|it| applied_actions(it, "Cancel").any(|it| it.flag("force"))),
            "a run was given up unasked"
        );
        let is_in_reach = update.sent.known.get(Kind::Connection, worker).is_some();
        ensure!(reason == "LeftRunning" || !is_in_reach, "a run was abandoned that could have been stopped");
        facts.left_running.extend((reason == "LeftRunning").then(|| run.uid().to_owned()));
        facts.abandoned.insert(run.uid().to_owned());
        return Ok(());
    }
    ensure!(!facts.is_live(worker, &run), "an attempt was recorded as ended while its work went on");
    let was_cancelled = run.text("spec.status").starts_with("Cancelled");
    let was_lost = run.is_deleting() && (run.outcome().is_none() || facts.erased.contains(run.uid()));
    let is_true = match status {
        _ if reason == "Unschedulable" && facts.got_a_node(worker, run.uid()) => false,
        _ if facts.moved.contains(run.uid()) && status != "Completed" => run.outcome() != Some(true) || was_lost,
        "Completed" => run.outcome() == Some(true) && record.text("results.receipt") == run.uid(),
        "Cancelled" => (was_cancelled && run.outcome() != Some(true)) || (was_lost && is_cancelling),
        // One write may both end a run that Tekton could not cancel, and make its rollback due.
        "Rollback" if reason == "Cancelled" && run.outcome().is_none() => was_cancelled,
        _ if reason == "RunDeleted" => was_lost,
        _ => run.outcome() == Some(false),
    };
    ensure!(is_true, "{} is recorded as {status} {reason}, which is not how it ended", run.name());
    Ok(())
}

fn check_end_without_a_run(facts: &Facts, update: &HubUpdate, record: &Value, coverage: &mut Coverage) -> CheckResult {
    // The rules on conditions, on `finally` and on checks judge these.
    if matches!(record.text("reason"), "ConditionFalse" | "NotInEnvironment") || is_check(record) {
        return Ok(());
    }
    if record["reason"] == "Overtaken" {
        let is_left_to_a_newer = environments::is_overtaken_in(update.new, record.text("environment"));
        let is_right =
            update.applied("Retry").is_some() && is_left_to_a_newer && has_passed(update.old, record.text("pipeline"));
        ensure!(is_right, "a stage was skipped as overtaken without cause");
    } else if record["status"] == "Skipped" {
        let skip = update.new.list("status.actions").last().filter(|action| action["action"] == "Skip");
        let skip = skip.filter(|skip| !skip.has("refused")).ok_or("a stage was skipped unasked")?;
        let named = facts.last_by_uid[skip.text("uid")].at("spec.stage");
        coverage.record_if(!named.is_null(), "record:skippedByStage");
        ensure!(named.is_null() || *named == record["pipeline"], "another stage was skipped than was named");
        if skip.has("clusters") && record.has("replica") {
            coverage.record("record:skippedByName");
            ensure!(skip.list("clusters").contains(&record["cluster"]), "a worker was skipped that nobody named");
        }
        let stage = definitions::stage(update.new, record.text("pipeline"), &update.sent.known);
        let is_approved = is_trusted(update.new)
            || applied_actions(update.new, "Approve").any(|approval| approval["stage"] == record["pipeline"]);
        ensure!(is_approved || !definitions::is_an_approval_gate(stage, &update.sent.known), "a gate was skipped");
        ensure!(!update.old.has("status.overtakenBy"), "a release skipped a stage after it was overtaken");
    } else {
        let (owner, SendContext { known, .. }) = (update.new, update.sent);
        let has_a_cause = match record.text("reason") {
            "NothingToRestore" => return previous::check_nothing_to_restore(facts, owner, record, known),
            "ConditionError" if record.flag("finally") => {
                definitions::stage(owner, record.text("pipeline"), known).text("when").starts_with("results")
            }
            "FinallyLost" => owner.is_deleting(),
            "Withdrawn" if record.flag("finally") => has_applied(owner, "Cancel"),
            "RollbackLost" => {
                is_being_deleted(owner, known) && known.get(Kind::Cluster, record.text("cluster")).is_none()
            }
            "Rejected" => applied_actions(owner, "Reject").count() > applied_actions(update.old, "Reject").count(),
            "ApprovalTimedOut" => {
                let mut waits = update.old.at("status.awaitingApproval").as_object().into_iter().flatten();
                waits.any(|(gate, since)| has_timed_out(update, gate, since.as_str().unwrap().parse().unwrap()))
            }
            _ => facts.truth.get(Kind::Refusal, record.text("name")).is_some(),
        };
        ensure!(ended_badly(record) && has_a_cause, "an attempt ended with no run and no cause: {record}");
    }
    Ok(())
}

fn has_timed_out(HubUpdate { new, sent, .. }: &HubUpdate, gate: &str, since: Timestamp) -> bool {
    let (list, name) = gate.strip_prefix("environment/").map_or(("pipelines", gate), |name| ("environments", name));
    let both = [definitions::definition(new, &sent.known), definitions::definition_at("", &sent.known)];
    // A gate that was added after the seal is as strict as those that it takes over from.
    let is_sealed = both[0].named(list, name).is_some_and(|gate| gate["approval"] == "Required");
    let added = environments::added_at(name, both[0], both[1]);
    let all = both.into_iter().flat_map(|it| it.list("pipelines").iter().chain(it.list("environments")));
    let rules = all.filter(|it| !is_sealed || it["name"] == name).chain(added).chain(gates_of_today(new, both[1]));
    let mut timeouts = rules.filter_map(|it| it.at("approvalPolicy.timeout").as_str());
    timeouts.any(|timeout| sent.at >= since + time::duration(timeout))
}

fn check_shared_record(facts: &Facts, copy: &Value) -> CheckResult {
    let originals =
        facts.last_by_uid.values().filter(|object| progress::is_group(object)).flat_map(|group| group.records());
    let mut originals =
        originals.filter(|record| ["pipeline", "replica", "attempt", "uid"].iter().all(|key| record[key] == copy[key]));
    let agrees = |original: &Value| !has_ended(copy) || is_same_outcome(copy, original);
    ensure!(originals.any(agrees), "a member's copy of {} is not its group's record", copy["pipeline"]);
    Ok(())
}

pub fn check_phase(facts: &Facts, update: &HubUpdate, coverage: &mut Coverage) -> CheckResult {
    let (old, new) = (update.old, update.new);
    let phase = new.text("status.phase");
    if old.text("status.phase") == phase {
        return Ok(());
    }
    coverage.record(format!("phase:{phase}"));
    let was_acted_on = new.list("status.actions").last() != old.list("status.actions").last();
    let was_resumed_by_its_group = old.records().iter().any(|record| record.flag("shared") && ended_badly(record));
    ensure!(!old.is_finished() || was_acted_on || was_resumed_by_its_group, "a finished release was reopened unasked");
    let has_a = |statuses: &[&str]| {
        new.records().iter().any(|record| !record.flag("finally") && statuses.contains(&record.text("status")))
    };
    let has_a_cause = match phase {
        "Completed" => {
            let stages = progress::stages(definitions::definition(new, &update.sent.known));
            own_stages(new, stages).all(|stage| has_passed(new, stage))
        }
        "Failed" => has_a(&["Failed", "Rollback"]) || has_applied(new, "Rollback") || new.has("status.group"),
        "Cancelled" if new.is_deleting() => true,
        "Cancelled" => {
            // A member copies only the last of its group's runs that ended badly, which need not be the cancelled
            // one.
            let follows_its_group = new.records().iter().any(|record| record.flag("shared") && ended_badly(record));
            has_applied(new, "Cancel") || has_a(&["Cancelled"]) || has_applied(new, "Rollback") || follows_its_group
        }
        "Superseded" => return turns::check_superseded(facts, update, coverage),
        _ => true,
    };
    ensure!(has_a_cause, "it became {phase} without cause");
    Ok(())
}

/// The replicas of one stage may be under way together, and so may its rollbacks, the stages of a graph, and the
/// `finally` stages.
fn may_be_open_together(one: &Value, other: &Value, definition: &Value) -> bool {
    if one["pipeline"] != other["pipeline"] {
        let are_both = |is: fn(&Value) -> bool| is(one) && is(other);
        return are_both(|it| it.flag("finally"))
            || (are_both(progress::is_main_attempt) && !graph::is_chain(definition));
    }
    ["rollbackOf", "replicas"].iter().all(|key| one[key] == other[key]) && !are_attempts_at_the_same(one, other)
}

/// An outcome never changes. Its results may be dropped, but only to make room for those of a later attempt.
fn check_outcome_is_final(before: &Value, after: &Value, owner: &Value) -> CheckResult {
    let is_later_attempt =
        |other: &Value| are_attempts_at_the_same(other, after) && other.number("attempt") > after.number("attempt");
    let keeps_results = before["results"] == after["results"] || owner.records().iter().any(is_later_attempt);
    ensure!(is_same_outcome(before, after) && keeps_results, "the outcome of {} was rewritten", before["pipeline"]);
    Ok(())
}

/// The status of an attempt that ended badly may change, to say that a rollback is owed.
fn is_same_outcome(one: &Value, other: &Value) -> bool {
    one["status"] == other["status"] || (ended_badly(one) && ended_badly(other))
}
