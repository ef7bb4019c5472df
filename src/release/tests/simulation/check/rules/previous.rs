//! Every rollback's `_previous` is what its worker last had. This goes by the runs that started, and how they ended.

use serde_json::Value;

use super::imports;
use crate::release::tests::simulation::api_server::history::Writer;
use crate::release::tests::simulation::api_server::objects::{Kind, Objects};
use crate::release::tests::simulation::check::facts::Facts;
use crate::release::tests::simulation::check::query::groups;
use crate::release::tests::simulation::check::query::policies::placement;
use crate::release::tests::simulation::check::query::progress::{has_ended, is_group, record_of};
use crate::release::tests::simulation::check::query::runs::is_rollback;
use crate::release::tests::simulation::check::result::{CheckResult, ensure};
use crate::release::tests::simulation::check::start::Start;
use crate::release::tests::simulation::coverage::Coverage;
use crate::release::tests::simulation::json::Json;
use crate::release::tests::simulation::names::{STAGES, own_result};
use crate::release::tests::simulation::templates::{ABSENT, NO_PREVIOUS};

pub fn check_previous_param(facts: &Facts, start: &Start, coverage: &mut Coverage) -> CheckResult {
    let had = last_deployed(facts, start.owner, start.stage_name(), start.worker, &start.sent.known);
    let describe = |run: &Option<&Value>| {
        let values = run.map(|run| ["version", "flavour"].map(|name| run.param(name).unwrap_or_default()));
        values.map_or(NO_PREVIOUS.to_owned(), |values| values.join("/"))
    };
    // A `rollbackRef` gets the earlier release's params in place of its own.
    let is_by_reference = start.stage.has("rollbackRef");
    let named = if is_by_reference {
        describe(&Some(start.run))
    } else {
        start.run.param("previous").unwrap_or_default().to_owned()
    };
    let last = had.iter().find(|run| describe(run) == named).ok_or_else(|| {
        let had: Vec<_> = had.iter().map(describe).collect();
        format!("a rollback returns to {named}, and {} last had {}", start.worker, had.join(" or "))
    })?;
    let Some(last) = last else {
        coverage.record("previous:nothing");
        return Ok(());
    };
    if is_by_reference {
        coverage.record("previous:rollbackRef");
        check_results_are_those_of(start, last)?;
    }
    let deployer = facts.owner_of(last);
    coverage.record(if is_group(deployer) { "previous:shared" } else { "previous:own" });
    coverage.record_if(deployer.has("spec.imported"), "previous:imported");
    coverage.record_if(deployer.has("spec.goBack"), "previous:wentBack");
    coverage.record_if(facts.truth.owner(deployer.uid()).is_none(), "previous:deleted");
    coverage.record_if(deployer.text("status.phase") != "Completed", "previous:unfinished");
    coverage.record_if(last.hub_metadata("cluster") != start.worker, "previous:elsewhere");
    Ok(())
}

/// A `rollbackRef` gets the results that the run which it restores had got.
fn check_results_are_those_of(start: &Start, restored: &Value) -> CheckResult {
    for name in STAGES.map(own_result) {
        let had = restored.param(&name).filter(|value| *value != ABSENT);
        ensure!(had.is_none() || start.run.param(&name) == had, "a rollbackRef did not get the earlier result {name}");
    }
    Ok(())
}

pub fn check_nothing_to_restore(facts: &Facts, owner: &Value, rollback: &Value, known: &Objects) -> CheckResult {
    let had = last_deployed(facts, owner, rollback.text("rollbackOf"), rollback.text("cluster"), known);
    ensure!(had.contains(&None), "a rollback found nothing to restore, though something was deployed");
    Ok(())
}

/// What a rollback may return to: the runs of the other owner of that name that last completed the stage there.
///
/// Releases of one name take turns, so there is at most one such owner. Groups take no turns. If several end side
/// by side, any of them may count, until the hub has stored that one ended in a later second.
fn last_deployed<'a>(
    facts: &'a Facts,
    owner: &Value,
    stage: &str,
    worker: &str,
    known: &Objects,
) -> Vec<Option<&'a Value>> {
    let is_any_worker = placement(owner, stage).is_some_and(|placement| placement["mode"] != "Duplicate");
    let is_about_it = |run: &&Value| {
        (run.hub_metadata("stage"), run.hub_metadata("release-name")) == (stage, owner.text("spec.releaseName"))
            && run.hub_metadata("key") != owner.uid()
            && (is_any_worker || run.hub_metadata("cluster") == worker)
    };
    // When a hub saw the run end, if this hub knew of that.
    let seen_to_end = |run: &Value| {
        let owner = known.owner(run.hub_metadata("key")).unwrap_or(facts.owner_of(run));
        record_of(owner, run)?.time("observedTime")
    };
    let is_settled = |run: &Value| !is_group(owner) || seen_to_end(run).is_some();
    let mut deployed: Vec<&Value> = Vec::new();
    for run in
        facts.succeeded.iter().map(AsRef::as_ref).filter(is_about_it).filter(|run| is_outcome_knowable(facts, run))
    {
        let is_beside =
            |other: &Value| ["key", "cluster"].iter().all(|key| other.hub_metadata(key) == run.hub_metadata(key));
        if is_settled(run) {
            deployed.retain(|other| !is_beside(other));
        }
        deployed.extend((!is_rollback(run)).then_some(run));
    }
    let replaces = |later: &Value, earlier: &Value| {
        let is_clearly_later = || seen_to_end(earlier).is_some_and(|end| Some(end) < seen_to_end(later));
        later.hub_metadata("key") != earlier.hub_metadata("key") && (!is_group(owner) || is_clearly_later())
    };
    let mut nothing = imports::before_any_run(facts, owner, stage, (!is_any_worker).then_some(worker));
    nothing.retain(|_| !deployed.iter().any(|run| is_settled(run)));
    let last =
        deployed.iter().enumerate().filter(|(index, run)| !deployed[*index..].iter().any(|it| replaces(it, run)));
    last.map(|(_, run)| Some(*run)).chain(nothing).collect()
}

/// A deleted release does not wait for a worker that is not registered, and its params go with it.
pub fn record_leaderless_runs(facts: &mut Facts, release: &Value, writer: &Writer) {
    let known = if let Writer::Hub(sent) = writer { &*sent.known } else { &facts.truth };
    let records = groups::group_of(release, known).map_or(&[][..], Json::records).iter();
    let led = records.filter(|record| record["leader"] == release.name() && !has_ended(record));
    let out_of_reach = led.filter(|record| known.get(Kind::Cluster, record.text("cluster")).is_none());
    facts.leaderless.extend(out_of_reach.map(|record| record.text("uid").to_owned()));
}

/// The hub cannot know the outcome of a run that was erased, or that was given up while its worker was out of
/// reach.
fn is_outcome_knowable(facts: &Facts, run: &Value) -> bool {
    if facts.leaderless.contains(run.uid()) && !is_rollback(run) {
        return false;
    }
    let is_out_of_sight = facts.erased.contains(run.uid()) || facts.abandoned.contains(run.uid());
    !is_out_of_sight || record_of(facts.owner_of(run), run).is_some_and(|record| record["status"] == "Completed")
}
