//! A sealed release that is deleted stays until its runs and rollbacks have ended, and then goes.

use serde_json::Value;

use crate::release::tests::simulation::api_server::objects::Kind;
use crate::release::tests::simulation::check::facts::Facts;
use crate::release::tests::simulation::check::query::groups::leads_a_busy_group;
use crate::release::tests::simulation::check::query::progress::{is_busy, own_records};
use crate::release::tests::simulation::check::query::runs::{has_finalizer, is_rollback};
use crate::release::tests::simulation::check::result::{CheckResult, ensure};
use crate::release::tests::simulation::coverage::Coverage;
use crate::release::tests::simulation::json::Json;

/// Checks a hub's write to a release's metadata. `new` is `None` if the write removed the release's last finalizer.
pub fn check_metadata_write(old: &Value, new: Option<&Value>) -> CheckResult {
    if has_finalizer(old) && !new.is_some_and(has_finalizer) {
        ensure!(old.is_finished() && !is_busy(old), "the hub removed the finalizer of a release that had not ended");
    }
    let Some(new) = new else {
        ensure!(old.is_deleting(), "the hub deleted a release");
        return Ok(());
    };
    ensure!(new["spec"] == old["spec"], "the hub changed a release's spec");
    ensure!(has_finalizer(old) || !new.is_deleting() || !has_finalizer(new), "a deleted release got a finalizer");
    let is_newly_marked = new.hub_metadata("sealed") != old.hub_metadata("sealed");
    // A member needs no revision of its own to copy the records of stages that its group has ended.
    let is_sealed = old.has("status.revision") || old.records().iter().any(|it| it.flag("shared") && it.has("uid"));
    ensure!(!is_newly_marked || is_sealed, "a release was marked that is not sealed");
    ensure!(
        old.hub_metadata("held").is_empty() || !new.hub_metadata("held").is_empty(),
        "the hub removed the held label"
    );
    Ok(())
}

/// A release goes only once its runs have ended and it owes no rollback. The exception is a Rollback of a finished
/// release, which does not wait for the finalizer to be back, so a deletion may come in between.
pub fn check_release_may_go(facts: &Facts, release: &Value, coverage: &mut Coverage) -> CheckResult {
    let was_reopened = !has_finalizer(release) && release.list("status.rollbacksOwed").iter().any(is_requested);
    for (worker, run) in facts.started.iter().filter(|(_, run)| run.hub_metadata("key") == release.uid()) {
        let goes_on = facts.is_live(worker, run) && !(was_reopened && is_rollback(run));
        ensure!(!goes_on, "a release went while its run {} went on", run.name());
    }
    ensure!(was_reopened || !release.has("status.rollbacksOwed"), "a release went that owed a rollback");
    let ended_since = |record: &&Value| record.time("observedTime") > release.time("metadata.deletionTimestamp");
    for record in own_records(release).filter(|record| release.is_deleting() && record.has("uid")).filter(ended_since) {
        coverage.record(if record.has("rollbackOf") { "deleted:afterRollback" } else { "deleted:afterRun" });
    }
    Ok(())
}

pub fn check_finalizers_at_rest(facts: &Facts) -> CheckResult {
    for release in facts.truth.all(Kind::Release) {
        let (name, is_at_work) = (release.name(), !release.is_finished() || is_busy(release));
        let is_needed = is_busy(release) || leads_a_busy_group(release, &facts.truth);
        ensure!(is_needed || !release.is_deleting(), "at rest, {name} is deleted, has nothing to end, and stays");
        ensure!(
            is_needed || is_at_work || !has_finalizer(release),
            "at rest, {name} has ended, and still has its finalizer"
        );
        if release.has("status.revision") {
            ensure!(release.hub_metadata("sealed") == name, "at rest, {name} is sealed and not marked");
            ensure!(has_finalizer(release) || !is_at_work, "at rest, {name} is sealed and has no finalizer");
        }
    }
    Ok(())
}

fn is_requested(owed: &Value) -> bool {
    owed.flag("requested")
}
