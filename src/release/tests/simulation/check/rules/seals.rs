//! Every run is made from its owner's revision and params. Once the owner is sealed, only an Amend changes those.

use serde_json::Value;

use crate::release::tests::simulation::api_server::history::StoredWrite;
use crate::release::tests::simulation::api_server::objects::{Kind, Objects};
use crate::release::tests::simulation::check::facts::Facts;
use crate::release::tests::simulation::check::hub_update::HubUpdate;
use crate::release::tests::simulation::check::query::definitions::{
    self, Params, amendments, definition, params, params_after_amendments, revision_content,
};
use crate::release::tests::simulation::check::query::progress::{
    self, has_started, is_done, is_group, is_intact, record_of, stages,
};
use crate::release::tests::simulation::check::query::runs::is_rollback;
use crate::release::tests::simulation::check::query::{graph, groups};
use crate::release::tests::simulation::check::result::{CheckResult, ensure};
use crate::release::tests::simulation::check::start::Start;
use crate::release::tests::simulation::coverage::Coverage;
use crate::release::tests::simulation::json::Json;

pub fn check_revision(facts: &Facts, update: &HubUpdate, coverage: &mut Coverage) -> CheckResult {
    let (HubUpdate { old, new, sent }, truth) = (update, &facts.truth);
    let (before, after) = (old.text("status.revision"), new.text("status.revision"));
    let has_begun = !before.is_empty() || has_started(new) || progress::has_applied(new, "Approve");
    ensure!(!has_begun || !after.is_empty(), "it has a claim or an approval, and is not sealed");
    let amendment = amendments(new, truth).nth(amendments(old, truth).count());
    if amendment.is_some() {
        ensure!(old.text("status.phase") != "Completed", "a completed release was amended");
        coverage.record(if before.is_empty() { "amend:unsealed" } else { "amend:sealed" });
    }
    let wants_the_latest = amendment.is_some_and(|amendment| amendment.flag("latestCalendar"));
    if before == after && (after.is_empty() || !wants_the_latest) {
        return Ok(());
    }
    ensure!(truth.get(Kind::Revision, after).is_some(), "it names a revision that is not stored");
    coverage.record_if(truth.get(Kind::RevisionSecret, after).is_some(), "seal:secret");
    let is_the_latest = revision_content(after, truth) == revision_content("", &sent.known);
    let relatives = match is_group(new) {
        true => [old, new].iter().flat_map(|group| groups::members(group, &sent.known)).collect(),
        false => Vec::from_iter(groups::group_of(old, &sent.known)),
    };
    let mut relatives = relatives.into_iter().filter(|relative| relative.text("status.revision") == after);
    if before.is_empty() {
        ensure!(is_the_latest || relatives.next().is_some(), "it was sealed with what is not its calendar");
    } else if is_group(new) {
        let was_moved = |member| amendments(member, truth).any(|amendment| amendment.flag("latestCalendar"));
        ensure!(relatives.any(was_moved), "a group's revision changed, and no member was amended to it");
    } else {
        ensure!(wants_the_latest, "its revision changed without an Amend");
        ensure!(is_the_latest, "it was amended to what is not the latest calendar");
        coverage.record_if(before != after, "amend:latestCalendar");
        check_no_stage_is_repeated_or_late(old, definition(old, truth), definition(new, truth))?;
    }
    Ok(())
}

/// A stage's run is made from its owner's revision and params. An Amend may be applied while a start is on its way,
/// so this goes by the status that the hub knew.
pub fn check_run_matches_seal(facts: &Facts, start: &Start, coverage: &mut Coverage) -> CheckResult {
    let (Start { run, known_owner, sent, .. }, truth) = (start, &facts.truth);
    ensure!(known_owner.has("status.revision"), "a run started for something that is not sealed");
    for release in start.releases().into_iter().filter(|release| !release.is_finished()) {
        ensure!(release.hub_metadata("sealed") == release.name(), "a run started before {} was marked", release.name());
        ensure!(!facts.held.contains(release.uid()), "a run started for {}, which is held", release.name());
        coverage.record_if(release.flag("status.recreated"), "start:recreated");
    }
    let leader = start.leader().ok_or("a shared stage started without a leader")?;
    let (sealed, own) = (revision_content(known_owner.text("status.revision"), truth), params(leader, truth));
    check_made_from(run, &sealed, &own).map_err(|what| format!("a run's {what} is not the sealed one"))?;
    check_worker_matches_params(start, &own)?;
    coverage.record_if(sealed != revision_content("", &sent.known), "start:calendarChanged");
    coverage.record_if(amendments(leader, truth).next().is_some(), "start:amended");
    check_run_matches_record(facts, start)
}

pub fn check_run_matches_record(facts: &Facts, start: &Start) -> CheckResult {
    let run = start.run;
    let record = record_of(start.owner, run).unwrap_or(&Value::Null);
    let (sealed, own) = recorded_inputs(facts, start.owner, record).ok_or("a run's record names no leader")?;
    check_worker_matches_params(start, &own)?;
    check_made_from(run, &sealed, &own).map_err(|what| format!("a run's {what} is not the one in its record"))
}

/// A rollback is made from the revision and params of the attempt that it undoes. No later edit or Amend changes
/// it.
pub fn check_rollback_matches_attempt(facts: &Facts, start: &Start, coverage: &mut Coverage) -> CheckResult {
    let Some(attempt) = progress::attempt_undone_by(start.owner, start.run) else { return Ok(()) };
    let (sealed, mut own) = recorded_inputs(facts, start.owner, attempt).ok_or("a run's record names no leader")?;
    // A group that has lost that attempt's leader has only the params of its present leader.
    let is_there = |release: &&Value| release.name() == attempt.text("leader");
    if let Some(leader) =
        start.leader().filter(|_| is_group(start.known_owner) && !start.releases().iter().any(is_there))
    {
        own = params(leader, &facts.truth);
    }
    coverage.record_if(sealed != revision_content("", &start.sent.known), "rollback:calendarChanged");
    check_made_from(start.run, &sealed, &own).map_err(|what| format!("a rollback's {what} is not its attempt's"))
}

/// The revision's content and the params that a record says its run had.
fn recorded_inputs(facts: &Facts, owner: &Value, record: &Value) -> Option<(Value, Params)> {
    let release = match owner.list("status.members").iter().find(|member| member["id"] == record["leader"]) {
        Some(leader) => &facts.last_by_uid[leader.text("key")],
        None => Some(owner).filter(|owner| !is_group(owner))?,
    };
    let own = params_after_amendments(record.number("amendment") as usize, release, &facts.truth);
    Some((revision_content(record.text("revision"), &facts.truth), own))
}

/// A release that is created with its own `sealed` annotation is held until a user removes the `held` label.
pub fn record_holds(facts: &mut Facts, write: &StoredWrite, coverage: &mut Coverage) {
    let Some(new) = &write.new else { return };
    match &write.old {
        None if new.hub_metadata("sealed") == new.name() => {
            coverage.record("recreated");
            facts.held.insert(new.uid().to_owned());
        }
        Some(old) if !old.hub_metadata("held").is_empty() && new.hub_metadata("held").is_empty() => {
            _ = facts.held.remove(new.uid())
        }
        _ => {}
    }
}

/// The error names what differs.
fn check_made_from(run: &Value, content: &Value, own: &Params) -> CheckResult {
    let stage = definitions::stage_in(content, run.hub_metadata("stage")).ok_or("stage")?;
    // The rules on `_previous` check the params of a `rollbackRef`.
    if is_rollback(run) && stage.has("rollbackRef") {
        ensure!(*run.at("spec.pipelineRef") == stage["rollbackRef"], "Pipeline");
        return Ok(());
    }
    let pipeline = match run.hub_metadata("rollback") {
        "" if stage.has("pipelineRef") => stage.at("pipelineRef.name"),
        "" => &content["templates"][run.hub_metadata("stage")],
        _ => &content["templates"][stage.text("rollback")],
    };
    ensure!(run.at("spec.pipelineRef.name") == pipeline, "template");
    ensure!(run.param("version") == own.get("version").map(String::as_str), "version");
    ensure!(run.param("flavour") == content.at("params.flavour").as_str(), "param from the calendar");
    Ok(())
}

/// A rollout that has begun stays with its policy.
fn check_worker_matches_params(start: &Start, own: &Params) -> CheckResult {
    let (kind, named) = definitions::worker_choice(start.stage, start.definition, own);
    let is_placed = kind == "_placement" || !start.run.hub_metadata("replica").is_empty();
    ensure!(is_placed || start.worker == named, "a run started on another worker than its params or environment name");
    Ok(())
}

/// A renamed stage looks like one that was removed and another that was added.
fn check_no_stage_is_repeated_or_late(release: &Value, old: &Value, new: &Value) -> CheckResult {
    let precedes = graph::is_ancestor;
    let names = |definition| stages(definition).iter().map(|stage| stage.text("name"));
    for done in names(old).filter(|name| is_done(release, name)) {
        for due in names(new).filter(|name| !is_done(release, name)) {
            if new.named("pipelines", done).is_none() {
                ensure!(old.named("pipelines", due).is_some(), "{done} may run again as {due}");
            } else {
                let is_in_order = !precedes(new, due, done) || precedes(old, due, done);
                ensure!(is_in_order || !is_intact(release, done), "{due} would run after {done}");
            }
        }
    }
    Ok(())
}

/// A release with a mistake in its params does not begin.
pub fn check_params_at_first_claim(HubUpdate { old, new, .. }: &HubUpdate, truth: &Objects) -> CheckResult {
    let is_first = !is_group(new) && has_started(new) && !has_started(old);
    ensure!(
        !is_first || !definitions::has_a_refused_param(new, definition(new, truth), truth),
        "it began with a param that its calendar refuses"
    );
    Ok(())
}
