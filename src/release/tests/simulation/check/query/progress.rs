//! What the status of a release or a group says of its progress.

use serde_json::Value;

use crate::release::tests::simulation::json::Json;

pub fn stages(definition: &Value) -> &[Value] {
    definition.list("pipelines")
}

pub fn stages_before<'a>(definition: &'a Value, stage: &str) -> &'a [Value] {
    let stages = stages(definition);
    &stages[..stages.iter().take_while(|other| other["name"] != stage).count()]
}

pub fn is_group(owner: &Value) -> bool {
    owner.has("spec.number")
}

/// Whether the release's group runs this stage for it.
pub fn is_shared(release: &Value, stage: &Value) -> bool {
    stage["runPolicy"] == "LeaderOnly" && release.has("spec.group")
}

pub fn own_stages<'a>(release: &'a Value, stages: &'a [Value]) -> impl Iterator<Item = &'a str> {
    stages.iter().filter(|stage| !is_shared(release, stage)).map(|stage| stage.text("name"))
}

pub fn has_ended(record: &Value) -> bool {
    !matches!(record.text("status"), "Pending" | "Running" | "Unknown")
}

pub fn ended_badly(record: &Value) -> bool {
    matches!(record.text("status"), "Failed" | "Cancelled" | "Rollback")
}

/// Whether the attempt counts against `retries`. An attempt that the hub replaced or moved does not.
pub fn is_failure(record: &Value) -> bool {
    ended_badly(record) && !matches!(record.text("reason"), "Replaced" | "LeftBehind" | "Unschedulable" | "FailedOver")
}

pub fn counts_as_passed(record: &Value) -> bool {
    let is_passed = (record["status"] == "Completed" && !record.flag("unverified")) || record["status"] == "Skipped";
    (is_passed && !record.flag("resumed")) || record.flag("tolerated")
}

pub fn may_have_run(record: &Value) -> bool {
    record.has("uid") && !matches!(record.text("reason"), "Replaced" | "Withdrawn" | "Unschedulable")
}

/// For each of a stage's replicas, its last attempt and the records after that. `None` for a replica without an
/// attempt.
pub fn last_attempts<'a>(owner: &'a Value, stage: &str) -> impl Iterator<Item = Option<(&'a Value, &'a [Value])>> {
    let (records, is_of_it) =
        (owner.records(), move |record: &Value| record["pipeline"] == stage && !record.has("rollbackOf"));
    let replicas = records.iter().rfind(|record| is_of_it(record)).and_then(|last| last["replicas"].as_i64());
    (0..replicas.unwrap_or(1)).map(move |replica| {
        let is_the_run = |record: &Value| record["replica"].as_i64() == replicas.map(|_| replica);
        records[records.iter().rposition(|record| is_of_it(record) && is_the_run(record))?..].split_first()
    })
}

/// Whether every replica of the stage completed, was skipped or failed within `maxFailures`. Later rollbacks are not
/// considered.
pub fn has_passed(owner: &Value, stage: &str) -> bool {
    last_attempts(owner, stage).all(|run| run.is_some_and(|(record, _)| counts_as_passed(record)))
}

/// Whether the stage was passed, and has not been rolled back since.
pub fn is_done(owner: &Value, stage: &str) -> bool {
    has_passed_without(owner, stage, |rollback| rollback["status"] == "Completed")
}

/// Whether the stage was passed, and no rollback of it has begun or is owed since. A Retry repeats any other.
pub fn is_intact(owner: &Value, stage: &str) -> bool {
    has_passed_without(owner, stage, may_have_run)
        && owner.list("status.rollbacksOwed").iter().all(|owed| owed["stage"] != stage)
}

fn has_passed_without(owner: &Value, stage: &str, undoes_it: fn(&Value) -> bool) -> bool {
    let was_undone = |(run, since): (&Value, &[Value])| {
        let mut rollbacks = since.iter().filter(|later| later["rollbackOf"] == stage && undoes_it(later));
        let is_tolerated = run.flag("tolerated") && !run.flag("resumed");
        !is_tolerated && rollbacks.any(|rollback| !run.has("replica") || rollback["cluster"] == run["cluster"])
    };
    has_passed(owner, stage) && !last_attempts(owner, stage).flatten().any(was_undone)
}

/// The run whose results the stage gives, if the stage is done. One that was skipped gives none, unless that was
/// because a newer release had entered its environment.
pub fn completed_run<'a>(owner: &'a Value, stage: &str) -> Option<&'a Value> {
    if last_attempts(owner, stage).flatten().any(|(record, _)| record["reason"] == "Overtaken") {
        return last_completed_run(owner, stage);
    }
    let mut last = last_attempts(owner, stage).flatten().map(|(record, _)| record);
    last.find(|record| record["status"] == "Completed" || record["reason"] == "RanBefore")
        .filter(|_| is_done(owner, stage))
}

/// Whether this is an attempt at one of the `pipelines`, and not at a rollback or a `finally` stage.
pub fn is_main_attempt(record: &Value) -> bool {
    !record.has("rollbackOf") && !record.flag("finally")
}

/// Whether the record is of a `finally` stage, and the release has ended again since.
pub fn is_of_an_earlier_ending(record: &Value) -> bool {
    record.flag("finally") && record.flag("resumed")
}

/// Whether both records are attempts at the same stage, replica, or rollback on one worker.
pub fn are_attempts_at_the_same(one: &Value, other: &Value) -> bool {
    ["pipeline", "rollbackOf", "replica"].iter().all(|key| one[key] == other[key])
        && (!one.has("rollbackOf") || one["cluster"] == other["cluster"])
}

/// Whether the owner owes a rollback, or the last thing that it ran before any `finally` stage was one.
pub fn is_rolled_back(owner: &Value) -> bool {
    owner.records().iter().rfind(|record| !record.flag("finally")).is_some_and(|record| record.has("rollbackOf"))
        || !owner.list("status.rollbacksOwed").is_empty()
}

/// The owner's run records, without its copies of its group's.
pub fn own_records(owner: &Value) -> impl Iterator<Item = &Value> {
    owner.records().iter().filter(|record| !record.flag("shared"))
}

/// The attempt whose params a `finally` stage gets: the last one or, if it has an environment, the last one there.
pub fn attempt_before_finally<'a>(release: &'a Value, stage: &Value) -> Option<&'a Value> {
    let is_there = |record: &&Value| !stage.has("environment") || record["environment"] == stage["environment"];
    own_records(release).filter(|record| is_main_attempt(record) && record.has("uid")).filter(is_there).last()
}

/// The run whose results a `finally` stage sees of a stage: its last that completed, even if that was rolled back.
pub fn last_completed_run<'a>(owner: &'a Value, stage: &str) -> Option<&'a Value> {
    let runs = || owner.records().iter().filter(|record| record["pipeline"] == stage && may_have_run(record));
    let is_last = |run: &&Value| runs().rfind(|other| other["replica"] == run["replica"]) == Some(run);
    runs().filter(is_last).filter(|run| run["status"] == "Completed").min_by_key(|run| run["replica"].as_i64())
}

/// The record with which the owner claimed the run.
pub fn record_of<'a>(owner: &'a Value, run: &Value) -> Option<&'a Value> {
    own_records(owner).find(|record| record["uid"] == run.uid())
}

/// The attempt that a rollback's run undoes.
pub fn attempt_undone_by<'a>(owner: &'a Value, run: &Value) -> Option<&'a Value> {
    let ran_there = |record: &&Value| {
        record["pipeline"] == run.hub_metadata("stage") && record["cluster"] == run.hub_metadata("cluster")
    };
    own_records(owner).filter(ran_there).filter(|record| may_have_run(record)).last()
}

pub fn has_started(release: &Value) -> bool {
    own_records(release).any(|record| record.has("uid"))
}

/// Whether the owner has a run of its own under way, or owes a rollback or a `finally` stage.
pub fn is_busy(owner: &Value) -> bool {
    own_records(owner).any(|record| !has_ended(record))
        || owner.has("status.rollbacksOwed")
        || owner.has("status.ending.owed")
}

/// The actions of one kind that took effect in this status.
pub fn applied_actions<'a>(owner: &'a Value, verb: &'a str) -> impl Iterator<Item = &'a Value> {
    let actions = owner.list("status.actions").iter();
    actions.filter(move |action| action["action"] == verb && !action.has("refused") && !action.has("group"))
}

pub fn has_applied(owner: &Value, verb: &str) -> bool {
    applied_actions(owner, verb).next().is_some()
}
