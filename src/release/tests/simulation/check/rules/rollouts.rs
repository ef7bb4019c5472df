//! A placed stage follows its policy: where its runs go, in what order, how many at once, and how many may fail.
//!
//! A claim is checked against the status that has it, whose records [`super::records`] has found true.

use std::collections::BTreeSet;

use serde_json::Value;

use crate::release::tests::simulation::api_server::history::SendContext;
use crate::release::tests::simulation::api_server::objects::Kind;
use crate::release::tests::simulation::check::hub_update::HubUpdate;
use crate::release::tests::simulation::check::query::checks::is_failed_check;
use crate::release::tests::simulation::check::query::going_back::is_trusted;
use crate::release::tests::simulation::check::query::policies::{self, placement, policy};
use crate::release::tests::simulation::check::query::progress::{
    self, applied_actions, has_ended, is_failure, is_group, own_records,
};
use crate::release::tests::simulation::check::query::{conditions, definitions, groups, time};
use crate::release::tests::simulation::check::result::{CheckResult, ensure};
use crate::release::tests::simulation::check::start::Start;
use crate::release::tests::simulation::coverage::Coverage;
use crate::release::tests::simulation::json::Json;
use crate::release::tests::simulation::names::WORKERS;

/// A placed stage, with the records up to some point.
struct Rollout<'a> {
    owner: &'a Value,
    placement: &'a Value,
    records: &'a [Value],
    retries: i64,
}

impl<'a> Rollout<'a> {
    fn new(owner: &'a Value, stage: &str, records: &'a [Value], sent: &SendContext) -> Option<Self> {
        let placement = placement(owner, stage)?;
        let retries = definitions::stage(owner, stage, &sent.known).number("retries");
        let retries = if groups::is_being_deleted(owner, &sent.known) { 0 } else { retries };
        Some(Self { owner, placement, records, retries })
    }

    fn attempts(&self, replica: i64) -> impl DoubleEndedIterator<Item = &'a Value> {
        let stage = &self.placement["stage"];
        self.records.iter().filter(move |record| {
            record["pipeline"] == *stage && record["replica"] == replica && !progress::is_of_an_earlier_ending(record)
        })
    }

    fn has_finally_failed(&self, replica: i64) -> bool {
        let counts = |record: &&Value| is_failure(record) && !record.flag("resumed");
        self.attempts(replica).next_back().filter(counts).is_some_and(|last| {
            let is_out_of_retries = self.attempts(replica).filter(counts).count() as i64 > self.retries;
            last["status"] != "Cancelled"
                && (is_out_of_retries || last["reason"] == "RunRefused" || is_failed_check(last))
        })
    }

    fn is_over(&self, replica: i64) -> bool {
        self.attempts(replica).next_back().is_some_and(progress::counts_as_passed) || self.has_finally_failed(replica)
    }

    fn failures(&self) -> i64 {
        (0..self.placement.number("replicas")).filter(|replica| self.has_finally_failed(*replica)).count() as i64
    }

    fn is_retried_by_name(&self, replica: i64) -> bool {
        self.placement.list("retrying").contains(&replica.into())
            && applied_actions(self.owner, "Retry").any(|retry| retry.has("clusters"))
    }

    /// The wave of a worker's share of the runs. Lower waves go first.
    fn wave(&self, share: &Value) -> i64 {
        match &self.placement["rollout"] {
            Value::Null => 0,
            rules if rules.has("waveLabel") => share.text("wave").parse().unwrap_or(i64::MAX),
            _ => -share.number("priority"),
        }
    }

    fn check_claim(&self, claim: &Value, sent: &SendContext, coverage: &mut Coverage) -> CheckResult {
        let (rules, shares, replica) =
            (&self.placement["rollout"], self.placement.list("clusters"), claim.number("replica"));
        let share = shares.iter().find(|share| share.list("replicas").contains(&replica.into()));
        let share =
            share.filter(|share| share["cluster"] == claim["cluster"]).ok_or("a run is not where it was placed")?;
        if rules.has("maxParallel") {
            coverage.record("claim:maxParallel");
            let open = self
                .records
                .iter()
                .filter(|record| record["pipeline"] == claim["pipeline"] && !has_ended(record))
                .count() as i64;
            ensure!(open < rules.number("maxParallel"), "a run was claimed past maxParallel");
        }
        if self.is_retried_by_name(replica) {
            coverage.record("claim:retriedByName");
            return Ok(());
        }
        coverage.record_if(self.failures() > 0, "claim:afterFailure");
        ensure!(self.failures() <= rules.number("maxFailures"), "a run was claimed past maxFailures");
        let mut last_attempts = (0..self.placement.number("replicas")).filter_map(|it| self.attempts(it).next_back());
        ensure!(
            !last_attempts.any(|it| is_failed_check(it) && !it.flag("resumed")),
            "a run was claimed after a failed check"
        );
        let earlier = shares.iter().filter(|other| self.wave(other) < self.wave(share));
        for replica in earlier.flat_map(|share| share.list("replicas")).filter_map(Value::as_i64) {
            coverage.record(if rules.has("waveLabel") { "claim:waveLabel" } else { "claim:priority" });
            ensure!(self.is_over(replica), "a wave began before run {replica} of an earlier one had ended");
            let ends = self.attempts(replica).filter(|record| progress::may_have_run(record));
            if let Some(end) =
                ends.filter_map(|record| record.time("completionTime")).max().filter(|_| !is_trusted(self.owner))
            {
                coverage.record_if(rules.has("soak"), "claim:soak");
                ensure!(sent.at >= end + time::duration(rules.text("soak")), "a wave began before its soak had ended");
            }
        }
        Ok(())
    }
}

pub fn check_rollout(update: &HubUpdate, coverage: &mut Coverage) -> CheckResult {
    let HubUpdate { old, new, sent } = update;
    for (index, record) in new.records().iter().enumerate().filter(|(_, record)| !record.flag("shared")) {
        let (stage, before) = (record.text("pipeline"), old.records().get(index));
        let Some(rollout) = Rollout::new(new, stage, &new.records()[..index], sent) else { continue };
        if before.is_none() && record.has("uid") {
            coverage.record(format!("claim:{}", rollout.placement.text("mode")));
            coverage.record_if(is_group(new), "claim:shared");
            rollout.check_claim(record, sent, coverage)?;
            check_policy_allows_worker(update, record, rollout.placement)?;
        }
        if record.flag("tolerated") && !before.is_some_and(|before| before.flag("tolerated")) {
            coverage.record("record:tolerated");
            let whole = Rollout { records: new.records(), ..rollout };
            ensure!(whole.has_finally_failed(record.number("replica")), "a run was given up with retries left");
            let allowed = whole.placement.number("rollout.maxFailures");
            ensure!(whole.failures() <= allowed, "a stage completed past maxFailures");
        }
    }
    old.list("status.placements").iter().try_for_each(|before| check_placement_is_fixed(update, before))
}

/// Once a `Duplicate` has begun, no worker is added or left out.
fn check_placement_is_fixed(HubUpdate { old, new, .. }: &HubUpdate, before: &Value) -> CheckResult {
    let stage = before.text("stage");
    let is_current = |(_, record): &(&Value, &Value)| !progress::is_of_an_earlier_ending(record);
    let mut current = own_records(old).zip(own_records(new)).filter(is_current);
    // A worker may be skipped before the stage's `when` is evaluated, which then skips all of it.
    let has_begun = current.any(|(record, _)| record["pipeline"] == stage && record.has("replica"))
        && !conditions::was_skipped_by_condition(new, stage);
    let is_unchanged = |field: &str| placement(new, stage).is_some_and(|after| after[field] == before[field]);
    ensure!(
        !has_begun || (is_unchanged("mode") && is_unchanged("replicas")),
        "a stage that had begun changed its shape"
    );
    ensure!(!has_begun || before["mode"] != "Duplicate" || is_unchanged("clusters"), "a Duplicate changed its workers");
    Ok(())
}

/// Groups are not checked. A group's write may wait for live reads, and what the hub learns meanwhile had no part in
/// it.
fn check_policy_allows_worker(
    HubUpdate { old, new, sent }: &HubUpdate,
    claim: &Value,
    placement: &Value,
) -> CheckResult {
    let (stage, worker, known) = (claim.text("pipeline"), claim.text("cluster"), &sent.known);
    if is_group(new) {
        return Ok(());
    }
    let policy = policy(new, stage, known).ok_or("a run was claimed for a policy that does not exist")?;
    let is_avoided =
        policies::is_evicted(new, worker, sent.at) || policies::was_recently_moved_from(old, stage, worker, sent.at);
    let members: BTreeSet<_> = policies::matching_workers(policy, known).collect();
    let is_first =
        !old.records().iter().any(|record| record["pipeline"] == stage && !progress::is_of_an_earlier_ending(record));
    // The first run fixes `waveLabel`.
    let mut rules = ["maxParallel", "maxFailures", "soak"].into_iter().chain(is_first.then_some("waveLabel"));
    let is_current = rules.all(|rule| placement["rollout"][rule] == policy["rollout"][rule]);
    ensure!(is_current, "a run was claimed by rules that had changed");
    if placement["mode"] != "Duplicate" {
        ensure!(!is_avoided, "a run went to a worker that it was to avoid");
        ensure!(policy.has("reschedulePolicy") || members.contains(worker), "a run went where its policy forbids");
    } else if is_first && !policy.has("reschedulePolicy") && !policy.has("maxClusters") {
        let is_awaited =
            |worker: &&str| policies::is_listed(policy, worker) && known.get(Kind::Cluster, worker).is_none();
        let selected: BTreeSet<_> = WORKERS.into_iter().filter(is_awaited).chain(members).collect();
        let set: BTreeSet<_> = placement.list("clusters").iter().map(|share| share.text("cluster")).collect();
        ensure!(set == selected, "a Duplicate began on {set:?}, and its policy selects {selected:?}");
    }
    Ok(())
}

/// A run that was claimed before its stage exceeded `maxFailures` must be withdrawn, not started.
pub fn check_within_max_failures(start: &Start) -> CheckResult {
    let (known_owner, stage) = (start.known_owner, start.stage_name());
    let Some(rollout) = Rollout::new(known_owner, stage, known_owner.records(), start.sent) else { return Ok(()) };
    let allowed =
        policy(known_owner, stage, &start.sent.known).map_or(0, |policy| policy.number("rollout.maxFailures"));
    let is_named = start.run.hub_metadata("replica").parse().is_ok_and(|replica| rollout.is_retried_by_name(replica));
    ensure!(is_named || rollout.failures() <= allowed, "a run started past maxFailures");
    Ok(())
}
