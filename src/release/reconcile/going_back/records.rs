//! The records that a release which goes back begins with: one for each stage that it does not run.

use std::collections::{BTreeMap, BTreeSet};

use crate::api::end_reasons::{CONDITION_FALSE, NOT_NEEDED, RAN_BEFORE};
use crate::api::{CalendarDefinition, ExecutionStatus, RunRecord, RunStatus, Stage, StageGraph, as_count};
use crate::release::actions::refusal::Refusal;

/// The last attempt at each replica of the stage, whether or not it has been rolled back since.
pub fn last_attempts<'e>(old: &'e ExecutionStatus, stage: &str) -> Vec<&'e RunRecord> {
    let attempts = old.pipeline_runs.iter().filter(|record| record.is_attempt_at(stage));
    let replicas = attempts.clone().next_back().and_then(|last| last.replicas);
    let last = BTreeMap::from_iter(attempts.filter(|it| it.replicas == replicas).map(|it| (it.replica, it)));
    last.into_values().collect()
}

/// Skips every stage but those in `to_run`. The environment's other stages, and all that they need, keep the results
/// that they had in `old`.
pub fn carried_records(
    old: &ExecutionStatus,
    spec: &CalendarDefinition,
    graph: &StageGraph,
    environment: &str,
    to_run: &[&Stage],
) -> Result<Vec<RunRecord>, Refusal> {
    let (needed, mut records) = (BTreeSet::from_iter(graph.needed_by_environment(environment)), Vec::new());
    let stages = graph.names().filter_map(|name| spec.stage(name));
    for stage in stages.filter(|stage| to_run.iter().all(|it| it.name != stage.name)) {
        let (last, is_needed) = (last_attempts(old, &stage.name), needed.contains(stage.name.as_str()));
        let was_done = last.first().is_some_and(|first| last.len() == first.replicas.map_or(1, as_count))
            && last.iter().all(|record| record.counts_as_done() && !record.awaits_its_checks());
        let name = &stage.name;
        Refusal::unless(
            was_done || !is_needed,
            format!("it never completed stage {name}, which environment {environment} needs"),
        )?;
        let skipped = |reason: &str| RunRecord {
            pipeline: name.clone(),
            environment: stage.environment.clone(),
            attempt: 1,
            status: RunStatus::Skipped,
            reason: Some(reason.to_owned()),
            ..RunRecord::default()
        };
        let carry = |record: &RunRecord| RunRecord {
            replica: record.replica,
            replicas: record.replicas,
            cluster: record.cluster.clone(),
            completion_time: record.completion_time.clone(),
            observed_time: record.observed_time.clone(),
            results: record.results.clone(),
            omitted_results: record.omitted_results.clone(),
            ..skipped(reason_for(record))
        };
        match was_done && (is_needed || stage.is_in(environment)) {
            true => records.extend(last.into_iter().map(carry)),
            false => records.push(skipped(NOT_NEEDED)),
        }
    }
    Ok(records)
}

fn reason_for(old: &RunRecord) -> &'static str {
    if old.status == RunStatus::Completed || old.completed_elsewhere() || old.was_passed_over() && old.has_results() {
        RAN_BEFORE
    } else if old.has_reason(CONDITION_FALSE) {
        CONDITION_FALSE
    } else {
        NOT_NEEDED
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::api::end_reasons::OVERTAKEN;

    #[test]
    fn only_the_results_of_a_run_that_completed_count_as_having_run_before() {
        for (status, reason, expected) in [
            (RunStatus::Completed, "Succeeded", RAN_BEFORE),
            (RunStatus::Skipped, OVERTAKEN, RAN_BEFORE),
            (RunStatus::Failed, "Failed", NOT_NEEDED),
        ] {
            let results = serde_json::from_value(serde_json::json!({"image": "shop:1"})).unwrap();
            let old = RunRecord { status, reason: Some(reason.to_owned()), results, ..RunRecord::default() };
            assert_eq!(reason_for(&old), expected, "{reason}");
        }
    }
}
