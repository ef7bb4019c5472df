//! The hub respects a worker's `maxConcurrentRuns` and its pause.
//!
//! Two leaders may each fill the last slot, and a limit may be lowered while a start is on its way. So each hub is
//! checked against what it knew, and what it had itself sent.

use serde_json::Value;

use crate::release::tests::simulation::api_server::history::SendContext;
use crate::release::tests::simulation::api_server::objects::{Kind, Objects};
use crate::release::tests::simulation::check::facts::Facts;
use crate::release::tests::simulation::check::query::going_back::is_trusted;
use crate::release::tests::simulation::check::query::runs::{has_finalizer, is_rollback};
use crate::release::tests::simulation::check::result::{CheckResult, ensure};
use crate::release::tests::simulation::check::start::Start;
use crate::release::tests::simulation::coverage::Coverage;
use crate::release::tests::simulation::json::Json;
use crate::release::tests::simulation::names::{COULDNT_CANCEL, Worker};

pub fn max_concurrent_runs(worker: &str, objects: &Objects) -> Option<usize> {
    objects.get(Kind::Cluster, worker)?.at("spec.maxConcurrentRuns").as_u64().map(|limit| limit as usize)
}

fn runs_taking_slots(worker: Worker, known: &Objects) -> impl Iterator<Item = &Value> {
    let is_given_up = |run: &Value| run.at("status.conditions")[0]["reason"] == COULDNT_CANCEL && !has_finalizer(run);
    let runs = known.all(Kind::Run(worker)).filter(move |run| !is_given_up(run));
    runs.filter(|run| run.outcome().is_none() && !is_rollback(run) && !run.is_deleting())
}

/// A create that is repeated because its outcome is in doubt has its slot already, so only the first is checked.
pub fn check_create_has_a_slot(worker: Worker, run: &Value, sent: &SendContext) -> CheckResult {
    let Some(limit) =
        max_concurrent_runs(worker, &sent.known).filter(|_| !is_rollback(run) && !sent.is_repeated_create)
    else {
        return Ok(());
    };
    ensure!(runs_taking_slots(worker, &sent.known).count() < limit, "a run was created on a worker that was full");
    Ok(())
}

pub fn check_start_has_a_slot(facts: &Facts, start: &Start, coverage: &mut Coverage) -> CheckResult {
    let Start { worker, sent, .. } = start;
    let is_paused = sent.known.get(Kind::Cluster, worker).is_some_and(|cluster| cluster.flag("spec.paused"));
    ensure!(!is_paused || is_trusted(start.owner), "a stage started on a paused worker");
    let Some(limit) = max_concurrent_runs(worker, &sent.known) else { return Ok(()) };
    let has_started = |run: &&Value| {
        facts
            .start_senders
            .get(run.uid())
            .is_some_and(|(hub, at)| !run.is_spec_pending() || (*hub == sent.hub && *at <= sent.at))
    };
    let busy = runs_taking_slots(worker, &sent.known).filter(has_started).count();
    coverage.record_if(busy + 1 == limit, "start:lastSlot");
    ensure!(busy < limit, "a stage started on a worker that was full");
    Ok(())
}
