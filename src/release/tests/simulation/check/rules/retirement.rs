//! A release is retired only when all of it has ended, and the hub then leaves it alone.

use serde_json::Value;

use crate::release::tests::simulation::api_server::objects::Kind;
use crate::release::tests::simulation::check::facts::Facts;
use crate::release::tests::simulation::check::query::progress::is_busy;
use crate::release::tests::simulation::check::query::runs::has_finalizer;
use crate::release::tests::simulation::check::result::{CheckResult, ensure};
use crate::release::tests::simulation::coverage::Coverage;
use crate::release::tests::simulation::json::Json;

fn is_retired(release: &Value) -> bool {
    !release.hub_metadata("retired").is_empty()
}

/// Checks any write of a hub to a release.
pub fn check_write(facts: &Facts, old: &Value, new: &Value, coverage: &mut Coverage) -> CheckResult {
    ensure!(!is_retired(old), "the hub wrote to a retired release");
    if !is_retired(new) {
        return Ok(());
    }
    coverage.record("retired");
    ensure!(new.is_finished() && !is_busy(new) && !has_finalizer(new), "a release was retired that had not ended");
    ensure!(new.has("status.overtakenBy"), "a release was retired that a Retry could reopen");
    for (worker, run) in facts.started.iter().filter(|(_, run)| run.hub_metadata("key") == new.text("status.key")) {
        ensure!(!facts.is_live(worker, run), "a release was retired while its run {} went on", run.name());
    }
    Ok(())
}

/// Notes an answer to an action on a retired release.
pub fn record_answer(facts: &Facts, action: &Value, coverage: &mut Coverage) {
    if facts.truth.get(Kind::Release, action.text("spec.release")).is_some_and(is_retired) {
        coverage.record(format!("retired:{}", action.text("status.phase")));
    }
}
