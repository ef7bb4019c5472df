//! The releases of one name run one at a time, oldest first, and never an older one after a newer one. With
//! environments, that holds in each environment.

use serde_json::Value;

use super::{entries, pins};
use crate::release::tests::simulation::api_server::objects::Kind;
use crate::release::tests::simulation::check::facts::Facts;
use crate::release::tests::simulation::check::hub_update::HubUpdate;
use crate::release::tests::simulation::check::query::definitions::{definition, definition_at, is_an_approval_gate};
use crate::release::tests::simulation::check::query::environments::{self, has_environments, share_a_target};
use crate::release::tests::simulation::check::query::going_back::goes_back;
use crate::release::tests::simulation::check::query::progress::{
    self, has_applied, has_started, is_busy, is_done, own_stages,
};
use crate::release::tests::simulation::check::query::series::{is_older, others_of_its_name, share_a_release_name};
use crate::release::tests::simulation::check::result::{CheckResult, ensure};
use crate::release::tests::simulation::check::start::Start;
use crate::release::tests::simulation::coverage::Coverage;
use crate::release::tests::simulation::json::Json;

pub fn check_identity_is_fixed(HubUpdate { old, new, .. }: &HubUpdate) -> CheckResult {
    for field in ["status.sequence", "status.key", "status.releaseName", "status.overtakenBy"] {
        ensure!(!old.has(field) || old.at(field) == new.at(field), "{field} changed");
    }
    Ok(())
}

pub fn check_turn(facts: &Facts, start: &Start, coverage: &mut Coverage) -> CheckResult {
    let release = start.owner;
    check_no_deleted_release_runs(facts, start)?;
    // Nobody can recall the start of a release that has just been deleted.
    if facts.truth.owner(release.uid()).is_none() {
        return Ok(());
    }
    for (worker, run) in &facts.started {
        let other = facts.owner_of(run);
        if share_a_release_name(release, other) && !facts.abandoned.contains(run.uid()) {
            let overlaps = facts.truth.owner(other.uid()).is_some() && facts.is_live(worker, run);
            if goes_back(release) || goes_back(other) {
                pins::check_turn(facts, start, run, overlaps)?;
                continue;
            }
            if !share_a_target(facts.stage_of(run), (start.stage, start.definition))
                || took_turns_before_an_edit(facts, start, run)
                || is_finally_without_a_turn(facts, start.run)
                || is_finally_without_a_turn(facts, run)
            {
                coverage.record_if(overlaps, "start:besideAnotherRelease");
                coverage.record_if(is_older(release, other) && start.is_rollback(), "rollback:newerIsElsewhere");
                continue;
            }
            ensure!(!is_older(release, other), "it started after the newer {} had", other.name());
            ensure!(!overlaps, "it started while a run of {} went on", other.name());
        }
    }
    if has_environments(start.definition) || is_finally_without_a_turn(facts, start.run) {
        return Ok(());
    }
    for older in others_of_its_name(release, &facts.truth).filter(|other| is_older(other, release)) {
        coverage.record("start:afterOlder");
        ensure!(!is_busy(older), "it started while {} had a run or a rollback to end", older.name());
        ensure!(older.has("status.overtakenBy"), "it started before {} was marked as overtaken", older.name());
    }
    Ok(())
}

/// Whether the run is a `finally` stage's, of a release that ran its stages with environments and was then amended to
/// none. Such a release has never taken the whole turn, and its `finally` stages wait for none.
fn is_finally_without_a_turn(facts: &Facts, run: &Value) -> bool {
    let release = facts.owner_of(run);
    let mut runs = progress::own_records(release).filter(|it| it.has("uid") && !it.flag("finally"));
    progress::record_of(release, run).is_some_and(|record| record.flag("finally"))
        && !has_environments(facts.stage_of(run).1)
        && runs.all(|record| has_environments(definition_at(record.text("revision"), &facts.truth)))
}

/// Whether the start and another release's run are in different environments, and the two releases took turns by
/// environment until one was amended to other environments, or sealed with them. Each then goes on where it is the
/// newest.
fn took_turns_before_an_edit(facts: &Facts, start: &Start, run: &Value) -> bool {
    let (releases, names) =
        ([start.owner, facts.owner_of(run)], [start.environment(), facts.stage_of(run).0.text("environment")]);
    let has_given_way = |release: &&Value| release.list("status.environments").iter().any(|it| it.has("overtakenBy"));
    let has_moved = |release: &&Value| release.list("status.amendments").iter().any(|it| it.has("revision"));
    let mut earlier = facts.started.iter().take_while(|(_, it)| it.uid() != run.uid());
    let was_sealed_later =
        has_given_way(&start.owner) && earlier.all(|(_, it)| it.hub_metadata("key") != start.owner.uid());
    names[0] != names[1]
        && !names.contains(&"")
        && releases.iter().any(has_given_way)
        && (releases.iter().any(has_moved) || was_sealed_later && start.stage_name() != run.hub_metadata("stage"))
}

/// A release is superseded only by a newer one of its name, and only where the rules let that one take its turn.
pub fn check_superseded(
    facts: &Facts,
    HubUpdate { old, new, sent }: &HubUpdate,
    coverage: &mut Coverage,
) -> CheckResult {
    if entries::is_rightly_superseded(new, &sent.known) {
        coverage.record("superseded:byEntry");
        return Ok(());
    }
    // The rules on pins have checked how it lost its turn.
    if facts.last_by_uid.values().any(|it| goes_back(it) && it.name() == old.text("status.overtakenBy")) {
        return Ok(());
    }
    let is_by_environment = environments::take_turns_by_environment(new, &sent.known) && !old.has("status.overtakenBy");
    ensure!(!is_by_environment, "it was superseded, and no newer release has entered where it has yet to");
    let newer: Vec<_> = others_of_its_name(new, &sent.known).filter(|other| is_older(new, other)).collect();
    let has_a_successor = facts
        .last_by_uid
        .values()
        .any(|other| other.has("spec.calendar") && share_a_release_name(new, other) && is_older(new, other));
    ensure!(has_a_successor, "it was superseded, and no release of its name is newer");
    let calendar = sent.known.calendar().unwrap_or(&Value::Null);
    let stages = progress::stages(definition(new, &sent.known));
    let next = stages.iter().find(|stage| !is_done(new, stage.text("name")));
    let approvals = new.list("status.approvals");
    let asks_again = |gate: &Value| {
        let approval = approvals.iter().find(|approval| approval["gate"] == gate["name"]);
        approval.map_or(gate["approval"] == "Required", |it| it.has("voided") || it["stage"] != it["gate"])
    };
    let is_at_a_gate = next.is_some_and(|stage| {
        let mut before = stages.iter().take_while(|earlier| earlier["name"] != stage["name"]);
        is_an_approval_gate(stage, &sent.known) || before.any(asks_again)
    });
    let by_policy = calendar.text("spec.concurrentPolicy") == "Delete" && (!has_started(old) || is_at_a_gate);
    let by_a_hotfix = newer.iter().any(|newer| has_applied(newer, "Expedite"));
    let waits_for_predecessors = !has_started(old) && !old.list("spec.runAfter").is_empty();
    let has_done_its_own_stages = own_stages(new, stages).all(|stage| is_done(new, stage));
    let was_overtaken = old.has("status.overtakenBy");
    ensure!(
        by_policy || by_a_hotfix || waits_for_predecessors || has_done_its_own_stages || was_overtaken,
        "it was superseded without cause"
    );
    Ok(())
}

/// A deleted release's run keeps the turn, as long as the hub can see its worker.
fn check_no_deleted_release_runs(facts: &Facts, start: &Start) -> CheckResult {
    let known = &start.sent.known;
    for (worker, run) in known.runs().filter(|(worker, _)| known.get(Kind::Connection, worker).is_some()) {
        let is_running = run.outcome().is_none() && !run.has("spec.status") && !run.is_deleting();
        let is_orphan = known.owner(run.hub_metadata("key")).is_none() && known.get(Kind::Cluster, worker).is_some();
        let has_its_release_name = run.hub_metadata("release-name") == start.owner.text("spec.releaseName");
        ensure!(
            !(is_running
                && is_orphan
                && has_its_release_name
                && share_a_target(facts.stage_of(run), (start.stage, start.definition))),
            "it started while {} of a deleted release ran",
            run.name()
        );
    }
    Ok(())
}
