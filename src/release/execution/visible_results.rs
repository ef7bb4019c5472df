//! Whose results a stage, a rollback or a `finally` stage sees.

use std::collections::BTreeMap;

use crate::api::{ExecutionStatus, OwedRollback, RunRecord};
use crate::release::model::definition::Definition;

/// The records whose results `stage` sees, earliest first: those of its ancestors or, for a `finally` stage, each
/// stage's last run, however it ended.
pub fn records_seen_by_stage<'e>(
    execution: &'e ExecutionStatus,
    definition: &Definition,
    stage: &str,
) -> Vec<&'e RunRecord> {
    if definition.spec.is_finally(stage) {
        last_runs(execution, definition, |_| true)
    } else if definition.graph.is_chain() {
        execution.done_records().collect()
    } else {
        definition
            .graph
            .ancestors(stage)
            .filter_map(|ancestor| execution.finished_stage_records(ancestor))
            .flatten()
            .collect()
    }
}

/// The records whose results a rollback sees: the last run of its stage and of each ancestor, however it ended. In a
/// chain, the later stages count too. Of its own stage's several runs, only those on its worker count.
pub fn records_seen_by_rollback<'e>(
    execution: &'e ExecutionStatus,
    definition: &Definition,
    owed: &OwedRollback,
) -> Vec<&'e RunRecord> {
    last_runs(execution, definition, |record| match record.pipeline == owed.stage {
        true => record.replica.is_none() || record.cluster == owed.cluster,
        false => definition.graph.is_chain() || definition.graph.is_ancestor(&record.pipeline, &owed.stage),
    })
}

/// The last of the `wanted` runs of each stage and replica. The stages are in the order of the graph or, in a chain, in
/// the order in which they first ran.
fn last_runs<'e>(
    execution: &'e ExecutionStatus,
    definition: &Definition,
    wanted: impl Fn(&RunRecord) -> bool,
) -> Vec<&'e RunRecord> {
    let runs = execution
        .pipeline_runs
        .iter()
        .filter(|it| it.is_main_attempt() && (it.may_have_run() || it.completed_elsewhere()) && wanted(it));
    let (mut first_run, mut last) = (BTreeMap::new(), BTreeMap::new());
    for (position, record) in runs.enumerate() {
        let in_graph = definition.graph.position(&record.pipeline).filter(|_| !definition.graph.is_chain());
        last.insert((in_graph, *first_run.entry(&record.pipeline).or_insert(position), record.replica), record);
    }
    last.into_values().collect()
}
