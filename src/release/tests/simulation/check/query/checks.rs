//! Which records are those of checks by metrics, and what a check covers.

use serde_json::Value;

use super::graph;
use crate::release::tests::simulation::json::Json;

pub fn is_check(record: &Value) -> bool {
    record["reason"] == "Verified" || is_failed_check(record)
}

pub fn is_failed_check(record: &Value) -> bool {
    matches!(record.text("reason"), "CheckFailed" | "Inconclusive")
}

/// Whether `check` is a stage with `verify`, whose failure undoes `stage` whatever the scope is.
pub fn is_checked_by(definition: &Value, check: &Value, stage: &Value) -> bool {
    check.has("verify")
        && match check.has("environment") {
            true => check["environment"] == stage["environment"],
            false => needs_through_checks(definition, check, stage),
        }
}

fn needs_through_checks(definition: &Value, check: &Value, stage: &Value) -> bool {
    let mut needs =
        graph::needs(definition, check.text("name")).into_iter().filter_map(|it| definition.named("pipelines", it));
    needs.any(|it| it["name"] == stage["name"] || it.has("verify") && needs_through_checks(definition, it, stage))
}
