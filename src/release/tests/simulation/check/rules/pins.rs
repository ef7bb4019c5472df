//! A release that goes back pins its environment, displaces only the releases that have been there, and keeps all
//! others out until an Unpin.

use serde_json::Value;

use crate::release::tests::simulation::api_server::history::StoredWrite;
use crate::release::tests::simulation::api_server::objects::Kind;
use crate::release::tests::simulation::check::facts::Facts;
use crate::release::tests::simulation::check::hub_update::HubUpdate;
use crate::release::tests::simulation::check::query::definitions::{definition, stage_in};
use crate::release::tests::simulation::check::query::environments::{has_entered, is_inside, status_in};
use crate::release::tests::simulation::check::query::going_back::{goes_back, going_back_named, is_pinned, pins};
use crate::release::tests::simulation::check::query::graph;
use crate::release::tests::simulation::check::query::progress::{has_applied, is_busy};
use crate::release::tests::simulation::check::query::series::is_older;
use crate::release::tests::simulation::check::result::{CheckResult, ensure};
use crate::release::tests::simulation::check::start::Start;
use crate::release::tests::simulation::coverage::Coverage;
use crate::release::tests::simulation::json::Json;

/// Checks a write to a DeploymentRecord.
pub fn check_record(facts: &mut Facts, write: &StoredWrite, coverage: &mut Coverage) -> CheckResult {
    let [old, new] = [&write.old, &write.new].map(|record| record.as_deref().unwrap_or(&Value::Null));
    let pin_of = |environment: &Value| new.list("spec.pins").iter().find(|pin| pin["environment"] == *environment);
    for pin in new.list("spec.pins").iter().filter(|pin| !old.list("spec.pins").contains(pin)) {
        let release = &facts.last_by_uid[pin.text("key")];
        let is_its_own = facts.going_back.origins.contains_key(release.uid())
            && *release.at("spec.goBack.environment") == pin["environment"];
        ensure!(is_its_own && !has_applied(release, "Unpin"), "{} may not pin {}", release.name(), pin["environment"]);
    }
    for pin in old.list("spec.pins").iter().filter(|pin| !new.list("spec.pins").contains(pin)) {
        match pin_of(&pin["environment"]) {
            Some(_) => coverage.record("pin:replaced"),
            None => check_unpin(facts, pin, new, coverage)?,
        }
    }
    for entry in new.list("spec.environments").iter().filter(|entry| !old.list("spec.environments").contains(entry)) {
        let (environment, key) = (entry.text("name"), entry.text("key"));
        let wanted = goes_back(&facts.last_by_uid[key]).then_some(key);
        ensure!(
            pin_of(&entry["name"]).map(|pin| pin.text("key")) == wanted,
            "an entry into {environment} ignores its pin"
        );
        let before = old.named("spec.environments", environment).map(|it| &facts.last_by_uid[it.text("key")]);
        let follows_a_go_back = wanted.is_none() && before.is_some_and(|it| goes_back(it));
        coverage.record_if(follows_a_go_back, "entry:afterUnpin");
        coverage.record_if(
            follows_a_go_back && before.is_some_and(|it| is_older(&facts.last_by_uid[key], it)),
            "entry:olderAfterUnpin",
        );
        facts.going_back.entries.push((environment.to_owned(), key.to_owned()));
    }
    Ok(())
}

fn check_unpin(facts: &mut Facts, pin: &Value, record: &Value, coverage: &mut Coverage) -> CheckResult {
    let uid = record.at("spec.unpins")[0].as_str().ok_or("a pin went without an Unpin")?;
    let action = &facts.last_by_uid[uid]["spec"];
    let is_for_it = action["action"] == "Unpin" && action["release"] == pin["release"];
    ensure!(is_for_it && facts.going_back.unpins.insert(uid.to_owned()), "a pin went without an Unpin of its own");
    let release = facts.truth.owner(pin.text("key"));
    coverage.record(if release.is_some() { "pin:removed" } else { "pin:removedAfterDeletion" });
    ensure!(release.is_none_or(|it| has_applied(it, "Unpin")), "a pin went, and its release could still run");
    Ok(())
}

pub fn check_start(facts: &Facts, start: &Start) -> CheckResult {
    let release = start.owner;
    if goes_back(release) && facts.truth.owner(release.uid()).is_some() {
        ensure!(pins(release, &facts.truth).any(|pin| pin["key"] == release.uid()), "it goes back without its pin");
    }
    // A release that is inside learns of the pin a little later. It ends its rollbacks and `finally` stages.
    let is_kept_out = is_pinned(release, start.stage, &start.sent.known) && !start.is_rollback() && !start.is_finally();
    ensure!(!is_kept_out, "a stage started that is pinned");
    Ok(())
}

/// Whether the start and another release's run, of which one goes back, are in one environment or of one stage. Going
/// back does not wait for a whole turn where the calendars' environments differ.
pub fn are_in_one_place(facts: &Facts, start: &Start, run: &Value) -> bool {
    let (own, other) = (start.stage, facts.stage_of(run).0);
    own["name"] == other["name"] || (own.has("environment") && own["environment"] == other["environment"])
}

/// Checks a start against an earlier run of another release of its name, if either release goes back.
pub fn check_turn(facts: &Facts, start: &Start, run: &Value, overlaps: bool) -> CheckResult {
    if !are_in_one_place(facts, start, run) {
        return Ok(());
    }
    let other = facts.owner_of(run);
    ensure!(!overlaps, "it started while a run of {} went on", other.name());
    let before = facts.started.iter().take_while(|(_, earlier)| earlier.uid() != run.uid());
    let mut own = before.filter(|(_, earlier)| earlier.hub_metadata("key") == start.owner.uid());
    let was_there = own.any(|(_, it)| are_in_one_place(facts, start, it));
    ensure!(!was_there, "it ran both before and after {}", other.name());
    Ok(())
}

/// Checks that a release was overtaken in an environment by one that goes back. `None` if it was by another.
pub fn check_displaced(
    facts: &Facts,
    HubUpdate { old, new, sent }: &HubUpdate,
    environment: &str,
    coverage: &mut Coverage,
) -> Option<CheckResult> {
    let by = going_back_named(status_in(new, environment).text("overtakenBy"), &sent.known)?;
    let has_entered =
        has_entered(old, environment) || facts.entries.contains(&(environment.to_owned(), old.uid().to_owned()));
    let may_be_displaced = match goes_back(old) {
        // Two that the hub creates at once may get one number, or theirs in the other order.
        true => has_entered || old.number("status.sequence") <= by.number("status.sequence"),
        false => has_entered && pins(by, &sent.known).any(|pin| pin["key"] == by.uid()),
    };
    coverage.record_if(is_inside(old, environment), "goBack:displacesInside");
    coverage.record_if(goes_back(old) && !old.is_finished(), "goBack:displacesGoBack");
    let is_right = may_be_displaced && by.text("spec.goBack.environment") == environment;
    Some(is_right.then_some(()).ok_or_else(|| format!("it was overtaken in {environment} by {}", by.name())))
}

/// A release that goes back takes the whole turn only from one that would run its stages outside the environment.
pub fn check_whole_turn(facts: &Facts, HubUpdate { old, new, sent }: &HubUpdate) -> CheckResult {
    let name = new.text("status.overtakenBy");
    let is_by_environment = new.list("status.environments").iter().any(|it| it["overtakenBy"] == name);
    let by = going_back_named(name, &sent.known).filter(|_| !old.has("status.overtakenBy") && !is_by_environment);
    let Some(by) = by else { return Ok(()) };
    let (own, environment) = (definition(new, &facts.truth), by.text("spec.goBack.environment"));
    let mut namesakes =
        graph::stages_in(definition(by, &facts.truth), environment).filter_map(|it| stage_in(own, it.text("name")));
    let is_elsewhere = namesakes.any(|stage| stage["environment"] != environment);
    ensure!(is_elsewhere && !is_busy(old), "it lost its whole turn to {name}, which goes back");
    Ok(())
}

/// An Unpin that has removed a pin says so. One that says so has left no pin of its release.
pub fn check_unpin_status(facts: &Facts, action: &Value) -> CheckResult {
    let mut pins = facts.truth.all(Kind::Deployments).flat_map(|record| record.list("spec.pins"));
    let has_removed_it = facts.going_back.unpins.contains(action.uid());
    let is_true = match action.text("status.phase") {
        "Applied" => has_removed_it || !pins.any(|pin| pin["release"] == *action.at("spec.release")),
        _ => !has_removed_it || action.text("status.message").contains("it may have acted on this first"),
    };
    ensure!(is_true, "an Unpin is said to be {}, and is not", action.text("status.phase"));
    Ok(())
}
