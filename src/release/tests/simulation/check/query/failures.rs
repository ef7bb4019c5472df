//! Which stages of a release have failed for good.

use serde_json::Value;

use super::checks::is_failed_check;
use super::policies::placement;
use super::progress::{has_ended, is_failure, last_attempts, stages};
use crate::release::tests::simulation::json::Json;

/// The stages that failed with no retry left, were cancelled or were rejected, and that no action has moved past.
pub fn failed_stages<'a>(owner: &Value, definition: &'a Value) -> Vec<&'a Value> {
    stages(definition).iter().filter(|stage| has_failed(owner, stage)).collect()
}

/// The stage's last attempts that ended badly, and that neither an action nor `maxFailures` has made up for.
pub fn unresolved_attempts<'a>(owner: &'a Value, stage: &str) -> impl Iterator<Item = &'a Value> {
    last_attempts(owner, stage).flatten().map(|(record, _)| record).filter(|record| is_unresolved(record))
}

pub fn is_rejection(record: &Value) -> bool {
    matches!(record.text("reason"), "Rejected" | "ApprovalTimedOut")
}

fn is_unresolved(record: &Value) -> bool {
    is_failure(record) && !record.flag("resumed") && !record.flag("tolerated")
}

fn has_failed(owner: &Value, stage: &Value) -> bool {
    let name = stage.text("name");
    let attempts = || owner.records().iter().filter(|record| record["pipeline"] == name);
    let is_final = |last: &&Value| {
        let failures = attempts().filter(|record| record["replica"] == last["replica"] && is_unresolved(record));
        failures.count() as i64 > stage.number("retries") || last["reason"] == "RunRefused"
    };
    let rollout = placement(owner, name).filter(|placement| placement["mode"] != "Single");
    let allowed = rollout.map_or(0, |placement| placement.number("rollout.maxFailures"));
    attempts().all(has_ended)
        && (unresolved_attempts(owner, name).any(|record| record["status"] == "Cancelled" || is_failed_check(record))
            || unresolved_attempts(owner, name).filter(is_final).count() as i64 > allowed)
}

/// Whether a Retry that names some workers has yet to repeat the stage there.
pub fn is_retried_by_name(owner: &Value, stage: &Value) -> bool {
    placement(owner, stage.text("name")).is_some_and(|placement| placement.has("retrying"))
}
