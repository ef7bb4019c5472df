//! Gives each write to the rules that apply to it.

use std::sync::Arc;

use serde_json::Value;

use super::facts::Facts;
use super::hub_update::HubUpdate;
use super::query::runs;
use super::result::{CheckResult, ensure};
use super::rules::{
    actions, approvals, checks, conditions, deletions, entries, finally, going_back, membership, needs, pins,
    predecessors, previous, records, retirement, rollbacks, rollouts, run_writes, seals, turns,
};
use crate::release::tests::simulation::api_server::history::{SendContext, StoredWrite, Writer};
use crate::release::tests::simulation::api_server::objects::Kind;
use crate::release::tests::simulation::coverage::Coverage;
use crate::release::tests::simulation::json::Json;

/// Adds the write to the facts, and checks it.
pub fn check_write(facts: &mut Facts, write: &StoredWrite, coverage: &mut Coverage) -> CheckResult {
    facts.truth.put(write.kind, &write.name, write.new.clone());
    if let Some(object) = write.new.clone().or_else(|| write.old.as_deref().map(as_deleted)) {
        facts.last_by_uid.insert(object.uid().to_owned(), object);
    }
    let result = match (&write.writer, write.kind) {
        (Writer::Hub(sent), Kind::Run(worker)) => run_writes::check_run_write(facts, worker, write, sent, coverage),
        (Writer::Hub(_), Kind::Task(_)) => run_writes::check_task_cancel(facts, write),
        (_, Kind::Release) => check_release_write(facts, write, coverage),
        (_, Kind::Deployments) if write.new.is_some() => {
            entries::check_recorded_entries(facts, write).and_then(|()| pins::check_record(facts, write, coverage))
        }
        (Writer::Hub(sent), _) => check_status_write(facts, write, sent, coverage),
        (_, Kind::Run(_)) => {
            facts.erased.extend(runs::run_that_lost_its_finalizer(write).map(|run| run.uid().to_owned()));
            let has_succeeded = |run: &Option<Arc<Value>>| run.as_ref().is_some_and(|run| run.outcome() == Some(true));
            facts
                .succeeded
                .extend(write.new.clone().filter(|_| has_succeeded(&write.new) && !has_succeeded(&write.old)));
            Ok(())
        }
        _ => Ok(()),
    };
    result.map_err(|violation| format!("{violation} (v{}, {})", write.version, write.name))
}

fn check_release_write(facts: &mut Facts, write: &StoredWrite, coverage: &mut Coverage) -> CheckResult {
    if let (Some(old), None) = (&write.old, &write.new) {
        deletions::check_release_may_go(facts, old, coverage)?;
        finally::check_none_is_lost(facts, old)?;
        previous::record_leaderless_runs(facts, old, &write.writer);
    }
    if let (Writer::Hub(_), Some(old), Some(new)) = (&write.writer, &write.old, &write.new) {
        retirement::check_write(facts, old, new, coverage)?;
    }
    match (&write.writer, write.old.as_deref(), write.new.as_deref()) {
        (Writer::Hub(sent), Some(old), Some(new)) if old["status"] != new["status"] => {
            check_status_write(facts, write, sent, coverage)
        }
        (Writer::Hub(_), None, Some(new)) => going_back::check_creation(facts, new),
        (Writer::Hub(_), old, new) => deletions::check_metadata_write(old.unwrap(), new),
        _ => {
            seals::record_holds(facts, write, coverage);
            Ok(())
        }
    }
}

fn check_status_write(
    facts: &mut Facts,
    write: &StoredWrite,
    sent: &SendContext,
    coverage: &mut Coverage,
) -> CheckResult {
    ensure!(write.new.is_some() || write.kind == Kind::Group, "the hub deleted a {:?}", write.kind);
    let (Some(old), Some(new)) = (&write.old, &write.new) else { return Ok(()) };
    let update = HubUpdate { old, new, sent };
    match write.kind {
        Kind::Action => {
            retirement::record_answer(facts, new, coverage);
            actions::check_action_status(facts, &update, coverage)
        }
        Kind::Release if going_back::is_made_up_front(&update) => {
            going_back::check_made_up_front(facts, &update, coverage)
        }
        Kind::Release => {
            going_back::check_status(facts, &update, coverage)?;
            pins::check_whole_turn(facts, &update)?;
            checks::check_status(facts, &update, coverage)?;
            check_execution_status(facts, &update, coverage)?;
            records::check_phase(facts, &update, coverage)?;
            turns::check_identity_is_fixed(&update)?;
            needs::check_status(&update, coverage)?;
            entries::check_status(facts, &update, coverage)?;
            finally::check_status(facts, &update, coverage)?;
            predecessors::check_time_follows_predecessors(&update)
        }
        Kind::Group => {
            check_execution_status(facts, &update, coverage)?;
            membership::check_membership(facts, &update)
        }
        _ => Ok(()),
    }
}

fn check_execution_status(facts: &mut Facts, update: &HubUpdate, coverage: &mut Coverage) -> CheckResult {
    seals::check_revision(facts, update, coverage)?;
    seals::check_params_at_first_claim(update, &facts.truth)?;
    approvals::record_approvals(facts, update)?;
    records::check_records(facts, update, coverage)?;
    conditions::check_decisions(facts, update, coverage)?;
    rollouts::check_rollout(update, coverage)?;
    rollbacks::check_failure_owes_rollbacks(facts, update, coverage)?;
    rollbacks::check_no_rollback_is_dropped(update)?;
    actions::check_action_records(facts, update, coverage)
}

/// The object with a `deletionTimestamp`. One without finalizers goes at once, and so never shows that it is being
/// deleted.
fn as_deleted(object: &Value) -> Arc<Value> {
    let mut object = object.clone();
    object["metadata"]["deletionTimestamp"] = object.at("metadata.creationTimestamp").clone();
    Arc::new(object)
}
