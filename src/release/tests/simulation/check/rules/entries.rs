//! A release enters an environment only when it may, alone, and never after a newer one.
//!
//! [`super::turns`] checks the same by what runs on the workers.

use serde_json::Value;

use super::gate_coverage::Gates;
use super::{going_back, pins};
use crate::release::tests::simulation::api_server::history::{SendContext, StoredWrite};
use crate::release::tests::simulation::api_server::objects::{Kind, Objects};
use crate::release::tests::simulation::check::facts::Facts;
use crate::release::tests::simulation::check::hub_update::HubUpdate;
use crate::release::tests::simulation::check::query::definitions::{definition, definition_at};
use crate::release::tests::simulation::check::query::environments::{
    self, has_entered, has_stages_left_in, is_inside, is_overtaken_in, is_sequential, status_in,
};
use crate::release::tests::simulation::check::query::going_back::{
    goes_back, going_back_named, is_ordinary, is_trusted,
};
use crate::release::tests::simulation::check::query::progress::{self, has_applied, is_done, is_main_attempt};
use crate::release::tests::simulation::check::query::series::{is_older, others_of_its_name, share_a_release_name};
use crate::release::tests::simulation::check::query::{failures, graph, run_after};
use crate::release::tests::simulation::check::result::{CheckResult, ensure};
use crate::release::tests::simulation::check::start::Start;
use crate::release::tests::simulation::coverage::Coverage;
use crate::release::tests::simulation::json::Json;

/// An entry in a DeploymentRecord gives way only to a newer release's.
pub fn check_recorded_entries(facts: &mut Facts, write: &StoredWrite) -> CheckResult {
    let [old, new] = [&write.old, &write.new].map(|record| record.as_deref().unwrap_or(&Value::Null));
    for entry in new.list("spec.environments") {
        let environment = entry.text("name");
        if old.named("spec.environments", environment).is_none_or(|before| before["key"] != entry["key"]) {
            let release = &facts.last_by_uid[entry.text("key")];
            ensure!(
                facts.newer_entrants(release, environment).next().is_none(),
                "the record of {environment} went back"
            );
            facts.entries.insert((environment.to_owned(), entry.text("key").to_owned()));
        }
    }
    Ok(())
}

/// Checks the start of any run of a stage that is in an environment.
pub fn check_start(facts: &Facts, start: &Start) -> CheckResult {
    let (release, environment) = (start.owner, start.environment());
    if environment.is_empty() || facts.truth.owner(release.uid()).is_none() {
        return Ok(());
    }
    let is_on_record = facts.entries.contains(&(environment.to_owned(), release.uid().to_owned()));
    ensure!(is_on_record, "a run started in {environment} before its entry was on record");
    ensure!(
        facts.newer_entrants(release, environment).next().is_none(),
        "a run started in {environment}, which a newer release has entered"
    );
    ensure!(is_inside(release, environment), "a run started in {environment}, and its release is not inside");
    check_is_alone(release, environment, &facts.truth)
}

fn check_is_alone(release: &Value, environment: &str, truth: &Objects) -> CheckResult {
    match others_of_its_name(release, truth).find(|other| is_inside(other, environment)) {
        Some(other) => Err(format!("it is in {environment} together with {}", other.name())),
        None => Ok(()),
    }
}

pub fn check_status(facts: &Facts, update: &HubUpdate, coverage: &mut Coverage) -> CheckResult {
    let HubUpdate { old, new, sent } = update;
    for environment in new.list("status.environments").iter().map(|environment| environment.text("name")) {
        match (is_inside(old, environment), is_inside(new, environment)) {
            (false, true) => {
                check_is_alone(new, environment, &facts.truth)?;
                ensure!(!is_overtaken_in(new, environment), "it entered {environment} after it was overtaken there");
                let is_for_stages =
                    !new.is_finished() && !new.has("status.rollbacksOwed") && !new.has("status.ending.owed");
                if is_for_stages {
                    check_entry(facts, update, environment, coverage)?;
                }
                ensure!(is_for_stages || has_entered(old, environment), "it entered {environment} after it had ended");
            }
            (true, false) => check_exit(update, environment)?,
            _ => {}
        }
        match (is_overtaken_in(old, environment), is_overtaken_in(new, environment)) {
            (false, true) => check_overtaker(facts, update, environment, coverage)?,
            (was, is) => {
                ensure!(was == is, "it is no longer overtaken in {environment}");
            }
        }
    }
    for (_, claim) in update.added_records().filter(|(_, record)| is_main_attempt(record) && record.has("uid")) {
        let is_superseded = is_rightly_superseded(new, &sent.known);
        coverage.record_if(is_superseded, "claim:superseded");
        ensure!(
            !is_superseded || has_entered(old, claim.text("environment")),
            "a superseded release began something new"
        );
    }
    check_overtaken_everywhere(update)
}

fn check_entry(facts: &Facts, update: &HubUpdate, environment: &str, coverage: &mut Coverage) -> CheckResult {
    let HubUpdate { old, sent, .. } = update;
    coverage.record(if has_entered(old, environment) { "entry:again" } else { "entry:first" });
    check_may_enter(facts, (old, &as_of_its_claim(update, environment)), environment, sent, coverage)
}

/// The release without the records that the write adds after its first claim in the environment. One write may hold
/// both that claim and a later failure, such as a worker's refusal of the next stage's run.
fn as_of_its_claim(update: &HubUpdate, environment: &str) -> Value {
    let mut release = update.new.clone();
    let claim = update.added_records().find(|(_, record)| record["environment"] == environment && record.has("uid"));
    if let Some((index, _)) = claim {
        release["status"]["pipelineRuns"] = update.new.records()[..=index].into();
    }
    release
}

/// The conditions of an entry. They apply already when the release overtakes the older ones, just before it enters.
fn check_may_enter(
    facts: &Facts,
    (old, new): (&Value, &Value),
    environment: &str,
    sent: &SendContext,
    coverage: &mut Coverage,
) -> CheckResult {
    let (definition, known) = (definition(new, &sent.known), &sent.known);
    ensure!(has_stages_left_in(new, definition, environment), "it entered {environment} with nothing to run there");
    ensure!(
        failures::failed_stages(new, definition).iter().all(|it| failures::is_retried_by_name(new, it)),
        "it entered {environment} after a failure"
    );
    for needed in graph::needed_from_outside(definition, environment) {
        ensure!(is_done(new, needed.text("name")), "it entered {environment} before {} was done", needed["name"]);
    }
    let waiting = graph::stages_in(definition, environment).filter(|stage| stage["afterPolicy"] != "Ignore");
    for stage in waiting.map(|stage| stage.text("name")).filter(|stage| !is_done(new, stage)) {
        for entry in
            new.list("spec.runAfter").iter().filter(|it| run_after::bound_predecessor(new, it, known).is_some())
        {
            coverage.record("entry:runAfter");
            ensure!(
                run_after::is_entry_met(new, entry, stage, known),
                "it entered {environment} before its predecessor"
            );
        }
    }
    if is_trusted(new) {
        return Ok(());
    } else if goes_back(new) {
        going_back::check_added_gates(facts, new, known)?;
    }
    let is_open = environments::is_window_open(definition, environment, known, sent.at);
    coverage.record_if(!is_open, "entry:expedited");
    ensure!(is_open || has_applied(new, "Expedite"), "it entered {environment} outside its window");

    let mut as_it_enters = new.clone();
    as_it_enters["status"]["environments"] = old.at("status.environments").clone();
    Gates::new(facts, &as_it_enters, definition_at("", known)).check_entry(environment, coverage)?;
    check_order(new, environment, &sent.known, coverage)
}

/// Of the releases that are ready, the newest enters. In a sequential environment, the oldest of all does.
fn check_order(new: &Value, environment: &str, known: &Objects, coverage: &mut Coverage) -> CheckResult {
    if goes_back(new) {
        return Ok(());
    } else if !environments::take_turns_by_environment(new, known) {
        coverage.record("entry:wholeTurn");
        return Ok(());
    }
    // An expedited release passes older ones, and waits only for a newer one that is expedited too.
    let is_expedited = has_applied(new, "Expedite");
    let is_waiting = |other: &&Value| {
        !other.is_finished()
            && is_ordinary(other)
            && !other.is_deleting()
            && other.hub_metadata("held").is_empty()
            && has_stages_left_in(other, definition(other, known), environment)
            && !is_rightly_superseded(other, known)
    };
    for other in others_of_its_name(new, known).filter(is_waiting) {
        let definitions = [definition(new, known), definition(other, known), definition_at("", known)];
        let orders = definitions.map(|definition| is_sequential(definition, environment));
        if is_older(other, new) {
            coverage.record("entry:pastAnOlder");
            ensure!(
                orders != [true; 3] || is_expedited || has_given_up_its_place(other),
                "it entered the sequential {environment} before {}",
                other.name()
            );
        } else if orders == [false; 3] && (!is_expedited || has_applied(other, "Expedite")) {
            ensure!(
                status_in(other, environment)["state"] != "Ready",
                "it entered {environment}, though the newer {} was ready",
                other.name()
            );
        } else {
            coverage.record("entry:sequential");
        }
    }
    Ok(())
}

/// Whether a release that has not started waits for a mistake of its own, or for a predecessor that has failed.
fn has_given_up_its_place(release: &Value) -> bool {
    !progress::has_started(release)
        && (release.has("status.waiting.revision") || release.text("status.waiting.reason") == "PredecessorFailed")
}

/// A release is overtaken in an environment only by a newer one that has entered it, or has all that it needs to.
fn check_overtaker(facts: &Facts, update: &HubUpdate, environment: &str, coverage: &mut Coverage) -> CheckResult {
    let HubUpdate { old, new, sent } = update;
    // A release that goes back runs nothing in the other environments.
    let is_elsewhere = goes_back(new) && new.text("spec.goBack.environment") != environment;
    if is_elsewhere || facts.newer_entrants(new, environment).next().is_some() {
        return Ok(());
    }
    if let Some(result) = pins::check_displaced(facts, update, environment, coverage) {
        return result;
    }
    ensure!(!is_inside(old, environment), "it was overtaken while it was in {environment}");
    let newer = sent.known.get(Kind::Release, status_in(new, environment).text("overtakenBy"));
    let newer = newer.filter(|it| share_a_release_name(new, it) && (goes_back(new) || !is_older(it, new)));
    let newer = newer.ok_or("it was overtaken, and not by a newer release")?;
    check_may_enter(facts, (newer, newer), environment, sent, coverage)
        .map_err(|violation| format!("it was overtaken by {}, and {violation}", newer.name()))
}

/// A release stays in an environment until its stages there, and their rollbacks, have ended.
fn check_exit(update: &HubUpdate, environment: &str) -> CheckResult {
    let (new, definition) = (update.new, definition(update.new, &update.sent.known));
    let is_open = |record: &Value| record["environment"] == environment && !progress::has_ended(record);
    ensure!(!new.records().iter().any(is_open), "it left {environment} while it had a run there");
    let is_there = |owed: &Value| graph::stages_in(definition, environment).any(|it| it["name"] == owed["stage"]);
    ensure!(!new.list("status.rollbacksOwed").iter().any(is_there), "it left {environment}, and owes a rollback there");
    let has_run_there =
        new.records().iter().any(|record| record["environment"] == environment && progress::may_have_run(record));
    let is_stopped = matches!(new.text("status.phase"), "Failed" | "Cancelled" | "Completed")
        || new.is_deleting()
        || update.old.is_finished()
        || update.old.has("status.ending.owed")
        || update.applied("Amend").is_some()
        || [status_in(new, environment), &new["status"]]
            .iter()
            .any(|it| going_back_named(it.text("overtakenBy"), &update.sent.known).is_some())
        || !failures::failed_stages(new, definition).is_empty();
    ensure!(
        is_stopped || !has_run_there || !has_stages_left_in(new, definition, environment),
        "it left {environment} half done"
    );
    Ok(())
}

/// The newest release in an environment can be retried and rolled back there, so it is not overtaken as a whole.
fn check_overtaken_everywhere(HubUpdate { old, new, sent }: &HubUpdate) -> CheckResult {
    let known = &sent.known;
    let own = definition(new, known);
    let all_agree = others_of_its_name(new, known).all(|it| environments::are_the_same(own, definition(it, known)));
    if !old.has("status.overtakenBy")
        && new.has("status.overtakenBy")
        && all_agree
        && environments::take_turns_by_environment(new, known)
        && environments::are_the_same(own, definition_at("", known))
    {
        let overtaker = known.get(Kind::Release, new.text("status.overtakenBy"));
        let is_newest = |environment: &Value| environment.has("entered") && !environment.has("overtakenBy");
        let is_newest_somewhere = new.list("status.environments").iter().any(is_newest);
        ensure!(
            !is_newest_somewhere || overtaker.is_none(),
            "it was overtaken, though it is the newest in an environment"
        );
    }
    Ok(())
}

/// With environments, a release is superseded only if it is overtaken in one that it has yet to go through.
pub fn is_rightly_superseded(release: &Value, known: &Objects) -> bool {
    let own = definition(release, known);
    let mut overtaken = release.list("status.environments").iter().filter(|it| it.has("overtakenBy"));
    overtaken.any(|it| !release.has("status.revision") || has_stages_left_in(release, own, it.text("name")))
}

/// At rest, a release is inside only while it has something to run there, and none waits for an environment that a
/// newer one has entered.
pub fn check_at_rest(facts: &Facts, release: &Value) -> CheckResult {
    let (definition, name) = (definition(release, &facts.truth), release.name());
    for environment in environments::names(definition) {
        let has_stages_left = !release.is_finished() && has_stages_left_in(release, definition, environment);
        let may_have_work = has_stages_left
            || progress::is_busy(release)
            || !failures::failed_stages(release, definition).is_empty() && !release.is_finished();
        ensure!(may_have_work || !is_inside(release, environment), "at rest, {name} keeps {environment} for nothing");
        let is_behind = has_stages_left && facts.newer_entrants(release, environment).next().is_some();
        let is_finishing = environments::is_inside_any(release) || progress::is_busy(release);
        ensure!(
            !is_behind || is_finishing || is_overtaken_in(release, environment),
            "at rest, {name} still waits for {environment}, which a newer release has entered"
        );
    }
    Ok(())
}
