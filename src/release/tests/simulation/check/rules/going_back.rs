//! A release goes back only for a GoBack, with what the old release had, and past the gates only if that one passed
//! them. [`super::pins`] has the rules on its turn.

use std::sync::Arc;

use serde_json::Value;

use super::{actions, imports};
use crate::release::tests::simulation::api_server::objects::{Kind, Objects};
use crate::release::tests::simulation::check::facts::Facts;
use crate::release::tests::simulation::check::hub_update::HubUpdate;
use crate::release::tests::simulation::check::query::definitions::{
    self, definition_at, params, params_after_amendments,
};
use crate::release::tests::simulation::check::query::going_back::{goes_back, has_moved, is_ordinary, is_trusted};
use crate::release::tests::simulation::check::query::progress::{
    self, has_applied, has_started, is_done, is_main_attempt, may_have_run,
};
use crate::release::tests::simulation::check::query::runs::is_rollback;
use crate::release::tests::simulation::check::query::{conditions, graph};
use crate::release::tests::simulation::check::result::{CheckResult, ensure};
use crate::release::tests::simulation::check::start::Start;
use crate::release::tests::simulation::coverage::Coverage;
use crate::release::tests::simulation::json::Json;
use crate::release::tests::simulation::names::{STAGES, own_result};

/// The hub creates a release only for a GoBack.
pub fn check_creation(facts: &Facts, release: &Value) -> CheckResult {
    ensure!(action_of(release, &facts.truth).is_some(), "the hub created a release that answers no GoBack");
    Ok(())
}

fn action_of<'a>(release: &Value, truth: &'a Objects) -> Option<&'a Value> {
    let (own, action) = (release.at("spec.goBack"), truth.get(Kind::Action, release.text("spec.goBack.action"))?);
    let agrees = ["release", "environment"].iter().all(|field| action["spec"][field] == own[field]);
    (agrees && action.text("spec.action") == "GoBack").then_some(action)
}

/// Whether the write is one in which records or a phase come about without a run: any of an import or of a release that
/// is refused, and the one that accepts a release which goes back.
pub fn is_made_up_front(HubUpdate { old, new, .. }: &HubUpdate) -> bool {
    new.has("spec.imported") || new.has("status.refusal") || (new.has("status.goBack") && !old.has("status.goBack"))
}

pub fn check_made_up_front(facts: &mut Facts, update: &HubUpdate, coverage: &mut Coverage) -> CheckResult {
    let new = update.new;
    ensure!(!is_ordinary(new) && !has_started(new), "a release was accepted or refused that is ordinary or has begun");
    if new.has("status.refusal") {
        coverage.record(if goes_back(new) { "goBack:refusedRelease" } else { "import:refused" });
        ensure!(new.is_finished(), "a release that was refused goes on");
    } else if goes_back(new) {
        check_acceptance(facts, update, coverage)?;
    } else {
        imports::check_status(facts, update, coverage)?;
    }
    actions::check_action_records(facts, update, coverage)
}

fn check_acceptance(
    facts: &mut Facts,
    HubUpdate { new, sent, .. }: &HubUpdate,
    coverage: &mut Coverage,
) -> CheckResult {
    let (truth, environment) = (&facts.truth, new.text("spec.goBack.environment"));
    let action = action_of(new, truth).ok_or("a release was accepted that answers no GoBack")?;
    let key = action.text("spec.archived.key");
    let is_meant =
        |it: &&Arc<Value>| [key, action.text("spec.releaseUID")].iter().all(|uid| ["", it.uid()].contains(uid));
    let on_the_hub = sent.known.shared(Kind::Release, action.text("spec.release")).filter(is_meant);
    let old = on_the_hub.or(facts.last_by_uid.get(key)).ok_or("it goes back to a release that is nowhere")?.clone();

    let is_there = |it: &&Value| is_main_attempt(it) && may_have_run(it) && it["environment"] == environment;
    let last_run = old.records().iter().rfind(is_there);
    let revision = last_run.unwrap_or(&old["status"]).text("revision");
    let amendments = last_run.map_or(usize::MAX, |run| run.number("amendment") as usize);
    ensure!(new.text("status.revision") == revision, "it goes back with another revision than the old one had");
    ensure!(params(new, truth) == params_after_amendments(amendments, &old, truth), "it goes back with other params");

    let (sealed, live) = (definition_at(revision, truth), definition_at("", &sent.known));
    ensure!(!has_moved(sealed, live, environment), "it goes back in {environment}, which has changed");
    check_skipped_stages(new, &old, (sealed, live))?;
    coverage.record(if is_trusted(new) { "goBack:trusted" } else { "goBack:gated" });
    coverage.record_if(on_the_hub.is_none(), "goBack:archived");
    coverage.record_if(goes_back(&old), "goBack:toAGoBack");
    coverage.record_if(old.has("spec.imported"), "goBack:toAnImport");
    if is_trusted(new) {
        ensure!(on_the_hub.is_some(), "it goes back without gates to a release from the archive");
        check_completed_there(facts, &old, sealed, environment)?;
        check_was_approved(facts, &old, [sealed, live], environment)?;
    }
    facts.going_back.origins.insert(new.uid().to_owned(), old);
    Ok(())
}

/// It skips exactly the stages that it is not to run, and keeps the results of those that the environment needs.
fn check_skipped_stages(new: &Value, old: &Value, (sealed, live): (&Value, &Value)) -> CheckResult {
    let environment = new.text("spec.goBack.environment");
    for stage in progress::stages(sealed) {
        let name = stage.text("name");
        let opts_out = live.named("pipelines", name).into_iter().chain([stage]).any(|it| it["goBackPolicy"] == "Skip");
        let is_left_out = stage["environment"] != environment
            || opts_out
            || conditions::was_skipped_by_condition(old, name)
            || (stage.has("verify") && is_trusted(new));
        ensure!(is_done(new, name) == is_left_out, "it is wrong about whether to run {name}");
    }
    for name in graph::needed_from_outside(sealed, environment).map(|stage| stage.text("name")) {
        ensure!(progress::has_passed(old, name), "it goes back to a release that never completed {name}");
        let results =
            |owner| Vec::from_iter(progress::last_attempts(owner, name).flatten().map(|(it, _)| &it["results"]));
        ensure!(results(new) == results(old), "it goes back with other results of {name}");
    }
    Ok(())
}

fn check_completed_there(facts: &Facts, old: &Value, sealed: &Value, environment: &str) -> CheckResult {
    let is_done_there = graph::stages_in(sealed, environment).all(|stage| is_done(old, stage.text("name")));
    let mut runs = facts.succeeded.iter().filter(|run| run.hub_metadata("key") == old.uid() && !is_rollback(run));
    let has_run_there = runs.any(|run| facts.stage_of(run).0["environment"] == environment);
    ensure!(is_done_there && has_run_there, "it goes back without gates to a release that did not complete there");
    Ok(())
}

/// Each gate of the environment and its stages, then or now, has an approval of the release that first passed it.
fn check_was_approved(facts: &Facts, old: &Value, definitions: [&Value; 2], environment: &str) -> CheckResult {
    if is_trusted(old) {
        return check_was_approved(facts, &facts.going_back.origins[old.uid()], definitions, environment);
    }
    let stages = graph::stages_in(definitions[0], environment).map(|stage| stage.text("name"));
    let stages =
        stages.filter(|name| !conditions::was_skipped_by_condition(old, name)).map(|name| ("pipelines", "", name));
    for (list, prefix, name) in stages.chain([("environments", "environment/", environment)]) {
        let is_a_gate =
            definitions.iter().any(|it| it.named(list, name).is_some_and(|it| it["approval"] == "Required"));
        let gate = format!("{prefix}{name}");
        let is_approved =
            facts.approvals.given.iter().any(|it| it.gate == gate && it.amendments.contains_key(old.uid()));
        ensure!(!is_a_gate || is_approved, "it goes back without gates to a release that was not approved at {gate}");
    }
    Ok(())
}

/// With gates, an approval for the environment stands in for one at a stage of today that the old revision lacks.
pub fn check_added_gates(facts: &Facts, release: &Value, known: &Objects) -> CheckResult {
    let (sealed, environment) = (definitions::definition(release, known), release.text("spec.goBack.environment"));
    let is_added = |it: &Value| it["approval"] == "Required" && sealed.named("pipelines", it.text("name")).is_none();
    let gate = format!("environment/{environment}");
    let is_approved =
        facts.approvals.given.iter().any(|it| it.gate == gate && it.amendments.contains_key(release.uid()));
    let has_a_gate = graph::stages_in(definition_at("", known), environment).any(is_added);
    ensure!(is_approved || !has_a_gate, "it entered {environment} past a gate that its revision lacks");
    Ok(())
}

/// Checks any other write to a release's status.
pub fn check_status(facts: &mut Facts, update: &HubUpdate, coverage: &mut Coverage) -> CheckResult {
    let HubUpdate { old, new, sent } = update;
    if !old.has("status.rollbacksOwed") && new.has("status.rollbacksOwed") {
        facts.going_back.known_at_rollback.insert(new.uid().to_owned(), sent.known.clone());
    }
    let mut predecessors = new.list("status.runAfter").iter().filter_map(|it| facts.last_by_uid.get(it.text("key")));
    ensure!(predecessors.all(|it| is_ordinary(it)), "a runAfter is bound to an import or to a release that goes back");
    if !goes_back(new) {
        return Ok(());
    }
    ensure!(!has_applied(new, "Amend"), "a release that goes back was amended");
    for verb in ["Cancel", "Retry", "Rollback"].into_iter().filter(|verb| update.applied(verb).is_some()) {
        coverage.record(format!("goBack:{verb}"));
        ensure!(!has_applied(old, "Unpin"), "a {verb} was applied after an Unpin");
    }
    let has_ended = old.is_finished() && !progress::is_busy(old);
    ensure!(update.applied("Unpin").is_none() || has_ended, "it was unpinned before it had ended");
    let is_undone_unasked = is_trusted(new) && new.list("status.rollbacksOwed").iter().any(|it| !it.flag("requested"));
    ensure!(!is_undone_unasked, "a release that goes back without gates is rolled back unasked");
    Ok(())
}

pub fn check_start(facts: &Facts, start: &Start, coverage: &mut Coverage) -> CheckResult {
    let release = start.owner;
    if !goes_back(release) {
        return Ok(());
    }
    let old = facts.going_back.origins.get(release.uid()).ok_or("a release runs that was not accepted")?;
    let action = action_of(release, &facts.truth).ok_or("a release runs that answers no GoBack")?;
    ensure!(action.text("status.release") == release.name(), "a release runs that is not the answer to its GoBack");
    let mut others = facts.started.iter().map(|(_, run)| facts.owner_of(run)).filter(|it| it.uid() != release.uid());
    ensure!(!others.any(|it| it.text("spec.goBack.action") == action.name()), "two releases ran for one GoBack");
    let is_its_stage = start.environment() == release.text("spec.goBack.environment") && !start.is_finally();
    ensure!(is_its_stage, "a release that goes back runs {}", start.stage_name());
    if is_trusted(release) && !start.is_rollback() {
        check_run_is_as_before(facts, start, old, coverage)?;
    }
    Ok(())
}

/// Without gates, a run may differ from the old release's only in the results of the stages that have run again.
fn check_run_is_as_before(facts: &Facts, start: &Start, old: &Value, coverage: &mut Coverage) -> CheckResult {
    let is_its_namesake = |run: &&Arc<Value>| {
        let record = progress::record_of(old, run).filter(|it| it["status"] == "Completed" && !it.flag("resumed"));
        record.is_some_and(|record| record["pipeline"] == start.stage_name())
    };
    let Some(before) = facts.succeeded.iter().rfind(is_its_namesake) else { return Ok(()) };
    coverage.record("goBack:sameRun");
    ensure!(start.run.at("spec.pipelineRef") == before.at("spec.pipelineRef"), "it goes back with another Pipeline");
    let is_outside = |name: &&str| {
        definitions::stage_in(start.definition, name).is_some_and(|it| it["environment"] != start.stage["environment"])
    };
    for name in STAGES.into_iter().filter(is_outside).map(own_result).chain(["version", "flavour"].map(str::to_owned)) {
        ensure!(start.run.param(&name) == before.param(&name), "it goes back with another {name}");
    }
    Ok(())
}
