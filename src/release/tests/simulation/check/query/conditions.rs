//! What a `when` should come to. This reads only the few forms that the generator writes.

use serde_json::Value;

use super::definitions::Params;
use super::progress::{completed_run, last_completed_run};
use crate::release::tests::simulation::json::Json;

/// `None` for an error. `own` is the release's params, and `owner` has the results.
pub fn evaluate(stage: &Value, is_finally: bool, own: &Params, owner: &Value) -> Option<bool> {
    let when = stage.text("when");
    if when.is_empty() {
        return Some(true);
    }
    if let Some(wanted) = when.strip_prefix("params.migrate == ") {
        return Some(own.get("migrate").map_or("false", String::as_str) == wanted.trim_matches('\''));
    }
    let source = when.split('.').nth(1).unwrap();
    let run = if is_finally { last_completed_run(owner, source) } else { completed_run(owner, source) };
    let is_good =
        run.filter(|record| record.has("results.verdict")).map(|record| record.text("results.verdict") == "good");
    is_good.or(when.starts_with("has(").then_some(false))
}

/// Whether the stage is done because its `when` was false.
pub fn was_skipped_by_condition(owner: &Value, stage: &str) -> bool {
    let last = owner.records().iter().rfind(|record| record["pipeline"] == stage);
    last.is_some_and(|record| record["reason"] == "ConditionFalse" && !record.flag("resumed"))
}
