//! Adding and ending the records of attempts, within the size limits of a status.

use std::collections::BTreeSet;

use super::choose_rollbacks::runs_not_undone;
use super::draft::PlanDraft;
use crate::api::end_reasons::REPLACED;
use crate::api::names::abridge;
use crate::api::{
    Reason, RunRecord, RunStatus, TOO_MANY_RESULTS, bounded_names, results_size, results_within, stored_size,
};
use crate::release::model::definition::Definition;
use crate::release::model::wait::{Because, Gate, wait_if};
use crate::release::run_spec::spec::RunSpec;
use crate::runtime::conditions::{MAX_MESSAGE, whole_seconds, whole_seconds_up};
use crate::tekton::{Run, RunIdentity};

/// Results and messages are bounded too, so this many records keep a status within etcd's limit.
pub const MAX_RECORDS: usize = 1000;

/// Only about this many of the latest records keep their messages, which could otherwise fill a status.
const RECORDS_WITH_MESSAGES: usize = 8;

/// The size limit of the names of omitted results, over all records of a status.
const MAX_OMITTED_BYTES: usize = 64 << 10;

/// The record for an attempt at `spec`. The caller sets the UID if it claims a run.
pub fn new_record(spec: &RunSpec) -> RunRecord {
    let RunSpec { key, identity, replicas, origin, approval, .. } = spec;
    RunRecord {
        environment: spec.environment.clone(),
        finally: spec.is_finally,
        pipeline: identity.pipeline().to_owned(),
        rollback_of: identity.rollback.as_ref().map(|_| identity.stage.clone()),
        attempt: identity.attempt,
        replica: identity.replica,
        replicas: *replicas,
        cluster: key.cluster.clone(),
        name: key.run.name.clone(),
        revision: origin.revision.clone(),
        amendment: origin.amendment,
        leader: origin.leader.clone(),
        followers: approval.iter().flatten().next().and_then(|revision| revision.metadata.name.clone()),
        unverified: identity.replica.is_some() && spec.checks_after_wave().is_some(),
        ..RunRecord::default()
    }
}

/// The record for the next attempt at a stage, or at one `replica` of it, when that attempt has no run.
pub fn record_without_run(plan: &PlanDraft, stage: &str, replica: Option<i32>) -> RunRecord {
    let spec = plan.calendar().ok().map(|calendar| calendar.spec);
    RunRecord {
        pipeline: stage.to_owned(),
        environment: spec.and_then(|spec| spec.stage(stage)?.environment.clone()),
        finally: spec.is_some_and(|spec| spec.is_finally(stage)),
        attempt: RunIdentity { replica, ..plan.identity_for(stage) }.next_attempt_in(&plan.execution),
        replica,
        replicas: replica.and(plan.execution.placement(stage).map(|placement| placement.replicas)),
        completion_time: Some(whole_seconds(plan.now)),
        ..RunRecord::default()
    }
}

/// Records that the stage has ended without a run, with the hub's own reason and message.
pub fn end_stage_without_run(plan: &mut PlanDraft, stage: &str, status: RunStatus, reason: &str, message: &str) {
    let mut record = record_without_run(plan, stage, None);
    end_attempt(plan, &mut record, status, reason, &abridge(message, MAX_MESSAGE));
    append_record(plan, record);
}

/// Ends the attempt with the hub's own reason and message, instead of an outcome from Tekton.
pub fn end_attempt(plan: &PlanDraft, record: &mut RunRecord, status: RunStatus, reason: &str, message: &str) {
    record.status = status;
    (record.reason, record.message) = (Some(reason.to_owned()), Some(message.to_owned()));
    record.completion_time = Some(whole_seconds(plan.now));
}

/// Appends a record that has ended.
pub fn append_record(plan: &mut PlanDraft, record: RunRecord) {
    plan.execution.pipeline_runs.push(RunRecord::default());
    replace_record(plan, plan.execution.pipeline_runs.len() - 1, record);
}

/// Stores `record` at `position`. If it has ended, this also updates the rollbacks owed, and trims results and messages
/// to the limits of a status.
pub fn replace_record(plan: &mut PlanDraft, position: usize, mut record: RunRecord) {
    if record.status.has_ended() {
        record.observed_time.get_or_insert_with(|| whole_seconds_up(plan.now));
        let records = &mut plan.execution.pipeline_runs;
        let is_superseded = |earlier: &&mut RunRecord| {
            (&earlier.pipeline, &earlier.rollback_of, earlier.replica)
                == (&record.pipeline, &record.rollback_of, record.replica)
                && (!record.is_rollback() || earlier.cluster == record.cluster)
        };
        for earlier in records.iter_mut().filter(is_superseded).filter(|_| record.may_have_run()) {
            (earlier.results, earlier.omitted_results) = Default::default();
        }
        let with_messages = records.iter_mut().rev().filter(|other| other.message.is_some());
        with_messages.skip(RECORDS_WITH_MESSAGES).for_each(|earlier| earlier.message = None);

        let used: usize = records.iter().map(|earlier| results_size(&earlier.results)).sum();
        let (results, omitted) = results_within(&record.results, Run::MAX_RESULT_BYTES.saturating_sub(used));
        record.omitted_results.extend(omitted);
        let names = records.iter().chain([&record]).flat_map(|other| &other.omitted_results);
        let size: usize = names.map(|name| stored_size(name)).sum();
        if size > MAX_OMITTED_BYTES && !record.omitted_results.is_empty() {
            record.omitted_results = vec![TOO_MANY_RESULTS.to_owned()];
        }
        record = RunRecord { results, omitted_results: bounded_names(record.omitted_results), moving: None, ..record };
        update_rollbacks_owed(plan, &record);
    }
    if let Some(stored) = plan.execution.pipeline_runs.get_mut(position) {
        *stored = record;
    }
}

/// Removes a rollback that has ended from those owed. If it did not complete, the rollbacks that must follow it are
/// dropped too. Those of the same stage on other workers still run, and so do those of unrelated stages in a graph.
fn update_rollbacks_owed(plan: &mut PlanDraft, ended: &RunRecord) {
    if !ended.is_rollback() || ended.has_reason(REPLACED) {
        return;
    }
    let definition = plan.calendar().ok().map(|calendar| calendar.definition).filter(|it| !it.graph.is_chain());
    let must_follow = |stage: &str| {
        definition.is_none_or(|Definition { spec, graph, .. }| match &ended.environment {
            Some(environment) => {
                spec.stages_in(environment).any(|it| it.name == stage || graph.is_ancestor(stage, &it.name))
            }
            None => graph.is_ancestor(stage, ended.stage()),
        })
    };
    plan.execution.rollbacks_owed.retain(|owed| match owed.stage == ended.stage() {
        true => owed.cluster != ended.cluster,
        false => ended.status == RunStatus::Completed || !must_follow(&owed.stage),
    });
}

/// Closed unless the status has room for one more record, and for `reserve` more after that.
pub fn check_room_for_record(plan: &PlanDraft, reserve: usize) -> Gate {
    wait_if(plan.execution.pipeline_runs.len() + reserve >= MAX_RECORDS, || {
        Reason::TooManyRuns
            .because(format!("there is no room among its {MAX_RECORDS} runs for another: create a new release"))
    })
}

/// Like [`check_room_for_record`], and also keeps room for a rollback of all that has run.
pub fn check_room_with_rollbacks(plan: &PlanDraft, reserve: usize) -> Gate {
    // No record needs more than one rollback, so they need not be counted until the list is half full.
    check_room_for_record(plan, reserve + plan.execution.pipeline_runs.len())
        .or_else(|_| check_room_for_record(plan, reserve + runs_not_undone(plan).len()))
}

/// Each Rollback action that fails adds records. If the list is full, this keeps only the last failed rollback for each
/// stage and worker, and no attempt at a `finally` stage.
pub fn make_room_for_rollbacks(plan: &mut PlanDraft) {
    let (records, mut seen) = (&mut plan.execution.pipeline_runs, BTreeSet::new());
    if records.len() >= MAX_RECORDS {
        records.retain(|record| !record.finally);
        records.reverse();
        records.retain(|it| {
            !it.is_rollback()
                || it.status == RunStatus::Completed
                || seen.insert((it.stage().to_owned(), it.cluster.clone()))
        });
        records.reverse();
    }
}
