//! An approval covers only what its approvers were shown.
//!
//! A digest stands for what its owner would have run when the hub first showed it. The checker works that out for
//! itself.

use std::collections::BTreeSet;

use serde_json::Value;

use super::gate_coverage::Gates;
use crate::release::tests::simulation::check::approval_log::{Approval, ApprovalScope};
use crate::release::tests::simulation::check::facts::Facts;
use crate::release::tests::simulation::check::hub_update::HubUpdate;
use crate::release::tests::simulation::check::query::definitions::{
    amendments, authors, definition, is_a_person, is_an_approval_gate, live_stage, params, revision_content,
    revision_of,
};
use crate::release::tests::simulation::check::query::going_back::is_trusted;
use crate::release::tests::simulation::check::query::progress::{self, applied_actions, is_done, is_group, own_stages};
use crate::release::tests::simulation::check::query::{conditions, graph, groups, policies, run_after, waits};
use crate::release::tests::simulation::check::result::{CheckResult, ensure};
use crate::release::tests::simulation::check::start::Start;
use crate::release::tests::simulation::coverage::Coverage;
use crate::release::tests::simulation::json::Json;

pub fn record_approvals(facts: &mut Facts, HubUpdate { old, new, sent }: &HubUpdate) -> CheckResult {
    let (truth, approvals) = (&facts.truth, &mut facts.approvals);
    let releases = groups::releases_of(new, &sent.known);
    let scope = || ApprovalScope {
        content: revision_content(
            revision_of(if new.has("status.revision") { new } else { old }, &sent.known),
            &sent.known,
        ),
        params: releases.iter().map(|release| (release.name().to_owned(), params(release, truth))).collect(),
    };
    if let Some(record) = applied_actions(new, "Approve").nth(applied_actions(old, "Approve").count()) {
        let digest = record.text("digest");
        ensure!(approvals.shown.get(digest) == Some(&scope()), "it was approved for what nobody was shown");
        let gate = new.list("status.approvals").iter().find(|approval| approval["digest"] == digest);
        approvals.given.push(Approval {
            gate: gate.map_or("", |it| it.text("gate")).to_owned(),
            stage: record.text("stage").to_owned(),
            digest: digest.to_owned(),
            by: record.text("by").to_owned(),
            version: new.version(),
            amendments: releases.iter().map(|it| (it.uid().to_owned(), amendments(it, truth).count())).collect(),
        });
    }
    for digest in waits::digests(new) {
        approvals.shown.entry(digest.to_owned()).or_insert_with(scope);
    }
    if !old.has("status.rollbacksOwed") && new.has("status.rollbacksOwed") {
        approvals.rollbacks.entry(new.uid().to_owned()).or_default().push(new.version());
    }
    Ok(())
}

/// A stage starts only with the approvals that it needs. A shared stage needs them for each member that has passed
/// the stages before it.
pub fn check_start_is_approved(facts: &Facts, start: &Start, coverage: &mut Coverage) -> CheckResult {
    let known = &start.sent.known;
    if is_trusted(start.owner) {
        return Ok(());
    }
    if !graph::is_chain(start.definition) || start.calendar.has("spec.environments") {
        Gates::new(facts, start.known_owner, &start.calendar["spec"]).check_start(start.stage_name(), coverage)?;
        return check_digest_covers_one_run(facts, start);
    }
    let has_reached_it = |member: &&Value| {
        let before = progress::stages_before(definition(member, known), start.stage_name());
        !member.is_deleting()
            && !run_after::has_failed_or_is_blocked_by_failure(member, known)
            && own_stages(member, before).all(|stage| is_done(member, stage))
    };
    let (releases, leader) = (start.releases(), start.leader().filter(|_| is_an_approval_gate(start.stage, known)));
    let concerned = releases.into_iter().filter(|release| !is_group(start.known_owner) || has_reached_it(release));
    concerned.chain(leader).try_for_each(|release| check_release_is_approved(facts, release, start, coverage))?;
    check_digest_covers_one_run(facts, start)
}

/// An approval gate needs no approval if it is not in the release's revision, and the release had passed it before
/// the calendar had it.
fn check_release_is_approved(facts: &Facts, release: &Value, start: &Start, coverage: &mut Coverage) -> CheckResult {
    let (known, name, uid) = (&start.sent.known, start.stage_name(), release.uid());
    let given = || facts.approvals.given.iter().filter(|approval| approval.amendments.contains_key(uid));
    let count = progress::stages_before(start.definition, name).len();
    let stages = &progress::stages(start.definition)[..=count];
    let is_fixed = |stage: &Value| stage["approval"] == "Required" && !is_group(start.known_owner);
    let has_asked = |stage: &Value| {
        stage["name"] == name || is_fixed(stage) || given().any(|approval| stage["name"] == approval.stage)
    };
    let is_skipped = |stage: &Value| conditions::was_skipped_by_condition(release, stage.text("name"));
    let guards = |stage: &Value| is_an_approval_gate(stage, known) && has_asked(stage) && !is_skipped(stage);
    let Some(position) = stages.iter().rposition(guards) else {
        return Ok(());
    };
    let (gate, covered) = (&stages[position], &stages[position..]);
    coverage.record(if gate["name"] == name { "start:approved" } else { "start:covered" });
    coverage.record_if(gate["approval"] != "Required", "start:addedGate");

    let (sealed, own) =
        (revision_content(start.known_owner.text("status.revision"), known), params(release, &facts.truth));
    let rollbacks = facts.approvals.rollbacks.get(start.known_owner.uid()).into_iter().flatten();
    let last_rollback = rollbacks.filter(|version| **version <= start.known_owner.version()).max();
    let is_valid = |approval: &&Approval| {
        let shown = &facts.approvals.shown[&approval.digest];
        covered.iter().any(|stage| stage["name"] == approval.stage)
            && (&shown.content, &shown.params[release.name()]) == (&sealed, &own)
            && approval.amendments[uid] >= amendments(release, &facts.truth).count()
            && last_rollback < Some(&approval.version)
    };
    let valid: Vec<_> = given().filter(is_valid).collect();
    ensure!(!valid.is_empty(), "a stage started that no approval of {} covers as it is", release.name());
    coverage.record_if(last_rollback.is_some(), "start:approvedAfterRollback");
    coverage.record_if(amendments(release, &facts.truth).next().is_some(), "start:approvedAfterAmend");

    // Approvers are counted at the stage that they were asked for. An `approvalPolicy` that was added later does
    // not apply to that stage.
    let suffices = |approval: &&Approval| {
        let is_asked_here = approval.stage == name;
        let rules = [Some(gate), is_asked_here.then(|| live_stage(gate.text("name"), known))];
        let policies: Vec<_> = rules.into_iter().flatten().filter_map(|rule| rule.get("approvalPolicy")).collect();
        let allows_authors = !is_asked_here || policies.iter().all(|policy| policy.flag("allowAuthor"));
        let counts = |by: &&String| {
            policies.is_empty()
                || is_a_person(by) && (allows_authors || authors(release, &facts.truth).all(|it| it != *by))
        };
        let for_same_digest = valid.iter().filter(|other| other.digest == approval.digest);
        let people: BTreeSet<_> = for_same_digest.map(|other| &other.by).filter(counts).collect();
        coverage.record_if(!policies.is_empty() && people.len() > 1, "start:approvedByTwo");
        people.len() as i64 >= policies.iter().map(|policy| policy.number("count")).max().unwrap_or(1)
    };
    ensure!(valid.iter().any(suffices), "a stage started that too few people had approved");
    Ok(())
}

/// At the stage that it was given for, an approval also covers the worker and the results so far.
fn check_digest_covers_one_run(facts: &Facts, start: &Start) -> CheckResult {
    let (name, digest) = (start.stage_name(), start.run.hub_metadata("digest"));
    if !is_an_approval_gate(start.stage, &start.sent.known) {
        return Ok(());
    }
    let is_its_own = |approval: &&Value| approval["gate"] == name && approval["stage"] == name;
    let record = start.known_owner.list("status.approvals").iter().find(is_its_own);
    ensure!(record.is_none_or(|record| record["runDigest"] == digest), "another run was approved");
    // The approval of a placed stage covers its policy, and so whichever workers that chooses.
    let is_placed = policies::placement(start.owner, name).is_some();
    let approved_inputs = |worker, run: &Value| {
        let is_its_own = |param: &&Value| ["tekton_id", "_replica", "_replicas"].contains(&param.text("name"));
        let params: Vec<_> = run.list("spec.params").iter().filter(|param| !is_its_own(param)).cloned().collect();
        ((!is_placed).then_some(worker), run.at("spec.pipelineRef").clone(), params)
    };
    let differs = |(worker, run): (_, &Value)| {
        run.hub_metadata("digest") == digest && approved_inputs(worker, run) != approved_inputs(start.worker, start.run)
    };
    ensure!(!facts.started_by_owner_of(start.run).any(differs), "one approval covered two different runs");
    Ok(())
}
